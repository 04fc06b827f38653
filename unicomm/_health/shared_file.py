"""The anonymous file that the ranks of a host share. It works after the group has failed, too."""

from __future__ import annotations

import fcntl
import json
import mmap
import os
from typing import Any

from .._discovery.host_sockets import HostSockets
from .._system.interrupts import ignoring
from .._system.native import CallLog


class SharedFile:
    """It holds the call log, then records that ranks append. Its locks show who is alive."""

    def __init__(self, sockets: HostSockets) -> None:
        """Collective among the ranks of this host."""
        #: By rank on this host: its page in the call log.
        self.pages = {rank: page for page, rank in enumerate(sockets.names)}
        self._log_bytes = CallLog.nbytes(sockets.size)
        self._descriptor = sockets.share_file(self._log_bytes)
        try:
            memory = mmap.mmap(self._descriptor, self._log_bytes)
            self.call_log = CallLog(memory, sockets.rank, sockets.size)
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

    def append(self, record: object) -> None:
        """Adds a JSON value. All ranks see the records in one order."""
        line = f"\n{json.dumps(record)}\n".encode()
        os.pwritev(self._descriptor, [line], -1, os.RWF_APPEND)

    def records(self) -> list[Any]:
        length = os.fstat(self._descriptor).st_size - self._log_bytes
        text = os.pread(self._descriptor, length, self._log_bytes)
        return [json.loads(line) for line in text.split(b"\n")[:-1] if line]

    def close(self) -> None:
        self.call_log.close()
        os.close(self._descriptor)
