"""`unicomm bench --framework`."""

import pytest

from jobs import UNICOMM

pytestmark = [pytest.mark.cpu_only, pytest.mark.frameworks("paddle")]


def test_bench_measures_paddle_tensors_beside_paddles_gloo(jobs):
    small = "--sizes", "4K", "--tokens", 8, "--shapes", "12x16x8", "--batches", 1
    jobs.run(*UNICOMM, "bench", "--framework", "paddle", *small, "--json", "b.json")
    results = jobs.read("b")
    assert results["tensors"].startswith("Paddle")
    assert results["libraries"]["Gloo"].startswith("of Paddle")
    assert results["missing"] == {}
    assert len(results["cases"]) == 7
    for case in results["cases"]:
        assert ("Gloo" in case["ratios"]) == (case["op"] not in ("all_to_all", "moe"))
        assert all(timing["verified"] for timing in case["timings"].values())


def test_bench_refuses_a_framework_that_it_cannot_time(jobs):
    for options, message in (("jax",), "unknown framework"), (("paddle", "--gpu"), "only torch"):
        assert message in jobs.run(*UNICOMM, "bench", "--framework", *options, status=2).err
