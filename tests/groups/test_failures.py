import os
import signal
import time
from pathlib import Path

import pytest

from jobs import KILL, UNICOMM, blame

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("ending", "call"),
    [
        (KILL, "uc.all_reduce(x)"),
        (KILL, "world.barrier()"),
        (KILL, "world.split(0)"),
        (KILL, "uc.recv(x, 1)"),
        (KILL, "uc.moe_dispatch(x, np.zeros((4, 1), int), x[:, :1], 3)"),
        ("sys.exit()", "uc.all_gather(x)"),
        ("os._exit(0)", "uc.all_gather_matmul(x, x)"),
        ("world.close(), wait_for(0), wait_for(2), sys.exit()", "uc.all_reduce(x)"),
    ],
    ids=["kill", "kill-barrier", "kill-split", "kill-recv", "kill-moe", "exit", "_exit", "close"],
)
def test_every_survivor_names_a_lost_rank(jobs, ending, call):
    body = f"""
        world, x = uc.init(), np.ones((4, 4), np.float32)
        uc.all_reduce(x)
        if world.rank == 1:
            {ending}
        report(world.rank, caught(lambda: {call}))
    """
    first, _, last = jobs.ranks(3, body, killed=[1] * (ending == KILL))
    assert blame(first) == blame(last) == ("PeerLostError", [1])


def test_a_rank_killed_in_the_middle_of_a_transfer(jobs):
    body = """
        world, x = uc.init(), np.ones(8 << 20, np.float32)
        def work():
            while True:
                uc.all_reduce(x, op="max", out=x)
                report(f"busy{world.rank}")
        report(world.rank, caught(work))
    """
    first, *others = jobs.start_ranks(3, body)
    jobs.read("busy0")
    first.kill()
    for rank, process in enumerate(others, 1):
        jobs.finish(process)
        assert blame(jobs.read(rank)) == ("PeerLostError", [0])


def test_a_rank_that_has_done_its_part_may_exit(jobs):
    body = """
        world = uc.init()
        report(world.rank, float(uc.all_reduce(np.ones(1 << 20)).min()))
        os._exit(0)
    """
    assert jobs.ranks(4, body) == [4.0] * 4


def test_a_late_rank_is_named_and_the_group_stays_failed(jobs):
    body = """
        world, x = uc.init(), np.ones(4)
        uc.all_reduce(x)
        world.barrier()
        if world.rank == 2:
            wait_for(0), wait_for(1)
        time_out_next_call(world, [0, 1])
        first = caught(uc.all_reduce, x)
        uc.init(timeout=1e6)  # from here on, a wait would be a hang
        if world.rank == 1:
            wait_for(0)
        later = [uc.all_gather, lambda x: uc.recv(x, (world.rank + 1) % 3)]
        later += [lambda x: world.barrier(), lambda x: world.split(0), lambda x: world.check()]
        report(world.rank, [first, *(caught(call, x) for call in later)])
        wait_for(2)
        world.close()
    """
    for reports in jobs.ranks(3, body):
        assert [*map(blame, reports)] == [("CommTimeoutError", [2])] * 6


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_is_named(jobs, absent):
    body = f"""
        if (rank := int(os.environ["UNICOMM_RANK"])) != {absent}:
            report(rank, caught(uc.init, timeout=0.5))
    """
    assert blame(jobs.ranks(2, body)[1 - absent]) == ("CommTimeoutError", [absent])


def test_a_failed_subgroup_leaves_its_parent_usable(jobs):
    body = """
        world = uc.init()
        part = world.split(0)
        error = caught(uc.all_reduce, np.ones(8 - 2 * world.rank), group=part)
        part.close()
        closed = caught(uc.all_reduce, np.ones(1), group=part)
        report(world.rank, [error["type"], closed["text"], members(world, world.rank)])
    """
    assert jobs.ranks(2, body) == [["MismatchError", "the group is closed", [0, 1]]] * 2


def test_ctrl_c_interrupts_a_wait_and_tells_the_peers(jobs):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world, x = uc.init(timeout=1e6), np.ones(4)
        uc.all_reduce(x)
        if world.rank == 1:
            wait_for(0)
        else:
            once_waiting(world, lambda: report("waiting"))
        report(world.rank, caught(uc.all_reduce, x))
        wait_for(1)
    """
    processes = jobs.start_ranks(2, body)
    jobs.read("waiting")
    time.sleep(0.1)  # so that the signal is likely to find it in native code
    processes[0].send_signal(signal.SIGINT)
    for process in processes:
        jobs.finish(process)
    assert jobs.read(0)["type"] == "KeyboardInterrupt"
    assert blame(jobs.read(1)) == ("PeerLostError", [0])
    assert "KeyboardInterrupt" in jobs.read(1)["text"]


def test_abort_from_another_thread_ends_every_ranks_wait(jobs):
    body = """
        world = uc.init(timeout=1e6)
        if world.rank == 1:
            wait_for("waiting")
            once_waiting(world, threading.Timer(0.1, world.abort, ["gave up"]).start)
        else:
            once_waiting(world, lambda: report("waiting"))
        report(world.rank, caught(uc.recv, np.ones(1), 1 - world.rank))
        world.close(), world.abort()
    """
    expected = {"type": "PeerLostError", "ranks": [1], "text": "rank 1 gave up"}
    assert jobs.ranks(2, body) == [expected] * 2


@pytest.mark.parametrize("call", ["uc.all_reduce(x)", "uc.recv(x, 1)", "world.barrier()"])
def test_closing_from_a_signal_handler_fails_the_interrupted_call(jobs, call):
    body = f"""
        world, x = uc.init(), np.ones(4)
        uc.all_reduce(x), uc.all_reduce(x)
        if world.rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: world.close())
            once_waiting(world, lambda: signal.raise_signal(signal.SIGTERM))
            report(0, caught(lambda: {call}))
        else:
            wait_for(0)
            report(1, caught(world.check))
    """
    text = "rank 0 closed the group during a call"
    assert jobs.ranks(2, body) == [{"type": "PeerLostError", "ranks": [0], "text": text}] * 2


@pytest.mark.parametrize("call", ["uc.send(x, 1)", "uc.recv(x, 1)", "uc.all_reduce(x)"])
def test_a_daemon_threads_call_neither_holds_up_nor_crashes_the_exit(jobs, call):
    body = f"""
        world, x = uc.init(timeout=1e6), np.ones(1 << 20)
        if world.rank == 0:
            once_waiting(world, lambda: report("waiting"))
            threading.Thread(target=caught, args=[lambda: {call}], daemon=True).start()
            wait_for("waiting")
        else:
            wait_for("gone"), report(1, caught(world.barrier))
    """
    first, second = jobs.start_ranks(2, body)
    jobs.finish(first)
    jobs.report("gone")
    jobs.finish(second)
    assert blame(jobs.read(1)) == ("PeerLostError", [0])


def test_a_forked_child_cannot_use_or_harm_the_group(jobs):
    body = """
        world, x = uc.init(), np.ones(4)
        uc.all_reduce(x)
        if (child := os.fork()) == 0:
            calls = [lambda: uc.all_reduce(x), lambda: uc.all_reduce(x, group=world), world.barrier]
            report(f"child{world.rank}", [caught(call).get("text") for call in calls])
            world.close()
            sys.exit()
        report(world.rank, [os.waitpid(child, 0)[1], members(world, world.rank)])
    """
    assert jobs.ranks(2, body) == [[0, [0, 1]]] * 2
    assert ["forked" in text for text in jobs.read("child0")] == [True] * 3


def test_a_forked_child_does_not_hide_its_parents_death(jobs):
    body = f"""
        world = uc.init()
        if world.rank == 1 and os.fork() == 0:
            wait_for(0), os._exit(0)
        world.barrier()
        if world.rank == 1:
            {KILL}
        report(0, caught(world.barrier))
    """
    assert blame(jobs.ranks(2, body, killed=[1])[0]) == ("PeerLostError", [1])


def test_two_threads_take_turns_on_one_group(jobs):
    # Which of a peer's threads a call meets is a race, but each sum must be of two whole inputs.
    body = """
        world, sums = uc.init(), []
        def work(value):
            x = np.full(50_000, value * 10.0**world.rank)
            for _ in range(200):
                sums.append(np.unique(uc.all_reduce(x)).tolist())
        threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        report(world.rank, sorted(sums))
    """
    first, second = jobs.ranks(2, body)
    assert first == second
    assert {tuple(values) for values in first} <= {(11,), (12,), (21,), (22,)}
    assert sum(value for (value,) in first) == 200 * 33


def test_shared_memory_is_bounded_and_leaves_nothing_behind(jobs):
    body = f"""
        world = uc.init()
        x = np.full(32 << 20, world.rank + 1, np.float32)
        uc.all_reduce(x, out=x)
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        shared = [line for line in lines if line[1] == "rw-s"]
        spans = [[int(end, 16) for end in line[0].split("-")] for line in shared]
        report(world.rank, {{
            "values": [float(x.min()), float(x.max())],
            "bytes": sum(high - low for low, high in spans),
            "files": [line[5] for line in shared],
        }})
        wait_for(0), wait_for(1)
        {KILL}
    """
    before = set(os.listdir("/dev/shm"))
    for got in jobs.ranks(2, body, killed=[0, 1]):
        assert got["values"] == [3, 3]
        assert 0 < got["bytes"] <= 64 << 20
        assert all("memfd:" in name for name in got["files"])
    # Other programs use the folder too, so only a file with our name counts.
    assert not {path.name for path in Path("/dev/shm").glob("*unicomm*")} - before


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_ends_before_it_joins(jobs, absent):
    script = jobs.script(f"""
        if (rank := int(os.environ["UNICOMM_RANK"])) != {absent}:
            report(rank, caught(uc.init, timeout=1e6))
    """)
    jobs.run(*UNICOMM, "run", "-n", 3, script)
    for rank in {0, 1, 2} - {absent}:
        assert blame(jobs.read(rank)) == ("PeerLostError", [absent])


def test_rank_0_is_not_blamed_by_a_rank_that_it_had_yet_to_admit(jobs):
    script = jobs.script("""
        rank = int(os.environ["UNICOMM_RANK"])
        sockets, job = uc._discovery.host_sockets.HostSockets, uc._discovery.launchers.Job
        poll, receive = job.poll, sockets._receive
        def poll_until_it_raises(*args):
            while True:
                poll(*args), time.sleep(0.01)
        def receive_late(self, peer):
            report("connected"), wait_for(0)
            return receive(self, peer)
        if rank == 0:
            job.poll = poll_until_it_raises
        sockets._receive = receive_late
        wait_for("connected") if rank == 2 else report(rank, caught(uc.init))
    """)
    jobs.run(*UNICOMM, "run", "-n", 3, script)
    assert blame(jobs.read(0)) == blame(jobs.read(1)) == ("PeerLostError", [2])


@pytest.mark.parametrize(
    "step", ["_health.monitor.Monitor", "_transport.peers.Peers", "_planning.planner.Planner"]
)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_aborts_during_start_up(jobs, step, victim):
    body = f"""
        if (rank := int(os.environ["UNICOMM_RANK"])) == {victim}:
            uc.{step}.__init__ = lambda *args: {KILL}
        report(rank, caught(uc.init, timeout=1e6))
    """
    reports = jobs.ranks(3, body, killed=[victim])
    assert [*map(blame, filter(None, reports))] == [("PeerLostError", [victim])] * 2


@pytest.mark.parametrize(
    "step",
    ["_discovery.host_sockets.HostSockets", "_health.monitor.Monitor", "_planning.planner.Planner"],
)
def test_a_rank_killed_inside_split_is_named_as_the_parent_group_knows_it(jobs, step):
    body = f"""
        world = uc.init()
        if world.rank == 2:
            uc.{step}.__init__ = lambda *args: {KILL}
        report(world.rank, caught(world.split, 0, -world.rank))
    """
    assert [*map(blame, jobs.ranks(3, body, killed=[2])[:2])] == [("PeerLostError", [2])] * 2


def test_a_stopped_rank_is_named_with_each_ranks_latest_calls(jobs):
    body = """
        world, x = uc.init(), np.ones(4)
        uc.all_reduce(x), uc.all_gather(x), world.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        time_out_next_call(world, [0, 2])
        report(world.rank, caught(uc.broadcast, x))
    """
    first, stopped, last = jobs.start_ranks(3, body)
    jobs.finish(first), jobs.finish(last), stopped.kill()
    assert jobs.read(0) == jobs.read(2)
    assert blame(jobs.read(0)) == ("CommTimeoutError", [1])
    for line in ("rank 1, call 3: barrier", "rank 1, call 2: all_gather", "2, call 4: broadcast"):
        assert line in jobs.read(0)["text"]


def test_a_rank_that_exits_on_a_failure_is_not_taken_for_its_cause(jobs):
    body = f"""
        world, x = uc.init(), np.ones(4)
        if world.rank == 0:
            {KILL}
        if world.rank == 2:
            wait_for(1), time.sleep(0.5)
        report(world.rank, caught(uc.recv, x, world.rank - 1))
        os._exit(0)
    """
    assert [*map(blame, jobs.ranks(3, body, killed=[0])[1:])] == [("PeerLostError", [0])] * 2
