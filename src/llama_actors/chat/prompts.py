"""Makes each round's prompt, and the grammar and parser for its reply, in worker threads."""

import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any, TypeAlias

from llama_actors.actors.tasks import ThreadLimit, in_thread
from llama_actors.chat.tools import Toolbox
from llama_actors.chat.vision import Layout, Vision
from llama_actors.constraints.constraint import Constraint, check, compose, json_grammar
from llama_actors.engine.cache.index import common_length, pack
from llama_actors.engine.protocol import Picture, ProjectorFile
from llama_actors.errors import ContextOverflow
from llama_actors.images import Image, check_images
from llama_actors.llama.tokenizer import Tokenizer
from llama_actors.messages import MOST_CHARACTERS, Message, as_dict, check_size, pieces_of, size_of

if TYPE_CHECKING:
    from llama_actors.chat.formats.format import Format
    from llama_actors.chat.formats.layout import Position
    from llama_actors.chat.formats.reader import Parser

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LONG_CHARACTERS = 1 << 16
_NEXT_TURN = (Message("assistant", "…"), Message("user", "…"))
_SPARE_TOKENS = 1 << 16
"""A prompt is counted to its end if it has at most twice the context's tokens, and these."""
_Images: TypeAlias = Sequence[tuple[Image, Layout]]


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    boundaries: tuple[int, ...]
    """Where a later prompt is likely to part from this one."""
    position: "Position | None" = None
    """Where in the reply a chat's prompt ends."""
    pictures: tuple[Picture, ...] = ()
    projector: ProjectorFile | None = None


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
    continue_final_message: bool = False

    @property
    def schemas(self) -> list[dict[str, Any]] | None:
        return self.toolbox.schemas if self.toolbox else None

    @property
    def needs_template(self) -> bool:
        return (
            bool(self.toolbox or self.variables or self.continue_final_message) or self.thinking is not None
        )

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def after_tools(self) -> "Shaping":
        """A forced call is made once. When the rounds are spent, the model has to answer."""
        left = self.max_tool_rounds - 1
        choice = "auto" if left else "none"
        return replace(self, tool_choice=choice, max_tool_rounds=left, continue_final_message=False)


PLAIN = Shaping()


@dataclass(frozen=True, slots=True)
class Expectation:
    """How one round's output is constrained and read. `markers` are control tokens that `parser` must see."""

    constraint: Constraint | None = None
    grammar: str | None = None
    parser: "Parser | None" = None
    markers: tuple[int, ...] = ()


def own_template(metadata: Mapping[str, str], tokenizer: Tokenizer) -> str | None:
    """The file's, or else ChatML if its vocabulary has those tokens."""
    fallback = CHATML if tokenizer.has_special("<|im_start|>", "<|im_end|>") else None
    return metadata.get("tokenizer.chat_template", fallback)


class Prompts:
    """Renders and tokenizes for one model. When a caller is cancelled, its work stops."""

    vision: Vision
    """Set once the model has opened."""

    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self.tokenizer = tokenizer
        self.source = template
        self.thinking: tuple[bool, ...] = ()
        """The settings that the template can honour."""
        self.context_size = sys.maxsize
        """Set once the model has opened, so that a prompt that cannot fit is refused early."""
        self.rewinds = True
        """Set then too. A model that cannot rewind needs a checkpoint wherever a later prompt will part."""
        self._image_mark = str(secrets.randbelow(9 * 10**23) + 10**23)
        """An image is this and its number while the template runs. No caller can know it."""
        # One at a time keeps requests in the order they were made. Long texts have a queue of their own.
        self._short, self._long = ThreadLimit(1), ThreadLimit(1)
        self.grammar_threads = ThreadLimit(4)

    async def warm_up(self) -> None:
        """Compile the template ahead of the first chat. A fault in it is for each chat to report."""
        with suppress(ValueError):
            self.thinking = tuple(await in_thread(lambda: self.format.thinking, self._short))

    async def chat(self, messages: Sequence[Message], shaping: Shaping = PLAIN) -> Prompt:
        if not messages:
            raise ValueError("a chat needs at least one message")
        check_images(images := [image for message in messages for image in message.images])
        laid_out = list(zip(images, await self.vision.lay_out(images), strict=True)) if images else []
        # The event loop counts only far enough to choose a queue. The worker thread counts the rest.
        size = size_of((messages, shaping.schemas, shaping.variables), _LONG_CHARACTERS)
        return await in_thread(lambda: self._chat(messages, laid_out, shaping), self._queue_for(size))

    async def raw(self, prompt: str | list[int], *, special: bool = False) -> Prompt:
        if isinstance(prompt, str):
            mask = self.tokenizer.mask
            tokens = await self._with_text(prompt, lambda: self._encode(prompt if special else mask(prompt)))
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

    async def control_tokens_in(self, texts: Sequence[str]) -> tuple[int, ...]:
        tokens = await self.tokenize("\n".join(texts), special=True) if texts else ()
        return tuple(self.tokenizer.control_tokens.intersection(tokens))

    @cached_property
    def format(self) -> "Format":
        from llama_actors.chat.formats.format import choose_format  # Jinja2 is slow to import.

        if self.source is None:
            raise ValueError(
                "this model has no chat template; use complete(), or open it with chat_template=..."
            )
        control_ids = self.tokenizer.control_ids
        end_tokens = [text for text, token in control_ids.items() if token in self.tokenizer.end_tokens]
        return choose_format(self.source, control_ids, end_tokens)

    def _chat(self, messages: Sequence[Message], images: _Images, shaping: Shaping) -> Prompt:
        check_size((messages, shaping.schemas, shaping.variables))
        messages = self._with_marks(messages) if images else messages
        if shaping.continue_final_message:
            text = self._render_unfinished(messages, shaping)
        else:
            text = self._render(messages, shaping)
        tokens, pictures = self._encode_chat(text, images)
        if not tokens or tokens[-1] < 0:
            raise ValueError(
                "the chat template made an empty prompt of these messages, or ended it on an image"
            )
        position = "answer" if shaping.continue_final_message else self.format.layout.position(text)
        boundaries = self._boundaries(tokens, messages, images, shaping)
        if not pictures:
            return Prompt(tokens, boundaries, position)
        # Another question about the same images parts from this one in the text after them.
        after_images = pictures[-1].tiles[-1][1]
        return Prompt(tokens, (*boundaries, after_images), position, pictures, self.vision.projector)

    def _with_marks(self, messages: Sequence[Message]) -> list[Message]:
        numbers = count()

        def marked(message: Message) -> Message:
            pieces = (
                piece if isinstance(piece, str) else f"{self._image_mark}{next(numbers):04}"
                for piece in pieces_of(message)
            )
            return replace(message, content="".join(pieces), images=())

        return [marked(message) if message.images else message for message in messages]

    def _encode_chat(self, masked: str, images: _Images) -> tuple[list[int], tuple[Picture, ...]]:
        first, *rest = re.split(rf"{self._image_mark}(\d{{4}})", masked) if images else [masked]
        if len(set(numbers := list(map(int, rest[::2])))) < len(images):
            raise ValueError("the chat template leaves out a message that has an image")
        tokens, pictures = self._encode(first), []
        for number, text in zip(numbers, rest[1::2], strict=True):
            image, layout = images[number]
            pictures.append(layout.placed(image, len(tokens)))
            tokens += layout.tokens
            tokens += self._encode_text(text, len(tokens))
        return tokens, tuple(pictures)

    def _render(self, messages: Sequence[Message], shaping: Shaping, *, opens_reply: bool = True) -> str:
        """The text is masked."""
        tokenizer, dicts = self.tokenizer, [as_dict(message) for message in messages]
        fixed = {
            "add_generation_prompt": opens_reply,
            "bos_token": tokenizer.bos_text,
            "eos_token": tokenizer.eos_text,
        }

        def render(format: "Format") -> str:
            prepared = format.prepare(dicts, shaping.schemas, shaping.thinking)
            return format.adapted.template.render(**tokenizer.mask({**shaping.variables, **prepared}) | fixed)

        try:
            return render(self.format)
        except ValueError as error:
            if shaping.schemas and self.format.tools == "native":
                with suppress(ValueError):  # Templates that take schemas apart fail on many valid ones.
                    return render(replace(self.format, tools="described"))
            raise ValueError(tokenizer.unmask(str(error))) from None

    def _render_unfinished(self, messages: Sequence[Message], shaping: Shaping) -> str:
        """Up to the end of the last message's text. A mark there keeps templates from trimming it."""
        *earlier, last = messages
        if last.role != "assistant" or last.tool_calls:
            raise ValueError(
                "continue_final_message needs a last message from the assistant, without tool calls"
            )
        mark = secrets.token_hex()
        marked = [*earlier, replace(last, content=last.content + mark)]
        text, found, _ = self._render(marked, shaping, opens_reply=False).partition(mark)
        if not found:
            raise ValueError("the chat template leaves out the last message, so it cannot be continued")
        return text

    def _boundaries(
        self, tokens: list[int], messages: Sequence[Message], images: _Images, shaping: Shaping
    ) -> tuple[int, ...]:
        # The system prompt ends at the first end-of-turn token. What follows the last one is the
        # opening of the reply, which some templates write differently once the reply is history.
        ends = [
            at for at, token in enumerate(tokens[:-1], 1) if token in self.tokenizer.end_tokens and at > 1
        ]
        boundaries = {ends[0], ends[-1]} if ends else {len(tokens) - 1}
        if not self.rewinds:
            # Many templates rewrite a turn's rounds of tools once another follows, so look ahead to that.
            with suppress(ValueError, ContextOverflow):
                later, _ = self._encode_chat(self._render([*messages, *_NEXT_TURN], shaping), images)
                shared = common_length(pack(tokens), pack(later))
                boundaries.add(max((at for at in ends if at <= shared), default=shared - 1))
        return tuple(sorted(at for at in boundaries if at > 0 and max(tokens[at - 1 : at + 1]) >= 0))

    def _expect(self, prompt: Prompt, shaping: Shaping) -> Expectation:
        constraint = shaping.build_constraint() if shaping.build_constraint else None
        if (position := prompt.position) is None:
            return Expectation(constraint, constraint.grammar if constraint else None)
        tools, choice, control_ids = shaping.schemas, shaping.tool_choice, self.tokenizer.control_ids
        grammar = None
        if rules := self.format.grammar(position, tools, choice, bool(constraint), control_ids):
            lark, schemas = rules
            parts = [json_grammar(name, schema) for name, schema in schemas.items()]
            grammar = compose(lark, *parts, *([constraint.answer] if constraint else []))
            check(grammar)
        parser = self.format.parser(position, None if choice == "none" else tools, bool(constraint))
        markers = tuple(control_ids[marker] for marker in self.format.markers if marker in control_ids)
        return Expectation(constraint, grammar, parser, markers)

    def _encode(self, masked: str) -> list[int]:
        return self.tokenizer.with_bos(self._encode_text(masked, 0))

    def _encode_text(self, masked: str, earlier_tokens: int) -> list[int]:
        def give_up_if_hopeless(tokens: int) -> None:
            if earlier_tokens + tokens > 2 * self.context_size + _SPARE_TOKENS:
                raise ContextOverflow(earlier_tokens + tokens, self.context_size, exact=False)

        return self.tokenizer.encode(masked, give_up_if_hopeless)

    def _queue_for(self, size: int) -> ThreadLimit:
        return self._long if size > _LONG_CHARACTERS else self._short

    async def _with_text(self, text: str, work: Callable[[], list[int]]) -> list[int]:
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"the text has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
        return await in_thread(work, self._queue_for(len(text)))
