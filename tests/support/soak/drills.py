"""Drills: one kind of fault each, at chosen points or at a rate that the mix does not reach."""

import random
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import anyio

from llama_actors import MTP
from tests.speculation import drafters
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, drain, gather, open_tiny, until, until_idle
from tests.support.gate import gate
from tests.support.soak.sabotage import kill_worker
from tests.support.tiny import words

# The backend call at which the decode thread is held when the cancel comes, and how many pass before it.
PHASES = {
    "queued": ("run", range(1)),
    "prefill": ("run", range(2)),
    "draft": ("draft", range(5)),
    "verify": ("run", range(5, 9)),
    "roll-back": ("commit", range(5, 9)),
}


async def cancels(folder: Path, rounds: int, seed: int | str = 0) -> Counter[str]:
    """So many rounds with each kind of drafter."""
    counts = Counter[str]()
    for name in drafters.NAMES:
        (folder / name).mkdir()
        pair = drafters.write_pair(name, folder / name)
        counts[name] = (await cancel_and_reuse(pair, rounds, seed)).total()
    return counts


async def cancel_and_reuse(pair: drafters.Pair, rounds: int, seed: int | str) -> Counter[str]:
    """Cancel a turn in a chosen phase, take another at once, and compare with an undisturbed model."""
    rng, counts, expected = random.Random(seed), Counter(), {}
    options = GREEDY | {"max_tokens": 10}
    async with (
        open_tiny(pair.model, speculation=pair.speculation(), slots=2) as model,
        open_tiny(pair.model) as plain,
    ):
        sessions = [
            await model.session(name, system=words(20), dedicated=name == "dedicated")
            for name in ("shared", "dedicated")
        ]
        for number in range(rounds):
            chat, phase = rng.choice(sessions), rng.choice(list(PHASES))
            method, passes = PHASES[phase]
            message = words(4, rng.randrange(3))
            with gate(method, after=rng.choice(passes)) as held:
                async with (
                    chat.stream("ahead") if phase == "queued" else nullcontext(),
                    chat.stream(words(130, 1000 + number)) as doomed,
                ):
                    await held.reached()
                    await until(lambda: model.stats().active == 1)
                async with chat.stream(message, **options) as reuse:
                    await anyio.sleep(0.002)
                    stats = model.stats()
                    assert (stats.active, stats.queued) == (1, 0), "the session did not wait for the ending"
                    held.open()
                    _, reply = await drain(reuse)
            assert (await drain(doomed))[1].finish_reason == "cancelled"

            prompt = tuple(chat.history[:-1])
            assert prompt[-1].content == message
            if prompt not in expected:
                expected[prompt] = await plain.generate(prompt, cache_scope=str(number), **options)
            assert_same(reply, expected[prompt])
            if len(chat.history) > 5:
                await chat.rewind(rng.randint(1, 3))
            counts[phase] += 1
        await until_idle(model)
        assert model.stats().restarts == 0
    return counts


async def worker_kills(folder: Path, kills: int, seed: int | str = 0) -> Counter[str]:
    """Kill the worker under eight sampled streams. Each must come out as if nothing had happened."""
    rng, counts = random.Random(seed), Counter()
    path = tiny.write_hybrid(folder / "hybrid.gguf")
    options = [
        {"max_tokens": 150, "temperature": 1, "seed": number, "presence_penalty": 1} for number in range(8)
    ]
    async with open_tiny(path) as plain:
        expected = [(await plain.generate(words(9, number), **options[number])).text for number in range(8)]

    async def keep_streaming(number):
        while counts["kills"] < kills:
            async with model.stream(words(9, number), **options[number]) as stream:
                pieces, reply = await drain(stream)
            assert "".join(pieces) == reply.text == expected[number]
            counts["streams"] += 1

    async def keep_killing():
        while counts["kills"] < kills:
            goal = model.stats().completion_tokens + rng.randint(100, 600)
            await until(lambda: model.stats().completion_tokens > goal)  # noqa: B023
            await kill_worker(model, rng)
            counts["kills"] += 1

    async with open_tiny(path, isolation="process", slots=8, speculation=MTP(), max_restarts=10**6) as model:
        await gather(keep_killing(), *map(keep_streaming, range(8)))
    return counts


CHATTER = """
import anyio, itertools, sys
from llama_actors import open_model

async def chat(model, name):
    session = await model.session(name)
    for number in itertools.count():
        reply = await session.send(f"{sys.argv[3]} {number}", max_tokens=3)
        print(name, sys.argv[3], number, reply.text, sep="|", flush=True)

async def main():
    files = {"store": sys.argv[2], "cache_dir": sys.argv[2] + ".kv"}
    async with open_model(sys.argv[1], threads=1, slots=2, context_size=256, **files) as model:
        async with anyio.create_task_group() as group:
            for name in "abcd":
                group.start_soon(chat, model, name)

anyio.run(main)
"""


async def application_kills(folder: Path, kills: int, seed: int | str = 0) -> Counter[str]:
    """Kill a program while it chats. Every turn that it had acknowledged must be in the store."""
    rng, acknowledged = random.Random(seed), []
    path, store = tiny.write_dense(folder / "dense.gguf"), folder / "chats.db"
    for life in range(kills):
        command = [sys.executable, "-c", CHATTER, path, store, str(life)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:  # noqa: ASYNC220
            lines = [process.stdout.readline() for _ in range(rng.randint(1, 20))]
            await anyio.sleep(rng.uniform(0, 0.01))
            process.kill()
            assert all(lines), "the program died by itself"
            acknowledged += [
                line[:-1].split("|") for line in [*lines, *process.stdout] if line.endswith("\n")
            ]

    async with open_tiny(path, store=store, cache_dir=folder / "check") as model:
        stored = set()
        for name in await model.list_sessions():
            texts = [message.content for message in (await model.session(name)).history]
            stored |= {(name, *pair) for pair in zip(texts[::2], texts[1::2], strict=True)}
    assert {(name, f"{life} {number}", text) for name, life, number, text in acknowledged} <= stored
    return Counter(kills=kills, acknowledged=len(acknowledged))
