"""The ways in which a caller may wait for a reply, or give up on it."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from llama_actors import Done, Reply, Stream, Text, ToolCall
from tests.support.soak.orders import Order

PATIENT = ("awaited", "streamed", "read in fits")
IMPATIENT = ("stream.cancel", "left the block", "abandoned", "cancel scope", "Task.cancel")


def draw_manner(rng: random.Random, loop: str, order: Order) -> str:
    manner = rng.choice(PATIENT if rng.random() < 0.55 else IMPATIENT)
    if manner == "read in fits" and order.kind == "tool":
        return "streamed"  # A timeout around one event would cancel the tool.
    return "cancel scope" if manner == "Task.cancel" and loop != "asyncio" else manner


async def some_time(rng: random.Random) -> None:
    """From a few turns of the loop, where the races are, to the length of a whole request."""
    if rng.random() < 0.4:
        for _ in range(rng.randrange(12)):
            await checkpoint()
    else:
        await anyio.sleep(10 ** rng.uniform(-3.5, -0.7))


async def cut_short(work: Callable[[], Awaitable[object]], moment: Callable[[], Awaitable[None]]) -> None:
    with anyio.CancelScope() as scope:
        await _racing(work, moment, scope.cancel)


async def _racing(
    work: Callable[[], Awaitable[object]],
    moment: Callable[[], Awaitable[None]],
    interrupt: Callable[[], object],
) -> None:
    async def interrupter() -> None:
        await moment()
        interrupt()

    async with anyio.create_task_group() as group:
        group.start_soon(interrupter)
        await work()
        group.cancel_scope.cancel()


@dataclass
class Attempt:
    """One request, and all that its caller saw of it."""

    order: Order
    manner: str
    parts: list[Text | ToolCall] = field(default_factory=list)
    ending: Reply | Exception | None = None
    """`None` if the caller did not stay for it."""

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else self._streamed_text()

    @property
    def reply(self) -> Reply | None:
        return getattr(self.ending, "reply", None) if isinstance(self.ending, Exception) else self.ending

    @property
    def finished(self) -> bool:
        return isinstance(self.ending, Reply) and self.ending.finish_reason != "cancelled"

    async def make(
        self, rng: random.Random, send: Callable[[], Awaitable[Reply]], stream: Callable[[], Stream]
    ) -> None:
        rng = random.Random(rng.random())  # How much is drawn here depends on timing.
        events = rng.choice([0, 1, 1, 2, 5, 10])
        moment = partial(self._moment, rng, events)
        wait, read = partial(self._wait, send), partial(self.read, stream)
        match self.manner:
            case "awaited":
                await wait()
            case "streamed":
                await read()
            case "read in fits":
                await read(patience_seconds=0.002)
            case "left the block":
                await read(events=events)
            case "abandoned":
                await self._abandon(stream, events)
            case "stream.cancel":
                await self._cancel_from_outside(stream, moment)
            case "cancel scope":
                await cut_short(rng.choice([wait, read, read]), moment)
            case "Task.cancel":
                task = asyncio.ensure_future(rng.choice([wait, read, read])())
                await _racing(partial(asyncio.wait, [task]), moment, task.cancel)
                if not task.cancelled():
                    task.result()

    async def read(self, make_stream: Callable[[], Stream], **how: Any) -> None:
        try:
            async with make_stream() as stream:
                await self._read(stream, **how)
        except AssertionError:
            raise
        except Exception as refusal:
            self.ending = refusal

    async def _wait(self, send: Callable[[], Awaitable[Reply]]) -> None:
        try:
            self.ending = await send()
        except Exception as error:
            self.ending = error

    async def _abandon(self, make_stream: Callable[[], Stream], events: int) -> None:
        try:
            stream = await make_stream().__aenter__()
        except Exception as refusal:
            self.ending = refusal
        else:
            await self._read(stream, events)

    async def _cancel_from_outside(
        self, make_stream: Callable[[], Stream], moment: Callable[[], Awaitable[None]]
    ) -> None:
        try:
            stream = make_stream()
        except Exception as refusal:
            self.ending = refusal
        else:
            await _racing(partial(self.read, lambda: stream), moment, stream.cancel)

    async def _read(
        self, stream: Stream, events: int | None = None, patience_seconds: float | None = None
    ) -> None:
        while self.ending is None and len(self.parts) != events:
            with anyio.move_on_after(patience_seconds):
                try:
                    event = await anext(stream, None)
                except Exception as error:
                    self.ending = error
                    break
                assert event is not None, "one ending: the stream ran out without one"
                if isinstance(event, Done):
                    self.ending = event.reply
                else:
                    self.parts.append(event)
        if self.ending is not None:
            assert await anext(stream, None) is None, "one ending: an event followed it"
            streamed = self._streamed_text()
            assert self.text == streamed, f"one ending: it has {self.text!r}, but {streamed!r} was streamed"

    async def _moment(self, rng: random.Random, events: int) -> None:
        """Half of the time it waits for some events first, or on a busy model few cancels would be late."""
        if rng.random() < 0.5:
            with anyio.move_on_after(1):
                while len(self.parts) < events:
                    await anyio.sleep(0.001)
            await checkpoint()
        else:
            await some_time(rng)

    def _streamed_text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))
