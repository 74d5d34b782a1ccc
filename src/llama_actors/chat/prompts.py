"""Makes prompts, in worker threads."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import anyio

from llama_actors.actors.tasks import in_thread
from llama_actors.chat.shaping import PLAIN, Expectation, Shaping, expect
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.messages import Message, as_dict

if TYPE_CHECKING:
    from llama_actors.chat.formats.format import Format
    from llama_actors.chat.template import ChatTemplate

MOST_CHARACTERS = 1 << 23
"""In one prompt: about two million tokens of English."""
_LONG_CHARACTERS = 1 << 16
_TAIL_CHARACTERS = 256

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    boundaries: tuple[int, ...]
    """Where a later prompt is likely to part from this one."""
    tail: str | None = None
    """The end of a chat's text, still masked, which shows whether the template opened a reasoning block."""


class Prompts:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self.tokenizer = tokenizer
        self.source = template
        self.context_size = sys.maxsize
        """Set once the model has opened, so that a prompt that cannot fit is refused early."""
        # One at a time keeps requests in the order they were made. Long texts have a line of their own.
        self._short, self._long = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)
        self.grammar_threads = anyio.CapacityLimiter(4)

    async def warm_up(self) -> None:
        """Compile the template ahead of the first chat. A fault in it is for each chat to report."""
        with suppress(ValueError):
            await self._in_line(0, lambda: (self.template, self.format))

    async def chat(self, messages: Sequence[Message], shaping: Shaping = PLAIN) -> Prompt:
        if not messages:
            raise ValueError("a chat needs at least one message")
        return await self._in_line(characters_in(messages), lambda: self._render(messages, shaping))

    async def raw(self, prompt: str | list[int]) -> Prompt:
        tokens = self.tokenizer.with_bos(await self.tokenize(prompt)) if isinstance(prompt, str) else prompt
        if not tokens:
            raise ValueError("the prompt is empty, and this model has no start token to continue from")
        return Prompt(tokens, (len(tokens) - 1,))

    async def expect(self, prompt: Prompt, shaping: Shaping) -> Expectation:
        """How to constrain the reply to this prompt, and how to read it."""
        work = partial(
            expect, shaping, None if prompt.tail is None else (self.format, prompt.tail), self.tokenizer
        )
        # A grammar can take seconds to check, so it stays out of the prompts' line.
        return work() if shaping.is_free else await in_thread(work, self.grammar_threads)

    async def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        tokenizer = self.tokenizer
        return await self._in_line(
            len(text), lambda: tokenizer.encode(text if special else tokenizer.mask(text))
        )

    async def detokenize(self, tokens: list[int], *, special: bool) -> str:
        return await self._in_line(len(tokens), lambda: self.tokenizer.decode(tokens, special=special))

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
        tokenizer = self.tokenizer
        template = self.template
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
        tokens = tokenizer.with_bos(tokenizer.encode(text))
        if not tokens:
            raise ValueError("the chat template made an empty prompt of these messages")
        # The system prompt ends at the first end-of-turn token. What follows the last one is the
        # opening of the reply, which some templates write differently once the reply is history.
        turn_ends = [
            at for at, token in enumerate(tokens[:-1], 1) if token in tokenizer.end_tokens and at > 1
        ]
        boundaries = (turn_ends[0], turn_ends[-1]) if turn_ends else (len(tokens) - 1,)
        return Prompt(tokens, boundaries, text[-_TAIL_CHARACTERS:])

    async def _in_line(self, characters: int, work: Callable[[], Result]) -> Result:
        if characters > MOST_CHARACTERS:
            raise ValueError(f"the text has {characters:,} characters, and the limit is {MOST_CHARACTERS:,}")
        limiter = self._long if characters > _LONG_CHARACTERS else self._short
        return await in_thread(work, limiter)


def characters_in(messages: Sequence[Message]) -> int:
    """Each message counts for a few more than its own, since a template wraps it."""
    return sum(8 + len(message.content) + len(message.reasoning) for message in messages)
