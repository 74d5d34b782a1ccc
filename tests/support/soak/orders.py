"""What a user may ask for: good requests of every kind, and bad ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio

from llama_actors import ContextOverflow, InvalidConstraint, InvalidOutput, ToolError
from tests.support import tiny
from tests.support.soak.setting import CONTEXT_SIZE

KINDS = {"plain": 8, "open-ended": 3, "constrained": 4, "bad": 2, "tool": 3}
"""And how often each is drawn."""
SYSTEM_PROMPTS = [tiny.words(70, seed) for seed in range(2)]

_END_TOKEN = tiny.CONTROL.index("<|im_end|>")


@dataclass
class Verdict:
    mood: Literal["glad", "grim", "großartig"]
    sure: bool


class ToolBroke(Exception):
    """A fault in the application's own tool."""


@dataclass(frozen=True)
class Order:
    kind: str
    message: str
    options: dict[str, Any]
    error: type[Exception] | None = None
    """What it has to fail with."""
    cause: str = ""
    """What that error has to mention."""
    tool_runs: list[str] = field(default_factory=list)


def draw_order(rng: random.Random, kinds: Sequence[str] = tuple(KINDS)) -> Order:
    [kind] = rng.choices(kinds, [KINDS[kind] for kind in kinds])
    length = 150 if kind != "tool" and rng.random() < 0.15 else rng.randint(4, 30)
    message = "".join(rng.choices(tiny.WORDS, k=length))
    options = _sampling(rng)
    match kind:
        case "plain":
            return Order(kind, message, options)
        case "open-ended":
            return Order(kind, message, options | _early_ending(rng))
        case "constrained":
            return Order(kind, message, options | {"max_tokens": 100} | _constraint(rng))
        case "tool":
            return _tool_order(rng, message, options)
    change, error, cause = rng.choice(_MISTAKES)
    options |= change
    return Order(kind, options.pop("message", message), options, error, cause)


def _sampling(rng: random.Random) -> dict[str, Any]:
    return {
        "max_tokens": rng.choice([1, 4, 12, 25, 25, 60]),
        "temperature": rng.choice([0, 0, 1]),
        "seed": rng.getrandbits(32),
        "presence_penalty": rng.choice([0, 0, 1]),
        "logprobs": rng.random() < 0.7,  # Without them a grammar forces tokens, which is another path.
        "priority": rng.choice([0, 0, 0, 1, -1]),
    }


def _early_ending(rng: random.Random) -> dict[str, Any]:
    """By a stop string that spans two tokens, or by the end token, perhaps amid broken characters."""
    favourites = [_END_TOKEN, *map(tiny.byte_token, rng.choice(["", "é"]).encode())]
    stops = [f"{vowel} {rng.choice(tiny.SYLLABLES)[0]}" for vowel in "aeiou"]
    return rng.choice([{"stop": stops}, {"logit_bias": dict.fromkeys(favourites, 11)}])


def choices(words: list[str]) -> dict[str, Any]:
    """The only constraint that varies, so the only one that fills a cache of grammars."""
    return {"choices": ["🦙 한국어", "👩‍👩‍👧", *words]}


def _constraint(rng: random.Random) -> dict[str, Any]:
    return rng.choice(
        [
            {"type": Verdict},
            {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 5}},
            choices(rng.sample(tiny.WORDS, rng.randrange(3))),
            {"regex": "( [a-z]{4}){2,8}, and so on( [a-z]{4}){3}"},
            {"grammar": 'root ::= word word word " = " word "."\nword ::= " " [a-z] [a-z] [a-z] [a-z]'},
        ]
    )


def _tool_order(rng: random.Random, message: str, options: dict[str, Any]) -> Order:
    runs: list[str] = []
    seconds, trouble = rng.choice([0, 0.02]), rng.choice([None, None, None, ToolError, ToolBroke])

    async def rain(city: Literal["Oslo", "Lima"]) -> str:
        runs.append(city)
        await anyio.sleep(seconds)
        if trouble:
            raise trouble("no forecast")
        return f"wet in {city}"

    options |= {"tools": [rain], "tool_choice": "rain", "max_tool_rounds": 1, "max_tokens": 90}
    return Order("tool", message, options, ToolBroke if trouble is ToolBroke else None, "no forecast", runs)


_MISTAKES: list[tuple[dict[str, Any], type[Exception], str]] = [
    ({"message": tiny.words(CONTEXT_SIZE)}, ContextOverflow, str(CONTEXT_SIZE)),
    ({"message": "half a pair: \ud83e"}, ValueError, "surrogate"),
    ({"temperature": -1}, ValueError, "temperature"),
    ({"max_tokns": 5}, TypeError, "max_tokns"),
    ({"logit_bias": {10**6: 1}}, ValueError, "logit_bias"),
    ({"stop": ""}, ValueError, "stop"),
    ({"tool_choice": "rain"}, ValueError, "tool_choice"),
    ({"thinking": True}, ValueError, "thinking"),
    ({"regex": "(unclosed"}, InvalidConstraint, "unclosed"),
    ({"grammar": "root ::= missing"}, InvalidConstraint, "missing"),
    ({"json_schema": {"type": "array", "uniqueItems": True}}, InvalidConstraint, "uniqueItems"),
    ({"regex": "( [a-z]{4}){30}", "max_tokens": 5}, InvalidOutput, "max_tokens"),
]
