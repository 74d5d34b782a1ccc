"""Reads JSON, and notations that differ from it only in their strings and keys."""

import re
from typing import Any

import msgspec

from llama_actors.chat.formats.reader import Malformed, Reader, Reading

MOST_DEPTH = 64

_WORD = re.compile(r"[\w.+-]*")
_UNESCAPED = re.compile(r'[^"\\]*')
# Templates print scalars with Python's `str`, and so models have learned to.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(_PYTHON_WORDS.get(text, text))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Malformed from None


class Notation:
    """Stops at the first character that is out of place, so that a bad call swallows little."""

    quote = '"'

    def value(self, reader: Reader, depth: int = 0) -> Reading[Any]:
        if depth > MOST_DEPTH:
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
