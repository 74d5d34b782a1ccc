"""What the workloads ask of a contender."""

import asyncio
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

from benchmarks.harness import Figures

Messages: TypeAlias = list[dict[str, Any]]
SLOTS = 8
CONTEXT_SIZE = 4096


@dataclass
class Trace:
    """Filled in as a reply arrives."""

    began: float = field(default_factory=perf_counter)
    times: list[float] = field(default_factory=list)
    text: str = ""
    prefilled: int = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, text: str) -> None:
        self.times.append(perf_counter())
        self.text += text


class Peer:
    """Decoding is greedy, and a reply has exactly the number of tokens that is asked for."""

    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        raise NotImplementedError

    async def json(self, prompt: str, schema: dict[str, Any]) -> str:
        raise NotImplementedError

    async def streams(self, prompts: list[str], tokens: int) -> None:
        await asyncio.gather(*(self.chat(user(prompt), tokens, Trace()) for prompt in prompts))

    async def chats(self, system: str, scripts: list[list[str]], tokens: int) -> int:
        """Each script is one user's messages, and all begin at once. Return the tokens prefilled."""
        return sum(await asyncio.gather(*(self.converse(system, script, tokens) for script in scripts)))

    async def converse(self, system: str, script: list[str], tokens: int) -> int:
        messages, prefilled = [{"role": "system", "content": system}], 0
        for message in script:
            messages += user(message)
            trace = await self.chat(messages, tokens, Trace())
            messages.append({"role": "assistant", "content": trace.text})
            prefilled += trace.prefilled
        return prefilled

    async def warm_up(self) -> None:
        await self.streams(["Hello"], 8)

    def memory(self) -> Figures:
        """A peer that is a program of its own leaves out the process that drives it."""
        return {}


def user(text: str) -> Messages:
    return [{"role": "user", "content": text}]
