"""Keeps a tool from running twice. A call is noted in the store before it runs, and again with its result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import anyio

from llama_actors.messages import ToolCall
from llama_actors.sessions.store import journals
from llama_actors.sessions.store.database import Database
from llama_actors.sessions.store.leases import Lease

OUTCOME_UNKNOWN = (
    "Error: this call began but was interrupted, so its outcome is unknown. It may have taken effect. "
    "Do not repeat it without checking."
)


@dataclass(frozen=True, slots=True)
class StoredLedger:
    database: Database
    lease: Lease
    owner: str
    store_calls: Callable[[], Awaitable[None]]
    """A call that was not stored would be generated again, under another id."""

    async def earlier_result(self, call: ToolCall) -> str | None:
        """`None` if it has never begun."""
        read = partial(journals.tool_run, session=self.lease.session, owner=self.owner, call=call.id)
        has_begun, result = await self.database.run(read)
        return OUTCOME_UNKNOWN if has_begun and result is None else result

    async def run_once(self, call: ToolCall, run: Callable[[], Awaitable[str]], idempotent: bool) -> str:
        earlier = await self.earlier_result(call)
        if earlier is not None and not (idempotent and earlier is OUTCOME_UNKNOWN):
            return earlier
        await self.store_calls()
        await self._note(call, None)
        result = await run()
        with anyio.CancelScope(shield=True):
            await self._note(call, result)
        return result

    async def _note(self, call: ToolCall, result: str | None) -> None:
        note = partial(
            journals.note_tool_run, lease=self.lease, owner=self.owner, call=call.id, result=result
        )
        await self.database.run(note, "write")
