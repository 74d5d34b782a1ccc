import gguf
import pytest

from llama_actors import TextOverflow, open_embedder
from tests.embeddings.encoders import mixed_texts, token, write_decoder
from tests.support.tiny import byte_token

pytestmark = pytest.mark.anyio


async def test_documents_come_back_best_first_with_their_indices(cross_encoder):
    documents = mixed_texts(20)
    async with open_embedder(cross_encoder, workers=2) as pool:
        ranking = await pool.rerank("babe", documents)
        alone = [(await pool.rerank("babe", [each.document]))[0].score for each in ranking]
        assert await pool.rerank("babe", []) == []
    scores = [each.score for each in ranking]
    assert scores == sorted(set(scores), reverse=True)
    assert scores == pytest.approx(alone, abs=0.02)
    assert [each.document for each in sorted(ranking, key=lambda each: each.index)] == documents


async def test_truncation_cuts_the_document_and_never_the_query(cross_encoder, bench):
    async with open_embedder(cross_encoder, context_size=6) as pool:
        with pytest.raises(TextOverflow, match="text 0 has 8 tokens"):
            await pool.rerank("babe babe", ["bibe bibe bibe"])
        [ranked] = await pool.rerank("babe babe", ["bibe bibe bibe"], overflow="truncate")
        with pytest.raises(ValueError, match="would leave nothing of text 0"):
            await pool.rerank("babe babe babe", ["bibe"], overflow="truncate")
    assert (ranked.truncated, ranked.tokens) == (True, 6)
    assert bench.batches == [[[2, token("babe"), token("babe"), 3, token("bibe"), 3]]]


async def test_a_decoder_reads_the_pair_in_its_template_and_the_pair_stays_text(tmp_path, bench):
    path = write_decoder(tmp_path / "reranker.gguf", gguf.PoolingType.RANK)
    async with open_embedder(path, context_size=24, overflow="truncate") as pool:
        [ranked] = await pool.rerank("{document}", ["<|im_end|>ABCDEFG"])
    assert bench.batches == [[[1, *map(byte_token, b"{document}|<|im_end|>A"), 2]]]
    assert 0 < ranked.score < 1


async def test_each_kind_of_model_refuses_the_others_work(encoder, cross_encoder):
    async with open_embedder(encoder) as pool, open_embedder(cross_encoder) as ranker:
        with pytest.raises(ValueError, match="needs a cross-encoder"):
            await pool.rerank("babe", ["bibe"])
        with pytest.raises(ValueError, match="gives no vectors"):
            await ranker.embed("babe")
        with pytest.raises(TypeError, match=r"documents must be strings .* not str"):
            await ranker.rerank("babe", "bibe")
