"""Turns texts into the tokens that a model was trained to see around them."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llama_actors.actors.tasks import ThreadLimit, in_thread
from llama_actors.errors import TextOverflow
from llama_actors.hosting.files import ModelFiles
from llama_actors.messages import MOST_CHARACTERS
from llama_actors.validation import checked_text

_INLINE_CHARACTERS = 2048
"""Less than this is tokenized sooner than a thread could be woken for it."""
_THREAD_CHARACTERS = 1 << 16
"""Roughly how much a thread does between chances to cancel."""


class Framed(NamedTuple):
    """A text's tokens, of which truncation must leave the first `opening` and the last `closing`."""

    tokens: list[int]
    opening: int
    closing: int


@dataclass(slots=True)
class Inputs:
    tokens: list[list[int]] = field(default_factory=list)
    """Only a text that was refused has none."""
    truncated: list[int] = field(default_factory=list)


class Framer:
    """Safe to use from many threads."""

    def __init__(self, files: ModelFiles, limit: int) -> None:
        self.threads = ThreadLimit(4)
        self._limit = limit
        metadata, vocabulary = files.metadata, files.vocabulary
        self._tokenizer = files.tokenizer
        self._pair_template = metadata.get("tokenizer.chat_template.rerank")
        self._second_segment = int(metadata.get("llama_actors.second_segment_offset", 0))
        self._nothing = [max(vocabulary.eos, 0)]
        # WordPiece always has its [CLS] and [SEP], whatever a file's flags say.
        if wordpiece := metadata.get("tokenizer.ggml.model") == "bert":
            self._start, self._end = [vocabulary.bos], [vocabulary.separator]
            self._between = self._end
        else:
            self._start = [vocabulary.bos] * vocabulary.adds_bos
            self._end = [vocabulary.eos] * vocabulary.adds_eos
            self._between = self._end + [vocabulary.separator] * vocabulary.adds_separator
        for marks in (self._start, self._end, self._between):
            marks[:] = [token for token in marks if token >= 0]  # A flag can ask for one that is missing.
        lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", "true")
        strips = metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase)
        self._strips_accents = wordpiece and strips == "true"

    def single(self, prefix: str) -> Callable[[str], Framed]:
        def frame(text: str) -> Framed:
            tokens = [*self._start, *self._plain(prefix + text), *self._end]
            return Framed(tokens or self._nothing, len(self._start), len(self._end))

        return frame

    def pair(self, query: str) -> Callable[[str], Framed]:
        if self._pair_template:
            return self._templated_pair(self._pair_template, query)
        opening = [*self._start, *self._plain(query), *self._between]

        def frame(document: str) -> Framed:
            rest = [token + self._second_segment for token in (*self._plain(document), *self._end)]
            return Framed(opening + rest or self._nothing, len(opening), len(self._end))

        return frame

    async def prepare(
        self,
        texts: Sequence[Any],
        frame: Callable[[str], Framed],
        *,
        truncate: bool,
        first_index: int,
        errors: dict[int, Exception] | None,
    ) -> Inputs:
        """Check and tokenize every text, so that a bad one fails its call before any work is done.

        Given `errors`, it is noted there instead.
        """
        inputs, limit = Inputs(), self._limit

        def tokenize(text: object, index: int) -> list[int]:
            tokens, opening, closing = frame(checked_input(f"text {index}", text))
            if len(tokens) > limit:
                if not truncate:
                    raise TextOverflow(len(tokens), limit, index)
                if opening + closing >= limit:
                    raise ValueError(
                        f"the query and the model's own marks take {opening + closing} tokens, and the "
                        f"limit is {limit}, so truncating would leave nothing of text {index}"
                    )
                del tokens[limit - closing : len(tokens) - closing]
                inputs.truncated.append(index)
            return tokens

        def advance() -> None:
            characters = 0
            while len(inputs.tokens) < len(texts) and characters < _THREAD_CHARACTERS:
                index, text = first_index + len(inputs.tokens), texts[len(inputs.tokens)]
                try:
                    inputs.tokens.append(tokenize(text, index))
                except (TypeError, ValueError, TextOverflow) as error:
                    if errors is None:
                        raise
                    errors[index] = error
                    inputs.tokens.append([])
                characters += _cost(text)

        if sum(map(_cost, texts[:_INLINE_CHARACTERS])) < _INLINE_CHARACTERS:
            advance()
        while len(inputs.tokens) < len(texts):
            await in_thread(advance, self.threads)
        return inputs

    def _templated_pair(self, template: str, query: str) -> Callable[[str], Framed]:
        """Decoders that rerank, such as Qwen3-Reranker, read the pair in a prompt."""
        encode, mask = self._tokenizer.encode, self._tokenizer.mask
        before, after = (
            part.replace("{query}", mask(query)) for part in template.partition("{document}")[::2]
        )
        opening, closing = len(encode(before)), len(encode(after))
        return lambda document: Framed(
            encode(before + mask(document) + after) or self._nothing, opening, closing
        )

    def _plain(self, text: str) -> list[int]:
        if self._strips_accents and not text.isascii():
            text = text.translate({ord(character): _unaccented(character) for character in set(text)})
        return self._tokenizer.encode(self._tokenizer.mask(text))


def _unaccented(character: str) -> str:
    """As BERT's own tokenizer does it. The native layer leaves this to us, since llama.cpp's way differs."""
    parts = unicodedata.normalize("NFD", character)
    return "".join(part for part in parts if unicodedata.category(part) != "Mn")


def checked_input(name: str, text: object) -> str:
    if isinstance(text, str) and len(text) > MOST_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}")
    return checked_text(name, text)


def _cost(text: object) -> int:
    """In characters. Even an empty text takes some time."""
    return 32 + (len(text) if isinstance(text, str) else 0)
