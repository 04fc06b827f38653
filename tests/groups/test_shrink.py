import signal

import pytest

from jobs import KILL, blame, free_port, wait_until_stopped

pytestmark = pytest.mark.cpu_only


def test_survivors_go_on_twice_and_the_default_group_follows(jobs):
    body = f"""
        world, seen = uc.init(deterministic=True), []
        name = world.rank
        for victim in (0, 2):
            world.barrier()
            if name == victim:
                {KILL}
            error = caught(uc.all_reduce, np.ones(1 << 20))
            old, world = world, world.shrink()
            seen.append([error["type"], world.rank, members(None, name), uc.init() is world])
        report(name, [seen, caught(old.barrier)["text"], "deterministic" in caught(
            uc.all_reduce, np.ones(world.rank + 1))["text"]])
    """
    reports = jobs.ranks(4, body, killed=[0, 2])
    for name, ranks in ((1, (0, 0)), (3, (2, 1))):
        seen = [
            ["PeerLostError", rank, names, True]
            for rank, names in zip(ranks, ([1, 2, 3], [1, 3]), strict=True)
        ]
        assert reports[name] == [seen, "the group is closed", True]


def test_after_a_mismatch_every_rank_survives(jobs):
    body = """
        part = uc.init().split(0)
        error = caught(uc.all_reduce, np.ones(part.rank + 1), group=part)
        report(part.rank, [error["type"], members(part.shrink(), part.rank), members(None, 7)])
    """
    assert jobs.ranks(2, body) == [["MismatchError", [0, 1], [7, 7]]] * 2


def test_shrink_ends_the_waits_of_ranks_that_have_not_noticed(jobs):
    body = f"""
        world = uc.init()
        world.barrier()
        if world.rank == 2:
            {KILL}
        wait_for("dead")
        once_waiting(world, lambda: report("waiting")) if world.rank else wait_for("waiting")
        error = caught(uc.recv, np.ones(1), 0) if world.rank else None
        report(world.rank, [error, members(world.shrink(), world.rank)])
    """
    *survivors, victim = jobs.start_ranks(3, body)
    jobs.finish(victim, -signal.SIGKILL)
    jobs.report("dead")
    for process in survivors:
        jobs.finish(process)
    first, second = jobs.read(0), jobs.read(1)
    assert blame(second[0]) == ("PeerLostError", [2])
    assert first[1] == second[1] == [0, 1]


def test_a_stopped_rank_is_left_out_and_told_so(jobs):
    body = """
        world = uc.init()
        world.barrier()
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            report(1, caught(world.shrink)), sys.exit()
        time_out_next_call(world, [0, 2])
        error = caught(world.barrier)
        uc.init(timeout=1e6)
        report(world.rank, [error["ranks"], members(world.shrink(), world.rank)])
    """
    first, stopped, last = jobs.start_ranks(3, body)
    assert jobs.read(0) == jobs.read(2) == [[1], [0, 2]]
    wait_until_stopped(stopped)
    stopped.send_signal(signal.SIGCONT)
    for process in (first, stopped, last):
        jobs.finish(process)
    assert blame(jobs.read(1)) == ("CommTimeoutError", [1])
    assert "ranks 0, 2 went on without" in jobs.read(1)["text"]


@pytest.mark.parametrize(
    "step",
    [
        "_discovery.host_sockets.HostSockets",
        "_planning.planner.Planner",
        "_groups.survivors._Attempt",
    ],
)
def test_a_second_death_during_shrink(jobs, step):
    body = f"""
        world = uc.init()
        world.barrier()
        if world.rank == 3:
            {KILL}
        caught(world.barrier)
        if world.rank == 0:
            uc.{step}.__init__ = lambda *args: {KILL}
        report(world.rank, members(world.shrink(), world.rank))
    """
    assert jobs.ranks(4, body, killed=[0, 3]) == [None, [1, 2], [1, 2], None]


def test_survivors_that_cannot_form_a_group_do_not_try_for_ever(jobs):
    body = """
        world = uc.init()
        def form(*args):
            raise uc.CommTimeoutError("no answer")
        world._form = form
        report(world.rank, caught(world.shrink)["text"])
    """
    assert jobs.ranks(2, body) == ["shrink: ranks 0, 1 are alive, but cannot form a group"] * 2


@pytest.mark.frameworks("torch")
def test_a_group_that_has_lost_its_store_does_not_shrink(jobs):
    body = f"""
        world = uc.init()
        world.barrier()
        if world.rank == 0:
            wait_for("ready"), {KILL}
        report("ready"), caught(world.barrier)
        report(1, caught(world.shrink))
        os._exit(0)
    """
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"UNICOMM_SIZE": None, "UNICOMM_BACKENDS": "gloo"}
    _, error = jobs.ranks(2, body, killed=[0], each=lambda rank: {"RANK": rank}, **job)
    assert error["type"] == "UnsupportedError"
    assert "store has gone with rank 0" in error["text"]
