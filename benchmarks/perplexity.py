"""Perplexity with our CPU kernels and with llama.cpp's, on Python's language reference."""

import argparse
import math
from pydoc_data.topics import topics
from statistics import fmean, stdev

from benchmarks.report import table
from llama_actors import _native
from llama_actors.llama.hardware import usable_cores
from llama_actors.sources import resolve

_CASES = [("F32", "f16"), ("F32", "q8_0"), ("F16", "f16"), ("Q8_0", "f16")]
"""The weights' type and the cache's. With F32 weights, only attention is ours."""


def passages(model: _native.Model, count: int, length: int) -> list[list[int]]:
    tokens = model.tokenize("\n".join(dict.fromkeys(topics.values())), special=False)
    starts = range(0, len(tokens) - length, (len(tokens) - length) // count)
    return [tokens[start : start + length] for start in starts[:count]]


def logprobs(
    model: _native.Model, tokens: list[int], *, own_kernels: bool, kv_type: str = "f16", rows: int = 32
) -> list[float]:
    """Of each token after the first. They go in as drafts, under masks that allow nothing else."""
    parameters = _native.ContextParameters()
    parameters.cache_size, parameters.draft_tokens, parameters.threads = len(tokens), rows - 1, usable_cores()
    parameters.key_type = parameters.value_type = kv_type
    parameters.batches, parameters.own_kernels = True, own_kernels
    context = _native.Context(model, parameters)
    context.start_sampling(0, _native.SamplerParameters(logprobs=0), [], 0)
    found = []
    for start in range(0, len(tokens) - 1, rows):
        following = tokens[start + 1 : start + 1 + rows]
        masks = [(1 << token).to_bytes(model.vocabulary_size // 8 + 1, "little") for token in following]
        _, [samples] = context.run([(0, tokens[start : start + len(masks)], len(masks))], {0: masks})
        found += [logprob for _, logprob, _ in samples]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint")
    parser.add_argument("--passages", type=int, default=6, help="of 1,024 tokens each")
    arguments = parser.parse_args()
    rows = []
    for weights, kv_type in _CASES:
        model = _native.Model(bytes(resolve(arguments.model, quantization=weights)))
        texts = passages(model, arguments.passages, 1024)
        ours, theirs = (
            [each for text in texts for each in logprobs(model, text, own_kernels=own, kv_type=kv_type)]
            for own in (True, False)
        )
        gaps = [other - own for own, other in zip(ours, theirs, strict=True)]
        change = f"{math.expm1(fmean(gaps)):+.3%} ± {2 * stdev(gaps) / math.sqrt(len(gaps)):.3%}"
        rows.append([weights, kv_type, *(f"{math.exp(-fmean(side)):.4f}" for side in (ours, theirs)), change])
    print(table(["Weights", "Cache", "Ours", "llama.cpp's", "Change"], rows))


if __name__ == "__main__":
    main()
