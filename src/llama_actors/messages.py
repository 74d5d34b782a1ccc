"""The messages of a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias

import msgspec

from llama_actors.validation import checked_text, converted

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request that a function be called."""

    name: str
    _: KW_ONLY
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    _: KW_ONLY
    name: str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """On a tool's result, the call that it answers."""


Conversation: TypeAlias = str | Message | Mapping[str, Any] | Iterable[Message | Mapping[str, Any]]
"""One user message as a string, or `Message`s and OpenAI-style dicts."""


def as_messages(conversation: Conversation) -> list[Message]:
    if isinstance(conversation, str):
        return [Message("user", checked_text("the prompt", conversation))]
    if isinstance(conversation, bytes) or not isinstance(conversation, Message | Iterable):
        raise TypeError(f"a prompt must be a str or a list of messages, not {type(conversation).__name__}")
    items = [conversation] if isinstance(conversation, Message | Mapping) else conversation
    return [_as_message(f"message {index}", item) for index, item in enumerate(items)]


def as_dict(message: Message) -> dict[str, Any]:
    """The shape that chat templates read: OpenAI's, but with arguments as objects."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content} | {
        key: value for key, value in optional.items() if value
    }


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class _Call(msgspec.Struct):
    function: _Function
    id: str = ""


class _Part(msgspec.Struct):
    type: str
    text: str = ""


class _Message(msgspec.Struct):
    role: Role
    content: str | list[_Part] | msgspec.UnsetType | None = msgspec.UNSET
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


def _as_message(where: str, item: object) -> Message:
    given: _Message = converted(where, as_dict(item) if isinstance(item, Message) else item, _Message)
    content = given.content
    if content is msgspec.UNSET and not given.tool_calls:
        raise ValueError(f"{where} has no content")
    if isinstance(content, list):
        for part in content:
            if part.type != "text":
                raise ValueError(f"{where} has content of type {part.type!r}, and only 'text' is supported")
        content = "".join(part.text for part in content)
    try:
        calls = tuple(
            ToolCall(call.function.name, arguments=_arguments(call), id=call.id)
            for call in given.tool_calls or ()
        )
        msgspec.json.encode(given)
    except UnicodeEncodeError:
        raise ValueError(f"{where} has a lone surrogate, so it is not valid Unicode") from None
    except (msgspec.DecodeError, TypeError, RecursionError) as error:
        raise ValueError(f"{where} has tool call arguments that are not a JSON object: {error}") from None
    return Message(
        given.role,
        content or "",
        name=given.name,
        reasoning=given.reasoning_content or "",
        tool_calls=calls,
        tool_call_id=given.tool_call_id,
    )


def _arguments(call: _Call) -> dict[str, Any]:
    """Through JSON either way, so that the message shares nothing with what the caller may change."""
    given = call.function.arguments
    text = (given or "{}") if isinstance(given, str) else msgspec.json.encode(given)
    return msgspec.json.decode(text, type=dict[str, Any])
