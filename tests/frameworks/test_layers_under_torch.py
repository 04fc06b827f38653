"""Under each of torch's wrappers and checkpoints, the layers give the dense result or raise."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import dense_modules as modules
from dense_modules import HIDDEN, assert_same_model, divided, layers
from process_groups import initialized, same

pytestmark = pytest.mark.frameworks("torch")


def dense_model(me):
    up, down = modules.linear(me, HIDDEN, 7), modules.linear(me, 7, HIDDEN)
    return modules.sequence(me, up, down, modules.moe(me, 5, 2))


def train(me, model, x, optimizer=None):
    optimizer = optimizer or me.kit.module.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def mesh_of(me, replicas=2):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(me.device, (replicas, 4 // replicas), mesh_dim_names=("dp", "tp"))


@pytest.mark.sizes(2)
def test_ddp_over_the_experts_own_ranks(me, tmp_path):
    from torch.distributed._composable import replicate

    with initialized(me, tmp_path) as (torch, dist):
        for wrap in (torch.nn.parallel.DistributedDataParallel, replicate):
            dense = modules.sequence(me, modules.linear(me, HIDDEN, HIDDEN), modules.moe(me, 5, 2))
            model, x = copy.deepcopy(dense), me.tensor(me.random([2, 4, HIDDEN]))
            model[2] = layers(me).ExpertParallelMoE.from_dense(dense[2], group=dist.group.WORLD)
            wrapped = wrap(model)
            train(me, wrapped, x[me.rank])
            train(me, dense, x)
            assert_same_model(me, wrapped, dense)


@pytest.mark.sizes(4)
def test_wrappers_over_replicas_and_over_the_wrong_ranks(me, tmp_path):
    from torch.distributed.fsdp import fully_shard

    with initialized(me, tmp_path) as (torch, _):
        mesh, ddp = mesh_of(me), torch.nn.parallel.DistributedDataParallel
        x = me.tensor(me.random([2, 4, HIDDEN]))
        for wrap in (
            lambda model: ddp(model, process_group=mesh["dp"].get_group()),
            lambda model: fully_shard(model, mesh=mesh["dp"]),
        ):
            dense = dense_model(me)
            model = wrap(divided(me, dense, mesh["tp"]))
            train(me, model, x[me.rank // 2])
            train(me, dense, x)
            assert_same_model(me, model, dense)

        alone = mesh_of(me, 1)
        model = fully_shard(divided(me, dense, alone["tp"]), mesh=alone["dp"])
        train(me, model, x), train(me, dense, x)
        assert_same_model(me, model, dense)

        model = divided(me, dense, mesh["tp"])
        tp = mesh["tp"].get_group()
        for layer, group in [(model, None), (model[2], tp), (model[4], tp)]:
            with pytest.raises(ValueError, match=r"DistributedDataParallel.*hold the same part"):
                ddp(copy.deepcopy(layer), process_group=group)
        with pytest.raises(RuntimeError, match="use DistributedDataParallel"):
            model[0]._replicate_for_data_parallel()  # as torch.nn.DataParallel does on two GPUs

        _, model = modules.mlp(me, False)
        model(x)
        with pytest.raises(ValueError, match=r"fully_shard.*hold the same part"):
            fully_shard(model, mesh=mesh._flatten())


@pytest.mark.sizes(3)
def test_a_distributed_checkpoint_is_the_dense_models_with_its_optimizer(me, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def adam(model):
        return me.kit.module.optim.Adam(model.parameters(), 0.01, eps=0.01)

    dense, x = dense_model(me), me.tensor(me.random([8, HIDDEN]))
    saved = divided(me, dense, me.group)
    optimizers = adam(saved), adam(dense)
    for model, optimizer in zip((saved, dense), optimizers, strict=True):
        train(me, model, x, optimizer)
    with initialized(me, tmp_path), me.group.split(me.rank // 2) as smaller:
        state = dict(zip("mo", get_state_dict(saved, optimizers[0]), strict=True))
        dcp.save(state, checkpoint_id=tmp_path / "saved")
        with pytest.raises(dcp.CheckpointException, match="get_optimizer_state_dict"):
            dcp.save(optimizers[0].state_dict(), checkpoint_id=tmp_path / "by number")

        loaded = divided(me, dense_model(me), smaller)
        optimizer = adam(loaded)
        state = dict(zip("mo", get_state_dict(loaded, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        set_state_dict(loaded, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        train(me, loaded, x, optimizer)
        train(me, dense, x, optimizers[1])
        assert_same_model(me, loaded, dense)


@pytest.mark.sizes(2)
def test_every_way_to_a_distributed_checkpoint_keeps_all_slices(me, tmp_path):
    import torch.distributed.checkpoint as dcp

    def staged_by_the_writer(state, checkpoint_id):
        dcp.async_save(state, storage_writer=dcp.FileSystemWriter(checkpoint_id)).result()

    def saved_after(change):
        return lambda state, **path: dcp.save({k: change(v) for k, v in state.items()}, **path)

    ways = [
        lambda state, **path: dcp.async_save(state, **path).result(),
        staged_by_the_writer,
        saved_after(lambda tensor: tensor.cpu().clone().double()),
        saved_after(copy.deepcopy),
        saved_after(lambda tensor: pickle.loads(ForkingPickler.dumps(tensor.cpu().clone()))),
    ]
    dense, model = modules.mlp(me, False, width=7)
    with initialized(me, tmp_path, "gloo"):
        for number, save in enumerate(ways):
            save(model.state_dict(), checkpoint_id=tmp_path / str(number))
            state = {name: 0 * tensor for name, tensor in dense.state_dict().items()}
            dcp.load(state, checkpoint_id=tmp_path / str(number))
            same(state, dense.state_dict())


@pytest.mark.sizes(4)
def test_a_key_for_each_shard_and_slices_under_fsdp(me, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    with initialized(me, tmp_path):
        mesh, dense = mesh_of(me), dense_model(me)
        for name, wrap in {"bare": lambda model, mesh: model, "fsdp": fully_shard}.items():
            saved, loaded = (
                wrap(divided(me, each, mesh["tp"]), mesh=mesh["dp"])
                for each in (dense, dense_model(me))
            )
            for action, model in ((dcp.save, saved), (dcp.load, loaded)):
                action({f"shard{me.rank % 2}": model.state_dict()}, checkpoint_id=tmp_path / name)
            assert_same_model(me, loaded, dense)
        stored = dcp.FileSystemReader(tmp_path / "bare").read_metadata().state_dict_metadata
        assert stored["shard1.0.weight"].size == (3, HIDDEN)
        dcp.async_save(saved.state_dict(), checkpoint_id=tmp_path / "one key").result()
        loaded = divided(me, dense_model(me), me.group)
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path / "one key")
        assert_same_model(me, loaded, dense)


@pytest.mark.sizes(2)
def test_the_state_dict_is_stored_as_plain_tensors(me):
    torch, (_, model) = me.kit.module, modules.mlp(me, False, width=7)
    state, file = model.state_dict(), io.BytesIO()
    weight = state["0.weight"]
    assert weight.shape == weight.size() == (4 - me.rank, HIDDEN)
    assert weight.data_ptr() == model[0].weight.data_ptr()
    assert repr(weight).startswith("tensor(")
    torch.save(state, file)
    assert b"unicomm" not in file.getvalue()
    same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), state)
    model.load_state_dict(state, assign=True)
    assert isinstance(model[0].weight, torch.nn.Parameter)
    assert type(pickle.loads(pickle.dumps(model[0].weight))) is torch.nn.Parameter
