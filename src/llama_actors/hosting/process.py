"""A host in a child process, so that a native abort takes only that process, and the link to it.

Messages cross a socket as frames: a four-byte length, then MessagePack.
"""

import faulthandler
import os
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from llama_actors.encoding import as_builtin
from llama_actors.engine.protocol import HostSpec
from llama_actors.engine.threads import start_thread
from llama_actors.hosting.link import EXIT_SECONDS, EXIT_SILENCE_SECONDS, TICKS, HostLost, Link, stop_host

_WORKER = "from llama_actors.hosting.process import main; main()"
_OUTPUT_BYTES = 4000
_STACKS_SECONDS = 0.1


class ProcessLink(Link):
    def __init__(self, spec: HostSpec) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(None)  # Whatever default the application has set.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the link)
        with theirs:
            # A fresh interpreter, which never imports the application. A session of its own keeps the
            # terminal's Ctrl-C from it. Without the variable, an abort would first start a debugger.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))), "GGML_NO_BACKTRACE": "1"},
            )
        self.pid = self._process.pid
        self._reader = FrameReader[Any](spec.events)
        self._writer = FrameWriter(self._connection)
        self._writer.send((f"{type(spec).__module__}:{type(spec).__qualname__}", spec))

    def send(self, command: object) -> None:
        self._writer.send(command)

    async def receive(self) -> list[Any]:
        while data := await self._read():
            if events := self._reader.feed(data):
                return events
        status = await self._wait(1)
        cause = (
            f"was killed by signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"exited with status {status}"
        )
        raise HostLost(f"worker {self.pid} {cause}" + (f": {output}" if (output := self._tail()) else ""))

    async def stacks(self) -> str:
        if self._process.poll() is not None:
            return ""
        self._process.send_signal(signal.SIGUSR1)
        await anyio.sleep(_STACKS_SECONDS)
        return self._tail()

    async def close(self, *, kill: bool) -> None:
        try:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)
            has_left = not kill and await self._hear_it_leave()
            await self._wait(EXIT_SILENCE_SECONDS if has_left else 0)
        finally:
            self._connection.close()
            self._output.close()

    async def _hear_it_leave(self) -> bool:
        """Silence is counted in ticks, so that a blocked event loop does not count against the worker."""
        silent_ticks = 0
        with anyio.move_on_after(EXIT_SECONDS):
            while silent_ticks < TICKS:
                silent_ticks += 1
                with anyio.move_on_after(EXIT_SILENCE_SECONDS / TICKS):
                    if not await self._read():
                        return True
                    silent_ticks = 0
        return False

    async def _read(self) -> bytes:
        """It is empty once the worker has gone."""
        while True:
            await anyio.wait_readable(self._connection)
            try:
                return self._connection.recv(1 << 18, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            except ConnectionError:
                return b""

    async def _wait(self, patience_seconds: float) -> int:
        deadline = anyio.current_time() + patience_seconds
        while (status := self._process.poll()) is None:
            if anyio.current_time() >= deadline:
                self._process.kill()
            await anyio.sleep(0.002)
        return status

    def _tail(self) -> str:
        """The end of what the worker has printed."""
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), _OUTPUT_BYTES, max(size - _OUTPUT_BYTES, 0))
        return tail.decode(errors="replace").strip()


_LENGTH = struct.Struct("<I")

Message = TypeVar("Message")


class FrameReader(Generic[Message]):
    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages


class FrameWriter:
    """Sends from any thread without blocking, on a blocking socket.

    What the socket will not take at once is left to a thread, which lasts until the backlog is gone.
    Errors are ignored, because the reading side meets them too.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._backlog: list[bytes] | None = None

    def send(self, message: object) -> None:
        payload = msgspec.msgpack.encode(message, enc_hook=as_builtin)
        frame = _LENGTH.pack(len(payload)) + payload
        with self._lock, suppress(OSError):
            if self._backlog is not None:
                self._backlog.append(frame)
                return
            with suppress(BlockingIOError):
                frame = frame[self._connection.send(frame, socket.MSG_DONTWAIT) :]
            if frame:
                self._backlog = [frame]
                start_thread("backlog", self._flush)

    def _flush(self) -> None:
        while True:
            with self._lock:
                frames, self._backlog = self._backlog, [] if self._backlog else None
            if not frames:
                return
            with suppress(OSError):
                self._connection.sendall(b"".join(frames))


def main() -> None:
    """The worker's program. Its arguments are the socket's descriptor and the parent's process id."""
    descriptor, parent = map(int, sys.argv[1:])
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
