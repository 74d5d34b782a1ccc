"""`/v1/embeddings`, and `/v1/rerank` in the shape that Jina, Cohere and llama-server share."""

from typing import Annotated, Any, Literal

from anyio.lowlevel import checkpoint
from msgspec import Meta, Struct

from llama_actors import Embedder, tracing
from llama_actors.server.exchange import Exchange, encoded
from llama_actors.server.refusals import Json, Refusal, blaming
from llama_actors.server.service import Service

_TEXT_COUNT = Meta(min_length=1, max_length=2048)
_ROWS_PER_YIELD = 16
"""About a millisecond of writing floats."""


class EmbeddingBody(Struct):
    input: str | Annotated[list[Any], _TEXT_COUNT]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Any = None
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = None
    """OpenAI has no such field. These are the words that Voyage, Cohere and NVIDIA use."""
    user: Any = None

    @property
    def kind(self) -> Literal["document", "query"] | None:
        return self.input_type and ("query" if self.input_type.endswith("query") else "document")

    def __post_init__(self) -> None:
        if isinstance(self.input, list) and isinstance(self.input[0], int | list):
            raise Refusal(
                "input must be text, since a client's token ids are seldom this model's; "
                "in LangChain, pass check_embedding_ctx_length=False",
                field="input",
            )


class _Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(Struct):
    query: str
    documents: Annotated[list[str | _Document], _TEXT_COUNT]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    user: Any = None


async def embed(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, EmbeddingBody, "embedding") as (body, pool):
        with service.limits.places(pool):
            await exchange.respond({"model": exchange.model} | await _vectors(body, pool))


async def rerank(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, RerankBody, "reranking") as (body, pool):
        with service.limits.places(pool):
            await exchange.respond({"model": exchange.model} | await _ranking(body, pool))


async def _vectors(body: EmbeddingBody, pool: Embedder) -> Json:
    texts = [body.input] if isinstance(body.input, str) else body.input
    with blaming("dimensions"):  # A stream checks its options at once, and its texts as it reads them.
        stream = pool.stream(texts, kind=body.kind, dimensions=body.dimensions)
    data: list[Json] = []
    tokens = 0
    with blaming("input"), tracing.span("embeddings", pool.info.name) as span:
        async with stream:
            async for chunk in stream:
                tokens += chunk.tokens
                for vector in chunk.vectors:
                    # msgspec writes bytes as base64.
                    row = (
                        vector.tolist() if body.encoding_format == "float" else vector.astype("<f4").tobytes()
                    )
                    data.append({"object": "embedding", "index": len(data), "embedding": encoded(row)})
                    if len(data) % _ROWS_PER_YIELD == 0:
                        await checkpoint()
        if span:
            span.set({"gen_ai.usage.input_tokens": tokens})
    return {"object": "list", "data": data, "usage": _usage(tokens)}


async def _ranking(body: RerankBody, pool: Embedder) -> Json:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    with blaming("query"):  # With no documents, only the query can be at fault.
        await pool.rerank(body.query, [])
    with blaming("documents"):
        ranking = await pool.rerank(body.query, texts)
    results = [
        {"index": ranked.index, "relevance_score": ranked.score}
        | ({"document": {"text": ranked.document}} if body.return_documents else {})
        for ranked in ranking[: body.top_n]
    ]
    return {"object": "list", "results": results, "usage": _usage(sum(ranked.tokens for ranked in ranking))}


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
