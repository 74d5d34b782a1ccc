"""What a Python type looks like as JSON: its schema, and the way back to a value."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, TypeVar, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from llama_actors.constraints.msgspec_schemas import schema_of
from llama_actors.errors import InvalidConstraint

_CACHE_SIZE = 512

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
        return Shape(schema_of(kind), msgspec.json.Decoder(kind).decode)
    except RecursionError:
        raise InvalidConstraint("the type is nested too deeply") from None
    except (TypeError, NameError, RuntimeError) as error:
        raise InvalidConstraint(f"the type cannot be written as JSON: {error}") from None


def cached_if_hashable(function: Callable[[Key], Result]) -> Callable[[Key], Result]:
    """For a function of types, since `Annotated` can put anything in one."""
    cached = lru_cache(_CACHE_SIZE)(function)

    @wraps(function)
    def call(key: Any) -> Result:
        try:
            hash(key)
        except TypeError:
            return function(key)
        return cached(key)

    return call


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
