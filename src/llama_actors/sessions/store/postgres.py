"""The store's database for many machines. It runs psycopg in threads, which suits asyncio and trio alike."""

import secrets
import time
from collections import deque
from contextlib import suppress
from typing import Any, ClassVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from llama_actors.errors import StoreError
from llama_actors.sessions.store.address import PostgresUrl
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

MOST_CONNECTIONS = 8
RECONNECT_PATIENCE_SECONDS = 10
_RETRY_SECONDS = 0.1
_OPENING_LOCK = int.from_bytes(b"LLAC")
_RECEIPT_SECONDS = 24 * 3600

_DEFAULTS: dict[str, Any] = {
    "fallback_application_name": "llama_actors",
    "connect_timeout": "5",
    # Without these, a connection to a machine that has vanished would hang for hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_BEGIN: dict[Mode, str] = {
    "read": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "lease": "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = off",
    "write": "BEGIN ISOLATION LEVEL READ COMMITTED",
    "erase": "BEGIN ISOLATION LEVEL READ COMMITTED",
}
_OWN_TABLES = (
    "CREATE TABLE receipts (id {text} PRIMARY KEY, created BIGINT NOT NULL)",
    f"CREATE TABLE schema_version AS SELECT {SCHEMA_VERSION} AS version",
)


class _Transaction(Transaction):
    placeholders: ClassVar = {
        "now": "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
        "lock": "FOR NO KEY UPDATE",
        "keep": "FOR KEY SHARE",
        "among": "= ANY(?)",
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "text": 'TEXT COLLATE "C"',
        "bytes": "BYTEA",
    }

    def __init__(self, connection: psycopg.Connection) -> None:
        self._connection = connection

    def rows(self, statement: str, *values: object) -> list[Row]:
        return [tuple(map(_unescaped, row)) for row in self._execute(statement, values)]

    def run(self, statement: str, *values: object) -> int:
        return self._execute(statement, values).rowcount

    def wait_for_disk(self) -> None:
        self._connection.execute("SET LOCAL synchronous_commit TO DEFAULT")

    def _execute(self, statement: str, values: Row) -> psycopg.Cursor:
        query = statement.format_map(self.placeholders).replace("?", "%s")
        return self._connection.execute(query, [_escaped(value) for value in values])


def _escaped(value: object) -> object:
    """PostgreSQL's text cannot hold NUL. This spelling of it keeps the order of texts, and their prefixes."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("\1", "\1\2").replace("\0", "\1\1") if isinstance(value, str) else value


def _unescaped(value: object) -> object:
    return value.replace("\1\1", "\0").replace("\1\2", "\1") if isinstance(value, str) else value


class Postgres(Database):
    """A transaction whose connection drops is tried again on a new one.

    If it drops during COMMIT, the work may have been done. So each write inserts a receipt, which tells the
    next try. Receipts that have served are deleted by a later write.
    """

    def __init__(self, url: PostgresUrl, lease_seconds: float) -> None:
        settings = _settings_of(url)
        user, host, port, database = (settings.get(key, "") for key in ("user", "host", "port", "dbname"))
        name = f"postgresql://{user and f'{user}@'}{host}{port and f':{port}'}/{database}"
        super().__init__(name, MOST_CONNECTIONS - 1)
        self._parameters: dict[str, Any] = _DEFAULTS | settings | {"client_encoding": "utf8"}
        # The server ends the transaction of a worker that has frozen, and others wait long enough for that.
        milliseconds = int(lease_seconds * 1000)
        self._settings = (
            f"SET LOCAL search_path = llama_actors; SET LOCAL lock_timeout = {milliseconds + 5000}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {max(milliseconds, 1000)}"
        )
        self._idle = deque[psycopg.Connection]()
        self._spent_receipts = deque[str]()
        self._is_open = False
        self._has_connected = False
        """Until then nothing is tried again, so that a wrong address or password is reported at once."""

    def open(self) -> None:
        def prepare(transaction: Transaction) -> None:
            transaction.run(f"SELECT pg_advisory_xact_lock({_OPENING_LOCK})")
            tables = transaction.column("SELECT tablename FROM pg_tables WHERE schemaname = 'llama_actors'")
            if "schema_version" in tables:
                self.check_version(*transaction.column("SELECT version FROM schema_version"))
                cutoff = _RECEIPT_SECONDS * 1_000_000  # These are from workers that were killed.
                transaction.run("DELETE FROM receipts WHERE created < {now} - ?", cutoff)
                return
            if tables:
                raise StoreError(f"the schema llama_actors in {self.name} holds another program's tables")
            # IF NOT EXISTS would need the right to create schemas, even where there is one.
            if not transaction.row("SELECT 1 FROM pg_namespace WHERE nspname = 'llama_actors'"):
                transaction.run("CREATE SCHEMA llama_actors")
            for statement in (*SCHEMA, *_OWN_TABLES):
                transaction.run(statement)

        self.transact(prepare, "lease", asked_at=time.monotonic())
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        for connection in _taken(self._idle):
            with connection, suppress(psycopg.Error):
                if receipts := _taken(self._spent_receipts):
                    connection.execute("DELETE FROM llama_actors.receipts WHERE id = ANY(%s)", [receipts])

    def transact(self, work: Work[Result], mode: Mode, asked_at: float) -> Result:
        receipt = secrets.token_hex(16) if mode in ("write", "erase") else None
        outcomes: list[Result] = []
        while True:
            connection, was_idle = None, False
            try:
                with suppress(IndexError):
                    connection, was_idle = self._idle.pop(), True
                connection = connection or self._connect()
                self._has_connected = True
                self._try(connection, work, mode, receipt, outcomes)
                return outcomes[-1]
            except psycopg.Error as error:
                is_lost = connection is None or connection.closed
                is_passing = self._has_connected and (is_lost or isinstance(error, errors.DeadlockDetected))
                cause = " ".join(str(error).split())
            finally:
                if connection:
                    self._put_back(connection)
            if is_lost and was_idle:
                continue  # It may have been dropped long ago.
            if not is_passing or time.monotonic() > asked_at + RECONNECT_PATIENCE_SECONDS:
                # Outside the handler, so that it keeps no hold of psycopg's error, which has the password.
                doubt = "; the last change may or may not have been stored" if receipt and outcomes else ""
                raise StoreError(f"cannot use the store {self.name}: {cause}{doubt}")
            time.sleep(_RETRY_SECONDS)

    def _connect(self) -> psycopg.Connection:
        """No statement is prepared, and no setting outlasts a transaction, so a pooler may stand between."""
        return psycopg.connect(**self._parameters, autocommit=True, prepare_threshold=None)

    def _try(
        self,
        connection: psycopg.Connection,
        work: Work[Result],
        mode: Mode,
        receipt: str | None,
        outcomes: list[Result],
    ) -> None:
        """An outcome is noted before the commit, so the last is the one that a receipt stands for."""
        connection.execute(f"{_BEGIN[mode]}; {self._settings}")
        transaction = _Transaction(connection)
        insert = (
            "WITH spent AS (DELETE FROM receipts WHERE id {among}) "
            "INSERT INTO receipts VALUES (?, {now}) ON CONFLICT DO NOTHING"
        )
        if not receipt or transaction.run(insert, _taken(self._spent_receipts), receipt):
            outcomes.append(work(transaction))
        connection.execute("COMMIT")
        if receipt:
            self._spent_receipts.append(receipt)

    def _put_back(self, connection: psycopg.Connection) -> None:
        with suppress(psycopg.Error):
            connection.rollback()
        if self._is_open and connection.info.transaction_status == TransactionStatus.IDLE:
            self._idle.append(connection)
        else:
            connection.close()


def _settings_of(url: PostgresUrl) -> dict[str, Any]:
    with suppress(psycopg.Error, UnicodeError):  # Its message may quote the password.
        settings = conninfo_to_dict(url.text)
        if not str(settings.get("port", "")).strip("0123456789,"):  # With no @host, the password is there.
            return settings
    raise StoreError(
        "the store's URL is not valid; write it as postgresql://user:password@host:port/database?key=value, "
        "with libpq's keys, and percent-encode any % or & inside a part"
    )


def _taken(items: deque[Result]) -> list[Result]:
    """Other threads may be taking them too."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(items.pop())
    return taken
