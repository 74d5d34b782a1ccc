"""What passes between a caller and whichever actor serves it."""

from collections import deque
from collections.abc import Callable

from llama_actors.actors.tasks import Signal
from llama_actors.replies import Reply, Text


class Call:
    """A cancel flag, the text not yet read, and one ending.

    Nothing here blocks the side that produces. The buffer is bounded by the context size.
    """

    __slots__ = ("cancelled", "changed", "ending", "forgets_unread", "on_cancel", "read", "unread")

    def __init__(self, *, streaming: bool) -> None:
        self.cancelled = False
        self.on_cancel: Callable[[], None] | None = None
        self.unread: deque[Text] | None = deque() if streaming else None
        self.read: list[str] = []
        self.forgets_unread = False
        """Whether a cancel ends the text at what has been read."""
        self.ending: Reply | Exception | None = None
        self.changed = Signal()

    def emit(self, event: Text) -> None:
        if self.unread is not None and not (self.cancelled and self.forgets_unread):
            self.unread.append(event)
            self.changed.notify()

    def end(self, ending: Reply | Exception) -> None:
        if self.ending is None:
            self.ending, self.on_cancel = ending, None
            self.changed.notify()

    def cancel(self) -> None:
        self.cancelled = True
        if on_cancel := self.on_cancel:
            self.on_cancel = None
            if self.forgets_unread and self.unread:
                self.unread.clear()
            on_cancel()

    async def result(self) -> Reply:
        while self.ending is None:
            await self.changed.wait()
        if isinstance(self.ending, Exception):
            raise self.ending
        return self.ending
