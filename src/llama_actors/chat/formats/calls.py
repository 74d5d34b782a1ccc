"""How each family of models writes a tool call: a reader for it, and the grammar that enforces it."""

import json
import re
import secrets
import string
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, TypeAlias

from llama_actors.chat.formats import history
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark, either, free_text, literal
from llama_actors.chat.formats.parameters import Schema, as_object, branches, properties, standalone, type_of
from llama_actors.chat.formats.reader import JSON, Malformed, Notation, Reader, Reading, decoded
from llama_actors.errors import InvalidConstraint
from llama_actors.messages import ToolCall

Tools: TypeAlias = dict[str, Schema]
"""Each tool's parameters, by its name."""

MOST_CALLS = 16
"""In one constrained reply. A weak model that may always call again never stops."""

_NAME = re.compile(r'[^\s<>\[\]{}"]*')
_MISTRAL_ID = "/[A-Za-z0-9]{9}/"
_XML_END = "</parameter>"
_QUOTE = '<|"|>'  # Gemma 4 has a token for a quotation mark.
_GEMMA_KEY = re.compile(r"[^:{}<]*")


def new_call(name: object, arguments: dict[str, Any]) -> ToolCall:
    if not isinstance(name, str) or not name:
        raise Malformed
    # The only kind of id that Mistral's templates take, and as good as any for the others.
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return ToolCall(name, arguments=arguments, id=identifier)


class Calls(ABC):
    name: str
    markers: tuple[str, ...]
    """The parts of a call that may be control tokens."""
    opener: str
    """What a call begins with."""
    separator = ""
    follows_text = True
    """Whether a call may come anywhere in a reply, or only at its start."""

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener,)

    def adapt(self, messages: Messages) -> Messages:
        """Bring earlier calls and their results into the shape that this family's templates take."""
        return messages

    @abstractmethod
    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        """Read from an opener on, or raise `Malformed`."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        """One call to this tool, after its opener."""

    def calls_rule(self, lark: Lark, tools: Tools, most: int) -> str:
        """Up to so many calls, after the first one's opener."""
        call = self.any_call(lark, tools)
        another = f"{lark.text(self.separator)} {lark.text(self.opener)} {call}"
        return f"{call} ({another}){{0,{most - 1}}}" if most > 1 else call

    def any_call(self, lark: Lark, tools: Tools) -> str:
        return lark.rule(either(self.call_rule(lark, *tool) for tool in tools.items()))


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
        name = yield from reader.run(_NAME)
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.run(_NAME)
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


class QwenXml(Calls):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, each on its own line.

    Only the tool's schema tells the type of an argument.
    """

    name = "qwen-xml"
    markers = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    separator = "\n"

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        yield from reader.expect(self.opener)
        yield from reader.expect("<function=")
        name = yield from reader.run(_NAME)
        yield from reader.expect(">")
        arguments = {}
        while (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
            key = yield from reader.through(">")
            if (yield from reader.take("\n")):
                # No string inside a JSON value can hold this, as it has a line break.
                text = (yield from reader.through(_XML_END + "\n")).removesuffix("\n")
            else:
                text = yield from reader.through(_XML_END)
            arguments[key] = _typed(text, _allowed(tools.get(name, {}), key))
        yield from reader.expect("</tool_call>")
        return [new_call(name, arguments)]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        schema = as_object(parameters)
        required = set(schema.get("required", ()))
        parts = [literal(f"\n<function={name}>\n")]
        for key, value in properties(schema).items():
            argument = " ".join([literal(f"<parameter={key}>\n"), _xml_value_rule(lark, value, parameters)])
            parts.append(argument if key in required else f"({argument})?")
        return " ".join([*parts, lark.text("</function>\n</tool_call>")])


def _allowed(root: Schema, key: str) -> list[Schema]:
    """A schema that cannot be read allows anything, since a parser must not raise."""
    with suppress(InvalidConstraint):
        return branches(as_object(root).get("properties", {}).get(key, True), root)
    return branches(True, root)


def _typed(text: str, allowed: list[Schema]) -> Any:
    """Text that fits no type stays text, for whoever validates the arguments to refuse."""
    types = {branch["type"] for branch in allowed}
    if types != {"string"} and {"type": "string", "const": text} not in allowed:
        with suppress(Malformed):
            value = decoded(text.strip())
            kind = type_of(value)
            is_allowed = kind in types - {"string"} or (kind == "integer" and "number" in types)
            if is_allowed or "string" not in types:
                return value
    return text


def _xml_value_rule(lark: Lark, schema: Schema | bool, root: Schema) -> str:
    end = f"\n{_XML_END}\n"
    choices = []
    for branch in branches(schema, root):
        if "const" in branch or branch["type"] in ("boolean", "null"):
            choices += [literal(text + end) for text in _spellings(branch)]
        elif branch["type"] == "string":
            text = free_text(
                without=[_XML_END], least=branch.get("minLength", 0), most=branch.get("maxLength")
            )
            choices.append(lark.through(end, text))
        else:
            choices.append(f"{lark.json(standalone(branch, root))} {literal(end)}")
    return either(choices)


def _spellings(branch: Schema) -> list[str]:
    """Templates write scalars as JSON does or as Python does."""
    values = [branch["const"]] if "const" in branch else [None] if branch["type"] == "null" else [True, False]
    as_json = [json.dumps(value, ensure_ascii=False) for value in values if not isinstance(value, str)]
    return as_json + [str(value) for value in values if not isinstance(value, list | dict)]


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
        name = yield from reader.run(_NAME)
        arguments = yield from _GemmaNotation().object(reader)
        yield from reader.expect("<tool_call|>")
        return [new_call(name, arguments)]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        arguments = _GemmaRules(lark, parameters).object({"properties": {}} | as_object(parameters))
        return f"{literal(f'call:{name}')} {arguments} {lark.text('<tool_call|>')}"


class _GemmaNotation(Notation):
    quote = _QUOTE

    def key(self, reader: Reader) -> Reading[str]:
        yield from reader.spaces()
        if (yield from reader.take(_QUOTE)):
            return (yield from self.string(reader))
        return (yield from reader.run(_GEMMA_KEY)).strip()

    def string(self, reader: Reader) -> Reading[str]:
        return reader.through(_QUOTE)


class _GemmaRules:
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


FAMILIES = (
    ("<tool_call>", Hermes()),
    ("<tool_call>", QwenXml()),
    ("[TOOL_CALLS]", Mistral()),
    ("[TOOL_CALLS]", MistralList()),
    ("<|tool_call>", Gemma4()),
    ("<|start_header_id|>ipython", Llama3()),
)
"""Each with a text that its templates have."""
