"""Small helpers for tests of the public API."""

import math
from contextlib import contextmanager

import anyio
import pytest

from llama_actors import Done, Text, open_model
from llama_actors.llama.backend import LlamaContext
from tests.support.tiny import byte_token

GREEDY = {"temperature": 0, "logprobs": True}


def sampled(sample, names):
    """As parameters, of which `make test` runs those in `sample`, and `make test-models` all."""
    return [pytest.param(name, marks=[] if name in sample else pytest.mark.models) for name in names]


def open_tiny(path, **options):
    """With settings under which a tiny model's output is exact."""
    defaults = {
        "threads": 1,
        "context_size": min(2048, options.get("cache_size", 2048)),
        "slots": 4,
        "idle_slots": 0,
        "kv_type": "f32",
        "batch_size": 64,
        "step_budget_seconds": math.inf,
        "speculation": "off",
    }
    return open_model(path, **defaults | options)


async def fresh(path, prompt, **options):
    """The reply of a model that has computed nothing else."""
    async with open_tiny(path) as model:
        return await model.generate(prompt, **GREEDY | options)


def assert_same(reply, expected):
    """Logprobs show damaged state long before the text does."""
    assert reply.text == expected.text
    assert reply.logprobs
    got, wanted = ([entry.logprob for entry in side.logprobs] for side in (reply, expected))
    assert got == pytest.approx(wanted, abs=5e-3)


async def gather(*awaitables):
    results = [None] * len(awaitables)

    async def run(index):
        results[index] = await awaitables[index]

    async with anyio.create_task_group() as group:
        for index in range(len(awaitables)):
            group.start_soon(run, index)
    return results


async def outcome(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.001)


async def until_idle(model):
    await until(lambda: model.stats().active == model.stats().queued == 0)


async def read(stream, count):
    return "".join([(await anext(stream)).text for _ in range(count)])


async def drain(stream):
    """Return the pieces of text and the reply, checking that `Done` comes once and last."""
    *texts, done = [event async for event in stream]
    assert all(isinstance(event, Text) for event in texts)
    assert isinstance(done, Done)
    return [event.text for event in texts], done.reply


@contextmanager
def before(method, hook):
    """Call `hook(*arguments)` on the decode thread before each call of a backend's method."""
    original = getattr(LlamaContext, method)

    def wrapper(self, *arguments):
        hook(*arguments)
        return original(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LlamaContext, method, wrapper)
        yield


@contextmanager
def saying(*texts):
    """Make a tiny model's next replies these texts, a byte to a token, each with its end token."""
    script = iter([token for text in texts for token in [*map(byte_token, text.encode()), 2]])
    original = LlamaContext.run

    def run(self, entries, masks):
        result, samples = original(self, entries, masks)
        return result, [[(next(script), 0.0, [])] if entry else [] for entry in samples]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LlamaContext, "run", run)
        yield
