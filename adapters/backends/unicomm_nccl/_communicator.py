"""A group's connection through NCCL."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from nccl.bindings import nccl

from _unicomm_shared.gpu.streams import StreamConnection, capture_of
from _unicomm_shared.unnamed_waits import UnnamedWaits
from unicomm import CommError
from unicomm.plugin import Device, Peers, awake_seconds

from ._grouping import NativeCall, as_one_group
from ._handle import IN_PROGRESS, SUCCESS, Handle
from ._progress import MIN_CONNECT_SECONDS, Kind, Pending, Progress
from ._replays import Extent, Replays

_SPIN_SECONDS = 0.001
_TICK_SECONDS = 0.002
_HINTS: dict[Kind, str] = {
    "collective": "NCCL's collective has begun on the device of rank {rank}, and has not ended.",
    "send": "A send of rank {rank} is still waiting. On a device a send waits for its recv, "
    "so two ranks must not both send first.",
    "recv": "A recv of rank {rank} is still waiting for its send.",
}


def group_of(transfers: list[NativeCall]) -> Callable[[], object]:
    """A function that makes the transfers as one NCCL group."""
    return partial(as_one_group, nccl.group_start, transfers, nccl.group_end)


class Message(NamedTuple):
    communicator: Communicator
    transfer: NativeCall
    stream: int
    kind: Kind
    results: Sequence[Extent] = ()


class Communicator(StreamConnection):
    def __init__(self, peers: Peers, device: Device) -> None:
        super().__init__(peers, device)
        self._waits = UnnamedWaits(peers)
        self._error: CommError | None = None
        #: NCCL refuses a call until it has queued the last, and a send and a recv may be on two
        #: threads. An abort does not wait for this lock.
        self._queueing = threading.RLock()
        self._replays = Replays(self.gpu)
        mine = bytes(nccl.get_unique_id()).hex() if peers.rank == 0 else None
        identity = bytearray.fromhex(peers.gather(mine)[0])
        self._handle = Handle(self.gpu, peers.size, peers.rank, identity)
        try:
            peers.agree(self._joining_problem())
        except BaseException:
            self._handle.abort()
            raise
        #: The argument of the functions that are given to `queue`.
        self.comm = self._handle.comm
        self._progress = Progress(self.gpu)

    def queue(
        self,
        function: Callable[[], object],
        stream: int,
        kind: Kind = "collective",
        results: Sequence[Extent] = (),
    ) -> None:
        """Makes an NCCL call, or one group of them. It is on the stream when this returns.

        `results` are what it writes, which a replay spoils if the group has failed.
        """
        with self._queueing, self.gpu:
            call = self._begin(kind, stream)
            self._call(function)
            self._finish(call, stream, results)

    @staticmethod
    def queue_as_one_group(messages: list[Message]) -> None:
        """The same for the messages of several communicators."""
        communicators = [*dict.fromkeys(message.communicator for message in messages)]
        group = group_of([message.transfer for message in messages])
        for communicator in communicators:
            group = partial(communicator._call, group)

        def queue(unlocked: list[Communicator]) -> None:
            if unlocked:  # by recursion, as Ctrl-C could leave an ExitStack with a lock held
                with unlocked[0]._queueing:
                    return queue(unlocked[1:])
            calls = [each.communicator._begin(each.kind, each.stream) for each in messages]
            group()
            for message, call in zip(messages, calls, strict=True):
                message.communicator._finish(call, message.stream, message.results)

        with communicators[0].gpu:
            queue(communicators)

    def fault(self) -> CommError | None:
        state = self._handle.state()
        if state is None:
            return self._error
        if state not in (SUCCESS, IN_PROGRESS):
            return self._failure(nccl.get_error_string(state))
        return self._error or self._timeout()

    def synchronize(self) -> None:
        if self.peers.is_closing and self._progress.is_left_open(self.peers.check):
            self.abort()
        self._progress.await_all()
        super().synchronize()

    def abort(self) -> None:
        self._replays.spoil()
        self._handle.abort()
        self._progress.close()

    def close(self) -> None:
        self._progress.close()
        self._handle.close(self.peers.timeout)

    def _joining_problem(self) -> str | None:
        try:
            state = self._settled_state(max(self.peers.timeout, MIN_CONNECT_SECONDS))
            cause = None if state == SUCCESS else nccl.get_error_string(state)
        except nccl.NCCLError as error:
            cause = str(error)
        return cause and f"NCCL could not connect: {cause}; NCCL_DEBUG=WARN says why"

    def _begin(self, kind: Kind, stream: int) -> Pending:
        is_captured = capture_of(stream) is not None
        self._handle.is_in_graph |= is_captured
        if is_captured:
            self._replays.enter(kind, stream)
        return self._progress.begin(kind, self.peers.awaited(), stream, is_captured)

    def _call(self, function: Callable[[], object]) -> None:
        try:
            self._handle.call(function)
        except nccl.NCCLError as error:
            self._error = self._failure(error)
            raise self._cause() from error
        except CommError:
            self.peers.check()  # it has the reason for the abort
            raise

    def _finish(self, call: Pending, stream: int, results: Sequence[Extent]) -> None:
        if not self._handle.has_queued() and self._settled_state() != SUCCESS:
            raise self._cause()
        self._progress.queued(call, stream)
        if call.start is None:
            self._replays.leave(call.kind, stream, results)

    def _cause(self) -> CommError:
        self.peers.check()  # it meets the fault, and names a lost rank if that is the cause
        return self.fault() or CommError("NCCL has been aborted")

    def _settled_state(self, seconds: float = math.inf) -> int | None:
        """Waits for NCCL's thread to finish the latest call."""
        start = time.monotonic()
        while (state := self._handle.state()) == IN_PROGRESS:
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                self.peers.check()
                if awake_seconds(waited) > seconds:
                    raise self.peers.timeout_error(self._waits.others)
                time.sleep(min(waited / 10, _TICK_SECONDS))
        return state

    def _timeout(self) -> CommError | None:
        kind = self._progress.overdue(self.peers.timeout)
        if (replayed := self._replays.stuck()) and awake_seconds(
            time.monotonic() - replayed[1]
        ) > self.peers.timeout:
            kind = replayed[0]
        if kind is None:
            since, is_connecting = (replayed[1], False) if replayed else self._progress.since()
            self._waits.note(since, is_connecting)
            return None
        error = self.peers.timeout_error(self._waits.others)
        hint = _HINTS[kind].format(rank=self.peers.names[self.peers.rank])
        return type(error)(f"{error}\n{hint}", error.ranks)

    def _failure(self, cause: object) -> CommError:
        return CommError(f"NCCL failed on rank {self.peers.names[self.peers.rank]}: {cause}")
