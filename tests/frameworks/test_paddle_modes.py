"""The ops under `paddle.grad` and `paddle.jit.to_static`."""

import itertools

import numpy as np
import pytest

import unicomm as uc
from paddle_world import to_static

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.sizes(2)]


def test_grad_takes_any_subset_of_the_inputs(me):
    import paddle

    xs, ws, biases = me.each((2, 3)), me.each((3, 4)), me.each((4,))
    rows = 2 * me.size
    expected = [
        np.tile(sum(w.sum(1) for w in ws), (2, 1)),
        np.tile(np.concatenate(xs).sum(0)[:, None], (1, 4)),
        np.full(4, rows),
    ]
    for count in (1, 2, 3):
        for asked in itertools.permutations(range(3), count):
            for hides_others in (False, True):
                x, w, bias = inputs = [me.mine(each, grad=True) for each in (xs, ws, biases)]
                y = uc.all_gather_matmul(x, w, bias=bias, group=me.group)
                others = [t for i, t in enumerate(inputs) if hides_others and i not in asked]
                grads = paddle.grad(y.sum(), [inputs[i] for i in asked], no_grad_vars=others)
                for index, grad in zip(asked, grads, strict=True):
                    me.assert_close(grad, expected[index])
                assert [t.grad for t in inputs] == [None] * 3


def test_to_static_compiles_what_lies_between_the_ops(me):
    xs, ws = me.each((2, 3)), me.each((3, 4))

    def step(x, w, group):  # Paddle would run a closure eagerly
        hidden = uc.all_gather_matmul(x * 2, w, group=group)
        work = uc.start(uc.all_reduce, hidden + 1, group=group)
        return work.wait() * group.size

    translated = to_static(step)
    for scale in (1, 2, 3):  # the third call takes the fast path
        x, w = me.tensor(xs[me.rank] * scale, grad=True), me.mine(ws)
        (y := translated(x, w, me.group)).sum().backward()
        me.assert_close(y, (2 * scale * np.concatenate(xs) @ sum(ws) + 2) * 2)
        me.assert_close(x.grad, np.tile(8 * sum(ws).sum(1), (2, 1)))
    assert y.grad_fn.name() == "Dy2StGradNode"


def test_to_static_around_the_layers(me):
    import paddle

    from unicomm_paddle.nn import ColumnParallelLinear, ExpertParallelMoE, RowParallelLinear

    paddle.seed(0)
    up, down, x = paddle.nn.Linear(4, 6), paddle.nn.Linear(6, 4), paddle.randn([5, 4])
    mlp = paddle.nn.Sequential(
        ColumnParallelLinear.from_dense(up, group=me.group),
        paddle.nn.Tanh(),
        RowParallelLinear.from_dense(down, group=me.group),
    )
    me.assert_close(to_static(mlp)(x), down(up(x).tanh()).numpy())
    experts = ExpertParallelMoE(4, 4, 2, lambda: paddle.nn.Linear(4, 4), group=me.group)
    eager = experts(x).numpy()
    me.assert_close(to_static(experts)(x), eager)


def test_a_second_derivative_raises_whichever_way_it_is_asked_for(me):
    import paddle

    from unicomm_paddle.nn import ColumnParallelLinear

    xs, ws = me.each((2, 3)), me.each((3, 4))
    column = ColumnParallelLinear(3, 4, group=me.group)
    for model in (
        lambda x, w: uc.all_gather_matmul(x, w, group=me.group),  # w is saved, and no more
        lambda x, w: uc.all_reduce(x @ w, group=me.group).square(),
        lambda x, w: column(x * w.sum()).square() * w.sum(),
    ):
        for differentiate in (lambda loss, w: loss.backward(), paddle.grad):
            x, w = me.mine(xs, grad=True), me.mine(ws, grad=True)
            (slope,) = paddle.grad(model(x, w * 2).sum(), x, create_graph=True)
            with pytest.raises(OSError, match="no second derivatives"):
                differentiate(slope.square().sum() + w.sum(), w)


@pytest.mark.sizes(1)
@pytest.mark.cpu_only
def test_a_started_gemm_runs_on_the_stream_that_cublas_is_bound_to(me, monkeypatch):
    import paddle

    from unicomm_paddle._framework import Paddle
    from unicomm_paddle._overlap import PaddleStreams

    steps, matmul = [], paddle.matmul

    class Stream(str):
        def wait_stream(self, other):
            steps.append(f"{self} waits for {other}")

    monkeypatch.setattr(paddle.device, "set_stream", lambda stream: steps.append(f"on {stream}"))
    monkeypatch.setattr(paddle, "matmul", lambda *a, **k: steps.append("GEMM") or matmul(*a, **k))
    a, out = paddle.ones([2, 2]), paddle.zeros([2, 2])
    PaddleStreams(a.place).call_on(
        Stream("side"), Stream("caller"), lambda: Paddle().matmul(a, a, out)
    )
    assert out.tolist() == [[2, 2]] * 2
    assert steps == [
        *("on side", "caller waits for side", "on caller", "GEMM"),
        *("on side", "side waits for caller", "on caller"),
    ]


@pytest.mark.cpu_only
@pytest.mark.sizes(1)
def test_a_slice_whose_memory_was_freed_is_refused(me):
    x = me.tensor(np.ones(6, np.float32))[2:]
    uc.all_gather(x, group=me.group)
    x._clear_to_zero_allocation()
    with pytest.raises(TypeError, match="x has no data"):
        uc.all_gather(x, group=me.group)
