"""Runs the application under uvicorn until a signal, and then drains it."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

import anyio
import uvicorn
from starlette.types import ASGIApp

from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.server.exchange import PATIENCE_SECONDS

_BACKLOG = 2048
_TICKS_PER_SWEEP = 10
"""uvicorn ticks ten times a second."""
_GRACE_SECONDS = 1
"""For requests that outlast the drain to send their errors."""


class Server(uvicorn.Server):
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


async def serve_until_signal(
    app: ASGIApp,
    listener: socket.socket,
    models_open: AbstractAsyncContextManager[object],
    drain_seconds: float,
    on_ready: Callable[[], object],
) -> None:
    """The models close before the connections do, so a request that outlasts the drain is told why."""
    server, loop = Server(app), asyncio.get_running_loop()
    stopping, drained, draining = anyio.Event(), anyio.Event(), anyio.CancelScope()

    def on_signal() -> None:
        if stopping.is_set():
            draining.cancel()
        stopping.set()

    async def run() -> None:
        await server.serve([listener])
        drained.set()

    async with open_bare_task_group() as group:
        async with models_open:
            try:
                _handle_signals(lambda *_: loop.call_soon_threadsafe(on_signal))
                group.start_soon(run)
                on_ready()
                await stopping.wait()
                server.should_exit = True
                with draining, anyio.move_on_after(drain_seconds):
                    await drained.wait()
            finally:
                _handle_signals(signal.SIG_IGN)  # One more Ctrl-C must not cut the closing short.
        with anyio.move_on_after(_GRACE_SECONDS):
            await drained.wait()
        for connection in list(server.server_state.connections):
            connection.transport.abort()


def _handle_signals(handler: Callable[..., object] | signal.Handlers) -> None:
    """asyncio's handlers would not do, since removing one puts the default back."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
