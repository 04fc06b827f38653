"""Ratios and tables from the measurements."""

from __future__ import annotations

import statistics
from typing import Any

from ..terminal import console, table
from .settings import MATMULS, MODEL_OPS

BARE_GEMM = "bare GEMM"

Results = dict[str, Any]


def by_op(results: Results) -> dict[str, list[dict[str, Any]]]:
    cases: dict[str, list[dict[str, Any]]] = {}
    for case in results["cases"]:
        cases.setdefault(case["op"], []).append(case)
    return cases


def add_ratios(results: Results) -> None:
    """A ratio is a contender's time over unicomm's."""
    results["geometric_mean_ratios"] = {}
    for op, cases in by_op(results).items():
        for case in cases:
            times = {name: timing["microseconds"] for name, timing in case["timings"].items()}
            ours = times.pop("unicomm")
            case["ratios"] = {name: time / ours for name, time in times.items()}
        results["geometric_mean_ratios"][op] = {
            name: statistics.geometric_mean(case["ratios"][name] for case in cases)
            for name in cases[0]["ratios"]
        }


def wrong_results(results: Results) -> list[str]:
    return [
        f"{name} in {case['op']} {case['case']}"
        for case in results["cases"]
        for name, timing in case["timings"].items()
        if not timing["verified"]
    ]


def heading(results: Results) -> str:
    return "{ranks} ranks, {dtype}, {tensors}, {machine}".format(**results)


def show(results: Results) -> None:
    out = console()
    out.print(heading(results))
    out.print(", ".join(f"{name} {version}" for name, version in results["libraries"].items()))
    for name, reason in results["missing"].items():
        out.print(f"Without {name}: {reason}")
    out.print()
    for op, cases in by_op(results).items():
        means, plain = results["geometric_mean_ratios"][op], op not in MODEL_OPS
        headers = ["unicomm\nµs", "bus\nGB/s" if plain else "peak\nMiB"]
        for name in means:
            headers += f"{name}\nµs", "\nratio"
        rows = table(op, ["size" if plain else "MxKxN" if op in MATMULS else "tokens"], headers)
        for case in cases:
            ours, peak = case["timings"]["unicomm"], case["peak_bytes"]
            memory = "n/a" if peak is None else f"{peak / (1 << 20):,.1f}"
            cells = [_time(ours), f"{ours['bus_gb_per_s']:.2f}" if plain else memory]
            for name in means:
                cells += _time(case["timings"][name]), f"{case['ratios'][name]:.2f}"
            rows.add_row(case["case"], *cells)
        if len(cases) > 1 and means:
            cells = [cell for mean in means.values() for cell in ("", f"{mean:.2f}")]
            rows.add_row("geometric mean", "", "", *cells, style="bold")
        out.print(rows)
        for name, reason in cases[0]["declined"].items():
            out.print(f"Without {name}: {reason}\n")
    out.print("A ratio above 1 means that unicomm is faster.")
    if any(op in MODEL_OPS for op in by_op(results)):
        out.print("Peak is what one unicomm call adds to a rank's resident memory.")
    if not wrong_results(results):
        out.print("Every batch matched the dense result.")


def _time(timing: dict[str, Any]) -> str:
    value = timing["microseconds"]
    return f"{value:,.{(value < 1000) + (value < 10)}f}" if timing["verified"] else "WRONG"
