"""A snapshot's file: a preamble, a header, then the state and each checkpoint.

The header and the body have a checksum each, so that a folder can be indexed without reading the
bodies. The state is opaque here: it holds the MTP head's part too, when there is one.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from llama_actors.engine.backend import Blob
from llama_actors.engine.cache.shelf import Snapshot
from llama_actors.engine.tokens import Tokens, pack

_MAGIC = b"LLAKV\x00\x00\x01"  # The last byte is the format's version.
_PREAMBLE = struct.Struct("<8sII")  # magic, header size, header checksum
_CHECKSUM = struct.Struct("<I")
_LARGEST_HEADER_BYTES = 1 << 27


class DamagedSnapshot(Exception):
    pass


class Header(msgspec.Struct, frozen=True):
    key: str
    """A digest of the context's fingerprint and the cache scope."""
    owner: str | None
    token_bytes: bytes
    state_size: int
    checkpoint_sizes: dict[int, int]

    @classmethod
    def of(cls, key: str, snapshot: Snapshot) -> "Header":
        sizes = {at: len(state) for at, state in snapshot.checkpoints.items()}
        return cls(key, snapshot.owner, snapshot.tokens.tobytes(), len(snapshot.state), sizes)

    @property
    def tokens(self) -> Tokens:
        tokens = pack()
        tokens.frombytes(self.token_bytes)
        return tokens

    @property
    def file_size(self) -> int:
        body = self.state_size + sum(self.checkpoint_sizes.values())
        return _PREAMBLE.size + len(msgspec.msgpack.encode(self)) + body + _CHECKSUM.size


def encode(header: Header, snapshot: Snapshot) -> Iterator[Blob]:
    encoded = msgspec.msgpack.encode(header)
    yield _PREAMBLE.pack(_MAGIC, len(encoded), zlib.crc32(encoded)) + encoded
    checksum = 0
    for blob in (snapshot.state, *snapshot.checkpoints.values()):
        checksum = zlib.crc32(blob, checksum)
        yield blob
    yield _CHECKSUM.pack(checksum)


def read_header(file: BinaryIO) -> Header:
    magic, size, checksum = _PREAMBLE.unpack(_read(file, _PREAMBLE.size))
    if magic != _MAGIC or size > _LARGEST_HEADER_BYTES:
        raise DamagedSnapshot("it is not a snapshot in this version's format")
    encoded = _read(file, size)
    if zlib.crc32(encoded) != checksum:
        raise DamagedSnapshot("its header fails its checksum")
    try:
        return msgspec.msgpack.decode(encoded, type=Header)
    except msgspec.DecodeError as error:
        raise DamagedSnapshot(f"its header is malformed: {error}") from None


def read_body(file: BinaryIO, header: Header, scope: str) -> Snapshot:
    state = _read(file, header.state_size)
    checkpoints: dict[int, Blob] = {at: _read(file, size) for at, size in header.checkpoint_sizes.items()}
    checksum = 0
    for blob in (state, *checkpoints.values()):
        checksum = zlib.crc32(blob, checksum)
    if _read(file, _CHECKSUM.size) != _CHECKSUM.pack(checksum):
        raise DamagedSnapshot("its state fails its checksum")
    return Snapshot(scope, header.owner, header.tokens, state, checkpoints)


def _read(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    if len(data) != size:
        raise DamagedSnapshot("it is truncated")
    return data
