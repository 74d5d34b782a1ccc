"""A model's sessions: one actor for each open name, under a supervisor that outlives the engine."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from msgspec.structs import replace

from llama_actors.actors import ChildStatus, Supervisor, open_supervisor
from llama_actors.actors.tasks import Signal, in_thread
from llama_actors.engine.protocol import ContextSettings
from llama_actors.errors import ActorStopped, Overloaded
from llama_actors.generation.service import Service
from llama_actors.sessions.actor import SessionActor
from llama_actors.sessions.errands import Edit
from llama_actors.sessions.handle import Session
from llama_actors.sessions.options import ENGINE_OPTIONS, checked_name, parse_session_options
from llama_actors.sessions.store import Store, open_store
from llama_actors.sessions.transcript import Transcript, import_json


@dataclass(slots=True)
class _Entry:
    actor: SessionActor
    started: bool = False
    changed: Signal = field(default_factory=Signal)


class Sessions:
    _service: Service
    _settings: ContextSettings

    def __init__(self, store: Store, supervisor: Supervisor, max_dedicated: int) -> None:
        self._store = store
        self._supervisor = supervisor
        self._max_dedicated = max_dedicated
        self._dedicated = 0
        self._entries: dict[str, _Entry] = {}

    def serve(self, service: Service, settings: ContextSettings) -> None:
        self._service, self._settings = service, settings

    async def open(self, name: str, given: Mapping[str, Any]) -> Session:
        options = parse_session_options(given)
        messages, system = options.pop("messages", []), options.pop("system", None)
        seed = Transcript.of(messages)
        if system is not None and seed.system not in ("", system):
            raise ValueError("there are two system prompts: one in system, and another in messages")
        seed.system = system or seed.system
        actor = await self._actor(self._checked(name), seed, options)

        held = chain.from_iterable(actor.transcript.turns)
        if any(message != next(held, None) for message in chain.from_iterable(seed.turns)):
            raise ValueError(
                f"session {name!r} exists with another history; leave messages out, or use a new name"
            )
        if (system is not None or seed.system) and seed.system != actor.transcript.system:
            await actor.edit(Edit(lambda: actor.revise(system=seed.system)))
        session: Session = actor.handle
        return session

    async def fork(self, source: SessionActor, name: str) -> Session:
        self._checked(name)
        self._dedicated_settings(source.options)  # Refuse before the copy is stored.
        await source.edit(Edit(lambda: self._create(name, source.transcript)))
        session: Session = (await self._actor(name, Transcript(), source.options.copy())).handle
        return session

    async def restore(self, exported: str | bytes, name: str | None) -> Session:
        own_name, transcript = await in_thread(lambda: import_json(exported))
        if (name := own_name if name is None else name) is None:
            raise ValueError("the exported session has no name; give one with name=...")
        await self._create(self._checked(name), transcript)
        return await self.open(name, {})

    async def names(self) -> list[str]:
        self._service.check_usable()
        return await self._store.names()

    async def has(self, name: str) -> bool:
        return await self._store.has(self._checked(name))

    def statuses(self) -> tuple[ChildStatus, ...]:
        return self._supervisor.children

    async def close(self, actor: SessionActor) -> None:
        with suppress(ActorStopped):
            await actor.edit(Edit(None))
        while actor.closing and (entry := self._entries.get(actor.name)) and entry.actor is actor:
            await entry.changed.wait()

    async def delete(self, name: str) -> bool:
        if entry := self._entries.get(self._checked(name)):
            await self.close(entry.actor)
        if identifier := await self._store.delete(name):
            self._service.engines.forget(identifier)
        return identifier is not None

    def _checked(self, name: str) -> str:
        self._service.check_usable()
        return checked_name(name)

    async def _create(self, name: str, transcript: Transcript) -> None:
        if await self._store.create(name, transcript) is None:
            raise ValueError(f"there is already a session called {name!r}")

    async def _actor(self, name: str, seed: Transcript, options: dict[str, Any]) -> SessionActor:
        while entry := self._entries.get(name):
            if entry.started and not entry.actor.closing:
                _update(entry.actor, options)
                return entry.actor
            await entry.changed.wait()

        self._service.check_usable()
        actor = SessionActor(
            name, seed, options, self._dedicated_settings(options), self._service, self._store, self._gone
        )
        actor.handle = Session(actor, self)
        entry = self._entries[name] = _Entry(actor)
        self._dedicated += bool(options.get("dedicated"))
        try:
            await self._supervisor.start(actor, restart="transient", name="session")
        except BaseException:
            if not actor.has_lived:
                self._gone(actor)
            raise
        entry.started = True
        entry.changed.notify()
        return actor

    def _dedicated_settings(self, options: Mapping[str, Any]) -> ContextSettings | None:
        if not options.get("dedicated"):
            return None
        if self._dedicated >= self._max_dedicated:
            raise Overloaded(
                f"{self._max_dedicated} dedicated sessions are open; close one, "
                "or raise max_dedicated_sessions"
            )
        own = {name: options[name] for name in ("threads", "adapters") if name in options}
        return replace(self._settings, slots=1, cache_size=self._settings.context_size, **own)

    def _gone(self, actor: SessionActor) -> None:
        if (entry := self._entries.get(actor.name)) and entry.actor is actor:
            del self._entries[actor.name]
            self._dedicated -= bool(actor.options.get("dedicated"))
            entry.changed.notify()


def _update(actor: SessionActor, options: Mapping[str, Any]) -> None:
    for name in options.keys() & ENGINE_OPTIONS:
        if (options[name] or None) != (actor.options.get(name) or None):
            raise ValueError(f"session {actor.name!r} is open with another value of {name}; close it first")
    actor.options.update(options)


@asynccontextmanager
async def open_sessions(path: str | None, max_dedicated: int) -> AsyncIterator[Sessions]:
    async with open_store(path) as store, open_supervisor() as supervisor:
        yield Sessions(store, supervisor, max_dedicated)
