"""The tables of started turns: their requests, their records, and the tools that they have run.

Requests and batches of records are JSON that means nothing here. Each function is part of a transaction.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llama_actors.messages import Message
from llama_actors.sessions.store import images, leases
from llama_actors.sessions.store.database import Row, Transaction
from llama_actors.sessions.store.images import Attachments
from llama_actors.sessions.store.leases import Lease

_PRUNED_AT_ONCE = 200
_IS_EXPIRED = "expires < {now} AND attended_until < {now}"


class Batch(NamedTuple):
    position: int
    records: str


class Terms(NamedTuple):
    """How long a worker's attendance lasts, and how long a journal is kept."""

    attended_microseconds: int
    kept_microseconds: int


class New(NamedTuple):
    request: str
    messages: Sequence[Message]
    """Those of the request, for their images."""
    records: str | None
    """Any that it begins with."""
    terms: Terms


@dataclass(slots=True)
class State:
    is_cancelled: bool
    is_attended: bool
    """Whether a live worker runs it, or has it in line. Unlike a lease, this guarantees nothing."""
    batches: list[Batch] = field(default_factory=list)


class Found(NamedTuple):
    key: str
    request: str
    state: State | None
    """`None` if the turn has been erased."""
    attachments: Attachments


def find(transaction: Transaction, session: str, turn: str) -> Found | None:
    query = "SELECT key, request, images FROM journals WHERE session = ? AND turn = ?"
    if not (row := transaction.row(query, session, turn)):
        return None
    key, request, places = row
    # The files come first. If they have just been freed, the state then shows that the turn is erased.
    attachments = Attachments.read(transaction, places, {}) if places else Attachments()
    return Found(key, request, read(transaction, {key: 0}).get(key), attachments)


def create(transaction: Transaction, session: str, turn: str, new: New) -> Found | None:
    """Its creator is to attend it, unless another worker has just created it."""
    statement = (
        "INSERT INTO journals (key, session, turn, request, images, begun, created, attended_until, expires) "
        "VALUES (?, ?, ?, ?, ?, ?, {now}, {now} + ?, {now} + ?) ON CONFLICT DO NOTHING"
    )
    key, batches = secrets.token_hex(16), [Batch(0, new.records)] if new.records else []
    attachments = Attachments.of(new.messages)
    values = key, session, turn, new.request, attachments.column, len(batches)
    if not transaction.run(statement, *values, *new.terms):
        return find(transaction, session, turn)
    images.use(transaction, session, {turn: attachments})
    transaction.insert("records (journal, position, batch)", [(key, *batch) for batch in batches])
    return Found(key, new.request, State(is_cancelled=False, is_attended=False, batches=batches), attachments)


def unfinished(transaction: Transaction, session: str) -> list[str]:
    query = "SELECT turn FROM journals WHERE session = ? AND ended = 0 ORDER BY created"
    return transaction.column(query, session)


def read(transaction: Transaction, known: Mapping[str, int | None]) -> dict[str, State]:
    """Those that still exist, each with the records after so many that are known. `None` wants none."""
    query = (
        "SELECT key, cancelled, attended_until > {now}, "
        "(SELECT max(position) FROM records WHERE journal = key) "
        "FROM journals WHERE key {among} AND request IS NOT NULL"
    )
    states = {}
    for key, cancelled, is_attended, last in transaction.rows(query, list(known)):
        state = states[key] = State(bool(cancelled), bool(is_attended))
        if last is not None and (position := known[key]) is not None and last >= position:
            query = "SELECT position, batch FROM records WHERE journal = ? AND position >= ? ORDER BY 1"
            state.batches = [Batch(*row) for row in transaction.rows(query, key, position)]
    return states


def attend(transaction: Transaction, keys: list[str], terms: Terms) -> None:
    statement = (
        "UPDATE journals SET attended_until = {now} + ?, expires = {now} + ? WHERE key {among} AND ended = 0"
    )
    transaction.run(statement, *terms, keys)


def begin(transaction: Transaction, key: str) -> bool:
    """Return false if it was cancelled. A cancel that comes later waits for this transaction."""
    return transaction.run("UPDATE journals SET begun = 1 WHERE key = ? AND cancelled = 0", key) > 0


def append(transaction: Transaction, batches: Sequence[tuple[Lease, str, Batch]]) -> set[str]:
    """Return the tokens of the leases that are still held. The other batches are dropped."""
    held = leases.renew(transaction, [lease for lease, _, _ in batches])
    rows = [(key, *batch) for lease, key, batch in batches if lease.token in held]
    transaction.insert("records (journal, position, batch)", rows)
    return held


def end(transaction: Transaction, key: str, last: Batch, terms: Terms) -> None:
    statement = "UPDATE journals SET ended = 1, attended_until = 0, expires = {now} + ? WHERE key = ?"
    transaction.run(statement, terms.kept_microseconds, key)
    transaction.insert("records (journal, position, batch)", [(key, *last)])


def cancel(transaction: Transaction, key: str, ending: str, terms: Terms) -> None:
    """A turn that no worker has begun ends here. Any other is ended by whoever holds the lease."""
    if transaction.run("UPDATE journals SET cancelled = 1 WHERE key = ? AND ended = 0", key) and (
        transaction.row("SELECT 1 FROM journals WHERE key = ? AND begun = 0", key)
    ):
        end(transaction, key, Batch(0, ending), terms)


def erase(transaction: Transaction, session: str, turns: list[str]) -> None:
    """Their ids stay until they expire, so that a late retry cannot take an erased turn again."""
    theirs = "session = ? AND turn {among}"
    transaction.run(
        f"DELETE FROM records WHERE journal IN (SELECT key FROM journals WHERE {theirs})", session, turns
    )
    transaction.run(f"UPDATE journals SET request = NULL, images = NULL WHERE {theirs}", session, turns)
    forget_tool_runs(transaction, session, turns)


def expired(transaction: Transaction) -> list[Row]:
    """The keys of some of them, with their sessions, their turns and whether they have images."""
    query = f"SELECT key, session, turn, images IS NOT NULL FROM journals WHERE {_IS_EXPIRED} LIMIT ?"
    return transaction.rows(query, _PRUNED_AT_ONCE)


def prune(transaction: Transaction) -> None:
    in_history = "SELECT 1 FROM turns WHERE session = ? AND id = ?"
    digests = []
    for key, session, turn, has_images in expired(transaction):
        if transaction.run(f"DELETE FROM journals WHERE key = ? AND {_IS_EXPIRED}", key):
            forget_tool_runs(transaction, session, [key])
            if has_images and not transaction.row(in_history, session, turn):
                digests += images.end_uses(transaction, session, [turn])
    images.free(transaction, digests)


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


def forget_tool_results(transaction: Transaction, session: str, owner: str) -> None:
    """Once the history has them. If that is rewound, the text must go, but the calls must not run again."""
    transaction.run("UPDATE tool_runs SET result = NULL WHERE session = ? AND owner = ?", session, owner)


def forget_tool_runs(transaction: Transaction, session: str, owners: list[str]) -> None:
    transaction.run("DELETE FROM tool_runs WHERE session = ? AND owner {among}", session, owners)
