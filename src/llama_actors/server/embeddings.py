"""`/v1/embeddings`, and `/v1/rerank` in the shape that Jina, Cohere and llama-server share."""

from anyio.lowlevel import checkpoint

from llama_actors import Embedder
from llama_actors.server.bodies import EmbeddingBody, Json, RerankBody, blaming, read_body
from llama_actors.server.exchange import encoded

_ROWS_PER_YIELD = 16
"""About a millisecond of writing floats."""


async def embed(given: Json, pool: Embedder) -> Json:
    body = read_body(given, EmbeddingBody)
    texts = [body.input] if isinstance(body.input, str) else body.input
    with blaming("dimensions"):  # A stream checks its options at once, and its texts as it reads them.
        stream = pool.stream(texts, kind=body.kind, dimensions=body.dimensions)
    data: list[Json] = []
    tokens = 0
    with blaming("input"):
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
    return {"object": "list", "data": data, "usage": _usage(tokens)}


async def rerank(given: Json, pool: Embedder) -> Json:
    body = read_body(given, RerankBody)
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
