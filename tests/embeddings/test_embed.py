import logging
import os
import pickle

import anyio
import gguf
import numpy as np
import pytest

from llama_actors import (
    ActorStopped,
    ContextOverflow,
    EmbedderSpec,
    InvalidOutput,
    LoadError,
    open_embedder,
    open_model,
    open_supervisor,
)
from llama_actors.embeddings.options import divide_threads
from tests.embeddings.encoders import WIDTH, mixed_texts, token, write_decoder, write_encoder
from tests.support import tiny

pytestmark = pytest.mark.anyio


def least_cosine(these, those):
    return (np.asarray(these) * those).sum(axis=-1).min()


async def each_at_once(pool, texts):
    results = {}

    async def embed(index, text):
        try:
            results[index] = await pool.embed(text)
        except InvalidOutput as error:
            results[index] = error

    async with anyio.create_task_group() as group:
        for index, text in enumerate(texts):
            group.start_soon(embed, index, text)
    return [results[index] for index in range(len(texts))]


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_vectors_agree_alone_batched_shuffled_and_concurrent(encoder, isolation):
    texts = mixed_texts(256)
    order = np.random.default_rng(0).permutation(256)
    async with open_embedder(encoder, workers=2, isolation=isolation) as pool:
        alone = np.array([await pool.embed(text) for text in texts])
        batched = await pool.embed(texts)
        assert (batched.dtype, batched.shape) == (np.float32, (256, WIDTH))
        assert least_cosine(batched, alone) > 0.999
        assert least_cosine(await pool.embed(texts[index] for index in order), alone[order]) > 0.999
        assert least_cosine(await each_at_once(pool, texts), alone) > 0.999
        assert (pool.stats().pid == os.getpid()) == (isolation == "thread")
    assert least_cosine(alone[1:], alone[:-1]) < 0.5  # The model does tell texts apart.


async def test_a_thousand_one_word_calls_share_batches(encoder):
    texts = tiny.WORDS[:1000]
    async with open_embedder(encoder, batch_size=2048) as pool:
        vectors = await each_at_once(pool, texts)
        stats = pool.stats()
        assert least_cosine(vectors, await pool.embed(texts)) > 0.999
    assert (stats.texts, stats.tokens, stats.active, stats.queued) == (1000, 3000, 0, 0)
    assert stats.batches < 50


async def test_empty_texts_and_empty_lists_have_their_places(encoder):
    async with open_embedder(encoder) as pool:
        vectors = await pool.embed(["babe", "", "bibe"])
        assert least_cosine(vectors, [await pool.embed(text) for text in ("babe", " ", "bibe")]) > 0.999
        assert (await pool.embed([])).shape == (0, WIDTH)
        assert (await pool.embed([], dimensions=4)).shape == (0, 4)


@pytest.mark.parametrize("repeats", [511, 5000])
async def test_a_long_text_fails_its_call_before_any_work(encoder, repeats):
    async with open_embedder(encoder) as pool:
        message = f"text 1 has {repeats + 2} tokens, and the limit is 512"
        with pytest.raises(ContextOverflow, match=message) as caught:
            await pool.embed(["babe", "babe " * repeats])
        assert pickle.loads(pickle.dumps(caught.value)).index == 1
        assert pool.stats().batches == 0


async def test_truncation_keeps_the_start_and_the_marks_and_is_reported(encoder, caplog):
    async with open_embedder(encoder) as pool:
        longest = await pool.embed("babe " * 510)
        with caplog.at_level(logging.WARNING):
            cut = await pool.embed(
                ["babe " * 510 + "bibe " * more for more in (0, 1, 4490)], overflow="truncate"
            )
        assert pool.stats().truncated == 2
    np.testing.assert_allclose(cut, [longest] * 3, atol=1e-6)
    assert "texts truncated" in caplog.text


async def test_dimensions_are_cut_before_normalizing(encoder):
    async with open_embedder(encoder, dimensions=8) as pool:
        raw = await pool.embed("babe bibe", normalize=False, dimensions=WIDTH)
        short = await pool.embed("babe bibe")
        assert pool.info.dimensions == 8
    assert np.linalg.norm(raw) > 2
    np.testing.assert_allclose(short, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-6)


async def test_prefixes_follow_the_kind_and_marks_in_a_text_stay_text(encoder, bench):
    async with open_embedder(encoder, query_prefix="babe ", document_prefix="bibe ") as pool:
        await pool.embed("[SEP]", kind="query")
        await pool.embed("a\0\r\n")
    plain = [token(word) for word in ("babe", "[", "sep", "]")]
    assert bench.batches == [[[2, *plain, 3]], [[2, token("bibe"), 1, 3]]]


async def test_pooling_comes_from_the_model_unless_it_is_given(encoder):
    vectors = {}
    for pooling in (None, "mean", "cls", "last"):
        async with open_embedder(encoder, pooling=pooling) as pool:
            assert pool.info.pooling == (pooling or "mean")
            vectors[pooling] = tuple(await pool.embed("babe bibe"))
    assert vectors[None] == vectors["mean"]
    assert len(set(vectors.values())) == 3


@pytest.mark.parametrize("name", ["dense", "hybrid", "sliding_window"])
@pytest.mark.parametrize("pooling", ["last", "mean"])
async def test_decoders_embed_the_same_in_any_company(request, name, pooling):
    texts = [*mixed_texts(8), tiny.words(300), ""]
    async with open_embedder(request.getfixturevalue(name), pooling=pooling, context_size=300) as pool:
        batched = await pool.embed(texts)
        assert least_cosine([await pool.embed(text) for text in texts], batched) > 0.999
    assert least_cosine(batched[1:], batched[:-1]) < 0.9


async def test_a_decoder_that_names_last_token_pooling_gets_its_end_token(tmp_path, bench):
    path = write_decoder(tmp_path / "decoder.gguf", gguf.PoolingType.LAST)
    async with open_embedder(path, context_size=3, overflow="truncate") as pool:
        assert pool.info.pooling == "last"
        await pool.embed("abcd")
    assert bench.batches == [[[*map(tiny.byte_token, b"ab"), 2]]]


@pytest.mark.parametrize("flash_attention", [True, False])
async def test_a_nan_fails_only_its_own_call(encoder, flash_attention):
    texts = [*mixed_texts(4, 20), "babe nan", *mixed_texts(4, 20)]
    async with open_embedder(encoder, flash_attention=flash_attention) as pool:
        results = await each_at_once(pool, texts)
        assert [isinstance(result, InvalidOutput) for result in results] == ["nan" in text for text in texts]
        with pytest.raises(InvalidOutput, match="NaN or infinity for text 4"):
            await pool.embed(texts)
        assert pool.stats().restarts == 0


async def test_a_nan_does_not_linger_in_a_decoders_cache(tmp_path):
    path = tiny.write_dense(tmp_path / "decoder.gguf")
    tensor = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "token_embd.weight")
    tensor.data[tiny.byte_token(ord("!"))] = np.nan
    async with open_embedder(path, pooling="last", flash_attention=False) as pool:
        before = await pool.embed("abc")
        with pytest.raises(InvalidOutput):
            await pool.embed("a long text, and then!")
        np.testing.assert_array_equal(await pool.embed("abc"), before)


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (["babe", None], {}, TypeError, "text 1 must be a str, not NoneType"),
        (["\ud800"], {}, ValueError, "text 0 has a lone surrogate"),
        (["a" * 9_000_000], {}, ValueError, "text 0 has 9,000,000 characters"),
        (b"babe", {}, TypeError, "not bytes"),
        ({"babe"}, {}, TypeError, "in some order"),
        (None, {}, TypeError, "not NoneType"),
        ("babe", {"dimensions": 33}, ValueError, "vectors have 32"),
        ("babe", {"overflow": "cut"}, ValueError, "overflow"),
        ("babe", {"normalise": True}, TypeError, "did you mean 'normalize'"),
    ],
    ids=range(9),
)
async def test_bad_arguments_are_named(encoder, texts, options, error, message):
    async with open_embedder(encoder) as pool:
        with pytest.raises(error, match=message):
            await pool.embed(texts, **options)


async def test_a_model_that_cannot_serve_says_why(encoder, dense, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(write_encoder(tmp_path / "whole.gguf").read_bytes()[:-20_000])
    for source, options, error, message in [
        (dense, {}, LoadError, "probably a chat model.*pooling="),
        (encoder, {"pooling": "rank"}, LoadError, "no classifier"),
        (encoder, {"context_size": 513}, LoadError, "only 512 tokens"),
        (encoder, {"dimensions": 33}, ValueError, "vectors have 32"),
        (encoder, {"workers": 3, "threads": 2}, ValueError, "less than workers"),
        (tmp_path / "missing.gguf", {}, LoadError, "missing.gguf"),
        (cut, {"workers": 2}, LoadError, "truncated"),
    ]:
        with pytest.raises(error, match=message):
            async with open_embedder(source, **options):
                pass
    with pytest.raises(LoadError, match="open_embedder"):
        async with open_model(encoder):
            pass


async def test_a_pool_joins_a_supervisor_and_reports_its_load(encoder):
    seen = []
    async with open_supervisor() as supervisor:
        pool = await supervisor.start(EmbedderSpec(encoder, progress=seen.append), restart="transient")
        assert (await pool.embed("babe")).shape == (WIDTH,)
        assert (seen[-1].stage, seen[-1].done) == ("load", 100)
        await supervisor.stop(pool)
        with pytest.raises(ActorStopped):
            await pool.embed("babe")


def test_cores_are_divided_between_workers():
    assert divide_threads(8, 3) == (3, 3, 2)
    assert divide_threads(8, 9) == (1,) * 9
    assert divide_threads(4, 2) == (2, 2)
