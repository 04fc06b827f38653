"""Ops under torch.compile give the results and make the calls that they do eagerly.

The other tests compare the eager ops with dense computations.
"""

import gc
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import unicomm as uc
from process_groups import each, initialized, same

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(2)]


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    import torch

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, **options)


def outcome(me, function, arrays):
    """The results, the gradients, and the number of calls made."""
    import torch

    monitor, first = me.group._owner.monitor, me.group._owner.monitor.calls
    inputs = [me.mine(parts, grad=parts[0].dtype.kind == "f") for parts in arrays]
    results = function(*inputs)
    loss = sum((result.float() ** 2).sum() for result in results if result.requires_grad)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [*results, *torch.autograd.grad(loss, leaves)], monitor.calls - first


def assert_like_eager(me, function, fast, arrays):
    """Rank 1 also stays eager once, so that the call log compares the two sequences of calls."""
    expected, calls = outcome(me, function, arrays)
    for variant in (fast, function if me.rank else fast):
        found, count = outcome(me, variant, arrays)
        assert count == calls
        for tensor, wanted in zip(found, expected, strict=True):
            assert tensor.requires_grad == wanted.requires_grad
            if wanted.is_floating_point():
                me.assert_close(tensor, me.numpy(wanted), me.numpy(wanted).dtype.name)
            else:
                me.assert_same(tensor, me.numpy(wanted))


def test_every_fixed_shape_op(me):
    def model(x, w, bias):
        group, rows = me.group, x.shape[0]
        x = uc.all_reduce(x, op="avg", group=group)
        x = uc.reduce_scatter(uc.all_gather(x, dim=1, group=group) * 0.5, dim=-1, group=group)
        x, ids = uc.all_to_all((x + me.rank, x.detach().long()), group=group)
        x = x + uc.broadcast(x, src=1, group=group)
        y, gathered = uc.all_gather_matmul(x, w, bias=bias, return_gathered=True, group=group)
        q, k = uc.all_gather_matmul(x, (w, w.T), bias=(None, bias), group=group)
        y = uc.matmul_reduce_scatter(y + gathered + q - k, w, trans_b=True, group=group)
        normed, h = uc.all_reduce_rmsnorm(y, x, bias, eps=1e-3, group=group)
        partial = normed.reshape(rows, 2, 16)
        stats = (h[:, :4].reshape(rows, 2, 2) / 100).sigmoid()
        return (
            uc.swap_batch_vocab(normed, group=group),
            uc.helix_merge(partial, stats, group=group),
            uc.helix_all_to_all(partial, stats, group=group)[0],
            *uc.helix_all_to_all(partial.unbind(1), stats, group=group)[0],
            uc.all_reduce(x, op="max", group=group),
            uc.reduce_scatter(bias, sizes=[0, 32], group=group),
            *uc.all_gather_matmul(x, [w, w[:, :8]], bias=[None, bias[:8]], group=group),
            ids,
        )

    assert_like_eager(me, model, compiled(model), [*map(me.each, ([4, 32], [32, 32], [32]))])


def test_mxfp8_and_autocast(me):
    import torch

    def model(x, w):
        group, q = me.group, uc.mxfp8_quantize(x, rounding="ceil")
        with torch.autocast(me.device, torch.bfloat16):
            narrow = uc.all_gather_matmul(x, w, group=group)
        return (
            narrow,
            uc.mxfp8_dequantize(uc.all_gather(q, group=group)),
            uc.all_gather_matmul(q, w, out_dtype=torch.float32, group=group),
            uc.matmul_reduce_scatter(x, uc.mxfp8_quantize(w), trans_b=True, group=group),
            uc.all_reduce(x, quant="mxfp8", group=group),
        )

    assert_like_eager(me, model, compiled(model), [me.each([4, 32]), me.each([32, 32])])


def test_fp8(me):
    def model(x, w):
        group, q = me.group, uc.fp8_quantize(x, power_of_two=True)
        gathered = uc.all_gather(q, group=group)
        return (
            gathered.scales,
            uc.fp8_dequantize(gathered),
            uc.all_gather_matmul(q, w, trans_b=True, out_dtype="float32", group=group),
            uc.matmul_reduce_scatter(x, uc.fp8_quantize(w), trans_b=True, group=group),
            uc.all_reduce(x, quant="fp8", group=group),
            uc.reduce_scatter(x, quant="mxfp8_ceil", group=group),
        )

    assert_like_eager(me, model, compiled(model), [me.each([4, 160]), me.each([8, 160])])


def test_weight_gradients(me):
    def model(a, b):
        options, q = {"trans_a": True, "group": me.group}, uc.fp8_quantize(a)
        ops = uc.all_gather_matmul, uc.matmul_reduce_scatter
        return [op(left, b, **options) for op in ops for left in (a, q)]

    assert_like_eager(me, model, compiled(model), [me.each([3, 2, 8]), me.each([3, 2, 5])])


def moe_inputs(me, tokens):
    ids = [me.rng.integers(-1, 4, (tokens, 2)) for _ in range(me.size)]
    return [me.each([tokens, 32]), ids, me.each([tokens, 2])]


def test_moe_with_max_tokens(me):
    def model(x, ids, weights):
        d = uc.moe_dispatch(x, ids, weights, 4, max_tokens=6, group=me.group)
        e = uc.moe_dispatch(x, ids, weights, 4, "rank", "mxfp8", 6, group=me.group)
        y = uc.moe_combine(d.x.tanh(), d.handle, weights=d.topk_weights)
        z = uc.moe_combine(uc.mxfp8_dequantize(e.x), e.handle)
        return y, z, d.topk_ids, e.topk_ids, e.topk_weights, d.tokens_per_expert

    assert_like_eager(me, model, compiled(model), moe_inputs(me, 5))
    gc.collect()
    assert not uc._call.tickets.TICKETED


@pytest.mark.parametrize("options", [{"align": 4}, {"layout": "padded"}], ids=str)
def test_moe_options(me, options):
    def model(x, ids, weights):
        routing = {"max_tokens": 6, "group": me.group, **options}
        d = uc.moe_dispatch((x, ids, x[:, 0]), ids, weights, 4, **routing)
        q = uc.moe_dispatch(uc.fp8_quantize(x), ids, weights, 4, **routing)
        rows = d.x[0] * d.x[2][..., None] + uc.moe_redispatch(x.tanh(), d.handle)
        y = uc.moe_combine(rows, d.handle, weights=d.topk_weights, bias=x, group=me.group)
        z = uc.moe_combine(uc.fp8_dequantize(q.x), q.handle, out=x.detach().clone())
        return y, z, d.x[1], d.topk_ids

    x, _, weights = moe_inputs(me, 5)
    ids = [np.array([[0, 3], [2, -1], [1, 0], [-1, -1], [3, 2]])] * me.size
    assert_like_eager(me, model, compiled(model), [x, ids, weights])


def test_what_cannot_be_traced_breaks_the_graph(me):
    import torch

    def model(x, ids, weights):
        fixed = uc.moe_dispatch(x, ids, weights, 4, max_tokens=6, group=me.group)
        d = uc.moe_dispatch(x, ids, weights, 4, group=me.group)
        y = torch.compiler.disable(lambda: uc.moe_combine(fixed.x, fixed.handle))()
        y = y + uc.moe_combine(d.x * 2, d.handle, weights=d.topk_weights)
        return [uc.all_to_all(y, send_sizes=[2, 3], group=me.group)]

    arrays = moe_inputs(me, 5)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="moe_dispatch cannot be traced"):
        outcome(me, compiled(model), arrays)
    assert_like_eager(me, model, compiled(model, fullgraph=False), arrays)


def test_sizes_are_symbolic(me):
    import torch

    def model(x, w):
        y = uc.all_gather_matmul(uc.all_gather(x, group=me.group), w, group=me.group)
        y = uc.reduce_scatter(y, group=me.group)
        return uc.all_reduce_rmsnorm(y, y, w[0], group=me.group)

    fast = compiled(model, dynamic=True)
    for rows in (3, 5, 8):
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            assert_like_eager(me, model, fast, [me.each([rows, 4]), me.each([4, 6])])


def test_out_and_messages(me):
    def model(x, whole, inbox):
        y = x * 2
        assert uc.all_reduce(y, out=y, group=me.group) is y
        uc.all_gather(y + me.rank, out=whole[::2], group=me.group)
        if me.rank == 0:
            uc.send(y, 1, group=me.group)
            uc.send(x, 1, group=me.group)
            return y
        return uc.recv(inbox, 0, group=me.group) - uc.recv(y, 0, group=me.group)

    x, whole, inbox = me.tensor([1 + me.rank]), me.tensor([0] * 4), me.tensor([0])
    me.assert_same(compiled(model)(x, whole, inbox), [[6], [5]][me.rank])
    me.assert_same(whole, [6, 0, 7, 0])
    me.assert_same(inbox, [[0], [6]][me.rank])


def test_a_bad_argument_gives_the_usual_error_and_counts(me):
    x = me.tensor(np.ones(3, np.float32))
    for kind, call in [
        (ValueError, lambda x: uc.reduce_scatter(x, group=me.group)),
        (TypeError, lambda x: uc.all_reduce(x, out=x.double(), group=me.group)),
    ]:
        with pytest.raises(kind) as eager:
            call(x)
        for fullgraph in (True, False):
            before = me.group._owner.monitor.calls
            with pytest.raises(kind) as traced:
                compiled(call, fullgraph=fullgraph)(x)
            assert str(traced.value).startswith(str(eager.value))
            assert me.group._owner.monitor.calls == before + 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_calls_are_not_moved_merged_or_dropped(me, backend):
    """Left to itself, inductor moves the first gather to the end, to save memory.

    Nothing here is elementwise, as compiling a kernel takes longer than all the other tests.
    """
    import torch

    def model(x, ids, weights, w, v):
        group = me.group
        gathered = uc.all_gather(w, group=group)
        twice = [uc.all_reduce(ids, group=group) for _ in range(2)]
        uc.broadcast(v, group=group)
        x = uc.all_reduce(x @ v, group=group)
        d = uc.moe_dispatch(x, ids, weights, 4, max_tokens=5, group=group)
        y = uc.moe_combine(d.x, d.handle, weights=d.topk_weights)
        (uc.recv if me.rank else uc.send)(torch.empty_like(ids), 1 - me.rank, group=group)
        return y, gathered, *twice

    x, ids, weights = moe_inputs(me, 5)
    arrays = [x, ids, weights, me.each([64, 32]), me.each([32, 32])]
    options = {"options": {"cpp.vec_isa_ok": False}} if backend == "inductor" else {}
    assert_like_eager(me, model, compiled(model, backend, **options), arrays)


def test_a_bad_group_gives_the_usual_error(me):
    with pytest.raises(TypeError, match="group must be a unicomm Group"):
        compiled(lambda x: uc.all_reduce(x, group=3))(me.tensor([1]))


def test_a_checkpoint_repeats_no_call(me):
    from torch.utils.checkpoint import checkpoint

    def block(x, group=me.group):
        x = uc.all_reduce(x.sin(), group=group).cos()
        return [uc.all_gather(x * x, group=group).cos()]

    def model(x):
        return checkpoint(block, *checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    assert_like_eager(me, lambda x: block(*block(x)), compiled(model), [me.each([4])])


def test_the_first_call_of_a_process_can_be_compiled(jobs, pytestconfig):
    """Then with a closed default group, a torch group, and dynamo's graph run as it is."""
    script = jobs.script(f"""
        assert "torch" not in sys.modules
        import torch, torch.distributed as dist

        x = torch.ones(2, device={pytestconfig.getoption("device")!r})
        fast = torch.compile(lambda x: uc.all_gather(x + 1), backend="aot_eager", fullgraph=True)
        results = [fast(x)]
        uc.init().close()
        results += [fast(x), uc.all_gather(x + 1)]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        reduce = lambda x, group: uc.all_reduce(x + 1, group=group)
        results.append(torch.compile(reduce, backend="eager", fullgraph=True)(x, dist.group.WORLD))
        report("results", [result.tolist() for result in results])
    """)
    jobs.run(sys.executable, script)
    assert jobs.read("results") == [[2, 2]] * 4


@pytest.mark.cpu_only
def test_a_graph_from_another_process_never_runs_the_wrong_step(jobs):
    """torch keeps no such graph by default. Precompiling does, if a checkpoint hides the calls."""
    script = jobs.script("""
        import torch
        from torch.utils.checkpoint import checkpoint

        def scale(rounding, precompiling):
            block = lambda x: uc.mxfp8_quantize(x, rounding=rounding).scales
            model = lambda x: checkpoint(block, x, use_reentrant=False)
            torch.compiler.reset()
            with torch._functorch.config.patch(bundled_autograd_cache=precompiling):
                fast = torch.compile(model, fullgraph=True, options={"cpp.vec_isa_ok": False})
                try:
                    return fast(torch.full((1, 32), 500.0)).item()
                except RuntimeError as error:
                    return str(error)

        report("scales", [[scale(r, keeps) for r in sys.argv[1:]] for keeps in (True, False)])
    """)
    cache = {"TORCHINDUCTOR_CACHE_DIR": jobs.folder / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    floor, ceil = 127, 128  # 500 is above E4M3's 448 and below 512
    jobs.run(sys.executable, script, "ceil", **cache)
    assert jobs.read("scales") == [[ceil], [ceil]]
    jobs.run(sys.executable, script, "floor", "ceil", **cache)
    (fresh, replayed), by_default = jobs.read("scales")
    assert [fresh, *by_default] == [floor, floor, ceil]
    assert "compiled by another process" in str(replayed)


def test_ops_take_a_process_group_and_its_own_calls_break_the_graph(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):

        def model(x):
            y, z = x * 2, torch.empty_like(x)
            works = dist.all_reduce(y, async_op=True), dist.isend(x, 1 - me.rank)
            dist.recv(z, 1 - me.rank)
            for work in works:
                work.wait()
            dist.barrier()
            return y + z

        parts = each(me, (3,))
        mine, theirs = parts[me.rank], parts[1 - me.rank]
        same(compiled(model, fullgraph=False)(mine), 2 * sum(parts) + theirs)

        reduce = compiled(lambda x, group: uc.all_reduce(x, group=group))
        for group, total in ((dist.group.WORLD, sum(parts)), (dist.new_subgroups(1)[0], mine)):
            same(reduce(mine, group), total)
            uc.adopt(group).close()


def test_the_core_reaches_the_compiler_without_importing_an_adapter():
    files = [*Path(uc.__file__).parent.glob("_tracing/*.py")]
    assert any(file.name == "traced.py" for file in files)
    for file in files:
        assert not re.search(r"^\s*(from|import) (torch|unicomm_)", file.read_text(), re.M), file
