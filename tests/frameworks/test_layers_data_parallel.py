"""Under torch's wrappers, experts over two of four data-parallel ranks equal one process."""

import copy
import functools

import numpy as np
import pytest

import dense_modules as modules
from dense_modules import HIDDEN, assert_same_model, layers
from process_groups import initialized

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(4), pytest.mark.one_host]


def meshes(me):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(me.device, (2, 2), mesh_dim_names=("replicas", "ep"))
    return mesh, init_device_mesh(me.device, (4,))


def models(me, group, top_k=2, **options):
    ends = (modules.linear(me, HIDDEN, HIDDEN) for _ in range(2))
    dense = modules.sequence(me, next(ends), modules.moe(me, 5, top_k), next(ends))
    model = copy.deepcopy(dense)
    model[2] = layers(me).ExpertParallelMoE.from_dense(dense[2], group=group, **options)
    return dense, model


def wrapped(way, model, mesh, world, **options):
    from torch.distributed import fsdp
    from torch.nn.parallel import DistributedDataParallel

    shard = functools.partial(fsdp.fully_shard, **options)
    if way == "ddp":
        return DistributedDataParallel(model)
    if way == "ddp beside":
        model[0], model[4] = map(DistributedDataParallel, (model[0], model[4]))
        return model
    if way == "fsdp on the layer":
        shard(model[2], mesh=mesh["replicas"])
    for expert in model[2].experts.values() if way == "fsdp on each expert" else ():
        shard(expert, mesh=mesh["replicas"])
    if way == "hsdp that ignores the layer":
        return shard(model, mesh=mesh, ignored_params={*model[2].parameters()})
    return shard(model, mesh=world)


def adam(me, model, foreach=True):
    """`foreach` is a GPU's default, but torch's fails with `ignored_params`."""
    return me.kit.module.optim.Adam(model.parameters(), 0.01, eps=0.01, foreach=foreach)


def step(me, model, optimizer, batches, scaler=None):
    """Of two accumulated batches, clipped."""
    torch = me.kit.module
    scaler = scaler or torch.amp.GradScaler(me.device, enabled=False)
    with getattr(model, "no_sync", torch.enable_grad)():
        scaler.scale(model(batches[0]).square().mean()).backward()
    scaler.scale(model(batches[1]).square().mean()).backward()
    scaler.unscale_(optimizer)
    norm = layers(me).clip_grad_norm_(model, 0.1)
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    return norm


WAYS = (
    "ddp",
    "ddp beside",
    "fsdp on the layer",
    "fsdp on each expert",
    "hsdp that ignores the layer",
)


def test_with_accumulation_clipping_loss_scaling_and_recomputation(me, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    with initialized(me, tmp_path) as (torch, _):
        mesh, world = meshes(me)
        for way in WAYS:
            (dense, model), x = models(me, mesh["ep"]), me.tensor(me.random([2, 4, 3, HIDDEN]))
            if way != "fsdp on each expert":
                model[2] = checkpoint_wrapper(model[2])
            model = wrapped(way, model, mesh, world)
            optimizers = adam(me, model, "ignores" not in way), adam(me, dense)
            scaler = torch.amp.GradScaler(me.device)
            for _ in range(2):
                norm = step(me, model, optimizers[0], x[:, me.rank], scaler)
                me.assert_close(norm, me.numpy(step(me, dense, optimizers[1], x)), scale=10)
            assert_same_model(me, model, dense)

            scaler.scale(model(x[0, me.rank]).sum()).backward()
            with pytest.raises(RuntimeError, match="clip_grad_norm_"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            grad = [p.grad for name, p in model.named_parameters() if ".experts." in name][-1]
            if me.rank == 1 or (me.rank == 3 and "fsdp" not in way):  # else each has a shard
                getattr(grad, "_local_tensor", grad).fill_(np.inf)
            scaler.step(optimizers[0])
            assert_same_model(me, model, dense)


def test_in_mixed_precision(me, tmp_path):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    with initialized(me, tmp_path) as (torch, _):
        mesh, world = meshes(me)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for way in ("ddp", "fsdp on the layer"):
            dense, model = models(me, mesh["ep"], top_k=5)  # rounding could change a choice
            x, names = me.tensor(me.random([4, 3, HIDDEN])), dict(model.named_parameters())
            with torch.autocast(me.device, torch.bfloat16, enabled=way == "ddp"):
                y = (wrapper := wrapped(way, model, mesh, world, mp_policy=policy))(x[me.rank])
            assert y.dtype == torch.bfloat16
            y.float().square().mean().backward()
            dense(x).square().mean().backward()
            for name, parameter in zip(names, wrapper.parameters(), strict=True):
                grad, wanted = (
                    parameter.grad,
                    dense.get_parameter(name.replace("router", "gate")).grad,
                )
                grad = grad.full_tensor() if way != "ddp" else grad
                assert (grad - wanted).norm() < 0.1 * wanted.norm(), name


@pytest.mark.parametrize("way", ["ddp", "fsdp on the layer"])
def test_a_resume_on_two_ranks_and_on_one(me, tmp_path, way):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def state_of(model, optimizer):
        return dict(zip("mo", get_state_dict(model, optimizer), strict=True))

    x = me.tensor(me.random([2, 4, 3, HIDDEN]))
    with initialized(me, tmp_path):
        mesh, world = meshes(me)
        dense, saved = models(me, mesh["ep"])
        saved = wrapped(way, saved, mesh, world)
        optimizers = adam(me, saved, foreach=False), adam(me, dense)
        step(me, saved, optimizers[0], x[:, me.rank]), step(me, dense, optimizers[1], x)
        dcp.save(state_of(saved, optimizers[0]), checkpoint_id=tmp_path / "saved")
        step(me, dense, optimizers[1], x)

        with me.group.split(me.rank) as alone:
            _, pair = models(me, mesh["ep"])
            fully_shard(pair, mesh=mesh["ep"], ignored_params={*pair[2].experts.parameters()})
            for loaded, mine in [(pair, x.chunk(2, 1)[me.rank % 2]), (models(me, alone)[1], x)]:
                state = state_of(loaded, optimizer := adam(me, loaded, foreach=False))
                dcp.load(state, checkpoint_id=tmp_path / "saved")
                set_state_dict(
                    loaded, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
                )
                step(me, loaded, optimizer, mine)
                assert_same_model(me, loaded, dense)


def test_ddp_makes_copies_alike_and_follows_experts_that_thaw_or_gain_parameters(me, tmp_path):
    with initialized(me, tmp_path) as (torch, _):
        (dense, model), x = models(me, meshes(me)[0]["ep"]), me.tensor(me.random([2, 4, 3, HIDDEN]))
        experts = model[2].experts.requires_grad_(False)
        for parameter in experts.parameters():
            parameter += me.rank // 2
        model = torch.nn.parallel.DistributedDataParallel(model)
        experts.requires_grad_(True)
        for number, expert in enumerate(dense[2].experts):
            expert.append(modules.linear(me, HIDDEN, HIDDEN))
            if str(number) in experts:
                experts[str(number)].append(copy.deepcopy(expert[-1]))
        step(me, model, adam(me, model), x[:, me.rank]), step(me, dense, adam(me, dense), x)
        assert_same_model(me, model, dense)


def test_what_the_layer_cannot_be_sure_of_names_mean(me, tmp_path):
    from torch.distributed.fsdp import fully_shard

    with initialized(me, tmp_path) as (torch, _):
        (mesh, world), x = meshes(me), me.tensor(me.random([4, 3, HIDDEN]))
        for mean in (None, True):
            _, model = models(me, mesh["ep"], mean=mean)
            ddp = torch.nn.parallel.DistributedDataParallel(
                model, process_group=mesh["replicas"].get_group()
            )
            with pytest.raises(ValueError, match=r"over all data-parallel ranks.*mean=False"):
                ddp(x[me.rank])
        with pytest.raises(ValueError, match=r"fully_shard.*this layer alone"):
            fully_shard(models(me, mesh["ep"])[1], mesh=world)

        _, model = models(me, mesh["ep"])
        model(x[me.rank])
        wrapped("fsdp on the layer", model, mesh, world)[2].set_gradient_divide_factor(4)
        with pytest.raises(ValueError, match=r"divisor of its own.*mean=True"):
            model(x[me.rank])
        with pytest.raises(TypeError, match="mean must be True, False or None, not 2"):
            models(me, mesh["ep"], mean=2)


@pytest.mark.sizes(1)
@pytest.mark.cpu_only
def test_a_dry_run_of_one_rank_in_four(me):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        mesh, world = meshes(me)
        model = wrapped("fsdp on the layer", models(me, mesh["ep"])[1], mesh, world)
        model(me.tensor(me.random([3, HIDDEN]))).sum().backward()
        assert model[0].weight.grad.to_local().shape == (2, HIDDEN)
    finally:
        dist.destroy_process_group()
