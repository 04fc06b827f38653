"""Experts over two of four data-parallel ranks train as one process does, under Paddle's tools."""

import copy
from unittest import mock

import pytest

import dense_modules as modules
from dense_modules import HIDDEN, assert_same_model, layers
from paddle_world import start, start_fleet

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(4), pytest.mark.cpu_only]


def models(me, group, **options):
    ends = (modules.linear(me, HIDDEN, HIDDEN) for _ in range(2))
    dense = modules.sequence(me, next(ends), modules.moe(me, 5, 2), next(ends))
    model = copy.deepcopy(dense)
    model[2] = layers(me).ExpertParallelMoE.from_dense(dense[2], group=group, **options)
    return dense, model


def adamw(paddle, model):
    clip = paddle.nn.ClipGradByGlobalNorm(0.1)
    return paddle.optimizer.AdamW(0.01, epsilon=0.01, parameters=model.parameters(), grad_clip=clip)


def step(model, optimizer, batches):
    for x in batches:
        model(x).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize("ep", [2, 4])
def test_fleets_expert_and_sharding_groups_and_a_resume(me, tmp_path, ep):
    paddle, dist = start(me)

    def build(ep):
        topology = start_fleet(me, sharding=4, ep=ep, moe_sharding=4 // ep)
        dense, model = models(me, topology.get_expert_parallel_group())
        forward, recompute = model[2].forward, dist.fleet.utils.recompute
        model[2].forward = lambda x: recompute(forward, x, preserve_rng_state=False)
        model = dist.fleet.distributed_model(model)
        return dense, model, dist.fleet.distributed_optimizer(adamw(paddle, model))

    def state(model, optimizer):
        weights = model.sharded_state_dict()
        return weights | optimizer.sharded_state_dict(weights)

    (dense, model, optimizer), x = build(ep), me.tensor(me.random([2, 4, 3, HIDDEN]))
    plain = adamw(paddle, dense)
    for _ in range(2):
        step(model, optimizer, x[:, me.rank]), step(dense, plain, x)
    assert_same_model(me, model, dense)

    dist.save_state_dict(state(model, optimizer), str(tmp_path))
    dist.barrier()
    _, model, optimizer = build(6 - ep)
    step(model, optimizer, x[:, me.rank])  # Paddle makes an optimizer's state in its first step
    dist.load_state_dict(state(model, optimizer), str(tmp_path))
    step(model, optimizer, x[:, me.rank]), step(dense, plain, x)
    assert_same_model(me, model, dense)


@pytest.mark.parametrize("way", ["split_param", "main_grad", "tensor_fusion"])
def test_shardings_options(me, way):
    paddle, dist = start(me)
    from paddle.distributed.fleet.utils import mix_precision_utils, tensor_fusion_helper

    strategy = dist.fleet.DistributedStrategy()
    if way != "main_grad":
        setattr(strategy.hybrid_configs["sharding_configs"], way, True)
    topology = start_fleet(me, strategy, sharding=4, ep=2, moe_sharding=2)
    dense, model = models(me, topology.get_expert_parallel_group())
    optimizer, plain = adamw(paddle, model), adamw(paddle, dense)
    if way == "split_param":  # else the optimizer alone tells the layer of the mean
        model = dist.fleet.distributed_model(model)
    if way == "main_grad":  # as in mixed precision, for which a CPU lacks the kernels
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    with mock.patch.object(tensor_fusion_helper, "get_current_device_type", return_value="gpu"):
        if way == "tensor_fusion":
            with pytest.raises(RuntimeError, match="fused buffer"):
                dist.fleet.distributed_optimizer(optimizer)
            return
        optimizer = dist.fleet.distributed_optimizer(optimizer)
    x = me.tensor(me.random([2, 4, 3, HIDDEN]))
    # On a CPU, any model's gradients leave the fused buffers when they are cleared.
    for _ in range(1 if way == "split_param" else 2):
        step(model, optimizer, x[:, me.rank]), step(dense, plain, x)
    assert_same_model(me, model, dense)


def test_a_pipeline_of_such_stages(me):
    (paddle, dist), x = start(me), me.tensor(me.random([2, 4, HIDDEN]))
    fleet, strategy = dist.fleet, dist.fleet.DistributedStrategy()
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2}
    topology = start_fleet(me, strategy, pp=2, sharding=2, ep=2)
    pairs = [models(me, topology.get_expert_parallel_group()) for _ in range(2)]
    dense, stages = paddle.nn.Sequential(*(pair[0] for pair in pairs)), [p[1] for p in pairs]
    model = fleet.distributed_model(
        fleet.meta_parallel.PipelineLayer(
            stages, topology=topology.topology(), loss_fn=paddle.nn.MSELoss()
        )
    )
    mine, stage = x[topology.get_sharding_parallel_rank()], topology.get_stage_id()
    model.train_batch([mine, 0 * mine], fleet.distributed_optimizer(adamw(paddle, model)))
    step(dense, adamw(paddle, dense), [x])
    assert_same_model(me, stages[stage], dense[stage])


def test_data_parallel_also_with_gradients_reduced_by_hand(me):
    paddle, dist = start(me)
    reduce = dist.fleet.utils.hybrid_parallel_util.fused_allreduce_gradients
    group, x = start_fleet(me, dp=2, mp=2).get_model_parallel_group(), me.random([2, 4, 3, HIDDEN])
    (dense, model), x = models(me, group), me.tensor(x)
    for parameter in model[2].experts.parameters():
        parameter.stop_gradient = True
    model = paddle.DataParallel(model)
    for parameter in model.parameters():
        parameter.stop_gradient = False
    optimizer, plain = adamw(paddle, model), adamw(paddle, dense)
    step(model, optimizer, x[:, me.rank]), step(dense, plain, x)
    loss = model(x[0, me.rank]).square().mean()
    with model.no_sync():  # too late
        loss.backward()
    step(model, optimizer, []), step(dense, plain, x[:1])
    with model.no_sync():
        model(x[0, me.rank]).square().mean().backward()
    reduce(model.parameters(), None)
    step(model, optimizer, []), step(dense, plain, x[:1])
    assert_same_model(me, model, dense)

    _, bare = models(me, group)
    bare(x[0, me.rank]).sum().backward()
    with pytest.raises(ValueError, match="Pass mean=True"):
        reduce(bare.parameters(), None)
    expert = bare[2].experts.parameters()[0]
    for call in (
        lambda: dist.all_reduce(expert.grad),
        lambda: dist.broadcast(expert, 0),
        lambda: dist.broadcast(expert.detach(), 0),
        lambda: dist.broadcast(expert.data, 0),
    ):
        with pytest.raises(RuntimeError, match="ranks that hold the same part"):
            call()


def test_copies_of_which_only_some_use_the_layer(me):
    paddle, dist = start(me)

    class Skipping(paddle.nn.Sequential):
        def forward(self, x, uses):
            x = self[0](x)
            if uses and self is not dense:
                return self[4](dist.fleet.utils.recompute(self[2], x, preserve_rng_state=False))
            return self[4](self[2](x) if uses else x)

    group, x = start_fleet(me, dp=2, mp=2).get_model_parallel_group(), me.random([4, 3, HIDDEN])
    (dense, model), x = (Skipping(*each) for each in models(me, group)), me.tensor(x)
    model = paddle.DataParallel(model, find_unused_parameters=True)
    optimizers = adamw(paddle, model), adamw(paddle, dense)
    # For each step and micro-batch, the pairs of ranks that use the layer.
    for batches in ([(0,)], [(1,)], [()], [(0, 1), ()], [(0,), (1,)]):
        for left, users in zip(range(len(batches))[::-1], batches, strict=True):
            with model.no_sync() if left else paddle.enable_grad():
                model(x[me.rank], me.rank // 2 in users).square().mean().backward()
            sum(dense(x[r], r // 2 in users).square().mean() / 4 for r in range(4)).backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.clear_grad(set_to_zero=False)
    assert_same_model(me, model, dense)


def test_parameters_that_experts_gain_are_their_own(me):
    _, dist = start(me)
    group = start_fleet(me, mp=4).get_model_parallel_group()
    dense, model = models(me, group, sequence_parallel=False)
    for number, expert in enumerate(dense[2].experts):
        expert.add_sublayer("3", modules.linear(me, HIDDEN, HIDDEN))
        if str(number) in model[2].experts:
            model[2].experts[str(number)].add_sublayer("3", copy.deepcopy(expert[3]))
    assert_same_model(me, dist.fleet.distributed_model(model), dense)
