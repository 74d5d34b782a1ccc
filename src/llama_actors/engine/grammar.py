"""Follows a grammar token by token, through llguidance, which reports errors only when asked."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

_CACHE_SIZE = 32
_CACHE_BYTES = 1 << 27
_BYTES_PER_CHARACTER = 40
_BYTES_PER_TOKEN = 2000
"""llguidance does not report its memory, which grows with a grammar's length and, as the lexer learns new
states, with the tokens that go through it. These two rates were measured on large grammars."""
_MESSAGE_SIZE = 600
FINE_GRAINED = "// Some lexemes are single characters."
"""A comment in a grammar whose masks need the parser for most tokens of the vocabulary."""


def parser_limits(grammar: str, *, fuel: int | None = None) -> LLParserLimits:
    """An object needs four items in a row for each optional property. The items of a step bound the time that
    one mask can take from the other streams, so they are raised only where they must be."""
    from llguidance import LLParserLimits

    step_items = 2_000_000 if FINE_GRAINED in grammar else None
    return LLParserLimits(
        max_items_in_row=10_000, step_max_items=step_items, initial_lexer_fuel=fuel, verbose_errors=False
    )


class GrammarError(Exception):
    """A grammar did not compile, proved too complex to follow, or was given a token that it forbids."""


class Matcher:
    """One request's place in its grammar. It belongs to one thread at a time."""

    def __init__(
        self, inner: LLMatcher, mask_bytes: int, on_growth: Callable[[int], None], forced: deque[int] | None
    ) -> None:
        self._inner = inner
        self._mask_bytes = mask_bytes
        self._on_growth = on_growth
        # Each call to llguidance would tokenize all the forced text that is left, so its answer is kept.
        self._forced = forced

    @property
    def finished(self) -> bool:
        """Only an end token can follow."""
        self._check()
        return self._inner.is_stopped()

    def accept(self, tokens: Iterable[int]) -> None:
        # One at a time, because only this call takes an end token once the grammar has finished.
        for token in tokens:
            self._inner.consume_token(token)
            if self._forced and len(self._forced) > 1 and self._forced[0] == token:
                self._forced.popleft()
            else:
                self._forced = None
        self._check()

    def replay(self, tokens: Iterable[int]) -> None:
        """Accept a resumed request's output. Only a mask refuels the lexer, so `accept` could run dry."""
        for token in tokens:
            self.mask()
            self.accept([token])

    def mask(self) -> bytes:
        """Bit i, in little-endian 32-bit words, allows token i."""
        if forced := self.forced(1):
            return (1 << forced[0]).to_bytes(self._mask_bytes, "little")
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

    def forced(self, most: int | None = None) -> list[int]:
        """The tokens that must come next, short of any that could merge with what follows them."""
        if self._forced is None:
            self._forced = deque([] if self.finished else self._inner.compute_ff_tokens())
            self._on_growth(_BYTES_PER_TOKEN * (1 + len(self._forced)))
        self._check()
        return list(islice(self._forced, most))

    def copy(self) -> Matcher:
        return Matcher(self._inner.deep_copy(), self._mask_bytes, self._on_growth, copy(self._forced))

    def _check(self) -> None:
        if self._inner.is_error():
            self._on_growth(_CACHE_BYTES)  # This evicts it: the lexer never recovers, and copies share it.
            raise GrammarError(
                self._inner.get_error()[:_MESSAGE_SIZE].removesuffix("<non-verbose/>").rstrip()
            )


@dataclass
class _Compiled:
    size: int
    inner: LLMatcher | None = None
    forced: list[int] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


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
        """llguidance holds the GIL while it indexes the vocabulary."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if not end_tokens:
            raise GrammarError("the model has no end token, so it cannot follow a grammar")
        vocabulary = _Vocabulary(pieces, {*special, *end_tokens}, tokenize)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(end_tokens))
        self._mask_bytes = (len(pieces) + 31) // 32 * 4
        self._compiled: dict[str, _Compiled] = {}  # The least recently used is first.
        self._compiled_lock = threading.Lock()

    def compile(self, grammar: str) -> Matcher:
        """Blocks, mostly without the GIL."""
        from llguidance import LLMatcher

        with self._compiled_lock:
            entry = self._compiled.pop(grammar, None) or _Compiled(_BYTES_PER_CHARACTER * len(grammar))
            self._compiled[grammar] = entry
        on_growth = partial(self._grow, entry)
        with entry.lock:  # Requests that arrive together with one grammar compile it once.
            if entry.inner is None:
                inner = LLMatcher(self._tokenizer, grammar, log_level=0, limits=parser_limits(grammar))
                first = Matcher(inner, self._mask_bytes, on_growth, None)
                first.mask()  # The first is the slowest, and fails for some that compile.
                entry.inner, entry.forced = inner, first.forced()
            return Matcher(entry.inner.deep_copy(), self._mask_bytes, on_growth, deque(entry.forced))

    def _grow(self, entry: _Compiled, size: int) -> None:
        with self._compiled_lock:
            entry.size += size
            cache = self._compiled
            while len(cache) > _CACHE_SIZE or sum(other.size for other in cache.values()) >= _CACHE_BYTES:
                too_large = (grammar for grammar, other in cache.items() if other.size >= _CACHE_BYTES)
                del cache[next(too_large, next(iter(cache)))]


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
