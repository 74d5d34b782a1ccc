"""Reads text that arrives in pieces as if it were all there.

A reading is a generator that pauses whenever the text so far cannot decide its next step. So a
parser is straight-line code, and its result cannot depend on where the pieces were cut. Nothing is
read twice, and no more than the start of a marker stays unread between pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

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
        """Which of these comes next, if any. None of them may begin another."""
        while True:
            undecided = False
            for choice in choices:
                ahead = self._text[self._position : self._position + len(choice)]
                if ahead == choice:
                    return choice
                undecided |= choice.startswith(ahead)
            if self.ended or not undecided:
                return None
            yield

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
        pattern = _marker_or_its_start(markers)
        while True:
            match = pattern.search(self._text, self._position) if markers else None
            sink(self._advance(match.start() if match else len(self._text)))
            if match and match[1]:
                return match[1]
            if self.ended:
                sink(self._advance(len(self._text)))
                return None
            yield

    def through(self, marker: str) -> Reading[str]:
        """The text before a marker that has to come. The marker is read too."""
        pieces: list[str] = []
        yield from self.stream(pieces.append, marker)
        if not (yield from self.take(marker)):
            raise Malformed
        return "".join(pieces)

    def _advance(self, position: int) -> str:
        passed, self._position = self._text[self._position : position], position
        if self._recorded is not None:
            self._recorded.append(passed)
        return passed


@cache
def _marker_or_its_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = (re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker)))
    return re.compile("|".join([f"({'|'.join(map(re.escape, markers))})", *starts]))
