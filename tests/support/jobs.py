"""Whole jobs for tests: real processes, bounded waits, and nothing left running."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import pytest

HANG_SECONDS = 120
UNICOMM = (sys.executable, "-m", "unicomm")
KILL = "os.kill(os.getpid(), signal.SIGKILL)"

_LAUNCHER_VARIABLES = ("UNICOMM_", "PADDLE_", "OMPI_", "PMI", "SLURM_", "MASTER_", "LOCAL_")
_PRELUDE = '''\
import functools, json, os, signal, sys, threading, time
from pathlib import Path
import numpy as np
import unicomm as uc

HERE = Path(__file__).parent

def report(name, value=True):
    """Leaves a value for the test, or for another rank."""
    (HERE / f"{name}.part").write_text(json.dumps(value))
    (HERE / f"{name}.part").rename(HERE / f"{name}.json")

def wait_for(name):
    deadline = time.monotonic() + 100
    while not (HERE / f"{name}.json").exists():
        assert time.monotonic() < deadline, f"no report {name}"
        time.sleep(0.01)

def caught(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except BaseException as error:
        ranks = getattr(error, "ranks", None)
        return {"type": type(error).__name__, "ranks": ranks, "text": str(error)}
    return {"type": None}

def once_waiting(group, action):
    """Runs the action from inside this rank's next wait for a peer."""
    monitor = group._owner.monitor
    def tick(name, *args):
        del monitor.watch, monitor.watch_remote
        action()
        return getattr(monitor, name)(*args)
    for name in ("watch", "watch_remote"):
        setattr(monitor, name, functools.partial(tick, name))

def time_out_next_call(group, punctual):
    """The first punctual rank gets a short timeout once the rest wait, so none of them is late."""
    if group.rank == punctual[0]:
        [wait_for(f"waiting{rank}") for rank in punctual[1:]]
        uc.adopt(group, timeout=0.5)
    elif group.rank in punctual:
        once_waiting(group, lambda: report(f"waiting{group.rank}"))

def members(group, name):
    """The `name` of each rank, in the group's order."""
    return uc.all_gather(np.array([name]), group=group).tolist()

'''


class Ended(NamedTuple):
    status: int
    out: str
    err: str


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self._logs = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._logs:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)  # a launcher then stops its own ranks
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
                process.wait()

    def script(self, body, name="job.py"):
        path = self.folder / name
        path.write_text(_PRELUDE + textwrap.dedent(body))
        return path

    def plugin(self, source):
        """Returns a folder for PYTHONPATH that holds a plugin's distribution."""
        folder = self.folder / "site"
        (info := folder / "vendor-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[unicomm]\nvendor = vendor_plugin\n")
        (folder / "vendor_plugin.py").write_text(textwrap.dedent(source))
        return folder

    def start(self, *command, **variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_LAUNCHER_VARIABLES) and name not in ("RANK", "WORLD_SIZE")
        }
        defaults = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo", "UNICOMM_TIMEOUT": 90}
        merged = inherited | defaults | variables
        logs = [self.folder / f"{len(self._logs)}.{stream}" for stream in ("out", "err")]
        with logs[0].open("w") as out, logs[1].open("w") as err:
            process = subprocess.Popen(
                [*map(str, command)],
                env={name: str(value) for name, value in merged.items() if value is not None},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                # A shell's background job ignores Ctrl-C, and so would all its children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._logs[process] = logs
        return process

    def finish(self, process, status=0, seconds=HANG_SECONDS):
        """Waits for a process. `status` is the one that it must end with, or None for any."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        ended = Ended(process.returncode, *(log.read_text() for log in self._logs[process]))
        details = f"{process.args} ended with {ended.status}:\n{ended.out}\n{ended.err}"
        assert ended.status is not None, details
        assert status in (None, ended.status), details
        return ended

    def run(self, *command, status=0, **variables):
        return self.finish(self.start(*command, **variables), status)

    def start_ranks(self, size, body, each=lambda rank: {}, **variables):
        """Ranks with no launcher above them, so that one's death leaves the others alone."""
        script = self.script(body)
        return [
            self.start(sys.executable, script, **own | variables | each(rank))
            for rank, own in enumerate(new_job(size))
        ]

    def ranks(self, size, body, killed=(), **options):
        """Runs the ranks to their end. Returns what each reported under its number, or None."""
        for rank, process in enumerate(self.start_ranks(size, body, **options)):
            self.finish(process, -signal.SIGKILL if rank in killed else 0)
        return [
            self.read(rank) if (self.folder / f"{rank}.json").exists() else None
            for rank in range(size)
        ]

    def report(self, name):
        """Ends the ranks' `wait_for`."""
        (self.folder / f"{name}.json").touch()

    def read(self, name):
        """Waits for a rank's report."""
        path = self.folder / f"{name}.json"
        wait_until(path.exists)
        return json.loads(path.read_text())


def new_job(size):
    """Each rank's variables. NCCL lets ranks share a GPU only if each seems to be a host."""
    job = secrets.token_hex(8)
    shared = {"UNICOMM_JOB": job, "UNICOMM_SIZE": str(size), "NCCL_SOCKET_IFNAME": "lo"}
    return [shared | {"UNICOMM_RANK": str(r), "NCCL_HOSTID": f"{job}-{r}"} for r in range(size)]


def chosen_backends():
    """The run's own choice, which a job does not inherit."""
    return os.environ.get("UNICOMM_BACKENDS")


def on_nccl():
    return "nccl" in (chosen_backends() or "")


def blame(report):
    return report["type"], report.get("ranks")


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {condition}"
        time.sleep(0.01)
    return result


def come_late(group, seconds):
    """Lets the other ranks begin their next call, and then keeps them waiting for so long."""
    monitor = group._owner.monitor

    def has_called(rank):
        # The first question also has a rank on another host heard again.
        return monitor.is_gone(rank) or monitor.history.calls(rank) > monitor.calls

    wait_until(lambda: all(has_called(rank) for rank in range(group.size) if rank != group.rank))
    time.sleep(seconds)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until_stopped(process):
    flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
    wait_until(lambda: os.waitid(os.P_PID, process.pid, flags))


def free_port():
    """It lies below the ports that the kernel hands out, so no other job gets it by chance."""
    ephemeral = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    while True:
        port = 1024 + secrets.randbelow(max(int(ephemeral[0]), 16384) - 1024)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def needs(framework, *values):
    """A test's parameters, by default the framework's name, that run only where it is chosen."""
    return pytest.param(*values or [framework], marks=pytest.mark.frameworks(framework))
