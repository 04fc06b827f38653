"""Groups of some ranks, which only those ranks make; and a group's own choice of backends."""

import numpy as np
import pytest

import unicomm as uc
from jobs import KILL, blame
from vendor_source import VENDOR

pytestmark = pytest.mark.cpu_only


@pytest.mark.sizes(4)
def test_only_its_ranks_call_and_they_keep_their_order(me):
    for ranks in ([3, 0], [1, 2], [2, 0, 1], [me.rank]):
        if me.rank in ranks:
            with me.group.subgroup(ranks) as part:
                assert part is me.group.subgroup(tuple(ranks))
                assert (part.rank, part.size) == (ranks.index(me.rank), len(ranks))
                gathered = uc.all_gather(me.tensor(np.array([me.rank])), group=part)
                me.assert_same(gathered, np.array(ranks))
    me.group.barrier()  # the parent's calls have not been counted


def test_a_tuple_names_ranks_of_the_default_group(jobs):
    body = """
        rank = uc.init(deterministic=True, timeout=77).rank
        if rank == 1:
            report(rank, caught(uc.all_reduce, np.ones(1), group=(2, 0))["text"])
            sys.exit()
        seen = [members((2, 0), rank)]
        first = uc.adopt((2, 0))
        seen.append([first is uc.init().subgroup([2, 0]), first._owner.monitor.timeout])
        first.close()
        seen.append(members((2, 0), rank + 10))
        report(rank, seen)
    """
    first, outsider, last = jobs.ranks(3, body)
    assert first == last == [[2, 0], [True, 77], [12, 10]]
    assert outsider == "subgroup: only its ranks call it, and rank 1 is not in [2, 0]"


@pytest.mark.parametrize(
    ("ranks", "kind", "text"),
    [
        ([0, 0], ValueError, "distinct"),
        ([0, 1], ValueError, r"0 to 0, not \[0, 1\]"),
        ([-1], ValueError, "0 to 0"),
        ([], ValueError, "rank 0 is not in"),
        ([0.0], TypeError, "must be an integer, not 0.0"),
        ({0}, TypeError, "sequence"),
        (0, TypeError, "sequence"),
    ],
)
def test_bad_ranks(ranks, kind, text):
    with uc.Group("alone", 0, 1, 10, False) as group:
        with pytest.raises(kind, match=f"subgroup: .*{text}"):
            group.subgroup(ranks)
        group.barrier()


def test_survivors_form_a_subgroup_and_a_dead_member_is_named(jobs):
    body = f"""
        world = uc.init(timeout=1e6)
        world.barrier()
        if world.rank == 1:
            {KILL}
        failure = caught(world.barrier)
        with_the_dead = caught(world.subgroup, [2, 0, 1])
        report(world.rank, [failure, with_the_dead, members(world.subgroup([2, 0]), world.rank)])
    """
    for failure, with_the_dead, survivors in filter(None, jobs.ranks(3, body, killed=[1])):
        assert blame(failure) == blame(with_the_dead) == ("PeerLostError", [1])
        assert survivors == [2, 0]


def test_configure_chooses_the_backends_of_one_group_and_its_children(jobs):
    body = """
        world, x = uc.init(), np.ones(3, np.float32)
        group, earlier = world.split(0), world.split(0)
        def sums(*groups):
            return [[uc.all_reduce(x, group=g)[0].item() for _ in range(3)][-1] for g in groups]
        seen = [sums(group)]
        group.configure(backends=" SHM, nccl" if world.rank else ["nccl", "shm"])
        group.configure()
        seen += sums(group, group.split(0), group.subgroup([1, 0]), earlier)
        seen.append(uc.explain("all_reduce", x, group=group).declined["vendor.fill"])
        group.configure(backends=[])
        report(world.rank, seen + sums(group))
    """
    reason = "configure(backends='nccl,shm') leaves it out"
    expected = [[-1], 2, 2, 2, -1, reason, -1]  # the vendor's all-reduce gives -1
    assert jobs.ranks(2, body, PYTHONPATH=jobs.plugin(VENDOR)) == [expected] * 2


def test_configure_overrules_the_variable_for_messages_too(jobs):
    body = """
        world, x = uc.init(), np.arange(3.0)
        refused = caught(uc.all_reduce, x)["type"]
        world.configure(backends="shm")
        got = uc.recv(np.zeros(3), 0).tolist() if world.rank else uc.send(x, 1)
        report(world.rank, [refused, uc.all_reduce(x).tolist(), got])
    """
    first, second = jobs.ranks(2, body, UNICOMM_BACKENDS="nccl")
    assert first == ["UnsupportedError", [0, 2, 4], None]
    assert second == ["UnsupportedError", [0, 2, 4], [0, 1, 2]]


def test_what_configure_refuses(jobs):
    body = """
        world, x = uc.init(), np.arange(3.0)
        texts = [caught(world.configure, backends=value)["text"] for value in ("shn", 5)]
        if world.rank == 0:
            uc.send(x, 1)
        texts.append(caught(world.configure, backends="shm")["text"])
        assert world.rank == 0 or uc.recv(np.zeros(3), 0).tolist() == [0, 1, 2]
        standing = world.rank and uc.start(uc.recv, np.zeros(3), 0)
        assert caught(world.configure, backends="shm")["text"] == texts[-1]
        standing.wait() if standing else uc.send(x, 1)
        world.barrier()
        texts.append(caught(world.configure, backends=["shm", "nccl"][world.rank])["text"])
        report(world.rank, texts)
    """
    for unknown, number, unreceived, differing in jobs.ranks(2, body):
        assert unknown.startswith("configure: no rank has a backend 'shn'; there are cuda, gloo")
        assert number == "configure: backends must be a list of names, or one string, not 5"
        assert "rank 1 has yet to receive a message from rank 0" in unreceived
        assert "rank 1: configure(backends='nccl')" in differing


def test_a_rank_that_never_joins_a_sibling_is_named_in_the_job_too(jobs):
    body = """
        world = uc.init()
        parent = world.split(0, key=-world.rank)
        if world.rank == 1:
            wait_for(0), sys.exit()  # in a barrier, it would be waiting for rank 0 in turn
        try:
            uc.plugin.sibling(uc.adopt(parent, timeout=0.1), "spare", [1, 0])
        except uc.CommTimeoutError as late:
            report(0, [late.ranks, late.job_ranks, str(late)])
    """
    *named, text = jobs.ranks(2, body)[0]
    assert named == [[0], [1]]
    assert "set-up of spare failed" in text
