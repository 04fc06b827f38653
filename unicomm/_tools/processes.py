"""Starts the processes of a local job, and sees that none outlives it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._system.clock import awake_since
from .._system.descriptors import fill_standard_streams
from .._system.machine import cores
from .terminal import note

# Survivors get this long to raise their own errors, which say what they were waiting for.
_REPORT_SECONDS = 5.0
_STOP_SECONDS = 3.0
_TICK_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl  # looked up here, as the loader may be locked after a fork


class Process(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]


def thread_budget(size: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // size))}


def die_with(parent: int) -> None:
    """Called in a forked child, which then ends when its parent does, or has already."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def launch(command: Sequence[str], size: int) -> int:
    """Runs the command as `size` ranks. Returns the job's exit status."""
    fill_standard_streams()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # An outer torchrun's would have the ranks look for its agent's store at this job's port.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TORCHELASTIC_")}
    shared = {
        **inherited,
        **thread_budget(size),
        **dict.fromkeys(("UNICOMM_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        "UNICOMM_JOB": secrets.token_hex(16),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    own = ("UNICOMM_RANK", "RANK", "LOCAL_RANK")
    with open(os.memfd_create("unicomm-ended"), "w") as ended:
        shared["UNICOMM_ENDED"] = f"/proc/{os.getpid()}/fd/{ended.fileno()}"
        return supervise(
            [
                Process(f"rank {r}", command, shared | dict.fromkeys(own, str(r)))
                for r in range(size)
            ],
            lambda name: print(name.removeprefix("rank "), file=ended, flush=True),
        )


def supervise(processes: Sequence[Process], on_end: Callable[[str], object] = str) -> int:
    """Runs the processes until all end or one fails. Returns the first failure's exit status."""
    job = _Job()
    with job.catching_signals():
        try:
            for process in processes:
                if not job.signals:
                    job.start(process)
            job.wait(on_end)
            if job.signals:
                note(f"stopping the job on {signal.Signals(job.signals[0]).name}")
            elif job.running:
                note(f"stopping {', '.join(job.running.values())}")
            job.stop()
        finally:
            job.kill()
    return 128 + job.signals[0] if job.signals else job.status


class _Job:
    def __init__(self) -> None:
        self.running: dict[int, str] = {}
        self.signals: list[int] = []
        self.status = 0
        self._children: list[subprocess.Popen[bytes]] = []

    def start(self, process: Process) -> None:
        # In a session of its own, a rank gets Ctrl-C once, and its children can be stopped too.
        child = subprocess.Popen(
            process.command,
            env=process.environment,
            start_new_session=True,
            preexec_fn=functools.partial(die_with, os.getpid()),
        )
        self._children.append(child)
        self.running[child.pid] = process.name

    def wait(self, on_end: Callable[[str], object]) -> None:
        failed_at: float | None = None
        while self.running and not self.signals:
            if failed_at is not None and awake_since(failed_at) > _REPORT_SECONDS:
                return
            time.sleep(_TICK_SECONDS)
            for name, ended in self._ended():
                on_end(name)
                if ended.si_code != os.CLD_EXITED:
                    note(f"{name} was killed by {_signal_name(ended.si_status)}")
                    self.status = self.status or 128 + ended.si_status
                elif ended.si_status:
                    note(f"{name} exited with status {ended.si_status}")
                    self.status = self.status or ended.si_status
            if self.status and failed_at is None:
                failed_at = time.monotonic()

    def stop(self) -> None:
        """Asks the processes to end. A second Ctrl-C cuts the wait short."""
        self._send(signal.SIGINT if self.signals[:1] == [signal.SIGINT] else signal.SIGTERM)
        start = time.monotonic()
        while self.running and len(self.signals) < 2 and awake_since(start) < _STOP_SECONDS:
            time.sleep(_TICK_SECONDS)
            self._ended()

    def kill(self) -> None:
        self._send(signal.SIGKILL)
        while self._children:
            self._children.pop().wait()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        def handle(number: int, frame: object) -> None:
            if number != signal.SIGTSTP:
                self.signals.append(number)
                return
            self._send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._send(signal.SIGCONT)

        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        with contextlib.ExitStack() as restore:
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handle))
            yield

    def _ended(self) -> list[tuple[str, os.waitid_result]]:
        # Reaping waits until `kill`, so that no stranger can take a process group's number.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        results = {pid: os.waitid(os.P_PID, pid, flags) for pid in self.running}
        return [(self.running.pop(pid), result) for pid, result in results.items() if result]

    def _send(self, number: int) -> None:
        for child in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, number)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
