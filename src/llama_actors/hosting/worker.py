"""The program of a worker process: a host behind a socket.

Usage: python -m llama_actors.hosting.worker SOCKET_DESCRIPTOR PARENT_PID
"""

import faulthandler
import os
import pkgutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from llama_actors.engine.protocol import HostSpec
from llama_actors.engine.threads import start_thread
from llama_actors.hosting.link import stop_host
from llama_actors.hosting.process import FrameReader, FrameWriter


def main(descriptor: int, parent: int) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1)  # Sent before a worker that hangs is killed.
    # A service manager signals every process of a service. The parent decides when this one stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    start_thread("parent-watch", lambda: _leave_with(parent))

    connection = socket.socket(fileno=descriptor)
    connection.settimeout(None)
    messages = _receive(connection)
    if (greeting := next(messages, None)) is None:
        return
    class_name, fields = greeting
    spec: HostSpec = msgspec.convert(fields, pkgutil.resolve_name(class_name))
    host = spec.build(emit := FrameWriter(connection).send)
    for message in messages:
        host.handle(msgspec.convert(message, spec.commands))
    stop_host(host, emit)


def _receive(connection: socket.socket) -> Iterator[Any]:
    reader = FrameReader[Any](Any)
    with suppress(ConnectionError):
        while data := connection.recv(1 << 18):
            yield from reader.feed(data)


def _leave_with(parent: int) -> None:
    """The socket alone would not do: a process that the parent forked may hold it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
