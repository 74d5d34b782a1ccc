"""For each protocol, the body that asks for an order, and what the events of its stream say."""

import base64
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from llama_actors import Image, Message
from tests.support.soak.orders import Order

Json = dict[str, Any]

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_TOOL = {"name": "rain", "parameters": _PARAMETERS}


class Said(NamedTuple):
    text: str
    arguments: str
    """Of its call, as JSON."""
    is_whole: bool


class Protocol(NamedTuple):
    path: str
    messages_field: str
    text: Callable[[str], Json]
    image: Callable[[Image], Json]
    tool_fields: Json
    read: Callable[[list[Json]], Said]

    def body(self, model: str, order: Order, messages: list[Message]) -> Json:
        def content(message: Message) -> str | list[Json]:
            images = list(map(self.image, message.images))
            return [*images, self.text(message.content)] if images else message.content

        sent = [{"role": message.role, "content": content(message)} for message in messages]
        fields = order.options | (self.tool_fields if order.kind == "tool" else {})
        return fields | {"model": model, "stream": True, self.messages_field: sent}


def for_http(order: Order) -> Order:
    """With the options that all three protocols take. Its tool is only a schema."""
    options = {
        name: value for name, value in order.options.items() if name not in ("logprobs", "max_tool_rounds")
    }
    if order.kind == "tool":
        options |= {"tools": [_TOOL], "tool_choice": "required"}
    return replace(order, options=options)


def _encoded(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def _read_chat(events: list[Json]) -> Said:
    choices = [event["choices"][0] for event in events]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", ())]
    return Said(
        "".join(choice["delta"].get("content") or "" for choice in choices),
        "".join(call["function"]["arguments"] for call in calls),
        any(choice["finish_reason"] for choice in choices),
    )


def _read_responses(events: list[Json]) -> Said:
    def joined(kind: str) -> str:
        return "".join(event["delta"] for event in events if event["type"] == f"response.{kind}.delta")

    assert [event["sequence_number"] for event in events] == list(range(len(events))), f"events: {events}"
    status = events[-1].get("response", {}).get("status") if events else None
    return Said(
        joined("output_text"), joined("function_call_arguments"), status in ("completed", "incomplete")
    )


def _read_messages(events: list[Json]) -> Said:
    def joined(field: str) -> str:
        return "".join(event.get("delta", {}).get(field, "") for event in events)

    is_whole = any(event["type"] == "message_stop" for event in events)
    return Said(joined("text"), joined("partial_json"), is_whole)


PROTOCOLS = {
    "chat": Protocol(
        "/v1/chat/completions",
        "messages",
        lambda text: {"type": "text", "text": text},
        lambda image: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{_encoded(image)}"}},
        {"tools": [{"type": "function", "function": _TOOL}]},
        _read_chat,
    ),
    "Responses": Protocol(
        "/v1/responses",
        "input",
        lambda text: {"type": "input_text", "text": text},
        lambda image: {"type": "input_image", "image_url": f"data:image/png;base64,{_encoded(image)}"},
        {"tools": [{"type": "function", **_TOOL}]},
        _read_responses,
    ),
    "Messages": Protocol(
        "/v1/messages",
        "messages",
        lambda text: {"type": "text", "text": text},
        lambda image: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": _encoded(image)},
        },
        {"tools": [{"name": "rain", "input_schema": _PARAMETERS}], "tool_choice": {"type": "any"}},
        _read_messages,
    ),
}
