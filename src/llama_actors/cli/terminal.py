"""Output for a person at a terminal."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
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


@contextmanager
def progress_bars() -> Iterator[Callable[[Progress], None]]:
    """Draws on stderr if that is a terminal, and leaves nothing behind."""
    console = Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        tasks: dict[str, rich.progress.TaskID] = {}

        def show(progress: Progress) -> None:
            if progress.stage not in tasks:
                tasks[progress.stage] = bars.add_task(_STAGES[progress.stage], total=None)
            bars.update(tasks[progress.stage], completed=progress.done, total=progress.total or None)

        yield show
