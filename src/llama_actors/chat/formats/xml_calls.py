"""The calls of Qwen3.5 and Qwen3-Coder, whose arguments have no types but those of the tool's schema."""

import json
from contextlib import suppress
from typing import Any

from llama_actors.chat.formats.calls import NAME, Calls, Tools, new_call
from llama_actors.chat.formats.lark import Lark, either, free_text, literal
from llama_actors.chat.formats.reader import Malformed, Reader, Reading
from llama_actors.chat.formats.schemas import Schema, as_object, branches, properties, standalone, type_of
from llama_actors.chat.formats.values import decoded
from llama_actors.errors import InvalidConstraint
from llama_actors.messages import ToolCall

_END = "</parameter>"


class QwenXml(Calls):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, each on its own line."""

    name = "qwen-xml"
    markers = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    separator = "\n"

    def read(self, reader: Reader, tools: Tools) -> Reading[list[ToolCall]]:
        yield from reader.expect(self.opener)
        yield from reader.expect("<function=")
        name = yield from reader.run(NAME)
        yield from reader.expect(">")
        arguments = {}
        while (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
            key = yield from reader.through(">")
            if (yield from reader.take("\n")):
                # No string inside a JSON value can hold this, as it has a line break.
                text = (yield from reader.through(_END + "\n")).removesuffix("\n")
            else:
                text = yield from reader.through(_END)
            arguments[key] = _typed(text, _allowed(tools.get(name, {}), key))
        yield from reader.expect("</tool_call>")
        return [new_call(name, arguments)]

    def call_rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        schema = as_object(parameters)
        required = set(schema.get("required", ()))
        parts = [literal(f"\n<function={name}>\n")]
        for key, value in properties(schema).items():
            argument = " ".join([literal(f"<parameter={key}>\n"), _value_rule(lark, value, parameters)])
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


def _value_rule(lark: Lark, schema: Schema | bool, root: Schema) -> str:
    end = f"\n{_END}\n"
    choices = []
    for branch in branches(schema, root):
        if "const" in branch or branch["type"] in ("boolean", "null"):
            choices += [literal(text + end) for text in _spellings(branch)]
        elif branch["type"] == "string":
            text = free_text(without=[_END], least=branch.get("minLength", 0), most=branch.get("maxLength"))
            choices.append(lark.through(end, text))
        else:
            choices.append(f"{lark.json(standalone(branch, root))} {literal(end)}")
    return either(choices)


def _spellings(branch: Schema) -> list[str]:
    """Templates write scalars as JSON does or as Python does."""
    values = [branch["const"]] if "const" in branch else [None] if branch["type"] == "null" else [True, False]
    as_json = [json.dumps(value, ensure_ascii=False) for value in values if not isinstance(value, str)]
    return as_json + [str(value) for value in values if not isinstance(value, list | dict)]
