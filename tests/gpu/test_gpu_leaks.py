"""Groups leave no device memory or pinned memory behind. Nothing else may use the GPU meanwhile."""

import contextlib
import gc
import os

import pytest

import unicomm as uc
from ranks import Pool, Team

pytestmark = pytest.mark.gpu


#: For ranks that are threads. Processes make a tenth as many, and a fortieth on NCCL.
GROUPS = int(os.environ.get("LEAK_TEST_GROUPS", "80"))
#: The driver keeps a little. One group's buffers take several times as much.
SLACK_BYTES = 4 << 20


@contextlib.contextmanager
def pinned_blocks():
    """Yields the addresses pinned so far, and those freed. Each is too small to show otherwise."""
    from cuda.bindings import driver

    pinned, freed, pin, free = [], [], driver.cuMemHostAlloc, driver.cuMemFreeHost

    def recording_pin(*args):
        result = pin(*args)
        pinned.append(int(result[1]))
        return result

    def recording_free(address):
        result = free(address)
        if not result[0]:
            freed.append(address)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "cuMemHostAlloc", recording_pin)
        patch.setattr(driver, "cuMemFreeHost", recording_free)
        yield pinned, freed


def assert_no_leak(use_a_group, count, settle=lambda: None):
    import torch

    def free_bytes():
        gc.collect()
        settle()
        free = torch.cuda.mem_get_info()[0]
        settle()
        return free

    # Freeing waits for the device, so the collector must not do it while a peer's kernel spins.
    gc.collect()
    gc.disable()
    try:
        with pinned_blocks() as (pinned, freed):
            use_a_group()  # loads the kernels, and fills torch's cache
            before = free_bytes()
            for turn in range(count):
                use_a_group()
                if turn % 100 == 99:
                    gc.collect()
            lost = before - free_bytes()
    finally:
        gc.enable()
    assert lost <= SLACK_BYTES, f"{lost} bytes of device memory over {count} groups"
    assert len(pinned) > count
    assert sorted(freed) == sorted(pinned)


def test_ranks_as_threads(monkeypatch):
    import torch

    from unicomm._tools.one_gpu import OneGpu

    monkeypatch.setenv("UNICOMM_BACKENDS", "cuda")
    x = torch.ones(1000, device="cuda")
    with OneGpu(2, timeout=10) as ranks:

        def use_a_group():
            groups = ranks.each(lambda r: ranks.groups[r].split(0))
            shared = ranks.each(lambda r: uc.shared_like(x, group=groups[r]))
            ranks.each(lambda r: uc.all_reduce(x, out=shared[r], group=groups[r]))
            assert [total.tolist() for total in shared] == [[2] * 1000] * 2
            for group in groups:
                group.close()

        assert_no_leak(use_a_group, GROUPS)


def in_processes(me, backend, count):
    os.environ["UNICOMM_BACKENDS"] = backend
    x, ids = me.tensor([[1.0], [1.0]]), me.tensor([[0], [1]])

    def use_a_group():
        with me.group.split(0) as group:
            me.assert_same(uc.all_reduce(x, group=group), [[2.0], [2.0]])
            assert uc.explain("all_reduce", x, group=group).backends == [backend]
            uc.shared_like(x, group=group)
            d = uc.moe_dispatch(x, ids, x, 2, max_tokens=2, group=group)
            me.assert_same(uc.moe_combine(d.x, d.handle), [[1.0], [1.0]])
            group.check()
            group.barrier()

    assert_no_leak(use_a_group, count, me.group.barrier)


def test_ranks_as_processes():
    with Pool("cuda", size=2) as pool:
        for backend, count in (("cuda", GROUPS // 10), ("nccl", GROUPS // 40)):
            pool.run(in_processes, Team("torch", 2), {"backend": backend, "count": max(count, 1)})
