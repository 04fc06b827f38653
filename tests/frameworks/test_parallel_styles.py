"""Our styles for `parallelize_module`, against the dense model."""

import copy
import itertools

import pytest

import dense_modules as modules
from dense_modules import HIDDEN, cut, part
from process_groups import has_torch, initialized

pytestmark = pytest.mark.frameworks("torch")
BOTH = (False, True)


def parallelized(dense, mesh, dim, **options):
    from torch.distributed.tensor import Shard, parallel

    from unicomm_torch.parallel import ColwiseParallel, RowwiseParallel

    layout = None if dim is None else Shard(dim)
    plan = {
        "0": ColwiseParallel(input_layouts=layout, **options),
        "2": RowwiseParallel(output_layouts=layout),
    }
    return parallel.parallelize_module(copy.deepcopy(dense), mesh, plan)


def mlp(me, width=7, bias=True):
    up, down = modules.linear(me, HIDDEN, width, bias), modules.linear(me, width, 5, bias)
    return modules.sequence(me, up, down)


def assert_same_gradients(me, model, dense):
    for parameter, original in zip(model.parameters(), dense.parameters(), strict=True):
        me.assert_close(parameter.grad.full_tensor() + 0, me.numpy(original.grad), scale=100)


@pytest.mark.sizes(2)
def test_sharded_tokens_take_the_fused_matmuls(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    with initialized(me, tmp_path) as (torch, _):
        mesh = init_device_mesh(me.device, (2,))
        for dim, (width, bias) in itertools.product((None, 0, 1, -2), [(8, False), (7, True)]):
            dense = mlp(me, width, bias)
            model = copy.deepcopy(parallelized(dense, mesh, dim, use_local_output=width == 8))
            assert type(model[0]) is type(model[2]) is torch.nn.Linear
            x, grad, tokens = me.random([2, 4, HIDDEN]), me.random([2, 4, 5]), cut(me, dim)
            with torch.profiler.profile() as profile:
                modules.assert_acts_alike(
                    me, lambda x, model=model: model(x) + 0, dense, x, grad, tokens, tokens
                )
            names = [event.name for event in profile.events()]
            for op in ("all_gather_matmul", "matmul_reduce_scatter"):  # once in each pass
                assert names.count(f"unicomm.{op}") == 2 * (dim is not None)
            assert_same_gradients(me, model, dense)
            if dim is not None:
                assert all(p.grad.placements == p.placements for p in model.parameters())


@pytest.mark.sizes(2)
def test_inputs_from_torchs_own_styles_and_tokens_that_do_not_divide(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    with initialized(me, tmp_path):
        mesh = init_device_mesh(me.device, (2,))
        for tokens in (4, 5):
            dense, x = mlp(me, 8), me.random([tokens, HIDDEN])
            model, mine = (
                parallelized(dense, mesh, 0, use_local_output=False),
                me.tensor(x, grad=True),
            )
            # This leaves a collective running.
            halves = DTensor.from_local(mine / 2, mesh, [Partial()])
            y = model(halves.redistribute(placements=[Shard(0)], async_op=True))
            expected = dense(whole := me.tensor(x, grad=True))
            me.assert_close(y + 0, part(me, me.numpy(expected), 0), scale=10)
            y.square().sum().backward()
            expected.square().sum().backward()
            me.assert_close(mine.grad + 0, me.numpy(whole.grad) / 2, scale=10)
            assert_same_gradients(me, model, dense)


@pytest.mark.sizes(2)
def test_compiled_and_under_autocast(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    with initialized(me, tmp_path) as (torch, _):
        dense, mesh = mlp(me, 8), init_device_mesh(me.device, (2,))
        model, tokens = parallelized(dense, mesh, 1), cut(me, 1)
        x, grad = me.random([2, 4, HIDDEN]), me.random([2, 4, 5])
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        modules.assert_acts_alike(me, compiled, dense, x, grad, tokens, tokens)
        assert_same_gradients(me, model, dense)
        narrow = torch.autocast(me.device, torch.bfloat16)(model.forward)
        modules.assert_acts_alike(me, narrow, dense, x, grad, tokens, tokens, *["bfloat16"] * 2)


@pytest.mark.sizes(4)
def test_a_tied_model_under_fsdp_clipping_a_scaler_and_a_checkpoint(me, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel

    from unicomm_torch import nn
    from unicomm_torch.parallel import ColwiseParallel, RowwiseParallel

    torch = me.kit.module

    def train(model, ids):
        scaler, norms = torch.amp.GradScaler(me.device), []
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            logits = model(ids[:, :-1]).flatten(0, 1)
            scaler.scale(torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten())).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.clip_grad_norm_(model, 1e9))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return torch.stack(norms)

    torch.manual_seed(0)
    linears = [modules.linear(me, *sizes) for sizes in ((HIDDEN, 8), (8, HIDDEN), (HIDDEN, 12))]
    dense = torch.nn.Sequential(torch.nn.Embedding(12, HIDDEN, device=me.device), *linears)
    dense[3].weight, ids = dense[0].weight, me.tensor(me.rng.integers(0, 12, [2, 5]))
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
        "3": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    with initialized(me, tmp_path):
        mesh = init_device_mesh(me.device, (2, 2), mesh_dim_names=("dp", "tp"))
        model = parallel.parallelize_module(copy.deepcopy(dense), mesh["tp"], plan)
        model[3].weight = model[0].weight
        fully_shard(model, mesh=mesh["dp"])
        nn.load_full_state_dict(model, nn.full_state_dict(dense))
        norms = train(model, ids[me.rank // 2][None])
        me.assert_close(norms, me.numpy(train(dense, ids)), scale=100)
        assert norms.min() > 0.1
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "saved")
        state = {name: 0 * tensor for name, tensor in dense.state_dict().items()}
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        torch.testing.assert_close(state, dense.state_dict())
        for name, array in nn.full_state_dict(model).items():
            me.assert_same(state[name], array)


def block(me, bias=True):
    """Three Linears on one input, as in attention, and one behind them."""
    torch = me.kit.module

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (modules.linear(me, HIDDEN, 8, bias) for _ in range(3))
            self.out = modules.linear(me, 8, HIDDEN, bias)

        def forward(self, x):
            return self.out(self.q(x).tanh() * self.k(x) + self.v(x))

    return Block()


def block_plan(styles, gathered_first=False):
    from torch.distributed.tensor import Replicate, Shard, parallel

    layout = None if gathered_first else Shard(1)
    plan = {name: styles.ColwiseParallel(input_layouts=layout) for name in "qkv"}
    plan["out"] = styles.RowwiseParallel(output_layouts=Shard(1))
    if gathered_first:  # as torchtitan has it
        layouts = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        return [plan, parallel.PrepareModuleInput(**layouts)]
    return [plan]


def styled(dense, mesh, plans):
    from torch.distributed.tensor import parallel

    model = copy.deepcopy(dense)
    for plan in plans:
        parallel.parallelize_module(model, mesh, plan)
    return model


def bytes_moved(size, call):
    """The call's result, and what its collectives send from a rank, on a ring."""
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sent = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented  # so that its collectives come here
            result, name = func(*args, **(kwargs or {})), str(func)
            given = [leaf for leaf in tree_leaves(args) if hasattr(leaf, "nbytes")]
            if "matmul_reduce_scatter_backward" in name:  # it gathers the gradient
                sent.append(given[-1].nbytes * (size - 1))
            elif "all_gather" in name:
                sent.append(given[0].nbytes * (size - 1))
            elif "reduce_scatter" in name:
                sent.append(tree_leaves(result)[0].nbytes * (size - 1))
            elif "all_reduce" in name:
                sent.append(2 * given[0].nbytes * (size - 1) // size)
            return result

    with Counting():
        return call(), sum(sent)


@pytest.mark.sizes(2)
def test_no_more_bytes_than_torchs_best_plan(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    import unicomm_torch.parallel as ours

    with initialized(me, tmp_path):
        mesh, x = init_device_mesh(me.device, (2,)), me.random([2, 4, HIDDEN])
        for bias, (styles, gathered_first) in itertools.product(
            BOTH, [(parallel, True), (ours, True), (ours, False)]
        ):
            dense = block(me, bias)
            model = styled(dense, mesh, block_plan(styles, gathered_first))
            mine, whole = me.tensor(part(me, x, 1), grad=True), me.tensor(x, grad=True)
            for _ in range(2):  # the second pass has the same input
                loss, forward = bytes_moved(2, lambda: model(mine).square().sum())  # noqa: B023
                _, backward = bytes_moved(2, loss.backward)
                assert forward == backward == 2 * mine.nbytes, (styles, gathered_first, bias)
                dense(whole).square().sum().backward()
            me.assert_close(mine.grad + 0, part(me, me.numpy(whole.grad), 1), scale=100)
            assert_same_gradients(me, model, dense)


@pytest.mark.sizes(2)
def test_a_shared_gather_never_serves_another_input(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.utils.checkpoint import checkpoint

    import unicomm_torch.parallel as ours

    torch = me.kit.module

    def changed_in_place(m, x):
        x, q = x * 1, torch.no_grad()(m.q)
        first = q(x.detach_())
        return first + q(x.mul_(2)) + torch.no_grad()(m.k)(x.add_(1)) + m.v(x)

    def partly_without_gradients(m, x):
        return torch.no_grad()(m.q)(x) + m.k(x) + m.v(x.detach())

    def partly_recomputed(m, x):
        both = checkpoint(lambda x: m.k(x) * m.v(x), x, use_reentrant=False)
        return m.q(x) + both + checkpoint(m.k, x, use_reentrant=True)

    def backward_passes_of_their_own(m, x):
        q, k, v = m.q(x), m.k(x), m.v(x)
        torch.autograd.grad(v.sum(), m.v.weight)
        q.sum().backward()
        return k

    def stepped_in_the_backward_pass(m, x):
        def step(parameter):
            with torch.no_grad():
                parameter.mul_(3)

        for parameter in m.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        return m.q(x) + m.k(x) + m.v(x)

    def second_derivative(m, x):
        (grad,) = torch.autograd.grad(m(x).square().sum(), x, create_graph=True)
        return grad

    with initialized(me, tmp_path):
        mesh, x = init_device_mesh(me.device, (2,)), me.random([2, 4, HIDDEN])
        for use in (
            changed_in_place,
            partly_without_gradients,
            partly_recomputed,
            backward_passes_of_their_own,
            stepped_in_the_backward_pass,
            # In 2.11 it is lost in DTensor's own conversions, under torch's styles too.
            *[second_derivative] * (torch.__version__ >= "2.13"),
        ):
            dense = block(me)
            model = styled(dense, mesh, block_plan(ours))
            mine, whole = me.tensor(part(me, x, 1), grad=True), me.tensor(x, grad=True)
            found, expected = use(model, mine), use(dense, whole)
            dim = 1 if use is second_derivative else -1
            me.assert_close(found, part(me, me.numpy(expected), dim), scale=1000)
            for y in (found, expected):
                y.sin().sum().backward()
            pairs = zip([mine, *model.parameters()], [whole, *dense.parameters()], strict=True)
            for index, (ours_, theirs) in enumerate(pairs):
                assert (ours_.grad is None) == (theirs.grad is None), use.__name__
                if theirs.grad is not None:
                    grad = ours_.grad.full_tensor() if index else ours_.grad
                    wanted = theirs.grad if index else theirs.grad.chunk(2, 1)[me.rank]
                    torch.testing.assert_close(grad + 0, wanted, rtol=1e-2, atol=1e-2)


@pytest.mark.sizes(2)
def test_a_tie_is_kept_or_its_loss_stops_training(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    from unicomm_torch.parallel import ColwiseParallel, RowwiseParallel

    dense = modules.sequence(me, *(modules.linear(me, HIDDEN, HIDDEN) for _ in range(2)))
    dense[2].weight, x = dense[0].weight, me.tensor(me.random([4, HIDDEN]))
    dense(x).sum().backward()
    column = ColwiseParallel(output_layouts=Replicate())
    row = RowwiseParallel(input_layouts=Replicate())

    with initialized(me, tmp_path):
        mesh = init_device_mesh(me.device, (2,))

        def divide(plan, model=None):
            return parallel.parallelize_module(model or copy.deepcopy(dense), mesh, plan)

        model = divide({"0": column, "2": column})
        model(x).sum().backward()
        assert_same_gradients(me, model, dense)

        for plan in ({"0": column}, {"2": row}, {"0": column, "2": row}):
            model = divide(plan)
            y = model(x) + 0
            me.assert_close(y, me.numpy(dense(x)), scale=10)
            with pytest.raises(RuntimeError, match="Linear's weight was tied to another module's"):
                y.sum().backward()

        model = divide({"0": column, "2": row})
        model[2].weight = model[0].weight
        model(x).sum().backward()
        assert_same_gradients(me, model, dense)

        earlier = None
        for _ in range(2):  # models that only start from the same weight
            model = copy.deepcopy(dense[0])
            model.weight = dense[0].weight
            assert divide(column, model).weight is not earlier
            model(x).sum().backward()
            dense(x).sum().backward()
            earlier = model.weight


@pytest.mark.sizes(2)
def test_a_later_class_and_a_tied_weight_of_another_placement(me, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, distribute_tensor

    torch = me.kit.module

    class Clamped(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight.clamp(-0.1, 0.1), self.bias)

    with initialized(me, tmp_path):
        mesh, tokens = init_device_mesh(me.device, (2,)), cut(me, 1)
        x, grad = me.random([2, 4, HIDDEN]), me.random([2, 4, 5])
        for index, ties in itertools.product((0, 2), BOTH):
            dense = mlp(me, 8)
            model = parallelized(dense, mesh, 1)
            if ties:
                whole = distribute_tensor(dense[index].weight.detach(), mesh, [Replicate()])
                model[index].weight = torch.nn.Parameter(whole)
            else:
                model[index].__class__ = dense[index].__class__ = Clamped
            modules.assert_acts_alike(
                me, lambda x, model=model: model(x * 1) + 0, dense, x, grad, tokens, tokens
            )
            assert_same_gradients(me, model, dense)


@pytest.mark.sizes(2)
@pytest.mark.skipif(not has_torch(2, 13), reason="torch's SequenceParallel cannot wrap a Linear")
def test_lora_as_the_manual_has_it(me, tmp_path):
    import peft
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import SequenceParallel

    from unicomm_torch.parallel import ColwiseParallel, RowwiseParallel

    torch = me.kit.module
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q", "k", "v", "out"], init_lora_weights=False)
    dense = peft.inject_adapter_in_model(config, block(me))
    column, row = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
    plan = {
        "[qkv].base_layer": column,
        "[qkv].lora_A.default": SequenceParallel(),
        "[qkv].lora_B.default": column,
        "out.base_layer": row,
        "out.lora_A.default": row,
        "out.lora_B.default": SequenceParallel(use_local_output=True),
    }
    with initialized(me, tmp_path):
        model, x = (
            styled(dense, init_device_mesh(me.device, (2,)), [plan]),
            me.random([2, 4, HIDDEN]),
        )
        for module, given in ((model, part(me, x, 1)), (dense, x)):
            optimizer = torch.optim.SGD(module.parameters(), 0.01)
            for _ in range(2):
                module(me.tensor(given)).sin().sum().backward()
                optimizer.step()
        for found, expected in zip(model.parameters(), dense.parameters(), strict=True):
            assert found.requires_grad == expected.requires_grad
            me.assert_close(found.full_tensor() + 0, me.numpy(expected), scale=100)
