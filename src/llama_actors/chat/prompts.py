"""Makes each round's prompt, and the grammar and parser for its reply, in worker threads."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from llama_actors.actors.tasks import ThreadLimit, in_thread
from llama_actors.chat.tools import Toolbox
from llama_actors.constraints.constraint import Constraint, check, compose, json_grammar
from llama_actors.errors import ContextOverflow
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.messages import MOST_CHARACTERS, Message, as_dict, check_size, size_of

if TYPE_CHECKING:
    from llama_actors.chat.formats.format import Format
    from llama_actors.chat.formats.reader import Parser
    from llama_actors.chat.template import ChatTemplate

_LONG_CHARACTERS = 1 << 16
_TAIL_CHARACTERS = 256
_SPARE_TOKENS = 1 << 16
"""A prompt is counted to its end if it has at most twice the context's tokens, and these."""


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    boundaries: tuple[int, ...]
    """Where a later prompt is likely to part from this one."""
    tail: str | None = None
    """The end of a chat's text, still masked, which shows whether the template opened a reasoning block."""


@dataclass(frozen=True, slots=True)
class Shaping:
    """What a request asks of its reply's shape."""

    build_constraint: Callable[[], Constraint] | None = None
    toolbox: Toolbox | None = None
    tool_choice: str = "auto"
    max_tool_rounds: int = 8
    """How many more times tools may be run."""
    thinking: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def schemas(self) -> list[dict[str, Any]] | None:
        return self.toolbox.schemas if self.toolbox else None

    @property
    def needs_template(self) -> bool:
        return bool(self.toolbox or self.variables) or self.thinking is not None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def after_tools(self) -> "Shaping":
        """A forced call is made once. When the rounds are spent, the model has to answer."""
        left = self.max_tool_rounds - 1
        return replace(self, tool_choice="auto" if left else "none", max_tool_rounds=left)


PLAIN = Shaping()


@dataclass(frozen=True, slots=True)
class Expectation:
    """How one round's output is constrained and read. `markers` are control tokens that `parser` must see."""

    constraint: Constraint | None = None
    grammar: str | None = None
    parser: "Parser | None" = None
    markers: tuple[int, ...] = ()


class Prompts:
    """Renders and tokenizes for one model. When a caller is cancelled, its work stops."""

    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self.tokenizer = tokenizer
        self.source = template
        self.context_size = sys.maxsize
        """Set once the model has opened, so that a prompt that cannot fit is refused early."""
        # One at a time keeps requests in the order they were made. Long texts have a queue of their own.
        self._short, self._long = ThreadLimit(1), ThreadLimit(1)
        self.grammar_threads = ThreadLimit(4)

    async def warm_up(self) -> None:
        """Compile the template ahead of the first chat. A fault in it is for each chat to report."""
        with suppress(ValueError):
            await in_thread(lambda: (self.template, self.format), self._short)

    async def chat(self, messages: Sequence[Message], shaping: Shaping = PLAIN) -> Prompt:
        if not messages:
            raise ValueError("a chat needs at least one message")
        # The event loop counts only far enough to choose a queue. The worker thread counts the rest.
        size = size_of((messages, shaping.schemas, shaping.variables), _LONG_CHARACTERS)
        return await in_thread(lambda: self._render(messages, shaping), self._queue_for(size))

    async def raw(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, str):
            tokens = await self._with_text(prompt, lambda: self._encode(self.tokenizer.mask(prompt)))
        else:
            tokens = prompt
        if not tokens:
            raise ValueError("the prompt is empty, and this model has no start token to continue from")
        return Prompt(tokens, (len(tokens) - 1,))

    async def expect(self, prompt: Prompt, shaping: Shaping) -> Expectation:
        """How to constrain the reply to this prompt, and how to read it."""
        if not (shaping.build_constraint or shaping.toolbox):
            return self._expect(prompt, shaping)
        # A grammar can take seconds to check, so it stays out of the prompts' queues.
        return await in_thread(partial(self._expect, prompt, shaping), self.grammar_threads)

    async def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        encode, mask = self.tokenizer.encode, self.tokenizer.mask
        return await self._with_text(text, lambda: encode(text if special else mask(text)))

    async def detokenize(self, tokens: list[int], *, special: bool) -> str:
        work = partial(self.tokenizer.decode, tokens, special=special)
        return await in_thread(work, self._queue_for(len(tokens)))

    @cached_property
    def template(self) -> "ChatTemplate":
        from llama_actors.chat.template import ChatTemplate  # Jinja2 is slow to import.

        if self.source is None:
            raise ValueError(
                "this model has no chat template; use complete(), or open it with chat_template=..."
            )
        return ChatTemplate(self.source)

    @cached_property
    def format(self) -> "Format":
        from llama_actors.chat.formats.format import choose_format

        return choose_format(self.source)

    def _render(self, messages: Sequence[Message], shaping: Shaping) -> Prompt:
        check_size((messages, shaping.schemas, shaping.variables))
        tokenizer, template = self.tokenizer, self.template
        prepared = self.format.prepare(
            [as_dict(message) for message in messages], shaping.schemas, shaping.thinking
        )
        fixed = {
            "add_generation_prompt": True,
            "bos_token": tokenizer.bos_text,
            "eos_token": tokenizer.eos_text,
        }
        try:
            text = template.render(**tokenizer.mask({**shaping.variables, **prepared}) | fixed)
        except ValueError as error:
            raise ValueError(tokenizer.unmask(str(error))) from None
        tokens = self._encode(text)
        if not tokens:
            raise ValueError("the chat template made an empty prompt of these messages")
        # The system prompt ends at the first end-of-turn token. What follows the last one is the
        # opening of the reply, which some templates write differently once the reply is history.
        turn_ends = [
            at for at, token in enumerate(tokens[:-1], 1) if token in tokenizer.end_tokens and at > 1
        ]
        boundaries = (turn_ends[0], turn_ends[-1]) if turn_ends else (len(tokens) - 1,)
        return Prompt(tokens, boundaries, text[-_TAIL_CHARACTERS:])

    def _expect(self, prompt: Prompt, shaping: Shaping) -> Expectation:
        constraint = shaping.build_constraint() if shaping.build_constraint else None
        if prompt.tail is None:
            return Expectation(constraint, constraint.grammar if constraint else None)
        tools, choice, control_ids = shaping.schemas, shaping.tool_choice, self.tokenizer.control_ids
        grammar = None
        if rules := self.format.grammar(prompt.tail, tools, choice, bool(constraint), control_ids):
            lark, schemas = rules
            parts = [json_grammar(name, schema) for name, schema in schemas.items()]
            grammar = compose(lark, *parts, *([constraint.answer] if constraint else []))
            check(grammar)
        parser = self.format.parser(prompt.tail, None if choice == "none" else tools, bool(constraint))
        markers = tuple(control_ids[marker] for marker in self.format.markers if marker in control_ids)
        return Expectation(constraint, grammar, parser, markers)

    def _encode(self, masked: str) -> list[int]:
        def give_up_if_hopeless(tokens: int) -> None:
            if tokens > 2 * self.context_size + _SPARE_TOKENS:
                raise ContextOverflow(tokens, self.context_size, exact=False)

        return self.tokenizer.with_bos(self.tokenizer.encode(masked, give_up_if_hopeless))

    def _queue_for(self, size: int) -> ThreadLimit:
        return self._long if size > _LONG_CHARACTERS else self._short

    async def _with_text(self, text: str, work: Callable[[], list[int]]) -> list[int]:
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"the text has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
        return await in_thread(work, self._queue_for(len(text)))
