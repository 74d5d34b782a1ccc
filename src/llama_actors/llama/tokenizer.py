"""Tokenizes so that a caller's text stays text.

Before a template sees a caller's string, each character that could open a special token is replaced
by a secret number. That survives whatever the template does to the string, `tojson`, `replace` and
joining included. Afterwards the characters are put back, and where one turns out to open a special
token the text is cut just after it, so that the two halves are tokenized apart.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

from llama_actors import _native
from llama_actors.actors.tasks import stop_if_abandoned

_RUN = 4096
"""The native tokenizer cuts a text each time that so many characters pass with no end of a word."""
_LAST_WORD_END = re.compile(r".*[A-Za-z0-9](?=[ \n])", re.DOTALL)
_CHUNK = 4 * _RUN
_OVERLAP = 512


class Tokenizer:
    """Safe to use from many threads."""

    def __init__(self, vocabulary: _native.Model) -> None:
        self._vocabulary = vocabulary
        self.size = vocabulary.vocabulary_size
        self.end_tokens = frozenset(vocabulary.end_tokens())
        self.bos_text, self.eos_text = (self._text_of(token) for token in (vocabulary.bos, vocabulary.eos))

        self.control_tokens = self.end_tokens.union(vocabulary.control_tokens())
        self.control_ids = {self._text_of(token): token for token in self.control_tokens}

        # Some vocabularies also list runs of spaces, or plain words, as user-defined tokens.
        user_defined = (self._text_of(token) for token in vocabulary.user_defined_tokens())
        markup = {text for text in user_defined if text.strip() and not text[0].isalnum() and text[0] != "▁"}
        self._special = {text for text in markup | self.control_ids.keys() if len(text) > 1}
        self._special_lengths: dict[str, set[int]] = {}
        for text in self._special:
            self._special_lengths.setdefault(text[:2], set()).add(len(text))

        secret = secrets.randbelow(9 * 10**17) + 10**17
        self._masks = {text[0]: f"{secret}{ord(text[0]):07}" for text in self._special}
        self._unmasking = {mask: opener for opener, mask in self._masks.items()}
        self._any_mask = re.compile("|".join(self._masks.values()) or "(?!)")
        # A letter or space is masked only in a whole token, or templates could not compare ordinary words.
        signs = [opener for opener in self._masks if not (opener.isalnum() or opener.isspace())]
        self._masking = {sign: self._masks[sign] for sign in signs}
        words = [text for text in self._special if text[0] not in signs]
        self._word_openers = words and re.compile(
            "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in words)
        )
        self._anchor = vocabulary.tokenize("\n", special=False)
        self._adds_space = b"".join(map(self.piece, self._anchor)).startswith(b" ")

    def mask(self, value: Any) -> Any:
        """Mask every string in a JSON-like value."""
        if isinstance(value, str):
            if self._word_openers:
                value = self._word_openers.sub(lambda match: self._masks[match[0]], value)
            return self._replaced(value, self._masking)
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask(item) for item in value]
        return value

    def unmask(self, text: str) -> str:
        return self._replaced(text, self._unmasking)

    def encode(self, masked: str, progress: Callable[[int], None] = lambda tokens: None) -> list[int]:
        """Special tokens are recognised wherever their opening character was not masked.

        On the way, `progress` is told how many tokens there are at least, and may raise to stop the work.
        """
        text = self.unmask(masked)
        tokens: list[int] = []
        for start, end in pairwise(chain([0], self._cuts(masked, text), [len(text)])):
            progress(len(tokens))
            tokenize = self._continue if start else self._tokenize
            tokens.extend(tokenize(text[start:end], lambda count: progress(len(tokens) + count)))
        return tokens

    def special_tokens(self) -> dict[str, int]:
        """Those that it has, by their role. The start and the end count only if texts are to get them."""
        vocabulary = self._vocabulary
        tokens = {
            "start": vocabulary.bos if vocabulary.adds_bos else -1,
            "end": vocabulary.eos if vocabulary.adds_eos else -1,
            "fim_prefix": vocabulary.fim_prefix,
            "fim_suffix": vocabulary.fim_suffix,
            "fim_middle": vocabulary.fim_middle,
            "fim_repository": vocabulary.fim_repository,
            "fim_file": vocabulary.fim_file,
        }
        return {role: token for role, token in tokens.items() if token >= 0}

    def has_special(self, *texts: str) -> bool:
        return self._special.issuperset(texts)

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._vocabulary.bos
        return [bos, *tokens] if self._vocabulary.adds_bos and bos >= 0 and tokens[:1] != [bos] else tokens

    def decode(self, tokens: Sequence[int], *, special: bool) -> str:
        return self._vocabulary.detokenize(tokens, special)

    def piece(self, token: int) -> bytes:
        return self._vocabulary.piece(token, special=True)

    def _replaced(self, text: str, replacements: Mapping[str, str]) -> str:
        """Work a slice at a time, since `str.replace` holds the GIL. No slice ends inside a mask."""
        pieces, start = [], 0
        while start < len(text):
            stop_if_abandoned()
            end = start + _CHUNK
            if mask := self._any_mask.search(text, end - _OVERLAP, end + _OVERLAP):
                end = mask.end()
            piece, start = text[start:end], end
            for old, new in replacements.items():
                piece = piece.replace(old, new)
            pieces.append(piece)
        return "".join(pieces)

    def _cuts(self, masked: str, text: str) -> Iterator[int]:
        """The places in `text` just after a masked character that opens a special token."""
        shrunk = 0
        for match in self._any_mask.finditer(masked):
            stop_if_abandoned()
            at = match.start() - shrunk
            shrunk += len(match[0]) - 1
            lengths = self._special_lengths.get(text[at : at + 2], ())
            if any(text[at : at + length] in self._special for length in lengths):
                yield at + 1

    def _continue(self, text: str, progress: Callable[[int], None]) -> list[int]:
        """SentencePiece puts a space before a text. Mid-prompt, a newline takes that space and is dropped."""
        if self._adds_space:
            tokens = self._tokenize("\n" + text, progress)
            if tokens[: len(self._anchor)] == self._anchor:
                return tokens[len(self._anchor) :]
        return self._tokenize(text, progress)

    def _tokenize(self, text: str, progress: Callable[[int], None]) -> list[int]:
        """Work in chunks, because a call of llama.cpp cannot be stopped, and is quadratic in special tokens.

        Neighbouring chunks overlap. They are joined at the overlap's middle token, if the text on neither
        side changes the tokens around it, so the result is that of one call. If it does, the chunk grows.
        """
        tokens: list[int] = []
        start, size, repeated = 0, _CHUNK, 0
        chunk, end = self._chunk(text, start, size)
        while end < len(text):
            overlap = self._vocabulary.tokenize(text[end - _OVERLAP : end], special=True)
            middle = len(overlap) // 2
            join = len(chunk) - len(overlap) + middle
            progress(len(tokens) + join - repeated)
            following, following_end = self._chunk(text, end - _OVERLAP, _CHUNK)
            if middle and join > repeated and following[:middle] + chunk[join:] == overlap:
                tokens += chunk[repeated:join]
                start, size, repeated = end - _OVERLAP, _CHUNK, middle
                chunk, end = following, following_end
            else:
                size *= 2
                chunk, end = self._chunk(text, start, size)
        return tokens + chunk[repeated:]

    def _chunk(self, text: str, start: int, size: int) -> tuple[list[int], int]:
        """Return the tokens of about `size` characters and an overlap, and where they end."""
        stop_if_abandoned()
        end = start + size + _OVERLAP
        if end < len(text):
            # The overlap begins where the native tokenizer begins to count a run, so that its cuts stay put.
            word = _LAST_WORD_END.match(text, start, start + size)
            end -= (start + size - (word.end() if word else start)) % _RUN
        return self._vocabulary.tokenize(text[start:end], special=True), end

    def _text_of(self, token: int) -> str:
        return self.piece(token).decode(errors="replace") if token >= 0 else ""
