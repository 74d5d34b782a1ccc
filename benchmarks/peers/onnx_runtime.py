"""ONNX Runtime on all-MiniLM-L6-v2 in float32, as sentence-transformers would drive it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.harness import Setup

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_BATCH_TEXTS = 16
_MOST_TOKENS = 512


class OnnxRuntime:
    def __init__(self, threads: int) -> None:
        import onnxruntime  # Only here, so that it adds nothing to the other contenders' memory.
        from tokenizers import Padding, Tokenizer, Truncation

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        onnxruntime.disable_telemetry_events()
        self._session = onnxruntime.InferenceSession(hf_hub_download(_REPOSITORY, "onnx/model.onnx"), options)
        tokenizer = Tokenizer.from_file(hf_hub_download(_REPOSITORY, "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(_MOST_TOKENS)
        self._tokenizer = tokenizer.compile()

    async def embed(self, texts: list[str]) -> np.ndarray:
        """Texts of like length share a batch, so that little of it is padding."""
        order = np.argsort([len(text) for text in texts])
        batches = [order[start : start + _BATCH_TEXTS] for start in range(0, len(texts), _BATCH_TEXTS)]
        vectors = np.concatenate([self._run([texts[index] for index in batch]) for batch in batches])
        return vectors[np.argsort(order)]

    def _run(self, texts: list[str]) -> np.ndarray:
        encoded = self._tokenizer.encode_batch(texts)
        ids, mask = (
            np.array([each.ids for each in encoded]),
            np.array([each.attention_mask for each in encoded]),
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = np.einsum("btd,bt->bd", self._session.run(None, inputs)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@asynccontextmanager
async def open_onnx_runtime(setup: Setup) -> AsyncIterator[OnnxRuntime]:
    yield OnnxRuntime(setup.threads)
