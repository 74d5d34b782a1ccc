"""The tools of a request: their schemas for the model, and the running of the calls that it makes."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, make_dataclass
from functools import partial
from inspect import Parameter
from itertools import islice
from types import SimpleNamespace
from typing import Annotated, Any, Protocol, TypeAlias, get_type_hints

import msgspec
from anyio.lowlevel import checkpoint

from llama_actors.actors.tasks import in_thread, run_together
from llama_actors.constraints.schemas import plain_copy
from llama_actors.constraints.shapes import Shape, cached, shape_of
from llama_actors.errors import InvalidConstraint, ToolError
from llama_actors.messages import Message, ToolCall, check_size
from llama_actors.validation import converted

MAX_TOOLS = 512
# Reply formats write names bare, between their own punctuation.
_NAME = re.compile(r"[\w.-]{1,128}")


@dataclass(frozen=True, slots=True)
class Tool:
    """A function with options, for `tools=`. A plain function is the same as `Tool(function)`.

    Example:
        await chat.send("Refund order 7.", tools=[lookup, Tool(refund, needs_approval=True)])
    """

    function: Callable[..., Any]
    _: KW_ONLY
    needs_approval: bool = False
    """Its calls end the turn, and wait in `pending_calls` for `Session.resume`."""
    idempotent: bool = False
    """Running it twice does no harm, so a call whose outcome was lost with its worker is run again."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Tool takes a function, not {type(self.function).__name__}")
        converted("needs_approval", self.needs_approval, bool)
        converted("idempotent", self.idempotent, bool)


AnyTool: TypeAlias = Tool | Callable[..., Any] | Mapping[str, Any]


class Ledger(Protocol):
    """Remembers which calls have begun, and their results, beyond the life of the process."""

    async def run_once(self, call: ToolCall, run: Callable[[], Awaitable[str]], idempotent: bool) -> str: ...


class Function:
    """A Python function as a tool: its description for the model, and a call with the model's arguments."""

    def __init__(self, tool: Tool) -> None:
        self.tool, function = tool, tool.function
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

    def _argument(self, parameter: Parameter, namespace: dict[str, Any]) -> tuple[str, Any, Any]:
        """Its name, its type, and whether it is required, or else its `pydantic.Field`."""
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
        if _is_pydantic_field(parameter.default):  # pydantic then applies its limits and gives its default.
            return parameter.name, kind, parameter.default
        return parameter.name, kind, parameter.default is Parameter.empty

    def _describe(self, docstring: str) -> dict[str, Any]:
        summary, notes = _read_docstring(docstring)
        schema = plain_copy(self._shape.schema)
        schema.pop("title", None)
        for name, argument in schema["properties"].items():
            argument.pop("title", None)
            if name in notes:
                argument.setdefault("description", notes[name])
            default = self._parameters[name].default if name in self._parameters else Parameter.empty
            if default is not Parameter.empty and not _is_pydantic_field(default):
                with suppress(TypeError):
                    argument["default"] = msgspec.json.decode(_as_json(default))
        return {"name": self.name, "description": summary, "parameters": schema}

    def _bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        if unknown := arguments.keys() - self._shape.schema["properties"].keys():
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
        return partial(self.tool.function, *positional, **keywords)

    async def _run(self, invoke: Callable[[], Any]) -> Any:
        if self._is_async:
            return await invoke()
        # A thread cannot be stopped, so a cancelled caller leaves it to finish. The list gets a
        # coroutine, which a plain decorator may return, past trio's check.
        [result] = await in_thread(lambda: [invoke()])
        return await result if inspect.isawaitable(result) else result


class Toolbox:
    def __init__(self, schemas: list[dict[str, Any]], functions: Mapping[str, Function]) -> None:
        self.schemas = schemas
        """In OpenAI's nested shape, with a description and parameters, since templates count on both."""
        self.functions = functions
        """The other tools are only schemas."""

    def runs_at_once(self, call: ToolCall) -> bool:
        """Otherwise the call is left for the caller. Beside functions, an unknown name gets an error."""
        if function := self.functions.get(call.name):
            return not function.tool.needs_approval
        return bool(self.functions) and all(tool["function"]["name"] != call.name for tool in self.schemas)

    async def run(self, calls: Sequence[ToolCall], ledger: Ledger | None = None) -> list[Message]:
        """Run the calls together, once each. An error that is not the model's cancels the others."""
        results: dict[int, str] = {}

        async def run_one(index: int, call: ToolCall) -> None:
            run = partial(self._result, call)
            if ledger and (function := self.functions.get(call.name)):
                results[index] = await ledger.run_once(call, run, function.tool.idempotent)
            else:
                results[index] = await run()

        await run_together(partial(run_one, index, call) for index, call in enumerate(calls))
        await checkpoint()
        if unanswered := [call.name for index, call in enumerate(calls) if index not in results]:
            raise RuntimeError(f"the tool {unanswered[0]!r} let a cancellation of its own escape")
        return [result_of(call, results[index]) for index, call in enumerate(calls)]

    async def _result(self, call: ToolCall) -> str:
        try:
            if call.name not in self.functions:
                names = ", ".join(tool["function"]["name"] for tool in self.schemas)
                raise ToolError(f"there is no tool called {call.name!r}; use one of {names}")
            text = await self.functions[call.name].call(call.arguments)
        except ToolError as error:
            text = f"Error: {error}"
        # A file name can hold lone surrogates, and the tool has run, so it is too late to refuse.
        return text.encode(errors="replace").decode()


def result_of(call: ToolCall, text: str) -> Message:
    return Message("tool", text, name=call.name, tool_call_id=call.id)


def parse_tools(tools: Iterable[AnyTool] | Toolbox) -> Toolbox:
    if isinstance(tools, Toolbox):
        return tools
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise TypeError(f"tools must be a list of functions or of schemas, not {type(tools).__name__}")
    given = list(islice(tools, MAX_TOOLS + 1))
    if len(given) > MAX_TOOLS:
        raise ValueError(f"there are more tools than the limit of {MAX_TOOLS}")
    check_size(given)
    functions, descriptions = [], []
    for index, tool in enumerate(given):
        if isinstance(tool, Tool) or callable(tool):
            functions.append(Function(tool if isinstance(tool, Tool) else Tool(tool)))
            descriptions.append(functions[-1].description)
        else:
            descriptions.append(_from_dict(f"tool {index}", tool))

    for name, count in Counter(description["name"] for description in descriptions).items():
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"a tool's name takes 1 to 128 letters, digits, '_', '-' or '.', unlike {name!r}"
            )
        if count > 1:
            raise ValueError(f"two tools are called {name!r}")
    return Toolbox(
        [{"type": "function", "function": description} for description in descriptions],
        {function.name: function for function in functions},
    )


class _Described(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


def _from_dict(where: str, tool: object) -> dict[str, Any]:
    if not isinstance(tool, Mapping):
        raise TypeError(f"{where} must be a function or a schema, not {type(tool).__name__}")
    if tool.get("type", "function") != "function":
        raise ValueError(f"{where} has type {tool['type']!r}, and only 'function' is supported")
    fields = plain_copy(tool.get("function", tool))
    given: _Described = converted(where, fields, _Described)
    misplaced = fields.keys() & {"input_schema", "inputSchema", "properties"}
    if misplaced and given.parameters is None:
        raise ValueError(f"{where} has {min(misplaced)!r}, but its schema belongs under 'parameters'")
    parameters = given.parameters or {"properties": {}, "additionalProperties": False}
    if parameters.get("type", "object") != "object":
        raise ValueError(f"the parameters of {where} must be a schema of type 'object'")
    return {
        "name": given.name,
        "description": given.description or "",
        "parameters": {"type": "object"} | parameters,
    } | ({"strict": True} if given.strict else {})


@cached(MAX_TOOLS)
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


def _code_of(function: Any) -> Any:
    if inspect.isroutine(function):
        return function
    return function.__init__ if inspect.isclass(function) else type(function).__call__


@cached(MAX_TOOLS)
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


def _as_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=_dump_model), indent=0).decode()


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"{type(value).__name__} is not supported")
    return value.model_dump(mode="json")
