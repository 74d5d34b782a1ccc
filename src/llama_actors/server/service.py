"""What the routes of one application share, and the steps that a call to a model goes through."""

import re
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import anyio
from msgspec import Meta

from llama_actors.actors.tasks import Signal
from llama_actors.hosting.actor import Kind
from llama_actors.server.bodies import Body, read_body, read_field
from llama_actors.server.catalog import Catalog, Models
from llama_actors.server.exchange import ClientLimits, Exchange
from llama_actors.server.metrics import Metrics
from llama_actors.server.refusals import not_serving
from llama_actors.server.responses.store import ResponseStore, rows_of
from llama_actors.validation import converted

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:[0-9]+)?")


@dataclass(frozen=True, slots=True)
class Settings:
    """The options of `create_app`."""

    api_key: str | None
    max_queue: int
    max_body_bytes: int
    cors_origins: Sequence[str]
    parse_special: bool

    def __post_init__(self) -> None:
        key = converted("api_key", self.api_key, str | None)
        if key is not None and not (key.isascii() and key.split() == [key]):
            raise ValueError("the API key must be one or more ASCII characters, without spaces")
        converted("max_queue", self.max_queue, Annotated[int, Meta(ge=0)])
        converted("max_body_bytes", self.max_body_bytes, Annotated[int, Meta(ge=1)])
        converted("parse_special", self.parse_special, bool)
        for origin in converted("cors_origins", self.cors_origins, list[str]):
            if not _ORIGIN.fullmatch(origin):
                example = "https://app.example.com or http://localhost:5173"
                raise ValueError(
                    f"an origin is in lower case, with no path, such as {example}; not {origin!r}"
                )


class Service:
    """It starts before its models are open, so that it can answer probes while they load."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.limits = ClientLimits(settings.api_key, settings.max_queue, settings.max_body_bytes)
        self.metrics = Metrics()
        self.catalog = Catalog({})
        self.responses = rows_of(ResponseStore())
        self.state: Literal["loading", "ok", "draining"] = "loading"
        self._in_flight: set[anyio.CancelScope] = set()
        self._has_stopped = False
        self._changed = Signal()

    def serve(self, models: Models, responses: ResponseStore | None) -> None:
        if not isinstance(responses, ResponseStore | None):
            raise TypeError(f"responses must be a ResponseStore, not {type(responses).__name__}")
        self.catalog, self.responses = Catalog(models), rows_of(responses or ResponseStore())
        self.metrics.watch(models)
        self.state = "ok"
        self._changed.notify()

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for those that were accepted."""
        self.state = "draining"
        with anyio.move_on_after(seconds):
            while self._in_flight:
                await self._changed.wait()

    def stop(self) -> None:
        self.state, self._has_stopped = "draining", True
        for scope in self._in_flight:
            scope.cancel()
        self._changed.notify()

    # A request's steps.

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """A drain waits for this block, and then ends it with a refusal."""
        try:
            with anyio.CancelScope() as scope:
                self._in_flight.add(scope)
                if self._has_stopped:
                    scope.cancel()
                yield
        finally:
            self._in_flight.discard(scope)
            self._changed.notify()
        if scope.cancelled_caught:
            raise not_serving("the server stopped before this request could finish")

    @asynccontextmanager
    async def when_loaded(self, exchange: Exchange) -> AsyncIterator[None]:
        """Wait for the models if they are loading. That and the block are cancelled if the client leaves."""
        async with exchange.while_connected():
            if self.state == "loading":
                began = time.perf_counter()
                with self.limits.waiting_for(""):
                    while self.state == "loading":
                        await self._changed.wait()
                exchange.load_seconds += time.perf_counter() - began
            yield

    @asynccontextmanager
    async def call(
        self, exchange: Exchange, body_type: type[Body], kind: Kind = "generation"
    ) -> AsyncIterator[tuple[Body, Any]]:
        """Give the body and its model. The body is checked first, so that a bad one loads nothing."""
        async with self.receive(exchange, body_type, kind) as body, self.model_for(exchange) as model:
            yield body, model

    @asynccontextmanager
    async def receive(
        self, exchange: Exchange, body_type: type[Body], kind: Kind = "generation"
    ) -> AsyncIterator[Body]:
        """The block is cancelled if the client leaves."""
        if self.state == "draining":
            refusal = not_serving("the server is draining, and takes no new work")
            refusal.headers = {"connection": "close"}
            raise refusal
        async with self.limits.receive(exchange.request) as given, self.when_loaded(exchange):
            exchange.model = self.catalog.choose(
                read_field("model", given.pop("model", None), str | None), kind
            )
            yield read_body(given, body_type)

    @asynccontextmanager
    async def model_for(self, exchange: Exchange) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            began = time.perf_counter()
            with self.limits.waiting_for(exchange.model):
                model = await stack.enter_async_context(self.catalog.use(exchange.model))
            exchange.load_seconds += time.perf_counter() - began
            yield model
