"""A group's set-up, when a rank lacks descriptors, is suspended or is interrupted."""

import signal
import time

import pytest

from jobs import KILL, UNICOMM, blame, wait_until_stopped

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_is_named_wherever_it_runs_out_of_descriptors(jobs, victim):
    body = f"""
        import resource
        world, found = uc.init(), []
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
        for spare in range(12):
            with world.split(0) as parent:
                ballast = []
                if world.rank == {victim}:
                    caught(lambda: [ballast.append(os.dup(2)) for _ in range(200)])
                [os.close(ballast.pop()) for _ in range(min(spare, len(ballast)))]
                found.append(caught(lambda: parent.split(0).close()))
                [*map(os.close, ballast)]
                world.barrier()
        report(world.rank, found)
    """
    attempts = list(zip(*jobs.ranks(3, body), strict=True))
    failures = [list(attempt) for attempt in attempts if attempt[victim]["type"]]
    assert 3 <= len(failures) < len(attempts)
    for others in failures:
        assert others.pop(victim)["type"] == "OSError"
        for error in others:
            # A rank that has done its part need not learn of it before its next call.
            assert blame(error) in [("PeerLostError", [victim]), (None, None)]
    assert sum("Too many open files" in others[0].get("text", "") for others in failures) >= 3


@pytest.mark.parametrize("victim", [0, 2])
def test_the_others_learn_of_a_ranks_own_error_in_init(jobs, victim):
    body = f"""
        import mmap
        def refuse(*args):
            raise OSError(12, "Cannot allocate memory")
        if (rank := int(os.environ["UNICOMM_RANK"])) == {victim}:
            mmap.mmap = refuse
        report(rank, caught(uc.init))
        [wait_for(other) for other in range(3)]
    """
    others = jobs.ranks(3, body)
    assert others.pop(victim)["type"] == "OSError"
    for error in others:
        assert blame(error) == ("PeerLostError", [victim])
        assert "Cannot allocate memory" in error["text"]


def test_no_descriptor_takes_a_standard_streams_number(jobs):
    script = jobs.script("""
        found = set()
        for step in (uc.init, lambda: uc.init().split(0), lambda: uc.init().subgroup([1, 0])):
            os.closerange(0, 3)
            group = step()
            found |= {os.readlink(f"/proc/self/fd/{number}") for number in range(3)}
            os.write(1, b"a line of a log"), os.write(2, b"and another")
            assert members(group, 5) == [5, 5]
        report(uc.init().rank, sorted(found))
    """)
    jobs.run("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *UNICOMM, "run", "-n", 2, script)
    assert jobs.read(0) == jobs.read(1) == ["/dev/null"]


def test_time_in_suspension_does_not_count_while_joining(jobs):
    body = """
        from unicomm._discovery.launchers import Job
        rank, looks = int(os.environ["UNICOMM_RANK"]), iter(range(10**9))
        def poll(*args):
            look = next(looks)
            look == 0 and os.kill(os.getpid(), signal.SIGSTOP)
            look == 1 and report("awake")
        if rank == 0:
            Job.poll = poll
        else:
            uc.connect("local://warm", 0, 1), wait_for("awake")
        report(rank, members(uc.init(timeout=3), rank))
    """
    first, second = jobs.start_ranks(2, body)
    wait_until_stopped(first)
    time.sleep(3.1)
    first.send_signal(signal.SIGCONT)
    jobs.finish(first), jobs.finish(second)
    assert jobs.read(0) == jobs.read(1) == [0, 1]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_handlers_error_at_any_line_of_the_sockets_comes_out_and_hangs_nobody(jobs, victim):
    body = f"""
        class Raised(TimeoutError, ConnectionError):
            pass
        def handler(number, frame):
            raise Raised
        def trace(frame, event, argument):
            code = frame.f_code
            if not code.co_filename.endswith(("host_sockets.py", "listeners.py")):
                return None
            if event == "line" and (line := (code.co_filename, frame.f_lineno)) not in tried:
                tried.add(line), hit.append(line)
                handler(signal.SIGALRM, sys._getframe())
            return trace

        world, tried, outcomes = uc.init(), set(), set()
        while True:
            with world.split(0) as parent:
                hit = []
                sys.settrace(trace if world.rank == {victim} else None)
                error = caught(lambda: parent.split(0).close())
                sys.settrace(None)
                if not max(members(world, len(hit))):
                    break
                outcomes.add(str(error["type"]))
        report(world.rank, [len(tried), sorted(outcomes)])
    """
    reports = jobs.ranks(2, body, UNICOMM_TIMEOUT=1000)
    lines, outcomes = reports.pop(victim)
    assert lines > 50
    assert outcomes == ["Raised"]
    assert set(reports[0][1]) <= {"PeerLostError", "None"}


def test_a_group_holds_as_few_descriptors_on_rank_0_as_elsewhere(jobs):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        groups = [uc.init()]
        for _ in range(25):
            groups.append(groups[-1].split(0))
        report(groups[0].rank, [len(os.listdir("/proc/self/fd")), members(groups[-1], 1)])
    """
    first, *others = jobs.ranks(4, body)
    assert others == [first] * 3


def test_no_use_of_a_group_leaves_it_more_descriptors(jobs):
    body = """
        world, x = uc.init(), np.ones(4)
        group, after, before = world.split(0), (world.rank + 1) % 4, (world.rank - 1) % 4
        peers = group._owner.planner.peers
        def capture(register):
            group._owner.planner.connections["shm"][0].register_graphs = register
            with group.capturing():
                pass
        def refuse():
            peers.share_memory(1).close(), peers.agree("no")
        uses = [
            lambda: uc.all_reduce(x, group=group),
            lambda: uc.start(uc.all_gather, x, group=group).wait(),
            lambda: (uc.send(x, after, group=group), uc.recv(x.copy(), before, group=group)),
            lambda: group.configure(backends="shm"),
            lambda: group.split(0).close(),
            lambda: peers.gather("long" * 100_000),
            lambda: peers.share_memory(1).close(),
            lambda: os.close(peers.share_descriptor(1, 2 if world.rank == 1 else None)),
            lambda: capture(lambda: peers.share_memory(1).close()),
            lambda: caught(capture, refuse),
            group.barrier,
        ]
        counts = [len(os.listdir("/proc/self/fd"))]
        for use in uses:
            use()
            counts.append(len(os.listdir("/proc/self/fd")))
        report(world.rank, [count - counts[0] for count in counts[1:]])
    """
    assert jobs.ranks(4, body) == [[0] * 11] * 4


def test_a_gather_opens_the_sockets_only_for_a_long_value(jobs):
    body = """
        world, openings = uc.init(), []
        peers, sockets = world._owner.planner.peers, world._owner._sockets[0]
        for length in (0, 1000, 200_000, 1):
            values, before = [None, "x" * length, [length]], sockets._releases
            assert all(peers.gather(values[world.rank]) == values for _ in range(5))
            openings.append(sockets._releases - before)
        report(world.rank, openings)
    """
    assert jobs.ranks(3, body) == [[0, 0, 5, 0]] * 3


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_in_a_gather_is_named(jobs, victim):
    body = f"""
        world = uc.init()
        if world.rank == {victim}:
            world._owner.planner.peers.gather = lambda value: {KILL}
        report(world.rank, caught(world.split, 0))
    """
    others = [*filter(None, jobs.ranks(3, body, killed=[victim]))]
    assert [*map(blame, others)] == [("PeerLostError", [victim])] * 2


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_before_it_has_opened_its_socket_again_is_named(jobs, victim):
    body = f"""
        world = uc.init()
        if world.rank == {victim}:
            world._owner._sockets[0]._join = lambda: {KILL}
        report(world.rank, caught(world._owner.planner.peers.share_memory, 1))
    """
    others = [*filter(None, jobs.ranks(3, body, killed=[victim]))]
    assert [*map(blame, others)] == [("PeerLostError", [victim])] * 2
