"""Work that fails or never ends on the device, and communicators that cannot be made."""

import os
import time
from unittest import mock

import numpy as np
import pytest
from stand_in import cann
from stand_in.counting import fused_ops, variables

import unicomm as uc
from jobs import wait_until
from unicomm._conformance.cases import model_shapes

pytestmark = [pytest.mark.fails_group, pytest.mark.sizes(2), pytest.mark.frameworks("torch")]


def communicator(planner):
    return planner.connections["hccl"][0]


def ones(me):
    return me.tensor(np.ones(3, np.float32))


@pytest.mark.chip("950DT")
def test_failed_work_fails_the_group_where_hccl_reports_no_error(me):
    x, group = ones(me), me.group
    uc.all_reduce(x, group=group)
    group.check()
    me.exact.barrier()
    cann().StandInCut(communicator(group._owner.planner).name().encode())
    uc.all_reduce(x, group=group)
    me.exact.barrier()
    for call in (group.check, group.check, group.barrier):
        with pytest.raises(uc.CommError, match="aclrtSynchronizeStream returned 507018"):
            call()


@pytest.mark.sizes(3)
def test_a_send_that_is_never_received_times_out_and_names_its_receiver(me):
    x, group = ones(me), me.group
    uc.all_reduce(x, group=group)  # `check` then waits for the whole group's stream first
    if me.rank:
        uc.send(x, 2, group=group) if me.rank == 1 else uc.recv(x, 1, group=group)
    group.check()
    me.exact.barrier()
    if me.rank == 1:
        name = communicator(group._owner.pair_planner(2)).name().encode()
        uc.send(x, 2, group=group)
        group._owner.apply_settings(0.1, False)
        with pytest.raises(uc.CommTimeoutError) as caught:
            group.check()
        cann().StandInCut(name)
        assert list(caught.value.ranks) == [2]
    me.exact.barrier()


def test_a_started_receive_times_out_only_once_someone_waits(me):
    x, group = ones(me), me.group
    uc.recv(x, 0, group=group) if me.rank else uc.send(x, 1, group=group)
    group.check()
    me.exact.barrier()
    if me.rank == 1:
        name = communicator(group._owner.pair_planner(0)).name().encode()
        work, monitor = uc.start(uc.recv, x, 0, group=group), group._owner.monitor
        group._owner.apply_settings(0.1, False)
        time.sleep(0.5)
        monitor.check()
        work.wait()
        with pytest.raises(uc.CommTimeoutError):
            wait_until(monitor.check)
        cann().StandInCut(name)
    me.exact.barrier()


@pytest.mark.sizes(3)
def test_a_rank_may_be_later_than_hccls_own_timeout_for_links(me):
    """Each call here is the first of its op, algorithm or direction."""
    x, large, group = ones(me), me.tensor(np.ones(150_000, np.float32)), me.group
    uc.all_reduce(x, group=group)
    if me.rank:
        uc.send(x, 2, group=group) if me.rank == 1 else uc.recv(x, 1, group=group)
    calls = (
        lambda: uc.all_reduce(large, group=group).sum() == 3 * len(large),
        lambda: uc.all_gather(x, group=group).sum() == 9,
        lambda: uc.all_reduce(x, op="avg", group=group).sum() == 3,
        lambda: me.rank != 1 or uc.recv(x * 0, 2, group=group).sum() == 3,
    )
    with variables(HCCL_CONNECT_TIMEOUT="1"):
        for call in calls:
            if me.rank == 2:
                time.sleep(1.2)
            assert call()
        if me.rank == 2:
            uc.send(x, 1, group=group)
    group.check()


def test_a_rank_that_goes_while_links_are_made_does_not_hold_the_host(me):
    uc.all_reduce(ones(me), group=me.group)
    gone = mock.patch("unicomm_ascend._linking.in_thread", side_effect=ZeroDivisionError)
    if me.rank:
        with gone, pytest.raises(ZeroDivisionError):
            uc.all_gather(ones(me), group=me.group)
    else:
        with pytest.raises(uc.CommError) as caught:
            uc.all_gather(ones(me), group=me.group)
        assert list(caught.value.ranks) == [1]
    cann().StandInGiveUp()


def test_all_ranks_learn_at_once_that_one_cannot_join(me):
    refused = pytest.raises(uc.UnsupportedError, match=r"returned 24 .*\(rank 1\)")
    failing = variables(**{"STAND_IN_FAILS_INIT": "1"} if me.rank else {})
    with me.group.split(0) as group, failing, refused:
        uc.all_reduce(ones(me), group=group)
    cann().StandInGiveUp()


def test_a_refused_communicator_for_experts_is_asked_for_once(me):
    uc.all_reduce(ones(me), group=me.group)
    before = cann().StandInCount(b"failed init")
    with variables(STAND_IN_FAILS_INIT="1"), fused_ops():
        for _ in range(3):
            model_shapes.moe(me, "bfloat16")
    # A rank may hear of its peer's refusal before it has met its own.
    tries = me.group._owner.planner.peers.gather(cann().StandInCount(b"failed init") - before)
    assert max(tries) == 1


def test_a_forked_child_leaves_the_communicator_alone_when_it_exits(me):
    uc.all_reduce(ones(me), group=me.group)
    connection = communicator(me.group._owner.planner)
    with mock.patch("os.getpid", return_value=os.getpid() + 1):
        connection._finish()
    me.assert_same(uc.all_reduce(ones(me), group=me.group), np.full(3, 2, np.float32))


def test_an_exchange_of_several_tensors(me):
    x = me.each([2, 3])
    for found in uc.all_to_all((me.mine(x), me.mine(x)), group=me.group):
        me.assert_same(found, np.stack([part[me.rank] for part in x]))
