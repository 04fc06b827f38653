"""Reads this process's place in its job from the environment that the launcher left."""

from __future__ import annotations

import errno
import multiprocessing
import os
import re
import secrets
import socket
from pathlib import Path
from typing import NamedTuple

from .._contracts.errors import PeerLostError, UnsupportedError
from .._contracts.network import Rendezvous
from .._system.interrupts import ignoring, is_interrupt
from . import ancestry
from .nesting import innermost_launcher, is_set_alike
from .variables import MPICH, PADDLE, SRUN, TORCHRUN, UNICOMM, Launcher, number, text

#: The family of the processes that their launcher's variables suffice to tell from other jobs'.
_LAUNCHED = 0


class Job(NamedTuple):
    #: Equal for the ranks of one job on a host.
    key: str
    rank: int
    size: int
    #: None if the launcher does not say.
    spans_hosts: bool | None = False
    rendezvous: Rendezvous | None = None
    #: The file in which `unicomm run` lists the ranks that have ended.
    ended: str | None = None
    #: They tell apart jobs with one key, such as two spawned ones with a default port: a rank has
    #: one in common with its rank 0. A family is a process and its children, named by its id.
    families: tuple[int, ...] = ()

    def poll(self, missing: list[int], waited: float) -> None:
        """Raises if `unicomm run` has seen a rank end. Only it knows of one that never joined."""
        if self.ended:
            with ignoring(OSError, IndexError):
                first = int(Path(self.ended).read_text().split()[0])
                raise PeerLostError(f"rank {first} exited before the group was set up", [first])


def find_job() -> Job:
    launcher = innermost_launcher()
    return _read(launcher) if launcher else Job(secrets.token_hex(16), 0, 1)


def job_rank(otherwise: int) -> int:
    """This process's number in its launcher's job, if it is in one of several ranks."""
    with ignoring(UnsupportedError, ValueError):
        if (launcher := innermost_launcher()) and number(launcher.size) > 1:
            return number(launcher.rank)
    return otherwise


def _read(launcher: Launcher) -> Job:
    rank, size = number(launcher.rank), number(launcher.size)
    if not 0 <= rank < size:
        raise ValueError(f"init: {launcher.rank}={rank} is not a rank of {launcher.size}={size}")
    identity = [text(name) for name in launcher.identity]
    if launcher is MPICH:
        identity.append(_process_manager())
    where = _rendezvous(launcher, rank, size)
    spans_hosts = _spans_hosts(launcher, size, where)
    if spans_hosts and where is None:
        raise UnsupportedError(
            f"init: the job's {size} ranks span several hosts; set MASTER_ADDR and MASTER_PORT"
        )
    ended = text("UNICOMM_ENDED") if launcher is UNICOMM else None
    is_named = any(identity) or (launcher is TORCHRUN and bool(text("MASTER_ADDR")))
    key, families = repr([launcher.rank, *identity]), _families(launcher, is_named)
    return Job(key, rank, size, spans_hosts, where, ended, families)


def _families(launcher: Launcher, is_named: bool) -> tuple[int, ...]:
    own, parent = os.getpid(), multiprocessing.parent_process()  # a rank may have started the rest
    if parent is None or parent.pid is None:
        return own, _LAUNCHED if is_named else os.getppid()
    if is_named and is_set_alike(launcher, ancestry.first_environment(parent.pid)):
        return own, parent.pid, _LAUNCHED  # it works in the place of a rank that was launched
    return own, parent.pid


def _spans_hosts(launcher: Launcher, size: int, where: Rendezvous | None) -> bool | None:
    if text(launcher.local_size):
        return number(launcher.local_size) != size
    if launcher is TORCHRUN:
        return None if where else False
    if launcher is PADDLE and where and (endpoints := text("PADDLE_TRAINER_ENDPOINTS")):
        return len({each.rpartition(":")[0].strip() for each in endpoints.split(",")}) > 1
    return text("SLURM_STEP_NUM_NODES") not in ("", "1")


def _rendezvous(launcher: Launcher, rank: int, size: int) -> Rendezvous | None:
    kind = launcher.meeting
    if kind == "mpi" or (launcher is SRUN and text("PMIX_RANK")):
        return Rendezvous("mpi", rank, size, "", 0)
    if kind == "paddle":  # where Paddle's own store is
        master = text("PADDLE_MASTER") or text("PADDLE_TRAINER_ENDPOINTS")
        host, _, port = master.split(",")[0].strip().rpartition(":")
        return Rendezvous(kind, rank, size, host, int(port)) if port.isdecimal() else None
    is_another_jobs = launcher is SRUN and TORCHRUN.is_marked
    host = "" if is_another_jobs else text("MASTER_ADDR")
    nodes = text("SLURM_STEP_NODELIST") if launcher is SRUN else ""
    # The first of `gpu[08-11,20],cpu3` is gpu08.
    host = host or re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]
    if host and text("MASTER_PORT") and not is_another_jobs:
        return Rendezvous(kind, rank, size, host, number("MASTER_PORT"))
    if nodes:
        step = number("SLURM_JOB_ID") * 97 + number("SLURM_STEP_ID")
        return Rendezvous(kind, rank, size, host, 20000 + step % 10000)
    return None


def _process_manager() -> str:
    """MPICH names no job, but its ranks hold a socket that one process of that job created."""
    if text("PMI_FD"):
        try:
            with socket.fromfd(number("PMI_FD"), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
                return pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12).hex()
        except OSError as error:
            # A wrapper may have closed it. Any other error would give this rank a key of its own.
            if is_interrupt(error) or error.errno not in (errno.EBADF, errno.ENOTSOCK):
                raise
    return ""
