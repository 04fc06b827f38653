"""A rank's CPU threads: they change no bits, and they are the framework's own."""

import numpy as np
import pytest

import unicomm as uc
from jobs import KILL, blame
from unicomm._conformance import dense

pytestmark = [pytest.mark.cpu_only, pytest.mark.one_host]


@pytest.mark.sizes(2)
def test_large_calls_give_the_same_bits_on_three_threads(me):
    tokens, width = 67, 2001
    x, ids = me.each([tokens, width], "bfloat16"), me.rng.integers(-1, 4, (2, tokens, 3))
    partial, stats = me.each([tokens, 2, width]), me.each([tokens, 2, 2])

    def results(group):
        mine, weights = me.mine(x), me.tensor(np.full((tokens, 3), 0.3, np.float32))
        sent = uc.moe_dispatch(mine, me.mine(ids), weights, 4, group=group)
        normed, h = uc.all_reduce_rmsnorm(mine, mine, mine[0], quant="fp8", group=group)
        return [
            uc.all_reduce(mine, group=group),
            uc.all_reduce(mine, quant="mxfp8", group=group),
            uc.reduce_scatter(mine, dim=1, sizes=[1500, 501], quant="fp8", group=group),
            uc.reduce_scatter(mine, dim=1, sizes=[1500, 501], group=group),
            uc.all_gather(mine, dim=1, group=group),
            uc.all_to_all(mine, send_sizes=[60, 7], group=group),
            uc.broadcast(mine, src=1, group=group),
            uc.helix_merge(me.mine(partial), me.mine(np.abs(stats)), group=group),
            uc.moe_combine(sent.x, sent.handle, weights=sent.topk_weights),
            *(sent.x, *normed, h),
        ]

    with me.group.split(0) as alone, me.group.split(0) as threaded:
        alone.configure(threads=1)
        threaded.configure(threads=3)
        expected = [*map(me.numpy, results(alone))]
        me.assert_same(uc.all_reduce(me.mine(x), group=threaded), dense.reduce(x))
        for found, wanted in zip(results(threaded), expected, strict=True):
            me.assert_same(found, wanted)


@pytest.mark.sizes(2)
@pytest.mark.frameworks("numpy")
def test_threads_is_checked_kept_and_inherited(me):
    with me.group.split(0) as group:
        for bad, kind in ((0, ValueError), (5000, ValueError), (2.5, TypeError), (True, TypeError)):
            with pytest.raises(kind, match="configure: threads must be"):
                group.configure(threads=bad)
        group.configure(threads=3)
        group.configure(backends=[])
        with group.split(0) as child:
            assert [each._owner.planner.peers.threads for each in (group, child)] == [3, 3]
        with pytest.raises(uc.MismatchError, match="threads"):
            group.configure(threads=1 + me.rank)


def test_a_lost_peer_ends_every_thread_of_a_call(jobs):
    body = f"""
        world, x = uc.init(), np.ones(1 << 20, np.float32)
        world.configure(threads=3)
        uc.all_reduce(x)
        if world.rank == 1:
            wait_for("waiting")
            {KILL}
        once_waiting(world, lambda: report("waiting"))
        report(0, caught(uc.all_reduce, x))
    """
    assert blame(jobs.ranks(2, body, killed=[1])[0]) == ("PeerLostError", [1])


def test_a_forked_rank_does_not_wait_for_its_parents_threads(jobs):
    body = """
        import signal

        def total():
            with uc.connect(f"local://{os.urandom(8).hex()}", 0, 1) as group:
                group.configure(threads=2)
                return float(uc.all_reduce(np.ones(1 << 20, np.float32), group=group).sum())

        total()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            report("child", total())
            os._exit(0)
        report(0, os.waitpid(child, 0)[1])
    """
    assert jobs.ranks(1, body) == [0]
    assert jobs.read("child") == 1 << 20


# With a passive pool, a thread is switched in exactly when it is given work.
POOL = """
    import time, torch
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    def threads():
        return set(Path("/proc/self/task").iterdir())

    world, before = uc.init(), threads()
    x = torch.ones(1 << 20)
    (pool,) = threads() - before

    def switches():
        while "(sleeping)" not in (pool / "status").read_text():
            time.sleep(0.01)
        return int((pool / "schedstat").read_text().split()[2])

    def uses_the_pool(tensor, call=lambda x: uc.all_reduce(x, out=x)):
        before = switches()
        call(tensor)
        return switches() > before

    uc.all_reduce(x)
    has_cores = len(os.sched_getaffinity(0)) >= 2 * world.size
    before = threads()
    assert uses_the_pool(x) == has_cores
    assert threads() == before
    assert not uses_the_pool(x[:1024])
    with ThreadPoolExecutor(1) as other:
        assert not uses_the_pool(x, lambda x: other.submit(uc.all_reduce, x).result())
    world.configure(threads=1)
    assert not uses_the_pool(x)
    world.configure(threads=2)
    assert uses_the_pool(x)
"""


@pytest.mark.frameworks("torch")
@pytest.mark.parametrize("size", [1, 2])
def test_the_threads_are_torchs_own_and_only_where_they_have_cores(jobs, size):
    for rank in jobs.start_ranks(size, POOL, OMP_NUM_THREADS=2, OMP_WAIT_POLICY="passive"):
        jobs.finish(rank)
