"""Draws the GPU all-reduce and MoE tables of docs/benchmarks.md, which stays their only source."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

DOCS = Path(__file__).parents[1] / "docs"

Row = dict[str, str]


def first_table(heading: str) -> list[Row]:
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").partition(f"\n{heading}\n")[2]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    names, _, *rows = (
        [cell.strip() for cell in line[1:-1].split("|")] for line in table.splitlines()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def ratio(cell: str) -> float:
    ours, theirs = map(float, cell.replace(",", "").split("/"))
    return theirs / ours


def panels_of(rows: list[Row], across: str, title: str, value: Callable[[str], float]) -> Figure:
    """A panel for each W, and a line for each further column."""
    sizes = dict.fromkeys(row["W"] for row in rows)
    columns = [name for name in rows[0] if name not in ("W", across)]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    panels = figure.subplots(1, len(sizes), sharey=True)
    for axes, size in zip(panels, sizes, strict=True):
        points = [row for row in rows if row["W"] == size]
        for name in columns:
            values = [value(row[name]) for row in points]
            axes.plot([row[across] for row in points], values, "o-", label=name)
        axes.set(title=f"{size} ranks", xlabel=across)
        axes.grid(axis="y", alpha=0.3)
    panels[0].legend(fontsize="small")
    return figure


def draw_all_reduce() -> None:
    title = "All-reduce of tokens of 5,120 in a graph, on ranks that share one H200"
    figure = panels_of(first_table("### All-reduce"), "Tokens", title, float)
    first = figure.axes[0]
    first.set(ylabel="µs (lower is faster)", yscale="log")
    first.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    first.yaxis.set_major_formatter(ScalarFormatter())
    first.yaxis.set_minor_formatter(NullFormatter())
    figure.savefig(DOCS / "gpu_all_reduce.png", dpi=100)


def draw_moe() -> None:
    title = "MoE dispatch and combine, on ranks that share one H200"
    figure = panels_of(first_table("#### Beside TensorRT-LLM"), "Tokens", title, ratio)
    figure.axes[0].set_ylabel("Times as fast as TensorRT-LLM")
    for axes in figure.axes:
        axes.axhline(1, color="black", linewidth=0.8)
    figure.savefig(DOCS / "gpu_moe.png", dpi=100)


if __name__ == "__main__":
    draw_all_reduce()
    draw_moe()
