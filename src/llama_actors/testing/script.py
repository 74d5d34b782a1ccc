"""What a test holds of a scripted model."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, TypeAlias

from msgspec import Meta

from llama_actors.hosting.replicas import STAND_INS
from llama_actors.messages import Message, ToolCall
from llama_actors.testing.backend import Faults
from llama_actors.testing.stage import Stage
from llama_actors.testing.vocabulary import Prompt, write_gguf
from llama_actors.validation import absolute, checked_text, converted

Line: TypeAlias = str | ToolCall | Message
"""One reply. A `Message` can have reasoning, text and several calls."""
Replies: TypeAlias = Line | Iterable[Line] | Callable[[Prompt], Line]

_Count = Annotated[int, Meta(ge=0, le=1 << 24)]


class Script(os.PathLike[str]):
    """A source for `open_model` or `ModelSpec` that says what it is told to, one byte to a token.

    `replies` is one reply for every prompt, a list to give out in order, or a function of the `Prompt`.
    `str(script)` is a path that names it, in this process, for as long as the script is referred to.
    """

    def __init__(self, replies: Replies, *, tokens_per_second: float = math.inf) -> None:
        pace = converted("tokens_per_second", tokens_per_second, Annotated[float, Meta(ge=0.001)])
        self._faults = Faults(step_seconds=1 / pace)
        self._stage = Stage(_answerer(replies), self._faults)
        folder = tempfile.mkdtemp(prefix="llama-actors-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._path = Path(folder, "script.gguf")
        write_gguf(self._path)
        STAND_INS[absolute(self._path)] = self._stage

    @property
    def prompts(self) -> list[Prompt]:
        """Each that it has been given, in order. A request that resumes after a crash counts once."""
        return self._stage.prompts.copy()

    def crash(self, *, after_tokens: int = 0, times: int = 1) -> None:
        """Crash the engine once it has written this many more tokens, and is asked for another."""
        self._faults.crash(converted("after_tokens", after_tokens, _Count), converted("times", times, _Count))

    def fail_load(self, *, times: int = 1) -> None:
        """Fail the next loads, whether they are first openings or restarts."""
        self._faults.fail_load(converted("times", times, _Count))

    def stall(self, *, after_tokens: int = 0) -> None:
        """Hang the engine once it has written this many more tokens, until `resume`."""
        self._faults.stall(converted("after_tokens", after_tokens, _Count))

    def resume(self) -> None:
        """End a stall, or call off one that has not begun."""
        self._faults.stall(math.inf)

    def __fspath__(self) -> str:
        return str(self._path)

    __str__ = __fspath__


def _answerer(replies: Replies) -> Callable[[Prompt], Message]:
    if callable(replies):
        return lambda prompt: _as_message(replies(prompt))
    if isinstance(replies, str | bytes | Mapping) or not isinstance(replies, Iterable):
        only = _as_message(replies)
        return lambda prompt: only
    lines = iter(replies)

    def next_line(prompt: Prompt) -> Message:
        for line in lines:
            return _as_message(line)
        raise LookupError("its replies have run out")

    return next_line


def _as_message(line: object) -> Message:
    match line:
        case str():
            return Message("assistant", checked_text("a reply", line))
        case ToolCall():
            return Message("assistant", tool_calls=(line,))
        case Message():
            return line
    raise TypeError(f"a reply must be a str, a ToolCall or a Message, not {type(line).__name__}")
