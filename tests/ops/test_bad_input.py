"""Bad arguments are refused before anything is sent, and ranks that disagree all hear of it."""

import itertools
import re

import numpy as np
import pytest

import unicomm as uc

pytestmark = pytest.mark.sizes(2)


class Maker:
    """Makes tensors, and remembers what each held."""

    def __init__(self, me):
        self.me, self.made = me, []

    def __call__(self, *shape, dtype="float32"):
        return self.of(self.me.random(shape, dtype))

    def of(self, values):
        self.made.append((self.me.tensor(values), values))
        return self.made[-1][0]

    def mxfp8(self, *shape, blocks=1):
        return uc.MXFP8(self(*shape, dtype="uint8"), self(*shape[:-1], blocks, dtype="uint8"))

    def fp8(self, *shape, blocks=1, scales="float32"):
        return uc.FP8(self(*shape, dtype="uint8"), self(*shape[:-1], blocks, dtype=scales))

    def routed(self, ids=((0, 1), (2, 3)), experts=4, **options):
        return call(self(2, 8), self.of(ids), self(2, 2), experts, **options)


def call(*args, **kwargs):
    return args, kwargs


# For each op: its arguments from a Maker, the error, and what the message must show.
BAD = {
    "all_reduce": [
        (lambda t: call([1.0]), TypeError, "x must be a tensor.*list"),
        (lambda t: call(t(2), op="mean"), ValueError, "op.*'mean'"),
        (lambda t: call(t(2), op=["sum"]), ValueError, r"op.*\['sum'\]"),
        (lambda t: call(t(2, dtype="int32"), op="avg"), TypeError, "int32.*avg"),
        (lambda t: call(t(2, dtype="bool")), TypeError, "x is bool"),
        (lambda t: call(t(2), quant="fp4"), ValueError, "quant.*fp8_pow2.*fp4"),
        (lambda t: call(t(2), quant="mxfp8", op="max"), ValueError, "quant.*max"),
        (lambda t: call(t(2, dtype="int32"), quant="mxfp8"), TypeError, "int32.*quant"),
        (lambda t: call(t(2), out=t(3)), ValueError, r"out is float32\[3\].*float32\[2\]"),
        (lambda t: call(t(2), out=t(2, dtype="int32")), TypeError, "out is int32"),
        (lambda t: call(t(2), out=5), TypeError, "out must be a tensor"),
    ],
    "all_gather": [
        (lambda t: call(t(2), dim=1), ValueError, "dim=1"),
        (lambda t: call(t()), ValueError, "dim=0"),
        (lambda t: call(t(2), dim=0.0), TypeError, r"dim.*0\.0"),
        (lambda t: call(t(2), sizes=[2]), ValueError, r"sizes.*\[2\]"),
        (lambda t: call(t(2), sizes=[3, 3]), ValueError, r"sizes=\[3, 3\].*length 2"),
        (lambda t: call(t(2), sizes=2), TypeError, "sizes"),
        (lambda t: call(x := t(2), out=x), ValueError, r"out.*float32\[4\]"),
        (lambda t: call(t.mxfp8(2, 40)), ValueError, r"x\.scales.*\[2, 2\]"),
        (lambda t: call(t.mxfp8(2, 20), dim=1), ValueError, "blocks of 32"),
        (lambda t: call(t.fp8(2, 130)), ValueError, r"x\.scales.*\[2, 2\].*each 128"),
        (lambda t: call(t.fp8(2, 20, scales="uint8")), TypeError, r"x\.scales is uint8.*float32"),
        (lambda t: call(uc.MXFP8(*t.fp8(2, 20))), TypeError, r"x\.scales is float32.*uint8"),
        (lambda t: call(t.fp8(2, 64), dim=1), ValueError, "blocks of 128"),
    ],
    "reduce_scatter": [
        (lambda t: call(t(3)), ValueError, "length 3.*2 ranks"),
        (lambda t: call(t(3), sizes=[1, 1]), ValueError, r"sizes=\[1, 1\].*length 3"),
        (lambda t: call(t(3), sizes=[4, -1]), ValueError, r"sizes.*\[4, -1\]"),
    ],
    "broadcast": [
        (lambda t: call(t(2), src=2), ValueError, "src=2"),
        (lambda t: call(t(2), src=-1), ValueError, "src=-1"),
    ],
    "all_to_all": [
        (lambda t: call(t(3)), ValueError, "length 3.*2 ranks"),
        (lambda t: call(()), ValueError, "x must hold"),
        (lambda t: call((t(2), t(3))), ValueError, r"x\[1\].*length 3"),
        (lambda t: call(t(2), concat_dim=-2), ValueError, "concat_dim=-2"),
        (lambda t: call(t(3), send_sizes=[1, 1]), ValueError, r"send_sizes=\[1, 1\]"),
        (lambda t: call(t(2), send_sizes=[1, 1], recv_sizes=[2, 2]), ValueError, "recv_sizes"),
        (lambda t: call((t(2), t(2)), out=t(2)), ValueError, "out holds 1"),
    ],
    "all_gather_matmul": [
        (lambda t: call(t(2, 3), t(4, 5)), ValueError, "K=3.*K=4"),
        (lambda t: call(t(3), t(3, 5)), ValueError, r"a must.*\[3\]"),
        (lambda t: call(t(2, 3), t(3, 5, 1)), ValueError, r"b must.*\[3, 5, 1\]"),
        (lambda t: call(t(2, 3), t(3, 5, dtype="float16")), TypeError, "float32.*float16"),
        (lambda t: call(t(2, 3, dtype="int32"), t(3, 5)), TypeError, "a is int32"),
        (lambda t: call(t(2, 3), t(3, 5), bias=t(4)), ValueError, r"bias.*\[5\].*\[4\]"),
        (lambda t: call(t(3, 2, 3), t(3, 5), trans_a=True), ValueError, "trans_a"),
        (lambda t: call(t(3), t(3, 5), trans_a=True), ValueError, r"a must.*\[K, ..., M\]"),
        (lambda t: call(t(3, 2, 4), t(2, 3, 5), trans_a=True), ValueError, "all dims but the last"),
        (lambda t: call(t(2, 3), t(5, 1, 3), trans_b=True), ValueError, "trans_b needs a 2-D b"),
        (
            lambda t: call(t.fp8(3, 2), t(3, 5), trans_a=True, return_gathered=True),
            ValueError,
            "return_gathered cannot give an FP8 a with trans_a",
        ),
        (lambda t: call(t(2, 3), t(3, 5), out_dtype="int8"), TypeError, "out_dtype.*int8"),
        (lambda t: call(t(2, 32), t.mxfp8(32, 32)), ValueError, "trans_b=True"),
        (lambda t: call(t(2, 32), t.fp8(32, 32)), ValueError, "an FP8 b.*trans_b=True"),
        (lambda t: call(t(2, 3), ()), ValueError, "at least one weight"),
        (lambda t: call(t(2, 3), (t(3, 5), t(4, 5))), ValueError, r"b\[1\].*K=3.*K=4"),
        (lambda t: call(t(2, 3), (t(3, 5), None)), TypeError, r"b\[1\] must be a tensor"),
        (lambda t: call(t(2, 3), (t(3, 5),), bias=t(5)), TypeError, "bias must be a tuple"),
        (lambda t: call(t(2, 3), (t(3, 5),), bias=(t(5), None)), ValueError, "bias holds 2"),
        (
            lambda t: call(t(2, 32), (t(4, 32), t.fp8(4, 32)), trans_b=True),
            TypeError,
            r"b\[0\] is float32, but b\[1\] is FP8",
        ),
    ],
    "matmul_reduce_scatter": [
        (lambda t: call(t(2, 3), t(4, 5)), ValueError, "K=3.*K=4"),
        (lambda t: call(t(3, 4), t(4, 5)), ValueError, "length 3.*2 ranks"),
        (lambda t: call(t(2, 4), None), TypeError, "b must be a tensor"),
    ],
    "all_reduce_rmsnorm": [
        (lambda t: call(t(2, 4), t(4), t(4)), ValueError, r"residual.*\[2, 4\]"),
        (lambda t: call(t(2, 4), t(2, 4), t(2)), ValueError, r"weight.*\[4\]"),
        (lambda t: call(t(4), t(4), t(4), eps=-1), ValueError, "eps.*-1"),
        (lambda t: call(t(4), t(4), t(4), eps="1"), TypeError, "eps"),
        (lambda t: call(t(4), t(4), t(4), weight_offset="1"), TypeError, "weight_offset"),
        (lambda t: call(t(4), t(4), t(4), weight_offset=np.inf), ValueError, "weight_offset.*inf"),
        (lambda t: call(t(4), t(4), t(4), quant="int8"), ValueError, "quant.*int8"),
    ],
    "swap_batch_vocab": [
        (lambda t: call(t(6, 4), tokens_per_request=2), ValueError, "3 requests.*2 ranks"),
        (lambda t: call(t(6, 4), tokens_per_request=0), ValueError, "tokens_per_request"),
        (lambda t: call(t(6)), ValueError, r"logits.*\[6\]"),
    ],
    "helix_all_to_all": [
        (lambda t: call(t(3, 4), t(3, 2)), ValueError, r"partial_o.*\[3, 4\]"),
        (lambda t: call(t(2, 4), t(2, 3)), ValueError, "stats.*even"),
        (lambda t: call(t(2, 4), t(2, 2, dtype="float16")), TypeError, "stats is float16"),
        (lambda t: call([t(4)] * 3, t(2, 2)), ValueError, "partial_o holds 3 tensors, for 2"),
        (lambda t: call([t(4), t(5)], t(2, 2)), ValueError, r"partial_o\[1\] is float32\[5\]"),
        (lambda t: call(t(2, 4), [t(2), 1.0]), TypeError, r"stats\[1\] must be a"),
        (lambda t: call(t(2, 4), []), TypeError, "stats must be a tensor, or hold"),
    ],
    "helix_merge": [
        (lambda t: call(t(2, 4), t(2, 4)), ValueError, r"stats.*\[2, 4\]"),
        (lambda t: call(t(2, 4), t()), ValueError, r"stats.*\[\]"),
    ],
    "moe_dispatch": [
        (lambda t: t.routed([[0, 4], [1, 2]]), ValueError, "topk_ids holds 4.*num_experts=4"),
        (lambda t: t.routed([[0, 1], [1, -2]]), ValueError, "topk_ids holds -2"),
        (lambda t: t.routed([[0, 1], [2**32, 1]]), ValueError, f"topk_ids holds {2**32}"),
        (lambda t: t.routed(experts=5), ValueError, "num_experts=5.*2 ranks"),
        (lambda t: t.routed(experts=0), ValueError, "num_experts.*0"),
        (lambda t: t.routed([[0.0, 1], [2, 3]]), TypeError, "topk_ids is float64"),
        (lambda t: t.routed([[0, 1]]), ValueError, r"topk_ids.*\[1, 2\]"),
        (lambda t: t.routed([[0], [1]]), ValueError, r"topk_weights.*\[2, 1\]"),
        (lambda t: t.routed(layout="token"), ValueError, "layout.*token"),
        (lambda t: t.routed(max_tokens=1), ValueError, "2 tokens.*max_tokens=1"),
    ],
    "send": [
        (lambda t: call(t(2), t.me.rank), ValueError, "dst="),
        (lambda t: call(t(2), 2), ValueError, "dst=2"),
    ],
    "recv": [(lambda t: call(t(2), "0"), TypeError, "src")],
}


def assert_usable(me):
    me.assert_same(uc.all_reduce(me.tensor([me.rank + 1]), group=me.group), [3])


@pytest.mark.parametrize("op", BAD)
def test_refused_on_every_rank(me, op):
    for arguments, error, pattern in BAD[op]:
        maker = Maker(me)
        args, kwargs = arguments(maker)
        with pytest.raises(error, match=f"^{op}: .*{pattern}"):
            getattr(uc, op)(*args, **kwargs, group=me.group)
        for tensor, values in maker.made:
            me.assert_same(tensor, values)
    assert_usable(me)


def test_a_cached_plan_does_not_skip_the_checks(me):
    t = Maker(me)
    uc.all_reduce(t(2), out=t(2), group=me.group)
    with pytest.raises(ValueError, match="all_reduce: out is"):
        uc.all_reduce(t(2), out=t(1), group=me.group)
    uc.broadcast(t(2), src=1, group=me.group)
    with pytest.raises(TypeError, match="broadcast: src"):
        uc.broadcast(t(2), src=1.0, group=me.group)
    uc.moe_dispatch(*t.routed()[0], group=me.group)
    with pytest.raises(ValueError, match="moe_dispatch: topk_ids holds 9"):
        uc.moe_dispatch(*t.routed([[0, 9], [1, 2]])[0], group=me.group)
    assert_usable(me)


def test_moe_combine(me):
    t = Maker(me)
    handle = uc.moe_dispatch(*t.routed()[0], group=me.group).handle
    for y, weights, error, pattern in (
        (t(3, 8), None, ValueError, "y has 3 rows.*4"),
        (t(4), None, ValueError, r"y must.*\[4\]"),
        (t(4, 8, dtype="int32"), None, TypeError, "y is int32"),
        (t(4, 8), t(4), ValueError, r"weights.*\[4, 1\]"),
    ):
        with pytest.raises(error, match=f"^moe_combine: {pattern}"):
            uc.moe_combine(y, handle, weights=weights)
    with pytest.raises(TypeError, match="moe_combine: handle"):
        uc.moe_combine(t(4, 8), None)
    ones = np.ones((4, 8), np.float32)
    me.assert_same(uc.moe_combine(me.tensor(ones), handle), 2 * ones[:2])


def test_formats(me):
    t = Maker(me)
    for op, args, kwargs, error, pattern in (
        (uc.mxfp8_quantize, [t(4)], {"rounding": "up"}, ValueError, "rounding.*up"),
        (uc.mxfp8_quantize, [t(4, dtype="int8")], {}, TypeError, "x is int8"),
        (uc.mxfp8_quantize, [t()], {}, ValueError, "x must have shape"),
        (uc.mxfp8_dequantize, [t(4)], {}, TypeError, "q must be an MXFP8"),
        (uc.mxfp8_dequantize, [t.mxfp8(33)], {}, ValueError, r"q\.scales.*\[2\]"),
        (uc.mxfp8_dequantize, [t.mxfp8(4), "int8"], {}, TypeError, "dtype.*int8"),
        (uc.mxfp8_dequantize, [t.fp8(4)], {}, TypeError, "q must be an MXFP8, not FP8"),
        (uc.fp8_quantize, [t(4)], {"power_of_two": "no"}, TypeError, "power_of_two.*'no'"),
        (uc.fp8_quantize, [t(4, dtype="float64")], {}, TypeError, "x is float64"),
        (uc.fp8_dequantize, [t.mxfp8(4)], {}, TypeError, "q must be an FP8, not MXFP8"),
        (uc.fp8_dequantize, [t.fp8(129)], {}, ValueError, r"q\.scales.*\[2\]"),
    ):
        with pytest.raises(error, match=f"^{op.__name__}: {pattern}"):
            op(*args, **kwargs)


@pytest.mark.frameworks("torch", "paddle", "mixed")
def test_two_frameworks_in_one_call(me):
    x, foreign = me.tensor(me.random([2, 2])), me.random([2, 2])
    with pytest.raises(TypeError, match=f"all_gather_matmul: b is a numpy.*{me.framework}"):
        uc.all_gather_matmul(x, foreign, group=me.group)
    with pytest.raises(TypeError, match=f"all_reduce: out is a numpy.*{me.framework}"):
        uc.all_reduce(x, out=foreign, group=me.group)
    assert_usable(me)


@pytest.mark.gpu
@pytest.mark.frameworks("torch")
def test_two_devices_in_one_call(me):
    x = me.tensor(me.random([2, 2]))
    with pytest.raises(ValueError, match=r"all_gather_matmul: b is on cpu.*cuda"):
        uc.all_gather_matmul(x, x.cpu(), group=me.group)
    with pytest.raises(ValueError, match=r"all_reduce: out is on cpu.*cuda"):
        uc.all_reduce(x, out=x.cpu(), group=me.group)
    assert_usable(me)


@pytest.mark.frameworks("torch")
def test_torch_tensors_that_are_not_plain_memory(me):
    x = me.tensor(me.random([2, 2]))
    uc.all_reduce(x, group=me.group)
    for bad, pattern in ((x.to_sparse(), "sparse"), (x.to("meta"), "meta")):
        with pytest.raises(TypeError, match=f"all_reduce: x is a {pattern}"):
            uc.all_reduce(bad, group=me.group)
    with pytest.raises(ValueError, match="all_reduce: out is expanded"):
        uc.all_reduce(x, out=x[:1].expand(2, 2), group=me.group)
    assert_usable(me)


def test_outs_that_share_memory(me):
    x, memory = me.tensor(me.random([me.size])), me.tensor(me.random([2 * me.size]))
    uc.all_to_all((x, x), out=(memory[: me.size], memory[me.size :]), group=me.group)
    with pytest.raises(ValueError, match=r"all_to_all: out\[0\] and out\[1\] share memory"):
        uc.all_to_all((x, x), out=(memory[: me.size], memory[me.size - 1 : -1]), group=me.group)
    assert_usable(me)


def strided(me, memory, shape, strides, offset=0):
    return me.kit._view(memory, shape, strides, offset)


def test_an_out_is_refused_exactly_if_it_overlaps_itself(me):
    for shape in ((3, 2), (2, 1, 4), (2, 3, 2)):
        parts = me.each(shape)
        for strides in me.rng.integers(1, 8, (25, len(shape))).tolist():
            out = strided(me, me.tensor(np.zeros(64, np.float32)), shape, strides)
            places = {np.dot(index, strides) for index in np.ndindex(shape)}
            if len(places) == parts[0].size:
                uc.all_reduce(me.mine(parts), out=out, group=me.group)
                me.assert_same(out, parts[0] + parts[1])
                continue
            with pytest.raises(ValueError, match=r"all_reduce: out .* elements share memory"):
                uc.all_reduce(me.mine(parts), out=out, group=me.group)
    window = strided(me, me.tensor(np.zeros(4, np.float32)), (3, 2), (1, 1))
    pattern = r"recv: out float32\[3, 2\] has strides of \[4, 4\] bytes"
    with me.group.split(0) as group, pytest.raises(ValueError, match=pattern):
        uc.recv(window, 1 - me.rank, group=group)
    assert_usable(me)


def test_strided_outs_are_refused_exactly_if_they_overlap_each_other(me):
    x = me.tensor(np.float32([1, 2]) + 10 * me.rank), me.tensor(np.float32([3, 4]) + 10 * me.rank)
    for step, other_step, offset in itertools.product((1, 2, 3), (1, 2), (0, 1, 2, 3)):
        memory = me.tensor(np.zeros(8, np.float32))
        out = strided(me, memory, [2], [step], 1), strided(me, memory, [2], [other_step], offset)
        if {1, 1 + step} & {offset, offset + other_step}:
            with pytest.raises(ValueError, match=r"out\[0\] and out\[1\] share memory"):
                uc.all_to_all(x, out=out, group=me.group)
        else:
            uc.all_to_all(x, out=out, group=me.group)
            me.assert_same(out[0], np.float32([1, 11]) + me.rank)
            me.assert_same(out[1], np.float32([3, 13]) + me.rank)


def test_a_wrong_out_is_refused_before_sizes_are_exchanged(me):
    t = Maker(me)
    x, shared, foreign = t(3, 4), t(5, 4), [0.0]
    if me.framework != "numpy":
        foreign = me.random([3, 4])
    with me.group.split(0) as group:
        # Rank 1 makes none of these calls, so one that began to exchange would never return.
        for given, out, error, pattern in (
            (x, t(2, 4, dtype="int32"), TypeError, r"out is int32.* is float32\[\*, 4\]"),
            (x, t(2, 5), ValueError, r"out is float32\[2, 5\].* is float32\[\*, 4\]"),
            (x, t(8), ValueError, r"out is float32\[8\]"),
            (x, [foreign], TypeError, "out (must be a tensor|is a numpy)"),
            (x, strided(me, t(5), (2, 4), (1, 1)), ValueError, "out .* elements share memory"),
            ((x, x), t(2, 4), ValueError, "out holds 1"),
            ((x, x), (shared[:2], shared[1:3]), ValueError, r"out\[0\] and out\[1\]"),
        ) * (me.rank == 0):
            with pytest.raises(error, match=f"^all_to_all: {pattern}"):
                uc.all_to_all(given, send_sizes=[1, 2], out=out, group=group)
        me.group.barrier()
    parts, out = me.each([3, 4]), t(2 + 2 * me.rank, 4)
    with pytest.raises(ValueError, match=r"all_to_all: out is float32\[3, 4\], but the result is"):
        uc.all_to_all(x, send_sizes=[1, 2], out=t(3, 4), group=me.group)
    assert uc.all_to_all(me.mine(parts), send_sizes=[1, 2], out=out, group=me.group) is out
    me.assert_same(out, np.concatenate([np.split(part, [1])[me.rank] for part in parts]))


@pytest.mark.frameworks("torch")
def test_torch_tensors_without_data(me):
    import torch

    x = me.tensor(me.random([2]))
    for _ in range(2):
        uc.all_reduce(x, group=me.group)
    with pytest.raises(TypeError, match="all_reduce: x has no data"):
        torch.vmap(lambda row: uc.all_reduce(row, group=me.group))(x.expand(3, 2))
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="all_reduce: x has no data"):
        uc.all_reduce(x, group=me.group)
    assert_usable(me)


@pytest.mark.frameworks("numpy")
def test_numpy_arrays_that_cannot_serve(me):
    for bad, pattern in ((np.array([None]), "pointers"), (np.ma.zeros(2), "masked")):
        with pytest.raises(TypeError, match=f"all_gather: x .*{pattern}"):
            uc.all_gather(bad, group=me.group)
    with pytest.raises(TypeError, match="all_reduce: x is >f4"):
        uc.all_reduce(np.zeros(2, ">f4"), group=me.group)
    x = np.zeros(2)
    uc.all_reduce(x, out=x, group=me.group)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="all_reduce: out is read-only"):
        uc.all_reduce(x, out=x, group=me.group)
    assert_usable(me)


def assert_mismatch(me, action, *shown):
    def attempt():
        action()
        me.group.check()
        me.group.barrier()  # a device may finish its part before the other rank has called

    with pytest.raises(uc.MismatchError) as caught:
        attempt()
    for text in shown:
        assert text in str(caught.value)
    assert caught.value.ranks == [0, 1]
    with pytest.raises(uc.MismatchError, match=re.escape(str(caught.value))):
        assert_usable(me)


@pytest.mark.fails_group
def test_refused_on_one_rank(me):
    x = me.tensor(me.random([4]))
    if me.rank:
        with pytest.raises(ValueError, match="all_reduce: op"):
            uc.all_reduce(x, op="mean", group=me.group)
    # Rank 1's second call is just like rank 0's first, and must not pair with it.
    assert_mismatch(me, lambda: uc.all_reduce(x, group=me.group), "float32[4]", "refused", "mean")


# From a Maker and the rank, an op and its arguments; then what the message must show.
DISAGREEMENTS = {
    "length": (lambda t, r: ("all_reduce", call(t(8 - 2 * r))), "float32[8]", "float32[6]"),
    "dtype": (
        lambda t, r: ("all_reduce", call(t(8, dtype=["float32", "int32"][r]))),
        "float32[8]",
        "int32[8]",
    ),
    "shape": (lambda t, r: ("all_gather", call(t(2 + r, 3 - r))), "[2, 3]", "[3, 2]"),
    "op": (lambda t, r: (["all_reduce", "broadcast"][r], call(t(2))), "all_reduce", "broadcast"),
    "reduction": (lambda t, r: ("all_reduce", call(t(2), op=["sum", "max"][r])), "sum", "max"),
    "src": (lambda t, r: ("broadcast", call(t(2), src=r)), "src=0", "src=1"),
    "sizes": (
        lambda t, r: ("reduce_scatter", call(t(3), sizes=[1 + r, 2 - r])),
        "[1, 2]",
        "[2, 1]",
    ),
    "recv_sizes": (
        lambda t, r: ("all_to_all", call(t(2), send_sizes=[1, 1], recv_sizes=[1, 2 - r])),
        "4 bytes",
        "expects 8",
    ),
    "experts": (lambda t, r: ("moe_dispatch", t.routed(experts=4 + 2 * r)), "=4", "=6"),
}


@pytest.mark.fails_group
@pytest.mark.parametrize(
    "kind",
    # A new group on a device takes seconds.
    ["length", *(pytest.param(k, marks=pytest.mark.cpu_only) for k in list(DISAGREEMENTS)[1:])],
)
def test_caller_mismatch(me, kind):
    describe, *shown = DISAGREEMENTS[kind]
    op, (args, kwargs) = describe(Maker(me), me.rank)
    assert_mismatch(me, lambda: getattr(uc, op)(*args, **kwargs, group=me.group), *shown)


@pytest.mark.fails_group
@pytest.mark.parametrize("known", [pytest.param(False, marks=pytest.mark.cpu_only), True])
@pytest.mark.one_host
def test_mismatch_of_sizes_that_choose_different_algorithms(me, known):
    inputs = [me.tensor(np.ones(length, np.float32)) for length in (8, 2**20)]
    for x in inputs * 2 * known:  # nothing is then left to plan, and a device launches at once
        uc.all_reduce(x, group=me.group)
    small, large = (uc.explain("all_reduce", x, group=me.group) for x in inputs)
    assert small.implementation != large.implementation or small.backends == ["nccl"]
    shown = "float32[8]", f"float32[{2**20}]"
    assert_mismatch(me, lambda: uc.all_reduce(inputs[me.rank], group=me.group), *shown)


@pytest.mark.cpu_only
@pytest.mark.fails_group
def test_combining_with_different_handles(me):
    t = Maker(me)
    d = [uc.moe_dispatch(*t.routed()[0], group=me.group) for _ in range(2)][me.rank]
    assert_mismatch(me, lambda: uc.moe_combine(d.x, d.handle), "moe_combine", "handle from call")
