"""`moe_mlp` on torch's grouped GEMM: at sizes of many tiles, and in a graph."""

import pytest

import unicomm as uc
from unicomm._conformance.moe_mlp import mlp, skewed_routing

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks("torch"), pytest.mark.sizes(2)]

TOKENS, LOCAL = 300, 3


def layer_of(me, tokens=TOKENS, width=264):
    """Expert 1 is idle. Gives all ranks' ids, and all ranks' parts of each operand."""
    ids, weights = skewed_routing(me, [tokens] * me.size, 4, LOCAL * me.size, evenness=1)
    for table in ids:
        table[table == 1] = 0
    return ids, mlp(me, "bfloat16", (ids, weights), local=LOCAL, width=width, inner=136).operands


def assert_as_dense(me, ids, operands, found):
    """`found` is the result, and the gradients if the tokens are the result's."""
    torch = me.kit.module
    leaves = [torch.cat([*map(me.tensor, parts)]).double().requires_grad_() for parts in operands]
    (x, weights, gate_up, down), ids, y = leaves, torch.cat([*map(me.tensor, ids)]), 0
    for expert in range(len(down)):
        gate, up = (x @ gate_up[expert].T).chunk(2, 1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        y = y + share * ((gate * gate.sigmoid() * up) @ down[expert].T)
    for ours, whole in zip(found, [y, *torch.autograd.grad(y, leaves, x)], strict=True):
        me.assert_close(
            ours,
            me.numpy(whole.chunk(me.size)[me.rank]),
            me.numpy(ours).dtype.name,
            precision="bfloat16",
        )


def step(me, ids, leaves, **options):
    y = uc.moe_mlp(leaves[0], ids, *leaves[1:], **options, group=me.group)
    return [y.detach(), *me.kit.module.autograd.grad(y, leaves, leaves[0].detach())]


@pytest.mark.parametrize("spares", [0, 2])
@pytest.mark.parametrize("sizes", [(), (4000, 2048)], ids=["staged", "in mapped memory"])
def test_a_step(me, spares, sizes):
    ids, operands = layer_of(me, *sizes)
    leaves = [me.mine(parts, "offset", grad=True) for parts in operands]
    assert_as_dense(me, ids, operands, step(me, me.mine(ids), leaves, spare_experts=spares))


@pytest.mark.parametrize("spares", [0, 1, LOCAL])
def test_a_graph_follows_new_routing(me, spares):
    torch, (ids, operands) = me.kit.module, layer_of(me)
    options, stream = {"max_tokens": TOKENS, "spare_experts": spares}, torch.cuda.Stream()
    given, graph = me.mine(ids), torch.cuda.CUDAGraph()
    leaves = [me.mine(parts, grad=True) for parts in operands]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(me, given, leaves, **options)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        found = step(me, given, leaves, **options)
    for _ in range(3):
        ids, _ = layer_of(me)
        given.copy_(me.mine(ids))
        graph.replay()
        assert_as_dense(me, ids, operands, found)


def test_a_graph_without_a_grouped_gemm_is_refused(me):
    torch, (ids, operands) = me.kit.module, layer_of(me)
    given, (x, *others) = me.mine(ids), (me.mine(parts).float() for parts in operands)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        x += 1
        with pytest.raises(uc.UnsupportedError, match="no grouped GEMM for gate_up float32"):
            uc.moe_mlp(x, given, *others, max_tokens=TOKENS, group=me.group)
    me.assert_same(uc.all_reduce(me.tensor([1]), group=me.group), [2])
