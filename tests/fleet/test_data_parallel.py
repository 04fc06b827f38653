"""paddle.DataParallel on our reducer, against one process that has all ranks' batches."""

import copy

import numpy as np
import pytest

import unicomm as uc
from paddle_world import close, start

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(4), pytest.mark.cpu_only]

#: In MiB. Each weight gets a bucket.
SMALL_BUCKETS = {"comm_buffer_size": 1e-4, "last_comm_buffer_size": 1e-4}


def models(me, paddle, **options):
    """A dense model and a parallel one. Their input names the layers to use."""
    from paddle.distributed.fleet.utils import recompute

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = paddle.nn.LayerList(paddle.nn.Linear(6, 6) for _ in range(4))

        def forward(self, x, used=range(4), recomputed=()):
            for index in used:
                layer = self.layers[index]
                x = paddle.tanh(recompute(layer, x) if index in recomputed else layer(x))
            return x.square().mean()

    dense = Model()
    paddle.seed(me.rank)  # DataParallel gives all ranks the first one's weights
    return dense, paddle.DataParallel(Model(), **SMALL_BUCKETS | options)


def batch(paddle, rank, step=0):
    values = np.random.default_rng([rank, step]).normal(size=(3, 6))
    return paddle.to_tensor(values, "float32", stop_gradient=False)


def same_gradients(parallel, dense):
    for got, want in zip(parallel.parameters(), dense.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None)
        if want.grad is not None:
            close(got.grad, want.grad)


@pytest.mark.parametrize("megabytes", [1e-4, 25])
def test_training_with_accumulation(me, megabytes):
    paddle, _ = start(me)
    dense, parallel = models(
        me, paddle, comm_buffer_size=megabytes, last_comm_buffer_size=megabytes
    )
    optimizers = [paddle.optimizer.Adam(0.01, parameters=m.parameters()) for m in (dense, parallel)]
    for step in range(0, 6, 2):
        with parallel.no_sync():
            parallel(batch(paddle, me.rank, step)).backward()
        own = uc.all_gather(parallel.parameters()[-1].grad[None], group=me.group)
        assert not np.allclose(own[0], own[1])
        parallel(batch(paddle, me.rank, step + 1)).backward()
        (sum(dense(batch(paddle, r, step + s)) for r in range(4) for s in (0, 1)) / 4).backward()
        same_gradients(parallel, dense)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.clear_grad()


def test_buckets_travel_during_the_backward_pass(me):
    paddle, dist = start(me)
    _, parallel = models(me, paddle)
    group, started = dist.get_group().process_group, []
    first, all_reduce = parallel._layers.layers[0].weight, group.all_reduce
    group.all_reduce = lambda *args: started.append(first.grad is None) or all_reduce(*args)
    try:
        parallel(batch(paddle, me.rank)).backward()
    finally:
        del group.all_reduce
    assert len(started) >= 4
    assert started[:3] == [True] * 3


@pytest.mark.parametrize("find", [False, True])
@pytest.mark.parametrize("recomputed", [(), (0, 1, 3)], ids=["plain", "recomputed"])
def test_unused_parameters(me, find, recomputed):
    paddle, _ = start(me)
    dense, parallel = models(me, paddle, find_unused_parameters=find)
    for used in ([(0, 1), (0, 3), (3,), (0,)], [(1, 2)] * 4):  # by rank
        parallel(batch(paddle, me.rank), used[me.rank], recomputed).backward()
        (sum(dense(batch(paddle, rank), used[rank]) for rank in range(4)) / 4).backward()
        same_gradients(parallel, dense)
        for model in (dense, parallel):
            model.clear_gradients(set_to_zero=False)


def test_a_gradient_that_comes_after_its_bucket_raises(me):
    paddle, _ = start(me)
    dense, parallel = models(me, paddle)
    with pytest.raises(RuntimeError, match="second gradient"):
        parallel(batch(paddle, me.rank), (0, 3, 3), (3,)).backward()
    parallel.clear_gradients()
    parallel(batch(paddle, me.rank)).backward()
    (sum(dense(batch(paddle, rank)) for rank in range(4)) / 4).backward()
    same_gradients(parallel, dense)


def test_an_experts_parameters_stay_its_own(me):
    paddle, _ = start(me)
    paddle.seed(me.rank)
    model = paddle.nn.Sequential(paddle.nn.Linear(6, 6), paddle.nn.Linear(6, 6))
    model[1].weight.no_sync = True
    weight = model[1].weight.numpy()
    parallel = paddle.DataParallel(model)
    alone = copy.deepcopy(model)
    for each in (parallel, alone):
        each(batch(paddle, me.rank)).square().sum().backward()
    close(model[1].weight, weight)
    close(model[1].weight.grad, alone[1].weight.grad)
    close(model[0].weight.grad, uc.all_gather(alone[0].weight.grad[None], group=me.group).mean(0))


def test_a_sparse_embedding_beside_another_dtype(me):
    paddle, _ = start(me)

    class Model(paddle.nn.Layer):
        def __init__(self, sparse):
            super().__init__()
            self.table = paddle.nn.Embedding(9, 3, sparse=sparse)
            self.scale = self.create_parameter([], dtype="float64")

        def forward(self, rank):
            rows = self.table(paddle.arange(rank, 2 * rank + 1))
            return (rows.astype("float64") * self.scale).square().sum()

    dense, parallel = Model(False), paddle.DataParallel(Model(True))
    parallel.set_state_dict(dense.state_dict())
    parallel(me.rank).backward()
    (sum(map(dense, range(4))) / 4).backward()
    for model in (dense, parallel):
        paddle.optimizer.SGD(1.0, parameters=model.parameters()).step()
    for got, want in zip(parallel.parameters(), dense.parameters(), strict=True):
        close(got, want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("way", ["master_grad", "main_grad"])
def test_gradients_that_paddle_keeps_in_float32(me, monkeypatch, way, dtype):
    paddle, _ = start(me)
    from paddle.amp.auto_cast import amp_global_state
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.weights = paddle.nn.ParameterList(self.create_parameter([32]) for _ in range(4))

        def forward(self, factor, used):
            return sum((factor * self.weights[index].astype("float32")).sum() for index in used)

    model = Model().to(dtype=dtype)
    if way == "master_grad":  # as `paddle.amp.decorate` does, but only on a device
        monkeypatch.setattr(amp_global_state(), "use_master_grad", True)
        monkeypatch.setattr(amp_global_state(), "model_parameters", model.parameters())
    else:
        model = MixPrecisionLayer(model, dtype)
    parallel, expected = paddle.DataParallel(model, **SMALL_BUCKETS), np.zeros(3)
    # The means have more bits than 16 hold.
    factors, used = [2048.0, 1.0, 0.5, 0.25], [(0, 1, 2), (0, 2), (2,), (1, 2)]
    for _ in range(2 if way == "main_grad" else 1):  # a CPU cannot add to a master gradient
        with paddle.amp.auto_cast(level="O2", dtype=dtype):
            loss = parallel(factors[me.rank], used[me.rank])
        loss.backward()
        for factor, indices in zip(factors, used, strict=True):
            expected[[*indices]] += factor / 4
        *grads, unused = (getattr(p, "main_grad", p.grad) for p in model.parameters())
        assert unused is None
        for grad, mean in zip(grads, expected, strict=True):
            assert grad.dtype == paddle.float32
            assert grad.tolist() == [mean] * 32
