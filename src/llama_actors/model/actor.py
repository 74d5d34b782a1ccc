"""The model actor. Each of its replicas is one host: weights, contexts and decode threads."""

import dataclasses
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Unpack

from msgspec.structs import replace

from llama_actors.actors import Child, ChildStatus
from llama_actors.actors.tasks import in_thread, open_bare_task_group, task_block
from llama_actors.chat.prompts import Prompts
from llama_actors.engine.protocol import SHARED, Closed, Event, Limits, Open, Opened, Report
from llama_actors.errors import ActorCrashed, ActorStopped, LoadError
from llama_actors.generation.dispatcher import Dispatcher
from llama_actors.generation.engines import Engines
from llama_actors.generation.options import sampling_defaults
from llama_actors.generation.routing import ModelReplica
from llama_actors.generation.service import Service
from llama_actors.hosting.link import Link
from llama_actors.hosting.options import weights_settings
from llama_actors.hosting.replicas import Crash, HostedActor, checked_source
from llama_actors.llama.backend import ModelHostSpec
from llama_actors.llama.weights import pin_files
from llama_actors.log import Logger
from llama_actors.model.model import Model, describe
from llama_actors.model.options import ModelOptions, context_settings, parse_model_options
from llama_actors.sessions.registry import open_sessions
from llama_actors.validation import StrPath


class ModelActor(HostedActor[Model, ModelReplica]):
    name = "model"
    log = Logger("llama_actors.model")

    def __init__(self, source: StrPath, options: Mapping[str, Any]) -> None:
        super().__init__(source, options, [ModelReplica() for _ in range(options["replicas"])])
        self._settings = context_settings(options)
        self._engines = Engines(self.replicas)
        self._dispatcher = Dispatcher(self._engines)
        self._service: Service | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        limit = self.options.get("max_dedicated_sessions", 8)
        async with (
            open_sessions(self.options.get("store"), limit) as self._sessions,
            open_bare_task_group() as self._tasks,
        ):
            await self.find_files(to_generate=True)
            self._weights = await in_thread(
                lambda: pin_files(weights_settings(self.options, self.files.parts))
            )
            self._settings = await in_thread(lambda: pin_files(self._settings))
            template = self.options.get("chat_template", self.files.metadata.get("tokenizer.chat_template"))
            self._prompts = Prompts(self.files.tokenizer, template)
            await self._prompts.warm_up()  # Not in the background, whose locks a fork would inherit held.
            yield
            self._tasks.cancel_scope.cancel()

    def host_spec(self) -> ModelHostSpec:
        return ModelHostSpec(self._weights)

    def greet(self, replica: ModelReplica, link: Link) -> None:
        link.send(Open(SHARED, self._settings))

    def receive(self, replica: ModelReplica, event: Event, ready: Callable[[], None]) -> None:
        match event:
            case Report():
                self._dispatcher.receive(replica, event)
            case Opened(engine, limits) if engine == SHARED:
                self._service = self._service or self._first_opening(limits)
                ready()
                self._dispatcher.attach(replica, limits.slots)
            case Opened(engine):
                self._engines.opened(engine)
            case Closed(engine, error) if engine == SHARED:
                raise ActorCrashed(f"the engine failed: {error}") if replica.link else LoadError(error)
            case Closed():
                self._dispatcher.engine_closed(replica, event)

    def recall(self, replica: ModelReplica, crash: Crash | None) -> None:
        self._dispatcher.detach(replica, crash)

    def describe(self, status: ChildStatus) -> ChildStatus:
        status = super().describe(status)
        if self._service is None:
            return status
        return dataclasses.replace(
            status, mailbox=self.handle.stats().queued, children=status.children + self._sessions.statuses()
        )

    def closed(self, reason: ActorStopped) -> None:
        self._dispatcher.stop(reason)

    def _first_opening(self, limits: Limits) -> Service:
        # Requests in flight count on these sizes, so no other replica or restart may choose its own.
        self._settings = replace(
            self._settings, context_size=limits.context_size, slots=limits.slots, cache_size=limits.cache_size
        )
        defaults, max_queue = sampling_defaults(self.files.metadata), self.options.get("max_queue")
        service = Service(self._dispatcher, self._prompts, defaults, limits, max_queue, self._tasks)
        self._sessions.serve(service, self._settings)
        info = describe(self.files, limits, self._prompts.source, len(self.replicas))
        self.handle = Model(service, self._sessions, info, self.status)
        return service


class ModelSpec:
    """A model for `Supervisor.start`.

    It spends its supervisor's restart budget, unless `max_restarts` or `period` gives it its own.
    """

    def __init__(self, source: StrPath, **options: Unpack[ModelOptions]) -> None:
        self._source = checked_source(source)
        self._options = parse_model_options(options)

    def build(self) -> Child[Model]:
        return ModelActor(self._source, self._options)


@task_block
async def open_model(source: StrPath, **options: Unpack[ModelOptions]) -> AsyncIterator[Model]:
    """Run a model, under a supervisor of its own, until the block ends.

    `source` is a GGUF file, a checkpoint folder, `org/repo` or `org/repo:Q4_K_M`.
    """
    async with ModelActor(checked_source(source), parse_model_options(options)).running_alone() as handle:
        yield handle
