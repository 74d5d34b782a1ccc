"""A conversation's turns: how they are grouped, exported, and trimmed to fit a prompt."""

import json
import math
import secrets
from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Annotated, Any, TypeAlias

import msgspec

from llama_actors.actors.tasks import in_thread, stop_if_abandoned
from llama_actors.chat.prompts import Prompt
from llama_actors.errors import ContextOverflow
from llama_actors.images import size_to_read
from llama_actors.messages import (
    MOST_CHARACTERS,
    Conversation,
    Message,
    RequestTooLarge,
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
    """Keep so many turns, and add these."""

    system: str
    keep: int
    add: Sequence[TurnInfo] = ()
    window: tuple[int, int] = (0, 0)


@dataclass(frozen=True, slots=True)
class Update:
    """What brings a transcript level with the store."""

    revision: int
    change: Change | None = None
    erases: bool = False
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


def _possible_starts(turns: Sequence[TurnInfo], new: list[Message], earliest: int) -> list[int]:
    """The turns at which a window can begin without parting a tool's result from its call.

    `new` counts as the last turn. The first is `earliest`, or the nearest before it that will do.
    """
    starts: list[int] = []
    unanswered: dict[object, int] = {}  # From a call's id to its turn.
    for number, turn in enumerate([*(turn.messages for turn in turns[earliest:]), new], earliest):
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
