"""The tokens that stand for a prompt's images.

They are the projector's markers, and a negative token for each row of a tile. Those are a hash of the image's
content, so every cache, and the choice of a replica, tells images apart just as it tells texts apart.
"""

import hashlib
import math
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeAlias

import anyio

from llama_actors.actors.tasks import ThreadLimit, in_thread
from llama_actors.engine.protocol import Measured, Picture, ProjectorFile
from llama_actors.errors import LoadError
from llama_actors.images import Image, size_to_read

FindProjector: TypeAlias = Callable[[], Awaitable[tuple[ProjectorFile, str] | None]]
"""Gives the file, and a text that changes whenever the file does."""

_MOST_REMEMBERED = 1024
_MOST_SHRINKS = 8


@dataclass(frozen=True, slots=True)
class Layout:
    width: int
    height: int
    tokens: "array[int]"
    tiles: list[tuple[int, int]]
    """Where each begins and ends among the tokens."""

    def placed(self, image: Image, start: int) -> Picture:
        tiles = [(start + first, start + end) for first, end in self.tiles]
        return Picture(image.data, self.width, self.height, tiles)


class Vision:
    """Lays out one model's images. Its projector is looked for when the first image comes."""

    def __init__(
        self,
        find: FindProjector,
        measure: Callable[[ProjectorFile, int, int], Awaitable[Measured]],
        batch_size: int,
    ) -> None:
        self.projector: ProjectorFile | None = None
        self._find = find
        self._measure = measure
        self._batch_size = batch_size
        self._identity = ""
        self._finding = anyio.Lock()
        self._decoding = ThreadLimit(2)  # A picture may take hundreds of megabytes.
        self._layouts: dict[str, Layout] = {}  # By digest. The least recently used is first.

    async def lay_out(self, images: Sequence[Image]) -> list[Layout]:
        async with self._finding:
            if not self.projector and (found := await self._find()):
                self.projector, self._identity = found
        if not self.projector:
            raise ValueError(
                "this model takes no images, since no projector was found beside it; if it has one, open it "
                "with projector=..."
            )
        digests = await in_thread(lambda: [image.digest for image in images])
        layouts = []
        for image, digest in zip(images, digests, strict=True):
            known = self._layouts.pop(digest, None)
            layouts.append(known or await self._new_layout(self.projector, image))
            self._layouts[digest] = layouts[-1]
            if len(self._layouts) > _MOST_REMEMBERED:
                del self._layouts[next(iter(self._layouts))]
        return layouts

    async def _new_layout(self, projector: ProjectorFile, image: Image) -> Layout:
        """A tile whose rows see each other must fit in a batch, so its picture shrinks until it does."""
        width, height = await in_thread(partial(size_to_read, image.data), self._decoding)
        for _ in range(_MOST_SHRINKS):
            measured = await self._measure(projector, width, height)
            tiles = _tiles_in(measured.tokens)
            rows = max(end - start for start, end in tiles)
            if measured.causal or rows <= self._batch_size:
                key = f"{self._identity} {image.digest} {width} {height}".encode()
                return Layout(width, height, _hashed(measured.tokens, key), tiles)
            # The projector may have scaled it down already, so this can take a few tries.
            scale = 0.95 * math.sqrt(self._batch_size / rows)
            width, height = max(int(width * scale), 1), max(int(height * scale), 1)
        raise LoadError(
            f"this model reads an image's {rows} tokens at once; raise batch_size to at least that"
        )


def _tiles_in(tokens: list[int]) -> list[tuple[int, int]]:
    tiles, end = [], 0
    for token, run in groupby(tokens):
        start, end = end, end + len(list(run))
        if token < 0:
            tiles.append((start, end))
    return tiles


def _hashed(tokens: list[int], key: bytes) -> "array[int]":
    noise = array("I", hashlib.shake_256(key).digest(4 * len(tokens)))
    return array(
        "i", (-1 - (bits >> 1) if token < 0 else token for token, bits in zip(tokens, noise, strict=True))
    )
