"""Reads a request's body into a struct, and holds the fields that every route that generates shares.

A field that could change the result is honoured or refused by name, so an unknown field is refused too.
Null counts as absent. A field of type `Any` is either checked by the library or has no effect.
"""

import difflib
import secrets
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import FieldInfo

from llama_actors import ModelInfo
from llama_actors.chat.tools import MAX_TOOLS
from llama_actors.server.refusals import Json, Refusal

Body = TypeVar("Body", bound=Struct)

_MOST_CONTAINERS = 300_000
"""Millions fit in a body, and making them would hold up the event loop for seconds."""
MOST_CHOICES = 128
MOST_MESSAGES = 10_000
TOOL_COUNT = Meta(max_length=MAX_TOOLS)
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def decode_json(content: bytes | bytearray) -> Json:
    if _containers(content) > _MOST_CONTAINERS:
        # That included brackets inside strings. Cut the strings out, or as many as is cheap, and count again.
        pieces = bytes(content).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * _MOST_CONTAINERS)
        if _containers(b"".join(pieces[::2])) > _MOST_CONTAINERS:
            message = f"the body has more arrays and objects than the limit of {_MOST_CONTAINERS:,}"
            raise Refusal(message, status=413, code="request_too_large")
    try:
        given = msgspec.json.decode(content, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(f"the body must be a JSON object: {error}", code="invalid_json") from None
    return {name: value for name, value in given.items() if value is not None}


def _containers(content: bytes | bytearray) -> int:
    return content.count(b"[") + content.count(b"{")


def read_body(given: Json, kind: type[Body]) -> Body:
    """Fields are converted one at a time, because msgspec names the one at fault only in its message."""
    fields = _fields(kind)
    for name, field in fields.items():
        if field.required and name not in given:
            raise Refusal(f"{name} is required", field=name, code="missing_required_parameter")
    for name in given:
        if name not in fields:
            guesses = difflib.get_close_matches(name[:100], fields, n=1, cutoff=0.8)
            advice = f"; did you mean {guesses[0]}?" if guesses else ""
            raise Refusal(f"{name} is not supported{advice}", field=name, code="unsupported_parameter")
    return kind(**{name: read_field(name, value, fields[name].type) for name, value in given.items()})


def read_field(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise Refusal(f"{name}: {error}", field=name) from None


@cache
def _fields(kind: type[Struct]) -> dict[str, FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def allow_only(body: Struct, **neutral: object) -> None:
    """For features that we lack, which some clients send switched off."""
    for name, value in neutral.items():
        if getattr(body, name) not in (None, value):
            message = f"{name} is supported only as {msgspec.json.encode(value).decode()}"
            raise Refusal(message, field=name, code="unsupported_value")


class FieldOption(NamedTuple):
    """A value for one of the library's request options, and the field that it came from."""

    option: str
    value: Any
    field: str


class _SameName(Struct, kw_only=True):
    """The fields that go, as they are, to the library's request options of the same names."""

    temperature: Any = None
    top_p: Any = None
    min_p: Any = None
    repeat_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    penalty_window: Any = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    priority: Any = None
    json_schema: Any = None
    regex: Any = None
    grammar: Any = None
    choices: Any = None


class GenerationBody(_SameName, kw_only=True):
    """What the routes that generate share. Where llama-server gives a value a meaning, it has that one."""

    prompt_field: ClassVar[str]

    stream: bool = False
    max_tokens: int | None = None
    n_predict: int | None = None
    top_k: int | None = None
    stop: str | list[str] | None = None
    repetition_penalty: Any = None
    repeat_last_n: int | None = None
    cache_scope: Any = None
    cache_prompt: bool = True
    user: Any = None

    def options(self, model: ModelInfo) -> dict[str, FieldOption]:
        """By option. Two fields may give one option if they agree."""
        options: dict[str, FieldOption] = {}
        for new in self._options(model):
            if new.value is not None and (old := options.setdefault(new.option, new)).value != new.value:
                raise Refusal(f"{new.field} and {old.field} disagree; send only one", field=new.field)
        return options

    def _options(self, model: ModelInfo) -> Iterator[FieldOption]:
        for name in _SameName.__struct_fields__:
            yield FieldOption(name, getattr(self, name), name)
        if self.n_predict is None:
            yield token_limit(self.max_tokens, "max_tokens")
        else:  # For 0 only the prompt is wanted, but the engine ends no request before its first token.
            yield token_limit(self.n_predict or 1, "n_predict")
        yield FieldOption("top_k", self.top_k and max(self.top_k, 0), "top_k")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        yield FieldOption("stop", list(filter(None, stops)) or None, "stop")
        yield FieldOption("repeat_penalty", self.repetition_penalty, "repetition_penalty")
        window = model.context_size if self.repeat_last_n == -1 else self.repeat_last_n
        yield FieldOption("penalty_window", window, "repeat_last_n")
        yield FieldOption(
            "cache_scope", self.cache_scope if self.cache_prompt else secrets.token_hex(), "cache_scope"
        )


def token_limit(tokens: int | None, field: str) -> FieldOption:
    return FieldOption("max_tokens", None if tokens is None or tokens < 0 else tokens, field)


def thinking_options(
    model: ModelInfo, effort: Effort | None, field: str, template_variables: Json, wanted: bool | None = None
) -> Iterator[FieldOption]:
    """Clients send these to any model, so one that has no switch or no levels thinks as it would."""
    variables = template_variables.copy()
    yield FieldOption("thinking", variables.pop("enable_thinking", None), "chat_template_kwargs")
    if (wanted := False if effort == "none" else wanted) in model.thinking:
        yield FieldOption("thinking", wanted, field)
    if effort and effort != "none":
        variables["reasoning_effort"] = effort
    yield FieldOption("template_variables", variables or None, "chat_template_kwargs")


def tool_options(
    tools: Sequence[Json], choice: str | None, only: Collection[str] | None = None
) -> Iterator[FieldOption]:
    """The tools are as in OpenAI's chat. One is chosen as a subset, since its name may be "auto"."""
    if only is not None:
        tools = [tool for tool in tools if _name_of(tool) in only]
        if missing := set(only).difference(map(_name_of, tools)):
            raise Refusal(f"tool_choice names {min(missing)!r}, which is not in tools", field="tool_choice")
    if tools:
        yield FieldOption("tools", tools, "tools")
        yield FieldOption("tool_choice", choice, "tool_choice")
    elif choice == "required":
        raise Refusal("tool_choice requires a call, and there are no tools", field="tool_choice")


def _name_of(tool: Json) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None
