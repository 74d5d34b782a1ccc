"""The tools of a request: their schemas for the model, and the running of the calls that it makes."""

import inspect
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeAlias

import msgspec
from anyio.lowlevel import checkpoint

from llama_actors import tracing
from llama_actors.actors.tasks import in_thread, run_together
from llama_actors.chat.arguments import Callee, SchemaArguments, SignatureArguments, as_json
from llama_actors.constraints.schemas import plain_copy
from llama_actors.errors import ToolError
from llama_actors.messages import Message, ToolCall, check_size
from llama_actors.validation import checked_text, converted

MAX_TOOLS = 512
LONGEST_NAME = 128
# Reply formats write names bare, between their own punctuation.
UNFIT_FOR_NAMES = re.compile(r"[^\w.-]")


@dataclass(frozen=True, slots=True)
class Tool:
    """A function with options, for `tools=`. A plain function is the same as `Tool(function)`.

    Raises:
        ValueError: The name or the schema is not valid.
        TypeError: The function cannot take the schema's properties as keywords.

    Example:
        schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        search = Tool(handler, name="search", description="Search the manual.", schema=schema)
        await chat.send("Refund order 7.", tools=[search, Tool(refund, needs_approval=True)])
    """

    function: Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    """Letters, digits, `_`, `-` and `.`. The default is the function's."""
    description: str | None = None
    """The default comes from the function's docstring."""
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    """A JSON Schema of the arguments, in place of the function's annotations. It is copied.

    The function gets them as keywords, with JSON's own types. If they do not meet the schema, it is not
    called, and the model is told why.
    """
    needs_approval: bool = False
    """Its calls end the turn, and wait in `pending_calls` for `Session.resume`."""
    idempotent: bool = False
    """Running it twice does no harm, so a call whose outcome was lost with its worker is run again."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"Tool takes a function, not {type(self.function).__name__}")
        converted("needs_approval", self.needs_approval, bool)
        converted("idempotent", self.idempotent, bool)
        if self.name is not None:
            _check_name(checked_text("name", self.name))
        if self.description is not None:
            checked_text("description", self.description)
        if self.schema is not None:
            if not isinstance(self.schema, Mapping):
                raise TypeError(f"schema must be a dict, not {type(self.schema).__name__}")
            callee = Callee(self.function, self.name)
            arguments = SchemaArguments(callee, _of_an_object(f"the tool {callee.name!r}", self.schema))
            arguments.check()
            object.__setattr__(self, "schema", arguments.schema)


AnyTool: TypeAlias = Tool | Callable[..., Any] | Mapping[str, Any]


class Ledger(Protocol):
    """Remembers which calls have begun, and their results, beyond the life of the process."""

    async def run_once(self, call: ToolCall, run: Callable[[], Awaitable[str]], idempotent: bool) -> str: ...


class Function:
    """A Python function as a tool: its description for the model, and a call with the model's arguments."""

    def __init__(self, tool: Tool) -> None:
        callee = Callee(tool.function, tool.name)
        self.tool, self.name = tool, callee.name
        self._is_async = inspect.iscoroutinefunction(callee.code)
        self._arguments = (
            SignatureArguments(callee) if tool.schema is None else SchemaArguments(callee, tool.schema)
        )
        self.description: dict[str, Any] = {
            "name": self.name,
            "description": callee.summary if tool.description is None else tool.description,
            "parameters": self._arguments.schema,
        }

    async def call(self, arguments: Mapping[str, Any]) -> str:
        """Return the result as the model is to read it."""
        result = await self._run(await self._arguments.bind(arguments))
        try:
            return result if isinstance(result, str) else as_json(result)
        except (TypeError, UnicodeEncodeError) as error:
            message = f"the tool {self.name!r} returned what cannot be written as JSON: {error}"
            raise TypeError(message) from None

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
        function = self.functions.get(call.name)
        name = call.name if function else "unknown"  # A name that the model made up is part of its reply.
        with tracing.span("execute_tool", name) as span:
            try:
                if not function:
                    names = ", ".join(tool["function"]["name"] for tool in self.schemas)
                    raise ToolError(f"there is no tool called {call.name!r}; use one of {names}")
                if span:
                    span.set({"gen_ai.tool.call.id": call.id})
                text = await function.call(call.arguments)
            except ToolError as error:
                text = f"Error: {error}"
                if span:
                    span.fail(type(error).__name__)
            # A file name can hold lone surrogates, and the tool has run, so it is too late to refuse.
            text = text.encode(errors="replace").decode()
            if span and span.takes_content:
                span.set(
                    {"gen_ai.tool.call.arguments": as_json(call.arguments), "gen_ai.tool.call.result": text}
                )
        return text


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
        _check_name(name)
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
    return {
        "name": given.name,
        "description": given.description or "",
        "parameters": _of_an_object(where, given.parameters or {}),
    } | ({"strict": True} if given.strict else {})


def _of_an_object(where: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """An empty schema means that there are no arguments."""
    if schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {where} must be a schema of type 'object'")
    return {"type": "object", **(schema or {"properties": {}, "additionalProperties": False})}


def _check_name(name: str) -> None:
    if not 1 <= len(name) <= LONGEST_NAME or UNFIT_FOR_NAMES.search(name):
        raise ValueError(
            f"a tool's name takes 1 to {LONGEST_NAME} letters, digits, '_', '-' or '.', unlike {name!r}"
        )
