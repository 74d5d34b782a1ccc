"""Keeps transcripts. Each call is one transaction, on disk before it returns."""

import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import msgspec

from llama_actors.errors import SessionConflict, StoreError
from llama_actors.messages import as_dict, as_messages
from llama_actors.sessions.database import Database
from llama_actors.sessions.transcript import Transcript, Turn

Result = TypeVar("Result")


class Store:
    def __init__(self, database: Database, limiter: anyio.CapacityLimiter) -> None:
        self._database = database
        self._limiter = limiter

    async def names(self) -> list[str]:
        return await self._run(
            lambda db: [name for (name,) in db.execute("SELECT name FROM sessions ORDER BY rowid")]
        )

    async def has(self, name: str) -> bool:
        query = "SELECT 1 FROM sessions WHERE name = ?"
        return await self._run(lambda db: db.execute(query, [name]).fetchone() is not None)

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

        return await self._run(read)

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

        return await self._run(write, write=True)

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
            db.execute("DELETE FROM turns WHERE session = ? AND position >= ?", [transcript.id, keep])
            _insert(db, transcript.id, keep, add)

        await self._run(write, write=True)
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

        return await self._run(write, write=True)

    async def _run(self, work: Callable[[sqlite3.Connection], Result], *, write: bool = False) -> Result:
        asked_at = time.monotonic()

        def in_transaction() -> Result:
            with self._database.transaction(write=write, asked_at=asked_at) as db:
                return work(db)

        return await anyio.to_thread.run_sync(in_transaction, limiter=self._limiter)


@asynccontextmanager
async def open_store(path: str | None) -> AsyncIterator[Store]:
    database, limiter = Database(path), anyio.CapacityLimiter(1)
    try:
        await anyio.to_thread.run_sync(database.open, limiter=limiter)
        yield Store(database, limiter)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(database.close, limiter=limiter)


def _insert(db: sqlite3.Connection, session: str, position: int, turns: Sequence[Turn]) -> None:
    encoded = (msgspec.json.encode([as_dict(message) for message in turn]).decode() for turn in turns)
    rows = ((session, at, messages) for at, messages in enumerate(encoded, position))
    db.executemany("INSERT INTO turns (session, position, messages) VALUES (?, ?, ?)", rows)
