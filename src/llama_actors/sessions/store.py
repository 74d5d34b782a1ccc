"""Keeps transcripts in SQLite. Each call is one transaction, on disk before it returns."""

import math
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from anyio import to_thread

from llama_actors.errors import SessionConflict, StoreError
from llama_actors.log import Logger
from llama_actors.messages import as_dict, as_messages
from llama_actors.sessions.transcript import Transcript, Turn

log = Logger("llama_actors.sessions")
Result = TypeVar("Result")
_Work = Callable[[sqlite3.Connection], Result]

SCHEMA_VERSION = 1
LOCK_PATIENCE_SECONDS = 5
ERASE_PATIENCE_SECONDS = 1
LARGEST_REWRITE_BYTES = 8 << 20
REWRITE_SHARE_OF_TIME = 0.05
_RETRY_SECONDS = 0.02
_APPLICATION_ID = int.from_bytes(b"LLAC")
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"

_SCHEMA = (
    """CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL UNIQUE,
        system TEXT NOT NULL,
        revision INTEGER NOT NULL DEFAULT 0,     -- Rises with each write, to expose a second writer.
        window_start INTEGER NOT NULL DEFAULT 0,
        window_context INTEGER NOT NULL DEFAULT 0,
        created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
    )""",
    """CREATE TABLE turns (
        session TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
        position INTEGER NOT NULL,
        messages TEXT NOT NULL,                  -- A JSON array of OpenAI-style messages.
        created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP,
        PRIMARY KEY (session, position)
    )""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)

_ADVICE = {
    sqlite3.SQLITE_BUSY: "another program has it locked; try again when that is done",
    sqlite3.SQLITE_FULL: "the disk is full; free some space and try again",
    sqlite3.SQLITE_IOERR: "the disk refused a read or write; check its health, free space and quota",
    sqlite3.SQLITE_CORRUPT: "it is damaged; restore a backup, or try sqlite3's .recover",
    sqlite3.SQLITE_NOTADB: "it is damaged, or is not a session store; restore a backup, or name another file",
}


class Store:
    """Every call raises `StoreError` if the file cannot be used. Get one from `open_store`."""

    def __init__(self, database: "_Database") -> None:
        self._database = database

    async def names(self) -> list[str]:
        query = "SELECT name FROM sessions ORDER BY rowid"
        return await self._database.run(lambda db: [name for (name,) in db.execute(query)])

    async def has(self, name: str) -> bool:
        query = "SELECT 1 FROM sessions WHERE name = ?"
        return await self._database.run(lambda db: db.execute(query, [name]).fetchone() is not None)

    async def load(self, name: str) -> Transcript | None:
        def read(db: sqlite3.Connection) -> Transcript | None:
            query = "SELECT id, system, revision, window_start, window_context FROM sessions WHERE name = ?"
            if (row := db.execute(query, [name]).fetchone()) is None:
                return None
            identifier, system, revision, *window = row
            rows = db.execute("SELECT messages FROM turns WHERE session = ? ORDER BY position", [identifier])
            try:
                turns = [tuple(as_messages(msgspec.json.decode(messages))) for (messages,) in rows]
            except (ValueError, TypeError) as error:
                raise StoreError(
                    f"session {name!r} in the store {self._database.name} is damaged: {error}"
                ) from None
            return Transcript(system, turns, identifier, revision, tuple(window))

        return await self._database.run(read)

    async def create(self, name: str, seed: Transcript) -> Transcript | None:
        """Return `None` if the name is taken."""

        def write(db: sqlite3.Connection) -> Transcript | None:
            created = Transcript(seed.system, seed.turns.copy(), secrets.token_hex(16), 0, seed.window)
            query = (
                "INSERT OR IGNORE INTO sessions (id, name, system, window_start, window_context) "
                "VALUES (?, ?, ?, ?, ?)"
            )
            if not db.execute(query, [created.id, name, created.system, *created.window]).rowcount:
                return None
            _insert(db, created.id, 0, created.turns)
            return created

        return await self._database.run(write, write=True)

    async def revise(
        self, transcript: Transcript, *, system: str, keep: int, add: Sequence[Turn], window: tuple[int, int]
    ) -> None:
        """Keep the first turns and add others: in the store, and only then in `transcript`."""

        def write(db: sqlite3.Connection) -> None:
            query = (
                "UPDATE sessions SET revision = revision + 1, system = ?, window_start = ?, "
                "window_context = ? WHERE id = ? AND revision = ?"
            )
            if not db.execute(query, [system, *window, transcript.id, transcript.revision]).rowcount:
                raise SessionConflict(
                    f"another writer changed or deleted this session in {self._database.name}, so this "
                    "change was not stored; look at the history and try again"
                )
            if keep < len(transcript.turns):
                db.execute("DELETE FROM turns WHERE session = ? AND position >= ?", [transcript.id, keep])
            _insert(db, transcript.id, keep, add)

        erase = keep < len(transcript.turns) or transcript.system not in ("", system)
        await self._database.run(write, write=True, erase=erase)
        transcript.replace_turns(keep=keep, add=add)
        transcript.system, transcript.window, transcript.revision = system, window, transcript.revision + 1

    async def delete(self, name: str, id: str | None = None) -> str | None:
        """Delete a session and return its id. Given an `id`, a newer session of that name is left alone."""

        def write(db: sqlite3.Connection) -> str | None:
            row = db.execute("SELECT id FROM sessions WHERE name = ?", [name]).fetchone()
            if row is None or id not in (None, row[0]):
                return None
            db.execute("DELETE FROM sessions WHERE name = ?", [name])
            return str(row[0])

        return await self._database.run(write, write=True, erase=True)


@asynccontextmanager
async def open_store(path: str | None) -> AsyncIterator[Store]:
    """Open the store at `path`, creating it if need be. Without a path it lives in memory."""
    database = _Database(path)
    try:
        await to_thread.run_sync(database.open, limiter=database.limiter)
        yield Store(database)
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(database.close, limiter=database.limiter)


def _insert(db: sqlite3.Connection, session: str, position: int, turns: Sequence[Turn]) -> None:
    encoded = (msgspec.json.encode([as_dict(message) for message in turn]).decode() for turn in turns)
    rows = ((session, at, messages) for at, messages in enumerate(encoded, position))
    db.executemany("INSERT INTO turns (session, position, messages) VALUES (?, ?, ?)", rows)


class _Database:
    """The SQLite connection, and the care of its files. Every method but `run` blocks."""

    _connection: sqlite3.Connection

    def __init__(self, path: str | None) -> None:
        self.name = path or "in memory"
        self._path = Path(path).absolute() if path else None
        self.limiter = anyio.CapacityLimiter(1)
        self._lock = threading.Lock()
        self._gave_up_at = -math.inf
        self._opened_files: dict[str, os.stat_result] = {}
        self._erasing_failed = False
        self._owes_rewrite = False
        self._next_rewrite_at = -math.inf

    def open(self) -> None:
        with self._lock, self._explained():
            if self._path:
                self._prepare(self._path)
            self._connection = connection = sqlite3.connect(
                self._path or ":memory:",
                timeout=LOCK_PATIENCE_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            is_new = self._is_new()  # Before anything is written to a file that may not be ours.
            self._execute_when_free("PRAGMA journal_mode = WAL", LOCK_PATIENCE_SECONDS)
            for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
                connection.execute(f"PRAGMA {setting}")
            connection.execute("PRAGMA temp_store = MEMORY")  # So that no text is copied to temporary files.
            with connection:
                self._set_timeout(LOCK_PATIENCE_SECONDS)
                connection.execute("BEGIN IMMEDIATE" if is_new else "BEGIN")
                for statement in _SCHEMA if self._is_new() else ():  # Another process may have come first.
                    connection.execute(statement)
            if self._path:
                journals = [Path(f"{self._path.resolve()}-{suffix}") for suffix in ("wal", "shm")]
                self._opened_files = {str(file): file.stat() for file in (self._path, *journals)}

    def close(self) -> None:
        with self._lock:
            if hasattr(self, "_connection"):
                with suppress(StoreError, OSError):
                    self._check_files()
                    if self._owes_rewrite:
                        self._erase(rewrite=True)
                self._connection.close()

    async def run(self, work: _Work[Result], *, write: bool = False, erase: bool = False) -> Result:
        """Run one transaction in a thread. With `erase`, what it deletes is also wiped from the files."""
        asked_at = time.monotonic()
        return await to_thread.run_sync(self._transact, work, write, erase, asked_at, limiter=self.limiter)

    def _transact(self, work: _Work[Result], write: bool, erase: bool, asked_at: float) -> Result:
        with self._lock, self._explained():
            self._check_files()
            with self._connection as connection:
                # A call that was already queued when an earlier one timed out has waited long enough.
                patience_seconds = 0 if asked_at < self._gave_up_at else LOCK_PATIENCE_SECONDS
                self._set_timeout(patience_seconds)
                try:
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                except sqlite3.OperationalError:
                    self._gave_up_at = time.monotonic() if patience_seconds else self._gave_up_at
                    raise
                changes = connection.total_changes
                result = work(connection)
            self._check_files()
            deleted = erase and self._path is not None and connection.total_changes > changes
            self._owes_rewrite |= deleted
            rewrite = self._owes_rewrite and time.monotonic() >= self._next_rewrite_at
            if deleted or rewrite or self._erasing_failed:
                self._erase(rewrite=rewrite)
            return result

    def _erase(self, *, rewrite: bool) -> None:
        """Empty the write-ahead log, whose earlier versions of pages `secure_delete` leaves.

        The deletion has committed, so this never raises. After a failure, each later transaction tries
        again without waiting, so that a reader that stays for long delays only one call.
        """
        try:
            # First, or rewrites would pile up in a log that is in use.
            self._execute_when_free(_EMPTY_LOG, 0 if self._erasing_failed else ERASE_PATIENCE_SECONDS)
            if rewrite:
                self._rewrite()
        except (sqlite3.Error, TimeoutError) as error:
            if not self._erasing_failed:
                log.warning("deleted text is still in the store's files", store=self.name, cause=str(error))
            self._erasing_failed = True
        else:
            self._erasing_failed = False

    def _rewrite(self) -> None:
        """Remove the copies of rows that SQLite leaves in a page's unused space when it rearranges the page.

        This holds up every session, so it gets a small share of the time, and a large file goes without.
        """
        size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        began_at = time.monotonic()
        try:
            if self._connection.execute(size).fetchone()[0] <= LARGEST_REWRITE_BYTES:
                self._execute_when_free("VACUUM", ERASE_PATIENCE_SECONDS)
                self._execute_when_free(_EMPTY_LOG, ERASE_PATIENCE_SECONDS)
            self._owes_rewrite = False
        finally:
            self._next_rewrite_at = began_at + (time.monotonic() - began_at) / REWRITE_SHARE_OF_TIME

    def _execute_when_free(self, statement: str, patience_seconds: float) -> None:
        """Retry a statement while another connection is in its way, or raise `TimeoutError`.

        SQLite's own timeout is not enough for these. It is skipped where waiting could deadlock, and a
        checkpoint keeps all other writers out for as long as it waits.
        """
        until = time.monotonic() + patience_seconds
        while True:
            is_last_try = time.monotonic() >= until
            self._set_timeout(0 if is_last_try else _RETRY_SECONDS)
            try:
                row = self._connection.execute(statement).fetchone()
                if statement != _EMPTY_LOG or not row[0]:  # A blocked checkpoint says so in its result.
                    return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            if is_last_try:
                raise TimeoutError(_ADVICE[sqlite3.SQLITE_BUSY])
            time.sleep(_RETRY_SECONDS)

    def _set_timeout(self, seconds: float) -> None:
        self._connection.execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")

    def _check_files(self) -> None:
        """SQLite would go on writing to a file that it has open, where nobody will ever look."""
        for file, opened in self._opened_files.items():
            try:
                # This runs twice for each turn, so it does without `Path` and `suppress`.
                if os.path.samestat(os.stat(file), opened):  # noqa: PTH116
                    continue
            except (FileNotFoundError, NotADirectoryError):
                # The latest turns are only in the log, so move them to the database, wherever that is now.
                # Had another database taken its place, the log's index might be that one's.
                if Path(file) == self._path:
                    with suppress(sqlite3.Error, TimeoutError):
                        self._execute_when_free(_EMPTY_LOG, patience_seconds=0)
            raise StoreError(
                f"cannot use the store {self.name}: {Path(file).name} was deleted, moved or replaced while "
                "it was open; put it back, or open the model again"
            )

    def _prepare(self, path: Path) -> None:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives its journal files the permissions of this one.
            os.close(os.open(path, os.O_CREAT, 0o600))
        elif not path.is_file() or path.stat().st_size == 1:  # SQLite takes a file of one byte for empty.
            raise StoreError(f"cannot use the store {self.name}: {_ADVICE[sqlite3.SQLITE_NOTADB]}")

    def _is_new(self) -> bool:
        application, version, tables = self._connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (tables or application) and application != _APPLICATION_ID:
            raise StoreError(
                f"{self.name} is another program's database, not a session store; name another file"
            )
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"the store {self.name} has schema version {version}, newer than the {SCHEMA_VERSION} "
                "that this release reads; upgrade llama_actors"
            )
        return not tables

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, error)
            raise StoreError(f"cannot use the store {self.name}: {advice}") from error
