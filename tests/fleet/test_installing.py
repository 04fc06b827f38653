"""What needs a new process: `install`'s checks, a first call under to_static, and the example."""

import sys
from pathlib import Path

import pytest

from launching import paddle_launch

pytestmark = [pytest.mark.frameworks("paddle"), pytest.mark.cpu_only, pytest.mark.one_host]

EXAMPLE = Path(__file__).parents[2] / "examples" / "fleet" / "train.py"


def test_a_first_call_under_to_static_and_an_unknown_paddle(jobs):
    script = jobs.script("""
        import paddle

        def double(x):
            return uc.start(uc.all_gather, uc.all_reduce(x * 2) + 1).wait().square()

        x = paddle.ones([2], requires_grad=True)
        (y := paddle.jit.to_static(double)(x)).sum().backward()
        report("first", [y.tolist(), x.grad.tolist()])
        report("full", caught(paddle.jit.to_static(double, full_graph=True), x))

        from unittest import mock
        import unicomm_paddle
        from paddle.distributed import collective, parallel

        factory, paddle.__version__ = collective._new_process_group_impl, "3.9.0"
        hook = paddle.base.core.EagerReducer
        del paddle.base.core.EagerReducer
        report("missing", caught(unicomm_paddle.install, any_version=True))
        paddle.base.core.EagerReducer = hook
        report("version", caught(unicomm_paddle.install))
        with mock.patch("paddle.distributed.is_initialized", lambda: True):
            report("late", caught(unicomm_paddle.install, any_version=True))
        report("untouched", parallel._new_process_group_impl is factory)
        unicomm_paddle.install(any_version=True)
        unicomm_paddle.install()
        report("replaced", parallel._new_process_group_impl is not factory)
    """)
    jobs.run(sys.executable, script)
    assert jobs.read("first") == [[9, 9], [12, 12]]
    for name, kind, text in (
        ("full", "UnsupportedError", "static graphs"),
        ("missing", "UnsupportedError", "paddle.base.core.EagerReducer is missing"),
        ("version", "UnsupportedError", "does not know this Paddle 3.9.0"),
        ("late", "RuntimeError", "before init_parallel_env"),
    ):
        assert jobs.read(name)["type"] == kind
        assert text in jobs.read(name)["text"]
    assert jobs.read("untouched")
    assert jobs.read("replaced")


def test_the_example_has_the_dense_losses(jobs):
    process = jobs.start(*paddle_launch(4), EXAMPLE, "--steps", 10)
    jobs.finish(process, seconds=300)
    out = (jobs.folder / "log" / "workerlog.0").read_text()
    rows = [row for row in map(str.split, out.splitlines()) if len(row) == 3 and row[0].isdigit()]
    _, parallel, dense = ([*map(float, column)] for column in zip(*rows, strict=True))
    assert len(rows) == 10
    assert parallel == pytest.approx(dense, rel=1e-4)
    assert dense[-1] < 0.9 * dense[0]
