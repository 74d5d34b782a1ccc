"""One turn of a session: make the prompt, generate, and commit whole or not at all."""

import inspect
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from llama_actors.chat.prompts import Prompt
from llama_actors.chat.shaping import Shaping
from llama_actors.errors import ContextOverflow, StoreError
from llama_actors.generation.call import Call
from llama_actors.generation.exchange import Exchange
from llama_actors.log import Logger
from llama_actors.messages import Conversation, Message
from llama_actors.replies import Part, Reasoning, Reply, Text
from llama_actors.sessions.errands import TurnErrand
from llama_actors.sessions.options import OverflowPolicy
from llama_actors.sessions.window import Window, chosen_window, trimmed_window

if TYPE_CHECKING:
    from llama_actors.sessions.actor import SessionActor

log = Logger("llama_actors.session")


async def take_turn(session: "SessionActor", errand: TurnErrand) -> Reply | Exception:
    """Return the turn's ending. An exception that escapes from here is a crash."""
    call, service, transcript = errand.call, session.service, session.transcript
    context_size = service.limits.context_size
    windows: list[Window] = []

    async def make_prompt(added: list[Message], shaping: Shaping) -> Prompt:
        render, new = partial(service.prompts.chat, shaping=shaping), errand.shown + added
        match session.options.get("on_overflow", "trim"):
            case "trim":
                window = await trimmed_window(
                    render, transcript, new, context_size, errand.options.max_tokens
                )
            case "raise":
                window = Window(await render(transcript.messages() + new))
            case policy:
                choose = partial(consult, policy)
                window = await chosen_window(render, transcript.messages() + new, context_size, choose)
        windows.append(window)
        return window.prompt

    async def consult(
        policy: OverflowPolicy, messages: list[Message], error: ContextOverflow
    ) -> Conversation:
        with exchange.out_of_queue():
            chosen = policy(messages, error)
            return await chosen if inspect.isawaitable(chosen) else chosen

    exchange = Exchange(service, call, errand.options, make_prompt, session.engine, transcript.id)
    try:
        await exchange.begin()
        reply = await exchange.finish()
    except Exception as error:
        # Bad messages, a full queue or the caller's own code: not the session's fault.
        return error

    call.on_cancel = None  # From here a cancel loses.
    if reply.finish_reason == "cancelled":
        if not call.forgets_unread:
            return reply
        reply = _as_far_as_read(reply, call, exchange)
        if not reply.messages:
            return reply

    window = windows[-1]
    reply = replace(reply, trimmed_messages=window.trimmed_messages)
    if window.first_turn > transcript.window[0]:
        log.info("history trimmed", session=transcript.id, trimmed_messages=window.trimmed_messages)
    try:
        await session.revise(
            add=[(*errand.messages, *deepcopy(reply.messages))], window=(window.first_turn, context_size)
        )
    except StoreError as error:
        error.reply = reply
        return error
    return reply


def _as_far_as_read(reply: Reply, call: Call, exchange: Exchange) -> Reply:
    """A call that has no result is left out, since a history must not end on one."""
    latest = call.read[exchange.read_when_settled :]
    last = Message("assistant", _joined(Text, latest), reasoning=_joined(Reasoning, latest))
    messages = (*exchange.settled, *([last] if last.content or last.reasoning else []))
    return replace(
        reply,
        text=_joined(Text, call.read),
        reasoning=_joined(Reasoning, call.read),
        tool_calls=tuple(made for message in messages for made in message.tool_calls),
        messages=messages,
    )


def _joined(kind: type[Text] | type[Reasoning], parts: list[Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))
