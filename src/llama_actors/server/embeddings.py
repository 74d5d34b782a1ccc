"""`/v1/embeddings`, and `/v1/rerank` in the shape that Jina, Cohere and llama-server share."""

from typing import Annotated, Any, Literal

import msgspec
from anyio.lowlevel import checkpoint
from msgspec import Meta

from llama_actors import Embedder
from llama_actors.server.fields import Fields, Json, blaming
from llama_actors.server.refusals import Refusal

_Count = Meta(min_length=1, max_length=2048)
_ROWS_PER_YIELD = 16
"""About a millisecond of writing floats."""


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    text: str


async def embed(fields: Fields, pool: Embedder) -> Json:
    given = fields.require("input", str | Annotated[list[Any], _Count])
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts[0], int | list):
        raise Refusal(
            "input must be text, since a client's token ids are seldom this model's; "
            "in LangChain, pass check_embedding_ctx_length=False",
            field="input",
        )
    encoding = fields.take("encoding_format", Literal["float", "base64"], "float")
    dimensions = fields.take("dimensions")
    fields.ignore("user")
    fields.finish()

    rows: list[msgspec.Raw] = []
    tokens = 0
    with blaming("input", {"dimensions": "dimensions"}):
        async with pool.stream(texts, dimensions=dimensions) as stream:
            async for chunk in stream:
                tokens += chunk.tokens
                for vector in chunk.vectors:
                    # At once, because Python's floats are larger than their JSON. Bytes become base64.
                    values = vector.tolist() if encoding == "float" else vector.astype("<f4").tobytes()
                    rows.append(msgspec.Raw(msgspec.json.encode(values)))
                    if len(rows) % _ROWS_PER_YIELD == 0:
                        await checkpoint()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    return {"object": "list", "data": data, "usage": _usage(tokens)}


async def rerank(fields: Fields, pool: Embedder) -> Json:
    query = fields.require("query", str)
    documents = fields.require("documents", Annotated[list[str | _Document], _Count])
    top_n = fields.take("top_n", Annotated[int, Meta(ge=1)])
    returns_documents = fields.take("return_documents", bool, False)
    fields.ignore("user")
    fields.finish()

    texts = [document if isinstance(document, str) else document.text for document in documents]
    with blaming("documents", {"query": "query"}):
        ranking = await pool.rerank(query, texts)
    results = [
        {"index": ranked.index, "relevance_score": ranked.score}
        | ({"document": {"text": ranked.document}} if returns_documents else {})
        for ranked in ranking[:top_n]
    ]
    return {"object": "list", "results": results, "usage": _usage(sum(ranked.tokens for ranked in ranking))}


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
