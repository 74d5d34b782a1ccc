"""Calls whose arguments are JSON: those of Hermes, Llama 3 and Mistral."""

import json
from typing import Any

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import NAME, Calls, Tools, new_call
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, literal
from llama_actors.chat.formats.reader import Malformed, Reader, Reading
from llama_actors.chat.formats.schemas import Schema
from llama_actors.chat.formats.values import JSON
from llama_actors.messages import ToolCall

_MISTRAL_ID = "/[A-Za-z0-9]{9}/"


class Hermes(Calls):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`"""

    name = "hermes"
    markers: tuple[str, ...] = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    separator = "\n"

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        yield from reader.expect(self.opener)
        call = _as_call((yield from JSON.object(reader)))
        yield from reader.expect("</tool_call>")
        return [call]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        members = _members_rule(lark, name, "arguments", parameters)
        return rf'"\n"? "{{" {members} "}}" "\n"? {lark.text("</tool_call>")}'


class Generic(Hermes):
    """For a template that knows no tools: Hermes's notation as plain text, taught in the prompt."""

    name = "generic"
    markers = ()


class Llama3(Calls):
    """`{"name": "f", "parameters": {"x": 1}}` as the whole reply, perhaps after `<|python_tag|>`."""

    name = "llama3"
    markers = ("<|python_tag|>",)
    opener = "{"
    follows_text = False

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.markers)

    def adapt(self, messages: Messages) -> Messages:
        return history.one_call_each(messages)

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        # Nothing but its shape tells a call from an answer in JSON, which should stream if it can.
        yield from reader.take(*self.markers)
        yield from reader.expect("{")
        yield from reader.spaces()
        if not (yield from reader.peek('"name"', '"type"')):
            raise Malformed
        members = yield from JSON.members(reader)
        call = _as_call(members)
        if call.name not in tools or members.keys().isdisjoint({"parameters", "arguments"}):
            raise Malformed
        yield from reader.take(";")
        return [call]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        return f'{_members_rule(lark, name, "parameters", parameters)} "}}"'

    def calls_rule(self, lark: Lark, tools: Tools, most: int) -> str:
        return self.any_call(lark, tools)


class Mistral(Calls):
    """`[TOOL_CALLS]f[ARGS]{"x": 1}`, in some versions with `[CALL_ID]` and an id after the name."""

    name = "mistral"
    markers: tuple[str, ...] = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    opener = "[TOOL_CALLS]"

    def adapt(self, messages: Messages) -> Messages:
        return history.with_short_ids(messages)

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        yield from reader.expect(self.opener)
        yield from reader.spaces()
        name = yield from reader.run(NAME)
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.run(NAME)
        yield from reader.expect("[ARGS]")
        return [new_call(name, (yield from JSON.object(reader)))]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        identifier = f"({lark.text('[CALL_ID]')} {_MISTRAL_ID})?"
        return f"{literal(name)} {identifier} {lark.text('[ARGS]')} {lark.json(parameters)}"


class MistralList(Mistral):
    """`[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "123456789"}]`"""

    name = "mistral-list"
    markers = ("[TOOL_CALLS]",)

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        yield from reader.expect(self.opener)
        yield from reader.expect("[")
        calls = [_as_call((yield from JSON.object(reader)))]
        while (yield from reader.expect(",", "]")) == ",":
            calls.append(_as_call((yield from JSON.object(reader))))
        return calls

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        identifier = rf'(", \"id\": \"" {_MISTRAL_ID} "\"")?'
        return f'"{{" {_members_rule(lark, name, "arguments", parameters)} {identifier} "}}"'

    def calls_rule(self, lark: Lark, tools: Tools, most: int) -> str:
        call = self.any_call(lark, tools)
        others = f'(", " {call}){{0,{most - 1}}}' if most > 1 else ""
        return f'" "? "[" {call} {others} "]"'


def _as_call(members: dict[str, Any]) -> ToolCall:
    arguments = members.get("arguments", members.get("parameters", {}))
    if not isinstance(arguments, dict) or members.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise Malformed
    return new_call(members.get("name"), arguments)


def _members_rule(lark: Lark, name: str, key: str, parameters: Schema) -> str:
    """In the lexemes of JSON itself, or a longer one would shut out an answer that begins alike."""
    lexemes = ['"name"', ": ", json.dumps(name, ensure_ascii=False), ", ", f'"{key}"', ": "]
    return " ".join([*map(literal, lexemes), lark.json(parameters)])
