"""Rank processes that stay alive between tests. Run as a script, this file is one of them."""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

import cloudpickle
import pytest

import unicomm as uc
from hosts import Hosts, PretendedHosts
from jobs import new_job
from unicomm._conformance.rank import Rank, Team
from unicomm._conformance.rank import modules_of as modules_of

WORLD = 4
#: The host of each rank, with a network: groups of 1 + 1, 1 + 2 and 2 + 2, not in runs.
LAYOUT = (0, 1, 1, 0)
#: Bounds each wait inside unicomm. A body gets three times as long.
TIMEOUT_SECONDS = 60


class RankFailure(AssertionError):
    pass


class Pool:
    """Starts its processes at the first `run`, and again after a crash or a hang."""

    def __init__(self, device="cpu", size=WORLD, env=None, network=None):
        """With a `network` ("torch", "paddle" or "mpi"), the ranks are on two hosts."""
        self.device, self._size, self._env = device, size, env or {}
        self._network, self._resources = network, contextlib.ExitStack()
        self._processes, self._pipes, self._logs = [], [], []
        self._stale, self._has_started, self._cannot_start = set(), False, None

    def run(self, body, team, arguments=None, *, fails_group=False):
        """Calls `body(me, **arguments)` on each rank of the team, and returns the results."""
        __tracebackhide__ = True
        # By value, a test keeps the asserts that pytest has rewritten. A case keeps its source.
        if by_value := not body.__module__.startswith("unicomm."):
            cloudpickle.register_pickle_by_value(module := sys.modules[body.__module__])
        request = cloudpickle.dumps((body, tuple(team), arguments or {}, fails_group, self._stale))
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
        try:
            if not self._processes:
                self._start()
            replies = self._ask(request)
        except BaseException:
            self._stop(grace=0)
            raise
        results, errors, used = zip(*replies, strict=True)
        self._stale = set().union(*used) if fails_group or any(errors) else set()
        if any(errors):
            # A rank that only lost its peer comes after the rank that had the fault.
            texts = [text for _, text in sorted(filter(None, errors))]
            others = (text.splitlines()[0] for text in texts[1:])
            raise RankFailure("\n".join([texts[0], *others]))
        return list(results[: team.size])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop(grace=20)

    def _start(self):
        if self._cannot_start:  # or each of hundreds of tests spends seconds to learn the same
            raise RankFailure(self._cannot_start)
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address := f"{folder}/pool")
        listener.listen(self._size)
        for words, variables in self._commands(folder):
            env = {**os.environ, "OMP_NUM_THREADS": "1", **variables, **self._env}
            log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
            command = [*words, __file__, address, self.device]
            self._processes.append(
                subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )
            self._logs.append(log)
        while len(self._pipes) < self._size:
            if not wait([listener], 0.1):
                if any(process.poll() is not None for process in self._processes):
                    text = f"a rank has died\n{self._output()}"
                    self._cannot_start = None if self._has_started else text
                    raise RankFailure(text)
                continue
            self._pipes.append(Connection(listener.accept()[0].detach()))
        self._pipes = [pipe for _, pipe in sorted((pipe.recv(), pipe) for pipe in self._pipes)]
        self._has_started = True

    def _commands(self, folder):
        hosts = self._network and (
            self._resources.enter_context(Hosts())
            if self.device == "cpu"
            else PretendedHosts(LAYOUT)
        )
        if self._network == "mpi":
            yield hosts.mpiexec(LAYOUT[: self._size], folder), {}
            return
        for rank, variables in enumerate(new_job(self._size)):
            if hosts:
                variables = hosts.variables(self._network, rank, self._size)
            yield [*(hosts.on(LAYOUT[rank]) if hosts else ()), sys.executable], variables

    def _ask(self, request):
        replies, deadline = {}, time.monotonic() + 3 * TIMEOUT_SECONDS
        try:
            for pipe in self._pipes:
                pipe.send_bytes(request)
            while pending := [pipe for pipe in self._pipes if pipe not in replies]:
                ready = wait(pending, max(0, deadline - time.monotonic()))
                if not ready:
                    for process in self._processes:
                        process.send_signal(signal.SIGUSR1)  # writes its stack to its log
                    time.sleep(1)
                    raise RankFailure(f"the ranks hang\n{self._output()}")
                for pipe in ready:
                    replies[pipe] = pipe.recv()
        except (EOFError, OSError):
            raise RankFailure(f"a rank has died\n{self._output()}") from None
        print(self._output(), end="")
        return [replies[pipe] for pipe in self._pipes]

    def _output(self):
        """What the ranks have printed since the last look."""
        texts = []
        for rank, log in enumerate(self._logs):
            log.seek(0)
            if text := log.read():
                texts.append(f"output of rank {rank}:\n{text[-6000:]}\n")
            log.truncate(0)
        return "".join(texts)

    def _stop(self, grace):
        for resource in (*self._pipes, *self._logs):
            resource.close()
        deadline = time.monotonic() + grace
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()
        self._resources.close()
        self._processes, self._pipes, self._logs, self._stale = [], [], [], set()


def _serve(address, device):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    if "PRETENDED_HOST" in os.environ:
        uc._discovery.placement.place = lambda: os.environ["PRETENDED_HOST"]
    # Tests get only groups split from these two, so no failure reaches them.
    roots = {False: uc.init(timeout=TIMEOUT_SECONDS).split(0), True: uc.init(deterministic=True)}
    rank, groups, pipe = roots[True].rank, {}, Client(address)
    pipe.send(rank)
    while True:
        try:
            body, team, arguments, fails_group, stale = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        team = Team(*team)
        for key in sorted(stale):
            if group := groups.pop(key):
                group.close()
        for deterministic, root in roots.items():
            if (team.size, deterministic) not in groups:
                groups[team.size, deterministic] = root.split(0 if rank < team.size else None)
        if rank >= team.size:
            pipe.send((None, None, set()))
            continue
        me = Rank(rank, team, device, groups)
        try:
            # An interrupt at a handler's first instruction leaves `sys.exc_info()` set for good.
            # A generator has its own, so later tests do not inherit it.
            (result,) = (test(me, **arguments) for test in [body])
            for key in () if fails_group else sorted(me.used):
                groups[key].check()
            pipe.send((result, None, me.used))
        except (Exception, pytest.fail.Exception) as error:
            summary = traceback.format_exception_only(error)[0].strip()
            text = f"rank {rank} ({me.framework}): {summary}\n{traceback.format_exc()}"
            for deterministic in roots:  # or peers would wait for this rank until they time out
                me._use(deterministic).close()
            pipe.send((None, (isinstance(error, uc.PeerLostError), text), me.used))


if __name__ == "__main__":
    # Some op tests call others, which the ranks then import by name.
    sys.path.append(str(Path(__file__).parents[1] / "ops"))
    _serve(*sys.argv[1:])
    gc.freeze()  # or the exit spends seconds on collecting the frameworks
