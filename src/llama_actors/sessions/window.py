"""Chooses how much of a long history goes into a prompt."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from llama_actors.chat.prompts import MOST_CHARACTERS, Prompt, characters_in
from llama_actors.errors import ContextOverflow
from llama_actors.messages import Conversation, Message, as_messages
from llama_actors.sessions.transcript import Transcript

_MOST_CHARACTERS_PER_TOKEN = 64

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
    prompt = await render(messages)
    if len(prompt.tokens) < context_size:
        return Window(prompt)
    kept = as_messages(await choose(messages.copy(), ContextOverflow(len(prompt.tokens), context_size)))
    known = Counter((message.role, message.content) for message in messages)
    left_out = known - Counter((message.role, message.content) for message in kept)
    return Window(await render(kept), trimmed_messages=left_out.total())


async def trimmed_window(
    render: Render, transcript: Transcript, new: list[Message], context_size: int, max_tokens: int | None
) -> Window:
    """Trimming changes the start of the prompt, which throws its cached state away. So when the window is
    full it drops half, and the next several turns only add to its end."""
    count = len(transcript.turns)
    limit = context_size - (min(max_tokens, context_size // 2) if max_tokens else context_size // 4)

    async def attempt(first_turn: int, tokens: int) -> Prompt | None:
        messages = transcript.messages(first_turn) + new
        if characters_in(messages) > min(tokens * _MOST_CHARACTERS_PER_TOKEN, MOST_CHARACTERS):
            return None
        prompt = await render(messages)
        return prompt if len(prompt.tokens) <= tokens else None

    def window(prompt: Prompt, first_turn: int) -> Window:
        return Window(prompt, first_turn, transcript.messages_before(first_turn))

    first_turn = min(transcript.window[0], count) if transcript.window[1] == context_size else 0
    if prompt := await attempt(first_turn, limit):
        return window(prompt, first_turn)

    prompt = await render(transcript.messages(count) + new)
    # Beside a long system prompt, the reply may not claim all the room that is left.
    if (roomier := (len(prompt.tokens) + context_size) // 2) > limit:
        limit = roomier
        if untrimmed := await attempt(first_turn, limit):
            return window(untrimmed, first_turn)

    halfway = (len(prompt.tokens) + limit) // 2
    too_early, first_turn = first_turn, count
    while first_turn - too_early > 1:
        middle = (too_early + first_turn) // 2
        if longer := await attempt(middle, halfway):
            prompt, first_turn = longer, middle
        else:
            too_early = middle
    # The last exchange matters most, so it may take more than half.
    if first_turn == count > 0 and (longer := await attempt(count - 1, limit)):
        prompt, first_turn = longer, count - 1
    return window(prompt, first_turn)
