"""What many stored sessions cost, and what it costs for a turn to outlive its worker."""

import gc
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.harness import Contenders, Figures, Goal, Round, Setup, workload
from benchmarks.peers import open_ours
from llama_actors import Message, Model, Session, open_model
from llama_actors.actors.tasks import run_together
from llama_actors.testing import Script
from tests.support.postgres import running_server

_STORES = "SQLite", "PostgreSQL"
_FEW, _MANY = "1,000 sessions", "100,000 sessions"
_COSTS = "opening", "a page", "a page of one user's"
_CHATS_OF_A_USER, _PAGE, _SAMPLES, _AT_ONCE = 25, 20, 200, 8
_MEMORY = "memory after all, over that after a fifth"
_STREAMS, _TOKENS = 64, 64


@contextmanager
def new_store(kind: str) -> Iterator[dict[str, Any]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = (
            folder / "chats.db" if kind == "SQLite" else stack.enter_context(running_server()).new_database()
        )
        yield {"store": store, "cache_dir": folder, "disk_cache_bytes": 0}


async def for_each(numbers: range, work: Callable[[int], Awaitable[object]]) -> None:
    async def some() -> None:
        for number in remaining:
            await work(number)

    remaining = iter(numbers)
    await run_together([some] * _AT_ONCE)


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def milliseconds(call: Callable[[int], Awaitable[object]], numbers: range) -> float:
    seconds = []
    for number in numbers:
        began = perf_counter()
        await call(number)
        seconds.append(perf_counter() - began)
    return 1000 * median(seconds)


def stored_sessions(kind: str, *, takes_turns: bool) -> Contenders:
    @asynccontextmanager
    async def among(sessions: int) -> AsyncIterator[Round]:
        def user(number: int) -> str:
            return f"user {number % (sessions // _CHATS_OF_A_USER)}/"

        async def open_chat(model: Model, number: int, **options: Any) -> Session:
            return await model.session(f"{user(number)}{number}", metadata={"title": "A greeting"}, **options)

        async def add_chat(number: int) -> None:
            if takes_turns:
                await (await open_chat(writer, number)).send("Hi")
            else:
                await open_chat(writer, number, messages=[Message("user", "Hi"), Message("assistant", "A")])

        async def play(number: int) -> Figures:
            async with open_model(script, **files) as model:
                calls = (
                    partial(open_chat, model),
                    lambda _: model.find_sessions(limit=_PAGE),
                    lambda each: model.find_sessions(user(each), limit=_PAGE),
                )
                sample = range(number, sessions, sessions // _SAMPLES + 1)
                costs = [await milliseconds(call, sample) for call in calls]
            figures = {f"{name}, ms": cost for name, cost in zip(_COSTS, costs, strict=True)}
            return figures | {_MEMORY: levels[-1] / levels[0]}

        script, levels = Script("A"), []
        with new_store(kind) as files:
            async with open_model(
                script, slots=4, context_size=128, ram_cache_bytes=4 << 20, **files
            ) as writer:
                for fifth in range(5):
                    await for_each(range(fifth * sessions // 5, (fifth + 1) * sessions // 5), add_chat)
                    script._replies.prompts.clear()  # It keeps all of these, for tests.
                    script._replies._tokens.clear()
                    levels.append(resident_bytes())
            yield play

    return {_MANY: among(100_000), _FEW: among(1000)}


_STORED_GOALS = [*(Goal(f"{name}, ms", [_FEW], at_most=2) for name in _COSTS), Goal(_MEMORY, at_most=1.1)]


@workload("sessions-sqlite", seconds=0, goals=_STORED_GOALS)
def sessions_in_sqlite(setup: Setup) -> Contenders:
    """Many sessions in SQLite

    Every session takes one turn from a `Script`, and each user has 25. Then a new worker opens some of them,
    and lists pages of 20. Memory is what is resident in the worker that made them, with a `ram_cache_bytes`
    of 4 MiB, which the first fifth fill.
    """
    return stored_sessions("SQLite", takes_turns=True)


@workload("sessions-postgres", seconds=0, goals=_STORED_GOALS)
def sessions_in_postgres(setup: Setup) -> Contenders:
    """Many sessions in PostgreSQL

    The same, with a server on the same cores. To save time, each session is given its turn as `messages`.
    """
    return stored_sessions("PostgreSQL", takes_turns=False)


@workload(
    "started-turns",
    seconds=220,
    goals=[Goal(f"{kind}, tokens/s", ["streams"], at_least=0.95) for kind in _STORES],
)
def started_turns(setup: Setup) -> Contenders:
    """Started turns

    64 stored sessions each take a turn of 64 tokens at once, and every event is read. PostgreSQL runs on the
    same cores.
    """

    async def read_started(chat: Session, message: str, **options: Any) -> None:
        async for _ in (await chat.start(message, **options)).events():
            pass

    async def read_stream(chat: Session, message: str, **options: Any) -> None:
        async with chat.stream(message, **options) as stream:
            async for _ in stream:
                pass

    @asynccontextmanager
    async def reading(read: Callable[..., Awaitable[None]]) -> AsyncIterator[Round]:
        async def rate(ours: Any) -> float:
            chats = [await ours.model.session(str(next(names))) for _ in range(_STREAMS)]
            began = perf_counter()
            options = ours.options | {"max_tokens": _TOKENS}
            await run_together(partial(read, chat, f"Story {chat.name}.", **options) for chat in chats)
            return _STREAMS * _TOKENS / (perf_counter() - began)

        async def play(number: int) -> Figures:
            return {f"{kind}, tokens/s": await rate(ours) for kind, ours in zip(_STORES, models, strict=True)}

        names = count()
        with new_store(_STORES[0]) as file, new_store(_STORES[1]) as database:
            async with open_ours(setup, **file) as first, open_ours(setup, **database) as second:
                models = first, second
                yield play

    return {"started turns": reading(read_started), "streams": reading(read_stream)}
