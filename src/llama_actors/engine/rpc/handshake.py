"""Greets RPC servers before llama.cpp does, because it would wait for ever and not say why."""

import socket
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack

from llama_actors import _native
from llama_actors.errors import LoadError

HANDSHAKE_SECONDS = 5.0

# A request is a command, a size and that many bytes; a reply has no command. Offering no capabilities
# keeps the connection on TCP.
_HELLO = struct.pack("<BQ24x", 14, 24)
_SIZE = struct.Struct("<Q")
_LONGEST_REPLY_BYTES = 256
_REMEDY = "run the same version of llama-actors there, as `llama-actors rpc-worker`"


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
