"""Follows a grammar token by token, through llguidance, which reports errors only when asked."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHE_SIZE = 32
_MESSAGE_SIZE = 600


class GrammarError(Exception):
    """A grammar did not compile, proved too complex to follow, or was given a token that it forbids."""


class Matcher:
    """One request's place in its grammar. It belongs to one thread at a time."""

    def __init__(self, inner: LLMatcher, mask_bytes: int, on_error: Callable[[], None]) -> None:
        self._inner = inner
        self._mask_bytes = mask_bytes
        self._on_error = on_error

    @property
    def finished(self) -> bool:
        """Only an end token can follow."""
        self._check()
        return self._inner.is_stopped()

    @property
    def accepting(self) -> bool:
        """The text so far is complete, though more may be allowed."""
        accepting = self._inner.is_accepting()
        self._check()
        return accepting

    def accept(self, tokens: Iterable[int]) -> None:
        # One at a time, because only this call takes an end token once the grammar has finished.
        for token in tokens:
            self._inner.consume_token(token)
        self._check()

    def replay(self, tokens: Iterable[int]) -> None:
        """Accept a resumed request's output. Only a mask refuels the lexer, so `accept` could run dry."""
        for token in tokens:
            self.mask()
            self.accept([token])

    def mask(self) -> bytes:
        """Bit i, in little-endian 32-bit words, allows token i."""
        mask = self._inner.compute_bitmask()
        self._check()
        return mask[: self._mask_bytes]  # llguidance may add a spare word.

    def masks_along(self, drafts: Sequence[int]) -> tuple[int, list[bytes]]:
        """How many drafts are allowed, and the masks for now and after each of those. Consumes nothing."""
        masks = [self.mask()]
        ahead = self
        for token in drafts:
            if not masks[-1][token // 8] >> token % 8 & 1:
                break
            if ahead is self:
                ahead = self.copy()
            ahead.accept([token])
            masks.append(ahead.mask())
        return len(masks) - 1, masks

    def forced(self) -> list[int]:
        """The tokens that must come next, short of any that could merge with what follows them."""
        tokens = [] if self.finished else self._inner.compute_ff_tokens()
        self._check()
        return tokens

    def copy(self) -> Matcher:
        return Matcher(self._inner.deep_copy(), self._mask_bytes, self._on_error)

    def _check(self) -> None:
        if self._inner.is_error():
            self._on_error()
            raise GrammarError(
                self._inner.get_error()[:_MESSAGE_SIZE].removesuffix("<non-verbose/>").rstrip()
            )


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Safe to use from many threads.

    Tokens in `special` and `end_tokens` never count as text; Lark names them as `<|name|>` or `<[id]>`.
    `tokenize` should not parse control tokens, and is called from whichever thread uses a matcher.
    """

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: Collection[int],
        end_tokens: Collection[int],
        tokenize: Callable[[str], list[int]],
    ) -> None:
        self._vocabulary = _Vocabulary(pieces, {*special, *end_tokens}, tokenize)
        self._end_tokens = sorted(end_tokens)
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()
        self._compiled_lock = threading.Lock()

    def compile(self, grammar: str) -> Matcher:
        """Blocks, mostly without the GIL."""
        from llguidance import LLMatcher, LLParserLimits

        with self._compiled_lock:
            if grammar in self._compiled:
                self._compiled.move_to_end(grammar)
                return self._matcher(grammar, self._compiled[grammar].deep_copy())

        inner = LLMatcher(self._indexed(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._matcher(grammar, inner).mask()  # The first is the slowest, and fails for some that compile.
        with self._compiled_lock:
            self._compiled[grammar] = inner
            if len(self._compiled) > _CACHE_SIZE:
                self._compiled.popitem(last=False)
            return self._matcher(grammar, inner.deep_copy())

    def _matcher(self, grammar: str, inner: LLMatcher) -> Matcher:
        mask_bytes = (len(self._vocabulary.tokens) + 31) // 32 * 4
        # Copies share one lexer, which stays warm between requests but never recovers from an error.
        return Matcher(inner, mask_bytes, on_error=partial(self._forget, grammar))

    def _indexed(self) -> LLTokenizer:
        """llguidance holds the GIL while it indexes the vocabulary, so only those who use grammars pay."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._tokenizer_lock:
            if self._tokenizer is None:
                if not self._end_tokens:
                    raise GrammarError("the model has no end token, so it cannot follow a grammar")
                self._tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=self._end_tokens)
            return self._tokenizer

    def _forget(self, grammar: str) -> None:
        with self._compiled_lock:
            self._compiled.pop(grammar, None)


class _Vocabulary:
    """What `TokenizerWrapper` reads. llguidance forces whatever tokens this gives it, unchecked."""

    bos_token_id = None
    eos_token_id = 0  # A placeholder: `LLTokenizer` is given the whole list.

    def __init__(
        self, pieces: Sequence[bytes], special: set[int], tokenize: Callable[[str], list[int]]
    ) -> None:
        self.tokens = pieces
        self.special_token_ids = sorted(special)
        self._special = special
        self._tokenize = tokenize

    def __call__(self, text: bytes) -> list[int]:
        """Ordinary tokens that spell exactly `text`."""
        tokens = self._tokenize(text.decode())
        if not self._spells(tokens, text):
            # SentencePiece puts a space before a text. A newline takes that space, and is dropped.
            tokens = self._tokenize("\n" + text.decode())[len(self._tokenize("\n")) :]
        return tokens if self._spells(tokens, text) else self._longest_pieces(text)

    def _spells(self, tokens: list[int], text: bytes) -> bool:
        return self._special.isdisjoint(tokens) and b"".join(self.tokens[token] for token in tokens) == text

    def _longest_pieces(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            candidates = (text[start : start + length] for length in range(32, 0, -1))
            piece = next((piece for piece in candidates if piece in self._ordinary), None)
            if piece is None:
                break  # The vocabulary cannot write this, so the mask here will be empty, which is an error.
            tokens.append(self._ordinary[piece])
            start += len(piece)
        return tokens

    @cached_property
    def _ordinary(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.tokens) if token not in self._special}
