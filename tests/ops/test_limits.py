"""Each limit in docs/ops.md: a call at it works, and one just above it is refused."""

import numpy as np
import pytest

import dense
import unicomm as uc
from moe_layer import check_layer, random_routing
from unicomm._registry.frameworks import framework_of, kernels_for

pytestmark = pytest.mark.sizes(2)

#: The most that each framework's own operators take.
MOST_DIMS = {"numpy": 64, "torch": 64, "paddle": 9}


def assert_refused(me, op, pattern, *args, **options):
    with pytest.raises(ValueError, match=f"^{op}: .*{pattern}"):
        getattr(uc, op)(*args, **options, group=me.group)
    me.assert_same(uc.all_reduce(me.tensor([1]), group=me.group), [2])


def test_tensors_in_one_all_to_all(me):
    tensors = [me.each([2, index]) for index in range(64)]
    x = [*map(me.mine, tensors)]
    for found, parts in zip(uc.all_to_all(x, group=me.group), tensors, strict=True):
        me.assert_same(found, np.stack(parts)[:, me.rank])
    assert_refused(me, "all_to_all", "1 to 64 tensors, not 65", [*x, x[0]])


@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.parametrize("max_tokens", [None, 3])
def test_experts_and_top_k(me, layout, max_tokens):
    x, (ids, weights) = me.each([3, 5]), random_routing(me, [3, 3], 256, 65_536)
    ids[0][0] = 65_535  # every slot of a token in use, and on the last expert
    check_layer(me, x, ids, weights, 65_536, layout, max_tokens=max_tokens)
    routed = [*map(me.mine, (x, ids, weights))]
    assert_refused(me, "moe_dispatch", "1 to 65536, not 65538", *routed, 65_538, layout)
    routed[1:] = map(me.mine, random_routing(me, [3, 3], 257, 2))
    assert_refused(me, "moe_dispatch", r"K at most 256, not \[3, 257\]", *routed, 2, layout)


@pytest.mark.parametrize("top_k", [0, 1, 256])
def test_max_tokens(me, top_k):
    most = (2**31 - 1) // (2 * max(top_k, 1))
    routed = [*map(me.mine, (me.each([1, 4]), *random_routing(me, [1, 1], top_k, 2)))]
    # Running it would take tens of gigabytes, and `explain` makes the same checks.
    assert uc.explain("moe_dispatch", *routed, 2, max_tokens=most, group=me.group).implementation
    for above in (most + 1, 2**32, 2**64):
        pattern = f"max_tokens={above}.* above the limit of {2**31 - 1}"
        assert_refused(me, "moe_dispatch", pattern, *routed, 2, max_tokens=above)
    assert_refused(me, "moe_dispatch", "max_tokens=-1", *routed, 2, max_tokens=-1)


@pytest.mark.cpu_only
@pytest.mark.frameworks("numpy")
def test_tokens(me):
    def routed(tokens):  # expanded, so they take no memory
        shapes = {np.float16: (tokens, 1), np.int32: (tokens, 8), np.float32: (tokens, 8)}
        return [np.broadcast_to(dtype(0), shape) for dtype, shape in shapes.items()]

    assert uc.explain("moe_dispatch", *routed(2**27 - 1), 2, group=me.group).implementation
    assert_refused(me, "moe_dispatch", f"{2**27} tokens.* above the limit", *routed(2**27), 2)


def test_a_combine_over_4096_ranks(me):
    """The local step alone: in the "rank" layout a token has a slot for each rank."""
    rows, index = me.random([256, 5], "float64"), np.full((2, 4096), -1, np.int32)
    index[0, 15::16], index[1, 4095] = range(256), 7
    given, out = me.tensor(rows), me.tensor(np.zeros((2, 5)))
    framework = framework_of(out)
    kernels = kernels_for(framework, framework.spec(out).device)
    kernels.sum_rows(given, me.tensor(index), None, None, out)
    me.assert_close(out, [rows.sum(0), rows[7]], "float64")


@pytest.mark.frameworks("numpy", "torch")
def test_lengths_past_int32(me):
    rows, group = 2**32 + 2, me.group
    x = me.tensor(np.empty((rows, 0), np.float32))
    assert uc.all_gather(x, group=group).shape == (2 * rows, 0)
    share = uc.reduce_scatter(x, sizes=[1, rows - 1], group=group)
    assert share.shape == ([1, rows - 1][me.rank], 0)
    arrived = uc.all_to_all(x, send_sizes=[1, rows - 1], group=group)
    assert arrived.shape == (2 * share.shape[0], 0)


def test_as_many_dimensions_as_the_framework_has(me):
    """Each result and gradient equals that of the same call without the dims of length 1."""
    dims = uc.all_reduce(me.tensor([MOST_DIMS[me.framework]]), op="min", group=me.group).item()
    group, ones = me.exact, (1,) * (dims - 3)
    parts, stats = me.each([4, 2, 32]), np.abs(me.random([4, 2, 2]))
    weight, b = me.tensor(me.random([32])), me.tensor(me.random([32, 3]))
    calls = [
        lambda x, s: uc.all_reduce(x, group=group),
        lambda x, s: uc.all_reduce(x, quant="mxfp8", group=group),
        lambda x, s: uc.all_gather(x, dim=-1, group=group),
        lambda x, s: uc.reduce_scatter(x, group=group),
        lambda x, s: uc.reduce_scatter(x, dim=-1, group=group),
        lambda x, s: uc.reduce_scatter(x, quant="mxfp8", group=group),
        lambda x, s: uc.reduce_scatter(x, dim=-1, quant="mxfp8", group=group),
        lambda x, s: uc.all_to_all(x, concat_dim=-1, group=group),
        lambda x, s: uc.broadcast(x, src=1, group=group),
        lambda x, s: uc.all_gather_matmul(x, b, group=group),
        lambda x, s: uc.matmul_reduce_scatter(x, b, group=group),
        lambda x, s: uc.all_reduce_rmsnorm(x, x, weight, group=group)[0],
        lambda x, s: uc.helix_merge(x, s, group=group),
        lambda x, s: uc.mxfp8_dequantize(uc.mxfp8_quantize(x)),
    ]

    def padded(array):
        return array.reshape(len(array), *ones, *array.shape[1:])

    def results(call, arrays):
        x, s = (me.tensor(array, grad=me.framework != "numpy") for array in arrays)
        y = call(x, s)
        if me.framework == "numpy" or not me.kit.needs_grad(y):
            return [me.numpy(y)]
        y.backward(me.tensor(me.numpy(y)))
        return [me.numpy(y), me.numpy(x.grad)]

    x = me.tensor(padded(parts[me.rank]), "transposed")
    me.assert_same(uc.all_reduce(x, group=group), padded(dense.reduce(parts)))
    for call in calls:
        plain = results(call, [parts[me.rank], stats])
        found = results(call, [padded(parts[me.rank]), padded(stats)])
        for result, expected in zip(found, plain, strict=True):
            assert result.shape == padded(expected).shape
            np.testing.assert_allclose(result.ravel(), expected.ravel(), 1e-5, 1e-5)
