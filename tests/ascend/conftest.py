"""Here `me` is a rank with an NPU. Its generation is A2, unless the test is marked `chip`."""

import contextlib
import functools

import pytest
from stand_in import build

from ranks import WORLD, Pool, Team


def pytest_configure(config):
    config.addinivalue_line("markers", "chip(generation): A3 or 950DT, which have two ranks")


@pytest.fixture(scope="session")
def machine():
    """Gives the environment variables for a generation."""
    folder = build.built()
    return lambda generation="A2": build.variables(folder, generation)


@pytest.fixture(scope="session")
def pools(machine):
    @functools.cache
    def started(generation):
        size = WORLD if generation == "A2" else 2
        pool = stack.enter_context(Pool("npu", size, machine(generation)))
        # All ranks import torch_npu now, or the first to do so could time out waiting for others.
        pool.run(lambda me: None, Team("torch", size))
        return pool

    with contextlib.ExitStack() as stack:
        yield started


@pytest.fixture
def pool(request, pools):
    marker = request.node.get_closest_marker("chip")
    return pools(marker.args[0] if marker else "A2")
