"""Our styles for `parallelize_module`, against the dense model."""

import copy
import itertools
from unittest import mock

import pytest

import dense_modules as modules
import unicomm as uc
from dense_modules import HIDDEN, cut, part
from process_groups import initialized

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
            with (
                mock.patch.object(uc, "all_gather_matmul", wraps=uc.all_gather_matmul) as gather,
                mock.patch.object(
                    uc, "matmul_reduce_scatter", wraps=uc.matmul_reduce_scatter
                ) as scatter,
            ):
                modules.assert_acts_alike(
                    me, lambda x, model=model: model(x) + 0, dense, x, grad, tokens, tokens
                )
            assert gather.call_count == scatter.call_count == int(dim is not None)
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
