"""The fused GPU paths at the sizes that select them, with ranks as processes."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import dense
import unicomm as uc
from moe_layer import check_layer, random_routing
from ranks import Pool, Team
from unicomm._conformance import cases

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks("torch")]


def small_integers(me, *shape):
    """Their products and sums are exact, whichever way a GEMM adds them."""
    return [me.rng.integers(-3, 4, shape).astype(np.float32) for _ in range(me.size)]


@contextlib.contextmanager
def as_between_gpus():
    """On one GPU `cuda` hides nothing. The GEMMs also count as slow, so that they are cut."""
    with (
        mock.patch("unicomm_cuda._topology.Topology.is_worth_hiding", return_value=True),
        mock.patch("unicomm_cuda._topology.Topology.bytes_per_second", 40e9),
        mock.patch("unicomm_cuda._overlap.OVERLAP_BYTES", 32 << 20),
        mock.patch.dict("_unicomm_shared.gpu.cuts._FLOPS", {4: 400e9}),
    ):
        yield


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("rows", [1030, 4500], ids=["one round", "several"])
def test_matmuls_that_overlap(me, rows):
    with as_between_gpus():
        check_large_matmuls(me, rows)


@pytest.mark.sizes(2)
def test_large_matmuls_on_one_gpu(me):
    check_large_matmuls(me, 600)


def check_large_matmuls(me, rows):
    shards, weights = small_integers(me, rows, 2048), small_integers(me, 2048, 24)
    a, b, bias = me.mine(shards), me.mine(weights), np.arange(24, dtype=np.float32)
    assert "gather_ahead: " in uc.explain("all_gather_matmul", a, b, group=me.group)
    for _ in range(2):
        y, gathered = uc.all_gather_matmul(
            a, b, bias=me.tensor(bias), return_gathered=True, group=me.group
        )
        me.assert_same(gathered, np.concatenate(shards))
        me.assert_same(y, np.concatenate(shards) @ weights[me.rank] + bias)

    lefts, rights = small_integers(me, me.size * rows, 8), small_integers(me, 8, 2048)
    a, b = me.mine(lefts), me.mine(rights)
    assert "scatter_behind: " in uc.explain("matmul_reduce_scatter", a, b, group=me.group)
    total = sum(left @ right for left, right in zip(lefts, rights, strict=True))
    for _ in range(2):
        y = uc.matmul_reduce_scatter(a, b, group=me.group)
        me.assert_same(y, np.split(total, me.size)[me.rank])


@pytest.mark.sizes(2)
def test_fp8_is_multiplied_as_it_is_on_hopper(me):
    import torch

    with mock.patch("torch._scaled_mm", side_effect=torch._scaled_mm) as gemm:
        cases.fp8.matmuls_that_fit_an_fp8_gemm(me, 100, 512)
    assert gemm.call_count == (2 if torch.cuda.get_device_capability() == (9, 0) else 0)


@pytest.mark.sizes(2)
def test_a_float32_product_of_fp8_keeps_its_precision(me):
    """Rows differ by more than float16's range, and some are zero or NaN."""

    def operand(rows):
        parts = [
            np.abs(part) * 10 ** me.rng.uniform(-2, 14, (rows, 1)).astype(np.float32)
            for part in me.each([rows, 2500])
        ]
        for part in parts:
            part[3], part[5, 7] = 0, np.nan
        return me.quantized(parts[me.rank], "fp8"), [dense.through("fp8", part) for part in parts]

    (a, lefts), (b, rights), bias = operand(512), operand(520), np.abs(me.random([520]))
    options = {"bias": me.tensor(bias), "trans_b": True, "out_dtype": "float32", "group": me.group}
    for op, expected in cases.matmul.products(me, lefts, [right.T for right in rights], bias):
        np.testing.assert_allclose(me.numpy(op(a, b, **options)), expected, rtol=2e-5)


@pytest.mark.sizes(2, 3)
def test_overlapping_matmuls_replay_in_a_graph(me):
    import torch

    x, w = torch.zeros(600, 2, 2048, device="cuda"), torch.eye(2048, device="cuda")

    def layer():
        hidden = uc.all_gather_matmul(x, w, group=me.group)
        return uc.matmul_reduce_scatter(hidden, w, group=me.group)

    graph = torch.cuda.CUDAGraph()
    with as_between_gpus():
        layer()
        with torch.cuda.graph(graph):
            y = layer()
    for _ in range(3):
        x.random_(100)
        graph.replay()
        assert torch.equal(y, me.size * x)


@pytest.mark.sizes(3)
@pytest.mark.parametrize("shape", [(1, 4096), (5, 4099), (3, 16_000), (300, 1000), (330, 7168)])
def test_rmsnorm(me, shape):
    parts, residuals = me.each(shape, "bfloat16"), me.each(shape, "bfloat16")
    weight = me.random(shape[1:], "bfloat16")
    h = sum(part.astype(np.float32) for part in (*parts, residuals[me.rank]))
    x, residual = me.mine(parts, ["dense", "offset"][me.rank % 2]), me.mine(residuals)
    normed, found = uc.all_reduce_rmsnorm(x, residual, me.tensor(weight), group=me.exact)
    me.assert_same(found, h.astype(weight.dtype))
    scale = np.sqrt((dense.wide(h) ** 2).mean(-1, keepdims=True) + 1e-6)
    me.assert_close(normed, h / scale * dense.wide(weight), "bfloat16")


@pytest.mark.sizes(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 4099), (1500, 72)])
@pytest.mark.parametrize("used", [1, 2])
def test_rmsnorms_gradients(me, shape, dtype, used):
    import torch

    leaves = [me.mine(me.each(dims, dtype), grad=True) for dims in (shape, shape, shape[-1:])]
    results = uc.all_reduce_rmsnorm(*leaves, eps=0.1, weight_offset=1, group=me.group)
    grads = [me.mine(me.each(shape, dtype), "offset") for _ in range(used)]
    found = torch.autograd.grad(results[:used], leaves, grads)
    h, weight = (tensor.detach().double().requires_grad_() for tensor in (results[1], leaves[2]))
    normed = torch.nn.functional.rms_norm(h, shape[-1:], weight + 1, 0.1)
    expected = torch.autograd.grad([normed, h + 0][:used], [h, weight], [g.double() for g in grads])
    expected = uc.all_reduce(expected[0], group=me.group), *expected
    for tensor, wanted in zip(found, expected, strict=True):
        me.assert_close(tensor, me.numpy(wanted), dtype, scale=max(wanted.abs().max().item(), 1))


@pytest.mark.sizes(4)
@pytest.mark.parametrize("shape", [(135, 4099), (700, 7168), (9000, 72)])
def test_rmsnorm_in_two_shots(me, shape):
    test_rmsnorm(me, shape)
    x = me.mine(me.each(shape))
    normed, _ = uc.all_reduce_rmsnorm(x, x, x[0], group=me.exact)
    few, _ = uc.all_reduce_rmsnorm(x[:2], x[:2], x[0], group=me.exact)
    me.assert_same(normed[:2], me.numpy(few))


@pytest.mark.sizes(3)
@pytest.mark.parametrize(("rows", "width"), [(700, 128), (3000, 72), (40_000, 64), (9, 2001)])
def test_helix_merge(me, rows, width):
    partial, lse = me.each((rows, me.size, width)), me.each((rows, me.size, 1))
    stats = [np.concatenate([m, np.ones_like(m)], -1) for m in lse]
    weights = np.exp(dense.wide(np.stack(lse)))
    expected = (weights * np.stack(partial)).sum(0) / weights.sum(0)
    merged = uc.helix_merge(me.mine(partial), me.mine(stats), group=me.group)
    me.assert_close(merged, expected[:, me.rank])
    if rows == 40_000:  # more than the inbox holds
        explanation = uc.explain("helix_merge", me.mine(partial), me.mine(stats), group=me.group)
        assert explanation.implementation == "portable"


@pytest.mark.sizes(3)
@pytest.mark.parametrize("sharing", [(), (1,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize(("tokens", "width"), [([1500, 0, 900], 2048), ([3, 5, 2], 150_000)])
def test_moe_over_many_rounds_and_from_shared_tensors(me, tokens, width, sharing):
    import torch

    ids, weights = random_routing(me, tokens, 4, 6)
    x = torch.randn(tokens[me.rank], width, device="cuda")
    ids, weights = me.mine(ids), me.mine(weights)
    d = uc.moe_dispatch(x, ids, weights, 6, group=me.group)
    y = d.x * (d.topk_ids + 2 * me.rank + 1)
    room = uc.shared_like(x.new_empty(4 * sum(tokens), width), group=me.group)
    if me.rank in sharing:
        y = room[: len(y)].copy_(y)
    combined = uc.moe_combine(y, d.handle, weights=d.topk_weights)
    expected = x * (weights * (ids + 1)).sum(1, keepdim=True)
    torch.testing.assert_close(combined, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.sizes(2)
@pytest.mark.parametrize("layout", ["expert", "rank"])
@pytest.mark.parametrize(("top_k", "experts", "limit"), [(8, 40_000, None), (40, 64, 2100)])
def test_routing_of_many_slots_and_experts(me, layout, top_k, experts, limit):
    ids, weights = random_routing(me, [2000, 333], top_k, experts)
    x = [me.random([len(table), 8]) for table in ids]
    check_layer(me, x, ids, weights, experts, layout, max_tokens=limit)


def every_kernel(me):
    from _unicomm_shared.gpu.driver import gpu

    me.tensor(np.ones(1))  # starts CUDA
    gpu(0).uuid = f"{me.rank:032x}"  # so that each rank gets the blocks of a GPU of its own
    for elements in (100, 50_000, 700_001):
        parts = me.each([me.size, elements // me.size])
        me.assert_same(uc.all_reduce(me.mine(parts), group=me.exact), dense.reduce(parts))
        share = uc.reduce_scatter(me.mine(parts), group=me.exact)
        me.assert_same(share, dense.reduce(parts)[me.rank : me.rank + 1])
        swapped = uc.swap_batch_vocab(me.mine(parts), group=me.exact)
        me.assert_same(swapped, np.concatenate(parts, 1)[me.rank : me.rank + 1])
    test_rmsnorm(me, (1, 4096))
    test_rmsnorm(me, (70, 4096))
    test_helix_merge(me, 300, 128)
    ids, weights = random_routing(me, [40 * rank for rank in range(me.size)], 6, 3 * me.size)
    x = [me.random([len(table), 72]) for table in ids]
    for layout in ("expert", "rank"):
        check_layer(me, x, ids, weights, 3 * me.size, layout)
    test_matmuls_that_overlap(me, 520)
    # NVML finds no links between those GPUs, so the first call had to map the peers.
    assert me.group._owner.planner.connections["cuda"][0].arena().blocks == 64


@pytest.mark.not_on_nccl
def test_three_to_eight_ranks():
    with Pool("cuda", size=8, env={"UNICOMM_BACKENDS": "cuda"}) as pool:
        for size in range(3, 9):
            pool.run(every_kernel, Team("torch", size))
