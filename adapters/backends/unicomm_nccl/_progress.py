"""Notices an NCCL call that does not end, for which NCCL has no timeout of its own."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from _unicomm_shared.gpu.driver import Gpu
from _unicomm_shared.gpu.streams import Mark
from unicomm.plugin import awake_seconds, wait_until

Kind = Literal["collective", "send", "recv"]

#: Connecting takes seconds even when every rank is there.
MIN_CONNECT_SECONDS = 120.0
_LOOK_SECONDS = 0.05
_SPARE_MARKS = 4096
_STALLED_SECONDS = 0.5


@dataclass(eq=False)
class Pending:
    kind: Kind
    is_awaited: Callable[[], bool]
    #: None in a capture, where no work runs.
    start: Mark | None
    #: None until it is queued: NCCL may first have to connect.
    end: Mark | None = None
    is_queued: bool = False

    def has_started(self) -> bool:
        return self.start is None or not self.start.is_pending()

    def has_ended(self) -> bool:
        return self.is_queued and (self.end is None or not self.end.is_pending())


class Progress:
    """Times the oldest unfinished call, once the device has come to it and someone waits.

    It has a thread of its own, because asking about an event can block in the driver for as long
    as a call is stuck. The group's watchdog must stay free to abort that call.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pending: deque[Pending] = deque()
        #: The call that is being timed, whether it was queued by then, and since when.
        self._timed: tuple[Pending, bool, float] | None = None
        #: The receive that the device is in, if nobody waits for it.
        self._open: Pending | None = None
        #: Those of calls that have ended.
        self._spare_marks: deque[Mark] = deque(maxlen=_SPARE_MARKS)
        self._is_open = True
        threading.Thread(target=self._watch, name="unicomm-nccl-progress", daemon=True).start()

    def begin(
        self, kind: Kind, is_awaited: Callable[[], bool], stream: int, is_captured: bool
    ) -> Pending:
        """Before NCCL gets the call. This and `queued` need the device current."""
        call = Pending(kind, is_awaited, None if is_captured else self._mark(stream))
        self._pending.append(call)
        return call

    def queued(self, call: Pending, stream: int) -> None:
        call.end = call.start and self._mark(stream)
        call.is_queued = True

    def await_all(self) -> None:
        for call in [*self._pending]:
            call.is_awaited = lambda: True

    def is_left_open(self, poll: Callable[[], None]) -> bool:
        """Waits for the receives that nobody waits for. True if one has no message coming."""

        def has_ended() -> bool:
            poll()
            return all(call.is_awaited() for call in [*self._pending])

        while not wait_until(has_ended, _STALLED_SECONDS):
            if (oldest := self._open) and not wait_until(
                lambda: self._open is not oldest, _STALLED_SECONDS
            ):
                return True
        return False

    def overdue(self, timeout: float) -> Kind | None:
        if (timed := self._timed) is None:
            return None
        call, was_queued, since = timed
        if call.is_queued != was_queued:
            return None  # the time so far went into connecting
        # The group notices a rank that is late for a collective, but not one for a message.
        if not was_queued and call.kind == "collective":
            timeout = max(timeout, MIN_CONNECT_SECONDS)
        return call.kind if awake_seconds(time.monotonic() - since) > timeout else None

    def since(self) -> tuple[float | None, bool]:
        """When the device came to the call that it is in, and whether NCCL is still connecting.

        It connects in the first collective of each algorithm, and waits there for a late rank.
        """
        if (timed := self._timed) is None:
            return None, False
        call, was_queued, since = timed
        return since if was_queued or call.kind == "collective" else None, not was_queued

    def close(self) -> None:
        self._is_open = False

    def _watch(self) -> None:
        with self._gpu:
            while self._is_open:
                self.look()
                time.sleep(_LOOK_SECONDS)
            self._pending.clear()
            self._spare_marks = deque()

    def look(self) -> None:
        while self._pending:
            call = self._pending[0]
            # Timed before the driver is asked, in case it gives no answer.
            if stands_open := self._stands_open(call):
                self._timed = None
            elif self._timed is None or self._timed[:2] != (call, call.is_queued):
                self._timed = call, call.is_queued, time.monotonic()
            if not call.has_ended():
                if not call.has_started():
                    self._timed, stands_open = None, False
                self._open = call if stands_open else None
                return
            self._timed = self._open = None
            self._pending.popleft()
            if call.start and call.end:
                self._spare_marks += call.start, call.end

    def _mark(self, stream: int) -> Mark:
        """With the communicator's lock, so no other thread takes the last."""
        return self._spare_marks.pop().move(stream) if self._spare_marks else Mark(stream)

    def _stands_open(self, oldest: Pending) -> bool:
        """Whoever waits for a later call waits for this one, as does a host that queues one."""
        if oldest.is_awaited():
            return False
        return all(call.is_queued and not call.is_awaited() for call in [*self._pending])
