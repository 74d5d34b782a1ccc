"""Input and output, for a person at a terminal or for a pipe."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

import rich.progress
import typer
from rich.cells import cell_len, set_cell_size
from rich.console import Console

from llama_actors.progress import Progress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STAGES = {"download": "Downloading", "convert": "Converting", "load": "Loading"}


def printable(text: str) -> str:
    """A model can write escape sequences, and a terminal would obey them."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    """A pipe gets the text exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def aside(text: str, end: str = "\n") -> None:
    """A remark that is no part of the output."""
    dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    shown = typer.style(printable(text), dim=True) if dim else printable(text)
    print(shown, end=end, file=sys.stderr, flush=True)


def complain(error: object) -> None:
    print("llama-actors:", *printable(str(error)).splitlines(), file=sys.stderr)


def write_table(rows: Sequence[Sequence[object]]) -> None:
    """Columns line up on a terminal, and a pipe gets tabs. No cell can add a column or a row."""
    cells = [[re.sub(r"\s", " ", printable(str(cell))) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (set_cell_size(cell, width) for cell, width in zip(row, widths, strict=True))
        write(("  ".join(padded).rstrip() if sys.stdout.isatty() else "\t".join(row)) + "\n")


@contextmanager
def utf8_input() -> Iterator[TextIO]:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text; convert it, as with iconv -t utf-8") from None


@contextmanager
def progress_bars() -> Iterator[Callable[[Progress], None]]:
    """Draws on stderr if that is a terminal, and leaves nothing behind."""
    with _bars() as bars:
        tasks: dict[str, rich.progress.TaskID] = {}

        def show(progress: Progress) -> None:
            if progress.stage not in tasks:
                tasks[progress.stage] = bars.add_task(_STAGES[progress.stage], total=None)
            bars.update(tasks[progress.stage], completed=progress.done, total=progress.total or None)

        yield show


def counting_bar(*, hidden: bool) -> rich.progress.Progress:
    """Like `progress_bars`, for work that writes to standard output meanwhile."""
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    return _bars(*columns, hidden=hidden, redirect_stdout=False)


def _bars(
    *columns: rich.progress.ProgressColumn, hidden: bool = False, **options: Any
) -> rich.progress.Progress:
    # Left to itself, rich takes a pipe for a terminal when a variable such as FORCE_COLOR is set.
    console = Console(stderr=True, force_terminal=sys.stderr.isatty())
    disable = hidden or not console.is_terminal
    return rich.progress.Progress(*columns, console=console, transient=True, disable=disable, **options)
