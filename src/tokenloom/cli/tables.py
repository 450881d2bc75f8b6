"""Tables, and the flags for result files, that several commands share."""

import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from tokenloom.core.errors import ConfigError

JsonFile = Annotated[Path | None, typer.Option("--json", help="Also write the results to this JSON file.")]
PlotFile = Annotated[Path | None, typer.Option("--plot", help="Also draw the results into this PNG, SVG or PDF file.")]


def check_result_files(*files: Path | None, plot: Path | None = None) -> None:
    """Before a long run, not after it."""
    for path in filter(None, (*files, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise ConfigError(f"{path} cannot be written: it must be a file in a folder that exists.")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError('--plot needs matplotlib. In the checkout, run: pip install ".[plot]"')


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text, and the others numbers."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, name in enumerate(columns):
        table.add_column(name, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 400  # a pipe gets whole lines
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def number(value: float | None, form: str = ",.1f", scale: float = 1.0) -> str:
    return "-" if value is None else format(value * scale, form)
