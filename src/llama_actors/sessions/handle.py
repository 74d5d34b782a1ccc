"""What an application holds of a session."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from anyio import get_current_task
from msgspec import Meta

from llama_actors.generation.call import Call
from llama_actors.generation.stream import Start, Stream, reply_to
from llama_actors.messages import Conversation, Message, request_messages
from llama_actors.replies import Reply, Value
from llama_actors.sessions.actor import SessionActor
from llama_actors.sessions.errands import Edit, TurnErrand
from llama_actors.sessions.options import OnCancel, TurnOptions
from llama_actors.sessions.transcript import export_json
from llama_actors.validation import checked_text, converted

if TYPE_CHECKING:
    from llama_actors.sessions.registry import Sessions


class Session:
    """A named conversation. Whatever is asked of it happens in the order it was asked."""

    __slots__ = ("_actor", "_sessions")

    def __init__(self, actor: SessionActor, sessions: "Sessions") -> None:
        self._actor = actor
        self._sessions = sessions

    @property
    def name(self) -> str:
        return self._actor.name

    @property
    def history(self) -> list[Message]:
        """A copy of the system prompt, if there is one, and of every finished turn."""
        return [
            deepcopy(message) if message.tool_calls else message
            for message in self._actor.transcript.messages()
        ]

    async def send(
        self, message: Conversation, *, type: type[Value] | None = None, **options: Unpack[TurnOptions]
    ) -> Reply[Value]:
        """Take a turn. It is in the store before this returns."""
        return await reply_to(self._turn(message, {**options, "type": type}))

    def stream(self, message: Conversation, *, type: Any = None, **options: Unpack[TurnOptions]) -> Stream:
        """`send`, as events. The turn is in the store before `Done` is delivered."""
        return Stream(self._turn(message, {**options, "type": type}))

    async def rewind(self, turns: int = 1) -> None:
        """Erase the latest turns."""
        converted("turns", turns, Annotated[int, Meta(ge=0)])

        async def work() -> None:
            if turns > (count := len(self._actor.transcript.turns)):
                raise ValueError(f"cannot rewind {turns} turns: session {self.name!r} has {count}")
            await self._actor.revise(drop=turns)

        await self._actor.edit(Edit(work))

    async def fork(self, name: str) -> "Session":
        """Open a new session with this one's history and options. Unless dedicated, it reuses its cache."""
        return await self._sessions.fork(self._actor, name)

    def export(self) -> str:
        """The history as JSON, for `Model.import_session`."""
        return export_json(self.name, self._actor.transcript)

    async def close(self) -> None:
        """Stop the actor, after any turns already sent. The transcript stays, to be resumed by name."""
        await self._sessions.close(self._actor)

    async def delete(self) -> None:
        """Close the session, and erase its transcript and cached state."""
        await self._sessions.delete(self.name)

    def __repr__(self) -> str:
        return f"<Session {self.name!r}>"

    def _turn(self, message: Conversation, given: Mapping[str, Any]) -> Start:
        actor = self._actor
        if not (messages := request_messages(message)):
            raise ValueError("a turn needs at least one message")
        merged = {name: actor.options.get(name) for name in ("cache_scope", "on_cancel")}
        merged |= {name: value for name, value in given.items() if value is not None or name not in merged}
        keep = converted("on_cancel", merged.pop("on_cancel") or "discard", OnCancel) == "keep"
        shown = _with_context(messages, merged.pop("context", None))
        options = actor.service.parse(merged)

        async def start(call: Call) -> None:
            call.forgets_unread = keep
            if call.unread is not None and (toolbox := options.shaping.toolbox) and toolbox.runs:
                call.reader = get_current_task().id
            await actor.post_turn(TurnErrand(call, messages, shown, options))

        return start


def _with_context(messages: list[Message], context: object) -> list[Message]:
    if context is None or not checked_text("context", context):
        return messages
    *earlier, question = messages
    if question.role != "user":
        raise ValueError(f"context goes before a user's message, and this turn's last is {question.role!r}")
    return [*earlier, replace(question, content=f"{context}\n\n{question.content}")]
