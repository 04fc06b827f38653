"""Point-to-point calls of the torch.distributed backend."""

from datetime import timedelta

import pytest

import unicomm as uc
from jobs import KILL, wait_until
from process_groups import each, initialized, same

pytestmark = [pytest.mark.frameworks("torch"), pytest.mark.sizes(3)]

LARGE = 600_000  # elements: more than any buffer holds


@pytest.mark.parametrize("receives_first", [True, False])
def test_a_batch_between_all_ranks_does_not_deadlock(me, tmp_path, receives_first):
    with initialized(me, tmp_path) as (torch, dist):
        for length in (LARGE, 0, 5, LARGE):
            parts = each(me, (length,))
            found = [torch.empty_like(part) for part in parts]
            peers = [(me.rank + step) % me.size for step in range(me.size)]
            recvs = [dist.P2POp(dist.irecv, found[peer], peer) for peer in peers]
            sends = [dist.P2POp(dist.isend, parts[me.rank] + peer, peer) for peer in peers]
            for work in dist.batch_isend_irecv(recvs + sends if receives_first else sends + recvs):
                work.wait()
            same(found, [part + me.rank for part in parts])


def test_tags_match_in_any_order_and_one_tag_in_order(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        tags, lengths = (1, 2, 1, 3), (LARGE, 3, 4, LARGE)
        messages = [each(me, (length, 2), "int16") for length in lengths]
        following, preceding = (me.rank + 1) % me.size, (me.rank - 1) % me.size
        works = [
            dist.isend(parts[me.rank].t(), following, tag=tag)
            for parts, tag in zip(messages, tags, strict=True)
        ]
        for index in (3, 0, 1, 2):
            found = torch.empty_like(messages[index][0])
            assert dist.recv(found.t(), preceding, tag=tags[index]) == preceding
            same(found, messages[index][preceding])
        assert all(work.wait() for work in works)


def test_a_receive_waits_for_its_own_message_only(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        x, y = torch.zeros(2, 3, device=me.device)
        if me.rank == 0:
            first, second = dist.irecv(x, 1, tag=1), dist.irecv(y, 1, tag=2)
            second.wait()
            assert not first.is_completed()
            with pytest.raises(uc.CommTimeoutError, match="recv from rank 1"):
                first.wait(timedelta(milliseconds=10))
            dist.send(y + 1, 1)
            assert first.get_future().wait()[0].tolist() == x.tolist() == [8] * 3
            dist.send_object_list(["text", {1: 2}], 2)
        elif me.rank == 1:
            dist.send(x + 7, 0, tag=2)
            dist.recv(y, 0)
            dist.send(y, 0, tag=1)
        else:
            assert dist.recv_object_list(found := [None, None], 0) == 0
            assert found == ["text", {1: 2}]


def test_receives_from_any_source_outlive_the_senders(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        group, x = dist.new_group(), torch.zeros(3, device=me.device)
        for sender in (2, 1):
            if me.rank == sender:
                for tag in (6, 5):
                    dist.send(x + 10 * sender + tag, 0, group, tag)
                dist.destroy_process_group(group)
            elif me.rank == 0:
                for tag in (5, 6):
                    assert dist.recv(x, None, group, tag) == sender
                    assert x.tolist() == [10 * sender + tag] * 3
            dist.barrier()


@pytest.mark.cpu_only
@pytest.mark.parametrize("ending", ["shutdown", "abort"])
def test_a_receive_from_any_source_ends_when_no_message_can_come(me, tmp_path, ending):
    with initialized(me, tmp_path) as (torch, dist):
        group, x = dist.new_group(), torch.zeros(1)
        if me.rank == 0:
            with pytest.raises(uc.PeerLostError):
                dist.recv(x, None, group)
        elif me.rank == 1 or ending == "shutdown":
            getattr(group._get_backend(x.device), ending)()


@pytest.mark.cpu_only
@pytest.mark.parametrize("other", ["finishes", "stays"])
def test_a_receive_from_any_source_names_the_sender_that_was_killed(jobs, other):
    body = f"""
        import torch, torch.distributed as dist, unicomm_torch.c10d
        rank = int(os.environ["UNICOMM_RANK"])
        dist.init_process_group("unicomm", f"file://{{HERE}}/store", rank=rank, world_size=3)
        dist.barrier()
        if rank == 1:
            {other == "finishes"} and dist.destroy_process_group()
            report("done"), wait_for(0), sys.exit()
        if rank == 2:
            wait_for("done"), wait_for("ready"), {KILL}
        try:
            report("ready"), dist.recv(torch.zeros(1))
        except uc.PeerLostError as error:
            report(0, error.job_ranks)
    """
    assert jobs.ranks(3, body, killed=[2])[0] == [2]


@pytest.mark.cpu_only
def test_a_receives_callback_may_wait_for_the_next_message(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        first, second = torch.zeros(2, 1)
        if me.rank == 1:
            both = dist.irecv(first, 0).get_future().then(lambda _: dist.recv(second, 0))
        dist.barrier()
        if me.rank == 0:
            dist.send(first + 1, 1), dist.send(first + 2, 1)
        elif me.rank == 1:
            wait_until(both.done)
            assert (first.item(), second.item()) == (1, 2)


@pytest.mark.cpu_only
def test_a_wrong_length_and_a_missing_sender_are_named(me, tmp_path):
    with initialized(me, tmp_path) as (torch, dist):
        group = dist.new_group()
        if me.rank == 1:
            dist.send(torch.ones(3), 0, group)
        elif me.rank == 0:
            with pytest.raises(
                uc.MismatchError, match=r"rank 1 sends 12 bytes .* expects 8"
            ) as caught:
                dist.recv(torch.ones(2), 1, group)
            assert len(caught.value.job_ranks) == 2
            group.set_timeout(timedelta(seconds=0.2))
            for source in (None, me.rank):
                with pytest.raises(uc.CommTimeoutError, match="no rank sent a message with tag 4"):
                    dist.recv(torch.ones(2), source, group, 4)
            with pytest.raises(uc.CommTimeoutError) as caught:
                dist.recv(torch.ones(2), 2, group)
            assert 2 in caught.value.ranks
        dist.barrier()
