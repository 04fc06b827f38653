"""A rank fails while the others' kernels wait for it, on either backend."""

import signal

import pytest

from jobs import KILL, blame, chosen_backends

pytestmark = pytest.mark.gpu

CONNECTED = """
    import torch
    group = uc.init()
    x = torch.full([100_000], group.rank + 1.0, device="cuda")
    uc.all_reduce(x)
    group.check()
    group.barrier()

    def reduce_and_wait():
        uc.all_reduce(x)
        torch.cuda.synchronize()  # returns only once the waiting kernel has ended
        group.check()
"""


def start(jobs, size, body, before="", **variables):
    # Perturbed, so that a use of NCCL's freed memory shows.
    defaults = {"UNICOMM_BACKENDS": chosen_backends(), "MALLOC_PERTURB_": 165}
    return jobs.start_ranks(size, before + CONNECTED + body, **defaults | variables)


@pytest.mark.parametrize("absence", ["late", "stopped"])
def test_an_absent_rank_is_named_and_the_device_stays_usable(jobs, absence):
    body = f"""
    uc.init(timeout=2)
    if group.rank == 1:
        if {absence == "stopped"}:
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_for(0)
    error = caught(reduce_and_wait)
    report(group.rank, [error, x.sum().item()])
    group.close()
    """
    (first, second) = start(jobs, 2, body)
    try:
        jobs.finish(first)
    finally:
        second.send_signal(signal.SIGCONT)
    jobs.finish(second)
    for rank in range(2):
        error, total = jobs.read(rank)
        assert (error["type"], error["ranks"]) == ("CommTimeoutError", [1]), error
        assert "all_reduce(float32[100000]" in error["text"]
        assert total == 100_000 * (rank + 1)


@pytest.mark.parametrize("then", ["waits", "goes on calling", "loads a kernel"])
def test_a_collective_that_is_stuck_on_a_peers_device_times_out(jobs, then):
    body = f"""
    def stuck():
        uc.all_reduce(x)
        if group.rank == 0 and {then == "loads a kernel"}:
            x.erfinv()  # which waits inside the driver for the device
        for _ in range(5000 * {then == "goes on calling"}):  # more than the driver queues
            uc.all_reduce(x)
        torch.cuda.synchronize(), group.check()

    torch.cuda._sleep(1), group.barrier()
    uc.init(timeout=2)
    if group.rank == 1:
        torch.cuda._sleep(16_000_000_000)  # 8 s or more, after which the call would succeed
    report(group.rank, caught(stuck))
    """
    processes = start(jobs, 2, body)
    for process in processes:
        jobs.finish(process)
    assert [blame(jobs.read(rank)) for rank in range(2)] == [("CommTimeoutError", [1])] * 2


def test_a_message_arrives_although_its_sender_has_closed(jobs):
    body = """
    y = x[:1000].clone()
    later = y + 1
    uc.send(y, 1) if group.rank == 0 else uc.recv(y, 0)  # this one connects
    if group.rank == 0:
        uc.send(later, 1)
        group.close()
    else:
        time.sleep(1)
        report(1, uc.recv(y, 0).unique().tolist())
        group.check()
    """
    processes = start(jobs, 2, body)
    for process in processes:
        jobs.finish(process)
    assert jobs.read(1) == [2]


@pytest.mark.not_on_nccl
@pytest.mark.parametrize("blocks", [0, 1])
def test_a_kill_ends_the_calls_that_have_filled_the_devices_queue(jobs, blocks):
    body = f"""
    if group.rank == 1:
        time.sleep(2)
        {KILL}
    error = caught(lambda: [uc.all_reduce(x) for _ in range(5000)])
    report(0, [error, x.sum().item()])
    """
    (first, _) = start(jobs, 2, body, UNICOMM_BACKENDS="nccl,shm", NCCL_COMM_BLOCKING=blocks)
    jobs.finish(first)
    error, total = jobs.read(0)
    assert (blame(error), total) == (("PeerLostError", [1]), 100_000)


@pytest.mark.not_on_nccl
def test_a_gpu_that_is_newer_than_nvrtc_uses_nccl(jobs):
    before = """
    import _unicomm_shared.gpu.driver
    _unicomm_shared.gpu.driver._capability = lambda device: 990
    """
    body = """
    from unicomm_cuda import Cuda
    rows = x.view(100, 1000)
    normed, h = uc.all_reduce_rmsnorm(rows, torch.zeros_like(rows), torch.ones_like(rows[0]), eps=0)
    values = [normed.mean().item(), h.unique().tolist()]
    report(group.rank, [uc.explain("all_reduce", x).backends, Cuda().unavailable(), values])
    """
    processes = start(jobs, 2, body, before)
    for process in processes:
        jobs.finish(process)
    backends, reason, values = jobs.read(0)
    assert (backends, values) == (["nccl"], [pytest.approx(1), [3]])
    assert "NVRTC cannot compile empty.cu for sm_990" in reason


@pytest.mark.not_on_nccl
def test_a_failed_self_test_on_one_rank_moves_all_to_nccl(jobs):
    before = """
    import torch
    if uc.init().rank == 1:  # its kernels then add other numbers than rank 0 expects
        from unicomm_cuda import _connect
        _connect.np = type("Skewed", (), {**vars(np), "arange": np.ones})
    """
    body = """
    report(group.rank, [uc.all_reduce(x).unique().tolist(), str(uc.explain("all_reduce", x))])
    """
    for process in start(jobs, 2, body, before):
        jobs.finish(process)
    total, explanation = jobs.read(0)
    assert total == [3]
    assert explanation.startswith("all_reduce: nccl.all_reduce")
    assert "self-test over peer memory failed" in explanation


def test_a_killed_peer_ends_the_kernels_and_leaves_the_device_usable(jobs):
    body = f"""
    if group.rank == 1:
        time.sleep(0.3)
        {KILL}
    error = caught(reduce_and_wait)
    group.close()
    report(0, [error, x.sum().item()])
    """
    first, _ = start(jobs, 2, body)
    jobs.finish(first)
    error, total = jobs.read(0)
    assert (blame(error), total) == (("PeerLostError", [1]), 100_000)


@pytest.mark.parametrize(("op", "connected"), [("send", True), ("recv", True), ("recv", False)])
def test_a_message_without_a_partner_times_out_and_a_finished_one_does_not(jobs, op, connected):
    body = f"""
    y = x.repeat(100)  # more than NCCL buffers
    for src in range(1 + {connected}):  # NCCL connects each direction on first use
        uc.send(y, 1 - src) if group.rank == src else uc.recv(y, src)
    group.check(), group.barrier()
    if group.rank == 0:
        uc.init(timeout=0.5)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):  # which the watchdog must not break
            x.add_(1), time.sleep(1)
        group.check()
        report(0, caught(lambda: (uc.{op}(y, 1), torch.cuda.synchronize(), group.check())))
    wait_for(0)
    """
    processes = start(jobs, 2, body)
    for process in processes:
        jobs.finish(process)
    assert blame(jobs.read(0)) == ("CommTimeoutError", [1])


def test_the_survivors_of_a_kill_shrink_and_go_on(jobs):
    body = """
    if group.rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    error = caught(reduce_and_wait)
    new = group.shrink()
    totals = [uc.all_reduce(part, group=new) for part in (x[:8], x, x.repeat(30))]
    new.check()
    report(group.rank, [error, new.rank, new.size, torch.cat(totals).unique().tolist()])
    new.barrier()
    """
    processes = start(jobs, 3, body)
    for process, status in zip(processes, (0, -signal.SIGKILL, 0), strict=True):
        jobs.finish(process, status)
    for new_rank, rank in enumerate((0, 2)):
        error, *after = jobs.read(rank)
        assert (error["type"], error["ranks"]) == ("PeerLostError", [1]), error
        assert after == [new_rank, 2, [4]]
