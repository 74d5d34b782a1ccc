"""The routes, and what happens around every request."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from structlog.contextvars import bound_contextvars

from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.server import anthropic, completions, embeddings, llama_server
from llama_actors.server.catalog import Models
from llama_actors.server.exchange import Exchange
from llama_actors.server.metrics import MEDIA_TYPE
from llama_actors.server.refusals import (
    ANTHROPIC,
    LLAMA_SERVER,
    OPENAI,
    RESPONSES,
    Dialect,
    Refusal,
    log,
    not_serving,
    refusal_for,
)
from llama_actors.server.responses.routes import Responses
from llama_actors.server.responses.store import ResponseStore
from llama_actors.server.service import Service, Settings
from llama_actors.tracing import continuing_trace

_Handler: TypeAlias = Callable[[Exchange], Awaitable[None]]

_PROBES = ("/health", "/ready")
"""Load balancers have no key."""
_ALWAYS_ANSWERED = (*_PROBES, "/metrics")


def create_app(
    models: Models,
    *,
    api_key: str | None = None,
    max_queue: int = 128,
    max_body_bytes: int = 8 << 20,
    cors_origins: Sequence[str] = (),
    parse_special: bool = True,
    responses: ResponseStore | None = None,
) -> ASGIApp:
    """Make an ASGI application that serves these models, on the event loop that opened them.

    It opens and closes nothing, and looks at `models` afresh for each request. So it can be mounted
    with an empty dict, which the outer application's lifespan fills:

        async with open_model("chat.gguf") as model:
            await uvicorn.Server(uvicorn.Config(create_app({"chat": model}))).serve()

    Args:
        models: Open models and embedders, by the names that clients send as `model`; or a `ModelManager`.
        api_key: If given, every route but `/health` and `/ready` needs it, as a bearer token or `x-api-key`.
        max_queue: How many choices or calls may wait for each model. Any more get status 429.
        max_body_bytes: The largest request. A larger one gets status 413.
        cors_origins: The sites whose pages may call it, such as `"https://app.example.com"`.
        parse_special: Whether a control token's text in a `/v1/completions` prompt becomes that token.
        responses: Where the Responses API keeps its responses. The default is 64 MiB of memory.

    Raises:
        TypeError, ValueError: An argument is not one of those.
    """
    service = Service(Settings(api_key, max_queue, max_body_bytes, cors_origins, parse_special))
    service.serve(models, responses)
    return application(service)


def application(service: Service) -> ASGIApp:
    def route(path: str, dialect: Dialect | None, **handlers: _Handler) -> Route:
        return Route(path, _Endpoint(service, path, dialect, handlers), methods=list(handlers))

    responses = Responses(service)
    routes = [
        route("/v1/chat/completions", OPENAI, POST=partial(completions.chat, service)),
        route("/v1/completions", OPENAI, POST=partial(completions.complete, service)),
        route("/v1/embeddings", OPENAI, POST=partial(embeddings.embed, service)),
        route("/v1/rerank", OPENAI, POST=partial(embeddings.rerank, service)),
        route("/v1/responses", RESPONSES, POST=responses.create),
        route("/v1/responses/input_tokens", RESPONSES, POST=responses.count_tokens),
        route("/v1/responses/{id}", RESPONSES, GET=responses.retrieve, DELETE=responses.delete),
        route("/v1/responses/{id}/cancel", RESPONSES, POST=responses.cancel),
        route("/v1/messages", ANTHROPIC, POST=partial(anthropic.create_message, service)),
        route("/v1/messages/count_tokens", ANTHROPIC, POST=partial(anthropic.count_tokens, service)),
        route("/tokenize", LLAMA_SERVER, POST=partial(llama_server.tokenize, service)),
        route("/detokenize", LLAMA_SERVER, POST=partial(llama_server.detokenize, service)),
        route("/infill", LLAMA_SERVER, POST=partial(llama_server.infill, service)),
        route("/v1/models", None, GET=partial(_list_models, service)),
        route("/v1/models/{name:path}", None, GET=partial(_show_model, service)),
        route("/metrics", OPENAI, GET=partial(_show_metrics, service)),
        route("/health", OPENAI, GET=partial(_show_health, service)),
        route("/ready", OPENAI, GET=partial(_show_readiness, service)),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=list(origins := service.settings.cors_origins),
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id", "retry-after"],
    )
    return Starlette(
        routes=routes, middleware=[cors] if origins else [], exception_handlers={HTTPException: _no_route}
    )


async def _list_models(service: Service, exchange: Exchange) -> None:
    async with service.when_loaded(exchange):
        names = list(service.catalog.kinds)
        first, last = (names[0], names[-1]) if names else (None, None)
        listed = {"object": "list", "data": list(map(service.catalog.describe, names))}
        await exchange.respond(listed | {"has_more": False, "first_id": first, "last_id": last})


async def _show_model(service: Service, exchange: Exchange) -> None:
    async with service.when_loaded(exchange):
        name = service.catalog.find(exchange.request.path_params["name"])
        await exchange.respond(service.catalog.describe(name))


async def _show_metrics(service: Service, exchange: Exchange) -> None:
    await exchange.respond_with(service.metrics.render(), MEDIA_TYPE)


async def _show_health(service: Service, exchange: Exchange) -> None:
    """Whether to leave the process running."""
    if service.state == "ok" and not await service.catalog.is_healthy():
        raise not_serving("a model has stopped, or none is open")
    await exchange.respond({"status": service.state})


async def _show_readiness(service: Service, exchange: Exchange) -> None:
    """Whether to send it requests."""
    if service.state != "ok":
        raise Refusal(f"the server is {service.state}", status=503, code=service.state)
    if not await service.catalog.is_healthy(for_new_work=True):
        raise not_serving("a model has stopped or is draining, or none is open")
    await exchange.respond({"status": "ok"})


@dataclass(frozen=True)
class _Endpoint:
    """Plain ASGI, since Starlette's own endpoints run on after their client has left."""

    service: Service
    route: str
    dialect: Dialect | None
    handlers: dict[str, _Handler]
    """By method."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, began = Exchange(scope, receive, send, self.dialect), time.perf_counter()
        with bound_contextvars(request_id=exchange.request_id), continuing_trace(exchange.request.headers):
            async with open_bare_task_group() as exchange.tasks:
                try:
                    with suppress(ClientDisconnect):
                        await self._answer(exchange)
                finally:
                    self._report(exchange, time.perf_counter() - began)

    async def _answer(self, exchange: Exchange) -> None:
        service = self.service
        handle = self.handlers[exchange.request.method.replace("HEAD", "GET")]
        try:
            if self.route not in _PROBES:
                service.limits.check_key(exchange.request)
            if self.route in _ALWAYS_ANSWERED:
                return await handle(exchange)
            with service.in_flight():
                await handle(exchange)
        except ClientDisconnect:
            raise
        except Exception as error:
            await exchange.refuse(refusal_for(error))

    def _report(self, exchange: Exchange, seconds: float) -> None:
        service = self.service
        service.metrics.count_request(
            self.route, exchange.model, exchange.status, seconds, service.catalog.kinds
        )
        (log.debug if exchange.request.method in ("GET", "HEAD") else log.info)(
            "http request ended",
            id=exchange.id,
            route=self.route,
            model=exchange.model,
            status=exchange.status,
            seconds=round(seconds, 3),
            **(exchange.phases_of(exchange.slowest) if exchange.slowest else {}),
        )


async def _no_route(request: Request, error: Any) -> Any:
    """Starlette calls what this returns as an ASGI application."""
    refusal = Refusal(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
    refusal.headers = error.headers or {}

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await Exchange(scope, receive, send, None).refuse(refusal)

    return refuse
