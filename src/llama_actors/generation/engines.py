"""Which engines should exist on the host, and which do. Engine 0 is the model's shared one."""

from itertools import count

from llama_actors.actors.failures import afresh
from llama_actors.actors.tasks import Signal
from llama_actors.engine.protocol import Cancel, Close, Closed, Forget, Open, Submit
from llama_actors.engine.settings import ContextSettings
from llama_actors.errors import ActorStopped, LoadError
from llama_actors.transport.link import Link

SHARED = 0


class Engines:
    """A dedicated engine that is lost is opened again by the next request that needs it."""

    def __init__(self) -> None:
        self.stopped: ActorStopped | None = None
        self._link: Link | None = None
        self._dedicated: dict[int, ContextSettings] = {}
        self._opening: set[int] = set()
        self._open: set[int] = set()
        self._proven: set[int] = set()
        self._failures: dict[int, str] = {}
        self._to_forget: list[str] = []
        self._numbers = count(SHARED + 1)
        self._changed = Signal()

    def attach(self, link: Link) -> None:
        self._link = link
        self._open = {SHARED}
        while self._to_forget:
            self.forget(self._to_forget.pop())
        self._changed.notify()

    def detach(self, stopped: ActorStopped | None = None) -> None:
        self.stopped = self.stopped or stopped
        self._link = None
        for engine in self._opening - self._proven:  # Or its settings might bring down every host in turn.
            self._failures[engine] = "the model's engine was lost while this session's context was being made"
        self._opening, self._open = set(), set()
        self._changed.notify()

    def submit(self, command: Submit) -> bool:
        """Return false if there is no host to take it."""
        self._ensure(command.engine)
        self.send(command)
        return self._link is not None

    def send(self, command: Submit | Cancel | Close | Forget) -> None:
        if self._link:
            self._link.send(command)

    def forget(self, owner: str) -> None:
        self.send(Forget(SHARED, owner)) if self._link else self._to_forget.append(owner)

    def add(self, settings: ContextSettings) -> int:
        engine = next(self._numbers)
        self._dedicated[engine] = settings
        return engine

    async def wait_until_open(self, engine: int) -> None:
        while engine not in self._open:
            if self.stopped:
                raise afresh(self.stopped)
            if engine in self._failures:
                raise LoadError(self._failures[engine])
            self._ensure(engine)
            await self._changed.wait()

    async def remove(self, engine: int) -> None:
        self.send(Close(engine))
        while engine in self._open or engine in self._opening:
            await self._changed.wait()
        del self._dedicated[engine]
        self._proven.discard(engine)
        self._failures.pop(engine, None)

    def opened(self, engine: int) -> None:
        if engine in self._opening:
            self._opening.remove(engine)
            self._open.add(engine)
            self._proven.add(engine)
            self._changed.notify()

    def closed(self, event: Closed) -> bool:
        """Return whether the engine had opened."""
        had_opened = event.engine in self._open
        if event.error and not had_opened:
            self._failures[event.engine] = event.error
        self._opening.discard(event.engine)
        self._open.discard(event.engine)
        self._changed.notify()
        return had_opened

    def _ensure(self, engine: int) -> None:
        if self._link and engine not in self._open and engine not in self._opening:
            self._opening.add(engine)
            self._link.send(Open(engine, self._dedicated[engine]))
