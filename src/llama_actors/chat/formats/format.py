"""Everything about a request that depends on how its model writes reasoning and calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import MOST_CALLS, Tools
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark
from llama_actors.chat.formats.layout import Expected, Layout
from llama_actors.chat.formats.parser import Parser
from llama_actors.chat.formats.schemas import Schema


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    """Messages are in the shape of `as_dict`, and tools in OpenAI's. `prompt_tail` is the end of the
    rendered prompt, still masked, which shows whether the template opened or closed the reasoning."""

    name: str
    """That of its calls: "generic" if the template has none, and "unknown" if they cannot be read."""
    layout: Layout
    thinking: dict[bool, dict[str, bool]] = field(default_factory=lambda: {False: {}})
    """The template's variables for each setting that it can honour."""
    reasoning_key: str = "reasoning_content"
    has_system: bool = True

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the parser must see, even if they are control tokens."""
        return self.layout.markers

    def prepare(
        self, messages: Messages, tools: list[dict[str, Any]] | None, thinking: bool | None
    ) -> dict[str, Any]:
        """The template's variables. Whatever this adds to the messages is plain text."""
        if thinking is not None and thinking not in self.thinking:
            raise ValueError(
                f"this model's chat template cannot switch thinking {'on' if thinking else 'off'}; "
                "leave out thinking=..."
            )
        tools = self._completed(tools)
        messages = history.linked(messages)
        if self.name == "generic":
            messages = history.as_plain_text(messages)
            if tools:
                messages = history.with_tools_described(messages, tools, has_system=self.has_system)
                tools = []
        messages = history.reasoning_under(self.reasoning_key, self.layout.adapt(messages))
        switches = {} if thinking is None else self.thinking[thinking]
        return {"messages": messages, "tools": tools or None, **switches}

    def parser(self, prompt_tail: str, tools: list[dict[str, Any]] | None, answer: bool = False) -> Parser:
        """`answer` says that the answer is constrained, so that no call can begin inside it."""
        expected = Expected(prompt_tail, self._parameters(tools), "constrained" if answer else "free")
        return Parser(partial(self.layout.read, expected))

    def grammar(
        self,
        prompt_tail: str,
        tools: list[dict[str, Any]] | None,
        tool_choice: str,
        answer: bool,
        spell: Callable[[str], str],
    ) -> tuple[str, dict[str, Schema]] | None:
        """Lark for the whole reply and the schemas that it names, or None if any reply will do.

        `answer` says that a sub-grammar `@answer` exists. `spell` gives the Lark for one marker.
        """
        offered = {name: _closed(parameters) for name, parameters in self._parameters(tools).items()}
        strict = self.name == "generic" or any(tool["function"].get("strict") for tool in tools or ())
        kind: Literal["free", "constrained"] = "constrained" if answer else "free"
        if tool_choice in ("auto", "none"):
            if not answer and (not offered or (tool_choice == "auto" and not strict)):
                return None
            expected = Expected(prompt_tail, offered if tool_choice == "auto" else {}, kind, MOST_CALLS)
        elif tool_choice == "required" and offered:
            expected = Expected(prompt_tail, offered, "none", MOST_CALLS)
        elif tool_choice in offered:
            expected = Expected(prompt_tail, {tool_choice: offered[tool_choice]}, "none")
        else:
            raise ValueError(f"tool_choice is {tool_choice!r}, but the tools are {list(offered)}")
        lark = Lark(self.markers, spell)
        return lark.source(self.layout.rule(expected, lark)), lark.schemas

    def _parameters(self, tools: list[dict[str, Any]] | None) -> Tools:
        functions = (tool["function"] for tool in self._completed(tools))
        return {function["name"]: {"type": "object"} | function["parameters"] for function in functions}

    def _completed(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        if tools and self.name == "unknown":
            raise ValueError(
                "this model's chat template writes tool calls in a format that is not supported; those of "
                "Hermes, Qwen, Llama 3, Mistral, Gemma 4 and gpt-oss are, and so is a template with no tools"
            )
        return [tool | {"function": _with_every_field(tool["function"])} for tool in tools or ()]


def _with_every_field(function: dict[str, Any]) -> dict[str, Any]:
    """Templates count on the two that OpenAI's shape leaves optional."""
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    return function | {
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or nothing,
    }


def _closed(parameters: Schema) -> Schema:
    """A function takes the arguments that it lists. Left free, a small model goes on inventing others."""
    plain = parameters.keys() <= {"type", "properties", "required", "title", "description", "$defs"}
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if (
        plain
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in listed for name in required)
    ):
        return {**parameters, "additionalProperties": False}
    return parameters
