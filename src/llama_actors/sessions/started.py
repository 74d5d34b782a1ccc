"""Started turns, which run on with no reader, and which any worker can read, cancel or carry on.

A worker that is asked about one, and is able to run it, stands by for as long as another attends it. Then it
waits for the session's lease, and either finds the turn finished or carries on from the journal.
"""

import hashlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, dropwhile
from typing import Annotated, Any, Generic, Literal, Self

import msgspec
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from msgspec import Meta

from llama_actors.actors.tasks import in_thread
from llama_actors.chat.tools import Ledger, Toolbox, parse_tools, result_of
from llama_actors.constraints.constraint import ConstraintOptions
from llama_actors.encoding import as_builtin
from llama_actors.engine.protocol import SHARED
from llama_actors.errors import ActorStopped, LlamaError, StoreError
from llama_actors.generation.journal import Record, RoundEnded, recover
from llama_actors.generation.request import EVENTS_PER_YIELD, Request
from llama_actors.log import Logger
from llama_actors.messages import Message, ToolCall, check_size, unanswered_calls
from llama_actors.replies import Done, Event, Reply, Value
from llama_actors.sessions.actor import OpenSession
from llama_actors.sessions.journal import Asked, Ended, Failure, Journal, encode, encode_request
from llama_actors.sessions.ledger import StoredLedger, earlier_result
from llama_actors.sessions.store import journals, leases
from llama_actors.sessions.store.database import Transaction
from llama_actors.sessions.transcript import Transcript, TurnInfo
from llama_actors.sessions.turns import NewTurn, TurnWriter, as_far_as, observing, parse_turn, with_defaults
from llama_actors.validation import checked_text, converted

log = Logger("llama_actors.session")

_DECLINED = "Error: the user declined this call, so it was not run."
_NOT_THE_TURNS_FAULT = (ActorStopped, StoreError)
"""These leave a turn unfinished. Any other error is its ending."""


@dataclass(frozen=True, slots=True)
class Code:
    """The options that cannot be stored."""

    tools: Toolbox | None
    type: Any

    @classmethod
    def of(cls, tools: Any, type: Any) -> "Code":
        toolbox = parse_tools(() if tools is None else tools)
        return cls(toolbox if toolbox.schemas else None, type)


class Turn(Generic[Value]):
    """A started turn, from `Session.start` or `Session.turn`. Dropping it does not stop the turn."""

    def __init__(self, session: OpenSession, journal: Journal, code: Code) -> None:
        self._session = session
        self._journal = journal
        self._code = code

    @property
    def id(self) -> str:
        """What `Session.turn` finds it by, on any worker."""
        return self._journal.turn

    def events(self, after: int = 0) -> AsyncIterator[Event]:
        """The turn's events, which are the same for every reader. They end with `Done`, or raise as `result`.

        Args:
            after: How many to skip. `Done` is never skipped.

        Example:
            async for event in turn.events(after=seen):
                seen += 1
        """
        return _Events(self, converted("after", after, Annotated[int, Meta(ge=0)]))

    async def result(self) -> Reply[Value]:
        """Wait for the turn to end. Cancelling this call does not cancel the turn.

        Raises:
            ActorStopped, SessionConflict, StoreError: This worker can follow the turn no further.
                Unless it was erased, `Session.start` or `Session.turn` carries it on.
            Exception: What the turn failed with. On other workers, a tool's own is an `ActorCrashed`.
        """
        await checkpoint_if_cancelled()
        journal = self._journal
        while not journal.is_over:
            await journal.changed.wait()
        if journal.error:
            raise journal.error
        assert journal.ended
        reply = journal.ended.reply
        if journal.ended.has_value and reply.value is None:
            return replace(reply, value=await in_thread(partial(self._value_of, reply.messages[-1].content)))
        return reply

    async def cancel(self) -> None:
        """Stop the turn, wherever it runs. It returns once that is stored, and `Done` follows.

        A turn that has ended, or is being committed, is left as it is.
        """
        if not self._journal.ended:
            self._session.check_usable()
            journal = await _find(self._session, self.id)
            if isinstance(journal, Journal) and not journal.is_over:
                await self._session.home.journals.cancel(journal)
                _attend(self._session, journal, self._code)

    def __repr__(self) -> str:
        return f"<Turn {self.id!r} of {self._session.name!r}>"

    def _value_of(self, answer: str) -> Any:
        asked = self._journal.asked
        stored = {name: asked.options.get(name) for name in ConstraintOptions.__struct_fields__}
        build = ConstraintOptions(
            **stored | ({"type": self._code.type} if "type" in asked.needs else {})
        ).builder()
        return build().parse(answer) if build else None


class _Events:
    """A class, so that a timeout around one read leaves it usable."""

    def __init__(self, turn: Turn[Any], position: int) -> None:
        self._turn: Turn[Any] | None = turn
        self._position = position

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not (turn := self._turn):
            raise StopAsyncIteration
        journal = turn._journal
        await (checkpoint_if_cancelled() if self._position % EVENTS_PER_YIELD else checkpoint())
        while self._position >= len(journal.events):
            if journal.is_over:
                done = Done(await turn.result())
                self._turn = None
                return done
            await journal.changed.wait()
        self._position += 1
        event = journal.events[self._position - 1]
        return deepcopy(event) if isinstance(event, ToolCall) else event


# The three ways to get one.


async def start(
    session: OpenSession, id: str, messages: list[Message], given: Mapping[str, Any]
) -> Turn[Any]:
    asked, code = _ask(session, given, messages=messages)
    found: list[Journal] = []

    async def store_and_run(request: Request) -> None:
        if session.engine == SHARED:
            request.join_queue()  # Now, since a turn that has been stored is never refused.
        journal = await _find(session, id, asked)
        if not isinstance(journal, Journal):
            raise ValueError(f"turn {id!r} was erased from session {session.name!r}; use a new id")
        if journal.asked.messages != messages:
            raise ValueError(f"turn {id!r} of session {session.name!r} was started with another message")
        found.append(journal)
        request.changed.notify()
        if _needs_runner(session, journal, code):
            await _Run(session, journal, code).run(request)

    await checkpoint_if_cancelled()
    request = session.join_line(store_and_run)
    while not (found or request.ended):
        await request.changed.wait()
    if not found:
        await request.result()
    return Turn(session, found[0], code)


async def attach(session: OpenSession, id: str, code: Code) -> Turn[Any]:
    session.check_usable()
    if not isinstance(journal := await _find(session, id), Journal):
        raise KeyError(id)
    _attend(session, journal, code)
    return Turn(session, journal, code)


async def resume(session: OpenSession, given_decisions: object, given: Mapping[str, Any]) -> Turn[Any]:
    """Its id is made from the decisions, so that a retry finds it. One that failed may be tried again."""
    check_size(given_decisions)
    decisions = converted("decisions", given_decisions, dict[str, bool | str])
    checked_text("decisions", "".join(f"{key}{value}" for key, value in decisions.items()))
    if given.get("context"):
        raise ValueError("context goes before a user's message, and resume sends only results")
    asked, code = _ask(session, given, decisions=decisions)
    await session.refresh()
    caller = next((turn.id for turn in reversed(session.transcript.turns) if _calls_any(turn, decisions)), "")
    digest = hashlib.sha256(encode([caller, sorted(decisions.items())]).encode()).hexdigest()
    inherited: Sequence[Record] = ()
    for attempt in count(1):
        identifier = f"resume-{digest[:16]}-{attempt}"
        if (journal := await _find(session, identifier)) is None:
            _decided_calls(session.transcript, decisions, code.tools)
            journal = await _find(session, identifier, asked, inherited)
        if isinstance(journal, Journal) and not (journal.ended and _gave_no_reply(journal.ended)):
            break
        inherited = _up_to_last_calls(journal.records) if isinstance(journal, Journal) else ()
    assert isinstance(journal, Journal)
    _attend(session, journal, code)
    return Turn(session, journal, code)


def _up_to_last_calls(records: Sequence[Record]) -> Sequence[Record]:
    """Calls that the model went on to make may have run, so the next attempt must not make them afresh."""
    rounds = ((at, record.reply) for at, record in enumerate(records, 1) if isinstance(record, RoundEnded))
    ends = (
        at for at, reply in rounds if reply.tool_calls and reply.finish_reason in ("tool_calls", "length")
    )
    return records[: max(ends, default=0)]


def _gave_no_reply(ended: Ended) -> bool:
    return ended.reply.finish_reason in ("error", "cancelled") or ended.failure is not None


def _calls_any(turn: TurnInfo, identifiers: Mapping[str, object]) -> bool:
    return any(call.id in identifiers for message in turn.messages for call in message.tool_calls)


def _ask(session: OpenSession, given: Mapping[str, Any], **content: Any) -> tuple[Asked, Code]:
    """Check a request, and separate what can be stored from what cannot."""
    session.home.responder.check_open()
    options = with_defaults(session, given)
    code = Code.of(options.pop("tools", None), options.pop("type", None))
    parse_turn(session, content.get("messages", []), options | {"tools": code.tools, "type": code.type})
    needs = ["type"] * (code.type is not None)
    if code.tools and code.tools.functions:
        needs.append("tools")
    elif code.tools:
        options["tools"] = code.tools.schemas
    stored = msgspec.to_builtins(options, enc_hook=as_builtin)
    return Asked(options=stored, needs=needs, model=session.home.model_key, **content), code


async def _find(
    session: OpenSession, id: str, asked: Asked | None = None, records: Sequence[Record] = ()
) -> Journal | Literal["erased"] | None:
    """Given what was `asked`, a turn that is unknown is stored, with any records that it begins with."""
    home, new = session.home, None
    if asked:
        first_batch = encode(records) if records else None
        new = journals.New(encode_request(asked), asked.messages, first_batch, home.journals.terms)
    found = await home.store.find_turn(session.transcript.id, id, new)
    if isinstance(found, TurnInfo):
        return _from_history(found, asked)
    if found:
        return home.journals.open(id, found) if found.state else "erased"
    if asked:
        await session.refresh()  # The session has been deleted, so this raises.
    return None


def _from_history(turn: TurnInfo, asked: Asked | None) -> Journal:
    """Of a turn with no journal, only the messages are known."""
    messages, repeated = list(turn.messages), asked.messages if asked else []
    while repeated and messages[1:] and messages[0].role == "tool" and messages[0] != repeated[0]:
        del messages[0]  # `TurnWriter.begin` put it there.
    question = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
    answers = tuple(dropwhile(lambda message: message.role != "assistant", messages[question:]))
    if repeated and messages[: len(repeated)] == repeated:
        answers = tuple(messages[len(repeated) :])
    said = [message for message in answers if message.role == "assistant"]
    reply: Reply = Reply(
        text="".join(message.content for message in said),
        reasoning="".join(message.reasoning for message in said),
        tool_calls=tuple(call for message in said for call in message.tool_calls),
        messages=answers,
        finish_reason=turn.finish_reason or ("tool_calls" if unanswered_calls(answers) else "stop"),
    )
    sent = messages[: len(messages) - len(answers)]
    journal = Journal("", turn.id, msgspec.structs.replace(asked or Asked(), messages=sent))
    journal.extend([Ended(reply, has_value=bool(answers) and reply.finish_reason == "stop")])
    return journal


# Running one.


def _needs_runner(session: OpenSession, journal: Journal, code: Code) -> bool:
    """Whether this worker should run it now. If it could but another attends it, this one stands by."""

    def take_over() -> None:
        with suppress(ActorStopped, RuntimeError):  # It cannot join the line, so its readers will be told.
            _attend(session, journal, code)

    asked, home = journal.asked, session.home
    has_code = all(getattr(code, option) is not None for option in asked.needs)
    is_able = has_code and asked.model == home.model_key and home.responder.requests.takes_work
    # Ending a cancelled turn takes neither its code nor its model.
    if journal.is_over or journal.runner or not (is_able or journal.is_cancelled):
        return False
    if journal.is_attended:
        home.journals.stand_by(journal, partial(copy_context().run, take_over))
    return not journal.is_attended


def _attend(session: OpenSession, journal: Journal, code: Code) -> None:
    """Put the turn in this worker's line, unless it needs no runner here."""
    if _needs_runner(session, journal, code):
        journal.runner = session.join_line(_Run(session, journal, code).run)


def _decided_calls(
    transcript: Transcript, decisions: Mapping[str, bool | str], tools: Toolbox | None
) -> tuple[ToolCall, ...]:
    if not (calls := transcript.pending_calls):
        raise ValueError("there are no pending calls; they may have been answered already")
    if len(pending := {call.id for call in calls} - {""}) < len(calls):
        raise ValueError("the pending calls do not each have an id of their own; send their results instead")
    if pending != decisions.keys():
        raise ValueError(f"resume needs a decision for each pending call, and no other: {sorted(pending)}")
    for call in calls:
        if decisions[call.id] is True and not (tools and call.name in tools.functions):
            raise ValueError(f"there is no function for {call.name!r} in tools; add it, or give a result")
    return calls


class _Run:
    """One worker's attempt at a started turn. It is the request's recorder."""

    ledger: Ledger

    def __init__(self, session: OpenSession, journal: Journal, code: Code) -> None:
        self._session = session
        self._journal = journal
        self._journals = session.home.journals
        self._code = code
        self._writer: TurnWriter | None = None

    def record(self, record: Record) -> None:
        self._journals.record(self._journal, record)

    async def run(self, request: Request) -> None:
        session, journal = self._session, self._journal
        journal.runner = request
        try:
            with observing(session, journal.asked.messages, request):
                await self._attempt(request)
        except Exception as error:
            if isinstance(error, LlamaError):
                request.explain(error)
            event = "started turn failed" if journal.ended else "started turn left unfinished"
            log.warning(event, session=session.lease.session, reason=type(error).__name__)
            journal.give_up(error)
        finally:
            await self._journals.leave(journal)
            journal.give_up(ActorStopped(f"this worker stopped running turn {journal.turn!r}"))

    async def _attempt(self, request: Request) -> None:
        session, journal = self._session, self._journal
        try:
            with request.cancellable():
                await session.acquire(request)
                await self._journals.begin(journal, session.lease)
                if journal.lease:
                    await self._answer(request)
        except Exception as error:
            if journal.lease and not isinstance(error, _NOT_THE_TURNS_FAULT):
                await self._end(request, error)
            raise
        if journal.lease:
            await self._end(request, None)

    async def _answer(self, request: Request) -> None:
        session, journal, asked = self._session, self._journal, self._journal.asked
        if not asked.decisions:
            self._writer = await TurnWriter.begin(session, session.transcript, asked.messages)
        if journal.is_cancelled:
            request.cancel()
            return
        if session.engine == SHARED:
            request.join_queue(may_refuse=False)
        options = asked.options | {option: getattr(self._code, option) for option in asked.needs}
        options["logit_bias"] = {int(token): bias for token, bias in options.get("logit_bias", {}).items()}
        turn = parse_turn(session, asked.messages, options)
        # What a resume has run belongs to the turn that made the calls, so that later attempts find it.
        owner = (asked.decisions and session.transcript.caller_id()) or journal.key
        request.recorder, self.ledger = self, StoredLedger(session, journal, owner)
        if not self._writer:
            self._writer = TurnWriter(session, session.transcript, await self._decide(request, turn, owner))
        await self._writer.answer(request, turn, recover(journal.records))

    async def _decide(self, request: Request, turn: NewTurn, owner: str) -> list[Message]:
        """The pending calls' results. What an earlier attempt has run counts, whatever is decided now."""
        decisions, toolbox = self._journal.asked.decisions, turn.options.shaping.toolbox
        calls = _decided_calls(self._session.transcript, decisions, toolbox)
        approved = [call for call in calls if decisions[call.id] is True]
        with request.out_of_queue():
            ran = (
                await request.run_when_awaited(partial(toolbox.run, approved, self.ledger)) if toolbox else []
            )
        results = {result.tool_call_id: result for result in ran}
        for call in calls:
            if (decision := decisions[call.id]) is not True:
                earlier = await earlier_result(self._session, owner, call)
                decided = _DECLINED if decision is False else decision
                results[call.id] = result_of(call, decided if earlier is None else earlier)
        return [results[call.id] for call in calls]

    async def _end(self, request: Request, failure: Exception | None) -> None:
        session, journal = self._session, self._journal
        request.stopwatch.begin("store_seconds")
        await self._journals.store_all(journal)
        if failure:
            reply = request.reply_so_far()
        elif request.cancelled:
            # It may have been cancelled before it read the rounds of earlier attempts.
            request.rounds = recover(journal.records).rounds
            reply = as_far_as(journal.events, request.rounds, request.reply())
        else:
            reply = request.reply()
        is_kept = not request.cancelled or journal.asked.options["on_cancel"] == "keep"
        writer = self._writer if is_kept and reply.messages and not failure else None
        reply = replace(reply, trimmed_messages=writer.trimmed_messages if writer else 0)
        ended = Ended(reply, reply.value is not None, Failure.of(failure) if failure else None)
        write_ending = self._journals.ending(journal, ended)

        def write(transaction: Transaction) -> None:
            if not writer:  # A commit is fenced already.
                leases.fence(transaction, session.lease)
            write_ending(transaction)
            journals.forget_tool_runs(transaction, session.lease.session, [journal.key])

        if writer:
            await writer.commit(journal.turn, reply, write)
        else:
            await session.home.store.database.run(write, "write")
        journal.error = failure
        journal.extend([ended])
