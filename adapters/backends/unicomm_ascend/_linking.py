"""HCCL links the ranks inside the first call of each op and algorithm.

That call holds the host until the peers make it, under HCCL's timeout and not the group's, and
also if they have died. So the hosts meet first, and another thread makes the call.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import Thread

from unicomm.plugin import Outcome, Peers

from . import _cann

TICK_SECONDS = 0.02
#: HCCL chooses an algorithm by size, and does not say where it changes. Below this it never does.
_SMALL_BYTES = 32 << 10
_SMALL_PAGES = 2  # aclrtMemMallocPolicy


def size_class(nbytes: int) -> int:
    return (max(nbytes, _SMALL_BYTES) - 1).bit_length()


def in_thread(work: Callable[[], None]) -> Outcome[_cann.CannError | None]:
    outcome: Outcome[_cann.CannError | None] = Outcome()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except _cann.CannError as error:
            outcome.set_result(error)

    Thread(target=run, name="unicomm-hccl", daemon=True).start()
    return outcome


def first_call(peers: Peers, context: int, launch: Callable[[], None]) -> None:
    """Once the hosts have met."""

    def work() -> None:
        _cann.call("aclrtSetCurrentContext", context)
        launch()

    outcome = in_thread(work)
    while not outcome.wait(TICK_SECONDS):
        peers.check()
    if error := outcome.result():
        raise error


def link_pair(comm: int, rank: int) -> None:
    """A byte each way, while both hosts are here. They will not meet again for a message."""
    stream = _cann.handle("aclrtCreateStream")
    byte = _cann.handle("aclrtMalloc", 1, _SMALL_PAGES)
    for function in ("HcclRecv", "HcclSend") if rank else ("HcclSend", "HcclRecv"):
        _cann.call(function, byte, 1, _cann.BYTE, 1 - rank, comm, stream)
    _cann.call("aclrtSynchronizeStream", stream)
    _cann.call("aclrtFree", byte)
    _cann.call("aclrtDestroyStream", stream)
