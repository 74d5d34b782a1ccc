"""Works through a caller's iterable of any length, a bounded way ahead of whoever reads the results."""

from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import anyio
from anyio.abc import TaskGroup

from llama_actors.actors.tasks import Signal
from llama_actors.errors import ActorStopped
from llama_actors.validation import converted

Item = TypeVar("Item")
Work = TypeVar("Work")

OnError: TypeAlias = Literal["raise", "return"]
"""Whether an item's own failure ends the stream, or is given in the place of its result."""


class Feed(Generic[Work]):
    """The work that has begun for a stream's source, in order, and how the source ended.

    A task of ours reads the source. So one that pauses holds back no finished work, a timeout around the
    caller's read does not reach into it, and the stream's block needs no cancel scope.
    """

    def __init__(
        self, tasks: TaskGroup, check_usable: Callable[[], None], drop: Callable[[Work], None]
    ) -> None:
        """`tasks` is cancelled once `check_usable` raises. `drop` cancels a piece of work."""
        self.pending = deque[Work]()
        self.changed = Signal()
        self._tasks = tasks
        self._check_usable = check_usable
        self._drop = drop
        self._scope: anyio.CancelScope | None = None
        self._ending: Exception | None = None

    def start(self, read: Callable[[], Awaitable[None]]) -> None:
        """`read` goes through the source, and calls `add`. What it raises comes after the work before it."""
        if self._scope:
            raise RuntimeError("a stream can be entered only once")
        self._check_usable()
        self._scope = anyio.CancelScope()
        self._tasks.start_soon(self._run, read, self._scope, name="llama_actors feed")

    def check_started(self, call: str) -> None:
        if not self._scope:
            raise RuntimeError(f"enter the stream first: async with {call} as stream")

    def add(self, work: Work) -> None:
        if self._ending:  # The block was left just as this was ready.
            self._drop(work)
        else:
            self.pending.append(work)
            self.changed.notify()

    async def take(self, finish: Callable[[Work], Awaitable[None]]) -> Work:
        """The oldest work, once `finish` has waited for it. A cancel leaves it there for the next try."""
        while self.pending or not self._ending:
            if not self.pending:
                self._check_usable()
                await self.changed.wait()
                continue
            await finish(work := self.pending[0])
            if self.pending and self.pending[0] is work:  # Or another task took it, or left the block.
                self.changed.notify()
                return self.pending.popleft()
        raise self._ending

    def close(self) -> None:
        if self._scope:
            self._scope.cancel()
        self._ending = StopAsyncIteration()
        while self.pending:
            self._drop(self.pending.pop())
        self.changed.notify()

    async def _run(self, read: Callable[[], Awaitable[None]], scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await read()
                self._ending = StopAsyncIteration()
        except Exception as error:
            self._ending = self._ending or error
        except anyio.get_cancelled_exc_class():  # If it went further, it would cancel every other stream.
            with suppress(ActorStopped):
                self._check_usable()
                self._ending = RuntimeError("the stream's source let a cancellation of its own escape")
        finally:
            self.changed.notify()


def check_many(name: str, items: object, kinds: Any = Iterable) -> None:
    """Strings and mappings are iterable, and sets are too, but not as their caller would mean."""
    if isinstance(items, str | bytes | Mapping | set | frozenset) or not isinstance(items, kinds):
        raise TypeError(f"{name} must be strings in some order, such as a list, not {type(items).__name__}")


def checked_on_error(given: object) -> OnError:
    return converted("on_error", given, OnError | None) or "raise"


async def for_each(
    source: Iterable[Item] | AsyncIterable[Item], handle: Callable[[Item], Awaitable[None]]
) -> None:
    if isinstance(source, AsyncIterable):
        async for item in source:
            await handle(item)
    else:
        for item in source:
            await handle(item)
