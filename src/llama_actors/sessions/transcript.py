"""A conversation's record, and its portable JSON form."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

import msgspec

from llama_actors.messages import Message, as_dict, as_messages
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
