"""What a store needs of a database, and the tables that it keeps there.

Statements are written once, with `?` for values. Where the databases differ they have a `{placeholder}`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from time import monotonic
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import anyio
from anyio import to_thread

from llama_actors.errors import StoreError

Result = TypeVar("Result")
Row: TypeAlias = tuple[Any, ...]
Work: TypeAlias = Callable[["Transaction"], Result]
Mode: TypeAlias = Literal["read", "lease", "write", "erase"]
"""A write is on disk before it returns, and happens once. An erasure also wipes what it deletes, where that
is possible. Work on a lease does not wait for the disk, so a crash may undo it, and it may be repeated."""

SCHEMA_VERSION = 2
_ROWS_IN_ONE_INSERT = 100

# Times are microseconds since 1970, by the database's clock.
SCHEMA = (
    """CREATE TABLE sessions (
        number {serial},
        id {text} NOT NULL UNIQUE,
        name {text} NOT NULL UNIQUE,
        created BIGINT NOT NULL,
        updated BIGINT NOT NULL,
        turns BIGINT NOT NULL,
        revision BIGINT NOT NULL DEFAULT 0,         -- Rises with each change of the history.
        erased_revision BIGINT NOT NULL DEFAULT 0,  -- The last change that did more than add turns.
        first_turn BIGINT NOT NULL,                 -- Where the last prompt began, and for what context size.
        context_size BIGINT NOT NULL,
        metadata TEXT NOT NULL,
        system TEXT NOT NULL
    )""",
    "CREATE INDEX sessions_by_time ON sessions (updated, number, name)",
    """CREATE TABLE turns (
        session {text} NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
        position BIGINT NOT NULL,
        id {text} NOT NULL,
        created BIGINT NOT NULL,
        finish_reason TEXT,
        messages TEXT NOT NULL,                     -- A JSON array of OpenAI-style messages.
        images TEXT,                                -- A JSON array of any images' places and digests.
        PRIMARY KEY (session, position),
        UNIQUE (session, id)
    )""",
    """CREATE TABLE leases (
        token {text} PRIMARY KEY,
        session {text} NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
        place BIGINT NOT NULL,                      -- The lowest holds the lease, and the others wait for it.
        expires BIGINT NOT NULL
    )""",
    "CREATE INDEX leases_by_session ON leases (session)",
    """CREATE TABLE journals (
        key {text} PRIMARY KEY,
        session {text} NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
        turn {text} NOT NULL,
        created BIGINT NOT NULL,
        expires BIGINT NOT NULL,
        attended_until BIGINT NOT NULL,             -- Renewed by a worker that runs it, or has it in line.
        begun INTEGER NOT NULL DEFAULT 0,
        cancelled INTEGER NOT NULL DEFAULT 0,
        ended INTEGER NOT NULL DEFAULT 0,
        request TEXT,                               -- NULL once the turn has been erased.
        images TEXT,                                -- Those of the request, as in turns.
        UNIQUE (session, turn)
    )""",
    "CREATE INDEX journals_by_expiry ON journals (expires)",
    "CREATE INDEX unfinished_journals ON journals (session) WHERE ended = 0",
    """CREATE TABLE records (
        journal {text} NOT NULL REFERENCES journals (key) ON DELETE CASCADE,
        position BIGINT NOT NULL,                   -- Of the first in the batch.
        batch TEXT NOT NULL,
        PRIMARY KEY (journal, position)
    )""",
    """CREATE TABLE tool_runs (
        session {text} NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
        owner {text} NOT NULL,                      -- A journal's key, or the turn that left a call pending.
        call {text} NOT NULL,
        result TEXT,                                -- NULL if it began, and its outcome is unknown.
        PRIMARY KEY (session, owner, call)
    )""",
    "CREATE TABLE images (digest {text} PRIMARY KEY, data {bytes} NOT NULL)",
    """CREATE TABLE image_uses (
        session {text} NOT NULL,                    -- No cascade, which would not say what to free.
        turn {text} NOT NULL,                       -- The id of a turn, of a journal's turn, or of both.
        digest {text} NOT NULL REFERENCES images (digest),
        PRIMARY KEY (session, turn, digest)
    )""",
    "CREATE INDEX image_uses_by_digest ON image_uses (digest)",
    # The server's, for OpenAI's Responses API.
    """CREATE TABLE responses (
        id {text} PRIMARY KEY,
        previous {text},                            -- The response that it follows.
        expires BIGINT NOT NULL,
        ended INTEGER NOT NULL,
        messages TEXT,                              -- What it adds to its conversation, if it was answered.
        record TEXT NOT NULL
    )""",
    "CREATE INDEX responses_by_expiry ON responses (expires)",
)


class Transaction(ABC):
    placeholders: ClassVar[Mapping[str, str]]
    """`now` is the time, and `among` tests against a list of texts. After a SELECT, `lock` keeps other
    writers from its rows, and `keep` only keeps them from being deleted."""

    @abstractmethod
    def rows(self, statement: str, *values: object) -> list[Row]: ...

    @abstractmethod
    def run(self, statement: str, *values: object) -> int:
        """Return how many rows it changed."""

    @abstractmethod
    def wait_for_disk(self) -> None:
        """Keep a crash that other workers survive from undoing this work on a lease."""

    def row(self, statement: str, *values: object) -> Row | None:
        return next(iter(self.rows(statement, *values)), None)

    def column(self, statement: str, *values: object) -> list[Any]:
        return [value for (value,) in self.rows(statement, *values)]

    def insert(self, table_and_columns: str, rows: Iterable[Sequence[object]]) -> None:
        remaining = iter(rows)
        while batch := list(islice(remaining, _ROWS_IN_ONE_INSERT)):
            values = ", ".join([f"({', '.join('?' * len(batch[0]))})"] * len(batch))
            self.run(f"INSERT INTO {table_and_columns} VALUES {values}", *chain.from_iterable(batch))


class Database(ABC):
    """Every method but `run` blocks, and each raises `StoreError` if the database cannot be used."""

    def __init__(self, name: str, threads: int) -> None:
        self.name = name
        self.threads = anyio.CapacityLimiter(threads)
        self._urgent_thread = anyio.CapacityLimiter(1)

    @abstractmethod
    def open(self) -> None:
        """Create or migrate the tables, if need be."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def transact(self, work: Work[Result], mode: Mode, asked_at: float) -> Result:
        """`work` may be run more than once, so it must change nothing but the database."""

    async def run(self, work: Work[Result], mode: Mode = "read", *, urgent: bool = False) -> Result:
        """Run one transaction in a thread. Urgent ones pass the queue, and run one at a time."""
        limiter = self._urgent_thread if urgent else self.threads
        return await to_thread.run_sync(self.transact, work, mode, monotonic(), limiter=limiter)

    def check_version(self, version: int) -> None:
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"the store {self.name} has schema version {version}, newer than the {SCHEMA_VERSION} "
                "that this release reads; upgrade llama_actors"
            )
