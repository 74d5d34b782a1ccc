"""A host in a child process, so that a native abort takes only that process."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

import anyio

from llama_actors.engine.hosting import HostSpec
from llama_actors.transport.frames import FrameReader, FrameWriter
from llama_actors.transport.link import EXIT_SECONDS, HostLost, Link

_LAST_WORDS_BYTES = 2000


class ProcessLink(Link):
    def __init__(self, spec: HostSpec) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(None)  # Whatever default the application has set.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the link)
        with theirs:
            # A fresh interpreter, which never imports the application. A session of its own keeps the
            # terminal's Ctrl-C from it. Without the variable, an abort would first start a debugger.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "llama_actors.transport.worker",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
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
        while True:
            await anyio.wait_readable(self._connection)
            try:
                data = self._connection.recv(1 << 18, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            except ConnectionError:
                data = b""
            if not data:
                raise HostLost(await self._obituary())
            if events := self._reader.feed(data):
                return events

    async def close(self, *, kill: bool) -> None:
        try:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            await self._wait(0 if kill else EXIT_SECONDS)
        finally:
            self._connection.close()
            self._output.close()

    async def _wait(self, patience_seconds: float) -> int:
        deadline = anyio.current_time() + patience_seconds
        while (status := self._process.poll()) is None:
            if anyio.current_time() >= deadline:
                self._process.kill()
            await anyio.sleep(0.002)
        return status

    async def _obituary(self) -> str:
        status = await self._wait(1)
        cause = (
            f"was killed by signal {-status} ({signal.strsignal(-status)})"
            if status < 0
            else f"exited with status {status}"
        )
        size = os.fstat(self._output.fileno()).st_size
        words = os.pread(self._output.fileno(), _LAST_WORDS_BYTES, max(size - _LAST_WORDS_BYTES, 0))
        return f"worker {self.pid} {cause}" + (f": {words.decode(errors='replace').strip()}" if words else "")
