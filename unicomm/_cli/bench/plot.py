"""Draws the measurements, a panel for each op."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.figure import Figure

from .report import Results, by_op, heading
from .settings import MODEL_OPS


def draw(results: Results, path: Path) -> None:
    ops = by_op(results)
    columns = min(len(ops), 4)
    rows = math.ceil(len(ops) / columns)
    figure = Figure(figsize=(max(4 * columns, 8), 3.4 * rows + 0.8), layout="constrained")
    figure.suptitle(f"{heading(results)} (lower is faster)", fontsize="medium")
    everyone = dict.fromkeys(name for case in results["cases"] for name in case["timings"])
    colors = {name: f"C{index}" for index, name in enumerate(everyone)}
    for panel, (op, cases) in enumerate(ops.items(), 1):
        axes = figure.add_subplot(rows, columns, panel)
        names = list(cases[0]["timings"])
        for index, name in enumerate(names):
            times = [case["timings"][name]["microseconds"] for case in cases]
            if op not in MODEL_OPS:
                axes.plot(times, "o-", label=name, color=colors[name])
            else:
                shift = (index - (len(names) - 1) / 2) * 0.12
                places = [place + shift for place in range(len(cases))]
                axes.plot(places, times, "o", label=name, color=colors[name])
        axes.set(title=op, yscale="log", ylabel="µs a call", xlim=(-0.5, len(cases) - 0.5))
        axes.set_xticks(range(len(cases)), [case["case"] for case in cases], fontsize="small")
        axes.grid(axis="y", alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=120)
