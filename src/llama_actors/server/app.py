"""The routes, and the steps that every request goes through."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeAlias

from msgspec import Meta
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from llama_actors import ActorStopped, Embedder, LlamaError, Overloaded
from llama_actors.log import Logger
from llama_actors.server.bodies import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    Json,
    Refusal,
    read_body,
    read_field,
)
from llama_actors.server.catalog import Catalog, Kind, Models
from llama_actors.server.completions import Completion
from llama_actors.server.embeddings import embed, rerank
from llama_actors.server.exchange import ClientLimits, Exchange
from llama_actors.server.metrics import MEDIA_TYPE, Metrics
from llama_actors.validation import converted

log = Logger("llama_actors.server")

_Handler: TypeAlias = Callable[[Exchange], Awaitable[None]]


def create_app(
    models: Models, *, api_key: str | None = None, max_queue: int = 128, max_body_bytes: int = 8 << 20
) -> ASGIApp:
    """Make an ASGI application that serves these models, on the event loop that opened them.

    It opens and closes nothing, and looks at `models` afresh for each request. So it can be mounted
    with an empty dict, which the outer application's lifespan fills:

        async with open_model("chat.gguf") as model:
            await uvicorn.Server(uvicorn.Config(create_app({"chat": model}))).serve()

    Args:
        models: Open models and embedders, by the names that clients send as `model`.
        api_key: If given, every route but `/health` needs `Authorization: Bearer KEY`.
        max_queue: How many choices or calls may wait for each model. Any more get status 429.
        max_body_bytes: The largest request. A larger one gets status 413.

    Raises:
        TypeError, ValueError: An argument is not one of those.
    """
    if not isinstance(models, Mapping):
        raise TypeError(f"models must be a dict of open models by name, not {type(models).__name__}")
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise ValueError("the API key must be one or more ASCII characters, without spaces")
    limits = ClientLimits(
        api_key,
        converted("max_queue", max_queue, Annotated[int, Meta(ge=0)]),
        converted("max_body_bytes", max_body_bytes, Annotated[int, Meta(ge=1)]),
    )
    api = _Api(Catalog(models), limits, Metrics(models))
    handlers: list[tuple[str, str, _Handler]] = [
        ("POST", "/v1/chat/completions", partial(api.generate, ChatBody)),
        ("POST", "/v1/completions", partial(api.generate, CompletionBody)),
        ("POST", "/v1/embeddings", partial(api.pool, "embedding", embed)),
        ("POST", "/v1/rerank", partial(api.pool, "reranking", rerank)),
        ("GET", "/v1/models", api.list_models),
        ("GET", "/v1/models/{name:path}", api.show_model),
        ("GET", "/metrics", api.show_metrics),
        ("GET", "/health", api.show_health),
    ]
    routes = [Route(path, _Endpoint(api, path, handle), methods=[verb]) for verb, path, handle in handlers]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})


@dataclass(frozen=True)
class _Api:
    catalog: Catalog
    limits: ClientLimits
    metrics: Metrics

    async def generate(self, kind: type[GenerationBody], exchange: Exchange) -> None:
        async with self._received(exchange, "generation") as (given, model):
            body = read_body(given, kind)
            completion = Completion(model, body)
            count, capacity = len(completion.choices), self.limits.capacity(model)
            if count > capacity:  # A 429 would invite the client to try for ever.
                field = "n" if body.n > 1 else "prompt"
                raise Refusal(f"{count} choices exceed the slots and the queue ({capacity})", field=field)
            with self.limits.places(model, count):
                await completion.answer(exchange)
            for choice in completion.choices:
                self.metrics.count_reply(exchange.model, choice.reply.timings)

    async def pool(
        self, kind: Kind, compute: Callable[[Json, Embedder], Awaitable[Json]], exchange: Exchange
    ) -> None:
        async with self._received(exchange, kind) as (given, pool):
            with self.limits.places(pool):
                await exchange.respond({"model": exchange.model} | await compute(given, pool))

    async def list_models(self, exchange: Exchange) -> None:
        data = [self.catalog.describe(name) for name in self.catalog.models]
        await exchange.respond({"object": "list", "data": data})

    async def show_model(self, exchange: Exchange) -> None:
        await exchange.respond(self.catalog.describe(self.catalog.find(exchange.request.path_params["name"])))

    async def show_metrics(self, exchange: Exchange) -> None:
        await exchange.respond_with(self.metrics.render(), MEDIA_TYPE)

    async def show_health(self, exchange: Exchange) -> None:
        if not await self.catalog.is_healthy():
            raise Refusal("a model has stopped, or none is open", status=503, code="model_stopped")
        await exchange.respond({"status": "ok"})

    @asynccontextmanager
    async def _received(self, exchange: Exchange, kind: Kind) -> AsyncIterator[tuple[Json, Any]]:
        async with self.limits.receive(exchange.request) as given, exchange.while_connected():
            exchange.model = self.catalog.choose(
                read_field("model", given.pop("model", None), str | None), kind
            )
            yield given, self.catalog.models[exchange.model]


@dataclass(frozen=True)
class _Endpoint:
    """Plain ASGI, since Starlette's own endpoints run on after their client has left."""

    api: _Api
    route: str
    handle: _Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, began = Exchange(scope, receive, send), time.perf_counter()
        try:
            with suppress(ClientDisconnect):
                await self._answer(exchange)
        finally:
            seconds = time.perf_counter() - began
            self.api.metrics.count_request(self.route, exchange.model, exchange.status, seconds)
            (log.info if scope["method"] == "POST" else log.debug)(
                "http request ended",
                id=exchange.id,
                route=self.route,
                model=exchange.model,
                status=exchange.status,
                seconds=round(seconds, 3),
            )

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if self.route != "/health":  # Load balancers have no key.
                self.api.limits.check_key(exchange.request)
            await self.handle(exchange)
        except Refusal as refusal:
            await exchange.refuse(refusal)
        except (Overloaded, ActorStopped) as error:
            status, code = (429, "overloaded") if isinstance(error, Overloaded) else (503, "model_stopped")
            await exchange.refuse(Refusal(str(error), status=status, code=code))
        except ClientDisconnect:
            raise
        except Exception as error:
            # Logged first, since the client may have left. A bug's message is not for clients.
            log.error("http request failed", id=exchange.id, route=self.route, exc_info=error)
            message = (
                error if isinstance(error, LlamaError) else "the server failed, and its log has the cause"
            )
            await exchange.refuse(Refusal(str(message), status=500))


async def _no_route(request: Request, error: Any) -> JSONResponse:
    refusal = Refusal(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    return JSONResponse(refusal.body, refusal.status, error.headers)
