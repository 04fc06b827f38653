"""Reads this process's place in its job from the environment that the launcher left."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import secrets
import socket
from typing import NamedTuple

from ._errors import UnsupportedError


class Job(NamedTuple):
    #: Equal for the ranks of one job, and for no two jobs that run on a host together.
    key: str
    rank: int
    size: int


class _Launcher(NamedTuple):
    rank: str
    size: str
    local_size: str
    identity: tuple[str, ...]


# Innermost first: torchrun under srun sets both sets of variables.
_LAUNCHERS = (
    _Launcher("UNICOMM_RANK", "UNICOMM_SIZE", "UNICOMM_SIZE", ("UNICOMM_JOB",)),
    _Launcher(
        "PADDLE_TRAINER_ID",
        "PADDLE_TRAINERS_NUM",
        "PADDLE_LOCAL_SIZE",
        ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"),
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
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_PORT", "PMI_JOBID")),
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
    if launcher.local_size in os.environ:
        spans_hosts = _number(launcher.local_size) != size
    else:
        spans_hosts = os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
    if spans_hosts:
        raise UnsupportedError(
            f"init: the job's {size} ranks span several hosts, and a group must be on one. "
            "Pass each host's process group to adopt instead."
        )
    identity = [os.environ.get(name, "") for name in launcher.identity]
    if launcher.rank == "PMI_RANK":
        identity.append(_process_manager())
    if parent := multiprocessing.parent_process():  # spawned jobs often share a default port
        identity.append(str(parent.pid))
    if not any(identity):
        identity.append(str(os.getppid()))
    return Job(repr([launcher.rank, *identity]), rank, size)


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
