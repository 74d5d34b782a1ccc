"""The image tiles of one job's prompt. Each is encoded on another thread, once the job has reached it.

So a tile that is cached is never encoded, and a job holds the embeddings of only one at a time.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeAlias

from llama_actors.engine.backend import Encoder, Tile
from llama_actors.engine.protocol import Picture

InBackground: TypeAlias = Callable[[Callable[[], Tile | None]], Future[Tile | None]]


class _Span(NamedTuple):
    start: int
    end: int
    picture: Picture
    number: int


class Tiles:
    def __init__(self, pictures: Sequence[Picture], encoder: Encoder, in_background: InBackground) -> None:
        self._spans = [
            _Span(start, end, picture, number)
            for picture in pictures
            for number, (start, end) in enumerate(picture.tiles)
        ]
        self._encoder = encoder
        self._in_background = in_background
        self._latest: tuple[_Span, Future[Tile | None]] | None = None

    @property
    def failure(self) -> BaseException | None:
        return self._latest[1].exception() if self._latest and self._latest[1].done() else None

    def next_edge(self, position: int) -> int | None:
        """Where the tile or the text at this position ends. `None` if only text follows."""
        span = self._span_from(position)
        return span and (span.start if position < span.start else span.end)

    def ready_at(self, position: int) -> Tile | None:
        """The tile at this position, if it has been encoded. If that has not begun, it begins now."""
        span = self._span_from(position)
        assert span
        if not (self._latest and self._latest[0] is span):
            self._latest = span, self._in_background(partial(self._encoder.encode, span.picture, span.number))
        future = self._latest[1]
        return future.result() if future.done() and not future.exception() else None

    def cancel(self) -> None:
        self._encoder.cancel()

    def _span_from(self, position: int) -> _Span | None:
        place = bisect_right(self._spans, position, key=lambda span: span.end)
        return self._spans[place] if place < len(self._spans) else None
