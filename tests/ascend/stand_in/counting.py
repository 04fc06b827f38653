"""What a rank has asked of the stand-in."""

import collections
import contextlib
import os
from unittest import mock

from . import cann, kernels

_HCCL = ("AllReduce", "ReduceScatter", "AllGather", "Broadcast", "BatchSendRecv", "Send", "Recv")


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


def communicators():
    return cann().StandInCount(None)


def variables(**values):
    return mock.patch.dict(os.environ, values)
