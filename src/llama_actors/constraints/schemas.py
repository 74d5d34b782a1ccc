"""Rewrites a JSON schema into one that llguidance enforces in full, or refuses it.

Left to itself llguidance takes options from the schema, reads keywords by the draft that the schema
names, and recurses without bound. So it is shown only what is written here, keyword by keyword.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from llama_actors.constraints import keywords
from llama_actors.constraints.keywords import expect, refusal
from llama_actors.errors import InvalidConstraint

MAX_SIZE = 1_000_000
"""Characters in a schema or a list of choices."""
MAX_DEPTH = 100
"""Objects and arrays inside one another, in a schema as it is written."""
MAX_REFERENCE_DEPTH = 500
"""Levels in the longest chain that a schema's `$ref`s could make."""

_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    # No \u escapes: with them, an extra key could spell a declared one and replace its value.
    "json_allowed_escapes": 'nrbtf"\\',
}


def plain_copy(schema: object) -> Any:
    """A copy made of JSON's own types, within the limits. A cycle is refused for its depth."""
    room = MAX_SIZE

    def copy(value: object, depth: int) -> Any:
        nonlocal room
        room -= len(value) + 4 if isinstance(value, str) else 4
        if room < 0:
            raise InvalidConstraint(f"the schema is larger than the limit of {MAX_SIZE:,} characters")
        if isinstance(value, Mapping | list | tuple) and depth == MAX_DEPTH:
            raise InvalidConstraint(f"the schema is nested deeper than the limit of {MAX_DEPTH} levels")
        match value:
            case Mapping() if all(isinstance(key, str) for key in value):
                return {copy(key, depth): copy(item, depth + 1) for key, item in value.items()}
            case Mapping():
                raise InvalidConstraint("the schema has a key that is not a string")
            case list() | tuple():
                return [copy(item, depth + 1) for item in value]
            case str() if value.encode(errors="replace").decode() != value:
                raise InvalidConstraint("the schema has a lone surrogate, so it is not valid Unicode")
            case int() | float() if not abs(value) < 2**1024:
                raise InvalidConstraint("the schema has a number that is not finite, or is too large")
            case None | str() | int() | float():
                return value
        raise InvalidConstraint(f"the schema holds a {type(value).__name__}, which is not JSON")

    return copy(schema, 0)


def strict_schema(schema: object) -> dict[str, Any]:
    return _Rewriter(plain_copy(schema)).document()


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


class _Rewriter:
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
                raise refusal("$ref", "#", f"references nest past the limit of {MAX_REFERENCE_DEPTH} levels")
            self._deepest_reference = 0
            pointer = self._pending.pop()
            target, rebased = self._find(pointer)
            definitions[self._names[pointer]] = self._rewrite(target, pointer, 1, rebased=rebased)
        return {**root, "$defs": definitions, "x-guidance": _OPTIONS}

    def _rewrite(self, schema: Any, where: str, depth: int, *, rebased: bool) -> dict[str, Any]:
        if isinstance(schema, bool):
            return {} if schema else {"anyOf": []}
        if not isinstance(schema, dict):
            raise InvalidConstraint(f"the schema at {where} must be an object or a boolean")
        rebased = rebased or self._has_own_base(schema)

        def inner(child: Any, step: str) -> dict[str, Any]:
            return self._rewrite(child, f"{where}/{step}", depth + 1, rebased=rebased)

        result: dict[str, Any] = {}
        for keyword, value in _modernized(schema).items():
            if keyword not in keywords.ENFORCED:
                keywords.check_annotation(keyword, value, where)
            elif keyword == "$ref":
                self._deepest_reference = max(self._deepest_reference, depth)
                result[keyword] = self._refer(value, where, rebased=rebased)
            elif keyword in keywords.ONE_SCHEMA:
                result[keyword] = inner(value, keyword)
            elif keyword in keywords.SCHEMA_LISTS:
                items = enumerate(expect(list, keyword, value, where))
                result[keyword] = [inner(item, f"{keyword}/{index}") for index, item in items]
            elif keyword in keywords.SCHEMA_MAPS:
                named = expect(dict, keyword, value, where).items()
                result[keyword] = {name: inner(item, f"{keyword}/{name}") for name, item in named}
            else:
                result[keyword] = keywords.enforceable(keyword, value, schema, where)
        if "format" in result:
            result.setdefault("allOf", []).append(keywords.FORMATS[result.pop("format")])
        # llguidance reads the keywords on each side of a combiner apart, though some depend on others.
        return dict(sorted(result.items(), key=lambda item: item[0] in keywords.COMBINERS))

    def _refer(self, reference: Any, where: str, *, rebased: bool) -> str:
        base, _, fragment = expect(str, "$ref", reference, where).partition("#")
        own_base = str(self._root.get(self._id_keyword, "")).partition("#")[0]
        if base not in ("", own_base) or fragment[:1] not in ("", "/"):
            raise refusal("$ref", where, f"{reference!r} is not a pointer into this schema, like #/$defs/a")
        if rebased:
            raise refusal("$ref", where, f"it is inside a subschema with its own {self._id_keyword!r}")
        pointer = f"#{unquote(fragment)}"
        if pointer not in self._names:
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


def _modernized(schema: dict[str, Any]) -> dict[str, Any]:
    """Older drafts wrote a tuple with a list of `items`."""
    modern = dict(schema)
    rest = modern.pop("additionalItems", True)
    if isinstance(modern.get("items"), list) and "prefixItems" not in modern:
        modern["prefixItems"], modern["items"] = modern["items"], rest
    return modern
