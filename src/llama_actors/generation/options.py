"""The options of a request."""

import json
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from llama_actors.chat.prompts import Shaping
from llama_actors.chat.tools import AnyTool, parse_tools
from llama_actors.constraints.constraint import ConstraintOptions
from llama_actors.engine.protocol import Sampling
from llama_actors.messages import check_size
from llama_actors.validation import checked, checked_text, converted

RANDOM_SEED = -1
_MOST_STOPS = 256
_LONGEST_STOP = 1024
_LONGEST_SCOPE = 8192
_LARGEST_BIAS = 1e6
_MOST_TOKEN_IDS = 1 << 22
_INT32 = 2**31 - 1
_UNCHECKED = {*ConstraintOptions.__struct_fields__, "tools"}
"""These have parsers of their own, with better messages."""
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


class RequestOptions(TypedDict, total=False):
    """The keyword options of `generate`, `stream`, `complete` and a session's turns.

    For example, `model.generate("Name a colour.", temperature=0, choices=["red", "green"])`. `None` is the
    same as leaving an option out. Sampling defaults are the GGUF's, else llama.cpp's. An unknown name or a
    wrong type raises `TypeError`, and a value out of range `ValueError`.
    """

    max_tokens: Annotated[int, Meta(ge=1)] | None
    """For each round. The default is the room that is left in the context."""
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
    """As in llama.cpp, -1 is the same as none: the draws are random."""
    stop: str | Sequence[str] | None
    """The reply ends before the first of these strings."""
    logit_bias: Mapping[int, float] | None
    """From token id to bias. `-math.inf` bans a token."""
    logprobs: bool | Annotated[int, Meta(ge=0, le=100)] | None
    """`True` for each token's own, or a number for that many alternatives as well."""
    priority: Annotated[int, Meta(ge=-_INT32, le=_INT32)] | None
    """Among waiting requests, the higher goes first."""
    cache_scope: str | None
    """Requests reuse each other's computed prefixes only within one scope."""

    json_schema: Mapping[str, Any] | bool | None
    """A request takes one of `type`, this and the next three. The result is in `reply.value`."""
    regex: str | None
    grammar: str | None
    """GBNF or Lark."""
    choices: Sequence[str] | None

    tools: Iterable[AnyTool] | None
    """Functions and `Tool`s, which are run, and OpenAI-style schemas, whose calls are returned."""
    tool_choice: str | None
    """`"auto"`, `"none"`, `"required"` or a tool's name. The last two bind only the first round."""
    max_tool_rounds: Annotated[int, Meta(ge=1)] | None
    thinking: bool | None
    template_variables: Mapping[str, Any] | None
    continue_final_message: bool | None
    """Go on with the last message, which is the assistant's. The reply holds only what is added to it."""


class Options(msgspec.Struct, frozen=True):
    """Checked and complete."""

    sampling: Sampling
    max_tokens: int | None
    stop: tuple[str, ...]
    priority: int
    scope: str
    shaping: Shaping


def parse_options(given: Mapping[str, Any], defaults: Sampling, vocabulary_size: int) -> Options:
    """Check a request's options, and copy whatever the caller might change afterwards."""
    if given.get("images") is not None:
        raise ValueError(
            "images go with one message, so this call takes none; give them to generate() or send(), or put "
            "them in a Message"
        )
    _check_length("stop", given.get("stop"), _MOST_STOPS)
    _check_length("logit_bias", given.get("logit_bias"), vocabulary_size)
    check_size(given.get("template_variables"))
    # `type` is not in `RequestOptions`, because each method names it to type its reply.
    named = {name: value for name, value in given.items() if name != "type"}
    options = checked(named, RequestOptions, unchecked=_UNCHECKED)

    def take(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names if name in options}

    toolbox = parse_tools(options.pop("tools", ()))
    shaping = Shaping(
        ConstraintOptions(given.get("type"), **take(*ConstraintOptions.__struct_fields__)).builder(),
        toolbox if toolbox.schemas else None,
        variables=_variables(options.pop("template_variables", {})),
        **take("tool_choice", "max_tool_rounds", "thinking", "continue_final_message"),
    )
    names = [tool["function"]["name"] for tool in toolbox.schemas]
    if shaping.forces_call and not (names and shaping.tool_choice in ("required", *names)):
        raise ValueError(f"tool_choice is {shaping.tool_choice!r}, but the tools are {names}")

    max_tokens, priority = options.pop("max_tokens", None), options.pop("priority", 0)
    stop, scope = _stops(options.pop("stop", ())), checked_scope(options.pop("cache_scope", ""))
    # What is left is the sampler's.
    options["logprobs"] = _alternatives(options.get("logprobs", False), vocabulary_size)
    options["logit_bias"] = _biases(options.get("logit_bias", {}), vocabulary_size)
    seed = options.get("seed", RANDOM_SEED)
    options["seed"] = secrets.randbits(64) if seed == RANDOM_SEED else seed % 2**64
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
    _check_length(name, tokens, _MOST_TOKEN_IDS)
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


def _check_length(name: str, entries: object, limit: int) -> None:
    """This comes before the entries are checked, since the event loop would wait for each of them."""
    if isinstance(entries, Sized) and not isinstance(entries, str) and len(entries) > limit:
        raise ValueError(f"{name} has {len(entries):,} entries, and the limit is {limit:,}")


def _variables(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Only JSON values, since those are all that can be masked."""
    if not given:
        return {}
    if reserved := given.keys() & _RESERVED_VARIABLES:
        raise ValueError(f"template_variables cannot set {min(reserved)!r}")
    try:
        text = json.dumps(dict(given), ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"template_variables must hold only JSON values: {error}") from None
    variables: dict[str, Any] = json.loads(checked_text("template_variables", text))
    return variables


def _stops(given: str | Sequence[str]) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else tuple(given)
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
