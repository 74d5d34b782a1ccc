"""A conversation's turns: how they are grouped, exported, and trimmed to fit a prompt."""

import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

import msgspec

from llama_actors.chat.prompts import Prompt
from llama_actors.errors import ContextOverflow
from llama_actors.messages import (
    MOST_CHARACTERS,
    Conversation,
    Message,
    RequestTooLarge,
    as_dict,
    as_messages,
    size_of,
)
from llama_actors.validation import converted

Turn: TypeAlias = tuple[Message, ...]
"""What the caller sent and all that answered it, which are stored together or not at all."""

_EXPORT_VERSION = 1


@dataclass(slots=True)
class Transcript:
    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    id: str = ""
    """Random, so that a name used again after a delete inherits nothing."""
    revision: int = 0
    window: tuple[int, int] = (0, 0)
    """The first turn that the last prompt held, and the context size that it was chosen for."""
    _turn_messages: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._turn_messages = _count(self.turns)

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Transcript":
        """Group messages into turns, when nothing records how they were sent.

        A turn begins where the user speaks after someone else, but never between a call and its result.
        """
        system = ""
        if messages and messages[0] == Message("system", messages[0].content):
            system, messages = messages[0].content, messages[1:]
        starts: list[int] = []
        calls: dict[str, int] = {}  # The position of the latest call with each id.
        last_reply = len(messages)
        for position, message in enumerate(messages):
            if not starts or (message.role == "user" and messages[position - 1].role != "user"):
                starts.append(position)
            elif message.role == "tool":
                while starts[-1] > calls.get(message.tool_call_id or "", last_reply):
                    starts.pop()
            if message.role == "assistant":
                last_reply = position
                calls |= {call.id: position for call in message.tool_calls}
        return cls(system, _split(messages, [*starts, len(messages)]))

    def messages(self, first_turn: int = 0) -> list[Message]:
        system = [Message("system", self.system)] if self.system else []
        return [*system, *chain.from_iterable(self.turns[first_turn:])]

    def messages_before(self, first_turn: int) -> int:
        """Counted from the end, so that a turn costs what its window holds, however long the history."""
        return self._turn_messages - _count(self.turns[first_turn:])

    def replace_turns(self, *, keep: int, add: Sequence[Turn]) -> None:
        self._turn_messages = self.messages_before(keep) + _count(add)
        self.turns[keep:] = add


def _count(turns: Sequence[Turn]) -> int:
    return sum(map(len, turns))


def _split(messages: Sequence[Message], boundaries: Sequence[int]) -> list[Turn]:
    return [tuple(messages[start:end]) for start, end in pairwise(boundaries)]


class _Export(msgspec.Struct):
    messages: list[dict[str, Any]]
    name: str | None = None
    version: int = _EXPORT_VERSION
    turn_boundaries: list[int] = []
    """The position in `messages` at which each turn begins, and then the number of messages."""


def export_json(name: str, transcript: Transcript) -> str:
    messages = [as_dict(message) for message in transcript.messages()]
    boundaries = list(accumulate(map(len, transcript.turns), initial=1 if transcript.system else 0))
    document = {"version": _EXPORT_VERSION, "name": name, "messages": messages, "turn_boundaries": boundaries}
    return json.dumps(document, ensure_ascii=False, indent=2)


def import_json(exported: str | bytes) -> tuple[str | None, Transcript]:
    try:
        # Given bytes, `json` works out the encoding and skips a byte order mark.
        encoded = exported.encode() if isinstance(exported, str) else exported
        document = json.loads(encoded, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the exported session is not valid JSON: {error}") from None
    export: _Export = converted(
        "the exported session", {"messages": document} if isinstance(document, list) else document, _Export
    )
    if export.version > _EXPORT_VERSION:
        raise ValueError(
            f"the exported session has version {export.version}; upgrade llama_actors to import it"
        )
    messages, boundaries = as_messages(export.messages), export.turn_boundaries
    if boundaries[-1:] != [len(messages)]:  # There are none, or messages were added or removed since.
        return export.name, Transcript.of(messages)
    opening = Transcript.of(messages[: boundaries[0]])
    if boundaries[0] < 0 or opening.turns or any(start >= end for start, end in pairwise(boundaries)):
        raise ValueError(
            "the exported session's turn_boundaries must rise, with only a system prompt before the first; "
            "correct them, or remove that key"
        )
    return export.name, Transcript(opening.system, _split(messages, boundaries))


def _finite(text: str) -> float:
    """Python's `json` takes NaN, Infinity and 1e999, and the store would keep them as null."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it has the number {text}")
    return number


_MOST_CHARACTERS_PER_TOKEN = 256

Render: TypeAlias = Callable[[list[Message]], Awaitable[Prompt]]
Choose: TypeAlias = Callable[[list[Message], ContextOverflow], Awaitable[Conversation]]


@dataclass(frozen=True, slots=True)
class Window:
    """Its prompt may still be too long, which whoever submits it finds out."""

    prompt: Prompt
    first_turn: int = 0
    trimmed_messages: int = 0


async def chosen_window(render: Render, messages: list[Message], context_size: int, choose: Choose) -> Window:
    """All the messages if they fit, and otherwise those that the caller's policy chooses."""
    try:
        prompt = await render(messages)
        if len(prompt.tokens) < context_size:
            return Window(prompt)
        overflow = ContextOverflow(len(prompt.tokens), context_size)
    except ContextOverflow as error:
        overflow = error
    except RequestTooLarge:  # It is too large even to count its tokens.
        overflow = ContextOverflow(context_size + 1, context_size, exact=False)
    kept = as_messages(await choose(messages.copy(), overflow))
    known = Counter((message.role, message.content) for message in messages)
    left_out = known - Counter((message.role, message.content) for message in kept)
    return Window(await render(kept), trimmed_messages=left_out.total())


async def trimmed_window(
    render: Render, transcript: Transcript, new: list[Message], context_size: int, max_tokens: int | None
) -> Window:
    """The system prompt, the latest turns that leave room for a reply, and the new messages.

    Trimming changes the start of the prompt, which throws its cached state away. So when the window is
    full it drops half, and the next several turns only add to its end.
    """
    limit = context_size - (min(max_tokens, context_size // 2) if max_tokens else context_size // 4)

    async def attempt(first_turn: int, tokens: int) -> Window | None:
        messages = transcript.messages(first_turn) + new
        characters = min(tokens * _MOST_CHARACTERS_PER_TOKEN, MOST_CHARACTERS)
        with suppress(ContextOverflow, RequestTooLarge):
            if size_of(messages, characters) <= characters:
                prompt = await render(messages)
                return window(prompt, first_turn) if len(prompt.tokens) <= tokens else None
        return None

    def window(prompt: Prompt, first_turn: int) -> Window:
        return Window(prompt, first_turn, transcript.messages_before(first_turn))

    earlier_start, earlier_size = transcript.window
    earliest = min(earlier_start, len(transcript.turns)) if earlier_size == context_size else 0
    starts = _possible_starts(transcript.turns, new, earliest)
    if untrimmed := await attempt(starts[0], limit):
        return untrimmed

    best = window(await render(transcript.messages(starts[-1]) + new), starts[-1])
    # Beside a long system prompt, the reply may not claim all the room that is left.
    if (roomier := (len(best.prompt.tokens) + context_size) // 2) > limit:
        limit = roomier
        if untrimmed := await attempt(starts[0], limit):
            return untrimmed

    halfway = (len(best.prompt.tokens) + limit) // 2
    too_early, fitting = 0, len(starts) - 1
    while fitting - too_early > 1:
        middle = (too_early + fitting) // 2
        if longer := await attempt(starts[middle], halfway):
            best, fitting = longer, middle
        else:
            too_early = middle
    # The last exchange matters most, so it may take more than half.
    if fitting == len(starts) - 1 > 0:
        return await attempt(starts[-2], limit) or best
    return best


def _possible_starts(turns: Sequence[Sequence[Message]], new: list[Message], earliest: int) -> list[int]:
    """The turns at which a window can begin without parting a tool's result from its call.

    `new` counts as the last turn. The first is `earliest`, or the nearest before it that will do.
    """
    starts: list[int] = []
    unanswered: dict[object, int] = {}  # From a call's id to its turn.
    for number, turn in enumerate([*turns[earliest:], new], earliest):
        starts.append(number)
        for message in turn:
            for call in message.tool_calls:
                unanswered[call.id or object()] = number
            if message.role != "tool":
                continue
            if message.tool_call_id in unanswered:
                called_in = unanswered.pop(message.tool_call_id)
            elif earliest:  # Its call may be further back.
                starts = _possible_starts(turns, new, 0)
                return starts[bisect_right(starts, earliest) - 1 :]
            else:  # A result with no known id answers the latest call, if there is one.
                called_in = unanswered.popitem()[1] if unanswered else number
            del starts[bisect_right(starts, called_in) :]
    return starts
