"""What a timeout says, and when time does not count."""

import signal
import time

import pytest

from jobs import blame, free_port, needs, wait_until_stopped

pytestmark = pytest.mark.cpu_only

each_backend = pytest.mark.parametrize("backend", ["shm", needs("torch", "gloo")])


def start(jobs, size, body, backend):
    """Under torchrun's variables, which give Gloo a store."""
    variables = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    if backend == "shm":
        return jobs.start_ranks(size, body)

    def each(rank):
        return {"RANK": rank, "UNICOMM_SIZE": None, "UNICOMM_BACKENDS": backend}

    return jobs.start_ranks(size, body, each, **variables)


@each_backend
@pytest.mark.parametrize(("op", "size"), [("send", 2), ("recv", 2), ("send", 3)])
def test_ranks_that_all_start_with_the_same_message_are_told_so(jobs, op, size, backend):
    body = f"""
        world, x = uc.init(), np.ones(1 << 20)
        def shorten_the_timeout_once_all_wait():
            report(f"waiting{{world.rank}}")
            [wait_for(f"waiting{{rank}}") for rank in range(world.size)]
            world._owner.monitor.timeout = 0.5
        once_waiting(world, shorten_the_timeout_once_all_wait)
        report(world.rank, caught(uc.{op}, x, (world.rank + 1) % world.size))
    """
    for rank, process in enumerate(start(jobs, size, body, backend)):
        jobs.finish(process, None)
        error = jobs.read(rank)
        assert blame(error) == ("CommTimeoutError", [*range(size)])
        assert f"{'both' if size == 2 else 'all'} {op} first" in error["text"]
        assert "arrive" not in error["text"]


def test_a_rank_that_is_in_a_send_instead_of_a_collective_is_shown_so(jobs):
    body = """
        world, x = uc.init(), np.ones(1 << 20)
        if world.rank == 1:
            once_waiting(world, lambda: report("sending"))
            report(1, caught(uc.send, x, 0))
        else:
            wait_for("sending"), uc.init(timeout=0.3)
            report(0, caught(world.barrier))
    """
    for error in jobs.ranks(2, body):
        assert blame(error) == ("CommTimeoutError", [1])
        assert "rank 1, now: send to rank 0" in error["text"]


@each_backend
@pytest.mark.parametrize("call", ["uc.all_reduce(x)", "uc.recv(x, 0) if rank else uc.send(x, 1)"])
def test_a_job_that_is_suspended_for_longer_than_its_timeout_goes_on(jobs, call, backend):
    body = f"""
        world, x = uc.init(), np.ones(1 << 20)
        rank = world.rank
        uc.all_reduce(x)
        world._owner.monitor.supervise(lambda: None)  # the thread that watches device work
        uc.init(timeout=3)
        if rank == 0:
            once_waiting(world, lambda: report("waiting"))
        else:
            wait_for("resumed"), time.sleep(0.2)
        report(rank, caught(lambda: {call}))
        world.barrier()
    """
    processes = start(jobs, 2, body, backend)
    jobs.read("waiting")
    for process in processes:
        process.send_signal(signal.SIGSTOP)
        wait_until_stopped(process)
    time.sleep(3.2)
    jobs.report("resumed")
    for process in processes:
        process.send_signal(signal.SIGCONT)
    for rank, process in enumerate(processes):
        jobs.finish(process)
        assert jobs.read(rank) == {"type": None}
