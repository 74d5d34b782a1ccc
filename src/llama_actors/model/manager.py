"""Loads listed models as they are needed, and closes idle ones to stay under a memory budget."""

import math
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, TypeAlias

import anyio
from anyio.abc import TaskGroup
from msgspec import Meta

from llama_actors.actors.tasks import Signal, open_bare_task_group, task_block
from llama_actors.embeddings.actor import EmbedderSpec
from llama_actors.embeddings.embedder import Embedder
from llama_actors.errors import ActorStopped, LoadError, Overloaded, afresh, caused_by
from llama_actors.hosting.actor import HostingActor, Kind
from llama_actors.hosting.files import find_files
from llama_actors.log import Logger
from llama_actors.model.actor import ModelSpec
from llama_actors.model.model import Model
from llama_actors.validation import checked_text, converted

log = Logger("llama_actors.manager")

AnySpec: TypeAlias = ModelSpec | EmbedderSpec

_POLL_SECONDS = 0.1
"""A started turn needs no `use` block, so nothing announces its end."""
_held: ContextVar[tuple[list["_Instance"], ...]] = ContextVar("held", default=())
"""A list for each `use` block around the caller. It is emptied at the end, perhaps in another task."""


@task_block
async def open_models(
    specs: Mapping[str, AnySpec], *, memory_bytes: int | None = None, patience_seconds: float = 120
) -> AsyncIterator["ModelManager"]:
    """Manage more models than fit in memory at once. Their files are found now, and loaded on first use.

    Args:
        specs: A `ModelSpec` or an `EmbedderSpec` for each name.
        memory_bytes: What the weights and caches of all loaded models may come to. The default is no limit.
        patience_seconds: How long a model waits for busy ones to make room, before it is `Overloaded`.

    Raises:
        LoadError: A model cannot be found, or its weights alone exceed `memory_bytes`.

    Example:
        async with open_models({"small": ModelSpec("small.gguf")}, memory_bytes=8 << 30) as models:
            async with models.use("small") as model:
                print((await model.generate("Hello!")).text)
    """
    if not isinstance(specs, Mapping):
        raise TypeError(f"specs must be a dict of specs by name, not {type(specs).__name__}")
    budget = converted("memory_bytes", memory_bytes, Annotated[int, Meta(ge=1)] | None) or math.inf
    patience = converted("patience_seconds", patience_seconds, Annotated[float, Meta(ge=0)])
    listings = {name: await _list(name, spec, budget) for name, spec in dict(specs).items()}
    async with open_bare_task_group() as tasks:
        manager = ModelManager(listings, budget, patience, tasks)
        try:
            yield manager
        finally:
            manager._close()


@dataclass(frozen=True, slots=True)
class _Listing:
    name: str
    spec: AnySpec
    kind: Kind
    weights_bytes: int


async def _list(name: str, spec: AnySpec, budget: float) -> _Listing:
    if not isinstance(spec, ModelSpec | EmbedderSpec):
        raise TypeError(f"{name!r} must be a ModelSpec or an EmbedderSpec, not {type(spec).__name__}")
    actor = _actor_of(spec)
    files = await find_files(actor.hosting, actor.hosting.progress or (lambda progress: None))
    size = sum(map(os.path.getsize, files.weights.files)) * actor.hosting.replicas
    if size > budget:
        raise LoadError(f"the weights of {name} take {size:,} bytes, and the budget for all is {budget:,}")
    return _Listing(checked_text("a model's name", name), spec, actor.kind(files), size)


def _actor_of(spec: AnySpec) -> HostingActor[Any, Any]:
    actor = spec.build()
    assert isinstance(actor, HostingActor)
    return actor


class _Instance:
    """One loading of a listed model, until it is closed."""

    def __init__(self, listing: _Listing) -> None:
        self.listing = listing
        self.actor = _actor_of(listing.spec)
        self.handle: Model | Embedder | None = None
        self.error: Exception | None = None
        self.users = 0
        """`use` blocks that have it, or that wait for it to load."""
        self.last_used = 0
        self.is_in_the_way = False
        """Another model waits for its memory, so it takes no new users."""
        self._most_kv_bytes = 0

    @property
    def is_idle(self) -> bool:
        return not (self.users or (self.handle and self.actor.is_busy))

    @property
    def has_left_service(self) -> bool:
        """Its supervisor gave it up, or one of its users drained it."""
        return self.handle is not None and (self.actor.is_stopped or self.actor.is_draining)

    def memory_bytes(self) -> int:
        """A KV cache never gives memory back."""
        if not isinstance(self.handle, Model):
            return self.listing.weights_bytes
        stats = self.handle.stats()
        self._most_kv_bytes = max(self._most_kv_bytes, stats.kv_cache_bytes, self.actor.allocated_kv_bytes)
        return self.listing.weights_bytes + self._most_kv_bytes + stats.ram_cache_bytes


class ModelManager:
    """Models by name, from `open_models`. `create_app` and `open_server` take one in place of a dict.

    Models load one at a time, in the order that they were asked for. Room is made by closing the idle ones
    that were used longest ago. If that is not enough, busy ones take no new users until they too can close.
    """

    def __init__(
        self, listings: dict[str, _Listing], budget: float, patience_seconds: float, tasks: TaskGroup
    ) -> None:
        self._listings = listings
        self._budget = budget
        self._patience_seconds = patience_seconds
        self._tasks = tasks
        self._context = copy_context()  # A model must not keep the log fields of whoever first needed it.
        self._current: dict[str, _Instance] = {}
        """What each name stands for. An instance that is not here closes once it is idle."""
        self._resident: set[_Instance] = set()
        self._swapping: set[str] = set()
        self._loading = anyio.Lock()
        self._uses = count(1)
        self._changed = Signal()
        self._is_closed = False

    @property
    def kinds(self) -> dict[str, Kind]:
        """Each listed name, and whether its model is for `"generation"`, `"embedding"` or `"reranking"`."""
        return {name: listing.kind for name, listing in self._listings.items()}

    @property
    def loaded(self) -> dict[str, Model | Embedder]:
        """Those that are open now, for their `info` and `stats()`. Only `use` keeps one open."""
        return {name: each.handle for name, each in self._current.copy().items() if each.handle}

    @property
    def memory_bytes(self) -> int:
        """What counts against the budget now: weights, KV caches as far as they were used, and RAM caches."""
        return sum(each.memory_bytes() for each in self._resident.copy())

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Any]:
        """Give the `Model` or `Embedder` of this name, loaded if need be, and keep it open for the block.

        Raises:
            KeyError: No model is listed under this name.
            LoadError: It cannot be loaded. The next use tries again.
            Overloaded: Other models stayed busy for `patience_seconds`, and there is no room beside them.
        """
        while not (instance := self._available(name)):
            await self._changed.wait()
        with self._using(instance):
            yield await self._handle_of(instance)

    async def swap(self, name: str, spec: AnySpec) -> None:
        """Load another model under this name, which may be new. Requests under way finish on the old one.

        The old one serves until the new one is ready. If both do not fit, new requests wait instead.

        Raises:
            LoadError, Overloaded: As for `use`. The name still stands for the old model.
        """
        listing = await _list(name, spec, self._budget)
        while name in self._swapping:
            await self._changed.wait()
        self._swapping.add(name)
        try:
            with self._using(instance := self._start(listing)):
                await self._handle_of(instance)
                self._listings[name], self._current[name] = listing, instance
        finally:
            self._swapping.remove(name)
            self._changed.notify()

    def __repr__(self) -> str:
        return f"<ModelManager of {len(self._listings)}, {len(self.loaded)} loaded>"

    # What a user's task does. None of its clean-up waits, since a cancellation could cut that short.

    def _available(self, name: str) -> _Instance | None:
        if not (listing := self._listings.get(name)):
            raise KeyError(f"there is no model called {name!r}; use one of: {', '.join(self._listings)}")
        if (instance := self._current.get(name)) and instance.has_left_service:
            self._retire(instance)
        if name not in self._current and name not in self._swapping:
            self._current[name] = self._start(listing)
        instance = self._current.get(name)
        is_nested = any(instance in held for held in _held.get())  # To wait would be to wait for itself.
        return None if instance and instance.is_in_the_way and not is_nested else instance

    def _start(self, listing: _Listing) -> _Instance:
        if self._is_closed:
            raise ActorStopped("the models have been closed")
        instance = _Instance(listing)
        self._tasks.create_task(self._keep_open(instance), context=self._context.copy())
        return instance

    @contextmanager
    def _using(self, instance: _Instance) -> Iterator[None]:
        instance.users += 1
        _held.set((*filter(None, _held.get()), held := [instance]))
        try:
            yield
        finally:
            held.clear()
            instance.users -= 1
            instance.last_used = next(self._uses)
            for other in self._to_close(0, instance.listing.name):  # Its caches may have grown.
                if other.is_idle and other is not instance:
                    self._retire(other)
            self._changed.notify()

    async def _handle_of(self, instance: _Instance) -> Model | Embedder:
        while not instance.handle:
            if instance.error:
                raise afresh(instance.error)
            await self._changed.wait()
        return instance.handle

    def _retire(self, instance: _Instance) -> None:
        if self._is_current(instance):
            del self._current[instance.listing.name]
            self._changed.notify()

    def _is_current(self, instance: _Instance) -> bool:
        return self._current.get(instance.listing.name) is instance

    def _close(self) -> None:
        self._is_closed = True
        self._current.clear()
        self._tasks.cancel_scope.cancel()
        self._changed.notify()

    # What an instance's own task does.

    async def _keep_open(self, instance: _Instance) -> None:
        name = instance.listing.name
        try:
            async with AsyncExitStack() as stack:
                async with self._room_for(instance):
                    instance.handle = await stack.enter_async_context(instance.actor.running_alone())
                log.info("model loaded", model=name, memory_bytes=self.memory_bytes)
                self._changed.notify()
                while (is_current := self._is_current(instance)) or not instance.is_idle:
                    await (self._changed.wait() if is_current else self._pause())
            log.info("model closed", model=name)
        except Overloaded as error:
            instance.error = error
        except Exception as error:
            log.error("model failed", model=name, exc_info=error)
            instance.error = caused_by(error, LoadError(f"cannot load {name}: {error}"))
        finally:
            instance.error = instance.error or ActorStopped("the models have been closed")
            self._resident.discard(instance)
            self._retire(instance)
            self._changed.notify()

    @asynccontextmanager
    async def _room_for(self, instance: _Instance) -> AsyncIterator[None]:
        """Only the wait for busy models is timed. Loading and closing take as long as they take."""
        listing, deadline = instance.listing, anyio.current_time() + self._patience_seconds
        async with self._loading:
            try:
                while instance.users and (others := self._to_close(listing.weights_bytes, listing.name)):
                    for other in self._resident:
                        other.is_in_the_way = other in others
                    busy = [other for other in others if not other.is_idle]
                    if busy and anyio.current_time() >= deadline:
                        break
                    for other in () if busy else others:
                        self._retire(other)
                    await self._pause()
            finally:
                for other in self._resident:
                    other.is_in_the_way = False
                self._changed.notify()
            if not instance.users or others:
                raise Overloaded(f"there is no room for {listing.name} beside the models that are in use")
            self._resident.add(instance)
            yield

    def _to_close(self, needed_bytes: int, name: str) -> list[_Instance]:
        """Those that would have to go. What this name stands for now is the last choice."""

        def reluctance(each: _Instance) -> tuple[bool, bool, bool, int]:
            is_current = self._is_current(each)
            return is_current and each.listing.name == name, not each.is_idle, is_current, each.last_used

        excess, chosen = self.memory_bytes + needed_bytes - self._budget, []
        for each in sorted(self._resident, key=reluctance):
            if excess > 0:
                chosen.append(each)
                excess -= each.memory_bytes()
        for each in reversed(chosen.copy()):  # A large one may have made room for small ones to stay.
            if excess + each.memory_bytes() <= 0:
                chosen.remove(each)
                excess += each.memory_bytes()
        return chosen

    async def _pause(self) -> None:
        with anyio.move_on_after(_POLL_SECONDS):
            await self._changed.wait()
