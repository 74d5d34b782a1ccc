"""Makes RPC servers' devices this process's own. The process must be one that can be lost."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llama_actors import _native
from llama_actors.engine.rpc import handshake
from llama_actors.engine.settings import WeightsSettings
from llama_actors.engine.threads import start_thread
from llama_actors.errors import LoadError

STALL_SECONDS = 120.0
"""Progress is reported between tensors, and one of them can be a gigabyte."""
_STALL_SECONDS_ONCE_CANCELLED = 2.0
_TICK_SECONDS = 0.1


def add_servers(settings: WeightsSettings, monitor: _native.LoadMonitor) -> None:
    _wait_for_servers(settings, monitor)
    for server in settings.rpc_servers:
        with leaving_if_stalled(settings, monitor):
            try:
                _native.add_rpc_server(server)
            except _native.NativeError as error:
                raise LoadError(f"cannot use the RPC server {server}: {error}") from None


@contextmanager
def leaving_if_stalled(settings: WeightsSettings, monitor: _native.LoadMonitor) -> Iterator[None]:
    """End the process if the block makes no progress, since nothing else frees a thread that waits for a
    silent server. The application's watchdog does this for an engine, but only once that has opened."""
    if not settings.rpc_servers:
        yield
        return
    finished = threading.Event()

    def watch() -> None:
        fraction, stalled_seconds = monitor.fraction, 0.0
        while not finished.wait(_TICK_SECONDS):
            stalled_seconds = stalled_seconds + _TICK_SECONDS if monitor.fraction == fraction else 0
            fraction = monitor.fraction
            limit = _STALL_SECONDS_ONCE_CANCELLED if monitor.cancelled else STALL_SECONDS
            if stalled_seconds > limit:
                servers = ", ".join(settings.rpc_servers)
                print(f"loading on {servers} made no progress for {limit:g} s", file=sys.stderr, flush=True)
                os._exit(1)

    watcher = start_thread("load-watch", watch)
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _wait_for_servers(settings: WeightsSettings, monitor: _native.LoadMonitor) -> None:
    """A supervisor allows only a few failed starts, which a server's reboot would outlast."""
    deadline = time.monotonic() + settings.rpc_patience_seconds
    while True:
        try:
            with leaving_if_stalled(settings, monitor):
                return handshake.greet(settings.rpc_servers)
        except LoadError as absence:
            if not settings.restarted or monitor.cancelled:
                raise
            if time.monotonic() > deadline:
                raise LoadError(f"after {settings.rpc_patience_seconds:g} s of waiting, {absence}") from None
        time.sleep(2 * _TICK_SECONDS)
