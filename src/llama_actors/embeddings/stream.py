"""Embeds a source of any length, a few chunks at a time."""

from collections import deque
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup

from llama_actors.actors.tasks import Signal
from llama_actors.embeddings.dispatcher import Call
from llama_actors.embeddings.inputs import Inputs
from llama_actors.embeddings.results import Embeddings
from llama_actors.embeddings.service import Service

_CHUNKS_AHEAD = 2
"""One for the workers to finish, and one for them to go on to."""


class EmbeddingStream:
    """Gives `Embeddings` in input order. Leaving its `async with` block drops what is still queued.

    The source is read by a task of the pool's, so a source that pauses does not hold back finished
    chunks, and the block holds no cancel scope, so it is safe to `yield` inside it.
    """

    def __init__(
        self,
        service: Service,
        group: TaskGroup,
        source: Iterable[str] | AsyncIterable[str],
        chunk_size: int,
        options: Mapping[str, Any],
    ) -> None:
        self.done = 0
        """How many texts' vectors it has given."""
        self._service = service
        self._group = group
        self._source = source
        self._chunk_size = chunk_size
        self._options = options
        self._read_count = 0
        self._chunks: deque[tuple[list[str], Call, Inputs]] = deque()
        self._ending: Exception | None = None
        self._changed = Signal()
        self._reading: anyio.CancelScope | None = None

    async def __aenter__(self) -> Self:
        if self._reading:
            raise RuntimeError("a stream can be entered only once")
        self._service.dispatcher.check_usable()
        self._reading = anyio.CancelScope()
        self._group.start_soon(self._read, self._reading)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        if not self._reading:
            raise RuntimeError("enter the stream first: async with pool.stream(texts) as stream")
        return self

    async def __anext__(self) -> Embeddings:
        self.__aiter__()
        try:
            while not self._chunks:
                if self._ending:
                    raise self._ending
                self._service.dispatcher.check_usable()
                await self._changed.wait()
            texts, call, inputs = self._chunks[0]
            await call.wait()  # If this is cancelled, the chunk is still there for the next try.
            if not self._chunks:
                raise StopAsyncIteration  # Another task left the block.
            self._chunks.popleft()
            self._changed.notify()
            vectors = self._service.vectors(call, self._options)
        except Exception:
            self._close()
            raise
        self.done += len(texts)
        return Embeddings(
            start=call.first_index,
            texts=texts,
            vectors=vectors,
            tokens=sum(map(len, inputs.tokens)),
            truncated=tuple(inputs.truncated),
        )

    def _close(self) -> None:
        if self._reading:
            self._reading.cancel()
        self._ending = StopAsyncIteration()
        while self._chunks:
            self._service.dispatcher.end(self._chunks.pop()[1])
        self._changed.notify()

    async def _read(self, scope: anyio.CancelScope) -> None:
        texts: list[str] = []
        try:
            with scope:
                if isinstance(self._source, AsyncIterable):
                    async for text in self._source:
                        texts = await self._add(texts, text)
                else:
                    for text in self._source:
                        texts = await self._add(texts, text)
                if texts:
                    await self._submit(texts)
                self._ending = StopAsyncIteration()
        except Exception as error:
            self._ending = self._ending or error
        finally:
            self._changed.notify()

    async def _add(self, texts: list[str], text: str) -> list[str]:
        texts.append(text)
        if len(texts) < self._chunk_size:
            return texts
        await self._submit(texts)
        return []

    async def _submit(self, texts: list[str]) -> None:
        # Chunks that took turns would finish together, and leave the workers idle until the next was read.
        earlier = self._chunks[-1][1] if self._chunks else None
        call, inputs = await self._service.submit(
            texts, self._options, first_index=self._read_count, follows=earlier
        )
        if self._ending:  # The block was left just as the tokens were ready.
            self._service.dispatcher.end(call)
        else:
            self._chunks.append((texts, call, inputs))
        self._read_count += len(texts)
        self._changed.notify()
        while len(self._chunks) >= _CHUNKS_AHEAD:
            await self._changed.wait()
