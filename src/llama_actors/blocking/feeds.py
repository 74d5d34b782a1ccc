"""Reads a stream's source on the caller's thread, since a database cursor may be what yields it."""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from llama_actors.blocking.loop import Lifetime

Item = TypeVar("Item")
Result = TypeVar("Result")


class Relay(Generic[Item]):
    """Hands the caller's items to an async stream on the loop, a few more for each result that it gives."""

    def __init__(self, items: Iterable[Item], owner: Lifetime[Any]) -> None:
        self._items = iter(items)
        self._owner = owner  # It would close if nothing referred to it.
        self._inbox = asyncio.Queue[list[Item] | Exception]()
        self._has_ended = False

    async def source(self) -> AsyncIterator[Item]:
        """What the async stream is to read."""
        while (batch := await self._inbox.get()) != []:
            if isinstance(batch, Exception):
                raise batch
            for item in batch:
                yield item

    def results(
        self, stream: AbstractAsyncContextManager[AsyncIterator[Result]], *, items_each: int, ahead: int
    ) -> Generator[Result, None, None]:
        """Each result takes `items_each`, and the items for `ahead` results are read before they are due."""
        loop = self._owner._loop
        try:
            entered = loop.wait(stream.__aenter__)
            for _ in range(ahead):
                self._send(items_each)
            while result := loop.wait(lambda: anext(entered, None)):
                yield result
                self._send(items_each)
        finally:
            # This may run in the garbage collector, so it cannot wait.
            loop.soon(lambda: asyncio.ensure_future(stream.__aexit__(None, None, None)))

    def _send(self, count: int) -> None:
        """An error goes the same way as the items, so that it comes after the results of those before it."""
        if self._has_ended:
            return
        batch: list[Item] | Exception
        try:
            batch = list(islice(self._items, count))
        except Exception as error:
            batch = error
        self._has_ended = isinstance(batch, Exception) or not batch
        self._owner._loop.soon(partial(self._inbox.put_nowait, batch))
