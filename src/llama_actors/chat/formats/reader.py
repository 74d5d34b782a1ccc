"""Splits a reply into text, reasoning and calls while it arrives in pieces.

A reading is a generator that pauses whenever the text so far cannot decide its next step. So a
parser is straight-line code, and its result cannot depend on where the pieces were cut. Nothing is
read twice, and no more than the start of a marker stays unread between pieces.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeAlias, TypeVar

import msgspec

from llama_actors.messages import ToolCall
from llama_actors.replies import Part, Reasoning, Text

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]

SPACES = " \t\r\n"
_SPACES = re.compile(f"[{SPACES}]*")
_MOST_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
_UNESCAPED = re.compile(r'[^"\\]*')
# Templates print scalars with Python's `str`, and so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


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


def decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(_PYTHON_WORDS.get(text, text))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Malformed from None


class Notation:
    """Reads JSON, or in a subclass a notation that differs only in its strings and keys.

    It stops at the first character that is out of place, so that a bad call swallows little.
    """

    quote = '"'

    def value(self, reader: Reader, depth: int = 0) -> Reading[Any]:
        if depth > _MOST_DEPTH:
            raise Malformed
        yield from reader.spaces()
        opener = yield from reader.take("{", "[", self.quote)
        if opener == "{":
            return (yield from self.members(reader, depth))
        if opener == "[":
            return (yield from self._items(reader, depth))
        if opener:
            return (yield from self.string(reader))
        return decoded((yield from reader.run(_WORD)))

    def object(self, reader: Reader) -> Reading[dict[str, Any]]:
        yield from reader.expect("{")
        return (yield from self.members(reader))

    def members(self, reader: Reader, depth: int = 0) -> Reading[dict[str, Any]]:
        """The rest of an object, after its brace."""
        members = {}
        yield from reader.spaces()
        closer = yield from reader.take("}")
        while closer != "}":
            key = yield from self.key(reader)
            yield from reader.expect(":")
            members[key] = yield from self.value(reader, depth + 1)
            closer = yield from reader.expect(",", "}")
        return members

    def key(self, reader: Reader) -> Reading[str]:
        yield from reader.expect(self.quote)
        return (yield from self.string(reader))

    def string(self, reader: Reader) -> Reading[str]:
        """The rest of a string, after its quote."""
        pieces = ['"']
        while True:
            pieces.append((yield from reader.run(_UNESCAPED)))
            found = (yield from reader.take('"', '\\"', "\\\\")) or (yield from reader.expect("\\"))
            pieces.append(found)
            if found == '"':
                return str(decoded("".join(pieces)))

    def _items(self, reader: Reader, depth: int) -> Reading[list[Any]]:
        items = []
        yield from reader.spaces()
        closer = yield from reader.take("]")
        while closer != "]":
            items.append((yield from self.value(reader, depth + 1)))
            closer = yield from reader.expect(",", "]")
        return items


JSON = Notation()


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
