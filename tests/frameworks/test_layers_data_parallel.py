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


@pytest.mark.parametrize("way", ["ddp", "reentrant", "hsdp that ignores the layer"])
def test_copies_of_which_only_some_use_the_layer(me, tmp_path, way):
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint

    with initialized(me, tmp_path) as (torch, _):

        class Skipping(torch.nn.Sequential):
            def forward(self, x, uses):
                x = self[0](x)
                if uses and way == "reentrant" and self is not dense:
                    return self[4](checkpoint(self[2], x, use_reentrant=True))
                return self[4](self[2](x) if uses else x)

        (mesh, world), x = meshes(me), me.tensor(me.random([4, 3, HIDDEN]))
        dense, model = (Skipping(*each) for each in models(me, mesh["ep"]))
        if way == "reentrant":  # DDP cannot search such a graph for the router
            dense[2].gate.requires_grad_(False), model[2].router.requires_grad_(False)
        if "hsdp" in way:
            model = wrapped(way, model, mesh, world)
        else:
            model = DistributedDataParallel(model, find_unused_parameters=True)
        optimizers = [adam(me, each, foreach=False) for each in (model, dense)]
        # For each step and micro-batch, the pairs of ranks that use the layer.
        for batches in ([(0, 1)], [(0,)], [(1,)], [()], [(0, 1), ()], [(0,), (1,)]):
            for left, users in zip(range(len(batches))[::-1], batches, strict=True):
                with model.no_sync() if left and "hsdp" not in way else torch.enable_grad():
                    model(x[me.rank], me.rank // 2 in users).square().mean().backward()
                sum(dense(x[r], r // 2 in users).square().mean() / 4 for r in range(4)).backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
        assert_same_model(me, model, dense)


@pytest.mark.parametrize("way", ["ddp", "flat fsdp"])
def test_a_wrapper_that_ignores_the_experts_is_seen_though_passes_go_past_it(me, tmp_path, way):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.nn.parallel import DistributedDataParallel

    with initialized(me, tmp_path):
        (dense, model), x = models(me, meshes(me)[0]["ep"]), me.tensor(me.random([4, 3, HIDDEN]))
        experts = dict(model[2].experts.named_parameters())
        model(x[me.rank])
        if way == "ddp":
            model._ddp_params_and_buffers_to_ignore = [f"2.experts.{name}" for name in experts]
            wrapper = DistributedDataParallel(model)
        else:
            wrapper = FullyShardedDataParallel(
                model, ignored_modules=[model[2]], device_id=x.device
            )
        model[2](x[me.rank])
        wrapper(x[me.rank]).square().mean().backward()
        dense(x).square().mean().backward()
        for name, parameter in experts.items():
            wanted = me.numpy(dense[2].experts.get_parameter(name).grad)
            me.assert_close(layers(me).local(parameter.grad), wanted, scale=10)
        me.assert_close(model[2].router.weight.grad, me.numpy(dense[2].gate.weight.grad), scale=10)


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
