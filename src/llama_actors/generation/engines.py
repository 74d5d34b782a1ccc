"""Which engines should exist, and where they do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from llama_actors.actors.tasks import Signal
from llama_actors.engine.protocol import SHARED, Close, Closed, ContextSettings, Forget, Open
from llama_actors.errors import ActorStopped, LoadError, afresh
from llama_actors.generation.routing import ModelReplica


@dataclass(slots=True)
class _Dedicated:
    settings: ContextSettings
    replica: ModelReplica | None = None
    """Where it is open, or opening."""
    is_open: bool = False
    has_opened: bool = False
    losses: int = 0
    failure: str | None = None


class Engines:
    """A dedicated engine that is lost is opened again, on any replica, by the next request that needs it."""

    def __init__(self, replicas: Sequence[ModelReplica]) -> None:
        self.replicas = replicas
        self.stopped: ActorStopped | None = None
        self._dedicated: dict[int, _Dedicated] = {}
        self._numbers = count(SHARED + 1)
        self._changed = Signal()

    def serving(self) -> list[ModelReplica]:
        return [replica for replica in self.replicas if replica.link and not self.stopped]

    def place_of(self, engine: int) -> ModelReplica | None:
        return dedicated.replica if (dedicated := self._dedicated.get(engine)) else None

    def attach(self, replica: ModelReplica) -> None:
        while replica.to_forget:
            replica.send(Forget(SHARED, replica.to_forget.pop()))
        self._changed.notify()

    def detach(self, replica: ModelReplica) -> None:
        for dedicated in self._dedicated.values():
            if dedicated.replica is replica:
                dedicated.losses += 1
                if dedicated.losses > 1 and not dedicated.has_opened:  # Its settings may be the cause.
                    dedicated.failure = "the model crashed twice while this session's context was being made"
                dedicated.replica, dedicated.is_open = None, False
        self._changed.notify()

    def stop(self, reason: ActorStopped) -> None:
        self.stopped = reason
        for replica in self.replicas:
            self.detach(replica)

    def forget(self, owner: str) -> None:
        for replica in self.replicas:
            replica.send(Forget(SHARED, owner)) if replica.link else replica.to_forget.append(owner)

    def add(self, settings: ContextSettings) -> int:
        engine = next(self._numbers)
        self._dedicated[engine] = _Dedicated(settings)
        return engine

    def ensure(self, engine: int, replica: ModelReplica) -> None:
        if engine != SHARED and (dedicated := self._dedicated[engine]).replica is None:
            dedicated.replica = replica
            replica.send(Open(engine, dedicated.settings))

    async def wait_until_open(self, engine: int) -> None:
        dedicated = self._dedicated[engine]
        while not dedicated.is_open:
            if self.stopped:
                raise afresh(self.stopped)
            if dedicated.failure:
                raise LoadError(dedicated.failure)
            if serving := self.serving():
                held = Counter(other.replica for other in self._dedicated.values())
                self.ensure(engine, min(serving, key=lambda replica: (held[replica], replica.load)))
            await self._changed.wait()

    async def remove(self, engine: int) -> None:
        if replica := self.place_of(engine):
            replica.send(Close(engine))
        while self.place_of(engine):
            await self._changed.wait()
        del self._dedicated[engine]

    def opened(self, engine: int) -> None:
        if (dedicated := self._dedicated.get(engine)) and dedicated.replica:
            dedicated.is_open = dedicated.has_opened = True
            self._changed.notify()

    def closed(self, event: Closed) -> bool:
        """Return whether the engine was open."""
        if (dedicated := self._dedicated.get(event.engine)) is None:
            return False
        was_open, dedicated.replica, dedicated.is_open = dedicated.is_open, None, False
        if not was_open:
            dedicated.failure = event.error
        self._changed.notify()
        return was_open
