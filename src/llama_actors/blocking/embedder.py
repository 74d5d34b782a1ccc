"""A pool. Texts are read on the caller's thread, since a database cursor may be what yields them."""

from collections.abc import Generator, Iterable
from typing import Self, Unpack

import llama_actors
from llama_actors.blocking.feeds import Relay
from llama_actors.blocking.loop import Lifetime, calling
from llama_actors.embeddings.embedder import CHUNKS_AHEAD, Array, EmbedderInfo, Embeddings, Ranked
from llama_actors.embeddings.options import EmbedderOptions, EmbedOptions, Overflow
from llama_actors.feeds import OnError, check_many
from llama_actors.validation import StrPath


class EmbeddingStream:
    """Gives `Embeddings` in input order. Leaving its `with` block drops what is still queued."""

    def __init__(self, chunks: Generator[Embeddings, None, None]) -> None:
        self.done = 0
        """How many texts' vectors it has given."""
        self._chunks = chunks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._chunks.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Embeddings:
        chunk = next(self._chunks)
        self.done += len(chunk.texts)
        return chunk


class Embedder(Lifetime[llama_actors.Embedder]):
    """`llama_actors.Embedder`, blocking. Any number of threads may use it, and their texts batch."""

    @property
    def info(self) -> EmbedderInfo:
        return self._handle.info

    def embed(self, texts: str | Iterable[str], **options: Unpack[EmbedOptions]) -> Array:
        """See `llama_actors.Embedder.embed`."""
        given = texts if isinstance(texts, str) else _listed("texts", texts)
        return self._loop.wait(self._handle.embed, given, **options)

    def stream(
        self,
        texts: Iterable[str],
        *,
        chunk_size: int = 256,
        on_error: OnError | None = "raise",
        **options: Unpack[EmbedOptions],
    ) -> EmbeddingStream:
        """`embed`, in chunks, reading at most two of them ahead of the caller."""
        check_many("texts", texts)
        relay = Relay(texts, self)
        stream = self._loop.call(
            self._handle.stream, relay.source(), chunk_size=chunk_size, on_error=on_error, **options
        )
        return EmbeddingStream(relay.results(stream, items_each=chunk_size, ahead=CHUNKS_AHEAD))

    def rerank(
        self, query: str, documents: Iterable[str], *, overflow: Overflow | None = None
    ) -> list[Ranked]:
        """See `llama_actors.Embedder.rerank`."""
        texts = _listed("documents", documents)
        return self._loop.wait(self._handle.rerank, query, texts, overflow=overflow)

    stats = calling(llama_actors.Embedder.stats)
    tree = calling(llama_actors.Embedder.tree)

    def __repr__(self) -> str:
        return f"<blocking Embedder {self.info.name!r}>"


def open_embedder(source: StrPath, **options: Unpack[EmbedderOptions]) -> Embedder:
    """Load a pool, with the arguments and errors of `llama_actors.open_embedder`.

    Use it in a `with` block, or call its `close`, or leave that to the program's exit.
    """
    return Embedder(llama_actors.open_embedder(source, **options))


def _listed(name: str, texts: Iterable[str]) -> list[str]:
    check_many(name, texts)
    return list(texts)
