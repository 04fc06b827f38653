"""A group as a backend sees it."""

from __future__ import annotations

import contextlib
import json
import mmap
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .._contracts.errors import CommError, UnsupportedError
from .._discovery.host_sockets import HostSockets
from .._discovery.placement import first_alike
from .._health.history import signature
from .._health.monitor import Monitor
from .._health.shared_file import Slot
from .._health.stats import Counters
from .._system.descriptors import fill_standard_streams
from .wire import Wire

#: While a started `recv` is queued on a device: whether anyone has waited for it yet.
IS_AWAITED: ContextVar[Callable[[], bool]] = ContextVar("is_awaited", default=lambda: True)
#: Of a gathered value in its slot of the host's shared file.
_MAX_POSTED_BYTES = 64 << 10


class Peers:
    """A group's ranks as a backend sees them: to set up a connection, and to watch its health.

    They may be only some ranks of the group, as a device's messages get a connection for each
    pair. Ranks count from 0 within them, so in an error of your own, call rank r `names[r]`.
    Bound each wait with `watch`, which raises the error that names a lost or late rank.
    """

    def __init__(
        self,
        sockets: HostSockets | None,
        monitor: Monitor,
        members: list[int],
        wire: Wire | None = None,
    ) -> None:
        """`sockets` joins the members on this host, and `wire` the rest. A pair needs only one."""
        self.rank, self.size = members.index(monitor.rank), len(members)
        #: By rank: the number by which errors call it. These may be only some ranks of a group.
        self.names = members
        #: By rank: the first rank on its host.
        self.hosts = first_alike([monitor.hosts[member] for member in members])
        #: Whether each rank is a thread of this process.
        self.in_process = [member in monitor.shared_file.in_process for member in members]
        #: The connections between hosts, if the group has any.
        self.wire = wire
        #: The most SMs that a kernel may hold while it waits for peers. Read it at each launch:
        #: it changes from call to call, and may differ from rank to rank.
        self.max_sms: int | None = None
        #: The most CPU threads for a call, if the user has set it. A change drops all plans.
        self.threads: int | None = None
        #: Whether these are two ranks that only `send` and `recv`.
        self.only_messages = False
        #: Whether this rank is inside `Group.capturing`.
        self.notes_graphs = False
        #: Whether the group is closing, so that nobody will wait for a `recv` that stands open.
        self.is_closing = False
        self._sockets, self._monitor = sockets, monitor
        #: By thread: how long its wait had lasted at the latest `watch`.
        self._watched: dict[int, float] = {}
        leads = self.hosts[self.rank] == self.rank
        self._partners = [members[r] for r in sorted(set(self.hosts)) if leads and r != self.rank]

    @property
    def timeout(self) -> float:
        """The group's timeout, in seconds."""
        return self._monitor.timeout

    def gather(self, value: Any) -> list[Any]:
        """Collective: every rank's JSON value."""
        sockets, wire = self._sockets, self.wire
        near = self._gather_near(sockets, value) if sockets else [json.loads(json.dumps(value))]
        if wire is None or not any(self.hosts):
            return near
        far = wire._swap(self._partners, json.dumps(near).encode(), in_call=sockets is not None)
        by_host: list[Any] = [
            [self.names.index(name), json.loads(text)] for name, text in far.items()
        ]
        if sockets:
            by_host = self._gather_near(sockets, by_host)[0]
        values = {host: iter(part) for host, part in by_host} | {self.hosts[self.rank]: iter(near)}
        return [next(values[host]) for host in self.hosts]

    def agree(self, objection: str | None) -> None:
        """Collective: raises UnsupportedError on every rank if any rank has an objection."""
        fill_standard_streams()  # every backend's connection starts here
        for name, reason in zip(self.names, self.gather(objection), strict=True):
            if reason is not None:
                raise UnsupportedError(f"{reason} (rank {name})", [name])

    def compare(self, text: str) -> None:
        """Fails the group if another rank gives another text. It waits for none.

        It counts as a call, so every rank of the whole group must make it.
        """
        if not self._monitor.call_log.enter(*signature(text), 0):
            raise self._monitor.rejection()

    def share_memory(self, nbytes: int) -> mmap.mmap:
        """Collective: zeroed memory that all ranks map and that outlives none of them."""
        with self._setting_up():
            return self._on_one_host().share_memory(nbytes)

    def share_descriptor(self, owner: int, descriptor: int | None) -> int:
        """Collective: a copy of the file descriptor that rank `owner` passes. Others pass None."""
        with self._setting_up():
            return self._on_one_host().share_descriptor(owner, descriptor)

    def watch(
        self, missing: list[int], waited: float, previous: list[int], *, is_counted: bool = False
    ) -> list[int]:
        """Call this every few milliseconds of a wait; it raises when the wait must end.

        `previous` is its result on the wait's previous tick, at first an empty list. The time
        since that tick goes to the missing ranks in `Group.stats`, unless it `is_counted` already.
        """
        if missing and not is_counted:
            before = self._watched.get(thread := threading.get_ident(), 0)
            self._watched[thread], tick = waited, waited - before if waited > before else waited
            for rank in missing:
                self._monitor.waits.add(self.names[rank], tick / len(missing))
        return self._monitor.watch([self.names[rank] for rank in missing], waited, previous)

    def count_waits(self, nanoseconds: Counters) -> None:
        """For waits that native code or a device times: `Group.stats` reads these until it closes.

        Entry r only grows, by the length of each wait in which rank r was the last to arrive.
        """
        self._monitor.waits.include(nanoseconds, self.names)

    def note_wait(
        self, missing: list[int], uncounted: float = 0, only_absent: bool = False
    ) -> None:
        """For `Connection.fault`: the device has long been waiting for some of these ranks.

        Errors in other groups then look past this rank. `uncounted` seconds go to `Group.stats`:
        with `only_absent`, to no rank that is in the call too, as when connecting takes the time.
        """
        ranks = [self.names[rank] for rank in missing]
        self._monitor.note_device_wait(ranks, uncounted, only_absent)

    def awaited(self) -> Callable[[], bool]:
        """For a call that is being queued on a device: asks whether anyone waits for it yet.

        It is false only for a started `recv`, which must not time out meanwhile.
        """
        return IS_AWAITED.get()

    def check(self) -> None:
        """Raises if the group has failed or has lost a rank."""
        self._monitor.check_peers()

    def timeout_error(self, waiting_for: list[int]) -> CommError:
        """The error to raise when a wait for these ranks has timed out."""
        return self._monitor.timeout_error([self.names[rank] for rank in waiting_for])

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Collective. Sockets that open inside it stay open until the outermost one ends.

        An error other than a refusal fails the group, and leaves them open: the peers would
        otherwise take this rank to have exited.
        """
        if (sockets := self._sockets) is None or sockets.are_kept:
            yield
            return
        sockets.are_kept = True
        try:
            yield
        except UnsupportedError:
            sockets.release()
            raise
        sockets.release()

    def _gather_near(self, sockets: HostSockets, value: Any) -> list[Any]:
        """Through the host's shared file, unless the sockets are kept: opening them takes long."""
        if sockets.are_kept:
            return sockets.gather(value)
        monitor, fits = self._monitor, len(json.dumps(value)) <= _MAX_POSTED_BYTES
        monitor.shared_file.post(Slot.GATHER, [value] if fits else None)
        monitor.barrier()
        posts = [monitor.shared_file.read(rank, Slot.GATHER) for rank in sockets.names]
        monitor.barrier()  # before any rank posts its next value
        if all(posts):
            return [value for (value,) in posts]
        with self._setting_up():
            return sockets.gather(value)

    def _on_one_host(self) -> HostSockets:
        if self._sockets is None or any(self.hosts):
            raise UnsupportedError("the ranks are on several hosts, and cannot share memory")
        return self._sockets

    def _barrier(self) -> None:
        """Among a whole group. It compares the ranks' latest calls too."""
        monitor, waits = self._monitor, self._monitor.waits
        waits.add(*monitor.barrier())
        if self.wire and any(self.hosts):
            nothing = dict.fromkeys(self._partners, ())
            self.wire.exchange(nothing, nothing, None)
            waits.add(*monitor.barrier())
            monitor.pass_on_wait()
