"""Finds the mpiexec that belongs to mpi4py's library, and keeps its ranks on this host."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .._system.machine import cores
from .processes import Process, supervise, thread_budget

_PROBE_SECONDS = 60
_VENDOR = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0])
"""
# Under another library's mpiexec, each process finds itself alone.
_PROBE = """
import sys
from mpi4py import MPI
if MPI.COMM_WORLD.size != 2:
    sys.exit(f"it does not belong to mpi4py's library, {MPI.get_vendor()[0]}")
"""
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_plm": "isolated",  # the default wants ssh even when it has no use for it
}


class Unavailable(Exception):
    """MPI cannot take part."""


class Starter(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def find(ranks: int) -> Starter:
    if importlib.util.find_spec("mpi4py") is None:
        raise Unavailable("mpi4py is not installed")
    try:
        vendor = _output(Starter([sys.executable], dict(os.environ)), "-c", _VENDOR).strip()
    except Unavailable as problem:
        raise Unavailable(f"mpi4py cannot load an MPI library: {problem}") from None
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    found = (shutil.which("mpiexec", path=folder) for folder in folders)
    problems = []
    for program in dict.fromkeys(filter(None, found)):
        try:
            version = _output(Starter([program], dict(os.environ)), "--version")
            _output(_starter(program, version, vendor, 2), sys.executable, "-c", _PROBE)
        except Unavailable as problem:
            problems.append(f"{program}: {problem}")
        else:
            return _starter(program, version, vendor, ranks)
    raise Unavailable("; ".join(problems) or "there is no mpiexec beside Python or on PATH")


def launch(starter: Starter, command: list[str], size: int) -> int:
    """Runs the command as the `size` ranks that `find` was asked for. Returns the exit status."""
    environment = starter.environment | thread_budget(size)
    return supervise([Process("mpiexec", [*starter.command, *command], environment)])


def _starter(program: str, version: str, vendor: str, ranks: int) -> Starter:
    environment = dict(os.environ)
    if "Open MPI" not in vendor and ("HYDRA" in version or "Intel" in version):
        options = ["-launcher", "fork", "-hosts", "127.0.0.1"]
    elif "Open MPI" in vendor and ("Open MPI" in version or "OpenRTE" in version):
        # Knowing the true number of slots, Open MPI yields when there are more ranks than cores.
        options = ["--host", f"localhost:{cores()}", "--oversubscribe", "--bind-to", "none"]
        environment = _OPEN_MPI | environment
    else:
        raise Unavailable(f"it is not a known launcher for mpi4py's library, {vendor}")
    return Starter([program, *options, "-n", str(ranks)], environment)


def _output(starter: Starter, *args: str) -> str:
    try:
        done = subprocess.run(
            [*starter.command, *args],
            env=starter.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"it did not finish a trial run in {_PROBE_SECONDS} s") from None
    except OSError as error:
        raise Unavailable(str(error)) from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if line.strip("-= ")]
        telling = [line for line in lines if "Error" in line or "mpi4py's" in line] or lines
        raise Unavailable(telling[0].strip() if telling else f"exit status {done.returncode}")
    return done.stdout or done.stderr
