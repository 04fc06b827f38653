"""Under each of Paddle's wrappers and checkpoints, our layers give the dense result or raise."""

import copy

import pytest

import dense_modules as modules
import unicomm as uc
from dense_modules import HIDDEN, assert_same_model, divided, layers
from paddle_world import close, start, start_fleet

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(4), pytest.mark.cpu_only]


def dense_model(me):
    """No size that is divided is a multiple of the ranks."""
    ends = modules.linear(me, HIDDEN, 7), modules.linear(me, 7, HIDDEN), modules.moe(me, 5, 2)
    return modules.sequence(me, *ends, modules.linear(me, HIDDEN, HIDDEN))


def clipped(paddle, model, kind="Momentum", rate=0.5, **options):
    clip = paddle.nn.ClipGradByGlobalNorm(0.05)
    make = getattr(paddle.optimizer, kind)
    return make(rate, parameters=model.parameters(), grad_clip=clip, **options)


def train(model, x, optimizer):
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()


@pytest.mark.parametrize("other", ["dp", "sharding"])
def test_fleets_wrapper_optimizer_and_clipping(me, other):
    paddle, dist = start(me)
    topology = start_fleet(me, mp=2, **{other: 2})
    dense, x = dense_model(me), me.tensor(me.random([2, 4, HIDDEN]))
    model = dist.fleet.distributed_model(divided(me, dense, topology.get_model_parallel_group()))
    train(model, x[me.rank // 2], dist.fleet.distributed_optimizer(clipped(paddle, model)))
    train(dense, x, clipped(paddle, dense))
    assert_same_model(me, model, dense)


def test_a_pipeline(me):
    paddle, dist = start(me)
    fleet, strategy = dist.fleet, dist.fleet.DistributedStrategy()
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    topology = start_fleet(me, strategy, pp=2, mp=2)
    dense = paddle.nn.Sequential(dense_model(me), dense_model(me))
    stages = [divided(me, stage, topology.get_model_parallel_group()) for stage in dense]
    model = fleet.distributed_model(
        fleet.meta_parallel.PipelineLayer(
            stages, topology=topology.topology(), loss_fn=paddle.nn.MSELoss()
        )
    )
    x, optimizer = (
        me.tensor(me.random([4, HIDDEN])),
        fleet.distributed_optimizer(clipped(paddle, model)),
    )
    for _ in range(2):
        model.train_batch([x, 0 * x], optimizer)
    train(dense, x, clipped(paddle, dense))
    assert_same_model(me, stages[topology.get_stage_id()], dense[topology.get_stage_id()])


def test_paddles_own_clipping_without_fleet(me):
    paddle, _ = start(me)
    dense, x = dense_model(me), me.tensor(me.random([4, HIDDEN]))
    dense[0].bias.need_clip = False
    model = divided(me, dense, me.group)
    for each in (model, dense):
        train(each, x, clipped(paddle, each))
    assert_same_model(me, model, dense)


@pytest.mark.parametrize("by_fleet", [False, True], ids=["DataParallel", "Fleet"])
def test_data_parallelism_over_the_experts_own_ranks(me, by_fleet):
    paddle, dist = start(me)
    group = start_fleet(me, dp=4).get_data_parallel_group()
    dense = modules.sequence(me, modules.linear(me, HIDDEN, HIDDEN), modules.moe(me, 5, 2))
    model, x = copy.deepcopy(dense), me.tensor(me.random([4, 3, HIDDEN]))
    model[2] = layers(me).ExpertParallelMoE.from_dense(dense[2], group=group)
    model = (dist.fleet.distributed_model if by_fleet else paddle.DataParallel)(model)
    optimizer = clipped(paddle, model)
    train(model, x[me.rank], dist.fleet.distributed_optimizer(optimizer) if by_fleet else optimizer)
    train(dense, x, clipped(paddle, dense))
    assert_same_model(me, model, dense)


def test_data_parallelism_over_experts_that_are_themselves_divided(me):
    paddle, _ = start(me)
    topology, nn = start_fleet(me, dp=2, mp=2), layers(me)
    mp, dp = topology.get_model_parallel_group(), topology.get_data_parallel_group()
    dense, x = modules.moe(me, 3, 2), me.tensor(me.random([2, 4, HIDDEN]))
    inner = copy.deepcopy(dense)
    for expert in inner.experts:
        expert[0] = nn.ColumnParallelLinear.from_dense(expert[0], group=mp)
        expert[2] = nn.RowParallelLinear.from_dense(expert[2], group=mp)
    model = paddle.DataParallel(nn.ExpertParallelMoE.from_dense(inner, group=dp), group=dp)
    train(model, x[me.rank // 2], clipped(paddle, model))
    train(dense, x, clipped(paddle, dense))
    assert_same_model(me, model, dense)


def test_wrappers_over_replicas_and_over_the_wrong_ranks(me):
    paddle, dist = start(me)
    topology = start_fleet(me, dp=2, mp=2)
    mp, dp = topology.get_model_parallel_group(), topology.get_data_parallel_group()
    dense, x = dense_model(me), me.tensor(me.random([2, 4, HIDDEN]))
    model = paddle.DataParallel(divided(me, dense, mp), group=dp)
    train(model, x[me.rank // 2], clipped(paddle, model))
    train(dense, x, clipped(paddle, dense))
    assert_same_model(me, model, dense)

    for group in (None, mp):
        with pytest.raises(ValueError, match=r"DataParallel.*hold the same part"):
            paddle.DataParallel(divided(me, dense, mp), group=group)
    for group in (dp, me.group):
        with pytest.raises(ValueError, match="get_model_parallel_group"):
            dist.fleet.distributed_model(divided(me, dense, group))


def test_a_checkpoint_with_its_optimizer_loads_at_another_size(me, tmp_path):
    paddle, dist = start(me)

    def state(model, optimizer):
        weights = model.sharded_state_dict()
        return weights | optimizer.sharded_state_dict(weights)

    dense, x = dense_model(me), me.tensor(me.random([8, HIDDEN]))
    saved = divided(me, dense, me.group)
    loaded = divided(me, dense_model(me), start_fleet(me, dp=2, mp=2).get_model_parallel_group())
    optimizers = {
        m: clipped(paddle, m, "AdamW", 0.01, epsilon=0.01) for m in (dense, saved, loaded)
    }
    for model, optimizer in optimizers.items():
        train(model, x, optimizer)
    dist.save_state_dict(state(saved, optimizers[saved]), str(tmp_path))
    dist.barrier()
    dist.load_state_dict(state(loaded, optimizers[loaded]), str(tmp_path))
    for model in (loaded, dense):
        train(model, x, optimizers[model])
    assert_same_model(me, loaded, dense)


def test_a_plain_state_dict_needs_a_key_for_each_shard(me, tmp_path):
    def apart(model):
        return model.state_dict(structured_name_prefix=f"shard{me.rank}.")

    (paddle, dist), dense = start(me), dense_model(me)
    saved, loaded = (divided(me, each, me.group) for each in (dense, dense_model(me)))
    train(loaded, me.tensor(me.random([4, HIDDEN])), optimizer := clipped(paddle, loaded))
    for each in (saved, optimizer):
        with pytest.raises(ValueError, match=r"sharded_state_dict\(\)"):
            dist.save_state_dict(each.state_dict(), str(tmp_path / "one key"))
    dist.save_state_dict(apart(saved), str(tmp_path / "apart"))
    dist.barrier()
    dist.load_state_dict(apart(loaded), str(tmp_path / "apart"))
    assert_same_model(me, loaded, dense)


def test_auto_parallel_and_static_graphs_are_refused_and_spoil_nothing(me):
    paddle, dist = start(me)
    dense, x = dense_model(me), me.tensor(me.random([4, HIDDEN]))
    mesh = dist.ProcessMesh([0, 1, 2, 3], dim_names=["x"])
    with pytest.raises(TypeError, match="out of shard_layer"):
        dist.shard_layer(divided(me, dense, me.group), mesh)(x.clone())
    for index in (0, 4):
        with pytest.raises(uc.UnsupportedError, match="static graphs"):
            paddle.jit.to_static(divided(me, dense, me.group)[index], full_graph=True)(x)
    close(divided(me, dense, me.group)(x), dense(x))
