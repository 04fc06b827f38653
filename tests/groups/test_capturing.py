"""`Group.capturing` as a call of the group. tests/gpu has what it does to graphs."""

import os

import numpy as np
import pytest

import unicomm as uc

pytestmark = [pytest.mark.frameworks("numpy"), pytest.mark.cpu_only]


@pytest.mark.sizes(2)
def test_connections_register_once_it_ends(me):
    with me.group.split(0) as group:
        planner, seen = group._owner.planner, []
        with group.capturing():
            assert uc.all_reduce(np.ones(1), group=group) == 2
            planner.connections["shm"][0].register_graphs = lambda: seen.append("registered")
            seen.append(planner.peers.notes_graphs)
        assert [*seen, planner.peers.notes_graphs] == [True, "registered", False]


@pytest.mark.sizes(2)
@pytest.mark.fails_group
def test_a_rank_whose_capture_fails_is_named(me):
    expected = (ZeroDivisionError, None) if me.rank else (uc.MismatchError, "rank 1.*capturing")
    with pytest.raises(expected[0], match=expected[1]), me.group.capturing():
        assert 1 / (1 - me.rank)


@pytest.mark.sizes(3)
def test_any_rank_can_share_a_descriptor(me):
    peers = me.group._owner.planner.peers
    for owner in range(me.size):
        with open(os.memfd_create("test"), "wb", buffering=0) as own:
            own.write(f"of rank {me.rank}".encode())
            copy = peers.share_descriptor(owner, own.fileno() if owner == me.rank else None)
        with open(copy, "rb"):
            assert os.pread(copy, 99, 0) == f"of rank {owner}".encode()
