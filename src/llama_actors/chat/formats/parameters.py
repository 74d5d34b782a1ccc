"""Takes a tool's JSON schema apart, for formats whose arguments are not JSON."""

import math
from typing import Any, TypeAlias
from urllib.parse import unquote

import msgspec

from llama_actors.actors.tasks import stop_if_abandoned
from llama_actors.constraints.schemas import follow_pointer
from llama_actors.errors import InvalidConstraint

Schema: TypeAlias = dict[str, Any]

_MOST_BRANCHES = 10_000
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}


class _Keywords(msgspec.Struct, rename="camel"):
    """Those that these formats read. A tool's schema reaches them as its caller wrote it."""

    reference: str = msgspec.field(default="", name="$ref")
    type: str | list[str] = ""
    enum: list[Any] = []
    all_of: list[Any] = []
    any_of: list[Any] = []
    one_of: list[Any] = []
    properties: dict[str, Any] = {}
    required: list[str] = []
    prefix_items: list[Any] = []
    min_items: float = 0
    max_items: float = math.inf
    min_length: float = 0
    max_length: float = math.inf


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def branches(schema: Schema | bool, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type`, and with `const` if it has one value."""
    found: list[Schema] = []
    followed: set[str] = set()
    waiting = [schema]
    steps = 0
    while waiting:
        # An `anyOf`, a `oneOf` and an `enum` side by side multiply, and the parser runs on the event loop.
        steps += 1
        if steps + len(waiting) + len(found) > _MOST_BRANCHES:
            raise InvalidConstraint(
                f"a tool's parameter has more than the limit of {_MOST_BRANCHES:,} alternatives"
            )
        stop_if_abandoned()
        part = _checked(waiting.pop())
        if isinstance(part, bool):
            waiting += [{}] if part else []
        elif "$ref" in part:
            if part["$ref"] not in followed:
                followed.add(part["$ref"])
                waiting.append(_merged(part, "$ref", _target(part["$ref"], root)))
        elif "allOf" in part:
            waiting.append(_merged(part, "allOf", *part["allOf"]))
        elif keyword := next((key for key in ("anyOf", "oneOf") if key in part), None):
            waiting += [_merged(part, keyword, choice) for choice in reversed(part[keyword])]
        elif "const" in part or "enum" in part:
            values = [part["const"]] if "const" in part else part["enum"]
            found += [{"type": type_of(value), "const": value} for value in values]
        else:
            types = part.get("type", list(_TYPES.values()))
            found += [part | {"type": name} for name in ([types] if isinstance(types, str) else types)]
    return found


def as_object(root: Schema) -> Schema:
    """The parameters themselves, where the schema only refers to them."""
    return next((branch for branch in branches(root, root) if branch["type"] == "object"), {})


def properties(schema: Schema) -> dict[str, Schema | bool]:
    named = dict.fromkeys(schema.get("required", ()), True) | schema.get("properties", {})
    order = [*schema.get("properties", ()), *named]
    return {key: named[key] for key in order if named[key] is not False}


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of a schema as a schema of its own, which carries whatever it refers to."""
    moved: Schema = _rebased(part)
    return part if moved == part else moved | {"$defs": {"tool": _rebased(root)}}


def _checked(schema: Schema | bool) -> Schema | bool:
    if isinstance(schema, dict):
        schema = {keyword: value for keyword, value in schema.items() if not _says_nothing(keyword, value)}
    try:
        msgspec.convert(schema, _Keywords | bool)
    except msgspec.ValidationError as error:
        raise InvalidConstraint(f"a tool's parameters are not a valid schema: {error}") from None
    return schema


def _says_nothing(keyword: str, value: Any) -> bool:
    """Clients write null for a keyword that they leave out, and draft 3 marked a property as required."""
    return (value is None and keyword != "const") or (keyword == "required" and isinstance(value, bool))


def _rebased(value: Any) -> Any:
    if isinstance(value, list):
        return [_rebased(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item.replace("#", "#/$defs/tool", 1)
        if key == "$ref" and isinstance(item, str)
        else _rebased(item)
        for key, item in value.items()
    }


def _merged(schema: Schema, keyword: str, *others: Schema | bool) -> Schema | bool:
    merged = {key: value for key, value in schema.items() if key != keyword}
    for other in map(_checked, others):
        if other is False:
            return False
        for key, value in ({} if other is True else other).items():
            if key == "properties":
                value = merged.get(key, {}) | value
            elif key == "required":
                value = [*merged.get(key, ()), *value]
            merged[key] = value
    return merged


def _target(reference: str, root: Schema) -> Any:
    """What a reference that leads nowhere allows is unknown, which is to say anything."""
    try:
        target = follow_pointer(unquote(reference), root)[-1]
    except LookupError:
        return True
    return target if reference.partition("/")[0] == "#" and isinstance(target, dict | bool) else True
