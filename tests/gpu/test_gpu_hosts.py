"""CUDA tensors on two hosts, each with its own NCCL_HOSTID; and UNICOMM_CHECK on one host too."""

import sys

import pytest

from hosts import PretendedHosts
from jobs import KILL, blame

pytestmark = [pytest.mark.gpu, pytest.mark.not_on_nccl]

START = """
    import torch
    uc._discovery.placement.place = lambda: os.environ["PRETENDED_HOST"]
    world = uc.init()
    rank, x = world.rank, torch.ones(100_000, device="cuda")

    def attempt(call, **settings):
        group = world.split(0)
        uc.all_reduce(x, group=group), group.check(), world.barrier()
        uc.adopt(group, **settings)
        def work():
            call(group)
            torch.cuda.synchronize()  # returns only once the waiting kernel has ended
            group.check(), group.barrier()
        error = caught(work)
        group.close()
        return {**error, "usable": x.sum().item() == 100_000}
"""


def run(jobs, body, layout=(0, 1), **variables):
    script, hosts = jobs.script(START + body), PretendedHosts(layout)
    processes = [
        jobs.start(sys.executable, script, **hosts.variables("torch", rank, 2), **variables)
        for rank in range(2)
    ]
    for process in processes:
        jobs.finish(process, None)
    return jobs.read(0)


def test_failures_across_hosts_abort_nccl(jobs):
    body = f"""
    def late(group):
        wait_for("gave up") if rank else None
        uc.all_reduce(x, group=group)
    def killed(group):
        {KILL} if rank else uc.all_reduce(x, group=group)
    found = dict(backends=uc.explain("all_reduce", x).backends)
    found["mismatch"] = attempt(lambda g: (uc.all_gather if rank else uc.all_reduce)(x, group=g))
    found["late"] = attempt(late, timeout=2)
    report("gave up")
    found["killed"] = attempt(killed)
    report(0, found)
    """
    found = run(jobs, body)
    assert found.pop("backends") == ["nccl"]
    assert {name: blame(error) for name, error in found.items()} == {
        "mismatch": ("MismatchError", [0, 1]),
        "late": ("CommTimeoutError", [1]),
        "killed": ("PeerLostError", [1]),
    }
    assert all(error["usable"] for error in found.values())


@pytest.mark.parametrize("layout", [(0, 1), (0, 0)], ids=["two-hosts", "one-host"])
def test_the_check_finds_what_nccl_would_get_silently_wrong(jobs, layout):
    body = """
    def message(group, length):
        (uc.recv if rank else uc.send)(x[:length].clone(), 1 - rank, group=group)
    def uneven(group, expected):
        uc.all_to_all(x[:4], send_sizes=[2, 2], recv_sizes=expected, group=group)
    found = [
        attempt(lambda g: (message(g, 8), uneven(g, [2, 2]))),
        attempt(lambda g: uc.all_reduce(x.view(torch.int32) if rank else x, group=g)),
        attempt(lambda g: message(g, 8 - 2 * rank)),
        attempt(lambda g: uneven(g, [2 + rank, 2])),
    ]
    report(rank, found)
    world.barrier()
    """
    right, dtype, message, uneven = run(
        jobs, body, layout, UNICOMM_CHECK=1, UNICOMM_BACKENDS="nccl,shm,gloo"
    )
    assert right["type"] is None
    assert dtype["type"] == message["type"] == uneven["type"] == "MismatchError"
    assert "int32[100000]" in dtype["text"]
    assert "rank 1: recv(message 1, float32[6])" in message["text"]
    assert "rank 0 sends 8 bytes to rank 1, which expects 12" in uneven["text"]


def test_without_the_check_that_is_found_afterwards(jobs):
    body = """
    def and_then_waiting(call):
        def work(group):
            call(group)
            for _ in range(100):
                group.check(), time.sleep(0.1)
        return work
    def reduce(group):
        uc.all_reduce(x.view(torch.int32) if rank else x, group=group)
        for _ in range(20):
            uc.all_reduce(x, group=group)
    def message(group):
        (uc.recv if rank else uc.send)(x[: 6 + 2 * rank].clone(), 1 - rank, group=group)
    report(rank, [attempt(and_then_waiting(call)) for call in (reduce, message)])
    world.barrier()
    """
    assert [*map(blame, run(jobs, body))] == [("MismatchError", [0, 1])] * 2
