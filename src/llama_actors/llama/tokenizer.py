"""Tokenizes so that a caller's text stays text.

Before a template sees a caller's string, each character that could open a special token is replaced
by a secret number. That survives whatever the template does to the string, `tojson`, `replace` and
joining included. Afterwards the characters are put back, and where one turns out to open a special
token the text is cut just after it, so that the two halves are tokenized apart.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from llama_actors import _native


class Tokenizer:
    """Safe to use from many threads."""

    def __init__(self, vocabulary: _native.Model) -> None:
        self._vocabulary = vocabulary
        self.size = vocabulary.vocabulary_size
        self.end_tokens = frozenset(vocabulary.end_tokens())
        self.bos_text, self.eos_text = (self._text_of(token) for token in (vocabulary.bos, vocabulary.eos))

        controls = {*vocabulary.control_tokens(), *self.end_tokens}
        self.control_ids = {self._text_of(token): token for token in controls}

        # Some vocabularies also list runs of spaces, or plain words, as user-defined tokens.
        user_defined = (self._text_of(token) for token in vocabulary.user_defined_tokens())
        markup = {text for text in user_defined if text.strip() and not text[0].isalnum() and text[0] != "▁"}
        self._special = {text for text in markup | self.control_ids.keys() if len(text) > 1}
        self._special_lengths: dict[str, set[int]] = {}
        for text in self._special:
            self._special_lengths.setdefault(text[:2], set()).add(len(text))

        # A letter or space is masked only in a whole token, or templates could not compare ordinary words.
        openers = {
            f"{re.escape(text[0])}(?={re.escape(text[1:])})"
            if text[0].isalnum() or text[0].isspace()
            else re.escape(text[0])
            for text in self._special
        }
        self._openers = re.compile("|".join(sorted(openers)) or "(?!)")
        self._secret = str(secrets.randbelow(9 * 10**17) + 10**17)
        self._masks = re.compile(rf"{self._secret}(\d{{7}})")
        self._anchor = vocabulary.tokenize("\n", special=False)
        self._adds_space = b"".join(map(self.piece, self._anchor)).startswith(b" ")

    def mask(self, value: Any) -> Any:
        """Mask every string in a JSON-like value."""
        if isinstance(value, str):
            return self._openers.sub(lambda match: f"{self._secret}{ord(match[0]):07}", value)
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask(item) for item in value]
        return value

    def unmask(self, text: str) -> str:
        return self._masks.sub(lambda match: chr(int(match[1])), text)

    def encode(self, masked: str) -> list[int]:
        """Special tokens are recognised wherever their opening character was not masked."""
        text = self.unmask(masked)
        cuts, shrunk = [], 0
        for match in self._masks.finditer(masked):
            at = match.start() - shrunk
            shrunk += len(match[0]) - 1
            if any(
                text[at : at + length] in self._special
                for length in self._special_lengths.get(text[at : at + 2], ())
            ):
                cuts.append(at + 1)
        first, *others = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        tokens = self._vocabulary.tokenize(first, special=True)
        for other in others:
            tokens += self._continue(other)
        return tokens

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        return [bos, *tokens] if self._vocabulary.adds_bos and bos >= 0 and tokens[:1] != [bos] else tokens

    def decode(self, tokens: Sequence[int], *, special: bool) -> str:
        return self._vocabulary.detokenize(tokens, special)

    def piece(self, token: int) -> bytes:
        return self._vocabulary.piece(token, special=True)

    def _continue(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. Mid-prompt, a newline takes that space and is dropped."""
        if self._adds_space:
            tokens = self._vocabulary.tokenize("\n" + text, special=True)
            if tokens[: len(self._anchor)] == self._anchor:
                return tokens[len(self._anchor) :]
        return self._vocabulary.tokenize(text, special=True)

    def _text_of(self, token: int) -> str:
        return self.piece(token).decode(errors="replace") if token >= 0 else ""
