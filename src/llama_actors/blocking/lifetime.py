"""Holds an `async with` block open on the loop, for code that has no block of its own to give it."""

import asyncio
import atexit
import os
import weakref
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Generic, Self, TypeVar

from llama_actors.blocking.loop import shared_loop
from llama_actors.errors import TooManyRestarts

Handle = TypeVar("Handle")

_blocks: dict[Future[None], Callable[[], None]] = {}
"""Each open block, and the way to ask it to end."""
os.register_at_fork(after_in_child=_blocks.clear)


@atexit.register
def _close_all() -> None:
    """Closing in order, unlike merely exiting, finishes the store's writes and saves sessions' state."""
    blocks = _blocks.copy()
    for ask_to_end in blocks.values():
        ask_to_end()
    for block in blocks:
        block.exception()


class Lifetime(Generic[Handle]):
    """Open until it is closed, or nothing refers to it, or the program exits."""

    def __init__(self, opening: AbstractAsyncContextManager[Handle]) -> None:
        self._loop = shared_loop()
        opened: Future[Handle] = Future()
        ending = asyncio.Event()

        async def hold() -> None:
            async with opening as handle:
                opened.set_result(handle)
                await ending.wait()

        block = self._loop.submit(hold)
        try:
            either: list[Future[Any]] = [opened, block]
            wait(either, return_when=FIRST_COMPLETED)
            if not opened.done():
                block.result()
            self._handle = opened.result()
            self._block: Future[None] | None = block
            self._ask_to_end = _blocks[block] = partial(self._loop.soon, ending.set)
            block.add_done_callback(_blocks.pop)
            weakref.finalize(self, self._ask_to_end).atexit = False
        except BaseException:
            block.cancel()
            raise

    def close(self) -> None:
        """Fail the calls under way with `ActorStopped`, and wait until the memory is free.

        It raises `TooManyRestarts` if the supervisor had given up. Calling it again does nothing.
        """
        if (block := self._block) and not self._loop.is_inherited:
            self._loop.check_can_wait()
            self._ask_to_end()
            block.exception()
            self._block = None
            block.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self.close()
        except TooManyRestarts:
            if kind is None:
                raise

    def __reduce__(self) -> str:
        raise TypeError(f"{self!r} cannot be copied or sent to another process; open it there instead")
