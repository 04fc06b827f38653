"""Fleet's own layers, wrappers and optimizers, against the dense model."""

import numpy as np
import pytest

import unicomm as uc
from paddle_world import close, start, start_fleet, to_static

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(4), pytest.mark.cpu_only]


def own_part(whole, shard, topology):
    """This rank's part of a dense model's parameter or gradient."""
    if not shard.is_distributed:
        return whole
    (axis,) = np.nonzero(np.array(whole.shape) != shard.shape)[0]
    parts = whole.chunk(topology.get_model_parallel_world_size(), int(axis))
    return parts[topology.get_model_parallel_rank()]


def load(parallel, dense, topology):
    for shard, whole in zip(parallel.parameters(), dense.parameters(), strict=True):
        shard.set_value(own_part(whole.detach(), shard, topology))


def same(parallel, dense, topology, of=lambda parameter: parameter.detach()):
    for shard, whole in zip(parallel.parameters(), dense.parameters(), strict=True):
        close(of(shard), own_part(of(whole), shard, topology), 1e-4)


def optimizer(paddle, model):
    clip = paddle.nn.ClipGradByGlobalNorm(0.1)
    return paddle.optimizer.Momentum(0.5, parameters=model.parameters(), grad_clip=clip)


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "mp_async_allreduce"])
def test_tensor_parallel_layers_beside_data_parallelism(me, overlap):
    paddle, dist = start(me)
    nn, fleet, mpu = paddle.nn, dist.fleet, dist.fleet.meta_parallel
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs["mp_configs"].mp_async_allreduce = overlap
    topology = start_fleet(me, strategy, dp=2, mp=2)
    sizes = (6, 8), (8, 6), (6, 4), (4, 6), (6, 10)
    dense = nn.Sequential(nn.Embedding(10, 6), *(nn.Linear(*size) for size in sizes))
    parallel = nn.Sequential(
        mpu.VocabParallelEmbedding(10, 6),
        mpu.ColumnParallelLinear(6, 8, has_bias=True, gather_output=False),
        mpu.RowParallelLinear(8, 6, input_is_parallel=True),
        mpu.ColumnParallelLinear(6, 4, has_bias=True, gather_output=True),
        mpu.RowParallelLinear(4, 6, input_is_parallel=False),
        mpu.ColumnParallelLinear(6, 10, has_bias=True, gather_output=False),
    )
    assert parallel[1].mp_async_allreduce == overlap
    load(parallel, dense, topology)
    model = fleet.distributed_model(parallel)
    optimizers = optimizer(paddle, dense), fleet.distributed_optimizer(optimizer(paddle, model))
    mine = topology.get_data_parallel_rank()
    for _ in range(2):
        tokens, labels = paddle.randint(0, 10, [2, 2, 3, 5])
        labels[:, 0, 0] = -100
        want = nn.functional.cross_entropy(dense(tokens), labels, reduction="none")
        # Fleet hands the first tensor-parallel rank's input to the others.
        given = tokens[mine].clone() * (topology.get_model_parallel_rank() == 0)
        got = mpu.ParallelCrossEntropy()(model(given), labels[mine])
        close(got.squeeze(-1), want[mine])
        for loss, each in zip((want, got), optimizers, strict=True):
            loss.mean().backward()
            each.step()
            each.clear_grad()
        same(parallel, dense, topology)


def test_cross_entropy_at_its_edges(me):
    paddle, dist = start(me)
    start_fleet(me, mp=4)
    loss, logits = dist.fleet.meta_parallel.ParallelCrossEntropy(), paddle.randn([4, 8]) * 300
    labels, own = paddle.to_tensor([0, 7, 8, -1]), logits.chunk(4, 1)[me.rank]
    got = loss(own, labels.astype("int32"))[:, 0]
    wide = logits.numpy().astype(np.float64)
    close(got[:2], np.logaddexp.reduce(wide, 1)[:2] - wide[[0, 1], [0, 7]], 1e-4)
    assert got[2:].isnan().all()
    assert loss(own.astype("bfloat16"), labels).dtype == paddle.bfloat16
    with pytest.raises(uc.UnsupportedError, match="only one label"):
        loss(own, paddle.zeros([4, 2], "int64"))


@pytest.mark.parametrize("overlap", [False, True], ids=["plain", "mp_async_allreduce"])
def test_sequence_parallel_layers(me, overlap):
    paddle, dist = start(me)
    from paddle.distributed.fleet.utils import sequence_parallel_utils as sp

    nn, strategy = paddle.nn, dist.fleet.DistributedStrategy()
    strategy.hybrid_configs["mp_configs"].mp_async_allreduce = overlap
    topology = start_fleet(me, strategy, mp=4)
    dense = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
    parallel = nn.Sequential(
        nn.LayerNorm(6),
        sp.ColumnSequenceParallelLinear(6, 8, has_bias=True, gather_output=False),
        nn.Tanh(),
        sp.RowSequenceParallelLinear(8, 6, input_is_parallel=True),
    )
    load(parallel, dense, topology)
    for parameter in parallel[0].parameters():
        sp.mark_as_sequence_parallel_parameter(parameter)
    sp.register_sequence_parallel_allreduce_hooks(parallel, 1, False)
    x = paddle.randn([8, 2, 6])
    inputs = [paddle.to_tensor(x.numpy(), stop_gradient=False) for _ in range(2)]
    want, got = dense(inputs[0]), sp.GatherOp.apply(parallel(sp.ScatterOp.apply(inputs[1])))
    close(got, want)
    for y in (want, got):
        y.square().sum().backward()
    close(inputs[1].grad, inputs[0].grad, 1e-4)
    same(parallel, dense, topology, lambda parameter: parameter.grad)


@pytest.mark.parametrize(
    ("degrees", "chunks", "options"),
    [
        ({"pp": 4}, 1, {}),
        ({"pp": 4}, 1, {"use_batch_p2p_comm": False}),
        ({"pp": 2, "mp": 2}, 1, {}),
        ({"pp": 4}, 2, {}),
        ({"pp": 4}, 2, {"use_batch_p2p_comm": False, "overlap_p2p_comm": True}),
    ],
    ids=["1F1B", "unbatched", "in parts", "interleaved", "overlapped"],
)
def test_pipelines(me, degrees, chunks, options):
    paddle, dist = start(me)
    nn, fleet, strategy = paddle.nn, dist.fleet, dist.fleet.DistributedStrategy()
    strategy.pipeline_configs = {"accumulate_steps": 8, "micro_batch_size": 1}
    for name, value in options.items():
        setattr(strategy.hybrid_configs["pp_configs"], name, value)
    topology = start_fleet(me, strategy, **degrees)

    def stage(index):
        values = np.random.default_rng(index).normal(size=(4, 4)).astype(np.float32)
        return nn.Linear(4, 4, weight_attr=nn.initializer.Assign(np.eye(4) + values / 8))

    class Stage(nn.Sequential):
        def __init__(self, index):
            super().__init__(stage(index), nn.Tanh())

    dense, described = nn.Sequential(*map(Stage, range(8))), fleet.meta_parallel.LayerDesc
    layers = fleet.meta_parallel.PipelineLayer(
        [described(Stage, index) for index in range(8)],
        topology=topology.topology(),
        seg_method="layer:Stage",
        loss_fn=nn.MSELoss(),
        num_virtual_pipeline_stages=chunks,
    )
    model = fleet.distributed_model(layers)
    plain, hybrid = optimizer(paddle, dense), fleet.distributed_optimizer(optimizer(paddle, model))
    for step in range(3):
        x, y = paddle.to_tensor(np.random.default_rng(step).normal(size=(2, 8, 512, 4)), "float32")
        want = nn.functional.mse_loss(dense(x), y)
        want.backward()
        plain.step()
        plain.clear_grad()
        close(model.train_batch([x, y], hybrid).reshape([]), want)


@pytest.mark.parametrize(
    "degrees", [{"sharding": 4}, {"sharding": 2, "dp": 2}], ids=["alone", "dp"]
)
def test_sharding(me, degrees):
    paddle, dist = start(me)
    nn, fleet, topology = paddle.nn, dist.fleet, start_fleet(me, **degrees)
    dense, parallel = (nn.Sequential(*(nn.Linear(12, 12) for _ in range(4))) for _ in range(2))
    load(parallel, dense, topology)
    model = fleet.distributed_model(parallel)
    plain, sharded = optimizer(paddle, dense), fleet.distributed_optimizer(optimizer(paddle, model))
    for _ in range(3):
        x = paddle.randn([4, 3, 12])
        for y, each in ((dense(x), plain), (model(x[me.rank]), sharded)):
            y.square().mean().backward()
            each.step()
            each.clear_grad()
        same(parallel, dense, topology)


def test_to_static_breaks_its_graph_at_each_call(me):
    paddle, dist = start(me)
    topology, nn, mpu = start_fleet(me, mp=4), paddle.nn, dist.fleet.meta_parallel

    def total(x):
        y = x * 2
        dist.all_reduce(y)
        dist.stream.all_reduce(y, use_calc_stream=True)
        dist.all_gather(parts := [], y + 1)
        return paddle.stack(parts).sum(0)

    translated = to_static(total)
    for value in (1.0, 2.0):
        close(translated(paddle.full([2], value)), [4 * (32 * value + 1)] * 2)
    with pytest.raises(uc.UnsupportedError, match="static graphs"):
        paddle.jit.to_static(dist.all_reduce, full_graph=True)(paddle.ones([2]))

    def layers():
        column = mpu.ColumnParallelLinear(4, 8, has_bias=True)
        return nn.Sequential(column, nn.Tanh(), mpu.RowParallelLinear(8, 4))

    dense = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    parallel, x = layers(), paddle.randn([3, 4])
    load(parallel, dense, topology)
    for model in (dense, to_static(parallel)):
        model(x).square().sum().backward()
    same(parallel, dense, topology, lambda parameter: parameter.grad)
    with pytest.raises(uc.UnsupportedError, match="static graphs"):
        paddle.jit.to_static(layers(), full_graph=True)(x)
