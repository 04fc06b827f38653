"""Another user on the host can neither join a job, read its memory nor block its start.

The other user is a child of the test, and is told only of the sockets and processes of that job.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from jobs import HANG_SECONDS, Jobs, wait_until

pytestmark = pytest.mark.cpu_only

#: A rank that waited for the other user would wait out UNICOMM_TIMEOUT, which is longer.
START_SECONDS = 30

RANK = """
    report(f"starting {os.environ['UNICOMM_RANK']}")
    world = uc.init()
    report(world.rank, uc.all_reduce(np.array([world.rank + 1])).tolist())
    wait_for("finish")
"""
# It imports first, as the other user may be unable to read this Python.
ANOTHER_USER = """\
import json, os, socket, sys
os.setgroups([])
os.setresgid(65534, 65534, 65534)
os.setresuid(65534, 65534, 65534)

def tell(value):
    print(json.dumps(value), flush=True)

def connected(address):
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(address)
    return channel

"""


class Job(Jobs):
    """Two ranks that start one at a time."""

    def __init__(self, folder, key):
        super().__init__(folder)
        self._key, self._script, self.started = key, self.script(RANK), {}

    def start_rank(self, rank):
        variables = {"UNICOMM_JOB": self._key, "UNICOMM_SIZE": 2, "UNICOMM_RANK": rank}
        self.started[rank] = self.start(sys.executable, self._script, **variables)

    def listen(self):
        """Starts rank 0, and returns the address at which it waits."""
        self.start_rank(0)
        (address,) = wait_until(lambda: listeners(self.started[0].pid))
        return address

    def assert_right(self):
        self.report("finish")
        for process in self.started.values():
            self.finish(process, seconds=START_SECONDS)
        assert [self.read(0), self.read(1)] == [[3], [3]]


def descriptors(pid):
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[str(path)] = os.readlink(path)
    return found


def listeners(pid):
    held = set(descriptors(pid).values())
    rows = map(str.split, Path("/proc/net/unix").read_text(errors="replace").split("\n"))
    listening = (row for row in rows if len(row) == 8 and row[3] == "00010000")
    # The table can skip or repeat a row while other programs open and close sockets.
    return {"\0" + row[7][1:] for row in listening if f"socket:[{row[6]}]" in held}


@contextlib.contextmanager
def another_user(body, **values):
    """Runs `body` and keeps its sockets open. Yields a function that gives what it tells next."""
    given = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    source = f"{ANOTHER_USER}{given}{textwrap.dedent(body)}\nsys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as process:
        try:
            yield lambda: json.loads(process.stdout.readline())
        finally:
            process.kill()


class Known(NamedTuple):
    """What someone who has watched earlier runs of a job can know."""

    key: str
    addresses: list[str]
    greeting: bytes


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    probe = subprocess.run([sys.executable, "-c", ANOTHER_USER], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"only root can switch to another user: {probe.stderr.splitlines()[-1]}")
    key = secrets.token_hex(8)
    with Job(tmp_path_factory.mktemp("earlier"), key) as job:
        first = job.listen()
    with Job(tmp_path_factory.mktemp("earlier"), key) as job, socket.socket(socket.AF_UNIX) as fake:
        fake.settimeout(HANG_SECONDS)
        fake.bind(first)
        fake.listen()
        job.start_rank(1)
        with fake.accept()[0] as channel:
            greeting = channel.recv(1 << 16)
    with Job(tmp_path_factory.mktemp("earlier"), key) as job, socket.socket(socket.AF_UNIX) as own:
        own.settimeout(HANG_SECONDS)
        own.connect(second := job.listen())
        own.sendall(greeting)
        assert own.recv(1), "the greeting must be one that admits the job's own user"
    return Known(key, [first, second], greeting)


@pytest.fixture
def job(tmp_path, known):
    with Job(tmp_path, known.key) as job:
        yield job


def test_silent_connections_do_not_hold_up_the_start(job):
    body = """
        channel = connected(address)
        tell("connected")
        channels = [connected(address) for _ in range(20)]
    """
    with another_user(body, address=job.listen()) as told:
        assert told() == "connected"
        job.start_rank(1)
        job.assert_right()


def test_a_valid_greeting_gets_no_answer(job, known):
    body = """
        channel = connected(address)
        channel.settimeout(30)
        try:
            channel.sendall(greeting)
            tell(channel.recv(1 << 16).hex())
        except ConnectionError:
            tell("")
    """
    with another_user(body, address=job.listen(), greeting=known.greeting) as told:
        assert told() == ""
        job.start_rank(1)
        job.assert_right()


@pytest.mark.parametrize("manner", ["accepts", "never accepts", "full backlog"])
def test_taking_the_jobs_addresses_first_does_not_block_it(job, known, manner):
    body = """
        held = []
        for address in addresses:
            held.append(listener := socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen(0 if manner == "full backlog" else 128)
            while manner == "full backlog":
                held.append(filler := socket.socket(socket.AF_UNIX))
                filler.setblocking(False)
                if filler.connect_ex(address):
                    break
        tell("bound")
        if manner == "accepts":
            listener.settimeout(30)
            channel = listener.accept()[0]
            tell(channel.recv(1 << 16).hex())
    """
    prefix = os.path.commonprefix(known.addresses).encode()  # noqa: RUF071  (they are not paths)
    odd = [prefix + suffix for suffix in (b"", b"\xff \n", b"\0", b"0" * (108 - len(prefix)))]
    with another_user(body, addresses=[*odd, *known.addresses], manner=manner) as told:
        assert told() == "bound"
        job.start_rank(1)  # first, so that all it finds are the other user's
        job.read("starting 1")
        if manner == "accepts":
            assert told() == ""
        job.start_rank(0)
        job.assert_right()


def test_the_ranks_memory_cannot_be_opened(job):
    body = """
        def opens(path):
            try:
                return os.open(path, os.O_RDONLY) >= 0
            except PermissionError:
                return False
        tell([path for path in paths if opens(path)])
    """
    for rank in range(2):
        job.start_rank(rank)
    paths = []
    for rank, process in job.started.items():
        job.read(rank)
        folder = f"/proc/{process.pid}"
        maps = [line.split() for line in Path(folder, "maps").read_text().splitlines()]
        shared = [row for row in maps if row[1] == "rw-s"]
        files = [path for path, name in descriptors(process.pid).items() if "memfd:" in name]
        assert files
        assert {row[5].partition(":")[0] for row in shared} == {"/memfd"}  # so none has a path
        paths += f"{folder}/mem", f"{folder}/fd", *files
        paths += (f"{folder}/map_files/{row[0]}" for row in shared)
    with another_user(body, paths=[*paths, os.devnull]) as told:
        assert told() == [os.devnull]
    job.assert_right()
