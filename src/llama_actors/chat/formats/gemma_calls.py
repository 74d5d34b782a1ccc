"""The calls of Gemma 4, in a notation like JSON with bare keys and a token for a quote."""

import json
import re
from typing import Any

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import NAME, Calls, Tools, new_call
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, either, free_text, literal
from llama_actors.chat.formats.reader import Reader, Reading
from llama_actors.chat.formats.schemas import Schema, as_object, branches, properties, standalone
from llama_actors.chat.formats.values import Notation
from llama_actors.messages import ToolCall

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:{}<]*")


class Gemma4(Calls):
    """`<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>`"""

    name = "gemma4"
    markers = ("<|tool_call>", "<tool_call|>", _QUOTE)
    opener = "<|tool_call>"

    def adapt(self, messages: Messages) -> Messages:
        # The template would write such text after the results, and end the model's turn there.
        return history.preambles_as_reasoning(messages)

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        yield from reader.expect(self.opener)
        yield from reader.expect("call:")
        name = yield from reader.run(NAME)
        arguments = yield from _Notation().object(reader)
        yield from reader.expect("<tool_call|>")
        return [new_call(name, arguments)]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        arguments = _Rules(lark, parameters).object({"properties": {}} | as_object(parameters))
        return f"{literal(f'call:{name}')} {arguments} {lark.text('<tool_call|>')}"


class _Notation(Notation):
    quote = _QUOTE

    def key(self, reader: Reader) -> Reading[str]:
        yield from reader.spaces()
        if (yield from reader.take(_QUOTE)):
            return (yield from self.string(reader))
        return (yield from reader.run(_KEY)).strip()

    def string(self, reader: Reader) -> Reading[str]:
        return reader.through(_QUOTE)


class _Rules:
    """Translates one tool's schema."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._named: dict[str, str] = {}

    def value(self, schema: Schema | bool) -> str:
        key = json.dumps(schema)
        if key not in self._named:
            self._named[key] = self._lark.rule()
            self._lark.define(self._named[key], either(map(self._branch, branches(schema, self._root))))
        return self._named[key]

    def object(self, schema: Schema) -> str:
        others = schema.get("additionalProperties", True)
        if "properties" not in schema and "required" not in schema and others is not False:
            member = f'/[^:{{}}<,\\s]+/ ":" {self.value(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        required_keys = set(schema.get("required", ()))
        # From the last key back, in the template's order: what may follow a brace, and what a member.
        after_brace = after_member = '"}"'
        for key, value in sorted(properties(schema).items(), key=lambda item: item[0].lower(), reverse=True):
            member = f"{literal(key + ':')} {self.value(value)} {after_member}"
            required = key in required_keys
            after_brace = self._lark.rule(member if required else f"{member} | {after_brace}")
            after_member = self._lark.rule(f'"," {member}' if required else f'"," {member} | {after_member}')
        return f'"{{" {after_brace}'

    def _branch(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        match schema["type"]:
            case "object":
                return self.object(schema)
            case "array":
                return self._array(schema)
            case "string":
                text = free_text(
                    without=[_QUOTE], least=schema.get("minLength", 0), most=schema.get("maxLength")
                )
                return f"{self._lark.text(_QUOTE)} {self._lark.through(_QUOTE, text)}"
            case "null":
                return self._constant(None)
            case _:
                return self._lark.json(standalone(schema, self._root))

    def _array(self, schema: Schema) -> str:
        if "prefixItems" in schema:
            return self._list([self.value(item) for item in schema["prefixItems"]], "[]")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return self._list([], "[]")
        item = self.value(schema.get("items", True))
        others = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._lark.text(_QUOTE)} {literal(value)} {self._lark.text(_QUOTE)}"
        if isinstance(value, list):
            return self._list([self._constant(item) for item in value], "[]")
        if isinstance(value, dict):
            return self._list(
                [f"{literal(key + ':')} {self._constant(value[key])}" for key in sorted(value)], "{}"
            )
        return '("null" | "None")' if value is None else literal(json.dumps(value))

    def _list(self, items: list[str], brackets: str) -> str:
        return " ".join([literal(brackets[0]), ' "," '.join(items), literal(brackets[1])])
