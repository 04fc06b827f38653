"""The environment variables by which each launcher describes a job."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from .._system.interrupts import ignoring


class Launcher(NamedTuple):
    rank: str
    size: str
    local_size: str
    #: Together they tell a job from the others on its host.
    identity: tuple[str, ...]
    #: One of these is set if the launcher itself has set the rest, and not a script or a platform.
    marks: tuple[str, ...]
    #: The kind of rendezvous between hosts.
    meeting: str = "torch"
    #: How the names of its processes that start ranks begin, if it has any on other hosts.
    daemons: tuple[str, ...] = ()

    @property
    def is_marked(self) -> bool:
        return any(map(text, self.marks))


UNICOMM = Launcher(
    "UNICOMM_RANK", "UNICOMM_SIZE", "UNICOMM_SIZE", ("UNICOMM_JOB",), ("UNICOMM_ENDED",)
)
PADDLE = Launcher(
    "PADDLE_TRAINER_ID",
    "PADDLE_TRAINERS_NUM",
    "PADDLE_LOCAL_SIZE",
    ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"),
    ("PADDLE_GLOBAL_SIZE",),
    "paddle",
)
TORCHRUN = Launcher(
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    # Not MASTER_ADDR, as ranks may have different names for one host.
    ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ("TORCHELASTIC_RUN_ID", "UNICOMM_ENDED"),  # `unicomm run` sets torchrun's variables too
)
OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_orte_precondition_transports"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "mpi",
    ("orted", "prted"),
)
MPICH = Launcher(
    "PMI_RANK",
    "PMI_SIZE",
    "MPI_LOCALNRANKS",
    ("PMI_PORT", "PMI_JOBID"),
    ("MPI_LOCALNRANKS",),  # `srun --mpi=pmi2` sets the rest
    "mpi",
    ("hydra_pmi_proxy",),
)
SRUN = Launcher(
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "",
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ("SLURM_STEP_ID",),
    daemons=("slurmstepd",),
)

#: Where several describe the same job, the first is used.
LAUNCHERS = (UNICOMM, PADDLE, TORCHRUN, OPEN_MPI, MPICH, SRUN)

#: What process managers set: counts of ranks, in all or on this host, and this rank's number.
_TOTALS = (OPEN_MPI.size, MPICH.size, SRUN.size, "PMIX_SIZE", "MV2_COMM_WORLD_SIZE")
_COUNTS = (*_TOTALS, OPEN_MPI.local_size, MPICH.local_size, "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE")
_NUMBERS = (
    *(OPEN_MPI.rank, MPICH.rank, SRUN.rank),
    *("PMI_ID", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID"),
)
_LAST_SLURM_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps have higher numbers


def text(name: str, environment: Mapping[str, str] = os.environ) -> str:
    """Empty if it is unset or blank."""
    return environment.get(name, "").strip()


def number(name: str) -> int:
    with ignoring(ValueError):
        return int(text(name))
    raise ValueError(f"init: {name} must be an integer, not {text(name)!r}")


def signs_of_other_ranks() -> list[str]:
    """The settings which show that this process is one of several, where no launcher says so."""

    def above(name: str, limit: int) -> bool:
        return text(name).isdecimal() and int(text(name)) > limit

    names = [name for name in _COUNTS if above(name, 1)]
    names += (name for name in _NUMBERS if above(name, 0))
    for launcher in (UNICOMM, PADDLE, TORCHRUN):  # a script that has set only one of the pair
        if not (text(launcher.rank) and text(launcher.size)):
            names += [launcher.rank] * above(launcher.rank, 0)
            names += [launcher.size] * above(launcher.size, 1)
    # A batch script has its job's count, but is one process and has no ordinary step.
    steps = [step for step in ("SLURM_STEP_ID", "SLURM_STEPID") if text(step)]
    if steps and not above(steps[0], _LAST_SLURM_STEP) and not text(SRUN.size):
        names += (name for name in ("SLURM_NTASKS", "SLURM_NPROCS") if above(name, 1))
    if not names:  # a rank 0 that is not told how many there are in all
        untold = [] if any(map(text, _TOTALS)) else ["PMI_RANK", "PMIX_RANK", "PALS_RANKID"]
        untold += [] if text(MPICH.size) else ["PMI_ID"]  # any other total is an outer launcher's
        names += (name for name in untold if text(name) == "0")
    return [f"{name}={text(name)}" for name in names]
