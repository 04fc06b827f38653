"""`batch_isend_irecv` on CUDA tensors."""

import time
from datetime import timedelta
from unittest import mock

import pytest

import unicomm as uc
from process_groups import each, initialized, same
from ranks import Pool, Team

pytestmark = [pytest.mark.gpu, pytest.mark.one_host]

LARGE = 6_000_000  # elements: a send of so many waits for its recv


def around_the_ring(me, folder):
    from nccl.bindings import nccl

    following, preceding = (me.rank + 1) % me.size, (me.rank - 1) % me.size
    with initialized(me, folder) as (torch, dist):

        def shift(length, view=lambda x: x):
            """Every rank sends first. Returns the number of NCCL groups that it took."""
            parts = each(me, (length, 2))
            found = torch.zeros_like(parts[0])
            send = dist.P2POp(dist.isend, view(parts[me.rank]), following)
            recv = dist.P2POp(dist.irecv, view(found), preceding)
            with mock.patch.object(nccl, "group_end", wraps=nccl.group_end) as group_end:
                works = dist.batch_isend_irecv([send, recv])
            assert [work.wait() for work in works] == [True, True]
            same(found, parts[preceding])
            return group_end.call_count

        shift(4)  # connects
        assert [shift(length) for length in (4, LARGE, LARGE)] == [1, 1, 1]
        shift(4, torch.t)

        # A batch also meets plain calls, whichever of its messages they take first.
        x, y = torch.zeros(2, LARGE, device="cuda")
        x.fill_(me.rank)
        send, recv = dist.P2POp(dist.isend, x, following), dist.P2POp(dist.irecv, y, preceding)
        for ops in ([send, recv], [recv, send]):
            y.fill_(-1)
            if me.rank == 0:
                assert all(work.wait() for work in dist.batch_isend_irecv(ops))
            else:
                for op in reversed(ops):
                    op.op(op.tensor, op.peer).wait()
            assert y.unique().tolist() == [preceding]

        # A receive may stand open: from the preceding rank, and from one that has never sent.
        for source in (me.size - 1, 1):
            if me.rank == 0:
                dist.group.WORLD._get_backend(y.device).set_timeout(timedelta(seconds=0.5))
                work = dist.irecv(y, source)
                time.sleep(1.5)
                dist.group.WORLD._get_backend(y.device).set_timeout(timedelta(seconds=60))
            me.group.barrier()
            if me.rank == source:
                dist.send(x, 0)
            if me.rank == 0:
                assert (work.wait(), y.unique().tolist()) == (True, [source])

        # One whose message never comes does not hold up the close.
        with uc.adopt(me.group.split(0), timeout=1e6) as group:
            if me.rank < 2:
                for src in (0, 1):  # the first message each way holds the host until it connects
                    uc.send(x, 1 - src, group=group) if me.rank == src else uc.recv(
                        y, src, group=group
                    )
                uc.start(uc.recv, y, 1 - me.rank, group=group)


@pytest.mark.parametrize("queues", ["1", "8"], ids=["one-queue", "default"])
def test_a_batch_is_one_nccl_group(tmp_path, queues):
    """Megatron gives all streams one queue, where a kernel that waits can hold up the others."""
    with Pool("cuda", size=3, env={"CUDA_DEVICE_MAX_CONNECTIONS": queues}) as pool:
        pool.run(around_the_ring, Team("torch", 3), {"folder": tmp_path})
