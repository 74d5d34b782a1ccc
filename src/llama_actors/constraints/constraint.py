"""Turns a request's `type`, `json_schema`, `regex`, `grammar` or `choices` into a grammar.

A constraint is enforced or refused, never dropped. Building one blocks, and is safe in many threads.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from llama_actors.actors.tasks import stop_if_abandoned
from llama_actors.constraints.grammars import MAX_GRAMMAR_SIZE, lark_string, strict_lark
from llama_actors.constraints.schemas import MAX_REGEX_SIZE, MAX_SIZE, plain_copy, strict_schema
from llama_actors.constraints.shapes import cached, shape_of
from llama_actors.engine.grammar import parser_limits
from llama_actors.errors import InvalidConstraint, InvalidOutput
from llama_actors.validation import checked_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Grammar: TypeAlias = dict[str, Any]
"""An entry in llguidance's list of grammars. Lark refers to it as `@name`."""

_CACHED_TEXTS = 64
_CACHED_TYPES = 512
_QUOTATION_SIZE = 200
_SLICE_BYTES = 1024
"""The matcher holds the GIL while it reads: under a millisecond for this much."""


class Constraint:
    """Requests share one, so it must not be changed."""

    def __init__(self, answer: Grammar, decode: Callable[[str], Any]) -> None:
        self.answer = answer
        """Its name is "answer"."""
        self.grammar = compose("start: @answer", answer)
        """For a reply that is the answer and nothing else."""
        self.is_json = "json_schema" in answer
        self._names_tokens = check(self.grammar)
        self._decode = decode

    def parse(self, text: str) -> Any:
        """The value that a finished answer stands for."""
        try:
            value = self._decode(text)
            # Control tokens leave no text behind, so text cannot be matched to a grammar that names them.
            if not self._names_tokens and not _matches(self.grammar, text):
                raise ValueError("it does not match the constraint")
            return value
        except (ValueError, RecursionError) as error:
            raise InvalidOutput(f"the output {text[:_QUOTATION_SIZE]!r} is not valid: {error}") from error


class ConstraintOptions(msgspec.Struct, frozen=True):
    """A request's constraint as its caller gave it, and so of any type."""

    type: object = None
    json_schema: object = None
    regex: object = None
    grammar: object = None
    choices: object = None

    def builder(self) -> Callable[[], Constraint] | None:
        """Make the quick checks and copy the caller's data. Return the slow rest, for a worker thread."""
        given = [name for name in self.__struct_fields__ if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"a request takes one constraint, and this has {' and '.join(given)}")
        if self.type is not None:
            return partial(_from_type, self.type)
        if self.json_schema is not None:
            if not isinstance(self.json_schema, Mapping | bool):
                raise TypeError(f"json_schema must be a dict, not {type(self.json_schema).__name__}")
            return partial(_from_schema, json.dumps(plain_copy(self.json_schema)))
        if self.regex is not None:
            return partial(_from_regex, _limited("regex", self.regex, MAX_REGEX_SIZE))
        if self.grammar is not None:
            return partial(_from_grammar, _limited("grammar", self.grammar, MAX_GRAMMAR_SIZE))
        return None if self.choices is None else partial(_from_choices, _copied_choices(self.choices))


def json_grammar(name: str, schema: Mapping[str, Any] | bool) -> Grammar:
    """JSON on one line, with ", " and ": ". `check` has the last word on whether it can be enforced."""
    stop_if_abandoned()
    return {"name": name, "json_schema": strict_schema(schema)}


def compose(lark: str, *parts: Grammar) -> str:
    """The text that an engine compiles. `lark` is trusted: write callers' text into it with `lark_string`."""
    return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]}, ensure_ascii=False)


@cached(_CACHED_TEXTS)
def check(grammar: str) -> bool:
    """Refuse a grammar that is bad whatever the vocabulary. Return whether it names control tokens."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    for message in messages:
        # llguidance gives only text, so that is the one way to tell this warning from the others.
        if failed or "no tokenizer" not in message:
            raise _refusal(message)
    if not messages:
        # Some grammars validate, yet are too large to compile or have no first character.
        matcher = _byte_matcher(grammar)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _refusal(f"the grammar is too complex, or matches nothing: {matcher.get_error()}")
    return bool(messages)


def _refusal(message: str) -> InvalidConstraint:
    # Leave out advice about an option that callers cannot set, and most of any long quotation.
    lines = re.split(" Enable 'coerce_one_of'|<backtrace>|<non-verbose/>", message)[0].splitlines()
    return InvalidConstraint("\n".join(line[:_QUOTATION_SIZE] for line in lines[:12]).rstrip())


@cached(_CACHED_TYPES)
def _from_type(kind: Any) -> Constraint:
    shape = shape_of(kind)
    return Constraint(json_grammar("answer", shape.schema), shape.decode)


@cached(_CACHED_TEXTS)
def _from_schema(schema: str) -> Constraint:
    return Constraint(json_grammar("answer", json.loads(schema)), msgspec.json.decode)


def _from_regex(regex: str) -> Constraint:
    from llguidance import regex_to_lark

    # \d and \w mean ASCII, as they do in a schema's pattern. An empty // would open a comment.
    return _from_lark(f"start: /{regex_to_lark(regex, 'dw') or '()'}/")


@cached(_CACHED_TEXTS)
def _from_grammar(grammar: str) -> Constraint:
    return _from_lark(strict_lark(grammar))


@cached(_CACHED_TEXTS)
def _from_lark(lark: str) -> Constraint:
    return Constraint({"name": "answer", "lark_grammar": lark}, str)


def _copied_choices(choices: object) -> list[str]:
    if isinstance(choices, str | bytes | Mapping) or not isinstance(choices, Iterable):
        raise TypeError(f"choices must be a list of str, not {type(choices).__name__}")
    # Each takes at least five characters of the grammar, so any more than these are past its limit.
    copied = list(islice(choices, MAX_SIZE // 5 + 1))
    if sum(len(choice) for choice in copied if isinstance(choice, str)) > MAX_SIZE:
        raise InvalidConstraint(f"choices is larger than the limit of {MAX_SIZE:,} characters")
    return copied


def _from_choices(choices: list[str]) -> Constraint:
    literals = " | ".join(lark_string(checked_text("a choice", choice)) for choice in choices)
    if not literals:
        raise InvalidConstraint("choices is empty, so no output could satisfy it")
    return _from_lark(f"start: CHOICE\nCHOICE: {_limited('choices', literals, MAX_SIZE)}")


def _matches(grammar: str, text: str) -> bool:
    # Only computing a mask refuels the lexer, so the first fill must last for the whole text.
    matcher = _byte_matcher(grammar, fuel=10**9)
    encoded = text.encode()
    for start in range(0, len(encoded), _SLICE_BYTES):
        stop_if_abandoned()
        if not matcher.consume_tokens(list(encoded[start : start + _SLICE_BYTES])):
            return False
    return matcher.is_accepting()


def _byte_matcher(grammar: str, *, fuel: int | None = None) -> "LLMatcher":
    from llguidance import LLMatcher

    return LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=parser_limits(grammar, fuel=fuel))


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])


def _limited(name: str, value: object, limit: int) -> str:
    text = checked_text(name, value)
    if len(text) > limit:
        raise InvalidConstraint(f"{name} is larger than the limit of {limit:,} characters")
    return text
