"""The tables of started turns: their requests, their records, and the tools that they have run.

Requests and batches of records are JSON that means nothing here. Each function is part of a transaction.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llama_actors.sessions.store import leases
from llama_actors.sessions.store.database import Transaction
from llama_actors.sessions.store.leases import Lease

_PRUNED_AT_ONCE = 200
_HAS_WORKER = (
    "EXISTS (SELECT 1 FROM leases WHERE leases.session = journals.session AND leases.expires > {now})"
)


class Batch(NamedTuple):
    position: int
    records: str


@dataclass(slots=True)
class State:
    is_cancelled: bool
    has_worker: bool
    """Whether a live worker holds or awaits the session's lease."""
    batches: list[Batch] = field(default_factory=list)


def find(transaction: Transaction, session: str, turn: str) -> tuple[str, str | None] | None:
    """Return the journal's key, and its request unless that was erased."""
    row = transaction.row("SELECT key, request FROM journals WHERE session = ? AND turn = ?", session, turn)
    return (row[0], row[1]) if row else None


def create(transaction: Transaction, session: str, turn: str, request: str, keep_seconds: float) -> str:
    transaction.run(
        "INSERT INTO journals (key, session, turn, request, created, expires) "
        "VALUES (?, ?, ?, ?, {now}, {now} + ?)",
        key := secrets.token_hex(16),
        session,
        turn,
        request,
        int(keep_seconds * 1_000_000),
    )
    return key


def unfinished(transaction: Transaction, session: str) -> list[str]:
    query = "SELECT turn FROM journals WHERE session = ? AND ended = 0 ORDER BY created"
    return transaction.column(query, session)


def read(transaction: Transaction, known: Mapping[str, int | None]) -> dict[str, State]:
    """Those that still exist, each with the records after so many that are known. `None` wants none."""
    query = (
        f"SELECT key, cancelled, {_HAS_WORKER}, (SELECT max(position) FROM records WHERE journal = key) "
        "FROM journals WHERE key {among} AND request IS NOT NULL"
    )
    states = {}
    for key, cancelled, has_worker, last in transaction.rows(query, list(known)):
        state = states[key] = State(bool(cancelled), bool(has_worker))
        if last is not None and (position := known[key]) is not None and last >= position:
            query = "SELECT position, batch FROM records WHERE journal = ? AND position >= ? ORDER BY 1"
            state.batches = [Batch(*row) for row in transaction.rows(query, key, position)]
    return states


def begin(transaction: Transaction, key: str, keep_seconds: float) -> None:
    statement = "UPDATE journals SET begun = 1, expires = {now} + ? WHERE key = ? AND ended = 0"
    transaction.run(statement, int(keep_seconds * 1_000_000), key)


def append(transaction: Transaction, batches: Sequence[tuple[Lease, str, Batch]]) -> set[str]:
    """Return the tokens of the leases that are still held. The other batches are dropped."""
    held = leases.renew(transaction, [lease for lease, _, _ in batches])
    rows = [(key, *batch) for lease, key, batch in batches if lease.token in held]
    transaction.insert("records (journal, position, batch)", rows)
    return held


def end(transaction: Transaction, key: str, last: Batch, keep_seconds: float) -> None:
    statement = "UPDATE journals SET ended = 1, expires = {now} + ? WHERE key = ?"
    transaction.run(statement, int(keep_seconds * 1_000_000), key)
    transaction.insert("records (journal, position, batch)", [(key, *last)])


def cancel(transaction: Transaction, key: str, ending: str, keep_seconds: float) -> None:
    """A turn that no worker has begun ends here. Any other is ended by whoever holds the lease."""
    if transaction.run("UPDATE journals SET cancelled = 1 WHERE key = ? AND ended = 0", key) and (
        transaction.row("SELECT 1 FROM journals WHERE key = ? AND begun = 0", key)
    ):
        end(transaction, key, Batch(0, ending), keep_seconds)


def erase(transaction: Transaction, session: str, turns: list[str]) -> None:
    """Their ids stay until they expire, so that a late retry cannot take an erased turn again."""
    theirs = "session = ? AND turn {among}"
    transaction.run(
        f"DELETE FROM records WHERE journal IN (SELECT key FROM journals WHERE {theirs})", session, turns
    )
    transaction.run(f"UPDATE journals SET request = NULL WHERE {theirs}", session, turns)
    forget_tool_runs(transaction, session, turns)


def expired(transaction: Transaction) -> list[tuple[str, str]]:
    """Some of them, with their sessions."""
    query = f"SELECT key, session FROM journals WHERE expires < {{now}} AND (ended = 1 OR NOT {_HAS_WORKER})"
    return [(key, session) for key, session in transaction.rows(f"{query} LIMIT ?", _PRUNED_AT_ONCE)]


def prune(transaction: Transaction) -> None:
    for key, session in expired(transaction):
        if transaction.run("DELETE FROM journals WHERE key = ? AND expires < {now}", key):
            forget_tool_runs(transaction, session, [key])


def tool_run(transaction: Transaction, session: str, owner: str, call: str) -> tuple[bool, str | None]:
    """Whether it has begun, and its result if it has one."""
    query = "SELECT result FROM tool_runs WHERE session = ? AND owner = ? AND call = ?"
    row = transaction.row(query, session, owner, call)
    return (True, row[0]) if row else (False, None)


def note_tool_run(transaction: Transaction, lease: Lease, owner: str, call: str, result: str | None) -> None:
    leases.fence(transaction, lease)
    statement = (
        "INSERT INTO tool_runs (session, owner, call, result) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (session, owner, call) DO UPDATE SET result = excluded.result"
    )
    transaction.run(statement, lease.session, owner, call, result)


def forget_tool_runs(transaction: Transaction, session: str, owners: list[str]) -> None:
    transaction.run("DELETE FROM tool_runs WHERE session = ? AND owner {among}", session, owners)
