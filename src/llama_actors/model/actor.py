"""The model's actor, and the two ways to start it."""

import dataclasses
import hashlib
import math
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import MappingProxyType
from typing import Unpack

from msgspec.structs import replace

from llama_actors.actors import Child, ChildStatus, open_supervisor
from llama_actors.actors.tasks import in_thread, open_bare_task_group, task_block
from llama_actors.chat.prompts import CHATML, Prompts, own_template
from llama_actors.chat.vision import Vision
from llama_actors.engine.protocol import (
    SHARED,
    Closed,
    Event,
    Limits,
    Measured,
    Open,
    Opened,
    ProjectorFile,
    Report,
)
from llama_actors.errors import ActorCrashed, ActorStopped, LoadError
from llama_actors.generation.answer import Responder
from llama_actors.generation.observing import Observer
from llama_actors.generation.options import sampling_defaults
from llama_actors.generation.request import RequestGroup
from llama_actors.generation.router import ModelReplica, Router
from llama_actors.hosting.actor import SCRIPTS, HostingActor, Kind
from llama_actors.hosting.files import ModelFiles, find_files, find_projector
from llama_actors.hosting.link import Link, with_traceback
from llama_actors.llama.backend import ModelHostSpec
from llama_actors.llama.weights import pin_files, why_it_cannot_generate
from llama_actors.log import Logger
from llama_actors.model.model import Model, ModelInfo
from llama_actors.model.options import ModelOptions, ModelSettings, parse_model_options
from llama_actors.sessions.actor import Home
from llama_actors.sessions.journal import Journals
from llama_actors.sessions.session import Sessions
from llama_actors.sessions.store import open_store
from llama_actors.sources import check_gguf
from llama_actors.validation import StrPath


@task_block
async def open_model(source: StrPath, **options: Unpack[ModelOptions]) -> AsyncIterator[Model]:
    """Run a model, under a supervisor of its own, until the block ends.

    Leaving the block fails the requests under way with `ActorStopped`, and frees the model's memory.

    Args:
        source: A GGUF file, a checkpoint folder, `org/repo` or `org/repo:Q4_K_M`.
        **options: See `ModelOptions`.

    Raises:
        LoadError: The model cannot be found, converted or loaded as asked.
        TooManyRestarts: As the block ends, if the model crashed too often and was given up.

    Example:
        async with open_model("HuggingFaceTB/SmolLM2-360M-Instruct", store="chats.db") as model:
            print((await model.generate("Hello!")).text)
    """
    async with ModelActor(parse_model_options(source, options)).running_alone() as model:
        yield model


class ModelSpec:
    """A model for `Supervisor.start`, which returns its `Model`. The arguments are those of `open_model`.

    It spends its supervisor's restart budget, unless `max_restarts` or `period` gives it its own.
    """

    def __init__(self, source: StrPath, **options: Unpack[ModelOptions]) -> None:
        self._settings = parse_model_options(source, options)

    def build(self) -> Child[Model]:
        """Make a new actor. A supervisor calls this."""
        return ModelActor(self._settings)


class ModelActor(HostingActor[Model, ModelReplica]):
    """Its lifespan holds all that outlives a crash: the store, the sessions and the requests' tasks."""

    name = "model"
    log = Logger("llama_actors.model")

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._router = Router(settings.hosting.replicas)
        super().__init__(settings.hosting, self._router)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with (
            open_store(self._settings.store, self._settings.lease_seconds) as self._store,
            open_supervisor() as self._session_supervisor,
        ):
            self.files = await find_files(self.hosting, self.show)
            await in_thread(self._check_files)
            if self._settings.projector:  # One that is only found must not keep a model from reading text.
                await self._find_projector()
            self._prompts = Prompts(self.files.tokenizer, self._chat_template())
            await self._prompts.warm_up()  # Not in the background, whose locks a fork would inherit held.
            async with open_bare_task_group() as self._chores:
                async with open_bare_task_group() as self._tasks:
                    yield
                self._chores.cancel_scope.cancel()
            # A host that was closing when it should have forgotten a session may have saved it instead.
            for session in {session for replica in self._router.replicas for session in replica.to_forget}:
                await self._sessions.home.erase_snapshots(session)

    def kind(self, files: ModelFiles) -> Kind:
        return "generation"

    @property
    def is_busy(self) -> bool:
        return bool(self._requests.live)

    @property
    def is_draining(self) -> bool:
        return self._requests.is_draining

    def host_spec(self) -> ModelHostSpec:
        return ModelHostSpec(self.files.weights)

    def greet(self, replica: ModelReplica, link: Link) -> None:
        link.send(Open(SHARED, self._context))

    def receive(self, replica: ModelReplica, event: Event, ready: Callable[[], None]) -> None:
        match event:
            case Report():
                self._router.receive(replica, event)
            case Measured():
                self._router.measured(event)
            case Opened(engine, limits) if engine == SHARED:
                if not self.has_opened:
                    self._make_handle(limits)
                ready()
                self._router.attach(replica, limits.slots)
            case Opened(engine):
                self._router.engine_opened(engine)
            case Closed(engine, error, traceback) if engine == SHARED:
                failure = ActorCrashed(f"the engine failed: {error}") if replica.link else LoadError(error)
                raise with_traceback(failure, traceback)
            case Closed():
                self._router.engine_closed(replica, event)

    def describe(self, status: ChildStatus) -> ChildStatus:
        status = super().describe(status)
        if not self.has_opened:
            return status
        children = status.children + self._session_supervisor.children
        return dataclasses.replace(status, mailbox=self.handle.stats().queued, children=children)

    def closed(self, reason: ActorStopped) -> None:
        if self.has_opened:
            self._requests.interrupt(reason)
            self._sessions.home.journals.stop(reason)
        super().closed(reason)

    def _chat_template(self) -> str | None:
        if self._settings.chat_template is not None:
            return self._settings.chat_template
        template = own_template(self.files.metadata, self.files.tokenizer)
        if template is CHATML:
            self.log.info("no chat template, so ChatML is used", path=str(self.files.path))
        return template

    async def _find_projector(self) -> tuple[ProjectorFile, str] | None:
        if self.files.weights.parts[0] in SCRIPTS:  # A script needs none.
            return ProjectorFile(b"", (0, 0)), ""
        show = self.hosting.progress or (lambda progress: None)
        return await find_projector(self.files, self._settings.projector, show)

    def _check_files(self) -> None:
        if reason := why_it_cannot_generate(self.files.vocabulary):
            raise LoadError(f"{self.files.path} {reason}")
        for adapter in self._settings.context.files:
            check_gguf(os.fsdecode(adapter))
        self._context = pin_files(self._settings.context)

    def _open_home(self, responder: Responder) -> Home:
        files, settings = self.files, self._settings
        journals = Journals(
            self._store, keep_seconds=settings.journal_seconds, lease_seconds=settings.lease_seconds
        )
        # Another quantization of a model has the same key.
        model = repr(
            (files.architecture, files.tokenizer.size, files.tokenizer.control_ids, self._prompts.source)
        )
        home = Home(
            responder,
            self._store,
            journals,
            self._session_supervisor,
            files.weights.cache_dir,
            model_key=hashlib.sha256(model.encode()).hexdigest()[:16],
            lease_seconds=settings.lease_seconds,
            idle_seconds=settings.session_idle_seconds if settings.store else math.inf,
        )
        chores = (
            journals.keep_writing,
            journals.keep_following,
            journals.keep_attending,
            journals.keep_pruning,
        )
        for chore in (*chores, home.keep_renewing, home.keep_putting_to_sleep):
            self._chores.start_soon(chore)
        return home

    def _make_handle(self, limits: Limits) -> None:
        # Requests in flight count on these sizes, so no other replica or restart may choose its own.
        self._context = replace(
            self._context, context_size=limits.context_size, slots=limits.slots, cache_size=limits.cache_size
        )
        files, settings, replicas = self.files, self._settings, self.hosting.replicas
        self._prompts.context_size, self._prompts.rewinds = limits.context_size, limits.cache.rewinds
        self._prompts.vision = Vision(self._find_projector, self._router.measure, limits.batch_size)
        if not (limits.on_cpu and sys.platform == "linux"):
            self.allocated_kv_bytes = limits.cache_size * limits.bytes_per_token * replicas
        self._router.end_tokens = files.tokenizer.end_tokens
        self._requests = RequestGroup(
            self._tasks, self._router.check_usable, limits.slots * replicas, settings.max_queue
        )
        defaults = sampling_defaults(files.metadata)
        responder = Responder(self._requests, self._router, self._prompts, defaults, Observer(files.name))
        self._sessions = Sessions(self._open_home(responder), self._context, settings.max_dedicated_sessions)
        info = ModelInfo(
            name=files.name,
            path=files.path,
            architecture=files.architecture,
            parameters=limits.parameters,
            weights_bytes=limits.weights_bytes,
            vocabulary_size=files.tokenizer.size,
            context_size=limits.context_size,
            slots=limits.slots,
            cache_size=limits.cache_size,
            threads=limits.threads,
            replicas=replicas,
            idle_slots=limits.idle_slots,
            kernels=limits.kernels,
            drafter=limits.drafter,
            cache=limits.cache,
            gpu_layers=limits.gpu_layers,
            cpu_moe=limits.cpu_moe,
            thinking=self._prompts.thinking,
            special_tokens=MappingProxyType(files.tokenizer.special_tokens()),
            chat_template=self._prompts.source,
            metadata=MappingProxyType(files.metadata),
        )
        self.handle = Model(responder, self._sessions, info, self._chores, self.status)
