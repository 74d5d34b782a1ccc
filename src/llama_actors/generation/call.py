"""What passes between a caller and whichever actor serves it."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio

from llama_actors.actors.tasks import Signal
from llama_actors.replies import Part, Reply

_being_served: ContextVar[tuple["Call", ...]] = ContextVar("calls_being_served", default=())


class Call:
    """A cancel flag, the events not yet read, and one ending.

    Nothing here blocks the side that produces. The buffer is bounded by the context size.
    """

    def __init__(self, *, streaming: bool) -> None:
        self.accepted = self.cancelled = False
        self.on_cancel: Callable[[], None] | None = None
        self.on_abandon: Callable[[], None] | None = None
        """It may run on any thread, in the middle of any other code."""
        self.unread: deque[Part] | None = deque() if streaming else None
        self.read: list[Part] = []
        self.forgets_unread = False
        """Whether a cancel ends the reply at what has been read."""
        self.interlude: Callable[[], Awaitable[None]] | None = None
        """Work that the caller's own task must do before the request can go on."""
        self.reader: int | None = None
        """The task that reads this stream, if the request cannot finish unless it does."""
        self.ending: Reply | Exception | None = None
        self.changed = Signal()
        self._scope: anyio.CancelScope | None = None

    def waits_for_this_task(self, *, to_read: bool) -> bool:
        """Whether the running code is one of this call's tools or, with `to_read`, their reader."""
        if self.ending is not None:
            return False
        reads = to_read and not self.cancelled and self.reader is not None
        return self in _being_served.get() or (reads and self.reader == anyio.get_current_task().id)

    def accept(self) -> None:
        self.accepted = True
        self.changed.notify()

    def emit(self, part: Part) -> None:
        if self.unread is not None and not (self.cancelled and self.forgets_unread):
            self.unread.append(part)
            self.changed.notify()

    def end(self, ending: Reply | Exception) -> None:
        if self.ending is None:
            self.ending, self.on_cancel, self.interlude = ending, None, None
            if self._scope:
                self._scope.cancel()
            self.changed.notify()

    def cancel(self) -> None:
        self.cancelled = True
        if on_cancel := self.on_cancel:
            self.on_cancel = None
            if self.forgets_unread and self.unread:
                self.unread.clear()
            on_cancel()

    def abandon(self) -> None:
        """A cancel from the garbage collector, which only leaves word for the actor to act on."""
        self.cancelled = True
        if self.on_abandon and self.ending is None:
            self.on_abandon()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Run code on this call's behalf. A cancel or an ending cuts it short."""
        outer = _being_served.set((*_being_served.get(), self))
        try:
            with anyio.CancelScope() as scope:
                self._scope, self.on_cancel = scope, scope.cancel
                if self.cancelled:
                    scope.cancel()
                yield
        finally:
            self._scope = None
            _being_served.reset(outer)

    async def advance(self) -> None:
        """In the caller's task: do its part if there is one, or else wait for a change."""
        if interlude := self.interlude:
            self.interlude = None
            await interlude()
        else:
            await self.changed.wait()

    async def result(self) -> Reply:
        while self.ending is None:
            await self.advance()
        if isinstance(self.ending, Exception):
            raise self.ending
        return self.ending
