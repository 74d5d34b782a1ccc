"""A model's sessions: one actor for each open name, under a supervisor that outlives the engine."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from llama_actors.actors import Supervisor
from llama_actors.actors.tasks import in_thread
from llama_actors.engine.cache.disk import erase_snapshots
from llama_actors.engine.protocol import SHARED, ContextSettings
from llama_actors.errors import Overloaded
from llama_actors.generation.answer import Responder
from llama_actors.generation.request import Request
from llama_actors.llama.weights import pin_files
from llama_actors.sessions.options import SessionSettings, checked_name, parse_session_options
from llama_actors.sessions.session import Session, SessionActor, load_or_create, log
from llama_actors.sessions.store import Store
from llama_actors.sessions.transcript import Transcript, import_json


class Sessions:
    def __init__(
        self,
        responder: Responder,
        store: Store,
        supervisor: Supervisor,
        context: ContextSettings,
        cache_dir: bytes | None,
        max_dedicated: int,
    ) -> None:
        self.responder = responder
        self.store = store
        self._supervisor = supervisor
        self._context = context
        self._cache_dir = cache_dir
        self._max_dedicated = max_dedicated
        self._dedicated = 0
        self._actors: dict[str, SessionActor] = {}

    async def open(self, name: str, given: Mapping[str, Any]) -> Session:
        """Whatever may refuse comes before whatever changes something."""

        def check_history(transcript: Transcript) -> None:
            held = chain.from_iterable(transcript.turns)
            if any(message != next(held, None) for message in chain.from_iterable(seed.turns)):
                raise ValueError(
                    f"session {name!r} exists with another history; leave messages out, or use a new name"
                )

        async def load() -> Transcript:
            check_history(transcript := await load_or_create(self.store, name, seed))
            return transcript

        seed, system, changes = parse_session_options(given)
        settings = SessionSettings(**changes)
        dedicated = await self._dedicated_context(settings)
        actor = await self._find(name) or await self._start(name, settings, dedicated, load)
        check_history(actor.transcript)
        actor.settings.updated(name, changes)
        if system not in (None, actor.transcript.system):
            await actor.in_order(partial(actor.revise, system=system))
        actor.settings = actor.settings.updated(name, changes)
        return actor.handle

    async def create(self, name: str, transcript: Transcript, settings: SessionSettings) -> Session:
        async def load() -> Transcript:
            if (created := await self.store.create(name, transcript)) is None:
                raise ValueError(taken)
            return created

        taken = f"there is already a session called {name!r}"
        dedicated = await self._dedicated_context(settings)
        if await self._find(name):
            raise ValueError(taken)
        return (await self._start(name, settings, dedicated, load)).handle

    async def restore(self, exported: str | bytes, name: str | None) -> Session:
        own_name, transcript = await in_thread(lambda: import_json(exported))
        if (name := own_name if name is None else name) is None:
            raise ValueError("the exported session has no name; give one with name=...")
        return await self.create(name, transcript, SessionSettings())

    async def names(self) -> list[str]:
        self.responder.router.check_usable()
        return await self.store.names()

    async def has(self, name: str) -> bool:
        self.responder.router.check_usable()
        return await self.store.has(checked_name(name))

    async def delete(self, name: str, identifier: str | None = None) -> bool:
        """With an identifier, a session that has since been made under the same name is left alone."""

        async def erase(request: Request) -> bool:
            if erased := await self.store.delete(name, identifier):
                await self.forget(erased, [], SHARED)
            return erased is not None

        while actor := await self._find(name):
            if identifier not in (None, actor.transcript.id):
                return False
            if await actor.close(erase=True):
                return True
        return await self.responder.requests.run(erase)

    async def forget(self, identifier: str, keep: list[int], engine: int) -> None:
        """Engines drop a session's state between steps. The files go now, even if no engine is running."""
        self.responder.router.forget(identifier, keep, engine)
        if self._cache_dir:
            try:
                await in_thread(partial(erase_snapshots, Path(os.fsdecode(self._cache_dir)), identifier))
            except OSError as error:  # The store has changed by now, so it is too late to refuse.
                log.warning("snapshots not erased", session=identifier, reason=str(error))

    def remove(self, actor: SessionActor) -> None:
        if self._actors.get(actor.name) is actor:
            del self._actors[actor.name]
            self._dedicated -= actor.settings.dedicated
        actor.is_gone = True
        actor.changed.notify()

    async def _find(self, name: str) -> SessionActor | None:
        """Wait until the name is open or free."""
        while (actor := self._actors.get(checked_name(name))) and not actor.is_open:
            await actor.changed.wait()
        self.responder.router.check_usable()
        return actor

    async def _start(
        self,
        name: str,
        settings: SessionSettings,
        dedicated: ContextSettings | None,
        load: Callable[[], Awaitable[Transcript]],
    ) -> SessionActor:
        if dedicated and self._dedicated >= self._max_dedicated:
            raise Overloaded(
                f"{self._max_dedicated} dedicated sessions are open; close one, "
                "or raise max_dedicated_sessions"
            )
        actor = self._actors[name] = SessionActor(name, self, settings, dedicated, load)
        self._dedicated += settings.dedicated
        try:
            await self._supervisor.start(actor, restart="transient", name="session")
        except BaseException:
            if not actor.has_lived:
                self.remove(actor)
            raise
        actor.is_open = True
        actor.changed.notify()
        return actor

    async def _dedicated_context(self, settings: SessionSettings) -> ContextSettings | None:
        if not settings.dedicated:
            return None
        shared = self._context
        context = replace(
            shared, slots=1, cache_size=shared.context_size, threads=settings.threads or shared.threads
        )
        if settings.adapters is None:
            return context
        return await in_thread(partial(pin_files, replace(context, adapters=settings.adapters)))
