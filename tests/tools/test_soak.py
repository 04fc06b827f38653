"""`unicomm soak` passes on unicomm, and fails on each kind of fault that a plugin plants."""

import json
import re
import signal
import textwrap
from pathlib import Path

import pytest

from jobs import UNICOMM, is_running, wait_until
from vendor_source import VENDOR

pytestmark = pytest.mark.cpu_only

FAULTS = ("wrong_results", "hangs", "wrong_blames", "other_errors")


def soak(jobs, options, plugin=None):
    """The results, the kinds of fault among them, and the error stream."""
    ended = jobs.run(
        *UNICOMM,
        *f"soak --seed 7 --json soak.json {options}".split(),
        status=1 if plugin else 0,
        PYTHONPATH=jobs.plugin(plugin) if plugin else None,
    )
    results = json.loads((jobs.folder / "soak.json").read_text())
    assert "seed 7" in ended.err
    assert re.search(rf"Ops verified +{results['ops']:,} ", ended.out)
    return results, {fault for fault in FAULTS if results[fault]}, ended.err


def all_reduce_that(statement):
    return textwrap.dedent(VENDOR).replace("outputs[0].fill(-1)", statement)


def test_a_short_soak_passes(jobs):
    results, faults, _ = soak(jobs, "-n 4 --ops 3000 --kills 6")
    assert not faults
    assert results["ops"] >= 3000
    assert results["kills"] == sum(results["kills_by_moment"].values()) == 6
    assert results["detections"] == 6 * 3
    assert results["ops_after_shrink"] == 6 * 20
    times = results["detection_seconds"]
    assert 0 < times["median"] <= times["p99"] <= times["worst"]


def test_an_interrupted_rank_ends_cleanly_and_is_named(jobs):
    results, faults, _ = soak(jobs, "-n 3 --ops 500 --kills 0 --interrupts 5")
    assert not faults
    assert (results["kills"], results["interrupts"], results["detections"]) == (0, 5, 5 * 2)
    assert results["ops_after_shrink"] == 5 * 20


def test_a_stopped_rank_is_named_through_the_grid_and_left_out(jobs):
    results, faults, _ = soak(jobs, "-n 4 --ops 100 --kills 0 --stops 1")
    assert not faults
    assert (results["stops"], results["named_after_stops"], results["ops_after_shrink"]) == (
        1,
        3,
        20,
    )


def test_a_started_op_with_a_wrong_result_is_named(jobs):
    plugin = all_reduce_that("outputs[0].fill(3)")
    results, _, _ = soak(jobs, "-n 1 --ops 300 --kills 0", plugin)
    assert any("start(all_reduce, " in fault["text"] for fault in results["faults"])


def test_a_wrong_result_is_named_and_can_be_repeated(jobs):
    plugin = all_reduce_that("outputs[0].fill(3)")
    results, faults, err = soak(jobs, "-n 2 --ops 50 --kills 0", plugin)
    assert faults == {"wrong_results"}
    assert results["ops"] == 50
    text = results["faults"][-1]["text"]
    assert results["faults"][0]["text"] in err
    number = re.match(r"op (\d+) on rank 0, all_reduce\w*\(\w+\[.* differs in \d+ of", text)[1]
    options = f"soak -n 2 --seed 7 --first {number} --ops 1 --kills 0".split()
    assert text in jobs.run(*UNICOMM, *options, status=1, PYTHONPATH=jobs.folder / "site").err


def test_a_hang_ends_the_soak(jobs):
    plugin = all_reduce_that("__import__('time').sleep(1000)")
    results, faults, err = soak(jobs, "-n 2 --ops 50 --kills 0 --timeout 4", plugin)
    assert faults == {"hangs"}
    assert f"no progress for 4 s: rank 0 was at op {results['ops']}, in " in err


@pytest.mark.parametrize(
    ("statement", "message"), [("1 / 0", "ZeroDivisionError"), ("os._exit(5)", "with status 5")]
)
def test_an_error_or_a_crash_ends_the_soak(jobs, statement, message):
    results, faults, err = soak(jobs, "-n 1 --ops 50 --kills 0", all_reduce_that(statement))
    assert faults == {"other_errors"}
    assert results["ops"] < 50
    assert message in err


def test_a_survivor_that_names_the_wrong_rank_is_counted(jobs):
    plugin = """
        import unicomm

        def name_another(self, message, ranks=()):
            unicomm.CommError.__init__(self, message, [*ranks, 5])

        unicomm.PeerLostError.__init__ = name_another
    """
    results, faults, _ = soak(jobs, "-n 3 --ops 20 --kills 1", plugin)
    assert "wrong_blames" in faults
    assert (results["wrong_blames"], results["detections"]) == (2, 0)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_command(jobs, number, status):
    process = jobs.start(*UNICOMM, "soak", "-n", 2, "--kills", 0, "--ops", 10**9, "--seed", 7)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    wait_until(lambda: len(children.read_text().split()) == 2)
    ranks = children.read_text().split()
    process.send_signal(number)
    assert ("Ops verified" in jobs.finish(process, status).out) == (number == signal.SIGINT)
    wait_until(lambda: not any(map(is_running, ranks)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ops 0", "--ops"),
        ("--kills -1", "--kills"),
        ("--seed -1", "--seed"),
        ("-n 1", "a kill needs a survivor"),
        ("-n 1 --kills 0 --interrupts 1", "an interrupt needs a survivor"),
        ("--timeout nan", "above 0"),
        ("--json absent/soak.json", "cannot write absent/soak.json"),
    ],
)
def test_bad_options(jobs, options, message):
    ended = jobs.run(*UNICOMM, "soak", *options.split(), status=2)
    assert message in ended.err
    assert "Traceback" not in ended.err
