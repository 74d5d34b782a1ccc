"""Real models against sentence-transformers 6.3 in float32, which made reference.json."""

import json
from pathlib import Path

import numpy as np
import pytest

from llama_actors import open_embedder

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_bytes())

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def test_minilm_gives_the_reference_vectors():
    source = "sentence-transformers/all-MiniLM-L6-v2"
    async with open_embedder(source, context_size=256, overflow="truncate") as pool:
        vectors = await pool.embed(case["text"] for case in REFERENCE["vectors"])
    expected = np.array([case["vector"] for case in REFERENCE["vectors"]])
    assert ((vectors * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)).min() > 0.9999


async def test_the_cross_encoder_gives_the_reference_scores():
    async with open_embedder("cross-encoder/ms-marco-MiniLM-L6-v2") as pool:
        ranking = await pool.rerank(REFERENCE["query"], list(REFERENCE["scores"]))
    assert {each.document: each.score for each in ranking} == pytest.approx(REFERENCE["scores"], abs=0.05)
