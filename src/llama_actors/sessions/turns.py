"""A turn's life: take the lease, answer from the latest history, and commit all of it or none."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio

from llama_actors.chat.prompts import Prompt, Shaping
from llama_actors.chat.tools import result_of
from llama_actors.errors import ContextOverflow, StoreError
from llama_actors.generation.answer import text_of
from llama_actors.generation.journal import Recovered
from llama_actors.generation.options import Options
from llama_actors.generation.request import Reader, Request
from llama_actors.log import Logger
from llama_actors.messages import Conversation, Message, with_prefix
from llama_actors.replies import Part, Reasoning, Reply, Text
from llama_actors.sessions.actor import OpenSession
from llama_actors.sessions.ledger import earlier_result
from llama_actors.sessions.options import OnCancel
from llama_actors.sessions.store import journals
from llama_actors.sessions.store.database import Transaction
from llama_actors.sessions.transcript import (
    Change,
    Transcript,
    TurnInfo,
    check_readable,
    new_turn_id,
)
from llama_actors.sessions.window import Window, chosen_window, trimmed_window
from llama_actors.validation import checked_text, converted

log = Logger("llama_actors.session")


@dataclass(frozen=True, slots=True)
class NewTurn:
    messages: list[Message]
    options: Options
    context: str
    keeps_cancelled: bool
    answers_again: bool = False
    """Whether all that follows the user's last message is replaced. So is that, if there are `messages`."""


def with_defaults(session: OpenSession, given: Mapping[str, Any]) -> dict[str, Any]:
    settings = session.settings
    options = {name: value for name, value in given.items() if value is not None}
    return {"on_cancel": settings.on_cancel, "cache_scope": settings.cache_scope} | options


def parse_turn(session: OpenSession, messages: list[Message], given: Mapping[str, Any]) -> NewTurn:
    options = with_defaults(session, given)
    on_cancel = converted("on_cancel", options.pop("on_cancel"), OnCancel)
    if options.get("continue_final_message"):
        raise ValueError("a turn cannot continue a message; use model.generate([*chat.history], ...)")
    context = checked_text("context", options.pop("context", ""))
    if context and messages and (role := messages[-1].role) != "user":
        raise ValueError(f"context goes before a user's message, and this turn's last is {role!r}")
    return NewTurn(messages, session.home.responder.parse(options), context, on_cancel == "keep")


def begin_turn(session: OpenSession, turn: NewTurn, reader: Reader | None = None) -> Request:
    if reader:
        reader.stops_at_cancel = turn.keeps_cancelled
        if (toolbox := turn.options.shaping.toolbox) and toolbox.functions:
            reader.task = anyio.get_current_task().coro

    async def observed(request: Request) -> Reply:
        with observing(session, turn.messages, request):
            return await _take_turn(session, turn, request)

    return session.join_line(observed, reader)


def observing(session: OpenSession, sent: list[Message], request: Request) -> AbstractContextManager[None]:
    return session.home.responder.observer.watching(request, sent, session=session.transcript.id)


async def _take_turn(session: OpenSession, turn: NewTurn, request: Request) -> Reply:
    writer, reply = None, None
    try:
        with request.cancellable():
            await session.acquire(request)
            earlier, sent = session.transcript, turn.messages
            if turn.answers_again:
                earlier, question = earlier.before_last_question()
                sent = question[:-1] + sent if sent else question
            writer = await TurnWriter.begin(session, earlier, sent)
            await writer.answer(request, turn)
        reply = request.reply()
        if request.cancelled and turn.keeps_cancelled:
            read = reader.events[: reader.position] if (reader := request.reader) else []
            reply = as_far_as(read, request.rounds, reply)
        if writer and reply.messages and (turn.keeps_cancelled or not request.cancelled):
            reply = replace(reply, trimmed_messages=writer.trimmed_messages)
            request.stopwatch.begin("store_seconds")
            await writer.commit(new_turn_id(), reply)
        return replace(reply, timings=request.stopwatch.read())
    except StoreError as error:
        error.reply = reply or request.reply_so_far()
        raise


class TurnWriter:
    """Answers and commits one turn, which follows these earlier ones. Its session holds the lease."""

    def __init__(self, session: OpenSession, earlier: Transcript, sent: list[Message]) -> None:
        self.trimmed_messages = 0
        self._session = session
        self._earlier = earlier
        self._keep = len(earlier.turns)
        self._sent = sent
        self._window = earlier.window
        self._caller = earlier.caller_id()

    @classmethod
    async def begin(cls, session: OpenSession, earlier: Transcript, sent: list[Message]) -> "TurnWriter":
        """If a `resume` ran a pending call and then broke off, the model is told, whatever comes next."""
        answered, results = {message.tool_call_id for message in sent}, []
        for call in earlier.pending_calls:
            if call.id not in answered:
                result = await earlier_result(session, earlier.caller_id() or "", call)
                results += [] if result is None else [result_of(call, result)]
        return cls(session, earlier, results + sent)

    async def answer(self, request: Request, turn: NewTurn, recovered: Recovered | None = None) -> None:
        session, shown = self._session, self._sent
        if turn.context:
            shown = [*shown[:-1], with_prefix(shown[-1], f"{turn.context}\n\n")]

        async def make_prompt(added: list[Message], shaping: Shaping) -> Prompt:
            window = await self._choose_window(request, shown + added, shaping, turn.options.max_tokens)
            self.trimmed_messages = window.trimmed_messages
            self._window = window.first_turn, session.home.responder.prompts.context_size
            return window.prompt

        session.shaping = turn.options.shaping
        await session.home.responder.answer(
            request, turn.options, make_prompt, session.engine, self._earlier.id, recovered
        )

    async def commit(
        self, identifier: str, reply: Reply, also: Callable[[Transaction], None] | None = None
    ) -> None:
        def write_rest(transaction: Transaction) -> None:
            if self._caller:
                journals.forget_tool_results(transaction, self._earlier.id, self._caller)
            if also:
                also(transaction)

        if self._window[0] > self._earlier.window[0]:
            log.info("history trimmed", session=self._earlier.id, messages=self.trimmed_messages)
        messages = (*self._sent, *deepcopy(reply.messages))
        turn = TurnInfo(messages, id=identifier, finish_reason=reply.finish_reason)
        await self._session.revise(Change(self._earlier.system, self._keep, [turn], self._window), write_rest)

    async def _choose_window(
        self, request: Request, new: list[Message], shaping: Shaping, max_tokens: int | None
    ) -> Window:
        """Choose how much of the history goes into a round's prompt."""

        async def consult(messages: list[Message], error: ContextOverflow) -> Conversation:
            if not callable(policy):
                raise error
            await check_readable(new)  # They are stored even if the policy leaves them out of the prompt.
            with request.out_of_queue():
                chosen = policy(messages, error)
                return await chosen if inspect.isawaitable(chosen) else chosen

        prompts, policy = self._session.home.responder.prompts, self._session.settings.on_overflow
        render, size = partial(prompts.chat, shaping=shaping), prompts.context_size
        if policy == "trim":
            return await trimmed_window(render, self._earlier, new, size, max_tokens)
        return await chosen_window(render, self._earlier.messages() + new, size, consult)


def as_far_as(events: Sequence[Part], rounds: Sequence[Reply], whole: Reply) -> Reply:
    """A cancelled turn's reply. A call with no result is left out, since a history must not end on one."""
    answered = [reply for reply in rounds if reply.tool_calls and not reply.pending_calls]
    text, reasoning = text_of(Text, events), text_of(Reasoning, events)
    last = Message(
        "assistant",
        text[sum(len(reply.text) for reply in answered) :],
        reasoning=reasoning[sum(len(reply.reasoning) for reply in answered) :],
    )
    messages = [message for reply in answered for message in reply.messages]
    return replace(
        whole,
        text=text,
        reasoning=reasoning,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
        messages=(*messages, *([last] if last.content or last.reasoning else [])),
    )
