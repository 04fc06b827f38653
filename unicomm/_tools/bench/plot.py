"""Draws the measurements: each op's latency, and beside it a collective's bus bandwidth."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.figure import Figure

from .report import Results, by_op, heading
from .settings import MODEL_OPS

_TIME = "microseconds", "µs a call (lower is faster)", "log"
_BANDWIDTH = "bus_gb_per_s", "bus GB/s (higher is faster)", "linear"


def draw(results: Results, path: Path) -> None:
    ops = by_op(results)
    panels = [(op, *kind) for op in ops if op not in MODEL_OPS for kind in (_TIME, _BANDWIDTH)]
    panels += ((op, *_TIME) for op in ops if op in MODEL_OPS)
    columns = min(len(panels), 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(4 * columns, 8), 3.4 * rows + 0.4), layout="constrained")
    figure.suptitle(heading(results), fontsize="medium")
    everyone = dict.fromkeys(name for case in results["cases"] for name in case["timings"])
    colors = {name: f"C{index}" for index, name in enumerate(everyone)}
    for panel, (op, field, label, scale) in enumerate(panels, 1):
        axes, cases = figure.add_subplot(rows, columns, panel), ops[op]
        names = list(cases[0]["timings"])
        for index, name in enumerate(names):
            values = [case["timings"][name][field] for case in cases]
            if op not in MODEL_OPS:
                axes.plot(values, "o-", label=name, color=colors[name])
            else:
                shift = (index - (len(names) - 1) / 2) * 0.12
                places = [place + shift for place in range(len(cases))]
                axes.plot(places, values, "o", label=name, color=colors[name])
        axes.set(title=op, yscale=scale, ylabel=label, xlim=(-0.5, len(cases) - 0.5))
        axes.set_xticks(range(len(cases)), [case["case"] for case in cases], fontsize="small")
        axes.grid(axis="y", alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=120)
