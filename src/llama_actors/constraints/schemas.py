"""Rewrites a JSON schema into one that llguidance enforces in full, or refuses it.

Left to itself llguidance takes options from the schema, reads keywords by the draft that the schema
names, and recurses without bound. So it is shown only what is written here, keyword by keyword.
"""

import difflib
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from llama_actors.errors import InvalidConstraint

MAX_SIZE = 1_000_000
"""Characters in a schema or a list of choices."""
MAX_DEPTH = 100
"""Objects and arrays inside one another, in a schema as it is written."""
MAX_REFERENCE_DEPTH = 500
"""Levels in the longest chain that a schema's `$ref`s could make."""
MAX_REGEX_SIZE = 10_000
MAX_PROPERTIES = 1_000
MAX_ITEMS = 10_000

_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    # No \u escapes: with them, an extra key could spell a declared one and replace its value.
    "json_allowed_escapes": 'nrbtf"\\',
}

_ONE_SCHEMA = {"items", "additionalProperties"}
_SCHEMA_LISTS = {"prefixItems", "allOf", "anyOf", "oneOf"}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_BOUNDS = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
_COMBINERS = {"const", "enum", "allOf", "anyOf", "oneOf", "$ref"}
_ENFORCED = {"type", "required", "pattern", "format", "multipleOf"}.union(
    _ONE_SCHEMA, _SCHEMA_LISTS, _SCHEMA_MAPS, _BOUNDS, _COUNTS, _COMBINERS
)
_UNENFORCED = {
    *("not", "if", "then", "else", "contains", "uniqueItems", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy", "x-guidance"),
}
_SPELLINGS = {keyword.lower(): keyword for keyword in _ENFORCED | _UNENFORCED}

INTEGER = "-?(0|[1-9][0-9]*)"
DECIMAL = rf"^{INTEGER}(\.[0-9]+)?$"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-..|02-([01].|2[0-8]))|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
# llguidance's own formats allow the year 0, 29 February in any year, and a leap second in any minute.
_FORMATS: dict[str, dict[str, Any]] = {
    "date": {"format": "date", "pattern": f"^{_DATE}"},
    "time": {"format": "time", "pattern": "^..:..:[0-5]"},
    "date-time": {"format": "date-time", "pattern": f"^{_DATE}T..:..:[0-5]"},
    **{name: {"format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": 1 - 10**18, "maximum": 10**18 - 1},
    "float": {},
    "double": {},
}


def plain_copy(schema: object) -> Any:
    """A copy made of JSON's own types, within the limits. A cycle is refused for its depth."""
    room = MAX_SIZE

    def copy(value: object, depth: int) -> Any:
        nonlocal room
        room -= len(value) + 4 if isinstance(value, str) else 4
        if room < 0:
            raise InvalidConstraint(f"the schema is larger than the limit of {MAX_SIZE:,} characters")
        if isinstance(value, str):
            if not value.isascii() and value.encode(errors="replace").decode() != value:
                raise InvalidConstraint("the schema has a lone surrogate, so it is not valid Unicode")
            return value
        if value is None or isinstance(value, (int, float)):
            if value and not abs(value) <= sys.float_info.max:
                raise InvalidConstraint("the schema has a number that is not finite, or is too large")
            return value
        if depth == MAX_DEPTH:
            raise InvalidConstraint(f"the schema is nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(value, (list, tuple)):
            return [copy(item, depth + 1) for item in value]
        if not isinstance(value, (dict, Mapping)):
            raise InvalidConstraint(f"the schema holds a {type(value).__name__}, which is not JSON")
        return {copy(_key(key), depth): copy(item, depth + 1) for key, item in value.items()}

    return copy(schema, 0)


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise InvalidConstraint("the schema has a key that is not a string")
    return key


def strict_schema(schema: object) -> dict[str, Any]:
    return _Strict(plain_copy(schema)).document() | {"x-guidance": _OPTIONS}


def follow_pointer(pointer: str, root: Any) -> list[Any]:
    """Each value on the way along a pointer like `#/$defs/a`, from the root on. Raises `LookupError`."""
    path = [root]
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            path.append(path[-1][int(key) if isinstance(path[-1], list) else key])
        except (TypeError, ValueError):
            raise LookupError(key) from None
    return path


def mapping_schema(key: dict[str, Any], value: dict[str, Any]) -> dict[str, Any]:
    """The schema of a dict whose keys and values have these schemas."""
    if key in ({}, {"type": "string"}):
        return {"type": "object", "additionalProperties": value}
    if "enum" in key:
        keys = {"properties": dict.fromkeys(map(str, key["enum"]), value)}
    elif key == {"type": "integer"}:
        keys = {"patternProperties": {f"^{INTEGER}$": value}}
    else:
        raise TypeError("a dict's keys must be plain str or int, an enum or a Literal")
    return {"type": "object", **keys, "additionalProperties": False}


class Rewriter:
    """Copies the keywords that constrain, and gathers whatever they refer to under `$defs`."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._names: dict[str, str] = {}
        self._pending: list[str] = []
        self._deepest_reference = 0
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._id_keyword = "id" if "draft-03" in draft or "draft-04" in draft else "$id"

    def document(self) -> dict[str, Any]:
        root = self._rewrite(self._root, "#", 1, rebased=False)
        definitions, chain = {}, 0
        while self._pending:
            # A chain passes through each definition at most once, whichever order it takes.
            chain += self._deepest_reference
            if chain > MAX_REFERENCE_DEPTH:
                raise _refusal("$ref", "#", f"references nest past the limit of {MAX_REFERENCE_DEPTH} levels")
            self._deepest_reference = 0
            pointer = self._pending.pop()
            target, rebased = self._find(pointer)
            definitions[self._names[pointer]] = self._rewrite(target, pointer, 1, rebased=rebased)
        if isinstance(root, bool):
            root = {} if root else {"anyOf": []}
        return {**root, "$defs": definitions}

    def refused(self, error: InvalidConstraint) -> None:
        """Hears of each keyword that cannot be enforced. If this returns, the keyword is left out."""
        raise error

    def finished(self, result: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
        """Has the last word on each subschema, once those inside it have been rewritten."""
        return result

    def _rewrite(self, schema: Any, where: str, depth: int, *, rebased: bool) -> dict[str, Any] | bool:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self.refused(InvalidConstraint(f"the schema at {where} must be an object or a boolean"))
            return {}
        rebased = rebased or self._has_own_base(schema)

        def inner(child: Any, step: str) -> dict[str, Any] | bool:
            return self._rewrite(child, f"{where}/{step}", depth + 1, rebased=rebased)

        schema = modernized(schema)
        if "anyOf" not in schema and self._branches_have_distinct_tags(schema):
            schema["anyOf"] = schema.pop("oneOf")
        result: dict[str, Any] = {}
        for keyword, value in schema.items():
            try:
                if keyword not in _ENFORCED:
                    _check_annotation(keyword, value, where)
                elif keyword == "$ref":
                    self._deepest_reference = max(self._deepest_reference, depth)
                    result[keyword] = self._refer(value, where, rebased=rebased)
                elif keyword in _ONE_SCHEMA:
                    result[keyword] = inner(value, keyword)
                elif keyword in _SCHEMA_LISTS:
                    items = enumerate(_expect(list, keyword, value, where))
                    result[keyword] = [inner(item, f"{keyword}/{index}") for index, item in items]
                elif keyword in _SCHEMA_MAPS:
                    named = _expect(dict, keyword, value, where).items()
                    result[keyword] = {name: inner(item, f"{keyword}/{name}") for name, item in named}
                else:
                    result[keyword] = _enforceable(keyword, value, schema, where)
            except InvalidConstraint as error:
                self.refused(error)
        return self.finished(result, schema)

    def _branches_have_distinct_tags(self, schema: dict[str, Any]) -> bool:
        """Whether a `oneOf` is told apart by constants. llguidance cannot see that if they are numbers."""
        # Any of these errors means that the schema has another shape.
        with suppress(LookupError, TypeError, AttributeError, InvalidConstraint):
            branches = list(map(self._followed, schema["oneOf"]))
            if all("const" in branch or "enum" in branch for branch in branches):
                return _are_distinct(branches)
            if all(branch.get("type", schema.get("type")) == "object" for branch in branches):
                required = ({*schema.get("required", ()), *branch.get("required", ())} for branch in branches)
                return any(
                    _are_distinct([self._followed(branch["properties"].get(key, {})) for branch in branches])
                    for key in set.intersection(*required)
                )
        return False

    def _followed(self, schema: dict[str, Any]) -> dict[str, Any]:
        target = self._find(unquote(schema["$ref"]))[0] if schema.get("$ref", "").startswith("#/") else {}
        return modernized(target | schema)

    def _refer(self, reference: Any, where: str, *, rebased: bool) -> str:
        base, _, fragment = _expect(str, "$ref", reference, where).partition("#")
        own_base = str(self._root.get(self._id_keyword, "")).partition("#")[0]
        if base not in ("", own_base) or fragment[:1] not in ("", "/"):
            raise _refusal("$ref", where, f"{reference!r} is not a pointer into this schema, like #/$defs/a")
        if rebased:
            raise _refusal("$ref", where, f"it is inside a subschema with its own {self._id_keyword!r}")
        pointer = f"#{unquote(fragment)}"
        if pointer not in self._names:
            self._find(pointer)
            self._names[pointer] = str(len(self._names))
            self._pending.append(pointer)
        return f"#/$defs/{self._names[pointer]}"

    def _find(self, pointer: str) -> tuple[Any, bool]:
        try:
            path = follow_pointer(pointer, self._root)
        except LookupError:
            raise InvalidConstraint(f"'$ref' points to {pointer}, which is not in the schema") from None
        return path[-1], any(map(self._has_own_base, path))

    def _has_own_base(self, schema: Any) -> bool:
        name = schema.get(self._id_keyword) if isinstance(schema, dict) and schema is not self._root else None
        return isinstance(name, str) and name[:1] not in ("", "#")


class _Strict(Rewriter):
    def finished(self, result: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
        if "format" in result:
            result.setdefault("allOf", []).append(_FORMATS[result.pop("format")])
        # llguidance reads the keywords on each side of a combiner apart, though some depend on others.
        return dict(sorted(result.items(), key=lambda item: item[0] in _COMBINERS))


def modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """One level of a schema, with the idioms of older drafts, OpenAPI and zod put in plainer keywords."""
    modern = dict(schema)
    rest = modern.pop("additionalItems", True)
    if isinstance(modern.get("items"), list) and "prefixItems" not in modern:
        modern["prefixItems"], modern["items"] = modern["items"], rest
    if modern.get("propertyNames") in ({}, {"type": "string"}):
        del modern["propertyNames"]
    if modern.get("not") == {}:
        del modern["not"]
        modern["anyOf"] = []
    if modern.pop("nullable", False) is True:
        if not _COMBINERS.isdisjoint(modern):
            return {"anyOf": [modern, {"type": "null"}]}
        if types := modern.get("type"):
            modern["type"] = [*types, "null"] if isinstance(types, list) else [types, "null"]
    return modern


def _are_distinct(schemas: list[dict[str, Any]]) -> bool:
    """Whether each lists its values, and no two list the same. In JSON, 1 is 1.0 but is not true."""
    lists = [[schema["const"]] if "const" in schema else schema.get("enum", []) for schema in schemas]
    values = [(isinstance(value, bool), value) for values in lists for value in values]
    return all(lists) and len(set(values)) == len(values)


def _check_annotation(keyword: str, value: Any, where: str) -> None:
    """JSON Schema gives an unknown keyword no meaning, but its author may have: refuse what looks meant."""
    if keyword == "uniqueItems" and value is False:
        return
    if keyword in _UNENFORCED or keyword.startswith(("min", "max")):
        raise _refusal(keyword, where, "it is not supported")
    if keyword.startswith(("x-", "_", "@")):
        return
    if meant := _lookalike(keyword[:40].lower()):
        raise _refusal(keyword, where, f"did you mean {meant!r}?")


def _enforceable(keyword: str, value: Any, schema: dict[str, Any], where: str) -> Any:
    if keyword == "required":
        _expect(list, keyword, value, where)
    elif keyword == "format" and _expect(str, keyword, value, where) not in _FORMATS:
        raise _refusal(keyword, where, f"{value!r} is not one of {', '.join(_FORMATS)}")
    elif keyword == "pattern" and len(_expect(str, keyword, value, where)) > MAX_REGEX_SIZE:
        raise _refusal(keyword, where, f"it is larger than the limit of {MAX_REGEX_SIZE:,} characters")
    elif keyword in ("const", "enum"):
        _check_literal(keyword, value, where)
    elif keyword in _BOUNDS and isinstance(value, int) and float(value) != value:
        # llguidance holds numbers as doubles, so round towards the inside of the range.
        return math.nextafter(value, math.inf if keyword.lower().endswith("minimum") else -math.inf)
    elif keyword in _COUNTS:
        if not isinstance(value, int | float) or not 0 <= value < 2**32 - 1 or value != int(value):
            raise _refusal(keyword, where, "it must be a whole number, from 0 to about 4 billion")
        if keyword.endswith(("Items", "Properties")) and value > MAX_ITEMS:
            raise _refusal(keyword, where, f"the limit is {MAX_ITEMS:,}")
        required = _expect(list, "required", schema.get("required", []), where)
        if keyword == "minProperties" and value > len(set(map(str, required))) + 1:
            raise _refusal(keyword, where, "a grammar cannot keep the keys that it counts distinct")
        return int(value)
    return value


@lru_cache(256)
def _lookalike(keyword: str) -> str | None:
    guesses = difflib.get_close_matches(keyword, _SPELLINGS, n=1, cutoff=0.85)
    return _SPELLINGS[guesses[0]] if guesses else None


def _check_literal(keyword: str, value: Any, where: str) -> None:
    if isinstance(value, dict):
        value = list(_expect(dict, keyword, value, where).values())
    if isinstance(value, list):
        for item in value:
            _check_literal(keyword, item, where)
    elif isinstance(value, int | float) and abs(value) > 2**53:
        raise _refusal(keyword, where, f"{value} is beyond 2**53, where numbers stop being exact")


def _expect(kind: type, keyword: str, value: Any, where: str) -> Any:
    if not isinstance(value, kind):
        raise _refusal(keyword, where, f"it must be a {kind.__name__}, not {type(value).__name__}")
    if isinstance(value, dict | list) and len(value) > MAX_PROPERTIES:
        raise _refusal(keyword, where, f"it has more than the limit of {MAX_PROPERTIES:,} entries")
    return value


def _refusal(keyword: str, where: str, reason: str) -> InvalidConstraint:
    return InvalidConstraint(f"cannot enforce {keyword!r} at {where}: {reason}")
