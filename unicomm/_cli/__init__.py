"""The `unicomm` command: its options and its exit status. `_tools` does the work."""

from __future__ import annotations

import typer

from .bench import bench
from .conformance import conformance
from .demo import demo
from .info import info
from .run import run
from .soak import soak
from .tune import tune

app = typer.Typer(
    help="Collectives and fused ops for PyTorch, Paddle and NumPy.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Option parsing stops at the script, so that what follows it is the script's own.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(demo)
app.command()(info)
app.command()(bench)
app.command()(conformance)
app.command()(tune)
app.command()(soak)


def main() -> None:
    app(prog_name="unicomm")
