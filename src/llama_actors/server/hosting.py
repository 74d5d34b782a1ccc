"""Runs the application under uvicorn until a signal, and then drains it."""

import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

import anyio
import uvicorn
from starlette.types import ASGIApp

from llama_actors.actors.tasks import open_bare_task_group

_BACKLOG = 2048
_LAST_WORDS_SECONDS = 1
"""For requests that outlast the drain to send their errors."""


class Server(uvicorn.Server):
    """Leaves logging and signals alone. uvicorn would raise SIGTERM again while models were still open."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, backlog=_BACKLOG
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    # Connections inherit this. asyncio sets it only on its own sockets, and tokens would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve_until_signal(
    app: ASGIApp,
    listener: socket.socket,
    models_open: AbstractAsyncContextManager[object],
    drain_seconds: float,
    on_ready: Callable[[], object],
) -> None:
    """The models close before the connections do, so a request that outlasts the drain is told why."""
    server, drained = Server(app), anyio.Event()

    async def run() -> None:
        await server.serve([listener])
        drained.set()

    async with open_bare_task_group() as group:
        async with models_open:
            with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
                group.start_soon(run)
                on_ready()
                await anext(signals)
                server.should_exit = True
                with anyio.move_on_after(drain_seconds):
                    await _event_or_signal(drained, signals)
        with anyio.move_on_after(_LAST_WORDS_SECONDS):
            await drained.wait()
        for connection in list(server.server_state.connections):
            connection.transport.abort()


async def _event_or_signal(event: anyio.Event, signals: AsyncIterator[int]) -> None:
    async def hurry() -> None:
        await anext(signals)
        group.cancel_scope.cancel()

    async with open_bare_task_group() as group:
        group.start_soon(hurry)
        await event.wait()
        group.cancel_scope.cancel()
