"""What a session's mailbox holds."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from llama_actors.actors.tasks import Signal
from llama_actors.generation.call import Call
from llama_actors.generation.options import Options
from llama_actors.messages import Message


@dataclass(eq=False, slots=True)
class TurnErrand:
    call: Call
    messages: list[Message]
    shown: list[Message]
    """The same, as the model sees them during this turn."""
    options: Options

    def fail(self, error: Exception) -> None:
        self.call.end(error)


@dataclass(eq=False, slots=True)
class Edit:
    """Anything else that must take its place among the turns. Without `work`, the order to close."""

    work: Callable[[], Awaitable[None]] | None
    done: bool = False
    error: Exception | None = None
    changed: Signal = field(default_factory=Signal)

    def finish(self) -> None:
        self.done = True
        self.changed.notify()

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error
            self.finish()

    async def wait(self) -> None:
        while not self.done:
            await self.changed.wait()
        if self.error:
            raise self.error
