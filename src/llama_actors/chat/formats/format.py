"""Everything about a request that depends on its model's chat template."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from llama_actors.chat.formats import history, trials
from llama_actors.chat.formats.calls import GENERIC, MOST_CALLS, Tools
from llama_actors.chat.formats.channels import Channels
from llama_actors.chat.formats.history import Instructions, Messages
from llama_actors.chat.formats.inference import Inference
from llama_actors.chat.formats.lark import Lark
from llama_actors.chat.formats.layout import Blocks, Expected, Position
from llama_actors.chat.formats.parameters import Schema
from llama_actors.chat.formats.patterns import MARKER, words
from llama_actors.chat.formats.reader import Parser
from llama_actors.chat.formats.trials import ASKED, Adapted
from llama_actors.chat.template import ChatTemplate
from llama_actors.constraints.loosening import loosened

_ANY_THINKING_MARKER = re.compile(r"<[\w|:]*think", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    """Messages are in the shape of `as_dict`, and tools in that of `Toolbox.schemas`."""

    adapted: Adapted
    layout: Blocks | Channels
    tools: Literal["native", "described", "generic"]
    """It is "described" if the template writes calls but does not show the tools, so that we must."""
    call_example: str
    markers: tuple[str, ...]
    """The strings that the parser must see, even if they are control tokens."""
    thinking: dict[bool, dict[str, bool]]
    """The template's variables for each setting that it can honour."""
    instructions: Instructions
    instructions_with_tools: Instructions
    has_developer: bool

    def prepare(
        self, messages: Messages, tools: list[dict[str, Any]] | None, thinking: bool | None
    ) -> dict[str, Any]:
        """The template's variables. Whatever this adds to the messages is plain text."""
        if thinking is not None and thinking not in self.thinking:
            raise ValueError(
                f"this model's chat template cannot switch thinking {'on' if thinking else 'off'}; "
                "leave out thinking=..."
            )
        uses_tools = tools or any("tool_calls" in message for message in messages)
        messages = history.with_results_in_order(history.linked(messages))
        if self.tools == "generic":
            messages = history.as_plain_text(messages)
        if tools and self.tools != "native":
            messages = history.with_tools_described(messages, tools, self.call_example)
            tools = None
        if not self.has_developer:
            messages = history.developer_as_system(messages)
        place = self.instructions_with_tools if uses_tools else self.instructions
        switches = {} if thinking is None else self.thinking[thinking]
        return self.adapted.variables(history.with_instructions_placed(messages, place), tools) | switches

    def parser(self, position: Position, tools: list[dict[str, Any]] | None, answer: bool = False) -> Parser:
        """`answer` says that the answer is constrained, so that no call can begin inside it."""
        expected = Expected(position, _parameters(tools), "constrained" if answer else "free")
        return Parser(partial(self.layout.read, expected))

    def grammar(
        self,
        position: Position,
        tools: list[dict[str, Any]] | None,
        tool_choice: str,
        answer: bool,
        control_ids: Mapping[str, int],
    ) -> tuple[str, dict[str, Schema]] | None:
        """Lark for the whole reply and the schemas that it names, or None if any reply will do.

        `answer` says that a sub-grammar `@answer` exists.
        """
        functions = [tool["function"] for tool in tools or ()]
        strict = self.tools != "native" or any(function.get("strict") for function in functions)
        if not answer and (not tools or (tool_choice == "auto" and not strict)):
            return None
        callable_ = {
            function["name"]: _enforced(function)
            for function in functions
            if tool_choice in ("auto", "required", function["name"]) and tool_choice != "none"
        }
        if tool_choice in ("auto", "none"):
            expected = Expected(position, callable_, "constrained" if answer else "free", MOST_CALLS)
        else:
            expected = Expected(position, callable_, "none", MOST_CALLS if tool_choice == "required" else 1)
        lark = Lark(self.markers, control_ids)
        return lark.source(self.layout.rule(expected, lark)), lark.schemas


def _enforced(function: dict[str, Any]) -> Schema:
    """Only a strict tool is refused for what a grammar cannot enforce. The model is shown all of a schema."""
    parameters = _closed(function["parameters"])
    return parameters if function.get("strict") else loosened(parameters)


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


def choose_format(
    source: str, control_tokens: Collection[str] = (), end_tokens: Collection[str] = ()
) -> Format:
    """Learn a template by trying it out, which belongs in a worker thread. The tokens are given as text.

    Raises:
        ValueError: The template is malformed.
    """
    adapted = trials.adapt_to_chat(ChatTemplate(source))
    layout: Blocks | Channels
    if native := _native_layout(adapted, source, end_tokens):
        adapted, layout, call_example = native
        patterns = layout.patterns
    else:
        blocks = Inference(adapted, source, end_tokens).blocks()
        layout, call_example = replace(blocks, calls=GENERIC), GENERIC.example
        patterns = blocks.patterns  # Generic calls are plain text, whatever tokens the vocabulary has.

    fixed_text = " ".join(patterns)
    markers = [
        *MARKER.findall(fixed_text),
        *(token for token in control_tokens if token and token in fixed_text),
    ]
    instructions = trials.place_of_instructions(adapted, "system", None)
    with_tools = trials.place_of_instructions(adapted, "system", trials.TOOLS) if native else instructions
    return Format(
        adapted=adapted,
        layout=layout,
        tools=("native" if trials.shows_tools(adapted) else "described") if native else "generic",
        call_example=call_example,
        markers=tuple(dict.fromkeys(markers)),
        thinking=_thinking(adapted, source, layout),
        instructions=instructions,
        instructions_with_tools=with_tools,
        has_developer=trials.tells_developer_apart(adapted, source),
    )


def _native_layout(
    adapted: Adapted, source: str, end_tokens: Collection[str]
) -> tuple[Adapted, Blocks | Channels, str] | None:
    """With the template as adapted to calls, and an example of one. None if its calls cannot be read."""
    if Channels.suits(source):
        one_message_each = adapted.adding(history.one_call_each).adding(history.preambles_as_reasoning)
        return one_message_each, Channels(), Channels.example
    for candidate in (adapted, adapted.adding(history.arguments_as_text)):
        inference = Inference(candidate, source, end_tokens)
        if (calls := inference.calls()) and (for_calls := trials.adapt_to_calls(candidate)):
            return for_calls, replace(inference.blocks(), calls=calls), calls.example
    return None


def _thinking(adapted: Adapted, source: str, layout: Blocks | Channels) -> dict[bool, dict[str, bool]]:
    for name in trials.THINKING:
        on, off = ({name: setting} for setting in (True, False))
        if name in source and adapted.render([ASKED], None, **on) != adapted.render([ASKED], None, **off):
            return {True: on, False: off}
    # Without a switch, only what the model does anyway can be asked for, and only if that is known.
    if layout.reasoning is None:
        return {} if _ANY_THINKING_MARKER.search(source) else {False: {}}
    if layout.position(adapted.render([ASKED])) == "after reasoning":
        return {False: {}}
    return {True: {}} if words(layout.reasoning[0])[0] in source else {}
