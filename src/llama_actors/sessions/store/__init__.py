"""Keeps transcripts in SQLite or PostgreSQL. Each call is one transaction, which may raise `StoreError`."""

import secrets
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import anyio
import msgspec
from anyio import to_thread

from llama_actors.encoding import as_builtin
from llama_actors.errors import StoreError
from llama_actors.messages import as_messages, as_text_dict
from llama_actors.sessions.store import images, journals, leases
from llama_actors.sessions.store.address import Address, PostgresUrl
from llama_actors.sessions.store.database import Database, Row, Transaction
from llama_actors.sessions.store.images import Attachments
from llama_actors.sessions.store.leases import Lease
from llama_actors.sessions.store.sqlite import Sqlite
from llama_actors.sessions.transcript import LONGEST_NAME, Change, Transcript, TurnInfo, Update

DEFAULT_LEASE_SECONDS = 10.0
_MOST_SORTED = 256
"""Up to so many sessions with a prefix are found by name and sorted. More are picked from the newest."""
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_TURN_COLUMNS = "id, created, finish_reason, messages, images"


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionInfo:
    """A stored session, as `Model.find_sessions` lists it. Its times are in UTC, by the store's clock."""

    name: str
    metadata: dict[str, Any]
    turns: int
    created: datetime
    updated: datetime
    """When its history or metadata last changed."""
    cursor: str = field(repr=False)
    """For `find_sessions(after=...)`. It is safe in a URL."""


class Store:
    """Get one from `open_store`."""

    def __init__(self, database: Database) -> None:
        self.database = database

    async def names(self) -> list[str]:
        query = "SELECT name FROM sessions ORDER BY number"
        return await self.database.run(lambda transaction: transaction.column(query))

    async def has(self, name: str) -> bool:
        query = "SELECT 1 FROM sessions WHERE name = ?"
        return await self.database.run(lambda transaction: transaction.row(query, name) is not None)

    async def find(
        self, prefix: str, limit: int, after: tuple[int, int] | None, unfinished: bool
    ) -> list[SessionInfo]:
        def read(transaction: Transaction) -> list[SessionInfo]:
            names = prefix, prefix + chr(sys.maxunicode) * (LONGEST_NAME - len(prefix))
            query = "SELECT count(*) FROM (SELECT 1 FROM sessions WHERE name BETWEEN ? AND ? LIMIT ?) AS few"
            is_few = prefix and transaction.row(query, *names, _MOST_SORTED) != (_MOST_SORTED,)
            # An expression in a column's place keeps the database from choosing that column's index.
            name, updated = ("name", "updated + 0") if is_few else ("name || ''", "updated")
            rows = transaction.rows(
                "SELECT number, name, metadata, turns, created, updated FROM sessions "
                f"WHERE ({updated}, number) < (?, ?) {f'AND {name} BETWEEN ? AND ?' if prefix else ''} "
                f"{'AND id IN (SELECT session FROM journals WHERE ended = 0)' if unfinished else ''} "
                f"ORDER BY {updated} DESC, number DESC LIMIT ?",
                *(after or (sys.maxsize, 0)),
                *(names if prefix else ()),
                limit,
            )
            return list(map(_info_of, rows))

        return await self.database.run(read)

    async def load(self, name: str) -> Transcript | None:
        def read(transaction: Transaction) -> Transcript | None:
            if not (row := transaction.row("SELECT id FROM sessions WHERE name = ?", name)):
                return None
            transcript = Transcript(id=row[0], revision=-1)
            if update := self._update(transaction, name, row[0], transcript.version):
                transcript.apply(update)
            return transcript

        return await self.database.run(read)

    async def create(self, name: str, seed: Transcript) -> Transcript | None:
        """Return `None` if the name is taken."""
        created = replace(seed, turns=seed.turns.copy(), id=secrets.token_hex(16), revision=0)

        def write(transaction: Transaction) -> Transcript | None:
            [now] = transaction.column("SELECT {now}")
            statement = (
                "INSERT INTO sessions (id, name, system, metadata, turns, created, updated, first_turn, "
                "context_size) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
            )
            values = created.id, name, created.system, created.metadata, len(created.turns), now, now
            if not transaction.run(statement, *values, *created.window):
                return None
            _insert(transaction, created.id, 0, created.turns)
            return created

        return await self.database.run(write, "write")

    async def refresh(self, name: str, transcript: Transcript) -> Update | None:
        """What has changed since, or `None` if the session is gone."""
        read = partial(self._update, name=name, session=transcript.id, version=transcript.version)
        return await self.database.run(read)

    async def acquire(self, name: str, transcript: Transcript, lease: Lease) -> tuple[Update | None, bool]:
        """`refresh`, and whether the lease is now held. If not, it keeps a place in line for a while."""
        version = transcript.version

        def write(transaction: Transaction) -> tuple[Update | None, bool]:
            update = self._update(transaction, name, lease.session, version, lock=True)
            return update, update is not None and leases.acquire(transaction, lease)

        return await self.database.run(write, "lease")

    async def renew(self, held: Sequence[Lease]) -> set[str]:
        return await self.database.run(partial(leases.renew, leases=held), "lease", urgent=True)

    async def release(self, lease: Lease) -> None:
        await self.database.run(partial(leases.release, lease=lease), "write")

    async def revise(
        self,
        transcript: Transcript,
        lease: Lease,
        change: Change,
        also: Callable[[Transaction], None] | None = None,
    ) -> Update:
        """Store a change, with whatever `also` writes, and release the lease."""
        dropped = [turn.id for turn in transcript.turns[change.keep :]]
        loses_images = any(each.images for turn in transcript.turns[change.keep :] for each in turn.messages)
        erases = bool(dropped) or change.system != transcript.system
        revision = transcript.revision + 1

        def write(transaction: Transaction) -> Update:
            query = "SELECT {now} FROM sessions WHERE id = ? AND revision = ? {lock}"
            row = transaction.row(query, lease.session, revision - 1)
            if not (row and leases.release(transaction, lease)):
                raise leases.lost()
            if dropped:
                statement = "DELETE FROM turns WHERE session = ? AND position >= ?"
                transaction.run(statement, lease.session, change.keep)
                journals.erase(transaction, lease.session, dropped)
            added = [replace(turn, created=_time_of(row[0])) for turn in change.add]
            _insert(transaction, lease.session, change.keep, added)
            if loses_images:  # After the insert, since a turn that is answered again keeps its images.
                images.free(transaction, images.end_uses(transaction, lease.session, dropped))
            transaction.run(
                "UPDATE sessions SET revision = ?, erased_revision = coalesce(?, erased_revision), "
                "updated = ?, turns = ?, system = ?, first_turn = ?, context_size = ? WHERE id = ?",
                revision,
                revision if erases else None,
                row[0],
                change.keep + len(added),
                change.system,
                *change.window,
                lease.session,
            )
            if also:
                also(transaction)
            return Update(revision, replace(change, add=added), erases)

        loses_text = dropped or transcript.system not in ("", change.system)
        return await self.database.run(write, "erase" if loses_text else "write")

    async def set_metadata(self, session: str, metadata: str) -> None:
        """It is no part of the history, so it needs no lease."""
        statement = "UPDATE sessions SET metadata = ?, updated = {now} WHERE id = ?"
        await self.database.run(lambda transaction: transaction.run(statement, metadata, session), "write")

    async def delete(self, name: str, id: str | None = None) -> str | None:
        """Delete a session and return its id. Given an `id`, a newer session of that name is left alone."""

        def write(transaction: Transaction) -> str | None:
            row = transaction.row("SELECT id FROM sessions WHERE name = ? {lock}", name)
            if row is None or id not in (None, row[0]):
                return None
            transaction.run("DELETE FROM leases WHERE session = ?", row[0])  # First, as all writers lock.
            transaction.run("DELETE FROM sessions WHERE id = ?", row[0])
            # Last, since a turn that was being started meanwhile may have added uses.
            images.free(transaction, images.end_uses(transaction, row[0]))
            return str(row[0])

        return await self.database.run(write, "erase")

    async def find_turn(
        self, session: str, turn: str, new: journals.New | None = None
    ) -> journals.Found | TurnInfo | None:
        """A turn's journal, or else the turn as the history has it, or else a new journal if one is given."""

        def work(transaction: Transaction) -> journals.Found | TurnInfo | None:
            if new and not transaction.row("SELECT 1 FROM sessions WHERE id = ? {keep}", session):
                return None
            if found := journals.find(transaction, session, turn):
                return found
            query = f"SELECT {_TURN_COLUMNS} FROM turns WHERE session = ? AND id = ?"
            # A write sees what others commit meanwhile, so it keeps the turn until it has its images.
            if row := transaction.row(f"{query} {{keep}}" if new else query, session, turn):
                return _turn_of(transaction, row, {})
            return journals.create(transaction, session, turn, new) if new else None

        return await self.database.run(work, "write" if new else "read")

    def _update(
        self, transaction: Transaction, name: str, session: str, version: tuple[int, int], lock: bool = False
    ) -> Update | None:
        known_revision, known_turns = version
        query = "SELECT revision, erased_revision, metadata FROM sessions WHERE id = ?"
        if not (row := transaction.row(f"{query} {{lock}}" if lock else query, session)):
            return None
        revision, erased_revision, metadata = row
        if revision == known_revision:
            return Update(revision, metadata=metadata)
        erases = not erased_revision <= known_revision < revision  # A restored backup is behind us.
        keep = 0 if erases else known_turns
        query = "SELECT system, first_turn, context_size FROM sessions WHERE id = ?"
        [(system, first_turn, context_size)] = transaction.rows(query, session)
        query = f"SELECT {_TURN_COLUMNS} FROM turns WHERE session = ? AND position >= ? ORDER BY position"
        files: dict[str, bytes] = {}
        try:
            turns = [_turn_of(transaction, row, files) for row in transaction.rows(query, session, keep)]
        except (ValueError, TypeError) as error:
            raise StoreError(
                f"session {name!r} in the store {self.database.name} is damaged: {error}"
            ) from None
        return Update(revision, Change(system, keep, turns, (first_turn, context_size)), erases, metadata)


@asynccontextmanager
async def open_store(
    address: Address | None, lease_seconds: float = DEFAULT_LEASE_SECONDS
) -> AsyncIterator[Store]:
    """Open a store, creating or migrating it if need be. Without an address it lives in memory."""
    database = _postgres(address, lease_seconds) if isinstance(address, PostgresUrl) else Sqlite(address)
    try:
        await to_thread.run_sync(database.open, limiter=database.threads)
        yield Store(database)
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(database.close, limiter=database.threads)


def _postgres(url: PostgresUrl, lease_seconds: float) -> Database:
    try:
        from llama_actors.sessions.store.postgres import Postgres
    except ImportError as error:
        raise StoreError(
            f"a PostgreSQL store needs psycopg; install llama_actors with its postgres extra ({error})"
        ) from None
    return Postgres(url, lease_seconds)


def _insert(transaction: Transaction, session: str, position: int, turns: Sequence[TurnInfo]) -> None:
    def row_of(position: int, turn: TurnInfo) -> Row:
        texts = [as_text_dict(message) for message in turn.messages]
        messages = msgspec.json.encode(texts, enc_hook=as_builtin).decode()
        created = (turn.created - _EPOCH) // _MICROSECOND
        places = attached[turn.id].column if turn.id in attached else None
        return session, position, turn.id, created, turn.finish_reason, messages, places

    attached = {
        turn.id: Attachments.of(turn.messages) for turn in turns if any(each.images for each in turn.messages)
    }
    images.use(transaction, session, attached)
    rows = (row_of(*numbered) for numbered in enumerate(turns, position))
    transaction.insert(f"turns (session, position, {_TURN_COLUMNS})", rows)


def _turn_of(transaction: Transaction, row: Row, files: dict[str, bytes]) -> TurnInfo:
    identifier, created, finish_reason, texts, places = row
    messages = as_messages(msgspec.json.decode(texts))
    if places:
        messages = Attachments.read(transaction, places, files).put_in(messages)
    return TurnInfo(tuple(messages), id=identifier, created=_time_of(created), finish_reason=finish_reason)


def _info_of(row: Row) -> SessionInfo:
    number, name, metadata, turns, created, updated = row
    return SessionInfo(
        name=name,
        metadata=msgspec.json.decode(metadata),
        turns=turns,
        created=_time_of(created),
        updated=_time_of(updated),
        cursor=f"{updated}-{number}",
    )


def _time_of(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND
