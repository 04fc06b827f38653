"""For a job whose MASTER_ADDR is a loopback address, and that does not say where its ranks are.

Nearly always they are all on this host, and need no store. But some platforms tell rank 0 that the
master is "localhost" and give the other hosts its name. So the ranks wait for each other on this
host, and rank 0, if it is kept waiting, opens the store and looks out for a rank that comes there.
"""

from __future__ import annotations

import re
import socket
import threading
from collections.abc import Callable

from .._contracts.errors import CommError, UnsupportedError
from .._contracts.network import Network
from .._system.interrupts import ignoring
from .._system.worker import Worker
from .launchers import Job
from .listeners import dial, listen
from .roll_call import KNOCK, POLL_SECONDS

#: Opening the store may mean importing a framework, which a job that starts briskly is spared.
_PATIENCE_SECONDS = 2.0


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|::1|127\.[\d.]+", host))


class Lookout:
    def __init__(self, job: Job, open_store: Callable[[], Network]) -> None:
        self._job, self._open_store = job, open_store
        self._key = f"{job.key}/at the store"
        self._worker: Worker | None = None
        self._knocked, self._over = threading.Event(), threading.Event()
        #: Rank 0 listens on it to tell the ranks of this host, even late ones, to go to the store.
        self._signpost: socket.socket | None = None
        self._has_moved = False

    def poll(self, missing: list[int], waited: float) -> None:
        """For the wait on this host, which it ends with CommError once the meeting has moved."""
        if self._job.rank == 0 and not self._worker:
            if waited > _PATIENCE_SECONDS:
                self._watch_store()
        elif self.has_moved():
            raise CommError("the job meets at its store")

    def has_moved(self) -> bool:
        job = self._job
        if self._has_moved:
            return True
        if job.rank == 0 and self._knocked.is_set():
            self._signpost, self._has_moved = listen(self._key, job.families, job.size), True
        elif job.rank != 0 and (channel := dial(self._key, job.families)):
            channel.close()
            self._has_moved = True
        return self._has_moved

    def close(self) -> None:
        self._over.set()
        if self._worker:
            self._worker.close(1)
        if self._signpost:
            self._signpost.close()

    def _watch_store(self) -> None:
        def watch(network: Network) -> None:
            # If another job has the port, this raises, and the ranks go on waiting on this host.
            while not self._over.wait(POLL_SECONDS):
                if network.read(KNOCK):
                    return self._knocked.set()

        self._worker = Worker()
        with ignoring(UnsupportedError):  # without the framework, no rank could come that way
            network = self._open_store()
            self._worker.submit(lambda: watch(network))
