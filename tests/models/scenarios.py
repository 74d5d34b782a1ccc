"""Each way in which a request can come by its state, checked against running alone with nothing cached."""

import random
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import pytest

from llama_actors import MTP, CacheAbilities, LoadError, PromptLookup
from llama_actors.engine.scheduler import Admission
from llama_actors.llama.backend import LlamaContext
from tests.support.driving import before, drain, open_tiny
from tests.support.gate import gate

TOLERANCE = 2e-3
REPLY_TOKENS = 16
ALPHABET = [11, 12, 13]
# Replies are random words of a small alphabet, so that looked-up drafts both hit and miss.
# Log-probabilities are the model's own, from before the bias and the temperature.
OPTIONS = {
    "max_tokens": REPLY_TOKENS,
    "temperature": 2,
    "seed": 1,
    "logit_bias": dict.fromkeys(ALPHABET, 100),
    "logprobs": 5,
}


def tokens(count, seed):
    rng = random.Random(seed)
    return rng.choices(range(20, 128), k=count - 12) + rng.choices(ALPHABET, k=12)


LONG = tokens(133, 0)
"""Past the sliding windows, and past the 128 tokens that DeepSeek 4 compresses into one."""
BRANCH = LONG[:-1] + tokens(14, 1)
SHORT = tokens(27, 2)


def error(reply, expected):
    """The largest difference between two replies' log-probabilities, up to the first token that differs."""
    assert len(reply.logprobs) == len(expected.logprobs) == REPLY_TOKENS
    gaps = []
    for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        same = got.token == wanted.token
        pairs = [(got, wanted)] * same + [*zip(got.alternatives, wanted.alternatives, strict=True)]
        gaps += [abs(one.logprob - other.logprob) for one, other in pairs]
        if not same:  # With a gap within the tolerance, that was a tie.
            break
    assert all(gap < float("inf") for gap in gaps)
    return max(gaps)


@dataclass
class Subject:
    path: Path
    folder: Path
    options: dict = field(default_factory=dict)
    alone: dict = field(default_factory=dict)
    abilities: CacheAbilities | None = None
    control: float = 0
    tolerance: float = 0

    async def prepare(self, tolerance=TOLERANCE):
        """Get each prompt's reply with nothing cached, and a tolerance that a corrupt cache is far past."""
        async with self.open(slots=1, batch_size=256) as model:
            self.abilities = model.info.cache
            for number, prompt in enumerate([LONG, BRANCH, SHORT]):
                reply = await model.complete(prompt, cache_scope=str(number), **OPTIONS)
                assert reply.usage.cached_tokens == 0
                self.alone[tuple(prompt)] = reply
        self.control = await error_of_a_corrupt_cache(self)
        self.tolerance = min(tolerance, self.control / 20)
        assert self.tolerance > 0
        return self

    def open(self, **options):
        sizes = {"slots": 3, "idle_slots": None, "cache_size": 512, "context_size": 180}
        return open_tiny(self.path, **sizes | self.options | options)

    def check(self, prompt, reply, *, cached=0):
        assert reply.usage.cached_tokens == cached
        assert error(reply, self.alone[tuple(prompt)]) < self.tolerance


async def together(model, prompts, *, head_start=0):
    """The first prompt gets so many steps before the others arrive."""
    async with AsyncExitStack() as stack:
        with gate(after=head_start) as held:
            streams = []
            for prompt in prompts:
                streams.append(await stack.enter_async_context(model.stream_complete(prompt, **OPTIONS)))
                await held.reached()
        return [(await drain(stream))[1] for stream in streams]


async def batched(subject):
    steps = []
    async with subject.open() as model:
        with before("run", lambda entries, masks: steps.append([len(entry[1]) for entry in entries])):
            short, long = await together(model, [SHORT, LONG])
    assert [1, 1] in steps
    assert any(len(step) == 2 and max(step) > 1 for step in steps)
    subject.check(SHORT, short)
    subject.check(LONG, long)


async def on_a_busy_prefix(subject):
    async with subject.open() as model:
        lender, borrower = await together(model, [LONG, BRANCH], head_start=8)
    subject.check(LONG, lender)
    subject.check(BRANCH, borrower, cached=len(LONG) - 1)


async def paused(subject):
    room = len(LONG) + len(SHORT) + REPLY_TOKENS + 4
    pause = Admission.pause_least_urgent
    # A model with LongRoPE is another model in so small a cache.
    subject = await Subject(subject.path, subject.folder, {"cache_size": room}).prepare(subject.tolerance)
    async with subject.open() as model:
        with patch.object(Admission, "pause_least_urgent", autospec=True, side_effect=pause) as pauses:
            short, long = await together(model, [SHORT, LONG])
        assert pauses.called
        assert model.stats().prefilled_tokens == len(SHORT) + len(LONG)
    subject.check(SHORT, short)
    subject.check(LONG, long)


async def with_drafts(subject):
    """The last prompt goes on from a sequence that has taken drafts back."""
    if not subject.abilities.takes_drafts_back:
        with pytest.raises(LoadError, match="cannot take drafts back"):
            await subject.open(speculation=PromptLookup(3)).__aenter__()
        return
    async with subject.open(speculation=PromptLookup(3)) as model:
        short, long = await together(model, [SHORT, LONG])
        branch = await model.complete(BRANCH, **OPTIONS)
        assert 0 < model.stats().accepted_tokens < model.stats().drafted_tokens
    subject.check(SHORT, short)
    subject.check(LONG, long)
    subject.check(BRANCH, branch, cached=len(LONG) - 1)


async def with_a_head(subject):
    async with subject.open(speculation=MTP(3)) as model:
        short, long = await together(model, [SHORT, LONG])
        branch = await model.complete(BRANCH, **OPTIONS)
        assert model.stats().drafted_tokens
    subject.check(SHORT, short)
    subject.check(LONG, long)
    subject.check(BRANCH, branch, cached=len(LONG) - 1)


async def from_ram_and_disk(subject):
    restores = []
    with before("restore", lambda slot, state, keep: restores.append(slot)):
        async with subject.open(slots=1, idle_slots=0, cache_dir=subject.folder) as model:
            await model.complete(LONG, **OPTIONS | {"max_tokens": 3})
            await model.complete(SHORT, **OPTIONS | {"max_tokens": 1})
            assert model.stats().ram_cache_bytes > model.stats().disk_cache_bytes == 0
            subject.check(BRANCH, await model.complete(BRANCH, **OPTIONS), cached=len(LONG) - 1)
            assert len(restores) == 1
        slots = 3 if subject.abilities.shares else 1
        async with subject.open(slots=slots, cache_dir=subject.folder) as model:
            await model.complete(SHORT, **OPTIONS | {"max_tokens": 1})  # So that another slot is used.
            subject.check(BRANCH, await model.complete(BRANCH, **OPTIONS), cached=len(BRANCH) - 1)
            assert restores[-1] == min(slots - 1, 1)


async def from_shared_segments(subject):
    """The last prompt finds a part of its state in the slot, and the rest in two segments of a snapshot."""
    if not subject.abilities.rewinds:
        return
    kept = []
    async with subject.open(slots=1, idle_slots=0) as model:
        for prompt in [LONG[:70] + tokens(70, 3), LONG, LONG[:30] + SHORT]:
            await model.complete(prompt, **OPTIONS | {"max_tokens": 1})
            await model.complete(SHORT, **OPTIONS | {"max_tokens": 1}, cache_scope="other")
        await model.complete(LONG[:31], **OPTIONS | {"max_tokens": 1})
        with before("restore", lambda slot, state, keep: kept.append(keep)):
            subject.check(BRANCH, await model.complete(BRANCH, **OPTIONS), cached=len(LONG) - 1)
    assert kept == [31, 70]


async def beside_upstreams_attention(subject, kv_type):
    """Return the largest difference that our kernel makes, or None if it leaves this model to llama.cpp."""
    replies = []
    for attention in ("auto", "upstream"):
        async with subject.open(kv_type=kv_type, attention=attention) as model:
            if model.info.kernels == "upstream" and attention == "auto":
                return None
            replies.append(await together(model, [SHORT, LONG]))
    return max(map(error, *replies))


async def error_of_a_corrupt_cache(subject):
    """The control: a cache that holds the state of other tokens, though it is right about the last."""
    run = LlamaContext.run

    def corrupt(self, entries, masks):
        ((slot, known, samples),) = entries
        return run(self, [(slot, [token ^ 1 for token in known[:-1]] + known[-1:], samples)], masks)

    async with subject.open(batch_size=256) as model:
        with patch.object(LlamaContext, "run", corrupt):
            await model.complete(LONG[:-1], max_tokens=1)
        reply = await model.complete(LONG, **OPTIONS)
    assert reply.usage.cached_tokens == len(LONG) - 1
    return error(reply, subject.alone[tuple(LONG)])
