"""Runs the application under uvicorn: for a block of an application's, or until a signal."""

import asyncio
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import Annotated

import anyio
import uvicorn
from anyio.lowlevel import current_token
from msgspec import Meta
from starlette.types import ASGIApp

from llama_actors.actors.tasks import open_bare_task_group, task_block
from llama_actors.server.app import application
from llama_actors.server.catalog import Models
from llama_actors.server.exchange import PATIENCE_SECONDS
from llama_actors.server.responses.store import ResponseStore
from llama_actors.server.service import Service, Settings
from llama_actors.validation import checked_text, converted

_BACKLOG = 2048
_TICKS_PER_SWEEP = 10
"""uvicorn ticks ten times a second."""
_GRACE_SECONDS = 1
"""For requests that outlast the drain to send their errors."""


@dataclass(frozen=True, slots=True)
class Server:
    """A running server, from `open_server`."""

    host: str
    port: int
    """The one that it was given, if 0 was asked for."""

    @property
    def url(self) -> str:
        """Such as `http://127.0.0.1:8000`. OpenAI's clients need `/v1` after it, and Anthropic's do not."""
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


@task_block
async def open_server(
    models: Models,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    drain_seconds: float = 25,
    api_key: str | None = None,
    max_queue: int = 128,
    max_body_bytes: int = 8 << 20,
    cors_origins: Sequence[str] = (),
    parse_special: bool = True,
    responses: ResponseStore | None = None,
) -> AsyncIterator[Server]:
    """Serve these models over HTTP until the block ends. It needs asyncio, and leaves signals alone.

    Args:
        port: 0 takes any that is free.
        drain_seconds: How long requests may run on after the block ends. If it raises, they end at once.
        models: As for `create_app`, and so are the other options.

    Raises:
        OSError: The address cannot be listened on.

    Example:
        async with open_server({"chat": model}, port=0) as server:
            client = openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="unused")
    """
    if not isinstance(current_token().native_token, asyncio.AbstractEventLoop):
        raise RuntimeError("open_server needs asyncio; on trio, give create_app(models) to Hypercorn")
    seconds = converted("drain_seconds", drain_seconds, Annotated[float, Meta(ge=0)])
    service = Service(Settings(api_key, max_queue, max_body_bytes, cors_origins, parse_special))
    service.serve(models, responses)
    port = converted("port", port, Annotated[int, Meta(ge=0, le=65535)])
    with listen(checked_text("host", host), port) as listener:
        async with _answering(service, listener) as server:
            yield server
            await service.drain(seconds)


class Uvicorn(uvicorn.Server):
    """Leaves logging and signals alone. uvicorn would raise SIGTERM again while models were still open."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, backlog=_BACKLOG
        )
        super().__init__(config)
        self._idle_since: dict[object, float] = {}

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._drop_idle_connections()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def drop_all() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        timer = asyncio.get_running_loop().call_later(_GRACE_SECONDS, drop_all)
        await super().shutdown(sockets)
        timer.cancel()

    def _drop_idle_connections(self) -> None:
        """The application times a request, but it cannot see a connection that has none in progress.

        uvicorn would wait for ever for headers, for the rest of a refused body, or to flush a response.
        """
        now, earlier, self._idle_since = time.monotonic(), self._idle_since, {}
        for connection in list(self.server_state.connections):
            latest = getattr(connection, "cycle", None)  # uvicorn's record of the latest request.
            if latest is None or latest.response_complete or connection.transport.is_closing():
                since = self._idle_since[connection, latest] = earlier.get((connection, latest), now)
                if now - since > PATIENCE_SECONDS:
                    connection.transport.abort()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    # Connections inherit this. asyncio sets it only on its own sockets, and tokens would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@task_block
async def _answering(service: Service, listener: socket.socket) -> AsyncIterator[Server]:
    async def run() -> None:
        with anyio.CancelScope(shield=True):  # Its requests' tasks are not ours, so only it can end them.
            await server.serve([listener])

    server, address = Uvicorn(application(service)), listener.getsockname()[:2]
    async with open_bare_task_group() as group:
        group.start_soon(run)
        try:
            yield Server(*address)
        finally:
            service.stop()
            server.should_exit = True


async def serve_until_signal(
    settings: Settings,
    listener: socket.socket,
    opening: AbstractAsyncContextManager[tuple[Models, ResponseStore]],
    drain_seconds: float,
    on_ready: Callable[[Server], object],
) -> None:
    """The port answers from before the models open until after they have closed."""
    service, loop = Service(settings), asyncio.get_running_loop()
    stopping, draining = anyio.Event(), anyio.CancelScope()

    def on_signal() -> None:
        if stopping.is_set():
            draining.cancel()
        stopping.set()

    async with _answering(service, listener) as server, opening as (models, responses):
        try:
            _handle_signals(lambda *_: loop.call_soon_threadsafe(on_signal))
            service.serve(models, responses)
            on_ready(server)
            await stopping.wait()
            with draining:
                await service.drain(drain_seconds)
        finally:
            _handle_signals(signal.SIG_IGN)  # One more Ctrl-C must not cut the closing short.
            service.stop()


def _handle_signals(handler: Callable[..., object] | signal.Handlers) -> None:
    """asyncio's handlers would not do, since removing one puts the default back."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
