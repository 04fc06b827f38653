"""Draws the GPU all-reduce and MoE tables of docs/benchmarks.md, which stays their only source."""

from __future__ import annotations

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


def draw(rows: list[Row], across: str, title: str, file: str) -> None:
    """A panel for each W, and a line for each column of times."""
    sizes = dict.fromkeys(row["W"] for row in rows)
    columns = [name for name in rows[0] if name not in ("W", across)]
    libraries = [*dict.fromkeys(name.partition(",")[0] for name in columns)]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"{title}, on ranks that share one H200", fontsize="medium")
    panels = figure.subplots(1, len(sizes), sharey=True)
    for axes, size in zip(panels, sizes, strict=True):
        points = [row for row in rows if row["W"] == size]
        for name in columns:
            axes.plot(
                [row[across] for row in points],
                [float(row[name]) for row in points],
                "o--" if "skewed" in name else "o-",
                color=f"C{libraries.index(name.partition(',')[0])}",
                label=name,
            )
        axes.set(title=f"{size} ranks", xlabel=across, yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.yaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("µs (lower is faster)")
    panels[0].legend(fontsize="small")
    figure.savefig(DOCS / file, dpi=100)


if __name__ == "__main__":
    draw(first_table("### All-reduce"), "Size", "All-reduce in a graph", "gpu_all_reduce.png")
    draw(first_table("### MoE"), "Tokens", "MoE dispatch and combine", "gpu_moe.png")
