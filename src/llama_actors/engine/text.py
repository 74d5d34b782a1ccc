"""Turns a request's token bytes into text that is safe to stream."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property


class TextAssembler:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, piece: bytes) -> str:
        """Return the text that this piece makes final."""
        text, start = self._held + self._decoder.decode(piece), 0
        if not self._held and self._index.first_characters.isdisjoint(text):
            return text
        # The stop that ends first wins, so the result does not depend on how tokens split the text.
        for end in range(len(self._held) + 1, len(text) + 1):
            start = self._index.start_of_partial(text, start, end)
            if start < end and self._index.ends_with_stop(text[start:end]):
                self.stopped, self._held = True, ""
                return text[: end - max(len(stop) for stop in self._stops if text.endswith(stop, 0, end))]
        self._held = text[start:]
        return text[:start]

    def resume(self, latest_first: Iterable[bytes]) -> None:
        """Continue after pieces that held no stop. Only the last few can begin one, so no more are read."""
        longest, tail = max(map(len, self._stops), default=0), b""
        for piece in latest_first:
            tail = piece + tail
            if len(tail) > 4 * (longest + 2):  # A character has up to four bytes, and each end may split one.
                break
        text = self._decoder.decode(tail)
        self._held = text[self._index.start_of_partial(text, max(len(text) - longest, 0), len(text)) :]

    def flush(self) -> str:
        """Return the held text, now that no stop string can follow. Half a character is dropped."""
        held, self._held = self._held, ""
        return held

    @cached_property
    def _index(self) -> "_StopIndex":
        return _StopIndex(self._stops)


class _StopIndex:
    """Stop strings in sorted order, forwards and backwards, so that each question is one binary search."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.first_characters = {stop[0] for stop in stops}
        self._forwards = sorted(stops)
        self._backwards: list[str] = []  # Without those that end with another, which would hide it.
        for stop in sorted(stop[::-1] for stop in stops):
            if not (self._backwards and stop.startswith(self._backwards[-1])):
                self._backwards.append(stop)

    def start_of_partial(self, text: str, start: int, end: int) -> int:
        """The first position from `start` on at which the text up to `end` begins a stop, or else `end`."""
        for at in range(start, end):
            if text[at] in self.first_characters:
                part = text[at:end]
                if self._forwards[bisect_left(self._forwards, part) % len(self._forwards)].startswith(part):
                    return at
        return end

    def ends_with_stop(self, text: str) -> bool:
        backwards = text[::-1]
        return backwards.startswith(self._backwards[bisect_right(self._backwards, backwards) - 1])
