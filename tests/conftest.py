"""A test that takes `me` runs on every rank of a group, for each framework and group size.

`me` is a `ranks.Rank`. A test that needs to stay in pytest's process takes `pool` instead, and
calls `pool.run` itself.
"""

import importlib.util
import inspect
import os
from pathlib import Path

import pytest

from hosts import Hosts
from jobs import Jobs, on_nccl
from ranks import WORLD, Pool, Team, modules_of

STARTUP = Path(__file__).parent / "support" / "startup"
FRAMEWORKS = ("torch", "paddle", "numpy", "mixed")
MARKERS = (
    "sizes(*sizes): the group sizes to run at, instead of 1 to 4",
    "frameworks(*names): the only frameworks that the test applies to",
    "fails_group: the test makes its group fail, so the next test gets a new one",
    "cpu_only: deselected with --device cuda",
    "one_host: deselected with --hosts",
    "gpu: deselected with --device cpu",
    "not_on_nccl: deselected with UNICOMM_BACKENDS=nccl, as it needs cuda or chooses its backends",
)


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks",
        default=",".join(FRAMEWORKS),
        help="any of %(default)s; in a mixed group even ranks use torch and odd ranks Paddle",
    )
    parser.addoption(
        "--strictly", action="store_true", help="leave out the tests that need no framework"
    )
    parser.addoption("--device", default="cpu", choices=("cpu", "cuda"))
    parser.addoption(
        "--hosts",
        choices=("torch", "paddle", "mpi"),
        help="run only the op tests, on two hosts that meet through this library",
    )


def chosen_frameworks(config):
    return config.getoption("frameworks").split(",")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if unknown := set(chosen_frameworks(config)) - set(FRAMEWORKS):
        raise pytest.UsageError(f"--frameworks takes {FRAMEWORKS}, not {sorted(unknown)}")


def pytest_generate_tests(metafunc):
    def marked(name, default):
        marker = metafunc.definition.get_closest_marker(name)
        return marker.args if marker else default

    names = [n for n in chosen_frameworks(metafunc.config) if n in marked("frameworks", FRAMEWORKS)]
    if "me" in metafunc.fixturenames:
        sizes = marked("sizes", range(1, WORLD + 1))
        teams = [Team(n, size) for n in names for size in sizes if (n, size) != ("mixed", 1)]
        metafunc.parametrize("me", teams, indirect=True, ids=str)
    elif "framework" in metafunc.fixturenames:
        metafunc.parametrize("framework", names)


def pytest_collection_modifyitems(config, items):
    unwanted = "gpu" if config.getoption("device") == "cpu" else "cpu_only"

    def applies(item):
        # pytest gives a test with no framework left a placeholder, to report it as skipped.
        params = getattr(getattr(item, "callspec", None), "params", {})
        placed = isinstance(params.get("me", Team("", 1)), Team)
        named = isinstance(params.get("framework", ""), str)
        alone = getattr(params.get("me"), "size", 1) == 1 or item.get_closest_marker("one_host")
        if config.getoption("hosts") and alone:
            return False
        if on_nccl() and item.get_closest_marker("not_on_nccl"):
            return False
        marker = item.get_closest_marker("frameworks")
        if marker and not set(marker.args) & set(chosen_frameworks(config)):
            return False
        if config.getoption("strictly") and not (marker or {"me", "framework"} & params.keys()):
            return False
        return placed and named and not item.get_closest_marker(unwanted)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        patch.delenv("UNICOMM_TUNING", raising=False)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def pool(pytestconfig):
    for name in chosen_frameworks(pytestconfig):
        for module in modules_of(name):
            if importlib.util.find_spec(module) is None:
                pytest.fail(f"{module} is not installed: install it, or narrow --frameworks")
    with Pool(pytestconfig.getoption("device"), network=pytestconfig.getoption("hosts")) as pool:
        yield pool


@pytest.fixture
def jobs(tmp_path):
    with Jobs(tmp_path) as jobs:
        yield jobs


@pytest.fixture
def hosts():
    with Hosts() as hosts:
        yield hosts


@pytest.fixture
def me(request, pool):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    body, values = pyfuncitem.obj, pyfuncitem.funcargs
    if not isinstance(values.get("me"), Team):
        return None
    arguments = {name: values[name] for name in inspect.signature(body).parameters if name != "me"}
    fails_group = pyfuncitem.get_closest_marker("fails_group") is not None
    values["pool"].run(body, values["me"], arguments, fails_group=fails_group)
    return True
