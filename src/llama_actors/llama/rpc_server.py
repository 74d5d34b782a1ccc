"""Runs llama.cpp's RPC server, which cannot be stopped, and says neither that it listens nor why not."""

import errno
import os
import socket
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

from llama_actors import _native
from llama_actors.engine.threads import start_thread
from llama_actors.llama.devices import gpus_among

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
