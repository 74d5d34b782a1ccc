"""A conversation's record, and its portable JSON form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NoReturn, TypeAlias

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
        """A turn begins where the user speaks after someone else."""
        system = ""
        if messages and messages[0] == Message("system", messages[0].content):
            system, messages = messages[0].content, messages[1:]
        turns: list[list[Message]] = []
        for message in messages:
            if not turns or (message.role == "user" and turns[-1][-1].role != "user"):
                turns.append([])
            turns[-1].append(message)
        return cls(system, [tuple(turn) for turn in turns])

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


class _Export(msgspec.Struct):
    messages: list[dict[str, Any]]
    name: str | None = None
    version: int = _EXPORT_VERSION


def export_json(name: str, transcript: Transcript) -> str:
    messages = [as_dict(message) for message in transcript.messages()]
    document = {"version": _EXPORT_VERSION, "name": name, "messages": messages}
    return json.dumps(document, ensure_ascii=False, indent=2)


def import_json(exported: str | bytes) -> tuple[str | None, Transcript]:
    try:
        # Given bytes, `json` works out the encoding and skips a byte order mark.
        encoded = exported.encode() if isinstance(exported, str) else exported
        document = json.loads(encoded, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the exported session is not valid JSON: {error}") from None
    export: _Export = converted(
        "the exported session", {"messages": document} if isinstance(document, list) else document, _Export
    )
    if export.version > _EXPORT_VERSION:
        raise ValueError(
            f"the exported session has version {export.version}; upgrade llama_actors to import it"
        )
    return export.name, Transcript.of(as_messages(export.messages))


def _refuse(constant: str) -> NoReturn:
    """Python's `json` takes NaN and Infinity, and the store would keep them as null."""
    raise ValueError(f"it has the number {constant}")
