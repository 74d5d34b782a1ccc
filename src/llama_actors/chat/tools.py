"""The tools of a request: their schemas for the model, and the running of the calls that it makes."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
from anyio.lowlevel import checkpoint

from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.chat.functions import Function
from llama_actors.constraints.schemas import plain_copy
from llama_actors.errors import ToolError
from llama_actors.messages import Message, ToolCall
from llama_actors.validation import converted

Tool: TypeAlias = Callable[..., Any] | Mapping[str, Any]

MAX_TOOLS = 512
# Reply formats write names bare, between their own punctuation.
_NAME = re.compile(r"[\w.-]{1,128}")


class Toolbox:
    def __init__(self, schemas: list[dict[str, Any]], functions: Mapping[str, Function]) -> None:
        self.schemas = schemas
        """In OpenAI's nested shape."""
        self.runs = bool(functions)
        """Functions were given, rather than schemas."""
        self._functions = functions

    async def run(self, calls: Sequence[ToolCall]) -> list[Message]:
        """Run the calls together, once each. An error that is not the model's cancels the others."""
        results: dict[int, str] = {}
        failures: list[Exception] = []

        async def run_one(index: int, call: ToolCall) -> None:
            try:
                results[index] = await self._result(call)
            except ToolError as error:
                results[index] = f"Error: {error}"
            except Exception as error:
                failures.append(error)
                group.cancel_scope.cancel()

        async with open_bare_task_group() as group:
            for index, call in enumerate(calls):
                group.start_soon(run_one, index, call)
        if failures:
            # Parallel calls of one broken tool fail alike, and `except ValueError` should still match.
            for other in failures[1:]:
                failures[0].add_note(f"Another call also failed: {other!r}")
            raise failures[0]
        await checkpoint()
        if unanswered := [call.name for index, call in enumerate(calls) if index not in results]:
            raise RuntimeError(f"the tool {unanswered[0]!r} let a cancellation of its own escape")
        return [
            Message("tool", _encodable(results[index]), name=call.name, tool_call_id=call.id)
            for index, call in enumerate(calls)
        ]

    async def _result(self, call: ToolCall) -> str:
        if call.name not in self._functions:
            raise ToolError(f"there is no tool called {call.name!r}; use one of {', '.join(self._functions)}")
        return await self._functions[call.name].call(call.arguments)


def parse_tools(tools: Iterable[Tool]) -> Toolbox:
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise TypeError(f"tools must be a list of functions or of schemas, not {type(tools).__name__}")
    given = list(tools)
    if len(given) > MAX_TOOLS:
        raise ValueError(f"there are {len(given)} tools, and the limit is {MAX_TOOLS}")
    functions = [Function(tool) for tool in given if callable(tool)]
    described = [_from_dict(f"tool {index}", tool) for index, tool in enumerate(given) if not callable(tool)]
    if functions and described:
        raise TypeError(
            "tools must be all functions, which are run, or all schemas, whose calls are returned"
        )

    descriptions: dict[str, dict[str, Any]] = {}
    for description in described or [function.description for function in functions]:
        name = description["name"]
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"a tool's name takes 1 to 128 letters, digits, '_', '-' or '.', unlike {name!r}"
            )
        if name in descriptions:
            raise ValueError(f"two tools are called {name!r}")
        descriptions[name] = description
    return Toolbox(
        [{"type": "function", "function": description} for description in descriptions.values()],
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


def _encodable(text: str) -> str:
    """A file name can hold lone surrogates, and the tool has already run, so it is too late to refuse."""
    return text.encode(errors="replace").decode()
