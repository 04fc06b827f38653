"""`unicomm conformance`, on the vendor example and on variants of it with planted faults."""

import os
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jobs import KILL, UNICOMM, blame
from unicomm._cli import app
from unicomm._conformance.cases import CASES

pytestmark = pytest.mark.cpu_only

TESTS = Path(__file__).parents[1]
EXAMPLE = TESTS.parent / "examples/vendor_backend"


@pytest.fixture
def site(jobs):
    """PYTHONPATH with the backends, and on which what a wheel's user lacks cannot be imported."""
    folder = jobs.plugin((TESTS / "support/faulty_backends.py").read_text())
    for module in ("pytest", "gfloat", "cloudpickle"):
        (folder / f"{module}.py").write_text("raise ImportError")
    return f"{folder}{os.pathsep}{EXAMPLE}"


@pytest.fixture
def check(jobs, site):
    def run(backend, *options, status, framework="numpy", **variables):
        command = *UNICOMM, "conformance", "--backend", backend, "--framework", framework, *options
        ended = jobs.run(*command, status=status, PYTHONPATH=site, **variables)
        return ended.out + ended.err

    return run


def named(verdict, text):
    return re.findall(rf"^{verdict} \w+ (.*?): ", text, re.M)


def test_cases_have_distinct_names():
    assert len({case.name for case in CASES}) == len(CASES)


def test_the_example_gets_every_op(check):
    text = check("pipes", status=0)
    skipped = named("SKIPPED", text)
    assert "order_of_summation[float32]: needs -n 4" in text
    assert len(skipped) == 3
    count = sum("numpy" in case.frameworks for case in CASES) - len(skipped)
    assert f"PASS: {count} passed, 0 failed, 0 not offered, 3 skipped" in text
    assert re.search(r"numpy +moe +\d+ *\n", text)


@pytest.mark.frameworks("paddle")
def test_gradients_are_checked_without_torch(check, site):
    Path(site.split(os.pathsep)[0], "torch.py").write_text("raise ImportError")
    assert "PASS: 22 passed" in check("pipes", "-k", "every_op", framework="paddle", status=0)


def test_cases_for_two_and_four_ranks_run_among_five(check):
    text = check("pipes", "-n", 5, "-k", "order", status=0)
    assert "PASS: 5 passed, 0 failed, 0 not offered, 0 skipped" in text


@pytest.mark.parametrize(
    ("backend", "family", "failing", "passing"),
    [
        ("reversed", "gather_and_scatter", "[0]", None),
        ("tailless", "all_to_all.every", "every_size", "every_pair_of_dims"),
        ("strideless", "messages_of_many_slots", "[1]", "[0]"),
    ],
    ids=["wrong rank order", "dropped tail", "ignored strides"],
)
def test_a_planted_fault_is_caught(check, site, backend, family, failing, passing):
    # Neither a sound backend in the environment nor PYTHONOPTIMIZE may hide it. The second is set
    # late, as the command itself would compile every module anew.
    hook = Path(site.split(os.pathsep)[0], "sitecustomize.py")
    hook.write_text(
        "import os, sys\nif 'conformance' in sys.argv: os.environ['PYTHONOPTIMIZE'] = '1'"
    )
    text = check(backend, "-k", family, status=1, UNICOMM_BACKENDS="shm")
    failed = named("FAILED", text)
    assert any(name.endswith(failing) for name in failed)
    assert re.search(r"AssertionError: \d+ elements of .* differ", text)
    if passing:
        assert "FAIL: 1 passed, 1 failed" in text


def test_cases_go_on_after_a_crash_and_a_hang(check):
    text = check("mishaps", "-k", "helix_merge_is_full", "--timeout", 6, status=1)
    assert re.search(r"FAILED .*\[bfloat16\]: rank 1 crashed: .*Segmentation fault", text)
    assert re.search(r"(?s)FAILED [^\n]*\[float16\]: .*rank 1 hung for 6 s\n.* in mishap", text)
    assert "FAIL: 2 passed, 2 failed" in text


def test_what_a_backend_lacks_is_named_and_not_left_to_another(check):
    text = check("mute", "-k", "messages", status=0)
    assert "NOT OFFERED numpy messages.messages_keep_their_order: no backend can run" in text
    assert "PASS: 2 passed, 0 failed, 5 not offered" in text


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("absent", "absent is unavailable: its driver is missing"),
        ("refusing", "(?s)its self-test has failed.*refusing ran none of the cases"),
    ],
)
def test_a_backend_that_offers_nothing_fails(check, backend, reason):
    assert re.search(reason, check(backend, "-n", 1, "-k", "quantize", status=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "nope"], r"unknown backend 'nope'; there are .*shm"),
        (["--framework", "jax"], "'jax' is not one of torch, paddle, numpy, mixed"),
        (["-k", "nope"], "no case for cpu tensors has 'nope' in its name"),
    ],
)
def test_bad_options(options, message):
    result = CliRunner().invoke(app, ["conformance", "--backend", "shm", *options])
    assert result.exit_code == 2
    assert re.search(message, result.output)


def test_a_framework_that_was_asked_for_must_have_the_device(check):
    assert "FAILED numpy set-up: numpy has no cuda device" in check("nccl", "-n", 1, status=1)


@pytest.mark.parametrize(
    "backend", ["mpi", pytest.param("gloo", marks=pytest.mark.frameworks("torch"))]
)
def test_backends_for_several_hosts_run_on_one(check, backend):
    assert "PASS: 7 passed, 0 failed" in check(backend, "-k", "messages", status=0)


@pytest.mark.parametrize(
    ("fate", "error"),
    [(KILL, "PeerLostError"), ("wait_for(0)", "CommTimeoutError")],
    ids=["lost", "late"],
)
def test_the_example_names_the_rank_that_it_waits_for(jobs, site, fate, error):
    body = f"""
        world = uc.init()
        world.barrier()
        if world.rank:
            {fate}
        else:
            uc.init(timeout={60 if fate == KILL else 0.5})
            report(0, caught(uc.all_reduce, np.ones(1 << 20)))
    """
    killed = [1] * (fate == KILL)
    reports = jobs.ranks(2, body, killed, PYTHONPATH=site, UNICOMM_BACKENDS="pipes")
    assert blame(reports[0]) == (error, [1])


def test_the_example_compares_messages(jobs, site):
    body = """
        world = uc.init()
        x = np.ones(8 - 2 * world.rank, np.float32)
        report(world.rank, caught(uc.recv if world.rank else uc.send, x, 1 - world.rank))
    """
    report = jobs.ranks(2, body, PYTHONPATH=site, UNICOMM_BACKENDS="pipes")[1]
    assert report["type"] == "MismatchError"
    assert re.search(r"send .*float32\[8\].*recv .*float32\[6\]", report["text"])
