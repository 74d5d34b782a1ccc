"""Greets RPC servers and adds their devices. Only in a worker: losing a server ends the process."""

import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from llama_actors import _native
from llama_actors.engine.protocol import WeightsSettings
from llama_actors.engine.threads import start_thread
from llama_actors.errors import LoadError

STALL_SECONDS = 120.0
"""Progress is reported between tensors, and one of them can be a gigabyte."""
_STALL_SECONDS_ONCE_CANCELLED = 2.0
_TICK_SECONDS = 0.1
HANDSHAKE_SECONDS = 5.0

# A request is a command, a size and that many bytes; a reply has no command. Offering no capabilities
# keeps the connection on TCP.
_HELLO = struct.pack("<BQ24x", 14, 24)
_SIZE = struct.Struct("<Q")
_LONGEST_REPLY_BYTES = 256
_REMEDY = "run the same version of llama-actors there, as `llama-actors rpc-worker`"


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
                return greet(settings.rpc_servers)
        except LoadError as absence:
            if not settings.restarted or monitor.cancelled:
                raise
            if time.monotonic() > deadline:
                raise LoadError(f"after {settings.rpc_patience_seconds:g} s of waiting, {absence}") from None
        time.sleep(2 * _TICK_SECONDS)


def protocol_version() -> tuple[int, ...]:
    if (version := _native.rpc_version()) is None:
        raise LoadError(
            "this build of llama.cpp has no RPC backend; in the source folder, run "
            "CMAKE_ARGS='-DGGML_RPC=ON' pip install --force-reinstall --no-cache-dir ."
        )
    return tuple(version)


def dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def greet(servers: Sequence[str]) -> None:
    """Raise `LoadError` unless each server answers in time, in this build's protocol."""
    ours = protocol_version()
    with ExitStack() as connections:  # All stay open, or one server could answer under two names.
        for server in servers:
            connection = connections.enter_context(socket.socket(socket.AF_INET))
            theirs = _version_of(server, connection)
            # llama.cpp lets the last number differ. But it changes with the numbering of the operations.
            if theirs != ours:
                raise LoadError(
                    f"the RPC server {server} speaks protocol {dotted(theirs)}, and this build speaks "
                    f"{dotted(ours)}; {_REMEDY}"
                )


def _version_of(server: str, connection: socket.socket) -> tuple[int, ...]:
    host, _, port = server.partition(":")
    deadline = time.monotonic() + HANDSHAKE_SECONDS
    try:
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.connect((host, int(port)))
        connection.sendall(_HELLO)
        (size,) = _SIZE.unpack(_receive(connection, _SIZE.size, deadline))
        if not 3 <= size <= _LONGEST_REPLY_BYTES:
            raise LoadError(f"what answers at {server} is not an RPC server; check the port")
        return tuple(_receive(connection, size, deadline)[:3])
    except TimeoutError:
        raise LoadError(
            f"the RPC server {server} did not answer in {HANDSHAKE_SECONDS:g} s; it serves one client at a "
            "time, so check that no other model is using it, and that it is running and reachable"
        ) from None
    except (EOFError, ConnectionResetError):
        raise LoadError(
            f"{server} hung up, so it is not an RPC server or has another version of llama.cpp; {_REMEDY}"
        ) from None
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"cannot reach the RPC server {server}: {error}; check the address, and start "
            "`llama-actors rpc-worker` there"
        ) from None


def _receive(connection: socket.socket, size: int, deadline: float) -> bytes:
    received = b""
    while len(received) < size:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (more := connection.recv(size - len(received))):
            raise EOFError
        received += more
    return received
