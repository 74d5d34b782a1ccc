"""Chooses the window: the part of a history that goes into a prompt, when the whole may not fit."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from llama_actors.chat.prompts import Prompt
from llama_actors.errors import ContextOverflow
from llama_actors.messages import (
    MOST_CHARACTERS,
    Conversation,
    Message,
    RequestTooLarge,
    as_messages,
    size_of,
)
from llama_actors.sessions.transcript import Transcript, TurnInfo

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
    """The turns at which a window can begin without separating a tool's result from its call.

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
