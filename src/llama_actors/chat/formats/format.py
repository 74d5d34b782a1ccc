"""Everything about a request that depends on how its model writes reasoning and calls."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from llama_actors.chat.formats import history
from llama_actors.chat.formats.calls import FAMILIES, MOST_CALLS, Generic, Tools
from llama_actors.chat.formats.history import Messages
from llama_actors.chat.formats.lark import Lark
from llama_actors.chat.formats.layout import Blocks, Channels, Expected, Thoughts
from llama_actors.chat.formats.parameters import Schema
from llama_actors.chat.formats.reader import Parser
from llama_actors.chat.template import ChatTemplate
from llama_actors.messages import Message, ToolCall, as_dict


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    """Messages are in the shape of `as_dict`, and tools in that of `Toolbox.schemas`. `prompt_tail` is the
    end of the rendered prompt, still masked, which shows whether the template opened or closed reasoning."""

    name: str
    """That of its calls: "generic" if the template has none, and "unknown" if they cannot be read."""
    layout: Blocks | Channels
    thinking: dict[bool, dict[str, bool]]
    """The template's variables for each setting that it can honour."""
    reasoning_key: str
    has_system: bool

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
        if tools and self.name == "unknown":
            raise ValueError(
                "this model's chat template writes tool calls in a format that is not supported; those of "
                "Hermes, Qwen, Llama 3, Mistral, Gemma 4 and gpt-oss are, and so is a template with no tools"
            )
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
        expected = Expected(prompt_tail, _parameters(tools), "constrained" if answer else "free")
        return Parser(partial(self.layout.read, expected))

    def grammar(
        self,
        prompt_tail: str,
        tools: list[dict[str, Any]] | None,
        tool_choice: str,
        answer: bool,
        control_ids: Mapping[str, int],
    ) -> tuple[str, dict[str, Schema]] | None:
        """Lark for the whole reply and the schemas that it names, or None if any reply will do.

        `answer` says that a sub-grammar `@answer` exists.
        """
        offered = {name: _closed(parameters) for name, parameters in _parameters(tools).items()}
        strict = self.name == "generic" or any(tool["function"].get("strict") for tool in tools or ())
        kind: Literal["free", "constrained"] = "constrained" if answer else "free"
        if tool_choice in ("auto", "none"):
            if not answer and (not offered or (tool_choice == "auto" and not strict)):
                return None
            expected = Expected(prompt_tail, offered if tool_choice == "auto" else {}, kind, MOST_CALLS)
        elif tool_choice == "required":
            expected = Expected(prompt_tail, offered, "none", MOST_CALLS)
        else:
            expected = Expected(prompt_tail, {tool_choice: offered[tool_choice]}, "none")
        lark = Lark(self.markers, control_ids)
        return lark.source(self.layout.rule(expected, lark)), lark.schemas


def _parameters(tools: list[dict[str, Any]] | None) -> Tools:
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools or ()}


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


_THOUGHTS = (
    Thoughts("<think>", "</think>"),
    Thoughts("[THINK]", "[/THINK]", in_content=True),
    Thoughts("<|channel>", "<channel|>", label="thought"),
)
_SWITCHES = ("enable_thinking", "thinking")
_ANY_THINKING_MARKER = re.compile(r"<[\w|:]*think", re.IGNORECASE)

_QUESTION = as_dict(Message("user", "A trial question?"))
_CALL = ToolCall("trial_tool", arguments={"count": 2, "text": 'a "b"\nc', "words": ["d"]}, id="trial0000")
_ROUND = [
    _QUESTION,
    as_dict(Message("assistant", tool_calls=(_CALL,))),
    as_dict(Message("tool", "A trial result.", tool_call_id=_CALL.id)),
]
_PARAMETERS = {
    "count": {"type": "integer", "description": "A count."},
    "text": {"type": "string", "description": "A text."},
    "words": {"type": "array", "items": {"type": "string"}, "description": "Some words."},
}
_TOOL = {
    "type": "function",
    "function": {
        "name": _CALL.name,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": list(_PARAMETERS)},
    },
}


def choose_format(source: str | None) -> Format:
    """Choose by trying the template out, which belongs in a worker thread. A broken one raises nothing.

    Many templates share markers and differ in what they put between them. So a format is chosen only
    if it reads back a call that the template wrote.
    """
    source = source or ""
    try:
        render = partial(_render_trial, ChatTemplate(source))
    except ValueError:
        return choose_format(None)
    has_channels = all(marker in source for marker in ("<|start|>", "<|channel|>", "<|message|>"))
    thoughts = next((thoughts for thoughts in _THOUGHTS if thoughts.end in source), None)
    says_thinking = "thinking" in source and "reasoning_content" not in source
    instruction = as_dict(Message("system", "A trial instruction."))
    unknown = Format(
        name="unknown",
        layout=Channels() if has_channels else Blocks(thoughts),
        thinking=_thinking(source, render, thoughts, has_channels=has_channels),
        reasoning_key="thinking" if says_thinking else "reasoning_content",
        has_system=instruction["content"] in render(messages=[instruction, _QUESTION]),
    )
    with_tool = render(tools=[_TOOL])
    ignores_tools = _CALL.name not in with_tool if with_tool else "tools" not in source
    if has_channels:
        candidates = [(Channels.opener, replace(unknown, name=Channels.name))]
    elif ignores_tools:
        return replace(unknown, name=Generic.name, layout=Blocks(thoughts, Generic()))
    else:
        candidates = [
            (calls.opener, replace(unknown, name=calls.name, layout=Blocks(thoughts, calls)))
            for hint, calls in FAMILIES
            if hint in source
        ]
    return next((format for opener, format in candidates if _reads_back(format, opener, render)), unknown)


def _render_trial(template: ChatTemplate, **variables: Any) -> str:
    """Empty if the template fails. A real request will meet that error, and report it."""
    usual = {"messages": [_QUESTION], "add_generation_prompt": True, "bos_token": "", "eos_token": ""}
    try:
        return template.render(**usual | variables)
    except ValueError:
        return ""


def _reads_back(format: Format, opener: str, render: Callable[..., str]) -> bool:
    # Instructions before the question show the markers too.
    turns = render(**format.prepare(_ROUND, [_TOOL], None)).rpartition(_QUESTION["content"])[2]
    parser = format.parser("", [_TOOL])
    parts = parser.feed("".join(turns.partition(opener)[1:])) + parser.finish()
    return bool(parts) and isinstance(parts[0], ToolCall) and replace(parts[0], id=_CALL.id) == _CALL


def _thinking(
    source: str, render: Callable[..., str], thoughts: Thoughts | None, *, has_channels: bool
) -> dict[bool, dict[str, bool]]:
    for name in _SWITCHES:
        if name in source and render(**{name: True}) != render(**{name: False}):
            return {True: {name: True}, False: {name: False}}
    # Without a switch, only what the model does anyway can be asked for, and only if that is known.
    if has_channels:
        return {True: {}}
    if thoughts is None:
        return {} if _ANY_THINKING_MARKER.search(source) else {False: {}}
    if thoughts.state(render()) == "closed":
        return {False: {}}
    return {True: {}} if thoughts.start in source else {}
