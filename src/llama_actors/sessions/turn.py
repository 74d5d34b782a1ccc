"""One turn of a session: make the prompt, generate, and commit whole or not at all."""

from dataclasses import replace
from typing import TYPE_CHECKING

import anyio

from llama_actors.errors import LlamaError, StoreError
from llama_actors.generation.call import Call
from llama_actors.log import Logger
from llama_actors.messages import Message
from llama_actors.replies import Reply
from llama_actors.sessions.errands import TurnErrand
from llama_actors.sessions.window import Window, choose_window

if TYPE_CHECKING:
    from llama_actors.sessions.actor import SessionActor

log = Logger("llama_actors.session")


async def take_turn(session: "SessionActor", errand: TurnErrand) -> Reply | Exception:
    """Return the turn's ending. An exception that escapes from here is a crash."""
    call, service = errand.call, session.service
    generated = Call(streaming=False)
    try:
        with service.place_in_queue():
            window = await _prepare(session, errand)
            if window is None:
                return Reply(finish_reason="cancelled")
            service.submit(
                call,
                window.prompt,
                errand.options,
                generated.end,
                engine=session.engine,
                owner=session.transcript.id,
            )
    except (
        Exception
    ) as error:  # Bad messages, a full queue or the caller's own policy: none is the session's fault.
        return error

    try:
        reply = replace(await _ending(call, generated), trimmed_messages=window.trimmed_messages)
    except LlamaError as error:
        return error
    call.on_cancel = None  # From here a cancel loses.
    if call.cancelled:
        reply = replace(
            reply, finish_reason="cancelled", text="".join(call.read) if call.forgets_unread else reply.text
        )
        if not (call.forgets_unread and reply.text):
            return reply

    turn = (*errand.messages, Message("assistant", reply.text))
    if window.first_turn > session.transcript.window[0]:
        log.info("history trimmed", session=session.transcript.id, trimmed_messages=window.trimmed_messages)
    try:
        await session.revise(add=[turn], window=(window.first_turn, service.limits.context_size))
    except StoreError as error:
        error.reply = reply
        return error
    return reply


async def _prepare(session: "SessionActor", errand: TurnErrand) -> Window | None:
    """Return `None` if the turn is cancelled first."""
    service = session.service
    with anyio.CancelScope() as scope:
        errand.call.on_cancel = scope.cancel
        if not errand.call.cancelled:
            policy = session.options.get("on_overflow", "trim")
            return await choose_window(
                service.prompts,
                session.transcript,
                errand.messages,
                policy,
                service.limits.context_size,
                errand.options.max_tokens,
            )
    return None


async def _ending(call: Call, generated: Call) -> Reply:
    """Whatever happens to this actor, its sequence is not used again before the engine has let go of it."""
    try:
        return await generated.result()
    finally:
        if generated.ending is None:
            call.cancel()
            with anyio.CancelScope(shield=True):
                while generated.ending is None:
                    await generated.changed.wait()
