"""The keywords of JSON Schema: which of them a grammar can enforce, and with what values."""

import difflib
import math
from functools import lru_cache
from typing import Any

from llama_actors.errors import InvalidConstraint

MAX_REGEX_SIZE = 10_000
MAX_PROPERTIES = 1_000
MAX_ITEMS = 10_000

ONE_SCHEMA = {"items", "additionalProperties"}
SCHEMA_LISTS = {"prefixItems", "allOf", "anyOf", "oneOf"}
SCHEMA_MAPS = {"properties", "patternProperties"}
_BOUNDS = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}
_COUNTS = {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
COMBINERS = {"const", "enum", "allOf", "anyOf", "oneOf", "$ref"}
ENFORCED = {"type", "required", "pattern", "format", "multipleOf"}.union(
    ONE_SCHEMA, SCHEMA_LISTS, SCHEMA_MAPS, _BOUNDS, _COUNTS, COMBINERS
)
_UNENFORCED = {
    *("not", "if", "then", "else", "contains", "uniqueItems", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy", "x-guidance"),
}
_SPELLINGS = {keyword.lower(): keyword for keyword in ENFORCED | _UNENFORCED}

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-..|02-([01].|2[0-8]))|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
# llguidance's own formats allow the year 0, 29 February in any year, and a leap second in any minute.
FORMATS: dict[str, dict[str, Any]] = {
    "date": {"format": "date", "pattern": f"^{_DATE}"},
    "time": {"format": "time", "pattern": "^..:..:[0-5]"},
    "date-time": {"format": "date-time", "pattern": f"^{_DATE}T..:..:[0-5]"},
    **{name: {"format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": 1 - 10**18, "maximum": 10**18 - 1},
    "float": {},
    "double": {},
}


def check_annotation(keyword: str, value: Any, where: str) -> None:
    """JSON Schema gives an unknown keyword no meaning, but its author may have: refuse what looks meant."""
    if keyword == "uniqueItems" and value is False:
        return
    if keyword in _UNENFORCED or keyword.startswith(("min", "max")):
        raise refusal(keyword, where, "it is not supported")
    if keyword.startswith(("x-", "_", "@")):
        return
    if meant := _lookalike(keyword[:40].lower()):
        raise refusal(keyword, where, f"did you mean {meant!r}?")


def enforceable(keyword: str, value: Any, schema: dict[str, Any], where: str) -> Any:
    if keyword == "required":
        expect(list, keyword, value, where)
    elif keyword == "format" and expect(str, keyword, value, where) not in FORMATS:
        raise refusal(keyword, where, f"{value!r} is not one of {', '.join(FORMATS)}")
    elif keyword == "pattern" and len(expect(str, keyword, value, where)) > MAX_REGEX_SIZE:
        raise refusal(keyword, where, f"it is larger than the limit of {MAX_REGEX_SIZE:,} characters")
    elif keyword in ("const", "enum"):
        _check_literal(keyword, value, where)
    elif keyword in _BOUNDS and isinstance(value, int) and float(value) != value:
        # llguidance holds numbers as doubles, so round towards the inside of the range.
        return math.nextafter(value, math.inf if keyword.lower().endswith("minimum") else -math.inf)
    elif keyword in _COUNTS:
        if not isinstance(value, int | float) or not 0 <= value < 2**32 - 1 or value != int(value):
            raise refusal(keyword, where, "it must be a whole number, from 0 to about 4 billion")
        if keyword.endswith(("Items", "Properties")) and value > MAX_ITEMS:
            raise refusal(keyword, where, f"the limit is {MAX_ITEMS:,}")
        required = expect(list, "required", schema.get("required", []), where)
        if keyword == "minProperties" and value > len(set(map(str, required))) + 1:
            raise refusal(keyword, where, "a grammar cannot keep the keys that it counts distinct")
        return int(value)
    return value


@lru_cache(256)
def _lookalike(keyword: str) -> str | None:
    guesses = difflib.get_close_matches(keyword, _SPELLINGS, n=1, cutoff=0.85)
    return _SPELLINGS[guesses[0]] if guesses else None


def _check_literal(keyword: str, value: Any, where: str) -> None:
    if isinstance(value, dict):
        value = list(expect(dict, keyword, value, where).values())
    if isinstance(value, list):
        for item in value:
            _check_literal(keyword, item, where)
    elif isinstance(value, int | float) and abs(value) > 2**53:
        raise refusal(keyword, where, f"{value} is beyond 2**53, where numbers stop being exact")


def expect(kind: type, keyword: str, value: Any, where: str) -> Any:
    if not isinstance(value, kind):
        raise refusal(keyword, where, f"it must be a {kind.__name__}, not {type(value).__name__}")
    if isinstance(value, dict | list) and len(value) > MAX_PROPERTIES:
        raise refusal(keyword, where, f"it has more than the limit of {MAX_PROPERTIES:,} entries")
    return value


def refusal(keyword: str, where: str, reason: str) -> InvalidConstraint:
    return InvalidConstraint(f"cannot enforce {keyword!r} at {where}: {reason}")
