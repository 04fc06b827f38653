"""torch's parallel wrappers train alike on unicomm and on Gloo, which runs on the CPU."""

import gc
import time

import pytest

from process_groups import initialized

pytestmark = pytest.mark.frameworks("torch")


def ddp(model, device, size):
    from torch.nn.parallel import DistributedDataParallel

    return DistributedDataParallel(model, bucket_cap_mb=0.0005, find_unused_parameters=True)


def ddp_with_a_hook(model, device, size):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = ddp(model, device, size)
    model.register_comm_hook(None, allreduce_hook)
    return model


def fsdp(model, device, size, mesh=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = mesh or init_device_mesh(device, (size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model, device, size, mesh=None):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, parallel

    plan = {
        "0": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
    }
    return parallel.parallelize_module(model, mesh or init_device_mesh(device, (size,)), plan)


def fsdp_over_tensor_parallel(model, device, size):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device, (2, size // 2), mesh_dim_names=("dp", "tp"))
    return fsdp(tensor_parallel(model, device, size, mesh["tp"]), device, size, mesh["dp"])


def train(me, device, wrap):
    """The losses of a few steps, and the weights after them."""
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(7, 16), torch.nn.Tanh(), torch.nn.Linear(16, 5)
    model = wrap(torch.nn.Sequential(*layers).to(device), device, me.size)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    data = torch.randn(6, 12, generator=torch.Generator().manual_seed(me.rank)).to(device)
    for _ in range(4):
        optimizer.zero_grad()
        loss = (model(data[:, :7]) - data[:, 7:]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.tensor(losses), [(weight.detach() + 0).cpu() for weight in weights]


@pytest.mark.sizes(4)
@pytest.mark.parametrize(
    "wrapper", ["ddp", "ddp_with_a_hook", "fsdp", "tensor_parallel", "fsdp_over_tensor_parallel"]
)
def test_training_matches_gloo(me, tmp_path, wrapper):
    wrappers = ddp, ddp_with_a_hook, fsdp, tensor_parallel, fsdp_over_tensor_parallel
    (wrap,) = (function for function in wrappers if function.__name__ == wrapper)
    with initialized(me, tmp_path) as (torch, _):
        found = train(me, me.device, wrap)
    with initialized(me, tmp_path, "gloo"):
        expected = train(me, "cpu", wrap)
        gc.collect()  # Gloo can deadlock on the GIL if DDP holds the last reference to it
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
    assert expected[0][-1] < expected[0][0]


@pytest.mark.sizes(2)
def test_ddps_built_in_hooks(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        kinds, third = dist.BuiltinCommHookType, torch.tensor(1 / 3)
        for kind, mean in ((kinds.ALLREDUCE, third), (kinds.FP16_COMPRESS, third.half().float())):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(me.device))
            model._register_builtin_comm_hook(kind)
            model(torch.full((1, 4), 2 * me.rank / 3, device=me.device)).sum().backward()
            assert model.module.weight.grad.tolist() == [[mean.item()] * 4]
            assert model._get_ddp_logging_data()["comm_hook"] == str(kind)


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_a_checkpoint_is_saved_in_the_background_beside_device_collectives(me, tmp_path):
    import torch.distributed.checkpoint as dcp

    with initialized(me, tmp_path) as (torch, dist):
        x, folder = torch.ones(4, device=me.device), tmp_path / "checkpoint"
        state = {"weight": torch.arange(5.0, device=me.device)}
        if me.rank:
            dist.all_reduce(x)
        saving = dcp.async_save(state, checkpoint_id=folder)
        if not me.rank:
            time.sleep(0.3)  # so that here the saving thread's collective comes first
            dist.all_reduce(x)
        saving.result()
        dcp.load(found := {"weight": torch.zeros(5)}, checkpoint_id=folder)
        assert (x.tolist(), found["weight"].tolist()) == ([2] * 4, [0, 1, 2, 3, 4])
