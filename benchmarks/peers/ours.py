"""llama_actors, through its public interface."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

from benchmarks.harness import Setup
from benchmarks.peers.peer import CONTEXT_SIZE, SLOTS, Messages, Peer, Trace
from llama_actors import Done, Model, Text, _native, open_model


class Ours(Peer):
    def __init__(self, model: Model, banned: list[int]) -> None:
        self.model = model
        self.options: dict[str, Any] = {"temperature": 0, "logit_bias": dict.fromkeys(banned, -math.inf)}
        self._sessions = count()

    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        async with self.model.stream(messages, max_tokens=tokens, **self.options) as stream:
            async for event in stream:
                match event:
                    case Text(text):
                        trace.add(text)
                    case Done(reply):
                        usage = reply.usage
                        trace.prefilled = usage.prompt_tokens - usage.cached_tokens
                        trace.drafted, trace.accepted = usage.drafted_tokens, usage.accepted_tokens
        return trace

    async def json(self, prompt: str, schema: dict[str, Any]) -> str:
        return (await self.model.generate(prompt, json_schema=schema, temperature=0)).text

    async def converse(self, system: str, script: list[str], tokens: int) -> int:
        session = await self.model.session(f"chat {next(self._sessions)}", system=system)
        replies = [await session.send(message, max_tokens=tokens, **self.options) for message in script]
        return sum(reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies)


@asynccontextmanager
async def open_ours(setup: Setup, **options: Any) -> AsyncIterator[Ours]:
    """Speculation is off unless it is asked for, as it is in llama-server."""
    defaults: dict[str, Any] = {
        "slots": SLOTS,
        "context_size": CONTEXT_SIZE,
        "threads": setup.threads,
        "speculation": "off",
    }
    banned = end_tokens(setup)
    async with open_model(setup.model, **defaults | options) as model:
        yield Ours(model, banned)


def end_tokens(setup: Setup) -> list[int]:
    return _native.Model(bytes(setup.model), vocabulary_only=True).end_tokens()
