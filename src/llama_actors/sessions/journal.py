"""This worker's copies of started turns' journals, kept in step with the store in both directions.

A record counts only once it is stored, so no reader sees what a crash could take back. All the turns that
run here share each commit, and all those that are followed from here share each poll.
"""

import json
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import anyio
import msgspec
from msgspec import Struct

from llama_actors.actors.tasks import Signal
from llama_actors.encoding import as_builtin
from llama_actors.errors import ActorCrashed, ActorStopped, ContextOverflow, LlamaError, StoreError, afresh
from llama_actors.generation.journal import Emitted, Record
from llama_actors.generation.request import Request
from llama_actors.log import Logger
from llama_actors.messages import Message
from llama_actors.replies import Part, Reply
from llama_actors.sessions.store import Store, journals, leases
from llama_actors.sessions.store.database import Transaction
from llama_actors.sessions.store.journals import Batch, Found, State, Terms
from llama_actors.sessions.store.leases import Lease
from llama_actors.validation import RequestTooLarge

log = Logger("llama_actors.session")

POLL_SECONDS = 0.1
_COMMIT_PAUSES, _POLL_PAUSES = (0.02, 0.1), (POLL_SECONDS, 0.5)
_SHARE_OF_TIME = 0.01
"""Between their shortest and longest pauses, commits and polls each take this much."""
RENEWALS_IN_A_LEASE = 3
_LONGEST_PRUNE_SECONDS = 60


class Asked(Struct, frozen=True, kw_only=True):
    """A started turn's request, without the code that it may need."""

    messages: list[Message] = []
    decisions: dict[str, bool | str] = {}
    options: dict[str, Any] = {}
    needs: list[str] = []
    """The options that are code, which each worker has to be given."""
    model: str = ""
    """Its tokens mean nothing to any other."""


class Failure(Struct, frozen=True):
    """The error that ended a turn, as it is stored for other readers."""

    kind: str
    message: str
    overflow: tuple[int, int, bool] | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, ContextOverflow):
            return cls("ContextOverflow", str(error), (error.prompt_tokens, error.context_size, error.exact))
        return cls(type(error).__name__, str(error))

    def as_error(self) -> Exception:
        if self.overflow:
            return ContextOverflow(*self.overflow[:2], exact=self.overflow[2])
        ours = [kind for kind in LlamaError.__subclasses__() if kind.__module__ == LlamaError.__module__]
        kinds: list[type[Exception]] = [ValueError, TypeError, RequestTooLarge, *ours]
        for kind in kinds:
            if kind.__name__ == self.kind:
                return kind(self.message)
        return ActorCrashed(f"the turn failed with {self.kind}: {self.message}")


class Ended(Struct, tag="ended", omit_defaults=True):
    """A journal's last entry."""

    reply: Reply
    """It is stored without its value, which readers on other workers parse for themselves."""
    has_value: bool = False
    failure: Failure | None = None


Entry: TypeAlias = Record | Ended


def encode(value: object) -> str:
    """Python's own JSON, because a logprob or a bias may be infinite."""
    return json.dumps(msgspec.to_builtins(value, enc_hook=as_builtin), separators=(",", ":"))


def decode(text: str, kind: Any) -> Any:
    try:
        return msgspec.convert(json.loads(text), kind)
    except ValueError as error:
        raise _damaged(error) from None


def encode_request(asked: Asked) -> str:
    """Its images are stored apart."""
    texts = [replace(message, images=()) if message.images else message for message in asked.messages]
    return encode(msgspec.structs.replace(asked, messages=texts))


def _decode_request(found: Found) -> Asked:
    asked: Asked = decode(found.request, Asked)
    try:
        return msgspec.structs.replace(asked, messages=found.attachments.put_in(asked.messages))
    except ValueError as error:
        raise _damaged(error) from None


def _damaged(error: ValueError) -> StoreError:
    return StoreError(f"a started turn's journal is damaged: {error}")


class Journal:
    """What is stored of one started turn, as far as this worker has read it."""

    def __init__(self, key: str, turn: str, asked: Asked) -> None:
        self.key = key
        self.turn = turn
        self.asked = asked
        self.records: list[Record] = []
        self.events: list[Part] = []
        self.ended: Ended | None = None
        self.error: Exception | None = None
        """Why the turn failed, or else why this copy goes no further."""
        self.is_cancelled = False
        self.changed = Signal()
        self.runner: Request | None = None
        """The request that runs the turn here, or that waits for the lease in order to."""
        self.lease: Lease | None = None
        """Set while it runs here."""
        self.is_attended = False
        """By any worker, when the store was last asked."""
        self.attended_at = time.monotonic()

    @property
    def is_over(self) -> bool:
        return bool(self.ended or self.error)

    def extend(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(entry, Ended):
                self.ended = entry
                if entry.failure and not self.error:
                    self.error = entry.failure.as_error()
                    if isinstance(self.error, LlamaError):
                        self.error.reply, self.error.request_id = entry.reply, entry.reply.request_id
            else:
                self.records.append(entry)
                if isinstance(entry, Emitted):
                    self.events.append(entry.part)
        self.changed.notify()

    def catch_up(self, state: State) -> None:
        self.is_cancelled |= state.is_cancelled
        self.is_attended = state.is_attended
        for batch in () if self.lease else state.batches:
            if batch.position == len(self.records) and not self.is_over:
                self.extend(decode(batch.records, list[Entry]))
        if self.runner and (self.ended or (self.is_cancelled and self.lease)):
            self.runner.cancel()

    def give_up(self, error: Exception) -> None:
        """The turn stays in the store as it is, for any worker to carry on."""
        if not self.is_over:
            self.error = error
            self.changed.notify()
            if self.runner and isinstance(error, LlamaError):
                self.runner.interrupt(error)


class Journals:
    """A model's open journals, with the tasks that write, follow and prune them."""

    def __init__(self, store: Store, *, keep_seconds: float, lease_seconds: float) -> None:
        self.terms = Terms(int(lease_seconds * 1_000_000), int(keep_seconds * 1_000_000))
        self._keep_seconds = keep_seconds
        self._database = store.database
        self._lease_seconds = lease_seconds
        self._open = WeakValueDictionary[str, Journal]()
        self._standing_by: dict[Journal, Callable[[], None]] = {}
        self._unwritten: dict[Journal, list[Record]] = {}
        self._writing = anyio.Lock(fast_acquire=True)
        self._has_opened, self._has_recorded = Signal(), Signal()

    def open(self, turn: str, found: Found) -> Journal:
        """Readers of one turn share one copy."""
        assert found.state
        journal = self._open.get(found.key)
        if not journal or journal.is_over:
            journal = self._open[found.key] = Journal(found.key, turn, _decode_request(found))
            self._has_opened.notify()
        journal.catch_up(found.state)
        return journal

    def stand_by(self, journal: Journal, take_over: Callable[[], None]) -> None:
        """Follow it even with no reader, and call this if its worker goes."""
        self._standing_by[journal] = take_over

    async def begin(self, journal: Journal, lease: Lease) -> None:
        """Read what earlier workers wrote. Unless that ends the turn, it now runs here."""
        known = {journal.key: len(journal.records)}

        def work(transaction: Transaction) -> dict[str, State]:
            journals.begin(transaction, journal.key)
            journals.attend(transaction, [journal.key], self.terms)
            return journals.read(transaction, known)

        self._apply(journal, (await self._database.run(work, "lease")).get(journal.key))
        journal.lease = None if journal.is_over else lease

    async def leave(self, journal: Journal) -> None:
        """This worker runs it no more. If it has not ended, others need not wait to take it over."""
        await self.flush()  # The session's next turn has the same lease.
        journal.runner = journal.lease = None
        if not journal.ended:
            leave = partial(journals.attend, keys=[journal.key], terms=Terms(0, self.terms.kept_microseconds))
            with anyio.CancelScope(shield=True), suppress(StoreError):
                await self._database.run(leave, "lease")

    def record(self, journal: Journal, record: Record) -> None:
        if not journal.is_over:
            self._unwritten.setdefault(journal, []).append(record)
            self._has_recorded.notify()

    async def flush(self) -> None:
        """Return once all that has been recorded is stored, or its journal has given up."""
        with anyio.CancelScope(shield=True):
            async with self._writing:
                unwritten, self._unwritten = self._unwritten, {}
                batches = {
                    journal: (journal.lease, journal.key, Batch(len(journal.records), encode(records)))
                    for journal, records in unwritten.items()
                    if journal.lease and not journal.is_over
                }
                held, failure = set[str](), StoreError()
                try:
                    if batches:
                        append = partial(journals.append, batches=list(batches.values()))
                        held, failure = await self._database.run(append, "write", urgent=True), leases.lost()
                except StoreError as error:
                    failure = error
                for journal, (lease, _, _) in batches.items():
                    if lease.token in held:
                        journal.extend(unwritten[journal])
                    else:
                        journal.give_up(afresh(failure))

    async def store_all(self, journal: Journal) -> None:
        await self.flush()
        if journal.error:
            raise journal.error

    def ending(self, journal: Journal, ended: Ended) -> Callable[[Transaction], None]:
        """Return the work that ends the turn. The transaction that runs it must check the lease."""
        stored = Ended(replace(ended.reply, value=None), ended.has_value, ended.failure)
        last = Batch(len(journal.records), encode([stored]))
        return partial(journals.end, key=journal.key, last=last, terms=self.terms)

    async def cancel(self, journal: Journal) -> None:
        ending, known = encode([Ended(Reply(finish_reason="cancelled"))]), {journal.key: len(journal.records)}

        def work(transaction: Transaction) -> dict[str, State]:
            journals.cancel(transaction, journal.key, ending, self.terms)
            return journals.read(transaction, known)

        self._apply(journal, (await self._database.run(work, "write")).get(journal.key))

    def stop(self, reason: ActorStopped) -> None:
        """Those that run here are for their own requests to stop, since they may be committing."""
        for journal in list(self._open.values()):
            if not journal.runner:
                journal.give_up(afresh(reason))

    # Each of these is a task that lasts as long as the model.

    async def keep_writing(self) -> None:
        while True:
            while not self._unwritten:
                await self._has_recorded.wait()
            await _then_pause(self.flush, *_COMMIT_PAUSES)

    async def keep_following(self) -> None:
        while True:
            while not self._open:
                await self._has_opened.wait()
            await _then_pause(self._poll, *_POLL_PAUSES)

    async def keep_attending(self) -> None:
        while True:
            await anyio.sleep(self._lease_seconds / RENEWALS_IN_A_LEASE)
            if keys := [key for key, journal in self._open.items() if journal.runner]:
                with suppress(StoreError):  # The leases' renewal fails too, and says so.
                    attend = partial(journals.attend, keys=keys, terms=self.terms)
                    await self._database.run(attend, "lease", urgent=True)

    async def keep_pruning(self) -> None:
        while True:
            try:
                while await self._database.run(journals.expired):
                    await self._database.run(journals.prune, "write")
            except StoreError as error:
                log.warning("journals not pruned", reason=str(error))
            await anyio.sleep(min(self._keep_seconds, _LONGEST_PRUNE_SECONDS))

    async def _poll(self) -> None:
        for journal in list(self._open.values()):
            if journal.is_over:
                del self._open[journal.key]
        self._standing_by = {each: call for each, call in self._standing_by.items() if not each.is_over}
        followed = list(self._open.values())
        known = {each.key: None if each.lease else len(each.records) for each in followed}
        try:
            states = await self._database.run(partial(journals.read, known=known)) if known else {}
            for journal in followed:
                self._apply(journal, states.get(journal.key))
        except StoreError as error:
            for journal in followed:
                if not journal.runner:  # One that has a runner finds out for itself.
                    journal.give_up(afresh(error))

    def _apply(self, journal: Journal, state: State | None) -> None:
        if state is None:
            if not journal.lease:  # Its next write will fail.
                journal.give_up(ActorStopped(f"turn {journal.turn!r} was erased, or its session deleted"))
            return
        try:
            journal.catch_up(state)
        except StoreError as error:
            journal.give_up(error)
        if not state.is_attended and (take_over := self._standing_by.pop(journal, None)):
            take_over()
        if journal.runner or state.is_attended:
            journal.attended_at = time.monotonic()
        elif time.monotonic() - journal.attended_at > self._lease_seconds:
            needs = "".join(f", and its {option}" for option in journal.asked.needs)
            journal.give_up(
                ActorStopped(
                    f"no worker is running turn {journal.turn!r}, and this one cannot; to carry it on, call "
                    f"start or turn on a worker that is not draining, with the model that began it{needs}"
                )
            )


async def _then_pause(work: Callable[[], Awaitable[None]], shortest: float, longest: float) -> None:
    began = time.monotonic()
    await work()
    await anyio.sleep(min(max((time.monotonic() - began) / _SHARE_OF_TIME, shortest), longest))
