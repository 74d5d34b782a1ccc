import numpy as np
import openai
import pytest

from tests.embeddings.encoders import mixed_texts

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
async def test_vectors_are_the_pools_in_order(client, models, encoding):
    texts = mixed_texts(300, longest=6)
    response = await client.embeddings.create(model="org/embed", input=texts, encoding_format=encoding)
    assert [item.index for item in response.data] == list(range(300))
    expected = await models["org/embed"].embed(texts)
    np.testing.assert_allclose([item.embedding for item in response.data], expected, atol=2e-3)
    assert response.usage.prompt_tokens == sum(len(text.split()) + 2 for text in texts)


async def test_one_text_can_be_given_fewer_dimensions(client):
    (item,) = (await client.embeddings.create(model="org/embed", input="bade", dimensions=8)).data
    assert (len(item.embedding), np.linalg.norm(item.embedding)) == (8, pytest.approx(1))


async def test_reranking_gives_the_best_documents_first(client, models):
    texts = mixed_texts(5)
    expected = await models["rank"].rerank("bade", texts)
    body = {"query": "bade", "documents": [{"text": texts[0]}, *texts[1:]], "top_n": 3}
    response = await client.post("/rerank", body=body | {"return_documents": True}, cast_to=object)
    assert response["results"] == [
        {
            "index": ranked.index,
            "relevance_score": pytest.approx(ranked.score, abs=1e-3),
            "document": {"text": ranked.document},
        }
        for ranked in expected[:3]
    ]
    assert response["usage"]["total_tokens"] == sum(ranked.tokens for ranked in expected)


async def test_a_failure_of_the_model_is_the_servers_error(client):
    with pytest.raises(openai.InternalServerError, match="NaN"):
        await client.embeddings.create(model="org/embed", input="nan")
