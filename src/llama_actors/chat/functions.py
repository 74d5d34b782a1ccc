"""One Python function as a tool: its description for a model, and a call from the model's arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

import msgspec

from llama_actors.actors.tasks import in_thread
from llama_actors.chat.docstrings import read_docstring
from llama_actors.constraints.schemas import plain_copy
from llama_actors.constraints.shapes import Shape, cached_if_hashable, shape_of
from llama_actors.errors import InvalidConstraint, ToolError


class _Argument(NamedTuple):
    name: str
    kind: Any
    required: bool


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        # What a partial has bound is the application's business: the model neither sees nor sets it.
        inner: Any = function
        bound: set[str] = set()
        while isinstance(inner, partial):
            bound.update(inner.keywords)
            inner = inner.func
        code = _code_of(inner)
        named = function if hasattr(function, "__name__") else inner
        self.name: str = getattr(named, "__name__", type(inner).__name__)
        if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
            raise TypeError(f"the tool {self.name!r} is a generator, and a tool must return its result")

        self._function = function
        self._is_async = inspect.iscoroutinefunction(code)
        self._parameters = {
            parameter.name: parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in bound and parameter.kind is not Parameter.VAR_KEYWORD
        }
        namespace = getattr(inspect.unwrap(code), "__globals__", {})
        try:
            self._shape = _shape_of_arguments(
                tuple(self._argument(parameter, namespace) for parameter in self._parameters.values())
            )
        except InvalidConstraint as error:
            raise TypeError(f"the arguments of the tool {self.name!r} cannot be described: {error}") from None

        docstring = code.__doc__ if code.__name__ == "__call__" else None
        self.description = self._describe(inspect.cleandoc(docstring or "") or inspect.getdoc(named) or "")

    async def call(self, arguments: Mapping[str, Any]) -> str:
        """Return the result as the model is to read it."""
        result = await self._run(self._bind(arguments))
        try:
            return result if isinstance(result, str) else _as_json(result)
        except (TypeError, UnicodeEncodeError) as error:
            message = f"the tool {self.name!r} returned what cannot be written as JSON: {error}"
            raise TypeError(message) from None

    def _argument(self, parameter: Parameter, namespace: dict[str, Any]) -> _Argument:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise TypeError(
                f"the tool {self.name!r} takes *{parameter.name}, and a model can only name its arguments"
            )
        # One at a time, because the return type and bound arguments may name what cannot be imported.
        written = Any if parameter.annotation is Parameter.empty else parameter.annotation
        holder = SimpleNamespace(__annotations__={parameter.name: written})
        try:
            kind = get_type_hints(holder, namespace, include_extras=True)[parameter.name]
        except NameError as error:
            message = f"the type of {parameter.name!r} in the tool {self.name!r} is unknown: {error}"
            raise TypeError(message) from None
        return _Argument(parameter.name, kind, required=parameter.default is Parameter.empty)

    def _describe(self, docstring: str) -> dict[str, Any]:
        summary, notes = read_docstring(docstring)
        schema = plain_copy(self._shape.schema)
        schema.pop("title", None)
        for argument, field in schema["properties"].items():
            field.pop("title", None)
            if argument in notes:
                field.setdefault("description", notes[argument])
            if (default := self._parameters[argument].default) is not Parameter.empty:
                with suppress(TypeError):
                    field["default"] = msgspec.json.decode(_as_json(default))
        return {"name": self.name, "description": summary, "parameters": schema}

    def _bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        if unknown := arguments.keys() - self._parameters.keys():
            raise ToolError(f"invalid arguments: there is no argument called {min(unknown)!r}")
        try:
            given = vars(self._shape.decode(msgspec.json.encode(arguments)))
        except (ValueError, RecursionError) as error:
            raise ToolError(f"invalid arguments: {error}") from None
        positional, keywords = [], {}
        for name, parameter in self._parameters.items():
            value = parameter.default if given[name] is Parameter.empty else given[name]
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[name] = value
        return partial(self._function, *positional, **keywords)

    async def _run(self, invoke: Callable[[], Any]) -> Any:
        if self._is_async:
            return await invoke()
        # A thread cannot be stopped, so a cancelled caller leaves it to finish. The list gets a
        # coroutine, which a plain decorator may return, past trio's check.
        [result] = await in_thread(lambda: [invoke()])
        return await result if inspect.isawaitable(result) else result


def _code_of(function: Any) -> Any:
    if inspect.isroutine(function):
        return function
    return function.__init__ if inspect.isclass(function) else type(function).__call__


@cached_if_hashable
def _shape_of_arguments(arguments: tuple[_Argument, ...]) -> Shape:
    """That of a dataclass with a field for each, which msgspec and pydantic both understand.

    It takes a millisecond of the event loop's time. So it holds no defaults, and is shared by all
    functions with these arguments, even a closure that is made anew for each request.
    """
    fields = [
        (name, kind, dataclasses.field() if required else dataclasses.field(default_factory=_left_out))
        for name, kind, required in arguments
    ]
    return shape_of(dataclasses.make_dataclass("Arguments", fields, kw_only=True))


def _left_out() -> object:
    return Parameter.empty


def _as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_dump_model), indent=0).decode()


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} is not supported")
    return value.model_dump(mode="json")
