"""How many threads a rank may use, and whose they are. kernels/cpu/threads.h runs them."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from pathlib import Path
from typing import Any

from unicomm.plugin import Framework, Peers, reraise_interrupt

from . import _engine

#: In the order of Threads::OpenMp.
_FUNCTIONS = ("GOMP_parallel", "omp_get_max_threads", "omp_get_num_threads", "omp_get_thread_num")
_SYSTEM_RUNTIME = "libgomp.so.1"
#: Linux's PF_FORKNOEXEC, and the place of a process's flags among the fields after its name.
_FORKED_FLAG, _FLAGS_FIELD = 0x40, 6

#: The fewest cores that any group has left to this process.
_own_cores = len(os.sched_getaffinity(0))


def divide_cores(peers: Peers) -> None:
    """Collective. Ranks that may run on the same cores take equal shares of them."""
    global _own_cores
    mine = os.sched_getaffinity(0)
    rivals = sum(not mine.isdisjoint(cores) for cores in peers.gather([*mine]))
    _own_cores = min(_own_cores, max(len(mine) // rivals, 1))


def threads_for(framework: Framework, configured: int | None) -> Any:
    library = framework.openmp_library or (_SYSTEM_RUNTIME if configured else None)
    return _threads(library, configured or _own_cores, bool(configured))


@functools.cache
def _threads(library: str | None, most: int, may_grow: bool) -> Any:
    if most == 1 or not library or _is_forked() or not (functions := _functions(library)):
        return _engine.Threads()
    return _engine.Threads(functions, most, may_grow, threading.main_thread().ident)


os.register_at_fork(after_in_child=_threads.cache_clear)


def _is_forked() -> bool:
    """GNU's runtime would wait for ever for the threads of a pool that the parent had started.

    Only the kernel knows of a fork that came before this module's import.
    """
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    return bool(int(fields[_FLAGS_FIELD]) & _FORKED_FLAG)


def _functions(library: str) -> list[int] | None:
    """Those that the library is bound to: a preloaded runtime's, or else its own."""
    for scope in (None, library):
        try:
            found = ctypes.CDLL(scope)
            return [ctypes.cast(found[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
        except (AttributeError, OSError) as error:
            reraise_interrupt(error)
    return None
