"""Both ends of llama.cpp's RPC. A client must be in a worker, because losing a server ends its process.

The server cannot be stopped, and says neither that it listens nor why not.
"""

import errno
import os
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from llama_actors import _native
from llama_actors.engine.protocol import WeightsSettings
from llama_actors.engine.threads import start_thread
from llama_actors.errors import LoadError
from llama_actors.llama.hardware import gpus_among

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


_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
"""A minute in all. The first is Linux's name for what the second is on macOS."""


def devices_to_serve(names: list[str]) -> list[_native.Device]:
    devices = _native.devices()
    if not names:
        return gpus_among(devices) or [device for device in devices if device.kind == "cpu"]
    by_name = {device.name: device for device in devices}
    for name in names:
        if name not in by_name:
            raise ValueError(f"there is no device called {name!r}; this build finds {', '.join(by_name)}")
    return [by_name[name] for name in dict.fromkeys(names)]


def drain_problems() -> list[str]:
    return [line for level, line in _native.drain_log() if level != "debug"]


def free_address(host: str, port: int) -> tuple[str, int]:
    """Check that the address can be bound, and return it in numbers, as llama.cpp needs it."""
    with socket.socket(socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((host, port))
        except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
            raise OSError(
                f"cannot listen on {host}:{port}: {error}; it takes a free port, and an IPv4 address of "
                "this machine"
            ) from None
        host, port = trial.getsockname()
    return host, port


def start_server(host: str, port: int, devices: Sequence[str], threads: int) -> threading.Thread:
    """Return once it listens, or has failed to. The thread ends only on a failure, which is in the log."""

    def serve() -> None:
        with suppress(_native.NativeError):
            _native.serve_rpc(f"{host}:{port}", devices, threads)

    thread = start_thread("rpc-server", serve)
    while thread.is_alive() and not (any(_own_sockets(port)) and _accepts(host, port)):
        thread.join(0.01)
    _drop_vanished_clients(port)
    return thread


def _own_sockets(port: int) -> Iterator[socket.socket]:
    """Duplicates of this process's sockets on a port. llama.cpp does not hand them out."""
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 (only the numbers matter)
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as own:
                    if own.getsockname()[1:] == (port,):
                        yield own


def _drop_vanished_clients(port: int) -> None:
    """The server has one client at a time, so one that lost its power or network would hold it for ever.

    Connections inherit these options from the socket that listens.
    """
    for own in _own_sockets(port):
        with suppress(OSError):  # It may be a connection that has just closed.
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _accepts(host: str, port: int) -> bool:
    """A timeout means that clients got there first, and fill its backlog."""
    with socket.socket(socket.AF_INET) as client:
        client.settimeout(1)
        return client.connect_ex((host, port)) != errno.ECONNREFUSED
