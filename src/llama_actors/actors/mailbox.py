"""A bounded queue that cancellation cannot make lose an item."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Generic, TypeVar

from anyio.lowlevel import checkpoint

from llama_actors.actors.tasks import Signal
from llama_actors.errors import ActorStopped, Overloaded, afresh

Item = TypeVar("Item")


class _Waiters(OrderedDict[Signal, None]):
    """Waiting tasks, served in order. Only the first is ever woken."""

    __slots__ = ()

    async def wait_until(self, ready: Callable[[], bool]) -> None:
        place = Signal()
        self[place] = None
        try:
            while not (next(iter(self)) is place and ready()):
                await place.wait()
        finally:
            # Also when cancelled, or a wake-up meant for this task would be lost with it.
            del self[place]
            self.wake()

    def wake(self) -> None:
        if self:
            next(iter(self)).notify()


class Mailbox(Generic[Item]):
    """A first-in, first-out queue of at most `size` items, for the tasks of one event loop.

    A cancelled `put` or `get` has done nothing. Items are never handed to a sleeping task, which
    `Task.cancel()` could still reach: each call moves its own, with no `await` left to go.
    """

    __slots__ = ("_getters", "_items", "_putters", "_reason", "_size")

    def __init__(self, size: int) -> None:
        check_size(size)
        self._size = size
        self._items: deque[Item] = deque()
        self._putters = _Waiters()
        self._getters = _Waiters()
        self._reason: ActorStopped | None = None

    def __len__(self) -> int:
        return len(self._items)

    async def put(self, item: Item) -> None:
        """Add an item, waiting for room. Raises `ActorStopped` once the mailbox is closed."""
        await checkpoint()
        await self._putters.wait_until(self._can_put)
        self._raise_if_closed()
        self._items.append(item)
        self._getters.wake()

    def put_nowait(self, item: Item) -> None:
        """Add an item, or raise `Overloaded` where `put` would wait."""
        self._raise_if_closed()
        if self._putters or not self._can_put():
            raise Overloaded(f"the mailbox is full (it holds {self._size})")
        self._items.append(item)
        self._getters.wake()

    async def get(self) -> Item:
        """Take the oldest item, waiting for one. Raises `ActorStopped` once the mailbox is closed."""
        await checkpoint()
        await self._getters.wait_until(self._can_get)
        self._raise_if_closed()
        self._putters.wake()
        return self._items.popleft()

    def discard(self, item: Item) -> None:
        """Take back this very object, if it is still queued."""
        for position, queued in enumerate(self._items):
            if queued is item:
                del self._items[position]
                self._putters.wake()
                return

    def close(self, reason: ActorStopped | None = None) -> list[Item]:
        """Fail every waiting and future call with `reason`, and return the items that were left."""
        self._reason = self._reason or reason or ActorStopped("the mailbox is closed")
        left = list(self._items)
        self._items.clear()
        self._putters.wake()
        self._getters.wake()
        return left

    def _can_put(self) -> bool:
        return len(self) < self._size  # A closed mailbox is empty.

    def _can_get(self) -> bool:
        return bool(self._items or self._reason)

    def _raise_if_closed(self) -> None:
        if self._reason is not None:
            raise afresh(self._reason)


def check_size(size: int) -> None:
    if not size >= 1:
        raise ValueError(f"a mailbox's size must be 1 or more, not {size!r}")
