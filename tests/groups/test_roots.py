"""In a job of several groups, errors name the rank at the root, and statistics a slow one."""

import os
import re
import socket
import sys

import numpy as np
import pytest

import paddle_world
import unicomm as uc
from jobs import KILL, blame, needs

pytestmark = pytest.mark.cpu_only

# Tensor parallel pairs (0, 1) and (2, 3), and data parallel pairs (0, 2) and (1, 3).
GRID = """
    world = uc.init()
    rank = world.rank
    tp, dp = world.split(rank // 2), world.split(rank % 2)
    report(f"pid{rank}", os.getpid())
    def step():
        uc.all_reduce(np.ones(4), group=tp), uc.all_reduce(np.ones(5), group=dp)
    def named(function):
        try:
            function()
        except uc.CommError as error:
            return [type(error).__name__, error.ranks, error.job_ranks, str(error)]
    step(), world.barrier()
"""
STOP = "os.kill(os.getpid(), signal.SIGSTOP)"


def on_two_hosts(jobs, hosts, body, layout=(0, 0, 1, 1)):
    script, size = jobs.script(body), len(layout)
    return [
        jobs.start(*hosts.on(host), sys.executable, script, **hosts.variables("torch", rank, size))
        for rank, host in enumerate(layout)
    ]


def check_roots(jobs, kind):
    reports = [jobs.read(rank) for rank in range(3)]
    assert [report[:3] for report in reports] == [[kind, [1], [3]]] * 3, reports
    for *_, text in reports:
        assert (
            f"job rank 3 (pid {jobs.read('pid3')} on {socket.gethostname()}" in text.split("\n")[0]
        )
        assert "all_reduce(float64[" in text


# Rank 0 is the first to time out, and shares no group with rank 3 but the idle world.
HANG = f"""{GRID}
    if rank == 3:
        {STOP}
    def time_out():
        rank and wait_for(0)
        tp._owner.monitor.timeout = dp._owner.monitor.timeout = 3
    threading.Thread(target=time_out).start()
    report(rank, named(step))
"""


def test_a_stopped_rank_is_named_through_other_groups_and_alone_left_out(jobs):
    body = f"""{HANG}
    uc.init(timeout=2)
    report(f"left{{rank}}", members(world.shrink(), rank))
    """
    *_, stopped = jobs.start_ranks(4, body)
    try:
        check_roots(jobs, "CommTimeoutError")
        assert [jobs.read(f"left{rank}") for rank in range(3)] == [[0, 1, 2]] * 3
    finally:
        stopped.kill()


@pytest.mark.frameworks("torch")
def test_a_stopped_rank_is_named_through_other_hosts(jobs, hosts):
    *_, stopped = on_two_hosts(jobs, hosts, HANG)
    try:
        check_roots(jobs, "CommTimeoutError")
    finally:
        stopped.kill()


def test_a_rank_that_leaves_over_a_death_is_not_the_root(jobs):
    body = f"""{GRID}
    if rank == 3:
        {KILL}
    report(rank, named(step))
    """
    jobs.ranks(4, body, killed=[3])
    check_roots(jobs, "PeerLostError")


def test_shrink_waits_for_a_rank_that_is_held_up_in_another_group(jobs):
    body = """
        world = uc.init()
        rank, pair = world.rank, world.split(0 if world.rank else None)
        world.barrier()
        uc.init(timeout=2)
        if rank == 2:
            wait_for(0), sys.exit()
        if rank == 1:
            uc.adopt(pair, timeout=5)  # longer than the world's wait and its shrink together
            caught(pair.barrier)
        error = caught(world.barrier)
        report(rank, [error["ranks"], members(world.shrink(), rank)])
    """
    assert jobs.ranks(3, body) == [[[1, 2], [0, 1]]] * 2 + [None]


def test_ranks_that_wait_for_each_other_in_different_groups_are_all_named(jobs):
    body = """
        world = uc.init()
        groups = [world.split(0 if world.rank < 2 else None) for _ in range(2)]
        world.barrier()
        if world.rank == 2:
            uc.init(timeout=2)
            report(2, caught(world.barrier)), sys.exit()
        uc.adopt(groups[world.rank], timeout=4)
        caught(groups[world.rank].barrier)
    """
    error = jobs.ranks(3, body)[2]
    assert blame(error) == ("CommTimeoutError", [0, 1])
    assert re.search(r"job rank 0 .*, job rank 1 .*, which wait for each other", error["text"])


def test_a_mismatch_and_an_abort_give_the_jobs_numbers(jobs):
    body = f"""{GRID}
    mismatch = named(lambda: uc.all_reduce(np.ones(1 + rank), group=tp))
    rank == 2 and dp.abort()
    report(rank, [mismatch[:3], named(dp.barrier) if rank == 0 else None])
    """
    first, *_, last = jobs.ranks(4, body)
    assert first[0] == ["MismatchError", [0, 1], [0, 1]]
    assert last[0] == ["MismatchError", [0, 1], [2, 3]]
    assert first[1][:2] == ["PeerLostError", [1]]
    assert first[1][2] == [2, 3]  # rank 2 gave up over that mismatch


LATE = """
    world, found = uc.init(), []
    x = np.ones((world.size, 64), np.float32)
    for call in (world.barrier, lambda: uc.all_reduce(x), lambda: uc.all_gather(x)):
        call(), world.barrier(), world.stats(reset=True)
        if world.rank == 3:
            [wait_for(f"waiting{len(found)}{rank}") for rank in range(3)], time.sleep(1)
        else:
            once_waiting(world, lambda: report(f"waiting{len(found)}{world.rank}"))
        call()
        found.append(world.stats().waited_for)
    report(world.rank, found)
"""


@pytest.mark.parametrize("layout", [None, needs("torch", (0, 0, 1, 1))])
def test_every_rank_has_waited_for_the_slow_one(jobs, hosts, layout):
    for process in on_two_hosts(jobs, hosts, LATE) if layout else jobs.start_ranks(4, LATE):
        jobs.finish(process)
    for rank in range(3):
        for waited_for in jobs.read(rank):
            assert waited_for[3] > max(0.5, *waited_for[:3]), (rank, jobs.read(rank))
    assert np.max(jobs.read(3)) < 0.5


@pytest.mark.sizes(2)
def test_calls_and_bytes_are_counted_until_a_reset(me):
    with me.group.split(0) as group:
        x = me.tensor(np.ones(8, np.float32))
        for _ in range(5):  # the later ones take the fast path
            uc.all_reduce(x, group=group)
        uc.start(uc.all_gather, x, group=group).wait()
        uc.recv(x, 0, group=group) if group.rank else uc.send(x, 1, group=group)
        group.barrier()
        message = "recv" if group.rank else "send"
        stats = group.stats(reset=True)
        assert stats.calls == {"all_reduce": 5, "all_gather": 1, message: 1, "barrier": 1}
        assert (stats.bytes["all_reduce"], stats.bytes["all_gather"]) == (160, 32)
        assert re.search(r"all_reduce +5 +160\n", str(stats))
        assert (group.stats().calls, group.stats().waited_for) == ({}, [0, 0])
        uc.all_reduce(x, group=group)
    assert group.stats().bytes == {"all_reduce": 32}


def test_a_plugins_waits_are_taken_from_its_ticks(jobs):
    body = """
        world = uc.init()
        peers, other = world._owner.planner.peers, 1 - world.rank
        world.stats(reset=True)
        for waited in (0.25, 0.5, 0.125):  # two waits
            peers.watch([other], waited, [])
        peers.watch([other], 8, [], is_counted=True)
        report(world.rank, world.stats().waited_for[other])
        world.barrier()
    """
    assert jobs.ranks(2, body) == [pytest.approx(0.625)] * 2


@pytest.mark.parametrize(
    ("step", "layout"),
    [
        ("_health.roots.Process.this", None),
        needs("torch", "_health.roots.Process.this", (0, 0, 1)),
        needs("torch", "_transport.wire.Wire.__init__", (0, 0, 1)),
    ],
)
def test_a_rank_that_stops_while_a_split_introduces_its_ranks_is_the_root(
    jobs, hosts, step, layout
):
    """Rank 0 waits for rank 1, which is forming a group with rank 2."""
    body = f"""
    world = uc.init()
    pair = world.split(world.rank // 2)
    if world.rank == 2:
        def stop(*args):
            report("stopping")
            {STOP}
        uc.{step} = stop
    if world.rank < 2:
        uc.adopt(pair, timeout=2)
    world.split(min(world.rank, 1))
    wait_for("stopping")
    try:
        pair.barrier()
    except uc.CommTimeoutError as error:
        report(world.rank, error.job_ranks)
    """
    ranks = on_two_hosts(jobs, hosts, body, layout) if layout else jobs.start_ranks(3, body)
    try:
        assert jobs.read(0) == [2]
    finally:
        ranks[2].kill()


def test_a_rank_that_leaves_over_a_subgroup_that_did_not_form_is_not_the_root(jobs):
    body = """
    world = uc.init()
    pair = world.split(world.rank // 2)
    if world.rank == 2:
        wait_for(0), sys.exit()
    if world.rank == 1:
        uc.init(timeout=0.2)
        caught(world.subgroup, [1, 2]), sys.exit()
    try:
        pair.barrier()
    except uc.PeerLostError as error:
        report(0, [error.ranks, error.job_ranks])
    """
    assert jobs.ranks(3, body)[0] == [[1], [2]]


def test_an_error_from_a_new_group_names_the_root_once(jobs):
    body = """
    from unicomm._planning.planner import Planner

    world = uc.init()
    if world.rank == 1:
        Planner.connect_all = lambda *args: (wait_for(0), os._exit(0))
    else:
        Planner.connect_all = lambda planner, device: (
            setattr(planner.peers._sockets, "timeout", 0.1), planner.peers.gather(None)
        )
    report(0, caught(world.subgroup, [0, 1]))
    """
    error = jobs.ranks(2, body)[0]
    assert blame(error) == ("CommTimeoutError", [1])
    assert error["text"].count("At the root: job rank 1") == 1


@pytest.mark.frameworks("torch")
def test_a_parents_failure_that_first_arrives_through_the_new_group(jobs, hosts):
    """Rank 0 aborts while ranks 1 and 2 form a group, in which rank 1 has the number 0."""
    body = """
    world = uc.init()

    def linger(wire, key, placement, monitor):
        world._owner.monitor._heartbeats._turn = lambda: None  # so its news is late
        report("forming")
        while not monitor.check():
            time.sleep(0.01)

    if world.rank == 2:
        uc._transport.wire.Wire.__init__ = linger
    error = caught(world.split, 0 if world.rank else None)
    if world.rank == 0:
        wait_for("forming"), world.abort()
    report(world.rank, error)
    wait_for(1), wait_for(2)
    """
    for process in on_two_hosts(jobs, hosts, body, (0, 0, 1)):
        jobs.finish(process)
    expected = {"type": "PeerLostError", "ranks": [0], "text": "rank 0 aborted the group"}
    assert [jobs.read(1), jobs.read(2)] == [expected] * 2


@pytest.mark.parametrize(
    "trouble",
    [
        "caught(side.barrier), uc.send(np.ones(1), 0)",
        "uc.send(np.ones(1), 0), uc.start(uc.recv, np.ones(1), 1, group=side).outcome.wait()",
    ],
    ids=["followed by a message", "never seen"],
)
def test_a_killed_rank_is_the_root_after_a_failure_that_it_has_outlived(jobs, trouble):
    body = f"""
    world = uc.init()
    side = world.split(0 if world.rank else None)
    world.barrier()
    if world.rank == 2:
        side.close(), wait_for(0), sys.exit()
    if world.rank == 1:
        {trouble}
        {KILL}
    try:
        uc.recv(np.ones(1), 1), uc.recv(np.ones(1), 1)
    except uc.PeerLostError as error:
        report(0, error.job_ranks)
    """
    assert jobs.ranks(3, body, killed=[1])[0] == [1]


@pytest.mark.parametrize("ending", ["raise", "sys.exit(1)", "raise OSError from error"])
def test_a_rank_that_gives_up_on_a_started_call_names_the_root_and_is_not_one(jobs, ending):
    body = f"""
    world = uc.init()
    pair = world.split(0 if world.rank else None)
    if world.rank == 2:
        wait_for(0), sys.exit()
    if world.rank == 1:
        once_waiting(pair, lambda: report("waiting"))
        work = uc.start(uc.all_reduce, np.ones(1), group=pair)
        wait_for("waiting")
        try:
            work.wait(0)
        except uc.CommTimeoutError as error:
            report(1, [error.ranks, error.job_ranks])
            {ending}
    try:
        uc.recv(np.ones(1), 1)
    except uc.PeerLostError as error:
        report(0, [error.ranks, error.job_ranks])
    """
    jobs.start_ranks(3, body)
    assert [jobs.read(0), jobs.read(1)] == [[[1], [2]]] * 2


def test_without_a_launcher_a_root_has_its_number_in_the_failing_group(jobs):
    body = """
    rank, job = int(os.environ.pop("UNICOMM_RANK")), os.environ.pop("UNICOMM_JOB")
    del os.environ["UNICOMM_SIZE"]
    world = uc.connect(f"local://{job}", rank, 3)
    pair = rank and uc.connect(f"local://pair{job}", rank - 1, 2)
    if rank == 2:
        pair.close(), wait_for(0), sys.exit()
    if rank == 1:
        caught(pair.barrier), sys.exit()
    try:
        uc.recv(np.ones(1), 1, group=world)
    except uc.PeerLostError as error:
        report(0, error.job_ranks)
    """
    assert jobs.ranks(3, body)[0] == [2]


NEW_GROUP = {
    "torch": """
    import datetime, torch.distributed as dist, unicomm_torch.c10d
    rank = int(os.environ["UNICOMM_RANK"])
    dist.init_process_group("unicomm", f"file://{HERE}/store", rank=rank, world_size=3)
    def new_group(ranks, seconds):
        dist.new_group(ranks, datetime.timedelta(seconds=seconds))
    """,
    "paddle": """
    import types, paddle_world
    rank = int(os.environ["UNICOMM_RANK"])
    _, dist = paddle_world.start(types.SimpleNamespace(rank=rank, size=3))
    def new_group(ranks, seconds):
        os.environ["PADDLE_PG_TIMEOUT"] = str(int(1000 * seconds))
        dist.new_group(ranks)
    """,
}


@pytest.mark.parametrize("library", [needs("torch"), needs("paddle")])
def test_a_frameworks_new_group_names_a_late_or_dead_rank_in_the_jobs_numbers(jobs, library):
    body = f"""{NEW_GROUP[library]}
    if rank == 2:
        wait_for("late"), {KILL}
    for name, seconds in (("late", 0.2), ("dead", 90)) if rank else ():
        try:
            new_group([1, 2], seconds)
        except uc.CommError as error:
            report(name, [type(error).__name__, error.ranks, error.job_ranks])
    wait_for("dead")
    """
    support = os.path.dirname(paddle_world.__file__)
    jobs.start_ranks(3, body, PYTHONPATH=support, **paddle_world.variables())
    assert jobs.read("late") == ["CommTimeoutError", [2], [2]]
    assert jobs.read("dead") == ["PeerLostError", [2], [2]]


# Rank 0 waits for rank 1, which has something under way with rank 2, which never comes.
BEHIND_RANK_1 = """
    world = uc.init()
    pair, side = world.split(world.rank // 2), world.split(0 if world.rank else None)
    x = np.ones(1 << 22)
    world.barrier()
    def in_a_thread(call):
        (thread := threading.Thread(target=call, daemon=True)).start()
        return thread
    def poll(work):
        while not work.done():
            time.sleep(0.05)
    def under_way(work):
        wait_for("waiting")
        return work
    if world.rank == 0:
        wait_for("waiting"), uc.adopt(pair, timeout=3)
        try:
            pair.barrier()
        except uc.CommTimeoutError as error:
            report(0, error.job_ranks)
    if world.rank == 1:
        once_waiting(side, lambda: report("waiting"))
        {}
    time.sleep(100)
"""
STARTED = "under_way(uc.start(uc.all_reduce, x, group=side))"


@pytest.mark.parametrize(
    ("doing", "root"),
    [
        (STARTED, 1),
        ("uc.start(uc.send, x, 1, group=side)", 1),
        (f"uc.adopt(side, timeout=0.5), {STARTED}", 1),
        ("in_a_thread(side.barrier)", 1),
        (f"{STARTED}.wait()", 2),
        (f"{STARTED}.wait(90)", 2),
        (f"{STARTED}.outcome.result()", 2),
        (f"poll({STARTED})", 2),
        (f"{STARTED}, side.barrier()", 2),
        (f"{STARTED}, side.close()", 2),
        (f"uc.adopt(side, timeout=0.5); work = {STARTED}; time.sleep(1); caught(work.wait)", 2),
        ("in_a_thread(side.barrier).join()", 2),
    ],
)
def test_only_a_wait_that_holds_up_the_program_passes_the_blame_on(jobs, doing, root):
    jobs.start_ranks(3, BEHIND_RANK_1.format(doing))
    assert jobs.read(0) == [root]


def test_a_hung_rank_does_not_deadlock_through_its_started_call(jobs):
    body = """
    world = uc.init()
    side = world.split(0)
    world.barrier()
    if world.rank == 1:
        uc.adopt(side, timeout=2)
        outcome = uc.start(uc.all_reduce, np.ones(1), group=side).outcome
        outcome.add_done_callback(lambda ended: report(1, ended.exception().job_ranks))
    else:
        world.barrier()
    time.sleep(100)
    """
    jobs.start_ranks(2, body)
    assert jobs.read(1) == [1]


def test_a_rank_that_aborts_as_an_error_unwinds_names_that_ones_root(jobs):
    body = f"""
    world = uc.init()
    pair = world.split(0 if world.rank else None)
    world.barrier()
    if world.rank == 2:
        {KILL}
    try:
        try:
            pair.barrier() if world.rank else uc.recv(np.ones(1), 1)
        finally:
            world.abort()
    except uc.PeerLostError as error:
        report(world.rank, error.job_ranks)
    """
    assert jobs.ranks(3, body, killed=[2]) == [[2], [2], None]


def test_a_shrink_over_a_timeout_elsewhere_is_a_loss_and_does_not_wait_for_its_root(jobs):
    body = """
    world = uc.init(timeout=1000)
    pair = world.split(0 if world.rank else None)
    world.barrier()
    if world.rank == 2:
        wait_for(0), sys.exit()
    try:
        uc.adopt(pair, timeout=0.5).barrier() if world.rank else world.barrier()
    except (uc.PeerLostError, uc.CommTimeoutError) as error:
        report(world.rank, [error.job_ranks, members(world.shrink(), world.rank)])
    """
    assert jobs.ranks(3, body) == [[[2], [0, 1]]] * 2 + [None]


def test_shrink_waits_for_ranks_whose_deadlock_has_ended(jobs):
    body = """
    world = uc.init()
    pair = world.split(world.rank // 2)
    world.barrier()
    if world.rank == 0:
        wait_for("waiting")
        caught(uc.adopt(pair, timeout=2).barrier)
        report("ended"), wait_for("failed2"), time.sleep(0.5)
    else:
        def time_out():
            report("waiting"), wait_for("ended"), uc.init(timeout=0.5)
        world.rank == 2 and once_waiting(world, time_out)
        report(f"failed{world.rank}", caught(world.barrier))
    uc.init(timeout=60)
    report(world.rank, members(world.shrink(), world.rank))
    """
    assert jobs.ranks(3, body) == [[0, 1, 2]] * 3
    assert "which wait for each other" in jobs.read("failed2")["text"]


def test_shrink_keeps_a_rank_of_another_job_with_the_stuck_ones_number(jobs):
    body = """
    place, job = int(os.environ["UNICOMM_RANK"]), os.environ["UNICOMM_JOB"]
    os.environ.update(UNICOMM_RANK=str(place % 2), UNICOMM_SIZE="2")
    link = uc.connect(f"local://{job}", place, 4)
    pair = link.split(0 if place % 2 == 0 else None)
    link.barrier()
    if place == 2:
        wait_for(0), sys.exit()
    if place == 0:
        once_waiting(pair, lambda: report("waiting"))
        caught(uc.adopt(pair, timeout=4).barrier)
    wait_for("waiting")
    caught(uc.adopt(link, timeout=2).barrier)
    report(place, members(link.shrink(), place))
    """
    assert jobs.ranks(4, body) == [[0, 1, 3], [0, 1, 3], None, [0, 1, 3]]


def test_a_receive_counts_as_a_wait_only_once_it_is_awaited(jobs):
    body = """
    world, x = uc.init(), np.ones(1)
    uc.recv(x, 1) if world.rank == 0 else uc.send(x, 0)
    world.stats(reset=True)
    if world.rank == 1:
        wait_for("awaited"), time.sleep(0.5), uc.send(x, 0)
    else:
        once_waiting(world, lambda: report("open"))
        work = uc.start(uc.recv, x, 1)
        wait_for("open"), time.sleep(2)
        start = time.monotonic()
        report("awaited"), work.wait()
        report(0, [world.stats().waited_for[1], time.monotonic() - start])
    """
    (counted, blocked), _ = jobs.ranks(2, body)
    assert 0.25 < counted < blocked + 0.5


@pytest.mark.frameworks("torch")
@pytest.mark.parametrize(
    ("doing", "root"),
    [
        ("work = dist.isend(x, 2)", 1),
        ("work = dist.all_reduce(x, group=side, async_op=True)", 1),
        ("dist.send(x, 2)", 2),
        ("dist.barrier(side)", 2),
        ("dist.all_reduce(x, group=side, async_op=True).get_future().wait()", 2),
    ],
)
def test_a_call_of_torch_distributed_passes_the_blame_on_once_it_is_awaited(jobs, doing, root):
    body = f"""{NEW_GROUP["torch"]}
    import torch
    x, side = torch.ones(1 << 22), dist.new_group([1, 2])
    pair = dist.new_group([0, 1])
    pair = rank < 2 and uc.adopt(pair)
    dist.barrier()
    if rank == 0:
        wait_for("ready")
        try:
            uc.adopt(pair, timeout=3).barrier()
        except uc.CommTimeoutError as error:
            report(0, error.job_ranks)
    if rank == 1:
        report("ready")
        {doing}
    time.sleep(100)
    """
    jobs.start_ranks(3, body)
    assert jobs.read(0) == [root]
