"""What `chat` and `run` share: opening a model, and showing a reply."""

import sys
from collections.abc import Iterable
from typing import Unpack

from llama_actors import Done, ModelOptions, Reasoning, Reply, Text, blocking
from llama_actors.cli.terminal import aside, progress_bars, write
from llama_actors.replies import Event


def open_for_one(source: str, **options: Unpack[ModelOptions]) -> blocking.Model:
    """With one slot, all of the memory for context goes to the one conversation."""
    with progress_bars() as report:
        return blocking.open_model(source, **options | ModelOptions(slots=1, progress=report))


def show(events: Iterable[Event]) -> Reply:
    """Only the answer goes to standard output. Reasoning is for a person, if one is watching."""
    reasoning = False
    for event in events:
        match event:
            case Reasoning(text) if sys.stderr.isatty():
                aside(text, end="")
                reasoning = True
            case Text(text):
                if reasoning:
                    aside("\n")
                    reasoning = False
                write(text)
            case Done(reply):
                write("\n")
    return reply
