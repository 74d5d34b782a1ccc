"""What an application holds of a pool."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import Annotated, Unpack

from anyio.abc import TaskGroup
from msgspec import Meta

from llama_actors.actors import ChildStatus
from llama_actors.actors.tasks import in_thread
from llama_actors.embeddings.inputs import check_many, checked_input
from llama_actors.embeddings.options import EmbedOptions, Overflow
from llama_actors.embeddings.results import Array, EmbedderStats, Ranked
from llama_actors.embeddings.service import Service
from llama_actors.embeddings.stream import EmbeddingStream
from llama_actors.validation import converted


class Embedder:
    """Survives restarts. Any number of tasks on one event loop may use it, and their texts batch."""

    def __init__(self, service: Service, readers: TaskGroup, status: Callable[[], ChildStatus]) -> None:
        self._status = status
        self.info = service.info
        self._service = service
        self._readers = readers

    async def embed(self, texts: str | Iterable[str], **options: Unpack[EmbedOptions]) -> Array:
        """Return a float32 row for each text, in their order. One string gives one vector."""
        if isinstance(texts, str):
            vector: Array = (await self.embed([texts], **options))[0]
            return vector
        service = self._service
        parsed = service.parse(options)
        check_many("texts", texts)
        call, _ = await service.submit(list(texts), parsed)
        await service.wait_or_drop(call)
        return service.vectors(call, parsed)

    def stream(
        self,
        texts: Iterable[str] | AsyncIterable[str],
        *,
        chunk_size: int = 256,
        **options: Unpack[EmbedOptions],
    ) -> EmbeddingStream:
        """`embed`, in chunks, reading at most two of them ahead of the caller."""
        check_many("texts", texts, Iterable | AsyncIterable)
        chunk_size = converted("chunk_size", chunk_size, Annotated[int, Meta(ge=1)])
        return EmbeddingStream(self._service, self._readers, texts, chunk_size, self._service.parse(options))

    async def rerank(
        self, query: str, documents: Iterable[str], *, overflow: Overflow | None = None
    ) -> list[Ranked]:
        """Score each document against the query with a cross-encoder, and return them best first."""
        service = self._service
        options = service.parse({"overflow": overflow}, ranking=True)
        query = options["query_prefix"] + checked_input("the query", query)
        check_many("documents", documents)
        texts = list(documents)
        pair = await in_thread(lambda: service.framer.pair(query))
        prefix = options["document_prefix"]
        call, inputs = await service.submit(texts, options, lambda text: pair(prefix + text))
        await service.wait_or_drop(call)
        scores, cut = service.values(call)[:, 0].tolist(), set(inputs.truncated)
        ranking = [
            Ranked(index=index, document=text, score=score, tokens=len(tokens), truncated=index in cut)
            for index, (text, score, tokens) in enumerate(zip(texts, scores, inputs.tokens, strict=True))
        ]
        return sorted(ranking, key=lambda ranked: -ranked.score)

    def stats(self) -> EmbedderStats:
        dispatcher = self._service.dispatcher
        each = tuple(replica.stats() for replica in dispatcher.replicas)
        return EmbedderStats(
            active=sum(one.active for one in each),
            queued=dispatcher.queued,
            restarts=sum(one.restarts for one in each),
            pid=each[0].pid,
            batches=dispatcher.batches,
            texts=dispatcher.texts,
            tokens=dispatcher.tokens,
            truncated=self._service.truncated,
            replicas=each,
        )

    def tree(self) -> ChildStatus:
        """A snapshot of the pool's actor, and of its replicas if it has several."""
        return self._status()

    def __repr__(self) -> str:
        return f"<Embedder {self.info.name!r}>"
