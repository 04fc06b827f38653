"""What a vendor who starts from examples/vendor_backend is told about faults."""

import os
import re
from pathlib import Path

import pytest

from jobs import UNICOMM, blame

pytestmark = pytest.mark.cpu_only

EXAMPLE = Path(__file__).parents[2] / "examples/vendor_backend"
PLUGIN = """
    from unicomm import UnsupportedError
    from unicomm_pipes import Pipes, PipesBackend, unicomm_backends, unicomm_implementations

    def connect(self, peers, device):
        if peers.size == REFUSED:
            raise UnsupportedError("out of memory")
        return Pipes(peers)

    PipesBackend.connect = connect
"""


def site(jobs, refused=0):
    return f"{jobs.plugin(PLUGIN.replace('REFUSED', str(refused)))}{os.pathsep}{EXAMPLE}"


def test_conformance_fails_a_backend_that_connects_only_some_groups(jobs):
    command = *UNICOMM, "conformance", "-n3", "--backend=pipes", "--framework=numpy"
    text = jobs.run(*command, "-kin_place", status=1, PYTHONPATH=site(jobs, refused=3)).out
    assert re.search(r"FAILED numpy collectives.in_place: pipes did not connect: out of mem", text)
    assert "FAIL: 1 passed, 1 failed, 0 not offered" in text


def test_a_mismatch_on_the_connection_of_a_pair_names_the_groups_ranks(jobs):
    body = """
        from unicomm._registry.frameworks import framework_of
        world = uc.init()
        rank, x = world.rank, np.ones(world.rank, np.float32)
        if rank:  # as for a device's message
            pair, framework = world._owner.pair_planner(3 - rank), framework_of(x)
            op, tensors = ("send", ([x, 1], [])) if rank == 1 else ("recv", ([1], [x]))
            specs = ([framework.spec(x)], []) if rank == 1 else ([], [framework.spec(x)])
            runner = pair.runner(pair.call(op, *specs, {"peer": 2 - rank}, framework))
        report(rank, caught(runner, *tensors) if rank else None)
        world.barrier()
    """
    reports = jobs.ranks(3, body, PYTHONPATH=site(jobs), UNICOMM_BACKENDS="pipes")
    assert blame(reports[2]) == ("MismatchError", [1, 2])
