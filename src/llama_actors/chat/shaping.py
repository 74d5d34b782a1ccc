"""What a request asks of its reply's shape, and the grammar and parser that follow from that."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from llama_actors.chat.tools import Tool, Toolbox, parse_tools
from llama_actors.constraints.constraint import (
    Constraint,
    ConstraintOptions,
    check,
    compose,
    json_grammar,
)
from llama_actors.constraints.grammars import lark_string
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.validation import checked_text

if TYPE_CHECKING:
    from llama_actors.chat.formats.format import Format
    from llama_actors.chat.formats.reader import Parser

_RESERVED_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})


@dataclass(frozen=True, slots=True)
class Shaping:
    build_constraint: Callable[[], Constraint] | None = None
    toolbox: Toolbox | None = None
    tool_choice: str = "auto"
    tool_rounds: int = 8
    """How many more times tools may be run."""
    thinking: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def schemas(self) -> list[dict[str, Any]] | None:
        return self.toolbox.schemas if self.toolbox else None

    @property
    def is_free(self) -> bool:
        return not (self.build_constraint or self.toolbox)

    @property
    def needs_template(self) -> bool:
        return bool(self.toolbox or self.variables) or self.thinking is not None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def after_tools(self) -> Shaping:
        """A forced call is made once. When the rounds are spent, the model has to answer."""
        left = self.tool_rounds - 1
        return replace(self, tool_choice="auto" if left else "none", tool_rounds=left)


PLAIN = Shaping()


@dataclass(frozen=True, slots=True)
class Expectation:
    """How one round's output is constrained and read. `markers` are control tokens that `parser` must see."""

    constraint: Constraint | None = None
    grammar: str | None = None
    parser: Parser | None = None
    markers: tuple[int, ...] = ()


def parse_shaping(
    *,
    tools: Iterable[Tool] = (),
    tool_choice: str = PLAIN.tool_choice,
    max_tool_rounds: int = PLAIN.tool_rounds,
    thinking: bool | None = None,
    template_variables: Mapping[str, Any] | None = None,
    **constraint: object,
) -> Shaping:
    """Check the options that concern shape, and copy whatever the caller might change afterwards."""
    toolbox = parse_tools(tools)
    shaping = Shaping(
        ConstraintOptions(**constraint).builder(),
        toolbox if toolbox.schemas else None,
        tool_choice,
        max_tool_rounds,
        thinking,
        _variables(template_variables) if template_variables else {},
    )
    names = [tool["function"]["name"] for tool in toolbox.schemas]
    if shaping.forces_call and not (names and tool_choice in ("required", *names)):
        raise ValueError(f"tool_choice is {tool_choice!r}, but the tools are {names}")
    return shaping


def expect(shaping: Shaping, chat: tuple[Format, str] | None, tokenizer: Tokenizer) -> Expectation:
    """`chat` is the model's format and the end of the prompt, if the prompt came from its template."""
    constraint = shaping.build_constraint() if shaping.build_constraint else None
    if chat is None:
        return Expectation(constraint, compose("start: @answer", constraint) if constraint else None)

    def spell(marker: str) -> str:
        token = tokenizer.control_ids.get(marker)
        return lark_string(marker) if token is None else f"<[{token}]>"

    form, tail = chat
    grammar = None
    if rules := form.grammar(tail, shaping.schemas, shaping.tool_choice, constraint is not None, spell):
        lark, schemas = rules
        parts = [json_grammar(name, schema) for name, schema in schemas.items()]
        check(grammar := compose(lark, *parts, *filter(None, [constraint])))
    parser = form.parser(
        tail, None if shaping.tool_choice == "none" else shaping.schemas, constraint is not None
    )
    markers = tuple(
        tokenizer.control_ids[marker] for marker in form.markers if marker in tokenizer.control_ids
    )
    return Expectation(constraint, grammar, parser, markers)


def _variables(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only JSON values, since those are all that can be masked."""
    if reserved := given.keys() & _RESERVED_VARIABLES:
        raise ValueError(f"template_variables cannot set {min(reserved)!r}")
    try:
        text = json.dumps(dict(given), ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"template_variables must hold only JSON values: {error}") from None
    variables: dict[str, Any] = json.loads(checked_text("template_variables", text))
    return variables
