"""Answers any number of prompts with the same options: in their order, and in bounded memory."""

import secrets
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Self, TypeAlias

import msgspec
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint

from llama_actors.errors import ActorStopped, InvalidConstraint
from llama_actors.feeds import Feed, OnError, for_each
from llama_actors.generation.answer import Responder
from llama_actors.generation.options import Options
from llama_actors.generation.request import Handler, Request
from llama_actors.messages import Conversation, Message, request_messages
from llama_actors.replies import Reply, Value

PROMPTS_AHEAD_PER_SLOT = 16
"""So one reply can be about this many times as long as the rest, before the other slots wait for it."""
_NOT_THE_PROMPTS_FAULT = (ActorStopped, InvalidConstraint)

_Work: TypeAlias = Request | Exception
"""A prompt's request, or why it could not have one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MapResult(Generic[Value]):
    """What came of one prompt. It has either a reply or an error."""

    index: int
    """How many prompts came before it."""
    reply: Reply[Value] | None = None
    error: Exception | None = None
    """What `generate` would have raised."""


class MapStream(Generic[Value]):
    """Gives a `MapResult` for each prompt, in order. Leaving its `async with` block cancels the rest.

    The block holds no cancel scope, so it is safe to `yield` inside it. A timeout around one read loses
    nothing.
    """

    def __init__(
        self,
        responder: Responder,
        chores: TaskGroup,
        make_handler: Callable[[list[Message], Options], Handler[Reply]],
        prompts: Iterable[Conversation] | AsyncIterable[Conversation],
        options: Options,
        *,
        is_seeded: bool,
        on_error: OnError,
    ) -> None:
        self._responder = responder
        self._make_handler = make_handler
        self._prompts = prompts
        self._options = options
        self._is_seeded = is_seeded
        self._on_error = on_error
        self._feed = Feed[_Work](chores, responder.check_open, _cancel)
        self._given = self._running = 0
        # Some requests wait at the engine, so that no slot stands empty while the next prompt is made. They
        # leave at least half of the queue to other callers.
        slots, max_queue = responder.requests.slots, responder.requests.max_queue
        self._most_running = slots + (slots if max_queue is None else min(slots, max_queue // 2))
        self._most_ahead = slots * PROMPTS_AHEAD_PER_SLOT

    async def __aenter__(self) -> Self:
        self._feed.start(self._read)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._feed.close()

    def __aiter__(self) -> Self:
        self._feed.check_started("model.map(prompts)")
        return self

    async def __anext__(self) -> MapResult[Value]:
        self.__aiter__()
        try:
            return await self._result(await self._feed.take(_finish))
        except Exception:
            self._feed.close()
            raise

    async def _result(self, work: _Work) -> MapResult[Value]:
        index, self._given = self._given, self._given + 1
        try:
            if isinstance(work, Exception):
                raise work
            return MapResult(index=index, reply=await work.result())
        except Exception as error:
            if self._on_error == "return" and not isinstance(error, _NOT_THE_PROMPTS_FAULT):
                return MapResult(index=index, error=error)
            error.add_note(f"The map ended at the prompt with index {index}.")
            raise

    async def _read(self) -> None:
        await self._try_options()
        await for_each(self._prompts, self._begin)

    async def _try_options(self) -> None:
        """Some faults show only in the template or the grammar, and would otherwise fail every prompt."""
        prompts = self._responder.prompts
        shaping = replace(self._options.shaping, continue_final_message=False)
        await prompts.expect(await prompts.chat([Message("user", "…")], shaping), shaping)

    async def _begin(self, prompt: Conversation) -> None:
        """Start its request, and return once there is room for another."""
        self._responder.check_open()
        try:
            handler = self._make_handler(request_messages(prompt), self._next_options())
        except Exception as error:
            self._feed.add(error)
        else:
            self._feed.add(Request(self._responder.requests, partial(self._answer, handler)))
            self._running += 1
        while self._running >= self._most_running or len(self._feed.pending) >= self._most_ahead:
            await self._feed.changed.wait()

    def _next_options(self) -> Options:
        """Unless the caller chose a seed, each prompt has its own, so that equal ones are sampled afresh."""
        if self._is_seeded:
            return self._options
        sampling = msgspec.structs.replace(self._options.sampling, seed=secrets.randbits(64))
        return msgspec.structs.replace(self._options, sampling=sampling)

    async def _answer(self, handler: Handler[Reply], request: Request) -> Reply:
        try:
            request.join_queue(may_refuse=False)  # A map bounds its own share of the queue.
            return await handler(request)
        finally:
            self._running -= 1
            self._feed.changed.notify()


async def _finish(work: _Work) -> None:
    """Unlike `Request.result`, this leaves the request running if the wait is cancelled."""
    await checkpoint()
    while isinstance(work, Request) and not work.ended:
        await work.changed.wait()


def _cancel(work: _Work) -> None:
    if isinstance(work, Request):
        work.cancel()
