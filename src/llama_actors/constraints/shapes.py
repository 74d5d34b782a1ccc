"""What a Python type looks like as JSON: its schema, and the way back to a value."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints, is_typeddict

import msgspec
from msgspec import inspect as types

from llama_actors.constraints.schemas import DECIMAL, MAX_SIZE, mapping_schema
from llama_actors.errors import InvalidConstraint

_LONGEST_CACHED = 1 << 15
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_DAY = "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_FIXED_SCHEMAS: dict[type[types.Type], dict[str, Any]] = {
    types.AnyType: {},
    types.RawType: {},
    types.NoneType: {"type": "null"},
    types.BoolType: {"type": "boolean"},
    types.DecimalType: {"type": "string", "pattern": DECIMAL},
    types.TimeDeltaType: {"type": "string", "format": "duration", "pattern": "^P([0-9]+D)?(T.*)?$"},
    types.DateTimeType: {"type": "string", "format": "date-time"},
    types.DateType: {"type": "string", "format": "date"},
    types.TimeType: {"type": "string", "format": "time"},
    types.UUIDType: {"type": "string", "format": "uuid"},
}

Key = TypeVar("Key")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Shape:
    schema: dict[str, Any]
    """Objects in it admit no keys but their fields."""
    decode: Callable[[str | bytes], Any]
    """Raises `ValueError` for JSON that is not a value of the type."""


def shape_of(kind: Any) -> Shape:
    try:
        if "pydantic" in sys.modules and _uses_pydantic(kind, set()):
            return _pydantic_shape(kind)
        return Shape(_Describer().document(types.type_info(kind)), msgspec.json.Decoder(kind).decode)
    except RecursionError:
        raise InvalidConstraint("the type is nested too deeply") from None
    except (TypeError, NameError, RuntimeError) as error:
        raise InvalidConstraint(f"the type cannot be written as JSON: {error}") from None


def cached(size: int) -> Callable[[Callable[[Key], Result]], Callable[[Key], Result]]:
    """`lru_cache`, except that an unhashable key or a long text goes straight to the function.

    `Annotated` can make a type unhashable, and a cache that lasts as long as the process must not fill with
    megabytes of callers' text.
    """

    def decorate(function: Callable[[Key], Result]) -> Callable[[Key], Result]:
        remembering = lru_cache(size)(function)

        def call(key: Any) -> Result:
            try:
                hash(key)
            except TypeError:
                return function(key)
            is_long = isinstance(key, str) and len(key) > _LONGEST_CACHED
            return function(key) if is_long else remembering(key)

        return call

    return decorate


def _uses_pydantic(kind: Any, seen: set[type]) -> bool:
    """Markers such as `Annotated[int, Field(gt=0)]` count too, because msgspec would ignore them."""
    owner = kind if isinstance(kind, type) else type(kind)
    if any(base.__module__.startswith(("pydantic", "annotated_types")) for base in owner.__mro__):
        return True
    parts = [*get_args(kind), *([kind.__value__] if owner.__name__ == "TypeAliasType" else [])]
    record = get_origin(kind) or kind
    if isinstance(record, type) and record not in seen:
        seen.add(record)
        if hasattr(record, "__pydantic_validator__"):
            return True
        if dataclasses.is_dataclass(record) or is_typeddict(record) or issubclass(record, msgspec.Struct):
            parts += get_type_hints(record, include_extras=True).values()
    return any(_uses_pydantic(part, seen) for part in parts)


def _pydantic_shape(kind: Any) -> Shape:
    from pydantic import TypeAdapter

    from llama_actors.constraints.pydantic_schemas import ClosedSchemas

    adapter = TypeAdapter(kind)
    return Shape(adapter.json_schema(schema_generator=ClosedSchemas), adapter.validate_json)


class _Describer:
    """msgspec's own schemas leave dates and keys unconstrained, and put every class behind a `$ref`."""

    def __init__(self) -> None:
        self._open: set[int] = set()
        self._names: dict[int, str] = {}
        self._definitions: dict[str, Any] = {}
        self._room = MAX_SIZE // 20

    def document(self, kind: types.Type) -> dict[str, Any]:
        schema = self._describe(kind)
        return schema | _present({"$defs": self._definitions or None})

    def _describe(self, kind: types.Type) -> dict[str, Any]:
        self._room -= 1
        if self._room < 0:
            raise InvalidConstraint(f"the type's schema is larger than the limit of {MAX_SIZE:,} characters")
        match kind:
            case types.Metadata():
                return self._describe(kind.type) | (kind.extra_json_schema or {})
            case types.UnionType():
                return {"anyOf": [self._describe(option) for option in kind.types]}
            case types.CollectionType():
                counts = {"minItems": kind.min_length, "maxItems": kind.max_length}
                return {"type": "array", "items": self._describe(kind.item_type)} | _present(counts)
            case types.TupleType():
                return _tuple([self._describe(item) for item in kind.item_types])
            case types.DictType():
                counts = {"minProperties": kind.min_length, "maxProperties": kind.max_length}
                key, value = self._describe(kind.key_type), self._describe(kind.value_type)
                return mapping_schema(key, value) | _present(counts)
            case types.StructType() | types.DataclassType() | types.TypedDictType() | types.NamedTupleType():
                return self._record(kind)
        return _scalar(kind)

    def _record(self, kind: Any) -> dict[str, Any]:
        if id(kind) in self._open:
            name = self._names.setdefault(id(kind), f"Record{len(self._names) + 1}")
            return {"$ref": f"#/$defs/{name}"}
        self._open.add(id(kind))
        tag = {kind.tag_field: _choice([kind.tag])} if getattr(kind, "tag_field", None) else {}
        fields = tag | {field.encode_name: self._describe(field.type) for field in kind.fields}
        self._open.remove(id(kind))

        if isinstance(kind, types.NamedTupleType) or getattr(kind, "array_like", False):
            schema = _tuple(list(fields.values()))
        else:
            required = [*tag, *(field.encode_name for field in kind.fields if field.required)]
            schema = {
                "type": "object",
                "properties": fields,
                "required": required,
                "additionalProperties": False,
            }
        if id(kind) in self._names:
            self._definitions[self._names[id(kind)]] = schema
        return schema


def _scalar(kind: types.Type) -> dict[str, Any]:
    match kind:
        case types.IntType() | types.FloatType():
            name = "integer" if isinstance(kind, types.IntType) else "number"
            lower = {"minimum": kind.ge, "exclusiveMinimum": kind.gt}
            upper = {"maximum": kind.le, "exclusiveMaximum": kind.lt}
            return _present({"type": name, **lower, **upper, "multipleOf": kind.multiple_of})
        case types.StrType():
            lengths = {"minLength": kind.min_length, "maxLength": kind.max_length}
            return _present({"type": "string", **lengths, "pattern": kind.pattern})
        case types.EnumType():
            return _choice([member.value for member in kind.cls])
        case types.LiteralType():
            return _choice(list(kind.values))
        case types.DateTimeType(tz=False):
            return {"type": "string", "pattern": f"^{_DAY}T{_CLOCK}$"}
        case types.TimeType(tz=False):
            return {"type": "string", "pattern": f"^{_CLOCK}$"}
        case types.CustomType():
            raise TypeError(f"{kind.cls!r} is not supported")
    if type(kind) not in _FIXED_SCHEMAS:
        raise TypeError(f"{type(kind).__name__.removesuffix('Type').lower()} is not supported")
    return _FIXED_SCHEMAS[type(kind)]


def _choice(values: list[Any]) -> dict[str, Any]:
    names = {{str: "string", int: "integer"}.get(type(value)) for value in values}
    return _present({"type": names.pop() if len(names) == 1 else None, "enum": values})


def _tuple(items: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}


def _present(keywords: dict[str, Any]) -> dict[str, Any]:
    return {keyword: value for keyword, value in keywords.items() if value is not None}
