"""What a tool takes, by its signature or by a schema: shown to the model, and checked before a call."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import field, make_dataclass
from functools import cache, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, get_type_hints

import msgspec

from llama_actors.actors.tasks import in_thread
from llama_actors.constraints.schemas import plain_copy
from llama_actors.constraints.shapes import Shape, cached, shape_of
from llama_actors.errors import InvalidConstraint, ToolError

_CACHED_FUNCTIONS = 512
_ADMIT_OTHER_NAMES = {
    *("patternProperties", "unevaluatedProperties", "dependencies", "dependentSchemas"),
    *("$ref", "allOf", "anyOf", "oneOf", "if"),
}


class Callee:
    """What inspection tells of a function, a method, a class, a callable object or a partial of any."""

    def __init__(self, function: Callable[..., Any], name: str | None) -> None:
        self.function = function
        self.bound: set[str] = set()
        """The keywords of a partial are the application's business: the model neither sees nor sets them."""
        inner: Any = function
        while isinstance(inner, partial):
            self.bound.update(inner.keywords)
            inner = inner.func
        self.code = code = _code_of(inner)
        named = function if hasattr(function, "__name__") else inner
        self.name: str = name or str(getattr(named, "__name__", type(inner).__name__))
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise TypeError(f"the tool {self.name!r} is a generator, and a tool must return its result")
        self.signature = inspect.signature(function)
        docstring = code.__doc__ if code.__name__ == "__call__" else None
        self.summary, self.notes = _read_docstring(
            inspect.cleandoc(docstring or "") or inspect.getdoc(named) or ""
        )


class SignatureArguments:
    """The schema follows from the function's annotations, and the arguments arrive as those types."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        free = [each for each in callee.signature.parameters.values() if each.name not in callee.bound]
        self._parameters = {each.name: each for each in free if each.kind is not Parameter.VAR_KEYWORD}
        if free and not self._parameters:
            raise TypeError(
                f"the tool {callee.name!r} takes only **{free[0].name}, so the model cannot be told what to "
                "pass; name its parameters, or describe them with Tool(function, schema={...})"
            )
        try:
            self._shape = _shape_of_arguments(tuple(map(self._argument, self._parameters.values())))
        except InvalidConstraint as error:
            message = f"the arguments of the tool {callee.name!r} cannot be described: {error}"
            raise TypeError(message) from None
        self.schema = self._describe()

    async def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        _refuse_unknown(arguments.keys() - self._shape.schema["properties"].keys())
        try:
            given = vars(self._shape.decode(msgspec.json.encode(arguments)))
        except (ValueError, RecursionError) as error:
            raise _invalid(error) from None
        positional, keywords = [], {}
        for name, parameter in self._parameters.items():
            value = parameter.default if given[name] is Parameter.empty else given[name]
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[name] = value
        return partial(self._callee.function, *positional, **keywords)

    def _argument(self, parameter: Parameter) -> tuple[str, Any, Any]:
        """Its name, its type, and whether it is required, or else its `pydantic.Field`."""
        tool = self._callee.name
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise TypeError(
                f"the tool {tool!r} takes *{parameter.name}, and a model can only name its arguments"
            )
        # One at a time, because the return type and bound arguments may name what cannot be imported.
        written = Any if parameter.annotation is Parameter.empty else parameter.annotation
        holder = SimpleNamespace(__annotations__={parameter.name: written})
        namespace = getattr(inspect.unwrap(self._callee.code), "__globals__", {})
        try:
            kind = get_type_hints(holder, namespace, include_extras=True)[parameter.name]
        except NameError as error:
            message = f"the type of {parameter.name!r} in the tool {tool!r} is unknown: {error}"
            raise TypeError(message) from None
        if _is_pydantic_field(parameter.default):  # pydantic then applies its limits and gives its default.
            return parameter.name, kind, parameter.default
        return parameter.name, kind, parameter.default is Parameter.empty

    def _describe(self) -> dict[str, Any]:
        schema: dict[str, Any] = plain_copy(self._shape.schema)
        schema.pop("title", None)
        for name, argument in schema["properties"].items():
            argument.pop("title", None)
            if name in self._callee.notes:
                argument.setdefault("description", self._callee.notes[name])
            default = self._parameters[name].default if name in self._parameters else Parameter.empty
            if default is not Parameter.empty and not _is_pydantic_field(default):
                with suppress(TypeError):
                    argument["default"] = msgspec.json.decode(as_json(default))
        return schema


class SchemaArguments:
    """The schema is given, and the arguments that meet it arrive as keywords, just as JSON has them."""

    def __init__(self, callee: Callee, schema: Mapping[str, Any]) -> None:
        self.schema: dict[str, Any] = plain_copy(schema)
        self._callee = callee

    def check(self) -> None:
        """Refuse a malformed schema, or one that the handler does not fit. It takes a few milliseconds."""
        from jsonschema import SchemaError  # type: ignore[import-untyped]

        name, signature = self._callee.name, self._callee.signature
        try:
            # Without formats, because a pattern that Python cannot read may be a good one in JavaScript.
            _draft_of(self.schema).check_schema(self.schema, format_checker=None)
        except SchemaError as error:
            raise ValueError(f"the schema of the tool {name!r} is not valid: {_located(error)}") from None
        if taken := self._taken_names() & self._listed_names():
            raise TypeError(f"the schema of the tool {name!r} lists {min(taken)!r}, which is already bound")
        try:
            bind = signature.bind if self._lists_every_name() else signature.bind_partial
            bind(**dict.fromkeys(self._listed_names()))
        except TypeError as error:
            raise TypeError(
                f"the tool {name!r} cannot take its schema's properties as keywords: {error}"
            ) from None

    async def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        # A schema that lists its names may leave out a parameter on purpose, such as `is_admin=False`.
        _refuse_unknown(arguments.keys() - self._listed_names() if self._lists_every_name() else set())
        _refuse_unknown(arguments.keys() & self._taken_names())
        try:
            await in_thread(partial(self._validate, arguments))
            keywords = deepcopy(arguments)  # The call stays in the history, and a handler may change these.
        except RecursionError as error:
            raise _invalid(error) from None
        try:
            self._callee.signature.bind(**keywords)
        except TypeError as error:
            raise _invalid(error) from None
        return partial(self._callee.function, **keywords)

    def _validate(self, arguments: Mapping[str, Any]) -> None:
        from jsonschema.exceptions import best_match  # type: ignore[import-untyped]
        from referencing import Registry

        # jsonschema goes back to its own class wherever it meets `$schema`, as it would at `"$ref": "#"`.
        schema = {keyword: value for keyword, value in self.schema.items() if keyword != "$schema"}
        # With the default registry, it would fetch whatever address a `$ref` names.
        validator = _lenient(_draft_of(self.schema))(schema, registry=Registry())
        if error := best_match(validator.iter_errors(arguments)):
            raise _invalid(_located(error))

    def _listed_names(self) -> set[str]:
        return {*self.schema.get("properties", ()), *self.schema.get("required", ())}

    def _lists_every_name(self) -> bool:
        return (
            "properties" in self.schema
            and self.schema.get("additionalProperties", False) is False
            and _ADMIT_OTHER_NAMES.isdisjoint(self.schema)
        )

    def _taken_names(self) -> set[str]:
        """Those that have a value already: `self`, and whatever a partial has bound."""
        callee = self._callee
        declared = inspect.signature(getattr(callee.code, "__func__", callee.code)).parameters.values()
        named = {each.name for each in declared if each.kind is Parameter.POSITIONAL_OR_KEYWORD}
        return callee.bound | (named - callee.signature.parameters.keys())


def as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_dump_model), indent=0).decode()


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} is not supported")
    return value.model_dump(mode="json")


def _invalid(reason: object) -> ToolError:
    return ToolError(f"invalid arguments: {reason}")


def _refuse_unknown(names: set[str]) -> None:
    if names:
        raise _invalid(f"there is no argument called {min(names)!r}")


def _code_of(function: Any) -> Any:
    if inspect.isroutine(function):
        return function
    return function.__init__ if inspect.isclass(function) else type(function).__call__


@cached(_CACHED_FUNCTIONS)
def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return a function's description, and those of its arguments.

    Given a whole docstring, the parser drops any text that follows the first section, which may well be
    an instruction to the model. So it gets one unindented line at a time, with the lines under it.
    """
    from docstring_parser import parse

    description = ""
    arguments: dict[str, str] = {}
    for block in re.split(r"(?m)^(?=\S)", docstring):
        with suppress(IndexError):  # The parser fails so on a line that begins with two colons.
            parsed = parse("\n" + block.removeprefix("Keyword "))
            arguments |= {each.arg_name: " ".join((each.description or "").split()) for each in parsed.params}
            if parsed.params or parsed.many_returns or parsed.raises or block.startswith(":type "):
                continue
        description += block
    return description.strip(), arguments


def _is_pydantic_field(default: object) -> bool:
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(default, fields.FieldInfo)


@cached(_CACHED_FUNCTIONS)
def _shape_of_arguments(arguments: tuple[tuple[str, Any, Any], ...]) -> Shape:
    """That of a dataclass with a field for each, which msgspec and pydantic both understand.

    It takes a millisecond of the event loop's time. So it holds no defaults, and is shared by all
    functions with these arguments, even a closure that is made anew for each request.
    """
    fields = [
        (name, Annotated[kind, required], field(default=required))
        if _is_pydantic_field(required)
        else (name, kind, field() if required else field(default_factory=lambda: Parameter.empty))
        for name, kind, required in arguments
    ]
    return shape_of(make_dataclass("Arguments", fields, kw_only=True))


def _draft_of(schema: Mapping[str, Any]) -> Any:
    """The validator for the draft that a schema names, or else for the latest."""
    from jsonschema.validators import Draft202012Validator, validator_for  # type: ignore[import-untyped]

    return validator_for({"$schema": str(schema.get("$schema"))}, Draft202012Validator)


@cache
def _lenient(draft: Any) -> Any:
    """A validator that honours `nullable`, as our grammars do, and passes what it has no way to judge."""
    from jsonschema.validators import extend
    from referencing.exceptions import Unresolvable

    def errors(check: Any, validator: Any, value: Any, instance: Any, schema: Any) -> Iterator[Any]:
        if not (instance is None and schema.get("nullable") is True):
            with suppress(re.error, Unresolvable):
                yield from check(validator, value, instance, schema) or ()

    return extend(draft, {keyword: partial(errors, check) for keyword, check in draft.VALIDATORS.items()})


def _located(error: Any) -> str:
    """In the form of msgspec's messages."""
    return f"{error.message} - at `{error.json_path}`" if error.absolute_path else str(error.message)
