"""The torch.distributed backend in whole jobs: how it is found, how it ends, and a real model."""

import ast
import signal
from pathlib import Path

import pytest

from jobs import KILL, UNICOMM, blame, free_port

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.cpu_only]

SMOLLM2 = Path(__file__).parents[2] / "examples" / "smollm2" / "generate.py"


def start_two(jobs, body):
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    return jobs.start_ranks(2, body, each=lambda rank: {"RANK": rank}, **where)


def test_a_job_from_the_entry_point_to_a_killed_rank(jobs):
    body = f"""
    from importlib.metadata import entry_points
    import torch, torch.distributed as dist

    if not hasattr(dist.Backend, "_ensure_backend_registered"):  # what that does from torch 2.14 on
        assert "UNICOMM" not in dist.Backend._plugins
        (entry,) = entry_points(group="torch.distributed.backends", name="unicomm")
        entry.load()()
    for again in (False, True):
        dist.init_process_group("unicomm")
        rank, other = dist.get_rank(), dist.new_group()
        dist.all_reduce(x := torch.tensor(rank + 1))
        if not again:
            dist.destroy_process_group()
    waiting = dist.irecv(torch.empty(1), 1 - rank)
    dist.barrier()
    if rank == 1:
        {KILL}
    report(0, [x.item(), caught(waiting.wait), caught(dist.all_reduce, x, group=other)])
    """
    first, second = start_two(jobs, body)
    jobs.finish(second, -signal.SIGKILL)
    jobs.finish(first)
    total, *errors = jobs.read(0)
    assert total == 3
    assert [*map(blame, errors)] == [("PeerLostError", [1])] * 2


def test_the_stores_holder_exits_with_calls_under_way_and_its_message_arrives(jobs):
    body = """
    import torch, torch.distributed as dist
    import unicomm_torch.c10d

    dist.init_process_group("unicomm")
    other, x = dist.new_group(), torch.zeros(2)
    if dist.get_rank() == 0:
        dist.irecv(x, 1)
        dist.isend(x + 5, 1)
        dist.all_reduce(x + 1, group=other, async_op=True)
    else:
        time.sleep(1.5)
        dist.all_reduce(total := x + 2, group=other)
        assert total.tolist() == [3, 3]
        wait_for("gone")
        report(1, [dist.recv(x), x.tolist(), caught(dist.all_reduce, x, group=other)])
    """
    first, second = start_two(jobs, body)
    jobs.finish(first)
    jobs.report("gone")
    jobs.finish(second)
    source, message, error = jobs.read(1)
    assert (source, message, blame(error)) == (0, [5, 5], ("PeerLostError", [0]))


def test_a_send_that_is_under_way_at_exit_reaches_a_late_receiver(jobs):
    body = """
    import time, torch, torch.distributed as dist
    import unicomm_torch.c10d

    dist.init_process_group("unicomm")
    older, newer, message = dist.group.WORLD, dist.new_group(), torch.arange(1 << 20)
    if dist.get_rank() == 0:
        dist.isend(message, 1, newer)
    else:
        error = caught(dist.all_reduce, torch.ones(1), group=older)  # rank 0 is exiting
        time.sleep(1.5)
        dist.recv(found := torch.empty_like(message), 0, newer)
        report(1, [torch.equal(found, message), error])
    """
    for rank in start_two(jobs, body):
        jobs.finish(rank)
    arrived, error = jobs.read(1)
    assert (arrived, blame(error)) == (True, ("PeerLostError", [0]))


def test_smollm2_on_three_ranks_gives_the_tokens_of_one_process(jobs):
    options = "--compare", "--rounds", 1, "--tokens", 8
    out = jobs.finish(jobs.start(*UNICOMM, "run", "-n", 3, SMOLLM2, *options), seconds=900).out
    lines = dict(line.split(": ", 1) for line in out.splitlines() if ": [" in line)
    assert len(ast.literal_eval(lines["one process"])) == 8
    assert lines["unicomm"] == lines["gloo"] == lines["one process"]
    assert "Paris" in out
    assert "times as fast" in out


def test_a_groups_messages_cost_the_stores_holder_no_descriptors(jobs):
    body = """
    import torch, torch.distributed as dist, unicomm_torch.c10d

    dist.init_process_group("unicomm")
    rank, counts = dist.get_rank(), []
    for turn in range(4):
        group, x = dist.new_group(), torch.tensor([turn])
        sent = dist.isend(x + rank, 1 - rank, group)
        dist.recv(x, group=group), sent.wait()  # from any source, so through the store
        assert x == turn + 1 - rank
        dist.barrier()
        counts.append(len(os.listdir("/proc/self/fd")))
    report(rank, counts[3] - counts[1])
    dist.barrier()
    """
    for process in start_two(jobs, body):
        jobs.finish(process)
    assert jobs.read(0) == jobs.read(1) == 2 * 5
