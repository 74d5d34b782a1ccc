"""What a user may ask of the embedding pool, and what has to come back."""

import random
from functools import partial
from pathlib import Path

import numpy as np

from llama_actors import ActorCrashed, InvalidOutput, TextOverflow, open_embedder
from tests.embeddings.encoders import POSITIONS, mixed_texts
from tests.support.driving import outcome
from tests.support.soak.manners import cut_short, some_time
from tests.support.soak.scene import Scene
from tests.support.tiny import words

_TEXTS = mixed_texts(48)
_BAD_TEXTS = [("nan", InvalidOutput), (words(POSITIONS), TextOverflow), (b"bytes", TypeError)]
_CRASHES_THAT_FAIL_A_TEXT = 2


async def undisturbed_vectors(path: Path) -> dict[str, np.ndarray]:
    async with open_embedder(path, threads=1) as pool:
        return {text: await pool.embed(text) for text in _TEXTS}


async def embed(scene: Scene, rng: random.Random, expected: dict[str, np.ndarray]) -> None:
    texts, error = rng.choices(_TEXTS, k=rng.choice([1, 3, 40])), None
    if rng.random() < 0.15:
        texts[rng.randrange(len(texts))], error = rng.choice(_BAD_TEXTS)
    streams, healed = rng.random() < 0.4, scene.saboteur.healed

    async def ask() -> np.ndarray:
        if not streams:
            return await scene.pool.embed(texts)
        async with scene.pool.stream(texts, chunk_size=8) as stream:
            return np.concatenate([chunk.vectors async for chunk in stream])

    async def ask_and_check() -> None:
        result = await outcome(ask())
        if isinstance(result, Exception):
            unlucky = scene.saboteur.blows_since(healed) >= _CRASHES_THAT_FAIL_A_TEXT
            if type(result) is not error and not (isinstance(result, ActorCrashed) and unlucky):
                raise AssertionError(f"failures stay small: embedding failed with {result!r}") from result
        else:
            assert error is None, f"failures stay small: no {error} for a bad text"
            assert np.allclose(result, [expected[text] for text in texts], atol=2e-3), "exactness: a vector"
            scene.counts["vectors compared"] += len(texts)

    scene.counts["embedding calls"] += 1
    impatient, moment = rng.random() < 0.4, partial(some_time, random.Random(rng.random()))
    await (cut_short(ask_and_check, moment) if impatient else ask_and_check())
