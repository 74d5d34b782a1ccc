"""A conversation's turns: how they are grouped, changed, exported and imported."""

import json
import math
import secrets
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Annotated, Any

import msgspec

from llama_actors.actors.tasks import in_thread, stop_if_abandoned
from llama_actors.images import size_to_read
from llama_actors.messages import (
    Message,
    ToolCall,
    as_dict,
    as_messages,
    size_of,
    unanswered_calls,
)
from llama_actors.replies import FinishReason
from llama_actors.validation import checked_text, converted

LONGEST_NAME = 1024
LONGEST_TURN_ID = 256
_LARGEST_METADATA = 1 << 16
_EXPORT_VERSION = 1


def new_turn_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class TurnInfo:
    """A turn of a history: what the caller sent and all that answered it, which are stored together."""

    messages: tuple[Message, ...]
    _: KW_ONLY
    id: str = field(default_factory=new_turn_id)
    """The one given to `Session.start`, or else a random one. No two in a session are the same."""
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    """When it was stored, in UTC."""
    finish_reason: FinishReason | None = None
    """Its reply's, if that was generated here."""


@dataclass(frozen=True, slots=True)
class Change:
    """Keep the first `keep` turns, add these, and set the transcript's system prompt and window."""

    system: str
    keep: int
    add: Sequence[TurnInfo] = ()
    window: tuple[int, int] = (0, 0)


@dataclass(frozen=True, slots=True)
class Update:
    """What brings a transcript up to date with the store."""

    revision: int
    change: Change | None = None
    erases: bool = False
    """Whether text may have gone, so that the caches must forget it too."""
    metadata: str | None = None


@dataclass(slots=True)
class Transcript:
    system: str = ""
    turns: list[TurnInfo] = field(default_factory=list)
    id: str = ""
    """Random, so that a name used again after a delete inherits nothing."""
    revision: int = 0
    window: tuple[int, int] = (0, 0)
    """The first turn that the last prompt held, and the context size that it was chosen for."""
    metadata: str = "{}"
    _turn_messages: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._turn_messages = _count(self.turns)

    @property
    def version(self) -> tuple[int, int]:
        return self.revision, len(self.turns)

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        return unanswered_calls(self.messages(self._last_reply()))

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
        return [*system, *chain.from_iterable(turn.messages for turn in self.turns[first_turn:])]

    def messages_before(self, first_turn: int) -> int:
        """Counted from the end, so that a turn costs what its window holds, however long the history."""
        return self._turn_messages - _count(self.turns[first_turn:])

    def caller_id(self) -> str | None:
        """That of the turn whose calls are pending."""
        return self.turns[self._last_reply()].id if self.pending_calls else None

    def _last_reply(self) -> int:
        """The last turn that holds more than the results of calls."""
        turns = reversed(range(len(self.turns)))
        return next((at for at in turns if any(each.role != "tool" for each in self.turns[at].messages)), 0)

    def before_last_question(self) -> tuple["Transcript", list[Message]]:
        """The turns before the user last spoke, and the messages from there up to what the user said."""
        for position in reversed(range(len(self.turns))):
            messages = list(self.turns[position].messages)
            while messages and messages[-1].role != "user":
                messages.pop()
            if messages:
                return replace(self, turns=self.turns[:position]), messages
        raise ValueError("this session has no message from the user to answer again")

    def apply(self, update: Update) -> None:
        if change := update.change:
            self._turn_messages = self.messages_before(change.keep) + _count(change.add)
            self.turns[change.keep :] = change.add
            self.system, self.window, self.revision = change.system, change.window, update.revision
        self.metadata = update.metadata or self.metadata


def _count(turns: Sequence[TurnInfo]) -> int:
    return sum(len(turn.messages) for turn in turns)


def _split(messages: Sequence[Message], boundaries: Sequence[int]) -> list[TurnInfo]:
    return [TurnInfo(tuple(messages[start:end])) for start, end in pairwise(boundaries)]


async def check_readable(messages: Sequence[Message]) -> None:
    """An image that cannot be read must not enter a history, where it would fail every later turn."""
    if any(message.images for message in messages):
        await in_thread(partial(_check_readable, messages))


def _check_readable(messages: Sequence[Message]) -> None:
    checked: set[str] = set()
    for number, message in enumerate(messages):
        for image in message.images:
            stop_if_abandoned()
            if image.digest not in checked:
                try:
                    size_to_read(image.data)
                except ValueError as error:
                    raise ValueError(f"message {number}: {error}") from None
                checked.add(image.digest)


def checked_turn_id(given: object) -> str:
    if not 1 <= len(text := checked_text("a turn's id", given)) <= LONGEST_TURN_ID or not text.isprintable():
        raise ValueError(f"a turn's id must have 1 to {LONGEST_TURN_ID} printable characters")
    return text


def encoded_metadata(given: object) -> str:
    metadata = converted("metadata", given, dict[str, Any])
    if size_of(metadata, _LARGEST_METADATA) > _LARGEST_METADATA:
        raise ValueError(f"metadata is larger than the limit of {_LARGEST_METADATA:,} characters")
    try:
        text = json.dumps(metadata, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata must hold only JSON values: {error}") from None
    return checked_text("metadata", text)


class _ExportedTurn(msgspec.Struct):
    id: str
    created: Annotated[datetime, msgspec.Meta(tz=True)]
    finish_reason: FinishReason | None = None


class _Export(msgspec.Struct):
    messages: list[dict[str, Any]]
    name: str | None = None
    version: int = _EXPORT_VERSION
    turn_boundaries: list[int] = []
    """The position in `messages` at which each turn begins, and then the number of messages."""
    turns: list[_ExportedTurn] = []
    metadata: dict[str, Any] = {}


def export_json(name: str, transcript: Transcript) -> str:
    messages = [as_dict(message) for message in transcript.messages()]
    lengths = (len(turn.messages) for turn in transcript.turns)
    document = {
        "version": _EXPORT_VERSION,
        "name": name,
        "metadata": json.loads(transcript.metadata),
        "messages": messages,
        "turn_boundaries": list(accumulate(lengths, initial=1 if transcript.system else 0)),
        "turns": [
            {"id": turn.id, "created": turn.created.isoformat(), "finish_reason": turn.finish_reason}
            for turn in transcript.turns
        ],
    }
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
    metadata = encoded_metadata(export.metadata)
    _check_readable(messages)
    if boundaries[-1:] != [len(messages)]:  # There are none, or messages were added or removed since.
        return export.name, replace(Transcript.of(messages), metadata=metadata)
    opening = Transcript.of(messages[: boundaries[0]])
    if boundaries[0] < 0 or opening.turns or any(start >= end for start, end in pairwise(boundaries)):
        raise ValueError(
            "the exported session's turn_boundaries must rise, with only a system prompt before the first; "
            "correct them, or remove that key"
        )
    turns = _split(messages, boundaries)
    if len(export.turns) == len(turns):
        if len({checked_turn_id(turn.id) for turn in export.turns}) < len(turns):
            raise ValueError("two of the exported session's turns have one id; correct it, or remove `turns`")
        pairs = zip(turns, export.turns, strict=True)
        turns = [replace(turn, **msgspec.structs.asdict(exported)) for turn, exported in pairs]
    return export.name, Transcript(opening.system, turns, metadata=metadata)


def _finite(text: str) -> float:
    """Python's `json` takes NaN, Infinity and 1e999, and the store would keep them as null."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"it has the number {text}")
    return number
