"""Reads this process's place in its job from the environment that the launcher left."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import secrets
import socket
from pathlib import Path
from typing import NamedTuple

from .._contracts.errors import PeerLostError, UnsupportedError
from .._contracts.network import Rendezvous


class Job(NamedTuple):
    #: Equal for the ranks of one job on a host, and for no two jobs that run there together.
    key: str
    rank: int
    size: int
    #: None if the launcher does not say.
    spans_hosts: bool | None = False
    rendezvous: Rendezvous | None = None
    #: The file in which `unicomm run` lists the ranks that have ended.
    ended: str | None = None

    def poll(self) -> None:
        """Raises if `unicomm run` has seen a rank end. Only it knows of one that never joined."""
        if self.ended:
            with contextlib.suppress(OSError, IndexError):
                first = int(Path(self.ended).read_text().split()[0])
                raise PeerLostError(f"rank {first} exited before the group was set up", [first])


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_size: str
    identity: tuple[str, ...]
    #: The kind of rendezvous between hosts.
    meeting: str = "torch"


# Innermost first: torchrun under srun sets both sets of variables.
_LAUNCHERS = (
    _Launcher("UNICOMM_RANK", "UNICOMM_SIZE", "UNICOMM_SIZE", ("UNICOMM_JOB",)),
    _Launcher(
        "PADDLE_TRAINER_ID",
        "PADDLE_TRAINERS_NUM",
        "PADDLE_LOCAL_SIZE",
        ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"),
        "paddle",
    ),
    _Launcher(
        "RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_orte_precondition_transports"),
        "mpi",
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_PORT", "PMI_JOBID"), "mpi"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


def find_job() -> Job:
    for launcher in _LAUNCHERS:
        if launcher.rank in os.environ and launcher.size in os.environ:
            return _read(launcher)
    return Job(secrets.token_hex(16), 0, 1)


def _read(launcher: _Launcher) -> Job:
    rank, size = _number(launcher.rank), _number(launcher.size)
    if not 0 <= rank < size:
        raise ValueError(f"init: {launcher.rank}={rank} is not a rank of {launcher.size}={size}")
    identity = [os.environ.get(name, "") for name in launcher.identity]
    if launcher.rank == "PMI_RANK":
        identity.append(_process_manager())
    if parent := multiprocessing.parent_process():  # spawned jobs often share a default port
        identity.append(str(parent.pid))
    if not any(identity):
        identity.append(str(os.getppid()))
    where = _rendezvous(launcher, rank, size)
    spans_hosts = _spans_hosts(launcher, size, where)
    if spans_hosts and where is None:
        raise UnsupportedError(
            f"init: the job's {size} ranks span several hosts; set MASTER_ADDR and MASTER_PORT"
        )
    ended = os.environ.get("UNICOMM_ENDED") if launcher.rank == "UNICOMM_RANK" else None
    return Job(repr([launcher.rank, *identity]), rank, size, spans_hosts, where, ended)


def _spans_hosts(launcher: _Launcher, size: int, where: Rendezvous | None) -> bool | None:
    if launcher.local_size in os.environ:
        return _number(launcher.local_size) != size
    if os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1" and launcher.rank != "RANK":
        return True
    if launcher.rank == "SLURM_PROCID" or where is None or where.kind == "mpi":
        return False
    if launcher.meeting == "paddle":
        endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        return len({endpoint.rpartition(":")[0] for endpoint in endpoints}) > 1
    return False if re.fullmatch(r"localhost|::1|127\.[\d.]+", where.host) else None


def _rendezvous(launcher: _Launcher, rank: int, size: int) -> Rendezvous | None:
    kind, variables = launcher.meeting, os.environ
    under_srun = launcher.rank == "SLURM_PROCID"
    if kind == "mpi" or (under_srun and "PMIX_RANK" in variables):
        return Rendezvous("mpi", rank, size, "", 0)
    if variables.get("MASTER_ADDR") and variables.get("MASTER_PORT") and kind == "torch":
        return Rendezvous(kind, rank, size, variables["MASTER_ADDR"], _number("MASTER_PORT"))
    if kind == "paddle":  # where Paddle's own store is
        master = variables.get("PADDLE_MASTER") or variables.get("PADDLE_TRAINER_ENDPOINTS", "")
        host, _, port = master.split(",")[0].rpartition(":")
        return Rendezvous(kind, rank, size, host, int(port)) if port.isdecimal() else None
    if under_srun and "SLURM_STEP_NODELIST" in variables:
        # The first of `gpu[08-11,20],cpu3` is gpu08.
        firsts = re.sub(r"\[(\d+)[^]]*]", r"\1", variables["SLURM_STEP_NODELIST"])
        step = _number("SLURM_JOB_ID") * 97 + _number("SLURM_STEP_ID")
        return Rendezvous(kind, rank, size, firsts.split(",")[0], 20000 + step % 10000)
    return None


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"init: {name} must be an integer, not {os.environ[name]!r}") from None


def _process_manager() -> str:
    """MPICH names no job, but its ranks hold a socket that one process of that job created."""
    with (
        contextlib.suppress(KeyError, OSError),
        socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi,
    ):
        return pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12).hex()
    return ""
