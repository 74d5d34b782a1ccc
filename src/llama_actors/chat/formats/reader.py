"""Splits a reply into text, reasoning and calls while it arrives in pieces.

A reading is a generator that pauses whenever the text so far cannot decide its next step. So a
parser is straight-line code, and its result cannot depend on where the pieces were cut. Nothing is
read twice, and no more than the start of a marker stays unread between pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from llama_actors.messages import ToolCall
from llama_actors.replies import Part, Reasoning, Text

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]

SPACES = " \t\r\n"
_SPACES = re.compile(f"[{SPACES}]*")


class Malformed(Exception):
    """What looked like a call is not one."""


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._position = 0
        self._recorded: list[str] | None = None

    def add(self, piece: str) -> None:
        self._text, self._position = self._text[self._position :] + piece, 0

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        recorded, self._recorded = self._recorded, None
        return "".join(recorded or ())

    def peek(self, *choices: str) -> Reading[str | None]:
        """The first of these that comes next, if any."""
        for choice in choices:
            while (ahead := self._text[self._position : self._position + len(choice)]) != choice:
                if self.ended or not choice.startswith(ahead):
                    break
                yield
            else:
                return choice
        return None

    def at_end(self) -> Reading[bool]:
        while not self.ended and self._position == len(self._text):
            yield
        return self._position == len(self._text)

    def take(self, *choices: str) -> Reading[str | None]:
        found = yield from self.peek(*choices)
        if found:
            self._advance(self._position + len(found))
        return found

    def expect(self, *choices: str) -> Reading[str]:
        """One of these, after any white space."""
        yield from self.spaces()
        found = yield from self.take(*choices)
        if found is None:
            raise Malformed
        return found

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters, given as `[...]*`."""
        pieces = []
        while True:
            match = characters.match(self._text, self._position)
            pieces.append(self._advance(match.end() if match else self._position))
            if self.ended or self._position < len(self._text):
                return "".join(pieces)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def stream(self, sink: Callable[[str], None], *markers: str) -> Reading[str | None]:
        """Pass on the text up to the first of these markers, which stays unread, or else to the end."""
        while True:
            match = (
                _marker_or_its_start(markers, self.ended).search(self._text, self._position)
                if markers
                else None
            )
            sink(self._advance(match.start() if match else len(self._text)))
            if match and match[1]:
                return match[1]
            if self.ended:
                return None
            yield

    def through(self, marker: str) -> Reading[str]:
        """The text before a marker that has to come. The marker is read too."""
        pieces: list[str] = []
        yield from self.stream(pieces.append, marker)
        if not (yield from self.take(marker)):
            raise Malformed
        return "".join(pieces)

    def complete(self, reading: Reading[Result]) -> Result:
        """The result of a reading, once the text has ended and so it cannot pause."""
        try:
            next(reading)
        except StopIteration as done:
            result: Result = done.value
            return result
        raise AssertionError("the text has not ended")

    def _advance(self, position: int) -> str:
        passed, self._position = self._text[self._position : position], position
        if self._recorded is not None:
            self._recorded.append(passed)
        return passed


@lru_cache(256)
def _marker_or_its_start(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Where one marker begins another, the longer wins, so it has to be waited for."""
    starts = (re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker)))
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    return re.compile("|".join([*(() if ended else starts), f"({whole})"]))


class Output:
    """Collects the parts of a reply. White space waits here until it is known not to touch a block."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._spaces: list[str] = []
        self._at_edge = False

    def text(self, piece: str) -> None:
        self._write(Text, piece)

    def reasoning(self, piece: str) -> None:
        self._write(Reasoning, piece)

    def last_text(self, piece: str) -> None:
        """Text that no block can follow, so that nothing has to wait."""
        if self._at_edge:
            piece = piece.lstrip(SPACES)
        elif self._spaces:
            piece, self._spaces = "".join(self._spaces) + piece, []
        if piece:
            self._at_edge = False
            self.parts.append(Text(piece))

    def calls(self, calls: list[ToolCall]) -> None:
        self.edge()
        self.parts += calls

    def edge(self) -> None:
        """A block begins or ends here."""
        self._spaces, self._at_edge = [], True

    def _write(self, kind: type[Text] | type[Reasoning], piece: str) -> None:
        if self._at_edge:
            piece = piece.lstrip(SPACES)
        if body := piece.rstrip(SPACES):
            self.parts.append(kind("".join(self._spaces) + body))
            self._spaces, self._at_edge = [], False
        if len(body) < len(piece):
            self._spaces.append(piece[len(body) :])


class Parser:
    """For one reply. It never raises: whatever it cannot make sense of is text."""

    def __init__(self, read: Callable[[Reader, Output], Reading[None]]) -> None:
        self._reader, self._output = Reader(), Output()
        self._reading = read(self._reader, self._output)

    def feed(self, text: str) -> list[Part]:
        """Return the parts that this piece makes final."""
        self._reader.add(text)
        next(self._reading, None)
        parts, self._output.parts = self._output.parts, []
        return parts

    def finish(self) -> list[Part]:
        """Return what was held back, now that nothing follows."""
        self._reader.ended = True
        return self.feed("")
