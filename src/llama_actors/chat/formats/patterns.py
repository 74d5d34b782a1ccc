"""The fixed text that a format puts around the parts of a reply that vary.

A pattern is that text as the template writes it, with a private-use character as the slot of each part:
`<function={NAME}>`. It is compared and read word by word, with any white space between words. A word is a
marker such as `<tool_call>`, a slot, a closing bracket, a comma, or a run of other characters.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import count, takewhile
from typing import NamedTuple

from llama_actors.chat.formats.reader import Malformed, Reader, Reading

NAME, ID, COUNT, BODY, KEY, VALUE, TEXT, REASONING = SLOTS = tuple(map(chr, range(0xE000, 0xE008)))

_SLOTS = "".join(SLOTS)
MARKER = re.compile(rf"<[^<>\s{_SLOTS}]+>|\[/?[A-Z_]+\]")
_ALONE = rf"{_SLOTS},)\]}}"
WORD = re.compile(rf"{MARKER.pattern}|[{_ALONE}=]|\S(?:(?!{MARKER.pattern})[^\s<={_ALONE}])*=?")
_SLOT_TEXT = re.compile(r"[\w.-]*")


@lru_cache(1024)
def words(pattern: str) -> tuple[str, ...]:
    return tuple(WORD.findall(pattern))


def starts_with_marker(pattern: str) -> bool:
    """Also if the marker goes on with a slot or with attributes."""
    return pattern.lstrip().startswith("<") or bool(MARKER.match(pattern.lstrip()))


def leading_space(pattern: str) -> str:
    return pattern.removesuffix(pattern.lstrip())


def trailing_space(pattern: str) -> str:
    return pattern.removeprefix(pattern.rstrip())


def beginnings(pattern: str) -> list[str]:
    """The pattern up to the end of each word, from none to all."""
    return ["", *(pattern[: word.end()] for word in WORD.finditer(pattern))]


def split_shared_start(pattern: str, other: str) -> tuple[str, str]:
    """Split a pattern after the words that the other begins with too."""
    shared = beginnings(pattern)[_count_equal(words(pattern), words(other))]
    return shared, pattern.removeprefix(shared)


def split_shared_end(pattern: str, other: str) -> tuple[str, str]:
    """Split a pattern before the words that the other ends with too."""
    starts = [*(word.start() for word in WORD.finditer(pattern)), len(pattern)]
    at = starts[-1 - _count_equal(words(pattern)[::-1], words(other)[::-1])]
    return pattern[:at], pattern[at:]


def without_start(pattern: str, start: str) -> str:
    """Like `str.removeprefix`, but by words."""
    shared, rest = split_shared_start(pattern, start)
    return rest if words(shared) == words(start) else pattern


def _count_equal(some: Iterable[str], others: Iterable[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(some, others, strict=False))))


class Match(NamedTuple):
    pattern: str
    name: str
    """What stood in the pattern's `NAME`, if it has one."""
    spaces: str
    """White space after the pattern, which was read in looking for a longer one."""


def match(reader: Reader, patterns: Iterable[str]) -> Reading[Match]:
    """Read the longest of these patterns, or raise `Malformed` at the first word that is out of place."""
    candidates, name = list(patterns), ""
    for depth in count():
        complete = next((pattern for pattern in candidates if len(words(pattern)) == depth), None)
        candidates = [pattern for pattern in candidates if len(words(pattern)) > depth]
        upcoming = {words(pattern)[depth] for pattern in candidates}
        spaces = (yield from reader.spaces()) if upcoming else ""
        slot = min(upcoming.intersection(SLOTS), default=None)
        word: str | None
        if slot and (text := (yield from reader.run(_SLOT_TEXT))):
            word = text if text in upcoming else slot
            name = text if word == NAME else name
        else:
            word = yield from reader.take(*sorted(upcoming.difference(SLOTS), key=len, reverse=True))
        if word is None:
            break
        candidates = [pattern for pattern in candidates if words(pattern)[depth] == word]
    if complete is None:
        raise Malformed
    return Match(complete, name, spaces)
