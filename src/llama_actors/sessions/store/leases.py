"""Who may change a session. Workers stand in line for it, and the first holds the lease.

Only a live worker renews its place, and whoever waits removes places that have expired. Every write checks
that the writer's place is still there, so a worker that was passed over can write nothing more.

A crash may undo the taking of a place, which only fences its owner. It must never undo a removal, which would
put someone ahead of the holder. So removals wait for the disk.
"""

from collections.abc import Collection
from dataclasses import dataclass

from llama_actors.errors import SessionConflict
from llama_actors.sessions.store.database import Transaction


@dataclass(frozen=True, slots=True)
class Lease:
    session: str
    token: str
    seconds: float

    @property
    def microseconds(self) -> int:
        return int(self.seconds * 1_000_000)


def lost() -> SessionConflict:
    return SessionConflict(
        "this worker lost its lease, because the session was deleted or another worker took it over, so "
        "nothing more was stored; look at the history and try again"
    )


def acquire(transaction: Transaction, lease: Lease) -> bool:
    """Take a place or keep it, and return whether it is the first. The session's row must be locked."""
    query = "SELECT token, place, expires < {now} FROM leases WHERE session = ? ORDER BY place"
    line = transaction.rows(query, lease.session)
    if any(is_expired and token != lease.token for token, _, is_expired in line):
        # Its holder may renew it first, so the line is read again.
        statement = "DELETE FROM leases WHERE session = ? AND token != ? AND expires < {now}"
        transaction.run(statement, lease.session, lease.token)
        transaction.wait_for_disk()
        line = transaction.rows(query, lease.session)
    transaction.run(
        "INSERT INTO leases (token, session, place, expires) VALUES (?, ?, ?, {now} + ?) "
        "ON CONFLICT (token) DO UPDATE SET expires = excluded.expires",
        lease.token,
        lease.session,
        line[-1][1] + 1 if line else 0,
        lease.microseconds,
    )
    return not line or line[0][0] == lease.token


def renew(transaction: Transaction, leases: Collection[Lease]) -> set[str]:
    """Return the tokens that are still held. They cannot be lost before the transaction ends."""
    tokens, microseconds = [lease.token for lease in leases], max(lease.microseconds for lease in leases)
    statement = "UPDATE leases SET expires = {now} + ? WHERE token {among}"
    if transaction.run(statement, microseconds, tokens) == len(tokens):
        return set(tokens)
    return set(transaction.column("SELECT token FROM leases WHERE token {among}", tokens))


def fence(transaction: Transaction, lease: Lease) -> None:
    if not renew(transaction, [lease]):
        raise lost()


def release(transaction: Transaction, lease: Lease) -> bool:
    """Return whether it was still held."""
    return transaction.run("DELETE FROM leases WHERE token = ?", lease.token) > 0
