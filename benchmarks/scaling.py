"""Whether ten times the work costs more than ten times as much. Scripts stand in for the models."""

import gc
import json
import tempfile
import tracemalloc
from asyncio import create_task, gather, sleep
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

from benchmarks.harness import Contenders, Figures, Goal, Setup, filler, workload
from benchmarks.peers import OURS
from llama_actors import Message, Model, Overloaded, ToolCall, open_embedder, open_model
from llama_actors.testing import Script, Topics

_SESSIONS, _HISTORY, _QUEUE, _TEXT = (f"{kind}: time" for kind in ("sessions", "history", "queue", "text"))
_WORST_MEMORY = "the worst case: memory"


class Meter:
    """A case prepares what it likes, and then does its work inside `running`."""

    seconds = 0.0
    peak_bytes = 0

    def __init__(self, folder: Path, *, traces: bool) -> None:
        self.store = folder / "chats.db"
        self._traces = traces

    @contextmanager
    def running(self) -> Iterator[None]:
        gc.collect()
        if self._traces:
            tracemalloc.start()
        began = process_time()
        yield
        self.seconds = process_time() - began
        self.peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()


def history(turns: int) -> list[Message]:
    return [Message(role, f"Turn {turn}.") for turn in range(turns) for role in ("user", "assistant")]


async def open_sessions(meter: Meter, size: int) -> None:
    async with open_model(Script("A")) as model:
        with meter.running():
            sessions = await gather(*(model.session(f"user {number}") for number in range(size)))
            await gather(*(session.send("Hi.") for session in sessions))
            await gather(*(session.close() for session in sessions))


async def stored_sessions(meter: Meter, size: int) -> None:
    async with open_model(Script("A"), store=meter.store) as model:
        with meter.running():
            for number in range(size):
                await (await model.session(f"user {number}", messages=history(1))).close()
            for name in await model.list_sessions():
                await model.delete_session(name)


async def conversation(meter: Meter, size: int, *, stored: bool) -> None:
    async with open_model(Script("A"), context_size=128, store=meter.store if stored else None) as model:
        session = await model.session("long")
        with meter.running():
            for turn in range(size):
                await session.send(f"Turn {turn}.")


async def late_turns(meter: Meter, size: int, *, context_size: int) -> None:
    async with open_model(Script("A"), context_size=context_size, slots=1) as model:
        session = await model.session("long", messages=history(size))
        await session.send("Hi.")
        with meter.running():
            for turn in range(10):
                await session.send(f"Turn {turn}.")


async def resume(meter: Meter, size: int) -> None:
    async with open_model(Script("A"), context_size=256, store=meter.store) as model:
        await (await model.session("long", messages=history(size))).close()
        with meter.running():
            await (await model.session("long")).send("Hi.")


async def ask(model: Model, number: int) -> None:
    with suppress(Overloaded):
        await model.generate(f"Question {number}.")


async def queue(meter: Meter, size: int) -> None:
    async with open_model(Script("A"), slots=4) as model:
        with meter.running():
            await gather(*(ask(model, number) for number in range(size)))


async def stalled_queue(meter: Meter, size: int, *, refusals_each: int = 0, cancels: bool = False) -> None:
    script = Script("A")
    async with open_model(script, slots=1, max_queue=size - 1 if refusals_each else None) as model:
        script.stall()
        with meter.running():
            waiting = [create_task(ask(model, number)) for number in range(size)]
            while (stats := model.stats()).active + stats.queued < size:  # noqa: ASYNC110 (nothing signals it)
                await sleep(0.01)
            for number in range(size * refusals_each):
                await ask(model, number)
            for task in reversed(waiting) if cancels else ():
                task.cancel()
            script.resume()
            await gather(*waiting, return_exceptions=True)
            await ask(model, size)


async def queued_turns(meter: Meter, size: int) -> None:
    async with open_model(Script("A"), context_size=128) as model:
        session = await model.session("busy")
        with meter.running():
            await gather(*(session.send(f"Turn {turn}.") for turn in range(size)))


async def stream(meter: Meter, reply: str | ToolCall, prompt: str = "Hi.", **options: Any) -> None:
    async with open_model(Script(reply), context_size=1 << 18, slots=1) as model:
        await model.generate("Compile the template.", max_tokens=1)
        with meter.running():
            async for _ in model.stream(prompt, **options):
                pass


async def long_prompt(meter: Meter, size: int) -> None:
    await stream(meter, "A", "Text <|im_end|> text" * (size // 20))


async def long_reply(meter: Meter, size: int) -> None:
    await stream(meter, filler(size, "reply")[:size])


async def many_stops(meter: Meter, size: int) -> None:
    await stream(meter, filler(200, "reply"), stop=[f"river {number}" for number in range(size)])


async def nearly_met_stop(meter: Meter, size: int) -> None:
    await stream(meter, "a" * 2 * size, stop="a" * size + "b")


async def long_arguments(meter: Meter, size: int) -> None:
    call = ToolCall("write", arguments={"lines": ['a "b"\n'] * (size // 25), "text": "c" * (size // 2)})
    await stream(meter, call, tools=[{"name": "write", "parameters": {"type": "object"}}])


async def typed_output(meter: Meter, size: int) -> None:
    await stream(meter, json.dumps(["a word"] * (size // 10)), type=list[str])


async def embed(meter: Meter, size: int, *, texts_each: int) -> None:
    async with open_embedder(Topics(["river"], dimensions=4), workers=1, threads=1) as pool:
        await pool.embed("Start the worker.")
        calls = [[f"river {number}"] * texts_each for number in range(size // texts_each)]
        with meter.running():
            await gather(*map(pool.embed, calls))


async def embed_at_once(meter: Meter, size: int) -> None:
    await embed(meter, size, texts_each=size)


class Case(NamedTuple):
    kind: str
    what: str
    size: int
    """The larger of the two."""
    run: Callable[[Meter, int], Awaitable[None]]

    async def pair(self, *, traces: bool) -> list[Meter]:
        return [await self.measure(size, traces=traces) for size in (self.size // 10, self.size)]

    async def measure(self, size: int, *, traces: bool) -> Meter:
        with tempfile.TemporaryDirectory() as folder:
            await self.run(meter := Meter(Path(folder), traces=traces), size)
        return meter


CASES = [
    Case(_SESSIONS, "sessions opened, used and closed", 200, open_sessions),
    Case(_SESSIONS, "sessions stored and deleted", 200, stored_sessions),
    Case(_HISTORY, "turns taken", 100, partial(conversation, stored=False)),
    Case(_HISTORY, "turns taken, with a store", 100, partial(conversation, stored=True)),
    Case(_HISTORY, "turns behind a trimmed prompt", 10_000, partial(late_turns, context_size=256)),
    Case(_HISTORY, "turns in the prompt", 400, partial(late_turns, context_size=1 << 15)),
    Case(_HISTORY, "turns resumed", 10_000, resume),
    Case(_QUEUE, "requests at once", 400, queue),
    Case(_QUEUE, "requests, and a refusal for each", 400, partial(stalled_queue, refusals_each=1)),
    Case(_QUEUE, "requests cancelled", 400, partial(stalled_queue, cancels=True)),
    Case(_QUEUE, "turns at once in one session", 100, queued_turns),
    Case(_QUEUE, "embedding calls at once", 2000, partial(embed, texts_each=1)),
    Case(_TEXT, "bytes of prompt", 100_000, long_prompt),
    Case(_TEXT, "bytes of reply", 2000, long_reply),
    Case(_TEXT, "stop strings", 200, many_stops),
    Case(_TEXT, "bytes of a stop string, held back", 1000, nearly_met_stop),
    Case(_TEXT, "bytes of a tool call", 2000, long_arguments),
    Case(_TEXT, "bytes of typed output", 2000, typed_output),
    Case(_TEXT, "texts in one embedding call", 5000, embed_at_once),
]


@workload(
    "scaling",
    seconds=45,
    goals=[Goal(figure, at_most=10) for figure in (_SESSIONS, _HISTORY, _QUEUE, _TEXT, _WORST_MEMORY)],
)
def scaling(setup: Setup) -> Contenders:
    """Ten times the work

    Each figure is the cost at the size shown over the cost at a tenth of it, so 10 is linear. Time is the
    process's CPU time, and the four kinds of work add up their cases. Memory is the peak of `tracemalloc`,
    which is slow, so it is taken once and at half the size. Replies come from a `Script`, a byte at a time,
    and vectors from `Topics`.
    """
    memory: dict[str, float] = {}

    async def play(number: int) -> Figures:
        if not memory:
            for case in CASES:
                await case.measure(case.size // 100, traces=False)  # Imports what is imported on first use.
                small, large = await case._replace(size=case.size // 2).pair(traces=True)
                memory[f"{case.size // 2:,} {case.what}: memory"] = large.peak_bytes / small.peak_bytes
        times: dict[str, float] = {}
        less, more = defaultdict[str, float](float), defaultdict[str, float](float)
        for case in CASES:
            small, large = await case.pair(traces=False)
            times[f"{case.size:,} {case.what}: time"] = large.seconds / small.seconds
            less[case.kind] += small.seconds
            more[case.kind] += large.seconds
        kinds = {kind: more[kind] / less[kind] for kind in more}
        return kinds | {_WORST_MEMORY: max(memory.values())} | times | memory

    return {OURS: nullcontext(play)}
