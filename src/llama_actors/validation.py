"""Checks keyword options once, at the boundary."""

import difflib
import os
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

import msgspec

StrPath: TypeAlias = str | os.PathLike[str]


class RequestTooLarge(ValueError):
    """A request is past a limit on its size, its depth or its images."""


def checked(options: Mapping[str, Any], schema: Any, *, unchecked: Collection[str] = ()) -> dict[str, Any]:
    """Return the options that are not `None`, each converted to its type in the TypedDict `schema`."""
    types = _types(schema)
    if unknown := [name for name in options if name not in types]:
        guesses = difflib.get_close_matches(unknown[0], types, n=1)
        suggestion = f"; did you mean {guesses[0]!r}?" if guesses else ""
        raise TypeError(f"there is no option called {unknown[0]!r}{suggestion}")
    return {
        name: value if name in unchecked else converted(name, value, types[name])
        for name, value in options.items()
        if value is not None
    }


def converted(name: str, value: object, kind: Any) -> Any:
    """Return `value` as a `kind`. A wrong type is a `TypeError`, and any other fault a `ValueError`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = f"{name}: {error}"
    # msgspec has one exception for both, so a second try looks at the types alone.
    try:
        msgspec.convert(value, _unconstrained(kind))
    except msgspec.ValidationError:
        raise TypeError(message) from None
    raise ValueError(message)


def checked_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has a lone surrogate at index {error.start}, so it is not valid Unicode"
        ) from None
    return text


def absolute(path: StrPath) -> bytes:
    """A restart must find the same file, even if the program has changed folder since."""
    return os.fsencode(Path(path).expanduser().absolute())


def _unconstrained(kind: Any) -> Any:
    """The same type without its bounds, lengths, literal values and required fields."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _unconstrained(arguments[0])
    if origin in (Literal, Union, UnionType):
        return Union[tuple(map(type if origin is Literal else _unconstrained, arguments))]  # noqa: UP007
    if origin is tuple:
        return list[_unconstrained(Union[tuple(each for each in arguments if each is not ...)])]  # type: ignore[misc]  # noqa: UP007
    if origin:
        return origin[tuple(map(_unconstrained, arguments))]
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        fields = [(each.name, _unconstrained(each.type), None) for each in msgspec.structs.fields(kind)]
        return msgspec.defstruct(kind.__name__, fields, bases=(kind,))
    return kind


@cache
def _types(schema: Any) -> dict[str, Any]:
    return get_type_hints(schema, include_extras=True)
