"""The disk tier. Decode threads consult its index; a thread of its own does all of its I/O.

A file is named by its key, a random part and a digest of its owner, so erasing a session reads no files.
It holds a preamble, a header, each segment and each checkpoint. The header and the body have a checksum each,
so that a folder can be indexed without reading the bodies.
"""

import hashlib
import math
import os
import secrets
import struct
import threading
import time
import zlib
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import msgspec

from llama_actors.engine.backend import Blob
from llama_actors.engine.cache.index import Prefix, Segment, Snapshot, SnapshotIndex, Tokens
from llama_actors.engine.protocol import Level, Logged
from llama_actors.engine.threads import WorkQueue, encodable
from llama_actors.errors import LoadError

_MAGIC = b"LLAKV\x00\x00\x01"  # The last byte is the format's version.
_PREAMBLE = struct.Struct("<8sII")  # magic, header size, header checksum
_CHECKSUM = struct.Struct("<I")
_LARGEST_HEADER_BYTES = 1 << 27
_MOST_UNWRITTEN_BYTES = 1 << 29
_ABANDONED_AFTER_SECONDS = 600
_SCAN_SECONDS = 2
_NAME_PATTERN = f"{'[0-9a-f]' * 16}-{'[0-9a-f]' * 16}"


class DamagedSnapshot(Exception):
    pass


class Header(msgspec.Struct, frozen=True, omit_defaults=True):
    key: str
    """A digest of the context's fingerprint and the cache scope."""
    owner: str | None
    token_bytes: bytes
    state_size: int
    checkpoint_sizes: dict[int, int]
    cuts: list[tuple[int, int]] = []
    """Where the state is cut into segments: after how many tokens, and after how many bytes."""

    @classmethod
    def of(cls, key: str, snapshot: Snapshot) -> "Header":
        sizes = {at: len(state) for at, state in snapshot.checkpoints.items()}
        offsets = accumulate(len(segment.state) for segment in snapshot.segments)
        *cuts, (_, state_size) = zip((segment.end for segment in snapshot.segments), offsets, strict=True)
        return cls(key, snapshot.owner, snapshot.tokens.tobytes(), state_size, sizes, cuts)

    @property
    def tokens(self) -> Tokens:
        return array("i", self.token_bytes)

    @property
    def file_size(self) -> int:
        body = self.state_size + sum(self.checkpoint_sizes.values())
        return _PREAMBLE.size + len(msgspec.msgpack.encode(self)) + body + _CHECKSUM.size


def encode(header: Header, snapshot: Snapshot) -> list[Blob]:
    encoded = msgspec.msgpack.encode(header)
    body = _body(snapshot)
    return [_PREAMBLE.pack(_MAGIC, len(encoded), zlib.crc32(encoded)), encoded, *body, _checksum(body)]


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
    tokens = header.tokens
    segments = [
        Segment(start, end, _read(file, end_byte - start_byte))
        for (start, start_byte), (end, end_byte) in pairwise(
            [(0, 0), *header.cuts, (len(tokens), header.state_size)]
        )
    ]
    checkpoints: dict[int, Blob] = {at: _read(file, size) for at, size in header.checkpoint_sizes.items()}
    snapshot = Snapshot(scope, header.owner, tokens, segments, checkpoints)
    if _read(file, _CHECKSUM.size) != _checksum(_body(snapshot)):
        raise DamagedSnapshot("its state fails its checksum")
    return snapshot


def _body(snapshot: Snapshot) -> list[Blob]:
    return [*(segment.state for segment in snapshot.segments), *snapshot.checkpoints.values()]


def _checksum(body: list[Blob]) -> bytes:
    checksum = 0
    for blob in body:
        checksum = zlib.crc32(blob, checksum)
    return _CHECKSUM.pack(checksum)


def _read(file: BinaryIO, size: int) -> bytes:
    data = file.read(size)
    if len(data) != size:
        raise DamagedSnapshot("it is truncated")
    return data


def erase_snapshots(folder: Path, *owners: str) -> None:
    """Delete these sessions' snapshots, whichever model or process wrote them. This blocks.

    Raises:
        OSError: One of them cannot be deleted. A missing folder is no error.
    """
    for path in [*folder.glob(f"{_NAME_PATTERN}.kv"), *folder.glob(f"{_NAME_PATTERN}.part")]:
        try:  # Version 0.1 left the owner out of the name.
            with suppress(OSError), path.open("rb") as file:
                path.rename(path.with_stem(f"{path.stem}-{_digest(read_header(file).owner)}"))
        except DamagedSnapshot:
            _unlink(path)
    digests = set(map(_digest, owners))
    for path in list(folder.glob(f"{_NAME_PATTERN}-*")):
        if path.stem.rpartition("-")[2] in digests:
            for suffix in (".part", ".kv"):  # In this order, since a writer may be about to rename it.
                path.with_suffix(suffix).unlink(missing_ok=True)


class SnapshotFile(Prefix):
    def __init__(self, path: Path, header: Header, used_at: float) -> None:
        self.path, self.used_at = path, used_at
        self.scope, self.owner, self.tokens = header.key, header.owner, header.tokens
        self.checkpoints = tuple(header.checkpoint_sizes)
        self.size = header.file_size


class SnapshotFolder:
    """Other models' snapshots in the folder never match, but they count towards its budget.

    Other processes may use the folder too, so it is scanned again for their files now and then.
    """

    def __init__(
        self, path: Path, budget_bytes: int, log: Callable[[Logged], None], *, optional: bool = False
    ) -> None:
        self._path = path
        self._optional = optional
        self._usable: bool | None = None  # Not known until the first `open`.
        self.budget_bytes = budget_bytes
        self._log = log
        self._lock = threading.Condition()
        self._index = SnapshotIndex[SnapshotFile]()
        self._unwritten_bytes = 0
        self._to_forget: set[str] = set()  # Owners whose files the next scan erases.
        self._io = WorkQueue("snapshots")
        self._scanned_at = 0.0
        self._known: dict[str, SnapshotFile] = {}  # The files that were there at the last look.

    @property
    def size(self) -> int:
        return self._index.size

    def open(self) -> bool:
        """Return whether the folder can be used. If not, that is a `LoadError` unless it is optional."""
        with self._lock:
            if self._usable is None:
                try:
                    self._make()
                    if self._optional:
                        TemporaryFile(dir=self._path).close()  # It may exist and yet not be writable.
                except OSError as error:
                    reason = f"cannot use {self._path} as cache_dir: {error.strerror}"
                    if not self._optional:
                        raise LoadError(reason) from None
                    self._log(Logged("warning", "disk cache turned off", {"reason": encodable(reason)}))
                    self._usable = False
                else:
                    self._usable = True
                    self._scan()
            return self._usable

    def close(self) -> None:
        self._io.finish()
        if self._usable:
            self._scan()

    def near(self, fingerprint: str, scope: str, tokens: Tokens) -> list[SnapshotFile]:
        with self._lock:
            return self._index.near(_key(fingerprint, scope), tokens)

    def put(
        self, fingerprint: str, snapshot: Snapshot, *, may_wait: bool = False, most_bytes: float = math.inf
    ) -> int:
        """Return the bytes to be written. If the disk has fallen behind, none are, to spare a decode."""
        header = Header.of(_key(fingerprint, snapshot.scope), snapshot)
        name = f"{header.key[:16]}-{secrets.token_hex(8)}-{_digest(header.owner)}.kv"
        entry = SnapshotFile(self._path / name, header, time.time())
        with self._lock:
            has_room = self._lock.wait_for(
                lambda: self._unwritten_bytes < _MOST_UNWRITTEN_BYTES, None if may_wait else 0
            )
            if not has_room or entry.size > min(most_bytes, self.budget_bytes):
                return 0
            self._unwritten_bytes += entry.size
            for unwanted in self._index.add(entry) + self._index.shrink(self.budget_bytes):
                self._io.add(partial(_unlink, unwanted.path))
            self._io.add(partial(self._write, entry, header, snapshot))
        return entry.size

    def fetch(self, entry: SnapshotFile, scope: str, wake: Callable[[], None]) -> Future[Snapshot | None]:
        with self._lock:
            return self._io.add(partial(self._read, entry, scope), wake)

    def forget(self, owner: str) -> None:
        with self._lock:
            self._index.remove_owner(owner)
            if not self._to_forget:  # One scan serves all that gather behind it.
                self._io.add(self._scan)
            self._to_forget.add(owner)

    def _make(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _scan(self) -> None:
        with self._lock:
            forgetting, self._to_forget = self._to_forget, set()
        self._scanned_at = time.monotonic()
        try:
            erase_snapshots(self._path, *forgetting)
        except OSError as error:
            self._log(Logged("warning", "snapshot not erased", {"reason": str(error)}))
        for path in self._path.glob(f"{_NAME_PATTERN}*.part"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()
        names = {path.name for path in self._path.glob(f"{_NAME_PATTERN}*.kv")}
        vanished = [self._known.pop(name) for name in self._known.keys() - names]
        found = filter(None, map(self._inspect, names - self._known.keys()))
        oldest_first = sorted(found, key=lambda entry: entry.used_at)
        with self._lock:
            for entry in vanished:
                self._index.discard(entry)
            unwanted = []
            for entry in oldest_first:
                self._known[entry.path.name] = entry
                replaced = self._index.add(entry)
                if replaced and replaced[0].used_at > entry.used_at:  # The session has moved on since.
                    replaced = self._index.add(replaced[0])
                unwanted += replaced
            unwanted += self._index.shrink(self.budget_bytes)
        for entry in unwanted:
            _unlink(entry.path)

    def _inspect(self, name: str) -> SnapshotFile | None:
        path = self._path / name
        try:
            with path.open("rb") as file:
                header = read_header(file)
                if not name.startswith(header.key[:16]):
                    raise DamagedSnapshot("it is from another model")
                return SnapshotFile(path, header, os.fstat(file.fileno()).st_mtime)
        except (OSError, DamagedSnapshot) as error:
            self._discard(path, error)
            return None

    def _write(self, entry: SnapshotFile, header: Header, snapshot: Snapshot) -> None:
        # No fsync: a file that a power cut spoils fails its checksum, and is only a cache.
        unfinished = entry.path.with_suffix(".part")
        try:
            if entry in self._index:  # It may have been forgotten or replaced while it waited.
                self._make()
                with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as file:
                    file.writelines(encode(header, snapshot))
                unfinished.rename(entry.path)
                self._known[entry.path.name] = entry
        except OSError as error:
            self._discard(unfinished, error, entry)
        with self._lock:
            self._unwritten_bytes -= entry.size
            self._lock.notify_all()
            wanted = entry in self._index
        if not wanted:  # It was let go while it was being written.
            _unlink(entry.path)
        if time.monotonic() - self._scanned_at > _SCAN_SECONDS:
            self._scan()

    def _read(self, entry: SnapshotFile, scope: str) -> Snapshot | None:
        try:
            with entry.path.open("rb") as file:
                header = read_header(file)
                if header.key != entry.scope:
                    raise DamagedSnapshot("it is from another model")
                snapshot = read_body(file, header, scope)
            os.utime(entry.path)
        except (OSError, MemoryError, DamagedSnapshot) as error:
            self._discard(entry.path, error, entry)
            return None
        with self._lock:
            self._index.touch(entry)
        return snapshot

    def _discard(self, path: Path, reason: Exception, entry: SnapshotFile | None = None) -> None:
        # Another process may replace, evict or erase a file at any time.
        level: Level = "debug" if isinstance(reason, FileNotFoundError) else "warning"
        self._log(Logged(level, "snapshot dropped", {"file": path.name, "reason": str(reason)}))
        _unlink(path)
        if entry:
            with self._lock:
                self._index.discard(entry)


def _key(fingerprint: str, scope: str) -> str:
    return hashlib.sha256(f"{fingerprint} {scope}".encode()).hexdigest()


def _digest(owner: str | None) -> str:
    return hashlib.sha256((owner or "").encode()).hexdigest()[:16]


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
