"""The commands of real launchers, for ranks on this host."""

import sys

from jobs import UNICOMM, free_port
from unicomm._tools import mpiexec


def paddle_launch(size):
    """The words that go before a script. The ranks' logs go to `log` in the working folder."""
    options = "--host", "127.0.0.1", "--log_dir", "log", "--nproc_per_node", size
    return [sys.executable, "-m", "paddle.distributed.launch", *options]


def command(launcher, size):
    """The words that go before a script, and the variables that they need."""
    if launcher == "unicomm":
        return [*UNICOMM, "run", "-n", size], {}
    if launcher == "torchrun":
        where = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {size}"
        return [sys.executable, "-m", "torch.distributed.run", *where.split()], {}
    if launcher == "paddle":
        return paddle_launch(size), {}
    words, environment = mpiexec.find(size)
    variables = {name: value for name, value in environment.items() if name.startswith("OMPI")}
    return [*words, sys.executable], variables
