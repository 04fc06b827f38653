"""The anonymous file that the ranks of a host share. It works after the group has failed, too."""

from __future__ import annotations

import enum
import fcntl
import json
import mmap
import os
import struct
import zlib
from typing import Any

from .._discovery.host_sockets import HostSockets
from .._system.interrupts import ignoring
from .._system.native import CallLog

_SLOT_BYTES = 128 << 10  # only the pages that are written take memory
_SLOT_HEADER = struct.Struct("<II")  # the length and the checksum
_READS = 3


class Slot(enum.IntEnum):
    """Each rank has one of each, for a value that it overwrites."""

    WAIT = 0
    DELAY = 1
    LEDGER = 2
    GATHER = 3


class SharedFile:
    """It holds the call log, the slots, then records that ranks append. Locks show who is alive."""

    def __init__(self, sockets: HostSockets) -> None:
        """Collective among the ranks of this host."""
        #: By rank on this host: its page in the call log.
        self.pages = {rank: page for page, rank in enumerate(sockets.names)}
        self._page, self._slots_at = sockets.rank, CallLog.nbytes(sockets.size)
        self._log_bytes = self._slots_at + sockets.size * len(Slot) * _SLOT_BYTES
        self._descriptor = sockets.share_file(self._log_bytes)
        try:
            memory = mmap.mmap(self._descriptor, self._log_bytes)
            self.call_log = CallLog(memory, sockets.rank, sockets.size)
            #: None once closed. Other groups' threads use it, and may meet `close`.
            self._memory: mmap.mmap | None = memory
            # A rank is alive while it holds this lock. The kernel frees it however the process
            # ends, and a forked child does not inherit it.
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, sockets.rank)
            processes = sockets.gather([os.stat("/proc/self/ns/pid").st_ino, os.getpid()])
        except BaseException:
            os.close(self._descriptor)
            raise
        mine = processes[sockets.rank]
        #: The ranks that are threads of this process.
        self.in_process = {rank for rank, page in self.pages.items() if processes[page] == mine}

    def is_alive(self, rank: int) -> bool:
        if rank in self.in_process:  # a process never meets its own locks
            return True
        with ignoring(BlockingIOError, PermissionError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, self.pages[rank])
            return False
        return True

    def own_calls(self) -> int:
        """Safe after `close`, unlike the call log."""
        memory = self._memory  # which keeps the log mapped meanwhile
        return self.call_log.calls(self._page) if memory else 0

    def post(self, slot: Slot, value: object) -> None:
        """Replaces the JSON value in this rank's slot."""
        data, at = json.dumps(value).encode(), self._slot_at(self._page, slot)
        data = _SLOT_HEADER.pack(len(data), zlib.crc32(data)) + data
        assert len(data) <= _SLOT_BYTES
        if memory := self._memory:
            memory[at : at + len(data)] = data

    def read(self, rank: int, slot: Slot) -> Any:
        """The value in a rank's slot. None if it is empty, or its writer has stopped halfway."""
        if (memory := self._memory) is None:
            return None
        at = self._slot_at(self.pages[rank], slot)
        for _ in range(_READS):
            length, checksum = _SLOT_HEADER.unpack_from(memory, at)
            first = at + _SLOT_HEADER.size
            data = memory[first : first + min(length, _SLOT_BYTES)]
            if zlib.crc32(data) == checksum:
                return json.loads(data or "null")
        return None

    def append(self, record: object) -> None:
        """Adds a JSON value. All ranks see the records in one order."""
        line = f"\n{json.dumps(record)}\n".encode()
        os.pwritev(self._descriptor, [line], -1, os.RWF_APPEND)

    def records(self) -> list[Any]:
        length = os.fstat(self._descriptor).st_size - self._log_bytes
        text = os.pread(self._descriptor, length, self._log_bytes)
        return [json.loads(line) for line in text.split(b"\n")[:-1] if line]

    def close(self) -> None:
        self._memory = None
        self.call_log.close()
        os.close(self._descriptor)

    def _slot_at(self, page: int, slot: Slot) -> int:
        return self._slots_at + (page * len(Slot) + slot) * _SLOT_BYTES
