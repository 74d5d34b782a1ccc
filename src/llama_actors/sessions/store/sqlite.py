"""The store's database for one machine: a SQLite connection, and the care of its files."""

import json
import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import time_ns
from typing import ClassVar

from llama_actors.errors import StoreError
from llama_actors.log import Logger
from llama_actors.sessions.store.database import (
    SCHEMA,
    SCHEMA_VERSION,
    Database,
    Mode,
    Result,
    Row,
    Transaction,
    Work,
)

log = Logger("llama_actors.session")

LOCK_PATIENCE_SECONDS = 5
MIGRATION_PATIENCE_SECONDS = 600
ERASE_PATIENCE_SECONDS = 1
LARGEST_REWRITE_BYTES = 8 << 20
REWRITE_SHARE_OF_TIME = 0.05
_RETRY_SECONDS = 0.02
_APPLICATION_ID = int.from_bytes(b"LLAC")
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"

_STAMP = (f"PRAGMA application_id = {_APPLICATION_ID}", f"PRAGMA user_version = {SCHEMA_VERSION}")
# Version 1 knows nothing of leases. Its columns are gone afterwards, so a worker that still runs it fails.
_FROM_VERSION_1 = (
    "ALTER TABLE turns RENAME TO old_turns",
    "ALTER TABLE sessions RENAME TO old_sessions",
    *SCHEMA,
    """INSERT INTO sessions (id, name, system, metadata, first_turn, context_size, turns, created, updated)
    SELECT old.id, name, system, '{{}}', window_start, window_context, count(position),
        strftime('%s', old.created_at) * 1000000,
        strftime('%s', coalesce(max(old_turns.created_at), old.created_at)) * 1000000
    FROM old_sessions AS old LEFT JOIN old_turns ON session = old.id GROUP BY old.rowid ORDER BY old.rowid""",
    """INSERT INTO turns (session, position, id, created, messages)
    SELECT session, position, lower(hex(randomblob(8))), strftime('%s', created_at) * 1000000, messages
    FROM old_turns WHERE session IN (SELECT id FROM sessions)""",
    "DROP TABLE old_turns",
    "DROP TABLE old_sessions",
)
_UPGRADES = {0: (*SCHEMA, *_STAMP), 1: (*_FROM_VERSION_1, *_STAMP), SCHEMA_VERSION: ()}

_ADVICE = {
    sqlite3.SQLITE_BUSY: "another program has it locked; try again when that is done",
    sqlite3.SQLITE_FULL: "the disk is full; free some space and try again",
    sqlite3.SQLITE_IOERR: "the disk refused a read or write; check its health, free space and quota",
    sqlite3.SQLITE_CORRUPT: "it is damaged; restore a backup, or try sqlite3's .recover",
    sqlite3.SQLITE_NOTADB: "it is damaged, or is not a session store; restore a backup, or name another file",
}


class _Transaction(Transaction):
    placeholders: ClassVar = {
        "now": "microseconds()",
        "lock": "",  # A write locks the whole file.
        "keep": "",
        "among": "IN (SELECT value FROM json_each(?))",
        "serial": "INTEGER PRIMARY KEY",
        "text": "TEXT",
        "bytes": "BLOB",
    }

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def rows(self, statement: str, *values: object) -> list[Row]:
        return self._execute(statement, values).fetchall()

    def run(self, statement: str, *values: object) -> int:
        return self._execute(statement, values).rowcount

    def wait_for_disk(self) -> None:
        """Only a crash of the whole machine can undo a commit, and no worker survives that."""

    def _execute(self, statement: str, values: Row) -> sqlite3.Cursor:
        bound = [json.dumps(value) if isinstance(value, list) else value for value in values]
        return self._connection.execute(statement.format_map(self.placeholders), bound)


class Sqlite(Database):
    _connection: sqlite3.Connection

    def __init__(self, path: str | None) -> None:
        super().__init__(path or "in memory", threads=1)
        self._path = Path(path).absolute() if path else None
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
            is_current = self._version() == SCHEMA_VERSION  # Before we write to a file that may not be ours.
            self._execute_when_free("PRAGMA journal_mode = WAL", LOCK_PATIENCE_SECONDS)
            for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
                connection.execute(f"PRAGMA {setting}")
            connection.execute("PRAGMA temp_store = MEMORY")  # So that no text is copied to temporary files.
            connection.create_function("microseconds", 0, lambda: time_ns() // 1000)
            with connection:
                self._set_timeout(
                    MIGRATION_PATIENCE_SECONDS if self._version() == 1 else LOCK_PATIENCE_SECONDS
                )
                connection.execute("BEGIN" if is_current else "BEGIN IMMEDIATE")
                for statement in _UPGRADES[self._version()]:  # Another process may have come first.
                    _Transaction(connection).run(statement)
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

    def transact(self, work: Work[Result], mode: Mode, asked_at: float) -> Result:
        with self._lock, self._explained():
            self._check_files()
            if mode != "read":
                self._connection.execute(f"PRAGMA synchronous = {'NORMAL' if mode == 'lease' else 'FULL'}")
            with self._connection as connection:
                # A call that was already queued when an earlier one timed out has waited long enough.
                patience_seconds = 0 if asked_at < self._gave_up_at else LOCK_PATIENCE_SECONDS
                self._set_timeout(patience_seconds)
                try:
                    connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
                except sqlite3.OperationalError:
                    self._gave_up_at = time.monotonic() if patience_seconds else self._gave_up_at
                    raise
                changes = connection.total_changes
                result = work(_Transaction(connection))
            self._check_files()
            deleted = mode == "erase" and self._path is not None and connection.total_changes > changes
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

    def _version(self) -> int:
        """0 for an empty file."""
        application, version, tables = self._connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (tables or application) and application != _APPLICATION_ID:
            raise StoreError(
                f"{self.name} is another program's database, not a session store; name another file"
            )
        self.check_version(version)
        return max(version, 1) if tables else 0

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, error)
            raise StoreError(f"cannot use the store {self.name}: {advice}") from error
