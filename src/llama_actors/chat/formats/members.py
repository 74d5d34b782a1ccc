"""Arguments that are written one by one, each between fixed text, rather than as a JSON object."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from llama_actors.chat.formats.calls import Tools, new_call
from llama_actors.chat.formats.lark import NOTHING, Lark, either, free_text, literal, optional
from llama_actors.chat.formats.notation import Notation, decoded
from llama_actors.chat.formats.parameters import Schema, as_object, branches, properties, standalone, type_of
from llama_actors.chat.formats.patterns import Match, leading_space, match, trailing_space, words
from llama_actors.chat.formats.reader import Malformed, Reader, Reading
from llama_actors.errors import InvalidConstraint
from llama_actors.messages import ToolCall

_OPEN_STRING = r'"(?:[^"\\\n]|\\.)*+'
_ENDS_IN_STRING = re.compile(rf"""[\[{{](?:[^"']|{_OPEN_STRING}")*+{_OPEN_STRING}""")


class Form(NamedTuple):
    """What stands between a key and a value of this JSON type, and what follows the value."""

    type: str
    middle: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Members:
    """`<parameter=x>1</parameter>`, `x=1, y='a'` and the like."""

    first: str
    """White space before the first member."""
    before: str
    """What comes before each key."""
    separator: str
    forms: tuple[Form, ...]
    """One for each type, and another for strings that the template sets apart, as in CDATA."""
    notation: Notation | None
    """None if strings are not quoted. A value is then all the text up to `after`."""
    sorts_keys: bool

    @property
    def patterns(self) -> tuple[str, ...]:
        quote = self.notation.quote if self.notation else ""
        return (self.before, self.separator, quote, *(form.middle + " " + form.after for form in self.forms))

    def read(
        self, reader: Reader, opening: Match, closings: Sequence[str], tools: Tools
    ) -> Reading[ToolCall]:
        arguments: dict[str, Any] = {}
        colon, before = words(self.forms[0].middle)[0], self.before
        while (yield from match(reader, [*closings, before])).pattern not in closings:
            if self.notation:
                key = yield from self.notation.key(reader, colon[0])
                yield from match(reader, [self.forms[0].middle])
                arguments[key] = yield from self.notation.value(reader)
                yield from match(reader, [self.forms[0].after])
            else:
                pieces: list[str] = []
                yield from reader.stream(pieces.append, colon)
                key = "".join(pieces).strip()
                arguments[key] = yield from self._bare_value(
                    reader, _allowed(tools.get(opening.name, {}), key)
                )
            before = self.separator + self.before
        return new_call(opening.name, arguments)

    def _bare_value(self, reader: Reader, allowed: list[Schema]) -> Reading[Any]:
        found = yield from match(reader, [form.middle for form in self.forms])
        forms = [form for form in self.forms if form.middle == found.pattern]
        space, after = trailing_space(found.pattern), forms[0].after
        allowed = [branch for branch in allowed if any(branch["type"] == form.type for form in forms)]
        is_json = all(branch["type"] != "string" for branch in allowed)
        pieces = [found.spaces + (yield from reader.spaces())]
        # A value on a line of its own may quote its closing tag in the middle of a line.
        ends = (after, after.lstrip() + "\n") if space and pieces[0].startswith(space) else (after.lstrip(),)
        reopened = ""
        while True:
            stretch: list[str] = []
            if not (end := (yield from reader.stream(stretch.append, *ends))):
                raise Malformed
            yield from reader.take(end)
            pieces.append("".join(stretch))
            if not (is_json and _ENDS_IN_STRING.fullmatch(reopened + pieces[-1])):  # JSON may quote it too.
                break
            pieces.append(end)
            reopened = '["'
        text = "".join(pieces).removeprefix(space)
        return _typed(text if end == after else text.removesuffix(leading_space(after)), allowed)

    def rule(self, lark: Lark, name: str, parameters: Schema) -> str:
        schema = as_object(parameters)
        raw_strings = _RawStrings(lark, parameters, self.notation.quote if self.notation else "")
        first, before, separator = map(lark.text, (self.first, self.before, self.separator))

        def after_key(branch: Schema) -> str:
            _, middle, after = next(form for form in self.forms if form.type == branch["type"])
            if self.notation is None:
                return f"{lark.text(middle)} {_bare_rule(lark, branch, parameters, after)}"
            if self.notation.has_raw_strings:
                value = raw_strings.branch(branch)
            else:
                value = _quoted_rule(lark, branch, parameters, self.notation.quote)
            return f"{lark.text(middle)} {value} {lark.text(after)}"

        def member(key: str, value: Schema | bool) -> str:
            return f"{before} {key} {either(map(after_key, branches(value, parameters)))}"

        if _is_free_form(schema):
            any_member = lark.rule(member(r"/[\w.-]+/", schema.get("additionalProperties", True)))
            return f"({first} {any_member} ({separator} {any_member})*)?"
        listed = _sorted(properties(schema).items()) if self.sorts_keys else properties(schema).items()
        members = [(member(literal(key), value), key in schema.get("required", ())) for key, value in listed]
        # With no member, some templates still write the white space before the first.
        return _series(lark, members, first, separator, empty=optional(first) or NOTHING)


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


def _bare_rule(lark: Lark, branch: Schema, root: Schema, after: str) -> str:
    if "const" in branch or branch["type"] in ("boolean", "null"):
        return either(lark.through(after, literal(text) or NOTHING) for text in _spellings(branch))
    if branch["type"] == "string":
        return lark.through(after, _string_text(branch, words(after)[0]))
    return f"{lark.json(standalone(branch, root))} {lark.text(after)}"


def _quoted_rule(lark: Lark, branch: Schema, root: Schema, quote: str) -> str:
    if branch["type"] in ("boolean", "null"):
        return either(map(literal, _spellings(branch)))
    choices = [lark.json(standalone(branch, root))]
    if (
        branch["type"] == "string"
        and quote != '"'
        and branch.keys().isdisjoint({"const", "pattern", "format"})
    ):
        choices.append(literal(quote) + " " + lark.through(quote, _string_text(branch, quote, "\\")))
    return either(choices)


def _string_text(branch: Schema, *without: str) -> str:
    return free_text(without=without, least=branch.get("minLength", 0), most=branch.get("maxLength"))


def _spellings(branch: Schema) -> list[str]:
    """Templates write scalars as JSON does or as Python does."""
    values = [branch["const"]] if "const" in branch else [None] if branch["type"] == "null" else [True, False]
    as_json = [json.dumps(value, ensure_ascii=False) for value in values if not isinstance(value, str)]
    return as_json + [str(value) for value in values if not isinstance(value, list | dict)]


def _sorted(members: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """As Jinja's `dictsort` does."""
    return sorted(members, key=lambda member: member[0].lower())


def _is_free_form(schema: Schema) -> bool:
    return (
        schema.keys().isdisjoint({"properties", "required"})
        and schema.get("additionalProperties") is not False
    )


def _series(
    lark: Lark, members: list[tuple[str, bool]], first: str, separator: str, empty: str = NOTHING
) -> str:
    """Members in their order, of which any may be left out that is not required."""
    # From the last one back: what may come at the start, and what may come after a member.
    at_start, after_member = empty, NOTHING
    for member, required in reversed(members):
        rest = lark.rule(f"{member} {after_member}")
        at_start = f"{first} {rest}" if required else lark.rule(f"{first} {rest} | {at_start}")
        after_member = lark.rule(
            f"{separator} {rest}" if required else f"{separator} {rest} | {after_member}"
        )
    return at_start


class _RawStrings:
    """Translates one tool's schema for a notation with bare keys, whose strings lie between two markers."""

    def __init__(self, lark: Lark, root: Schema, quote: str) -> None:
        self._lark, self._root, self._quote = lark, root, quote
        self._named: dict[str, str] = {}

    def branch(self, schema: Schema) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        match schema["type"]:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                text = _string_text(schema, self._quote)
                return f"{self._lark.text(self._quote)} {self._lark.through(self._quote, text)}"
            case "null":
                return self._constant(None)
            case _:
                return self._lark.json(standalone(schema, self._root))

    def _value(self, schema: Schema | bool) -> str:
        key = json.dumps(schema)
        if key not in self._named:
            self._named[key] = self._lark.rule()
            self._lark.define(self._named[key], either(map(self.branch, branches(schema, self._root))))
        return self._named[key]

    def _object(self, schema: Schema) -> str:
        if _is_free_form(schema):
            member = rf"""/[^:{{}}<,"'\s]+/ ":" {self._value(schema.get("additionalProperties", True))}"""
            return f'"{{" ({member} ("," {member})*)? "}}"'
        members = [
            (f"{literal(key + ':')} {self._value(value)}", key in schema.get("required", ()))
            for key, value in _sorted(properties(schema).items())
        ]
        return " ".join(['"{"', _series(self._lark, members, "", '","'), '"}"'])

    def _array(self, schema: Schema) -> str:
        if "prefixItems" in schema:
            return self._list([self._value(item) for item in schema["prefixItems"]], "[]")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return self._list([], "[]")
        item = self._value(schema.get("items", True))
        others = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._lark.text(self._quote)} {literal(value)} {self._lark.text(self._quote)}"
        if isinstance(value, list):
            return self._list([self._constant(item) for item in value], "[]")
        if isinstance(value, dict):
            return self._list(
                [f"{literal(key + ':')} {self._constant(value[key])}" for key in sorted(value)], "{}"
            )
        return '("null" | "None")' if value is None else literal(json.dumps(value))

    def _list(self, items: list[str], brackets: str) -> str:
        return " ".join([literal(brackets[0]), ' "," '.join(items), literal(brackets[1])])
