"""Keeps responses, in memory or beside sessions in a database. Their JSON means nothing here."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, NamedTuple, TypeAlias

from msgspec import Meta

from llama_actors.errors import Overloaded
from llama_actors.sessions.store import Store, open_store
from llama_actors.sessions.store.address import parse_address
from llama_actors.sessions.store.database import Transaction
from llama_actors.validation import StrPath, converted

SESSION_PREFIX = "responses/"
"""A background response has a session, under this and its id, until it ends."""

_DAY_MICROSECONDS = 24 * 3600 * 10**6
_KEPT_MICROSECONDS = 30 * _DAY_MICROSECONDS
_IS_KEPT = "id = ? AND expires >= {now}"
_PRUNED_AT_ONCE = 16
_BOOKKEEPING_BYTES = 512


class Row(NamedTuple):
    id: str
    previous: str | None
    ended: bool
    messages: str | None
    """What it adds to its conversation. Only one that has some can be followed."""
    record: str


class ResponseStore:
    """Where a server keeps the Responses API's responses. This one has them in memory.

    Past `memory_bytes`, those that were used longest ago are dropped. See also `open_response_store`.
    """

    def __init__(self, memory_bytes: int = 64 << 20) -> None:
        self._rows: Rows = _InMemory(converted("memory_bytes", memory_bytes, Annotated[int, Meta(ge=0)]))


@asynccontextmanager
async def open_response_store(store: StrPath) -> AsyncIterator[ResponseStore]:
    """Keep responses in a SQLite file or at a `postgresql://` URL, for 30 days after they were last followed.

    Give the models the same `store`, so that any worker can read, cancel or carry on a background response.

    Example:
        async with open_response_store("chats.db") as responses:
            app = create_app(models, responses=responses)
    """
    async with open_store(parse_address(store)) as opened:
        responses = ResponseStore()
        responses._rows = _InDatabase(opened)
        yield responses


def rows_of(store: ResponseStore) -> "Rows":
    return store._rows


class _InMemory:
    outlive_server = False

    def __init__(self, memory_bytes: int) -> None:
        self._room = memory_bytes
        self._rows = OrderedDict[str, Row]()

    async def add(self, row: Row) -> None:
        """One that has not ended cannot be dropped, so only the first of them may go past the budget."""
        if self._room < 0 and not row.ended:
            raise Overloaded("the responses that are under way have filled the memory for responses")
        self._put(row)

    async def finish(self, row: Row) -> None:
        """Unless it has been deleted, or finished by another worker."""
        if (old := self._rows.get(row.id)) and not old.ended:
            self._put(row)

    async def get(self, id: str) -> str | None:
        return row.record if (row := self._touch(id)) else None

    async def conversation(self, id: str) -> list[str] | None:
        """The messages of this response and of all before it, oldest first. `None` if any are missing."""
        return _walk(id, lambda id: (row.previous, row.messages) if (row := self._touch(id)) else None)

    async def delete(self, id: str) -> None:
        self._remove(id)

    def _touch(self, id: str) -> Row | None:
        if id in self._rows:
            self._rows.move_to_end(id)
        return self._rows.get(id)

    def _put(self, row: Row) -> None:
        self._remove(row.id)
        self._rows[row.id] = row
        self._room -= _size(row)
        while self._room < 0 and (oldest := next((each for each in self._rows.values() if each.ended), None)):
            self._remove(oldest.id)

    def _remove(self, id: str) -> None:
        if row := self._rows.pop(id, None):
            self._room += _size(row)


class _InDatabase:
    outlive_server = True

    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database

    async def add(self, row: Row) -> None:
        def write(transaction: Transaction) -> list[str]:
            transaction.run(
                "INSERT INTO responses (id, previous, ended, messages, record, expires) "
                "VALUES (?, ?, ?, ?, ?, {now} + ?)",
                *(row.id, row.previous, int(row.ended), row.messages, row.record, _KEPT_MICROSECONDS),
            )
            query = "SELECT id FROM responses WHERE expires < {now} LIMIT ?"
            if expired := transaction.column(query, _PRUNED_AT_ONCE):
                transaction.run("DELETE FROM responses WHERE id {among}", expired)
            return expired

        for id in await self._database.run(write, "write"):
            await self._store.delete(SESSION_PREFIX + id)

    async def finish(self, row: Row) -> None:
        statement = "UPDATE responses SET ended = 1, messages = ?, record = ? WHERE id = ? AND ended = 0"
        await self._database.run(lambda each: each.run(statement, row.messages, row.record, row.id), "write")

    async def get(self, id: str) -> str | None:
        query = f"SELECT record FROM responses WHERE {_IS_KEPT}"
        return next(iter(await self._database.run(lambda transaction: transaction.column(query, id))), None)

    async def conversation(self, id: str) -> list[str] | None:
        def read(transaction: Transaction) -> tuple[list[str] | None, list[str]]:
            def look_up(id: str) -> tuple[str | None, str | None] | None:
                query = f"SELECT previous, messages, expires - {{now}} FROM responses WHERE {_IS_KEPT}"
                if (row := transaction.row(query, id)) and row[2] < _KEPT_MICROSECONDS - _DAY_MICROSECONDS:
                    aging.append(id)
                return (row[0], row[1]) if row else None

            aging: list[str] = []
            return _walk(id, look_up), aging

        messages, aging = await self._database.run(read)
        if messages and aging:  # A conversation that goes on must not lose its beginning.
            statement = "UPDATE responses SET expires = {now} + ? WHERE id {among}"
            await self._database.run(lambda each: each.run(statement, _KEPT_MICROSECONDS, aging), "write")
        return messages

    async def delete(self, id: str) -> None:
        await self._store.delete(SESSION_PREFIX + id)  # First, since only the response leads to it.
        statement = "DELETE FROM responses WHERE id = ?"
        await self._database.run(lambda transaction: transaction.run(statement, id), "erase")


Rows: TypeAlias = _InMemory | _InDatabase


def _walk(last: str, look_up: Callable[[str], tuple[str | None, str | None] | None]) -> list[str] | None:
    found = []
    id: str | None = last
    while id:
        id, messages = look_up(id) or (None, None)
        if messages is None:
            return None
        found.append(messages)
    return found[::-1]


def _size(row: Row) -> int:
    """The JSON is ASCII."""
    return len(row.record) + len(row.messages or "") + _BOOKKEEPING_BYTES
