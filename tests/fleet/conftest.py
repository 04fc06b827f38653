"""`unicomm_paddle.install()` changes a process for good, so these tests have their own ranks."""

import pytest

import paddle_world
from ranks import Pool


@pytest.fixture(scope="session")
def pool(pytestconfig):
    with Pool(env=paddle_world.variables(), network=pytestconfig.getoption("hosts")) as pool:
        yield pool
