"""Rewrites a conversation into the shapes that templates take. No public function changes its input."""

import hashlib
import json
import re
from itertools import count, groupby
from typing import Any, Literal, TypeAlias

Messages: TypeAlias = list[dict[str, Any]]
Instructions: TypeAlias = Literal["anywhere", "first", "nowhere"]
"""Where a template takes system messages. "first" means one, before all other messages."""

_INSTRUCTING = ("system", "developer")
_TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call a tool, write:
{example}
When you have its result, or need no tool, answer in plain text."""
"""It does not name the tag around results, or a small model would make results up in that tag."""


def linked(messages: Messages) -> Messages:
    """Give each call an id, and each result the id and name of its call: the next one, if it names none."""
    numbers = count()
    unanswered: dict[str, str] = {}
    rewritten = []
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": call["id"] or f"call{next(numbers):05}"} for call in message["tool_calls"]]
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            identifier = message.get("tool_call_id") or next(iter(unanswered), None)
            if identifier in unanswered:
                message = {"name": unanswered.pop(identifier)} | message | {"tool_call_id": identifier}
        rewritten.append(message)
    return rewritten


def with_results_in_order(messages: Messages) -> Messages:
    """Many templates match results to calls by position, and a call that waited for approval ends last."""
    rewritten: Messages = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        calls = rewritten[-1].get("tool_calls", ()) if are_results and rewritten else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        rewritten += sorted(group, key=lambda message: places.get(message.get("tool_call_id"), len(calls)))
    return rewritten


def with_short_ids(messages: Messages) -> Messages:
    """Nine letters and digits, the same in every prompt so that its prefix stays cached."""

    def shortened(item: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in item or re.fullmatch("[A-Za-z0-9]{9}", item[key]):
            return item
        return item | {key: hashlib.sha256(item[key].encode()).hexdigest()[:9]}

    return [
        message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else shortened(message, "tool_call_id")
        for message in messages
    ]


def one_call_each(messages: Messages) -> Messages:
    """Turn parallel calls into a series, each call followed by its result."""
    groups: list[Messages] = []
    by_id: dict[str | None, Messages] = {}
    for message in messages:
        if "tool_calls" in message:
            for index, call in enumerate(message["tool_calls"]):
                groups.append(
                    [({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}]
                )
                by_id[call["id"]] = groups[-1]
        elif group := by_id.pop(message.get("tool_call_id"), None):
            group.append(message)
        else:
            groups.append([message])
    return [message for group in groups for message in group]


def preambles_as_reasoning(messages: Messages) -> Messages:
    """For templates that have no place for text before a call."""
    return [
        message
        | {"content": "", "reasoning_content": _joined(message.get("reasoning_content"), message["content"])}
        if "tool_calls" in message and message["content"]
        else message
        for message in messages
    ]


def reasoning_in_content(messages: Messages) -> Messages:
    def parts(message: dict[str, Any]) -> list[dict[str, str]]:
        thinking = {"type": "thinking", "thinking": message["reasoning_content"]}
        return [thinking, {"type": "text", "text": message["content"]}]

    return [
        message | {"content": parts(message)} if "reasoning_content" in message else message
        for message in messages
    ]


def reasoning_under(key: str, messages: Messages) -> Messages:
    return [
        {key if name == "reasoning_content" else name: value for name, value in message.items()}
        for message in messages
    ]


def with_reasoning_field(messages: Messages) -> Messages:
    return [
        {"reasoning_content": ""} | message if message["role"] == "assistant" else message
        for message in messages
    ]


def content_as_parts(role: str, messages: Messages) -> Messages:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if message["role"] == role and isinstance(message["content"], str)
        else message
        for message in messages
    ]


def arguments_as_text(messages: Messages) -> Messages:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def as_plain_text(messages: Messages) -> Messages:
    """Calls become the assistant's text, and a run of results one user message, so that roles alternate."""
    groups: list[tuple[dict[str, Any], list[str]]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            blocks = [f"<tool_response>\n{message['content']}\n</tool_response>"]
        else:
            calls = (_as_json(call["function"]) for call in message.get("tool_calls", ()))
            blocks = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        if after_result and message["role"] in ("tool", "user"):
            groups[-1][1].extend(blocks)
        else:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            groups.append(({"role": "user"} if is_result else rest, blocks))
        after_result = is_result
    return [message | {"content": "\n".join(filter(None, blocks))} for message, blocks in groups]


def with_tools_described(messages: Messages, tools: list[dict[str, Any]], example: str) -> Messages:
    described = "\n".join(_as_json(tool["function"]) for tool in tools)
    instructions = _TOOL_INSTRUCTIONS.format(tools=described, example=example)
    first, *rest = messages
    if first["role"] in _INSTRUCTING:
        return [first | {"content": _joined(first["content"], instructions)}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def developer_as_system(messages: Messages) -> Messages:
    return [
        message | {"role": "system"} if message["role"] == "developer" else message for message in messages
    ]


def with_instructions_placed(messages: Messages, place: Instructions) -> Messages:
    """Where a template takes no instructions, they join the user's message, or a tool's, that is beside them.

    They are not moved to the top, since the model should read them in order, and the prefix stay cached.
    """
    if place == "anywhere":
        return messages
    placed: Messages = []
    waiting = ""
    for is_instruction, run in groupby(messages, lambda message: message["role"] in _INSTRUCTING):
        first, *rest = run
        if not is_instruction:
            if waiting and first["role"] == "user":
                first = first | {"content": _joined(waiting, first["content"])}
            elif waiting:
                _append_as_user(placed, waiting)
            placed += [first, *rest]
            waiting = ""
        elif placed or place == "nowhere":
            waiting = _joined(*(message["content"] for message in (first, *rest)))
        else:
            placed.append(first | {"content": _joined(*(message["content"] for message in (first, *rest)))})
    if waiting:
        _append_as_user(placed, waiting)
    return placed


def _append_as_user(messages: Messages, text: str) -> None:
    """Templates that insist on alternating roles take no user's message after another, or after a result."""
    if messages and messages[-1]["role"] in ("user", "tool"):
        messages[-1] = messages[-1] | {"content": _joined(messages[-1]["content"], text)}
    else:
        messages.append({"role": "user", "content": text})


def _joined(*paragraphs: str | None) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
