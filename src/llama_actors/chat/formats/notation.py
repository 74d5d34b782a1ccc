"""Reads values in JSON, and in the looser notations that some models write instead."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from llama_actors.chat.formats.reader import Malformed, Reader, Reading

_MOST_DEPTH = 64
_SCALAR = re.compile(r"[\w.+-]*")
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPE = re.compile(
    r"""\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[bfnrt\\/'"])"""
)
_CONTROL_CHARACTERS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
# Templates print scalars with Python's `str`, and so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True, slots=True)
class Notation:
    """It stops at the first character that is out of place, so that a bad call swallows little."""

    loose: bool = False
    """Whether keys may be bare, and strings may be written as in Python."""
    quote: str = '"'
    """The one that the template writes. A marker, such as Gemma 4's `<|"|>`, has raw text inside it."""

    @property
    def has_raw_strings(self) -> bool:
        return self.quote not in _UNESCAPED

    @property
    def _quotes(self) -> tuple[str, ...]:
        return (self.quote, *_UNESCAPED) if self.loose else (self.quote,)

    def value(self, reader: Reader, depth: int = 0) -> Reading[Any]:
        if depth > _MOST_DEPTH:
            raise Malformed
        yield from reader.spaces()
        opener = yield from reader.take("{", "[", *self._quotes)
        if opener == "{":
            return (yield from self.members(reader, depth))
        if opener == "[":
            return (yield from self._items(reader, depth))
        if opener:
            return (yield from self._string(reader, opener))
        return _from_json((yield from reader.run(_SCALAR)))

    def object(self, reader: Reader) -> Reading[dict[str, Any]]:
        yield from reader.expect("{")
        return (yield from self.members(reader))

    def members(self, reader: Reader, depth: int = 0) -> Reading[dict[str, Any]]:
        """The rest of an object, after its brace."""
        members = {}
        yield from reader.spaces()
        closer = yield from reader.take("}")
        while closer != "}":
            key = yield from self.key(reader, ":")
            yield from reader.expect(":")
            members[key] = yield from self.value(reader, depth + 1)
            closer = yield from reader.expect(",", "}")
        return members

    def key(self, reader: Reader, colon: str) -> Reading[str]:
        """`colon` is the character that comes next, and it stays unread."""
        yield from reader.spaces()
        if quote := (yield from reader.take(*self._quotes)):
            return (yield from self._string(reader, quote))
        if not self.loose:
            raise Malformed
        return (yield from reader.run(re.compile(f"[^{re.escape(colon)}{{}}<]*"))).strip()

    def _string(self, reader: Reader, quote: str) -> Reading[str]:
        """The rest of a string, after its quote."""
        if quote not in _UNESCAPED:
            return (yield from reader.through(quote))
        pieces = []
        while True:
            pieces.append((yield from reader.run(_UNESCAPED[quote])))
            found = (yield from reader.take(quote, "\\" + quote, "\\\\")) or (yield from reader.expect("\\"))
            if found == quote and not self.loose:
                return str(_from_json(f'"{"".join(pieces)}"'))
            if found == quote:  # Some templates do not escape quotes, so only what follows can tell.
                found += yield from reader.spaces()
                if (yield from reader.peek(*",:=)]}")) or (yield from reader.at_end()):
                    return _unescaped("".join(pieces))
            pieces.append(found)

    def _items(self, reader: Reader, depth: int) -> Reading[list[Any]]:
        items = []
        yield from reader.spaces()
        closer = yield from reader.take("]")
        while closer != "]":
            items.append((yield from self.value(reader, depth + 1)))
            closer = yield from reader.expect(",", "]")
        return items


JSON = Notation()
_PYTHON = Notation(loose=True)


def decoded(text: str) -> Any:
    """The value of a whole text, in JSON or as Python prints it."""
    with suppress(Malformed):
        return _from_json(text)
    reader = Reader()
    reader.add(text)
    reader.ended = True
    value = reader.complete(_PYTHON.value(reader))
    if not reader.complete(reader.at_end()):
        raise Malformed
    return value


def _from_json(text: str) -> Any:
    try:
        return msgspec.json.decode(_PYTHON_WORDS.get(text, text))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Malformed from None


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        letter, digits = escape[1][0], escape[1][1:]
        return chr(int(digits, 16)) if digits else _CONTROL_CHARACTERS.get(letter, letter)

    try:  # Going through UTF-16 joins the halves of a surrogate pair.
        return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise Malformed from None
