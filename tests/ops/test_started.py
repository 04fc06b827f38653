"""`uc.start`, beyond the cases of `unicomm conformance` in the family started."""

import contextlib
import functools
import time
from unittest import mock

import numpy as np
import pytest

import unicomm as uc
from contract import as_tests
from jobs import UNICOMM
from unicomm._conformance import cases, layers
from unicomm._ops.start import is_op

globals().update(as_tests(cases.started))

numpy_only, torch_only = pytest.mark.frameworks("numpy"), pytest.mark.frameworks("torch")


def two_on_cpu(test):
    return pytest.mark.sizes(2)(pytest.mark.cpu_only(test))


def from_its_thread(work):
    """The result. A thread that waits at once would run the call itself."""
    while not work.done():
        time.sleep(0.001)
    return work.wait()


class Starting:
    """Stands in for the package, and starts each op."""

    def __getattr__(self, name):
        if not is_op(op := getattr(uc, name)):
            return op
        return lambda *args, **kwargs: from_its_thread(uc.start(op, *args, **kwargs))


@contextlib.contextmanager
def held_back(me):
    """Rank 1 enters the block only when rank 0 has left it, so rank 0 cannot wait in there."""
    if me.rank == 1:
        me.exact.barrier()
    yield
    if me.rank == 0:
        me.exact.barrier()


@two_on_cpu
@pytest.mark.frameworks("torch", "paddle")
def test_every_op_and_its_gradient_with_one_rank_starting(me):
    with mock.patch.object(layers, "uc", uc if me.rank else Starting()):
        for build in layers.LAYERS.values():
            layers.check(me, build(me, "float32"))


@two_on_cpu
@numpy_only
def test_start_waits_for_no_peer_and_a_refusal_keeps_its_place(me):
    start = functools.partial(uc.start, group=me.group)
    x, out = np.arange(3) + 10 * me.rank, np.zeros(2 + 2 * me.rank, int)
    tokens, weights = np.ones((1, 2), np.float32), np.ones((1, 1), np.float32)
    with held_back(me):
        total = start(uc.all_reduce, x)
        with pytest.raises(ValueError, match=r"^all_reduce: op must be"):
            start(uc.all_reduce, x, op="mean")
        with pytest.raises(ValueError, match=r"^all_reduce: out is"):
            start(uc.all_reduce, x, out=out)
        with pytest.raises(ValueError, match=r"^moe_dispatch: topk_ids holds 7"):
            start(uc.moe_dispatch, tokens, np.array([[7]]), weights, 2)
        with pytest.raises(TypeError, match=r"^all_gather: x must be a tensor"):
            start(uc.all_gather, "x")
        arrived = start(uc.all_to_all, x, send_sizes=[1, 2], out=out)
        shared = start(uc.shared_like, x)
        assert me.rank or not total.done()
    assert arrived.wait() is out
    assert out.tolist() == [[0, 10], [1, 2, 11, 12]][me.rank]
    assert total.done()
    assert (total.wait().tolist(), shared.wait().shape) == ([10, 12, 14], (3,))


@two_on_cpu
@numpy_only
@pytest.mark.fails_group
def test_a_call_that_one_rank_refuses_fails_the_other_in_wait(me):
    if me.rank == 0:
        with pytest.raises(ValueError, match="op must be"):
            uc.start(uc.all_reduce, np.ones(3), op="mean", group=me.group)
    work = uc.start(uc.all_reduce, np.ones(3), group=me.group)
    for _ in range(2):
        with pytest.raises(uc.MismatchError, match="refused"):
            work.wait()
    assert work.done()


@pytest.mark.parametrize("op", [print, "all_reduce", uc.mxfp8_quantize, uc.explain, uc.start, []])
def test_only_an_op_can_be_started(op):
    with pytest.raises(TypeError, match="start: op must be one of unicomm's ops"):
        uc.start(op, np.ones(3))


def test_a_combine_needs_a_handle():
    with pytest.raises(TypeError, match="handle must come from moe_dispatch"):
        uc.start(uc.moe_combine, np.ones((1, 1)), None)


@two_on_cpu
def test_both_ranks_start_a_send_and_then_receive(me):
    parts, peer = me.each([3_000_000]), 1 - me.rank
    sending = uc.start(uc.send, me.mine(parts), peer, group=me.group)
    me.assert_same(uc.recv(me.mine(parts), peer, group=me.group), parts[peer])
    assert sending.wait() is None


@two_on_cpu
@torch_only
def test_the_modes_are_those_at_the_start(me):
    import torch

    x, w = torch.ones(2, 3, requires_grad=True), torch.ones(3, 2)
    start = functools.partial(uc.start, uc.all_gather_matmul, x, w, group=me.group)
    for finish in (from_its_thread, lambda work: work.wait()):
        with torch.no_grad():
            plain = start()
        with torch.inference_mode():
            inferred = start()
        with torch.autocast("cpu", torch.bfloat16):
            narrow = start()
        ordinary = start()
        with torch.inference_mode(), torch.autocast("cpu", torch.float16):
            results = [*map(finish, (plain, inferred, narrow, ordinary))]
        assert [(y.requires_grad, y.is_inference(), y.itemsize) for y in results] == [
            (False, False, 4),
            (False, True, 4),
            (True, False, 2),
            (True, False, 4),
        ]


@two_on_cpu
@pytest.mark.frameworks("paddle")
def test_paddles_grad_mode_is_that_at_the_start(me):
    import paddle

    x = me.tensor(np.ones(3, np.float32), grad=True)
    with paddle.no_grad():
        plain = uc.start(uc.all_reduce, x, group=me.group)
    tracked = uc.start(uc.all_reduce, x, group=me.group)
    assert from_its_thread(plain).stop_gradient
    with paddle.no_grad():
        assert not tracked.wait().stop_gradient


@two_on_cpu
@torch_only
def test_the_backward_passes_pair_when_the_groups_thread_makes_the_node(me):
    import torch

    a, b, c = (torch.ones(2, 2, requires_grad=True) for _ in range(3))
    first = uc.all_reduce(a, group=me.group)
    with torch.autocast("cpu", torch.bfloat16):  # whose casts lie between the two nodes
        second = (uc if me.rank else Starting()).all_gather_matmul(
            first, torch.eye(2), group=me.group
        )
    third = (Starting() if me.rank else uc).all_reduce(b, group=me.group)
    fourth = uc.all_reduce(c, group=me.group)
    (second.sum() + 3 * third.sum() + 5 * fourth.sum()).backward()
    assert [x.grad.unique().tolist() for x in (a, b, c)] == [[4], [6], [10]]


@two_on_cpu
@pytest.mark.frameworks("torch", "paddle")
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation(me, reentrant):
    def block(x, w):
        product = uc.start(uc.all_gather_matmul, x, w, group=me.group)
        total = uc.start(uc.all_reduce, x, group=me.group)
        square = x * x
        return (from_its_thread(product) ** 2).sum() + (total.wait() * square).sum()

    x, w = (me.tensor(np.full((1, 1), value, np.float32), grad=True) for value in (2, 3))
    me.kit.recompute(block, x, w, reentrant=reentrant).backward()
    # Each rank's loss is (x0 w)**2 + (x1 w)**2 + (x0 + x1) x**2.
    me.assert_close(x.grad, [[2 * 2 * 2 * 9 + 2 * 4 + 4 * 2 * 2]])
    me.assert_close(w.grad, [[2 * 2 * 4 * 3]])


@two_on_cpu
@torch_only
def test_under_torch_compile(me):
    import torch

    def collective(x):
        work = uc.start(uc.all_reduce, x * 2, group=me.group)
        return x.square() + work.wait()

    def swap(x, earlier):
        sending = uc.start(uc.send, x + 1, 1 - me.rank, group=me.group)
        arrived = uc.recv(torch.empty(3), 1 - me.rank, group=me.group)
        sending.wait()
        return arrived + earlier.wait()

    x = torch.full([3], me.rank + 1.0, requires_grad=True)
    y = torch.compile(collective, backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([[7, 10][me.rank]] * 3, [[6, 8][me.rank]] * 3)
    compiled = torch.compile(swap, backend="aot_eager")
    for _ in range(2):
        earlier = uc.start(uc.all_reduce, x.detach(), group=me.group)
        assert compiled(x.detach(), earlier).tolist() == [6 - me.rank] * 3


@two_on_cpu
@numpy_only
def test_close_finishes_what_peers_need_and_ends_a_recv(me):
    group, message = me.group.split(0), np.arange(3_000_000)
    total = uc.start(uc.all_reduce, np.ones(2), group=group)
    if me.rank == 0:
        sends = [uc.start(uc.send, message, 1, group=group) for _ in range(2)]
        unanswered = [uc.start(uc.recv, np.ones(1), 1, group=group) for _ in range(2)]
        group.close()
        assert [work.wait() for work in sends] == [None] * 2
        for work in unanswered:
            with pytest.raises(uc.CommError, match="closed"):
                work.wait()
        with pytest.raises(uc.CommError, match="closed"):
            uc.start(uc.all_reduce, message, group=group)
    else:
        for _ in range(2):
            me.assert_same(uc.recv(np.zeros_like(message), 0, group=group), message)
    assert total.wait().tolist() == [2, 2]
    me.group.barrier()
    group.close()


@pytest.mark.cpu_only
@pytest.mark.one_host
def test_a_plugins_op(jobs):
    site = jobs.plugin("""
        from unicomm.plugin import Checked, NewOp, Op, hookimpl, run

        class Total(Op):
            name = "total"

            def check(self, site, inputs):
                return Checked(inputs, {}, "")

        TOTAL = Total()

        def total(x, *, group=None):
            return {"sum": run(TOTAL, group, (x,))}

        @hookimpl
        def unicomm_ops():
            return [NewOp(TOTAL, total, lambda c: c.step("all_reduce", c.inputs, c.outputs))]
    """)
    script = jobs.script("""
        from vendor_plugin import total
        assert uc.start(total, np.ones(2)).wait()["sum"].tolist() == [2, 2]
    """)
    jobs.run(*UNICOMM, "run", "-n", 2, script, PYTHONPATH=site)


@two_on_cpu
@numpy_only
def test_max_sms_is_checked_kept_and_inherited(me):
    def seen(group):
        return group._owner.planner.peers.max_sms

    with me.group.split(0) as group:
        for bad, kind in ((0, ValueError), (2.5, TypeError), (True, TypeError)):
            with pytest.raises(kind, match="configure: max_sms must be"):
                group.configure(max_sms=bad)
        assert seen(group) is None
        group.configure(max_sms=3)
        group.configure(backends=[])
        with group.split(0) as child, group.subgroup([1, 0]) as part:
            assert [*map(seen, (group, child, part))] == [3] * 3
        with pytest.raises(uc.MismatchError, match="max_sms"):
            group.configure(max_sms=1 + me.rank)
