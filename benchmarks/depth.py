"""Long contexts, where attention takes most of the time, and a model of a size that people use."""

from dataclasses import replace
from functools import partial
from time import perf_counter

from benchmarks.generation import streams
from benchmarks.harness import Contenders, Figures, Goal, Setup, filler, workload
from benchmarks.peers import SERVER, Peer, field, server_with
from llama_actors.sources import resolve

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
_READING = "reading, tokens/s"
_DECODING = "decoding, tokens/s"
_ONE = "one stream, tokens/s"
_EIGHT = "eight streams, tokens/s"
_BEST_AT_DEPTH = server_with("-fa off -ub 128")
"""It decodes fastest. The defaults read fastest."""
_BEST_FOR_SHORT = server_with("-kvu -c 4096 --cache-ram 0")


def _goals(targets: dict[str, float], best: str = _BEST_AT_DEPTH) -> list[Goal]:
    return [
        Goal(figure, [rival], at_least=bound)
        for figure, target in targets.items()
        for rival, bound in [(SERVER, target), (best, 1)]
    ]


async def at_depth(count: int, depth: int, tokens: int, peer: Peer, number: int) -> Figures:
    """The second time, the prompts are cached."""
    prompts = [filler(depth, ("depth", number, stream)) for stream in range(count)]
    began = perf_counter()
    await peer.streams(prompts, 1)
    read = perf_counter()
    await peer.streams(prompts, tokens)
    return {_READING: count * depth / (read - began), _DECODING: count * tokens / (perf_counter() - read)}


@workload("long-prompt", seconds=120, goals=_goals({_READING: 1.5, _DECODING: 1.8}))
def long_prompt(setup: Setup) -> Contenders:
    """One stream at depth

    A prompt of 3,000 tokens is read, and then 96 tokens are decoded after it.
    """
    return field(setup, partial(at_depth, 1, 3000, 96), [SERVER, _BEST_AT_DEPTH])


@workload("long-prompts", seconds=150, goals=_goals({_READING: 1.2, _DECODING: 1.5}))
def long_prompts(setup: Setup) -> Contenders:
    """Four streams at depth

    Four different prompts of 1,200 tokens are read at once, and then 64 tokens are decoded after each.
    """
    return field(setup, partial(at_depth, 4, 1200, 64), [SERVER, _BEST_AT_DEPTH])


@workload("large-streams", seconds=150, goals=_goals({_ONE: 1.1, _EIGHT: 1.3}, _BEST_FOR_SHORT))
def large_streams(setup: Setup) -> Contenders:
    """1.7B: short prompts

    SmolLM2-1.7B in Q4_0, whatever the model is elsewhere. One stream of 48 tokens, then eight of 24 each.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        [one] = (await streams(1, 48, peer, 2 * number)).values()
        [eight] = (await streams(8, 24, peer, 2 * number + 1)).values()
        return {_ONE: one, _EIGHT: eight}

    return field(replace(setup, model=resolve(LARGE_MODEL)), measure, [SERVER, _BEST_FOR_SHORT])


@workload("large-long-prompt", seconds=0, goals=_goals({_READING: 1.2, _DECODING: 1.8}))
def large_long_prompt(setup: Setup) -> Contenders:
    """1.7B: one stream at depth

    SmolLM2-1.7B in Q4_0 reads a prompt of 3,000 tokens, and then decodes 32 tokens after it.
    """
    measure = partial(at_depth, 1, 3000, 32)
    return field(replace(setup, model=resolve(LARGE_MODEL)), measure, [SERVER, _BEST_AT_DEPTH])
