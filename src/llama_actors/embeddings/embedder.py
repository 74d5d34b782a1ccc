"""What an application holds of a pool, and the path that its calls take: tokens, workers, then vectors."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self, TypeAlias, TypeVar, Unpack

from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import Meta
from msgspec.structs import replace

from llama_actors import tracing
from llama_actors.actors import ChildStatus
from llama_actors.actors.tasks import in_thread
from llama_actors.embeddings.dispatcher import PoolDispatcher, Submission, shortest_first
from llama_actors.embeddings.inputs import Framed, Framer, Inputs, checked_input
from llama_actors.embeddings.options import EmbedOptions, EmbedSettings, Overflow
from llama_actors.errors import InvalidOutput
from llama_actors.feeds import Feed, OnError, check_many, checked_on_error, for_each
from llama_actors.hosting.replicas import ReplicaStats
from llama_actors.llama.embedder import Pooling
from llama_actors.log import Logger
from llama_actors.validation import checked, converted

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[np.float32]"


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Embeddings:
    """Consecutive texts of a stream, and their vectors."""

    start: int
    """How many texts came before these."""
    texts: list[str] = field(repr=False)
    vectors: Array = field(repr=False)
    tokens: int
    truncated: tuple[int, ...]
    """The texts that were cut, by their index in the whole stream."""
    errors: Mapping[int, Exception] = field(default_factory=dict)
    """With `on_error="return"`, why each text failed, by the same index. Its vector is all zeros."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Ranked:
    index: int
    document: str
    score: float
    """The classifier's raw output. Higher is more relevant."""
    tokens: int
    """In the query and the document together."""
    truncated: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedderInfo:
    name: str
    path: Path
    architecture: str
    pooling: Pooling
    dimensions: int
    """Of a vector, unless a call asks for another number."""
    context_size: int
    batch_size: int
    workers: int
    threads: int
    """Of all the workers together."""
    replicas: int = 1
    """Each has these workers and threads."""
    metadata: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedderStats:
    """A snapshot. The counters run from the opening of the pool, through restarts."""

    active: int
    """Texts that workers have now."""
    queued: int
    restarts: int
    pid: int
    """Of the process that computes; with several replicas, of the first."""
    batches: int
    texts: int
    tokens: int
    truncated: int
    replicas: tuple[ReplicaStats, ...] = field(default=(), repr=False)


log = Logger("llama_actors.embedder")

Result = TypeVar("Result")

CHUNKS_AHEAD = 2
"""One for the workers to finish, and one for them to go on to."""
_MOST_TEXTS_ON_THE_LOOP = 4096


class Embedder:
    """An open pool, from `open_embedder` or from a supervisor. It stays valid through restarts.

    Any number of tasks on one event loop may use it, and their texts share batches. Cancelling a call drops
    what it still has queued.
    """

    def __init__(
        self,
        info: EmbedderInfo,
        pool: PoolDispatcher,
        framer: Framer,
        defaults: EmbedSettings,
        readers: TaskGroup,
        status: Callable[[], ChildStatus],
    ) -> None:
        self.info = info
        self._pool = pool
        self._framer = framer
        self._defaults = defaults
        self._readers = readers
        self._status = status
        self._truncated = 0

    async def embed(self, texts: str | Iterable[str], **options: Unpack[EmbedOptions]) -> Array:
        """Return a float32 row for each text, in their order. One string gives one vector.

        Raises:
            TextOverflow: A text is too long, and `overflow` is not `"truncate"`. Nothing was computed.
            ActorCrashed: One of these texts crashes the worker.

        Example:
            scores = await pool.embed(documents) @ await pool.embed("a cat", kind="query")
        """
        if isinstance(texts, str):
            vector: Array = (await self.embed([texts], **options))[0]
            return vector
        settings = self._parse(options)
        check_many("texts", texts)
        with tracing.span("embeddings", self.info.name) as span:
            submission, inputs = await self._submit(listed := list(texts), settings)
            _note_tokens(span, inputs)
            await self._wait(submission)
            return await _off_the_loop(listed, lambda: self._vectors(submission, settings))

    def stream(
        self,
        texts: Iterable[str] | AsyncIterable[str],
        *,
        chunk_size: int = 256,
        on_error: OnError | None = "raise",
        **options: Unpack[EmbedOptions],
    ) -> EmbeddingStream:
        """`embed`, for a source of any length. At most two chunks are read ahead of the caller.

        Args:
            on_error: `"raise"` ends the stream at the first chunk in which a text fails. `"return"` puts the
                error in that chunk's `errors`, gives the text a vector of zeros, and goes on.

        Example:
            async with pool.stream(lines) as stream:
                async for chunk in stream:
                    index.add(chunk.vectors)
        """
        check_many("texts", texts, Iterable | AsyncIterable)
        chunk_size = converted("chunk_size", chunk_size, Annotated[int, Meta(ge=1)])
        return EmbeddingStream(self, texts, chunk_size, self._parse(options), checked_on_error(on_error))

    async def rerank(
        self, query: str, documents: Iterable[str], *, overflow: Overflow | None = None
    ) -> list[Ranked]:
        """Score each document against the query, and return them best first.

        Raises:
            ValueError: The model is not a cross-encoder.
            TextOverflow: The query and a document are too long together, and `overflow` is not `"truncate"`.
        """

        def rank() -> list[Ranked]:
            scores, cut = self._values(submission)[:, 0].tolist(), set(inputs.truncated)
            ranking = (
                Ranked(index=index, document=text, score=score, tokens=len(tokens), truncated=index in cut)
                for index, (text, score, tokens) in enumerate(zip(texts, scores, inputs.tokens, strict=True))
            )
            return sorted(ranking, key=lambda ranked: -ranked.score)

        settings = self._parse({"overflow": overflow}, ranking=True)
        query = settings.query_prefix + checked_input("the query", query)
        check_many("documents", documents)
        texts = list(documents)
        with tracing.span("rerank", self.info.name) as span:
            pair = await in_thread(lambda: self._framer.pair(query), self._framer.threads)
            submission, inputs = await self._submit(
                texts, settings, lambda text: pair(settings.document_prefix + text)
            )
            _note_tokens(span, inputs)
            await self._wait(submission)
            return await _off_the_loop(texts, rank)

    def stats(self) -> EmbedderStats:
        """A snapshot of the pool's load and counters."""
        each = tuple(replica.stats() for replica in self._pool.replicas)
        return EmbedderStats(
            active=sum(one.active for one in each),
            queued=self._pool.queued,
            restarts=sum(one.restarts for one in each),
            pid=each[0].pid,
            batches=self._pool.batches,
            texts=self._pool.texts,
            tokens=self._pool.tokens,
            truncated=self._truncated,
            replicas=each,
        )

    def tree(self) -> ChildStatus:
        """A snapshot of the pool's actor, and of its replicas if it has several."""
        return self._status()

    def __repr__(self) -> str:
        return f"<Embedder {self.info.name!r}>"

    def _parse(self, given: Mapping[str, Any], *, ranking: bool = False) -> EmbedSettings:
        self._pool.check_usable()
        if ranking and self.info.pooling != "rank":
            raise ValueError(f"{self.info.name} is an embedding model, and rerank needs a cross-encoder")
        if not ranking and self.info.pooling == "rank":
            raise ValueError(f"{self.info.name} is a cross-encoder: it can rerank, but gives no vectors")
        settings = replace(self._defaults, **checked(given, EmbedOptions))
        settings.check_dimensions(self._pool.width)
        return settings

    async def _submit(
        self,
        texts: Sequence[str],
        settings: EmbedSettings,
        frame: Callable[[str], Framed] | None = None,
        first_index: int = 0,
        follows: Submission | None = None,
        on_error: OnError = "raise",
    ) -> tuple[Submission, Inputs]:
        await checkpoint_if_cancelled()
        prefix = settings.query_prefix if settings.kind == "query" else settings.document_prefix
        frame, truncate = frame or self._framer.single(prefix), settings.overflow == "truncate"
        errors = dict[int, Exception]() if on_error == "return" else None
        inputs = await self._framer.prepare(
            texts, frame, truncate=truncate, first_index=first_index, errors=errors
        )
        if cut := inputs.truncated:
            self._truncated += len(cut)
            log.warning(
                "texts truncated", count=len(cut), first_index=cut[0], context_size=self.info.context_size
            )
        submission = await _off_the_loop(
            texts, lambda: Submission(len(texts), self._pool.width, first_index, errors)
        )
        rows = await _off_the_loop(texts, lambda: shortest_first(submission, inputs.tokens))
        self._pool.submit(submission, rows, follows)
        return submission, inputs

    async def _wait(self, submission: Submission) -> None:
        try:
            await submission.wait()
        finally:
            self._pool.end(submission)  # Synchronous, because `Task.cancel()` cuts through every shield.

    def _values(self, submission: Submission) -> Array:
        """The model's own output for a submission that has ended."""
        import numpy as np

        if submission.error:
            raise submission.error
        values = np.frombuffer(submission.values, np.float32).reshape(-1, self._pool.width)
        for position in np.flatnonzero(~np.isfinite(values).all(axis=1)).tolist():
            index = submission.first_index + position
            error = InvalidOutput(
                f"the model gave NaN or infinity for text {index}; "
                "try flash_attention=False, or a file with more precise weights"
            )
            if submission.text_errors is None:
                raise error
            submission.text_errors[index], values[position] = error, 0
        return values

    def _vectors(self, submission: Submission, settings: EmbedSettings) -> Array:
        import numpy as np

        vectors = np.ascontiguousarray(self._values(submission)[:, : settings.dimensions])
        if settings.normalize:
            lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))[:, None]
            np.divide(vectors, lengths, out=vectors, where=lengths > 0)
        return vectors


class _Chunk(NamedTuple):
    texts: list[str]
    submission: Submission
    inputs: Inputs


class EmbeddingStream:
    """Gives `Embeddings` in input order. Leaving its `async with` block drops what is still queued.

    The source is read by a task of the pool's, so a source that pauses does not hold back finished
    chunks, and the block holds no cancel scope, so it is safe to `yield` inside it.
    """

    def __init__(
        self,
        embedder: Embedder,
        source: Iterable[str] | AsyncIterable[str],
        chunk_size: int,
        settings: EmbedSettings,
        on_error: OnError,
    ) -> None:
        self.done = 0
        """How many texts' vectors it has given."""
        self._embedder = embedder
        self._source = source
        self._chunk_size = chunk_size
        self._settings = settings
        self._on_error = on_error
        self._unsent: list[str] = []
        self._sent_count = 0
        pool = embedder._pool
        self._feed = Feed[_Chunk](
            embedder._readers, pool.check_usable, lambda chunk: pool.end(chunk.submission)
        )

    async def __aenter__(self) -> Self:
        self._feed.start(self._read)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._feed.close()

    def __aiter__(self) -> Self:
        self._feed.check_started("pool.stream(texts)")
        return self

    async def __anext__(self) -> Embeddings:
        self.__aiter__()
        try:
            texts, submission, inputs = await self._feed.take(lambda chunk: chunk.submission.wait())
            vectors = self._embedder._vectors(submission, self._settings)
        except Exception:
            self._feed.close()
            raise
        self.done += len(texts)
        return Embeddings(
            start=submission.first_index,
            texts=texts,
            vectors=vectors,
            tokens=sum(map(len, inputs.tokens)),
            truncated=tuple(inputs.truncated),
            errors=dict(sorted((submission.text_errors or {}).items())),
        )

    async def _read(self) -> None:
        await for_each(self._source, self._add)
        if self._unsent:
            await self._send()

    async def _add(self, text: str) -> None:
        self._unsent.append(text)
        if len(self._unsent) == self._chunk_size:
            await self._send()

    async def _send(self) -> None:
        feed, texts, self._unsent = self._feed, self._unsent, []
        # Chunks that took turns would finish together, and leave the workers idle until the next was read.
        earlier = feed.pending[-1].submission if feed.pending else None
        submission, inputs = await self._embedder._submit(
            texts, self._settings, first_index=self._sent_count, follows=earlier, on_error=self._on_error
        )
        self._sent_count += len(texts)
        feed.add(_Chunk(texts, submission, inputs))
        while len(feed.pending) >= CHUNKS_AHEAD:
            await feed.changed.wait()


def _note_tokens(span: tracing.Span | None, inputs: Inputs) -> None:
    if span:
        span.set({"gen_ai.usage.input_tokens": sum(map(len, inputs.tokens))})


async def _off_the_loop(texts: Sequence[str], work: Callable[[], Result]) -> Result:
    """Do work that grows with the number of texts. For a few, waking a thread would take longer."""
    return work() if len(texts) <= _MOST_TEXTS_ON_THE_LOOP else await in_thread(work)
