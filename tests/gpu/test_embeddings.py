import numpy as np
import pytest

from llama_actors import open_embedder
from tests.embeddings.encoders import mixed_texts, write_encoder
from tests.gpu.comparing import on_cpu, on_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]


async def assert_same_vectors(source, texts, **options):
    async with on_gpu(open_embedder(source, **options)) as pool:
        vectors = await pool.embed(texts)
    async with on_cpu(open_embedder(source, threads=1)) as pool:
        expected = await pool.embed(texts)
    assert np.sum(vectors * expected, axis=1).min() > 0.999


async def test_a_real_model_embeds_as_on_the_cpu():
    texts = ["The cat sat on the mat.", "Interest rates rose again in March.", "Où est la gare ?", ""]
    await assert_same_vectors("sentence-transformers/all-MiniLM-L6-v2", texts)


async def test_several_workers_share_the_gpu(tmp_path):
    encoder = write_encoder(tmp_path / "encoder.gguf")
    await assert_same_vectors(encoder, mixed_texts(40), workers=2, batch_size=128)


async def test_a_reranker_scores_as_on_the_cpu(tmp_path):
    encoder, scores = write_encoder(tmp_path / "encoder.gguf", classifier=True, pooling=None), []
    query, *documents = mixed_texts(6)
    for place in (on_gpu, on_cpu):
        async with place(open_embedder(encoder)) as pool:
            scores.append({each.index: each.score for each in await pool.rerank(query, documents)})
    assert scores[0] == pytest.approx(scores[1], abs=0.05)
