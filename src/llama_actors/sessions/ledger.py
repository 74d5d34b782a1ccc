"""Keeps a tool from running twice. A call is noted in the store before it runs, and again with its result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import anyio

from llama_actors.messages import ToolCall
from llama_actors.sessions.actor import OpenSession
from llama_actors.sessions.journal import Journal
from llama_actors.sessions.store import journals, leases
from llama_actors.sessions.store.database import Transaction

OUTCOME_UNKNOWN = (
    "Error: this call began, but its outcome is unknown. It may have taken effect. "
    "Do not repeat it without checking."
)


async def earlier_result(session: OpenSession, owner: str, call: ToolCall) -> str | None:
    """`None` if it has never begun."""
    read = partial(journals.tool_run, session=session.lease.session, owner=owner, call=call.id)
    has_begun, result = await session.home.store.database.run(read)
    return OUTCOME_UNKNOWN if has_begun and result is None else result


@dataclass(frozen=True, slots=True)
class StoredLedger:
    session: OpenSession
    journal: Journal
    """Of the turn that runs the calls."""
    owner: str

    async def run_once(self, call: ToolCall, run: Callable[[], Awaitable[str]], idempotent: bool) -> str:
        def note_start(transaction: Transaction) -> bool:
            """Another worker's cancel may have returned since the last poll."""
            leases.fence(transaction, self.session.lease)  # Locked before the journal, as when a turn ends.
            if may_run := journals.begin(transaction, self.journal.key):
                note(transaction, result=None)
            return may_run

        home = self.session.home
        note = partial(journals.note_tool_run, lease=self.session.lease, owner=self.owner, call=call.id)
        earlier = await earlier_result(self.session, self.owner, call)
        if earlier is not None and not (idempotent and earlier is OUTCOME_UNKNOWN):
            return earlier
        await home.journals.store_all(self.journal)  # Or the call might be generated again, under a new id.
        if not await home.store.database.run(note_start, "write"):
            assert self.journal.runner
            self.journal.runner.cancel()
            await anyio.sleep_forever()
        result = await run()
        with anyio.CancelScope(shield=True):
            await home.store.database.run(partial(note, result=result), "write")
        return result
