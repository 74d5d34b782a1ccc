"""The store's SQLite file: opening it, its schema, and what its errors mean."""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llama_actors.errors import StoreError

SCHEMA_VERSION = 1
LOCK_PATIENCE_SECONDS = 5
_APPLICATION_ID = int.from_bytes(b"LLAC")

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


class Database:
    """Blocking. Without a path it lives in memory."""

    def __init__(self, path: str | None) -> None:
        self.name = path or "in memory"
        self._path = path
        self._lock = threading.Lock()
        self._gave_up_at = -math.inf
        self._connection: sqlite3.Connection | None = None

    def open(self) -> None:
        with self._explained():
            if self._path and not Path(self._path).exists():
                # SQLite gives its journal files the permissions of this one.
                Path(self._path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                os.close(os.open(self._path, os.O_CREAT, 0o600))
            self._connection = connection = sqlite3.connect(
                self._path or ":memory:",
                timeout=LOCK_PATIENCE_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
        with self.transaction(write=False):
            is_new = self._is_new(connection)  # Before anything is written to a file that may not be ours.
        with self._explained():
            for setting in (
                "journal_mode = WAL",
                "synchronous = FULL",
                "foreign_keys = ON",
                "secure_delete = ON",
            ):
                connection.execute(f"PRAGMA {setting}")
        if is_new:
            with self.transaction(write=True):
                for statement in _SCHEMA if self._is_new(connection) else ():
                    connection.execute(statement)

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()

    @contextmanager
    def transaction(self, *, write: bool, asked_at: float = math.inf) -> Iterator[sqlite3.Connection]:
        assert self._connection
        with self._lock, self._explained(), self._connection as connection:
            # Whoever was already in line when the lock last outlasted our patience has waited as long.
            patience_seconds = 0 if asked_at < self._gave_up_at else LOCK_PATIENCE_SECONDS
            connection.execute(f"PRAGMA busy_timeout = {int(patience_seconds * 1000)}")
            try:
                connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            except sqlite3.OperationalError:
                self._gave_up_at = time.monotonic() if patience_seconds else self._gave_up_at
                raise
            yield connection

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        (application,), (version,), (tables,) = (
            connection.execute(query).fetchone()
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if tables and application != _APPLICATION_ID:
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
