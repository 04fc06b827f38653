"""What the options of the MoE ops refuse, and the handles that they do not take."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import unicomm as uc
from unicomm._ops.moe import ids as moe_ids

pytestmark = [pytest.mark.sizes(2)]

PADDED = {"layout": "padded", "max_tokens": 2}


def ones(me, *shape, dtype="float32"):
    return me.tensor(np.ones(shape, dtype))


def dispatch(me, x=None, ids=((0, 3), (1, 2)), group=None, **options):
    x = ones(me, 2, 8) if x is None else x
    ids = me.tensor(np.array(ids))
    return uc.moe_dispatch(x, ids, ones(me, 2, 2), 4, **options, group=group or me.group)


@contextlib.contextmanager
def refused(me, error, pattern):
    with pytest.raises(error, match=f"^{pattern}"):
        yield
    me.assert_same(uc.all_reduce(me.tensor([1]), group=me.group), [2])


def test_dispatch(me):
    x, data = ones(me, 2, 8), ones(me, 2, 160, dtype="uint8")
    for options, error, pattern in (
        ({"align": 0}, ValueError, "align must be 1 or more, not 0"),
        ({"align": 2.0}, TypeError, "align must be an integer"),
        ({"align": 2**31}, ValueError, f"2 tokens and align={2**31} make .* above the limit"),
        ({"align": 2, "layout": "rank"}, ValueError, 'align=2 needs the "expert" layout'),
        ({"layout": "padded"}, ValueError, 'the "padded" layout needs max_tokens'),
        ({"x": ()}, ValueError, "x must hold at least one tensor"),
        ({"x": (x, None)}, TypeError, r"x\[1\] must be a tensor"),
        ({"x": (x, ones(me, 3))}, ValueError, r"x\[1\] must have shape \[2, ...\], not \[3\]"),
        ({"x": (x,), "quant": "fp8"}, TypeError, "x is .*, but quant needs a tensor"),
        ({"x": uc.FP8(data, ones(me, 2, 1))}, ValueError, r"x.scales must have shape \[2, 2\]"),
        ({"x": uc.MXFP8(data, ones(me, 2, 5))}, TypeError, "x.scales is float32"),
    ):
        with refused(me, error, f"moe_dispatch: {pattern}"):
            dispatch(me, **options)
    with refused(me, ValueError, f"moe_dispatch: max_tokens={2**15} and .* make {2**31} rows"):
        ids = me.tensor([[0], [1]])
        uc.moe_dispatch(x, ids, ones(me, 2, 1), 2**16, "padded", None, 2**15, group=me.group)


@pytest.mark.cpu_only
def test_a_repeated_id_in_the_padded_layout(me):
    for ids, pattern in (([[0, 1], [3, 3]], "3 more than once"), ([[0, 1], [9, 9]], "9, but")):
        with refused(me, ValueError, f"moe_dispatch: topk_ids holds {pattern}"):
            dispatch(me, ids=ids, **PADDED)
    me.assert_same(dispatch(me, ids=[[-1, -1], [0, 2]], **PADDED).tokens_per_expert, [2, 0])


@pytest.mark.cpu_only
@pytest.mark.fails_group
def test_a_repeated_id_that_the_host_cannot_see_fails_the_group(me):
    def dispatch_and_check():
        dispatch(me, ids=[[0, 1], [3, 3 - me.rank]], **PADDED)
        me.group.check()
        uc.all_reduce(me.tensor([1]), group=me.group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moe_ids, "CPU", None)
        with pytest.raises(uc.CommError, match="rank 0's topk_ids held 3 more than once"):
            dispatch_and_check()


def test_operands_that_do_not_fit_the_handle(me):
    d, padded = dispatch(me), dispatch(me, **PADDED)
    for options, error, pattern in (
        ({"bias": ones(me, 3, 8)}, ValueError, "bias has 3 rows, but the dispatch had 2 tokens"),
        ({"bias": ones(me, 8)}, ValueError, r"bias must have shape \[T, 8\]"),
        ({"bias": ones(me, 2, 8, dtype="int32")}, TypeError, "bias is int32"),
        ({"out": ones(me, 3, 8)}, ValueError, r"out is float32\[3, 8\], but the result is"),
        ({"out": ones(me, 2, 8, dtype="float16")}, TypeError, "out is float16"),
    ):
        with refused(me, error, f"moe_combine: {pattern}"):
            uc.moe_combine(d.x, d.handle, **options)
    with refused(me, ValueError, "moe_combine: y has 4 rows, but the dispatch gave 2 x 4"):
        uc.moe_combine(d.x, padded.handle)
    with refused(me, ValueError, "moe_redispatch: x has 3 tokens, but the handle's dispatch had 2"):
        uc.moe_redispatch(ones(me, 3, 8), d.handle)
    with refused(me, TypeError, "moe_redispatch: handle must come from moe_dispatch"):
        uc.moe_redispatch(ones(me, 2, 8), d)


@pytest.mark.cpu_only
def test_a_handle_from_another_group(me):
    with me.group.split(0) as other:
        d = dispatch(me, group=other)
        calls = (uc.moe_combine, d.x), (uc.moe_redispatch, ones(me, 2, 8))
        for op, operand in calls:
            with refused(me, ValueError, f"{op.__name__}: the handle is from .* another group"):
                op(operand, d.handle, group=me.group)
        me.assert_same(uc.moe_combine(d.x, d.handle, group=other), np.full((2, 8), 2, np.float32))
        assert uc.explain("moe_redispatch", ones(me, 2, 8), d.handle).backends
    for op, operand in calls:
        with pytest.raises(uc.CommError, match="closed"):
            op(operand, d.handle)


@pytest.mark.cpu_only
@pytest.mark.one_host
def test_a_handle_from_before_a_shrink(me):
    group = me.group.split(0)
    d = dispatch(me, group=group)
    me.group.barrier()  # a shrink would fail a peer that is still in the dispatch
    with group.shrink() as survivors:
        with pytest.raises(uc.CommError, match="closed"):
            uc.moe_combine(d.x, d.handle)
        with pytest.raises(ValueError, match="another group"):
            uc.moe_combine(d.x, d.handle, group=survivors)


@pytest.mark.cpu_only
@pytest.mark.one_host
@pytest.mark.fails_group
def test_ranks_that_redispatch_along_different_routes(me):
    handle = [dispatch(me).handle for _ in range(2)][me.rank]
    with pytest.raises(uc.MismatchError, match="handle from call"):
        uc.moe_redispatch(ones(me, 2, 8), handle)


@pytest.mark.cpu_only
@pytest.mark.frameworks("numpy")
def test_the_check_for_repeats_grows_with_the_slots(me):
    tokens, top_k = 256, 256
    ids = me.rng.permuted(np.tile(np.arange(top_k), (tokens, 1)), axis=1)
    given = np.ones((tokens, 1)), ids, np.ones(ids.shape), top_k, "padded", None, tokens
    tracemalloc.start()
    uc.moe_dispatch(*given, group=me.group)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < ids.size * top_k  # a byte for each pair of a token's slots
    ids[200, 255] = ids[200, 0]
    with refused(me, ValueError, f"moe_dispatch: topk_ids holds {ids[200, 0]} more than once"):
        uc.moe_dispatch(*given, group=me.group)
