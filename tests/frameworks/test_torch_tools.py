"""Under a dispatch mode, a tracer or fake tensors, an op is one operator or is refused.

Results are compared with those of plain calls, which other tests compare with dense computations.
"""

import contextlib
import functools
import gc

import numpy as np
import pytest

import unicomm as uc
from process_groups import initialized, same

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(2)]

ARITHMETIC = ("aten::mm", "aten::addmm", "aten::sum", "aten::where")


def operator_log():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Log(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.names = []

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.names.append(operator.name())
            return operator(*args, **kwargs or {})

        @property
        def ours(self):
            return [name[9:] for name in self.names if name.startswith("unicomm::")]

    return Log()


def calls_made(me):
    return me.group._owner.monitor.calls


def operands(me, grad=True):
    ids = [me.rng.integers(-1, 4, (4, 2)) for _ in range(me.size)]
    x, w, gates = (me.mine(me.each(shape), grad=grad) for shape in ([4, 32], [32, 32], [4, 2]))
    return x, w, gates, me.mine(ids)


def every_op(me, x, w, gates, ids, max_tokens=4):
    """Each op once, on the inputs alone, so that torch has no arithmetic to do in between."""
    group, stats = me.group, x.detach()[:, :4].reshape(4, 2, 2).abs()
    experts = w.detach().view(2, 16, 32), w.detach()[:16].view(2, 32, 8)
    d = uc.moe_dispatch(x, ids, gates, 4, max_tokens=max_tokens, group=group)
    return [
        d.tokens_per_expert,
        uc.moe_redispatch(x, d.handle),
        uc.moe_combine(d.x, d.handle, weights=d.topk_weights),
        uc.moe_mlp(x, ids, gates, *experts, max_tokens=max_tokens, spare_experts=1, group=group),
        uc.all_reduce(x, group=group),
        uc.all_gather(x, dim=1, group=group),
        uc.reduce_scatter(x, quant="fp8", group=group),
        *uc.all_to_all((x, ids), group=group),
        uc.start(uc.broadcast, x, src=1, group=group).wait(),
        uc.all_gather_matmul(uc.fp8_quantize(x), w, out_dtype="float32", group=group),
        uc.matmul_reduce_scatter(x, w, group=group),
        *uc.all_reduce_rmsnorm(x, x, w[0], group=group),
        uc.swap_batch_vocab(x, group=group),
        uc.helix_merge(x.view(4, 2, 16), stats, group=group),
        uc.mxfp8_dequantize(uc.mxfp8_quantize(x)),
        uc.moe_combine(d.x, d.handle, out=x.detach().clone()),
    ]


FORWARD = """moe_dispatch moe_redispatch moe_combine moe_mlp all_reduce all_gather reduce_scatter
    all_to_all broadcast fp8_quantize all_gather_matmul matmul_reduce_scatter all_reduce_rmsnorm
    swap_batch_vocab helix_merge mxfp8_quantize mxfp8_dequantize moe_combine""".split()  # noqa: SIM905
BACKWARD = [f"{name}_backward" for name in reversed(FORWARD[:-1]) if "quantize" not in name]


def gradients(results, inputs):
    import torch

    moving = [result for result in results if result.requires_grad]
    return torch.autograd.grad(moving, inputs[:3], [result.detach() for result in moving])


def with_gradients(me, *inputs):
    results = every_op(me, *inputs)
    return [*results, *gradients(results, inputs)]


@pytest.mark.parametrize("max_tokens", [4, None])
def test_a_mode_sees_each_op_once_and_none_of_its_work(me, max_tokens):
    inputs = operands(me)
    expected = every_op(me, *inputs, max_tokens)
    expected_gradients = gradients(expected, inputs)
    # A rank that is watched pairs with one that is not, and either pass may be watched alone.
    for forward, backward in [(True, True), (me.rank == 0, me.rank == 1)]:
        log = operator_log()
        with log if forward else contextlib.nullcontext():
            found = every_op(me, *inputs, max_tokens)
        with log if backward else contextlib.nullcontext():
            found_gradients = gradients(found, inputs)
        same([*found, *found_gradients], [*expected, *expected_gradients])
        assert log.ours == FORWARD * forward + BACKWARD * backward
        assert not [name for name in log.names if name.startswith(ARITHMETIC)]
    gc.collect()
    assert not uc._call.tickets.TICKETED


def test_a_repeated_call_is_seen_and_leaves_nothing_behind(me):
    from unicomm_torch._operators import _steps

    x, out, kept = me.tensor(np.float32([1 + me.rank])), me.tensor(np.float32([0])), len(_steps)
    for _ in range(4):  # from the third on, a call runs natively
        uc.all_reduce(x, group=me.group)
        uc.all_reduce(x, out=out, group=me.group)
    out.zero_()
    with operator_log() as log:
        total = uc.all_reduce(x, group=me.group)
        assert uc.all_reduce(x, out=out, group=me.group) is out
        uneven = uc.all_to_all(x, send_sizes=[0, 1], group=me.group)
        shared = uc.shared_like(x, group=me.group)
    assert log.ours == ["all_reduce", "all_reduce", "all_to_all", "shared_like"]
    assert [total.tolist(), out.tolist(), uneven.tolist()] == [[3], [3], [1, 2] * me.rank]
    assert (shared.shape, len(_steps)) == (x.shape, kept)


def test_messages_under_a_mode(me):
    x, peer = me.tensor([1 + me.rank]), 1 - me.rank
    first, second = me.tensor([0]), me.tensor([0])
    with operator_log() as log:
        (uc.recv if me.rank else uc.send)(first if me.rank else x, peer, group=me.group)
        if me.device == "cpu":  # both wait first, which only started messages may
            works = [uc.start(uc.recv, second, peer, group=me.group)]
            works.append(uc.start(uc.send, x, peer, group=me.group))
            assert [work.wait() for work in works][0].tolist() == [1 + peer]  # noqa: RUF015
    assert log.ours == ["recv" if me.rank else "send", *["recv", "send"] * (me.device == "cpu")]
    assert first.tolist() == [me.rank]


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_keeps_every_op_and_gradient(me, mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    before = calls_made(me)
    graph = make_fx(lambda *inputs: with_gradients(me, *inputs), tracing_mode=mode)(*operands(me))
    assert (calls_made(me) > before) == (mode == "real")
    targets = [str(node.target).split(".") for node in graph.graph.nodes]
    assert [target[1] for target in targets if target[0] == "unicomm"] == FORWARD + BACKWARD
    inputs = operands(me)
    same(graph(*(tensor.detach() for tensor in inputs)), with_gradients(me, *inputs))


def test_a_graph_keeps_messages_unused_results_and_ops_on_constants(me):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    x, _, gates, ids = operands(me, grad=False)
    d = uc.moe_dispatch(x, ids, gates, 4, group=me.group)

    def model(y, inbox):
        uc.all_gather(y[:0], group=me.group)
        (uc.recv if me.rank else uc.send)(inbox, 1 - me.rank, group=me.group)
        constant = torch.tensor([1.0 + me.rank], device=y.device)
        return uc.all_reduce(constant, group=me.group), uc.moe_combine(y, d.handle)

    for mode, traced_calls in [("real", 3), ("fake", 0)]:
        before, inbox = calls_made(me), me.tensor([me.rank])
        graph = make_fx(model, tracing_mode=mode)(d.x, inbox)
        assert calls_made(me) == before + traced_calls
        graph.graph.eliminate_dead_code()
        graph.recompile()
        total, combined = graph(2 * d.x, inbox := me.tensor([7 + me.rank]))
        assert calls_made(me) == before + traced_calls + 3
        assert (total.tolist(), inbox.tolist()) == ([3], [7])
        me.assert_close(combined, me.numpy(2 * x * (ids >= 0).sum(1, keepdim=True)))


def test_a_backward_pass_can_be_traced_alone(me):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w, *_ = operands(me)
    y = uc.all_gather_matmul(uc.fp8_quantize(x), w, out_dtype="float32", group=me.group)

    def gradient(grad):
        return torch.autograd.grad(y, w, grad, retain_graph=True)

    same(make_fx(gradient)(torch.ones_like(y))(y.detach()), gradient(y.detach()))


def test_export_keeps_the_op_and_its_graph_refuses_a_gradient(me):
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            return uc.all_reduce(x * 2, group=me.group) + x

    x = me.tensor(np.float32([1, 2]))
    for _ in range(4):
        Model()(x)
    exported = torch.export.export(Model(), (x,)).module()
    y = exported((10 * x).requires_grad_())
    assert y.tolist() == [50, 100]
    with pytest.raises(uc.UnsupportedError, match="ops have no gradient"):
        y.sum().backward()


def test_fake_tensors_get_shapes_and_nothing_runs(me):
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    def kinds(tensors):
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]

    inputs = operands(me)
    expected, x = kinds(with_gradients(me, *inputs)), inputs[0].detach()
    for _ in range(4):
        uc.all_reduce(x, out=x, group=me.group)
    values, started = x.clone(), uc.start(uc.all_gather, x, group=me.group)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [*map(mode.from_tensor, inputs)]
        if me.device == "cpu":  # started for real, and here run by the thread that waits
            assert type(started.wait()) is type(x)
        before = calls_made(me)
        assert kinds(with_gradients(me, *fakes)) == expected
        assert isinstance(uc.all_gather(x, group=me.group), FakeTensor)
        uc.all_reduce(x, out=x, group=me.group)
        uc.recv(x, 1 - me.rank, group=me.group)
    assert isinstance(uc.all_reduce(fakes[0], group=me.group), FakeTensor)
    assert calls_made(me) == before
    same([x, started.wait()], [values, values.repeat(2, 1)])


def test_what_a_tool_would_get_wrong_is_refused_and_counts(me):
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    (x, _, gates, ids), peer = operands(me, grad=False), 1 - me.rank
    reduce = functools.partial(uc.all_reduce, group=me.group)
    for _ in range(4):
        reduce(x), reduce(x, out=x.clone())

    def refused(pattern, call, *args, kind=uc.UnsupportedError, counts=True):
        before = calls_made(me)
        with pytest.raises(kind, match=pattern):
            call(*args)
        assert calls_made(me) == before + counts

    for mode in ("real", "fake"):
        for unsized in (
            lambda x, ids, gates: uc.moe_dispatch(x, ids, gates, 4, group=me.group).x,
            lambda x, ids, gates: uc.all_to_all(x, send_sizes=[1, 3], group=me.group),
        ):
            refused("cannot be traced", make_fx(unsized, tracing_mode=mode), x, ids, gates)
    refused("jit.trace cannot record", torch.jit.trace, lambda x: reduce(x), x)
    refused("jit.trace", torch.jit.trace, lambda x: uc.fp8_quantize(x).data, x, counts=False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone(), x.clone())
        refused("forward-mode tangent", reduce, dual)
        refused("forward-mode tangent", lambda: reduce(x, out=dual))
        refused(
            "forward-mode tangent", lambda: uc.start(uc.all_reduce, dual, group=me.group).wait()
        )
        total = reduce(x)
    for watcher in (operator_log(), FakeTensorMode(allow_non_fake_inputs=True)):
        with watcher:
            refused("^all_reduce: op must be", lambda: reduce(x, op="mean"), kind=ValueError)
            refused("^all_reduce: out is", lambda: reduce(x, out=gates), kind=ValueError)
    y = reduce(leaf := x.clone().requires_grad_())
    gradient = make_fx(lambda grad: torch.autograd.grad(y, leaf, grad, create_graph=True))
    refused("a second derivative cannot be traced", gradient, leaf)
    with me.group.split(0) as group, FakeTensorMode(allow_non_fake_inputs=True):
        start = functools.partial(uc.start, uc.send, x, peer, group=group)
        refused("a started send cannot be traced", start, counts=False)
    same(reduce(x), total)


def test_a_plain_tensor_inside_a_torch_func_transform(me):
    import torch

    x = me.tensor(np.float32([1, 2]))
    for _ in range(4):
        uc.all_reduce(x, group=me.group)

    def scaled(y):
        return (y * uc.all_reduce(x, group=me.group)).sum()

    assert torch.func.grad(scaled)(x).tolist() == [2, 4]
    assert torch.func.functionalize(scaled)(x).item() == 10
    assert torch.vmap(scaled)(x).tolist() == [6, 12]


@pytest.mark.parametrize(
    ("saved", "repeated"),
    [("aten::mm", 4), ("unicomm::", 1), ("unicomm::moe_dispatch", 3), ("unicomm::moe_combine", 3)],
)
def test_selective_checkpointing_saves_an_exchange(me, saved, repeated):
    from torch.utils import checkpoint

    def policy(context, operator, *args, **kwargs):
        choices = checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if operator.name().startswith(saved) else choices.PREFER_RECOMPUTE

    def block(x, w, gates, ids):
        d = uc.moe_dispatch(x, ids, gates, 4, group=me.group)
        y = uc.moe_combine((d.x @ w).tanh(), d.handle, weights=d.topk_weights)
        y = uc.start(uc.all_gather_matmul, y, w, group=me.group).wait()
        return [uc.all_to_all(y, send_sizes=[3, 5], group=me.group).square()]

    def outcome(forward):
        results, before = forward(*inputs), calls_made(me)
        return [*results, *gradients(results, inputs)], calls_made(me) - before

    inputs = operands(me)
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    options = {"use_reentrant": False, "context_fn": contexts}
    expected, calls = outcome(block)
    found, count = outcome(functools.partial(checkpoint.checkpoint, block, **options))
    same(found, expected)
    assert count == calls + repeated + (saved != "unicomm::")  # the sizes are always found again
    gc.collect()
    assert not uc._call.tickets.TICKETED


@pytest.mark.cpu_only
def test_the_result_of_a_functional_collective_is_an_operand(me, tmp_path):
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed import _functional_collectives as functional

    with initialized(me, tmp_path, "gloo") as (torch, dist):
        group, x = dist.group.WORLD, torch.full((4,), 1.0 + me.rank, requires_grad=True)
        with FakeTensorMode():  # adopting the group needs real tensors
            assert uc.all_gather(torch.ones(2), group=group).shape == (4,)

        def pending():
            result = functional.all_reduce(x.detach(), "sum", group)
            assert type(result) is functional.AsyncCollectiveTensor
            return result

        for _ in range(4):
            assert uc.all_reduce(pending()[2:], group=group).tolist() == [6, 6]
            assert uc.all_reduce(y := pending(), out=y, group=group).tolist() == [6] * 4
        assert uc.start(uc.all_gather, pending(), group=group).wait().tolist() == [3] * 8
        assert uc.mxfp8_dequantize(uc.mxfp8_quantize(pending())).tolist() == [3] * 4
        (uc.recv if me.rank else uc.send)(y := pending(), 1 - me.rank, group=group)
        assert y.tolist() == [3] * 4

        moved = functional.all_to_all_single_autograd(x, None, None, group)[1:]
        assert type(moved) is functional.AsyncCollectiveTensor
        uc.all_reduce(moved, group=group).sum().backward()
        assert x.grad.tolist() == ([2] * 4 if me.rank else [0, 2, 0, 2])
        uc.adopt(group).close()
