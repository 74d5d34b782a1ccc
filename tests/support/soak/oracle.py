"""Compares what callers got with what a model gives when nothing else is going on."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from llama_actors import ContextOverflow, InvalidOutput, Message, Model, Reply
from tests.support.driving import open_tiny
from tests.support.soak.orders import Order
from tests.support.soak.setting import CONTEXT_SIZE

_NOISE = 0.02
"""How far the shape of a batch may move a logit."""
_NUDGES = 24


@dataclass(frozen=True)
class Claim:
    """That this text answers one of these prompts, or if it is not `whole`, begins the answer."""

    order: Order
    prompts: list[list[Message]]
    """More than one when a session did not say how much of its history it left out."""
    text: str
    whole: bool
    reply: Reply | None = None
    calls: list[dict[str, Any]] | None = None
    """The arguments of its calls, where the caller has no `reply`."""

    def agrees_with(self, expected: Reply) -> bool:
        if not (expected.text == self.text if self.whole else expected.text.startswith(self.text)):
            return False
        if self.calls not in (None, [call.arguments for call in expected.tool_calls]):
            return False
        if self.reply is None:
            return True
        if self.whole and _essence(self.reply) != _essence(expected):
            return False
        # Logprobs show damaged state long before the text does.
        return all(
            got.token == wanted.token and abs(got.logprob - wanted.logprob) < _NOISE
            for got, wanted in zip(self.reply.logprobs, expected.logprobs, strict=False)
        )


async def verify(path: Path, claims: list[Claim], context_size: int = CONTEXT_SIZE) -> Counter[str]:
    counts = Counter[str]()
    async with open_tiny(path, slots=1, context_size=context_size, ram_cache_bytes=0) as model:
        oracle = _Oracle(model)
        for claim in claims:
            assert len(claim.order.tool_runs) <= 1, "a tool was run twice"
            counts["replies compared with an undisturbed model's"] += 1
            if not await oracle.upholds(claim):
                assert await oracle.finds_near_tie(claim), (
                    f"exactness: {claim.order} gave {claim.text!r}, and undisturbed it gives "
                    f"{await oracle.ask(claim, claim.prompts[0])}\nThe caller had {claim.reply}"
                )
                counts["replies that differed, at a near-tie"] += 1
    return counts


class _Oracle:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._scopes = map(str, count())

    async def upholds(self, claim: Claim, nudge: dict[int, float] | None = None) -> bool:
        for prompt in claim.prompts:
            if (expected := await self.ask(claim, prompt, nudge)) and claim.agrees_with(expected):
                return True
        return False

    async def finds_near_tie(self, claim: Claim) -> bool:
        """Noise can decide between two tokens. If it did, noise of our own does the same half of the time."""
        rng, tokens = random.Random(0), range(self._model.info.vocabulary_size)
        for _ in range(_NUDGES):
            if await self.upholds(claim, {token: rng.uniform(-_NOISE, _NOISE) for token in tokens}):
                return True
        return False

    async def ask(
        self, claim: Claim, prompt: list[Message], nudge: dict[int, float] | None = None
    ) -> Reply | None:
        options = claim.order.options | {"cache_scope": next(self._scopes)}
        if not claim.whole:
            options["stop"] = None  # A cancel releases what was held back as the start of one.
        if nudge:
            bias = options.get("logit_bias", {})
            options["logit_bias"] = {token: bias.get(token, 0) + change for token, change in nudge.items()}
        try:
            return await self._model.generate(prompt, **options)
        except (ContextOverflow, InvalidOutput):  # This prompt leaves too little room to be the one.
            return None


def _essence(reply: Reply) -> tuple[Any, ...]:
    return (
        reply.finish_reason,
        reply.value,
        [(call.name, call.arguments) for call in reply.tool_calls],
        [(message.role, message.content) for message in reply.messages],
        reply.usage.prompt_tokens,
        reply.usage.completion_tokens,
        len(reply.logprobs),
    )
