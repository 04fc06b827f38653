"""What a real c10d Backend adds, from torch 2.14 on."""

from datetime import timedelta
from unittest import mock

import pytest

import unicomm as uc
from jobs import wait_until
from process_groups import each, has_torch, initialized, same
from ranks import TIMEOUT_SECONDS

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(3), pytest.mark.cpu_only]
needs_backend = pytest.mark.skipif(not has_torch(2, 14), reason="needs torch 2.14")


@pytest.mark.sizes(1)
@pytest.mark.skipif(has_torch(2, 14), reason="needs an older torch")
def test_an_older_torch_is_named(me, tmp_path):
    import torch.distributed as dist
    from torch.testing._internal.two_tensor import TwoTensor

    from unicomm_torch.c10d import Backend

    with pytest.raises(uc.UnsupportedError, match=r"needs torch 2\.14"):
        Backend(dist.HashStore(), 0, 1)
    with initialized(me, tmp_path):
        for call in (dist.monitored_barrier, lambda: dist.split_group(None, [[0]])):
            with pytest.raises(uc.UnsupportedError, match=r"needs torch 2\.14"):
                call()
        dist.monitored_barrier(group=dist.new_group(backend="gloo"))
        with pytest.raises(TypeError, match=r"from torch 2\.14 on"):
            dist.broadcast(TwoTensor(*each(me, [2]), *each(me, [2])), 0)


@pytest.mark.sizes(2)
@pytest.mark.cpu_only
def test_a_functional_gather_into_a_given_tensor(me, tmp_path):
    import torch
    import torch.distributed as dist

    ops, x = torch.ops._c10d_functional, torch.tensor([me.rank + 1.0])
    with initialized(me, tmp_path):
        for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
            out = ops.all_gather_into_tensor_out(x, 2, group.group_name, out=torch.zeros(2))
            assert ops.wait_tensor(out).tolist() == [1, 2]


@needs_backend
def test_it_serves_only_the_devices_that_it_is_given(me, tmp_path):
    from unicomm_torch.c10d import Backend

    parts = each(me, (4,))
    for config, ours in (("cpu:gloo,cuda:unicomm", "cuda"), ("cuda:gloo,cpu:unicomm", "cpu")):
        with initialized(me, tmp_path, config) as (torch, dist):
            for device in ("cpu", "cuda"):
                kind = Backend if device == ours else dist.ProcessGroupGloo
                assert isinstance(dist.group.WORLD._get_backend(torch.device(device)), kind)
            work = dist.all_reduce(x := parts[me.rank].clone(), async_op=True)
            wait_until(work.is_completed)
            same(work.result(), [sum(parts)])
            same(uc.all_reduce(x, group=dist.group.WORLD), 3 * sum(parts))
            if me.rank == 1:
                dist.send(x, 2)
            elif me.rank == 2:
                assert dist.recv(x) == 1


@needs_backend
def test_modes_meta_tensors_and_gather_single(me, tmp_path):
    from torch.distributed.tensor.debug import CommDebugMode

    with initialized(me, tmp_path) as (torch, dist):
        parts = each(me, (4,))
        with CommDebugMode() as mode:
            dist.all_reduce(x := parts[me.rank].clone())
            dist.broadcast(x, 0, async_op=True).wait()
        assert mode.get_total_counts() == 2
        same(x, sum(parts))
        if me.rank == 0:  # it has no data, so it is no call
            dist.all_reduce(torch.empty(4, device="meta"))
        dist.gather_single(parts[me.rank], found := torch.zeros(3, 4), dst=1)
        same(found, torch.stack(parts) * (me.rank == 1))


@needs_backend
def test_split_group(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        parts, world, gpu = each(me, (4,)), dist.group.WORLD, torch.device("cuda", 0)
        # torch splits only a group that is bound to an accelerator, though it does not use it.
        pretended = {"is_available": lambda: True, "current_accelerator": lambda: gpu}
        for split in ([[2, 0], [1]], [[1, 2]]):
            world.bound_device_id = gpu
            with mock.patch.multiple(torch.accelerator, **pretended):
                part = dist.split_group(split_ranks=split, timeout=timedelta(seconds=77))
            assert dist.distributed_c10d._get_split_source(world) is None
            world.bound_device_id = None
            ranks = next((ranks for ranks in split if me.rank in ranks), None)
            if ranks is None:
                assert part == dist.GroupMember.NON_GROUP_MEMBER
                continue
            dist.all_gather_single(found := torch.empty(len(ranks), 4), parts[me.rank], part)
            same(found, torch.stack([parts[rank] for rank in ranks]))
            assert part._get_backend(found.device).options._timeout.seconds == 77
            dist.destroy_process_group(part)
        with pytest.raises(ValueError, match=r"\[5\] are not ranks"):
            world.split_group([me.rank, 5])


@needs_backend
def test_monitored_barrier_names_the_late_ranks(me, tmp_path):
    with initialized(me, tmp_path) as (_, dist):
        dist.monitored_barrier()
        group = dist.new_group()
        if me.rank == 1:
            with pytest.raises(uc.CommTimeoutError) as caught:
                dist.monitored_barrier(group, timedelta(seconds=0.2), wait_all_ranks=True)
            assert sorted(caught.value.ranks) == [0, 2]


@needs_backend
def test_a_program_puts_a_group_together_from_a_store(me, tmp_path):
    """As torchft does, with no default group, and again after an abort."""
    import torch
    import torch.distributed as dist

    from unicomm_torch.c10d import Backend

    store, custom = dist.FileStore(str(tmp_path / "store")), dist.ProcessGroup.BackendType.CUSTOM
    with pytest.raises(ValueError, match="3 is not a rank of a group of 3"):
        Backend(store, 3, 3)
    parts = each(me, (4,))
    for size in (3, 2):
        if me.rank < size:
            group = dist.ProcessGroup(store, me.rank, size)
            backend = Backend(store, me.rank, size, timedelta(seconds=TIMEOUT_SECONDS))
            backend._set_sequence_number_for_group()
            group._set_default_backend(custom)
            group._register_backend(torch.device("cpu"), custom, backend)
            del backend
            same(group.allreduce([parts[me.rank].clone()]).get_future().wait(), [sum(parts[:size])])
        me.group.barrier()
        if me.rank < size:
            group.abort()
