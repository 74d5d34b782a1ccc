"""Messages over a socket: a four-byte length, then MessagePack."""

import socket
import struct
import threading
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from llama_actors.engine.threads import start_thread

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
        payload = msgspec.msgpack.encode(message)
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
