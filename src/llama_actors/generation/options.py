"""The options of a request."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from llama_actors.chat.shaping import UNCHECKED_OPTIONS, Shaping, take_shaping
from llama_actors.chat.tools import Tool
from llama_actors.engine.protocol import Sampling
from llama_actors.validation import checked, checked_text, converted

_MOST_STOPS = 256
_LONGEST_STOP = 1024
_LONGEST_SCOPE = 8192
_LARGEST_BIAS = 1e6
_INT32 = 2**31 - 1


class RequestOptions(TypedDict, total=False):
    """`None` is the same as leaving an option out. Sampling defaults are the GGUF's, else llama.cpp's."""

    max_tokens: Annotated[int, Meta(ge=1)] | None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None
    top_k: Annotated[int, Meta(ge=0, le=_INT32)] | None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None
    presence_penalty: Annotated[float, Meta(ge=-100, le=100)] | None
    frequency_penalty: Annotated[float, Meta(ge=-100, le=100)] | None
    penalty_window: Annotated[int, Meta(ge=0, le=1 << 20)] | None
    """How many of the latest tokens, prompt included, the three penalties look at."""
    seed: int | None
    stop: str | Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    logprobs: bool | Annotated[int, Meta(ge=0, le=100)] | None
    """`True` for each token's own, or a number for that many alternatives as well."""
    priority: Annotated[int, Meta(ge=-_INT32, le=_INT32)] | None
    cache_scope: str | None
    """Requests reuse each other's computed prefixes only within one scope."""

    json_schema: Mapping[str, Any] | bool | None
    regex: str | None
    grammar: str | None
    """GBNF or Lark."""
    choices: Sequence[str] | None

    tools: Iterable[Tool] | None
    """Functions, which are run, or OpenAI-style schemas, whose calls are returned."""
    tool_choice: str | None
    """`"auto"`, `"none"`, `"required"` or a tool's name. The last two bind only the first round."""
    max_tool_rounds: Annotated[int, Meta(ge=1)] | None
    thinking: bool | None
    template_variables: Mapping[str, Any] | None


class Options(msgspec.Struct, frozen=True):
    """Checked and complete."""

    sampling: Sampling
    max_tokens: int | None
    stop: tuple[str, ...]
    priority: int
    scope: str
    shaping: Shaping


def parse_options(given: Mapping[str, Any], defaults: Sampling, vocabulary_size: int) -> Options:
    # `type` is not in `RequestOptions`, because each method names it to type its reply.
    options = checked(
        {name: given[name] for name in given.keys() - {"type"}}, RequestOptions, unchecked=UNCHECKED_OPTIONS
    )
    shaping = take_shaping(options, given.get("type"))
    max_tokens, priority = options.pop("max_tokens", None), options.pop("priority", 0)
    scope = checked_scope(options.pop("cache_scope", ""))
    stop = _stops(options.pop("stop", ()))
    options["logprobs"] = _alternatives(options.get("logprobs", False), vocabulary_size)
    options["logit_bias"] = _biases(options.get("logit_bias", {}), vocabulary_size)
    options["seed"] = options.get("seed", secrets.randbits(64)) % 2**64
    return Options(msgspec.structs.replace(defaults, **options), max_tokens, stop, priority, scope, shaping)


def sampling_defaults(metadata: Mapping[str, str]) -> Sampling:
    """What the GGUF recommends. A value that a request could not give is passed over."""
    keys = {
        "temperature": "temp",
        "top_k": "top_k",
        "top_p": "top_p",
        "min_p": "min_p",
        "repeat_penalty": "penalty_repeat",
        "penalty_window": "penalty_last_n",
    }
    values: dict[str, Any] = {}
    for name, key in keys.items():
        with suppress(KeyError, ValueError, TypeError):
            number = msgspec.json.decode(metadata[f"general.sampling.{key}"])
            # Publishers switch top-k off with -1 as well as with 0.
            values |= checked({name: max(number, 0) if name == "top_k" else number}, RequestOptions)
    return Sampling(**values)


def checked_tokens(name: str, tokens: object, vocabulary_size: int) -> list[int]:
    ids: list[int] = list(converted(name, tokens, list[int]))
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary_size:
            raise ValueError(f"{name} has the token id {token}, and ids run from 0 to {vocabulary_size - 1}")
    return ids


def checked_scope(value: object) -> str:
    """The `cache_scope` of a request or a session."""
    scope = checked_text("cache_scope", value)
    if len(scope) > _LONGEST_SCOPE:
        raise ValueError(f"cache_scope has {len(scope):,} characters, and the limit is {_LONGEST_SCOPE:,}")
    return scope


def _stops(given: str | Sequence[str]) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else tuple(given)
    if len(stops) > _MOST_STOPS:
        raise ValueError(f"there are {len(stops)} stop strings, and the limit is {_MOST_STOPS}")
    for stop in stops:
        if not 1 <= len(checked_text("a stop string", stop)) <= _LONGEST_STOP:
            raise ValueError(f"a stop string must have 1 to {_LONGEST_STOP} characters, not {len(stop)}")
    return stops


def _alternatives(logprobs: bool | int, vocabulary_size: int) -> int | None:
    if isinstance(logprobs, bool):
        return 0 if logprobs else None
    return min(logprobs, vocabulary_size)


def _biases(biases: Mapping[int, float], vocabulary_size: int) -> tuple[tuple[int, float], ...]:
    checked_tokens("logit_bias", list(biases), vocabulary_size)
    for token, bias in biases.items():
        if not bias <= _LARGEST_BIAS:
            raise ValueError(
                f"logit_bias gives token {token} {bias}; use -inf, or a number up to {_LARGEST_BIAS:,.0f}"
            )
    if len(biases) == vocabulary_size and max(biases.values()) == -math.inf:
        raise ValueError("logit_bias bans every token")
    return tuple(biases.items())
