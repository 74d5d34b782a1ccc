"""A reply, as it is written."""

from collections.abc import Awaitable, Callable
from typing import Self, TypeAlias

from anyio import get_current_task
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from llama_actors.generation.call import Call
from llama_actors.replies import Done, Event, Reply

_EVENTS_PER_YIELD = 32

Start: TypeAlias = Callable[[Call], Awaitable[None]]
"""Hands a call to whatever will serve it."""


class Stream:
    """Gives events and then `Done`, or raises. Leaving its `async with` block cancels it.

    The block holds no cancel scope or task group, so it is safe to `yield` inside it. Tools run while the
    next event is awaited, so a timeout that cuts that wait short while one runs cancels the request.
    """

    def __init__(self, start: Start) -> None:
        self._call = Call(streaming=True)
        self._start: Start | None = start
        self._finished = False

    def cancel(self) -> None:
        """Stop generating. `Done` still follows, with the text so far. Calling it again does nothing."""
        self._call.cancel()

    async def accepted(self) -> None:
        """Wait until the request is queued at the model, or raise its refusal, such as `ContextOverflow`.

        Entering a model's stream has done this already. A session's must first wait for its turn.
        """
        await self.__aenter__()
        call = self._call
        while not (call.accepted or call.ending or self._finished):
            await call.changed.wait()
        if call.ending and not call.accepted:
            await call.result()

    async def __aenter__(self) -> Self:
        if start := self._start:
            self._start = None
            try:
                await start(self._call)
            except BaseException:
                self._finished = True
                self._call.cancel()
                self._call.changed.notify()
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._call.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        call = self._call
        if self._start:
            await self.__aenter__()
        if call.reader is not None:
            call.reader = get_current_task().id
        if call.unread or call.ending:
            # On a busy loop, yielding for every event would leave a reader ever further behind.
            await (checkpoint_if_cancelled() if len(call.read) % _EVENTS_PER_YIELD else checkpoint())
        while not self._finished:
            if call.unread:
                call.read.append(call.unread[0])
                return call.unread.popleft()
            if call.ending:
                self._finished = True
                return Done(await call.result())
            try:
                await call.advance()
            except Exception:  # A tool's own exception is this stream's ending.
                self._finished = True
                raise
        raise StopAsyncIteration

    def __del__(self) -> None:
        self._call.abandon()


async def reply_to(start: Start) -> Reply:
    """Run a request whose caller wants only its ending."""
    call = Call(streaming=False)
    try:
        await start(call)
        return await call.result()
    finally:
        call.cancel()  # Synchronous, because `Task.cancel()` cuts through every shield.
