"""Infers how a model lays out its replies from what its template writes for trial replies.

The parts of a trial reply are replaced by slots, and what is left around them is the format. So a new family
needs no new code. Whatever is inferred is used only if it reads back calls that the template wrote.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from llama_actors.chat.formats import trials
from llama_actors.chat.formats.calls import Body, Calls, JsonArguments, JsonCall
from llama_actors.chat.formats.layout import Blocks, Expected
from llama_actors.chat.formats.members import Form, Members
from llama_actors.chat.formats.notation import Notation
from llama_actors.chat.formats.parameters import type_of
from llama_actors.chat.formats.patterns import (
    BODY,
    COUNT,
    ID,
    KEY,
    MARKER,
    NAME,
    REASONING,
    SLOTS,
    TEXT,
    VALUE,
    split_shared_end,
    split_shared_start,
    starts_with_marker,
    trailing_space,
    without_start,
    words,
)
from llama_actors.chat.formats.reader import Parser
from llama_actors.chat.formats.trials import ANSWERED, ASKED, KEYS, NAMES, THINKING, Adapted, calling
from llama_actors.messages import ToolCall

_KNOWN_REASONING = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
"""Many templates only open or strip these, and never write earlier reasoning for us to learn from."""
_NUMBER = 7654321
_SAMPLES: tuple[object, ...] = ("Trialvalue", "Trial<\nvalue", _NUMBER, 0.5, True, None, [_NUMBER], {})
_AWKWARD = {"count": 2, "text": 'a "b"\nc', "words": ["d"]}
_AWKWARD_TYPES: dict[str, Any] = {
    "count": {"type": "integer"},
    "text": {"type": "string"},
    "words": {"type": "array", "items": {"type": "string"}},
}
_SLOT_OF = {
    **dict.fromkeys(NAMES, NAME),
    **dict.fromkeys(trials.IDS, ID),
    **dict.fromkeys(KEYS, KEY),
    str(_NUMBER): VALUE,
    trials.ANSWER: TEXT,
    trials.THOUGHT: REASONING,
}
_PART = re.compile(
    "|".join([*sorted(_SLOT_OF, key=len, reverse=True), r"(?P<count>(?<![\w.])[0-2](?![\w.]))"])
)


class Inference:
    """`end_tokens` are the texts of the tokens that end generation, which no parser ever sees."""

    def __init__(self, adapted: Adapted, source: str, end_tokens: Collection[str]) -> None:
        self._adapted = adapted
        self._end_tokens = end_tokens
        self._tools = trials.TOOLS if adapted.render([ASKED], trials.TOOLS) else None
        self._prompt = self._after_question([])
        self._reasoning = next((pair for pair in _KNOWN_REASONING if pair[1] in source), None)
        self._reasoning = self._reasoning or self._infer_reasoning()
        self._turn_end = self._infer_turn_end()

    def blocks(self) -> Blocks:
        """Without calls."""
        start, shows_text, end = self._pattern(ANSWERED).partition(TEXT)
        if not shows_text:
            return Blocks(reasoning=self._reasoning)
        preamble, found, _ = self._pattern(calling({}, content=trials.ANSWER)).partition(TEXT)
        starts = [start, preamble] if found and words(start) and NAME not in preamble else [start]
        end = self._before_turn_end(end).strip()
        return Blocks(
            reasoning=self._reasoning,
            text_starts=tuple(dict.fromkeys(each.lstrip("\n") for each in starts if words(each))),
            text_end=end if starts_with_marker(end) else "",  # Plain words may be part of any answer.
        )

    def calls(self) -> Calls | None:
        if NAME not in self._pattern(calling({})):
            return None
        with suppress(ValueError):  # The trials are not of any shape that is known.
            calls = self._infer_calls()
            if not any(token in calls.head for token in self._end_tokens) and self._reads_back(calls):
                return calls
        return None

    def _infer_reasoning(self) -> tuple[str, str] | None:
        def thinking(reply: list[dict[str, Any]]) -> str:
            return self._after_question(reply, **THINKING)

        for reply in (ANSWERED, calling({})):
            whole = _with_slots(thinking([reply | {"reasoning_content": trials.THOUGHT}]))
            before, found, after = whole.partition(REASONING)
            if found and words(after):
                break
        else:
            return None
        plain = _with_slots(thinking([ANSWERED])).partition(TEXT)[0]
        if TEXT in after:
            after = after.partition(TEXT)[0]
            end = split_shared_end(after, self._after_prompt(plain))[0]
            end = end if words(end) else after
        else:
            end = words(after)[0]
        # The start is what sets this reply apart from the others, or else what the prompt adds to it.
        others = [plain, *(self._after_question([], **dict.fromkeys(THINKING, on)) for on in (True, False))]
        start = max((split_shared_start(before, other)[1] for other in others), key=len).rstrip()
        if not start and words(end) and words(end)[0] in plain:  # An empty block is always written.
            start = "".join(words(before)[-1:])
        start = start or split_shared_start(thinking([]), before)[1]
        if not words(start) or TEXT in start or not end.lstrip().startswith(("<", "[")):
            return None
        return start.lstrip("\n").rstrip(), end.strip()

    def _infer_turn_end(self) -> list[str]:
        """The word that ends a turn, and the marker that opens the next."""
        last = self._after_question([ANSWERED])
        earlier = self._adapted.render([ASKED, ANSWERED, ASKED], self._tools)
        ending, in_history = (words(text.partition(trials.ANSWER)[2]) for text in (last, earlier))
        if (prompt := words(self._prompt)) and ending[-len(prompt) :] == prompt:  # It opens a reply unasked.
            ending = prompt[:1]
        end = "".join(ending[-1:] or in_history[:1])
        openers = [later for word, later in pairwise(in_history) if word == end and MARKER.match(later)]
        return [end, *openers[:1]]

    def _infer_calls(self) -> Calls:
        arguments = {KEYS[0]: _NUMBER}
        one = self._pattern(calling(arguments))
        body, written = _json_body(one) or self._members()
        head, tail = one.split(written)
        two = self._pattern(calling(arguments, arguments)).split(written)
        if len(two) == 3:
            closing, between = split_shared_start(two[1], tail)
            separator, opening = split_shared_end(between, head)
            start = split_shared_end(head, opening)[0]
            end = without_start(tail, closing) if words(start) else ""
        else:
            start, opening, closing, separator, end = "", head, self._before_turn_end(tail).rstrip(), None, ""
        if NAME in start or NAME not in opening + written:
            raise ValueError

        beside_text = self._pattern(calling(arguments, content=trials.ANSWER))
        after_text: str | None = "" if starts_with_marker(head) else None
        if words(head) and TEXT in (before := beside_text.partition(written)[0]):
            after_text = split_shared_end(before.partition(TEXT)[2], head)[0]
            after_text = None if words(after_text + head)[0] in SLOTS else after_text

        example = self._written(calling({"a_parameter": "its value"})).replace(NAMES[0], "the_tool")
        before_value, value, after_value = example.partition("its value")
        return Calls(
            start=start,
            opening=opening,
            body=body,
            closing=closing,
            separator=separator,
            end=self._before_turn_end(end).rstrip(),
            after_text=after_text,
            example=(before_value + value + self._before_turn_end(after_value)).strip(),
        )

    def _members(self) -> tuple[Body, str]:
        """Also return the member as it stands in the pattern of one call."""
        both = calling(dict.fromkeys(KEYS, _NUMBER))
        head, middle, between, _, tail = re.split(f"[{KEY}{VALUE}]", self._pattern(both))
        after, between = split_shared_start(between, tail)
        separator, before = split_shared_end(between, head)
        first = trailing_space(head.removesuffix(before))
        tail = tail.removeprefix(after)

        forms = []
        for sample in _SAMPLES:
            rest = self._pattern(calling({KEYS[0]: sample})).partition(KEY)[2].removesuffix(tail)
            spellings = (sample,) if isinstance(sample, str) else (json.dumps(sample), str(sample))
            parts = [rest.rpartition(_with_slots(spelling)) for spelling in spellings]
            own_middle, _, own_after = next((each for each in parts if each[1]), (middle, "", after))
            forms.append(Form(type_of(sample), own_middle, own_after))
        quote = forms[0].middle.removeprefix(middle)
        is_quoted = quote and forms[0][1:] == (middle + quote, quote + after)
        if is_quoted:
            forms = [Form(form.type, middle, after) for form in forms]
        if not all(words(form.middle) and (is_quoted or words(form.after)) for form in forms):
            raise ValueError
        members = Members(
            first=first,
            before=before,
            separator=separator,
            forms=tuple(dict.fromkeys(forms)),
            notation=Notation(loose=True, quote=quote) if is_quoted else None,
            sorts_keys=(written := self._written(both)).index(KEYS[0]) > written.index(KEYS[1]),
        )
        return members, first + before + KEY + middle + VALUE + after

    def _reads_back(self, calls: Calls) -> bool:
        tools = {name: {"type": "object", "properties": _AWKWARD_TYPES} for name in NAMES}
        given = [_AWKWARD, {}] if calls.separator is not None else [_AWKWARD]
        parser = Parser(
            partial(replace(self.blocks(), calls=calls).read, Expected("after reasoning", tools, "free"))
        )
        parts = parser.feed(self._written(calling(*given))) + parser.finish()
        read = [(part.name, part.arguments) if isinstance(part, ToolCall) else part for part in parts]
        return read[: len(given)] == list(zip(NAMES, given, strict=False))

    def _pattern(self, reply: dict[str, Any]) -> str:
        return _with_slots(self._written(reply))

    def _written(self, reply: dict[str, Any]) -> str:
        """What a model would write for this reply, without an empty block of reasoning."""
        text = self._after_question([reply])
        if not reply["content"]:  # Some templates write an empty block of text, unless there is none at all.
            without_text = self._after_question([reply | {"content": None}])
            text = min(text, without_text, key=len) if NAMES[0] in without_text else text
        text = self._after_prompt(text)
        for pattern in self._reasoning or ():
            text = without_start(text, pattern)
        return text

    def _after_prompt(self, text: str) -> str:
        if text.startswith(self._prompt):
            return text.removeprefix(self._prompt)
        # The prompt may have more in the middle, such as a reminder of the format.
        return without_start(split_shared_start(text, self._prompt)[1], "".join(words(self._prompt)[-1:]))

    def _after_question(self, reply: list[dict[str, Any]], **variables: Any) -> str:
        prompt = self._adapted.render(
            [ASKED, *reply], self._tools, add_generation_prompt=not reply, **variables
        )
        return prompt.rpartition(trials.QUESTION)[2]

    def _before_turn_end(self, text: str) -> str:
        for stop in filter(None, (*self._turn_end, *self._end_tokens)):
            text = text.partition(stop)[0]
        return text


def _with_slots(text: str) -> str:
    """A lone digit is taken for the number of a call."""
    return _PART.sub(lambda part: COUNT if part["count"] else _SLOT_OF[part[0]], text)


def _json_body(one: str) -> tuple[Body, str] | None:
    """Also return the body as it stands in the pattern of one call."""
    if not (arguments := re.search(rf'{{\s*"{KEY}"\s*:\s*{VALUE}\s*}}', one)):
        return None
    marked = one.replace(arguments[0], f'"{BODY}"')
    for text in _json_objects(marked):
        if NAME in text and BODY in text:
            pattern = text.replace(f'"{BODY}"', BODY)
            return JsonCall(pattern), pattern.replace(BODY, arguments[0])
    return JsonArguments(), arguments[0]


def _json_objects(text: str) -> Iterator[str]:
    """Inner ones first."""
    for brace in reversed(list(re.finditer("{", text))):
        with suppress(ValueError):
            yield text[brace.start() : json.JSONDecoder().raw_decode(text, brace.start())[1]]
