"""What a rank has asked of the stand-in."""

import collections
import contextlib
import os
from unittest import mock

from unicomm.plugin import Peers

from . import cann, kernels

_HCCL = ("AllReduce", "ReduceScatter", "AllGather", "Broadcast", "AlltoAllV", "Send", "Recv")


def _hccl_calls():
    return collections.Counter(
        {name: cann().StandInCount(f"Hccl{name}".encode()) for name in _HCCL}
    )


@contextlib.contextmanager
def hccl_calls(*names):
    """The block must call exactly these functions, as often as it likes."""
    before = _hccl_calls()
    yield
    assert {*(_hccl_calls() - before)} == {*names}, _hccl_calls() - before


@contextlib.contextmanager
def fused_ops(**counts):
    """The block must run exactly so many of each of the vendor's ops."""
    before = kernels.calls.copy()
    yield
    assert kernels.calls - before == +collections.Counter(counts), kernels.calls - before


@contextlib.contextmanager
def torch_ops():
    """Gives a Counter, which afterwards holds the block's "ops" and what `aten.costly` counts."""
    from .aten import costly, launched

    found, before, ops = collections.Counter(), costly.copy(), launched.total()
    yield found
    found.update(costly - before, ops=launched.total() - ops)


def host_meetings():
    """Gives a mock, which counts the times that this rank's host waits for all its peers."""
    return mock.patch.object(Peers, "gather", autospec=True, side_effect=Peers.gather)


def communicators():
    return cann().StandInCount(None)


def variables(**values):
    return mock.patch.dict(os.environ, values)
