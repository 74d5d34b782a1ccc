"""The body of each POST route as a struct, what it means in the library's terms, and how it is refused.

A field that could change the result is honoured or refused by name, so an unknown field is refused too.
Null counts as absent. A field of type `Any` is either checked by the library or has no effect.
"""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import FieldInfo

from llama_actors import ContextOverflow

_LONGEST_MESSAGE = 2000
"""A message may quote the request, which may be megabytes long."""
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


class Refusal(Exception):
    def __init__(
        self, message: str, *, status: int = 400, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers: Mapping[str, str] = _HEADERS.get(status, {})
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {
                "message": message[:_LONGEST_MESSAGE],
                "type": kind,
                "param": field and field[:_LONGEST_MESSAGE],
                "code": code,
            }
        }


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Refuse the request for this field if the library finds a bad argument inside the block."""
    try:
        yield
    except ContextOverflow as error:
        raise Refusal(str(error), field=field, code="context_length_exceeded") from None
    except (ValueError, TypeError) as error:
        raise Refusal(str(error), field=field) from None


Json: TypeAlias = dict[str, Any]
Body = TypeVar("Body", bound=Struct)

_MOST_CONTAINERS = 300_000
"""Millions fit in a body, and making them would hold up the event loop for seconds."""
_MOST_CHOICES = 128
_Alternatives: TypeAlias = Annotated[int, Meta(ge=0, le=20)]
_TEXT_COUNT = Meta(min_length=1, max_length=2048)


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


def _allow_only(body: Struct, **neutral: object) -> None:
    """For features that we lack, which some clients send switched off."""
    for name, value in neutral.items():
        if getattr(body, name) not in (None, value):
            message = f"{name} is supported only as {msgspec.json.encode(value).decode()}"
            raise Refusal(message, field=name, code="unsupported_value")


class Setting(NamedTuple):
    """A value for one of the library's request options, and the field that it came from."""

    option: str
    value: Any
    field: str


class _StreamOptions(Struct, forbid_unknown_fields=True, frozen=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _SameName(Struct, kw_only=True):
    """The fields that go to the library's request options of the same names."""

    max_tokens: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    repeat_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    penalty_window: Any = None
    seed: int | None = None
    stop: Any = None
    logit_bias: dict[int, float] | None = None
    priority: Any = None
    cache_scope: Any = None
    json_schema: Any = None
    regex: Any = None
    grammar: Any = None
    choices: Any = None


class GenerationBody(_SameName, kw_only=True):
    """What chat and plain completions share."""

    prompt_field: ClassVar[str]

    n: Annotated[int, Meta(ge=1, le=_MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    repetition_penalty: Any = None
    user: Any = None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def settings(self, template: str) -> dict[str, Setting]:
        """By option, for a model with this chat template. Two fields may give one option if they agree."""
        settings: dict[str, Setting] = {}
        for new in self._settings(template):
            if new.value is not None and (old := settings.setdefault(new.option, new)).value != new.value:
                raise Refusal(f"{new.field} and {old.field} disagree; send only one", field=new.field)
        return settings

    def _settings(self, template: str) -> Iterator[Setting]:
        for name in _SameName.__struct_fields__:
            yield Setting(name, getattr(self, name), name)
        yield Setting("repeat_penalty", self.repetition_penalty, "repetition_penalty")


class CompletionBody(GenerationBody, kw_only=True):
    prompt_field = "prompt"

    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    logprobs: _Alternatives | None = None
    best_of: int = 1
    echo: Any = None
    suffix: Any = None

    def __post_init__(self) -> None:
        if (count := len(self.prompts()) * self.n) > _MOST_CHOICES:
            message = f"the prompts come to {count} choices, and the limit is {_MOST_CHOICES}"
            raise Refusal(message, field="prompt")
        if self.best_of not in (1, self.n):
            raise Refusal("best_of is supported only as 1 or n", field="best_of", code="unsupported_value")
        _allow_only(self, echo=False, suffix="")

    def prompts(self) -> list[Any]:
        """A text or a list of token ids is one prompt, and any other list is several."""
        given = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    def _settings(self, template: str) -> Iterator[Setting]:
        yield from super()._settings(template)
        yield Setting("logprobs", self.logprobs, "logprobs")


class _PlainText(Struct, tag="text", forbid_unknown_fields=True):
    pass


class _AnyObject(Struct, tag="json_object", forbid_unknown_fields=True):
    schema: Json | None = None
    """Where llama.cpp's clients put it."""


class _Schema(Struct, forbid_unknown_fields=True):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _BySchema(Struct, tag="json_schema", forbid_unknown_fields=True):
    json_schema: _Schema


class _Name(Struct):
    name: str


class _Function(Struct, tag="function"):
    function: _Name


class _Subset(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Function]


class _Allowed(Struct, tag="allowed_tools"):
    allowed_tools: _Subset


class ChatBody(GenerationBody, kw_only=True):
    prompt_field = "messages"

    messages: Annotated[list[Json], Meta(max_length=10_000)]
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    response_format: _PlainText | _AnyObject | _BySchema | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | _Function | _Allowed | None = None
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: Any = None
    verbosity: Any = None

    # These cannot change the result.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", field="top_logprobs")
        _allow_only(self, modalities=["text"], verbosity="medium")
        _allow_only(self, add_generation_prompt=not self.continue_final_message)

    def prompts(self) -> list[Any]:
        return [self.messages]

    def _settings(self, template: str) -> Iterator[Setting]:
        yield from super()._settings(template)
        yield Setting("max_tokens", self.max_completion_tokens, "max_completion_tokens")
        yield Setting("logprobs", self.top_logprobs if self.logprobs else None, "top_logprobs")
        match self.response_format:
            case _AnyObject(schema):
                yield Setting("json_schema", schema or {"type": "object"}, "response_format")
            case _BySchema(described):
                yield Setting("json_schema", described.schema, "response_format")
        yield from self._tool_settings()
        yield from self._template_settings(template)

    def _tool_settings(self) -> Iterator[Setting]:
        tools, choice = self.tools, self.tool_choice
        match choice:
            case _Function(function):
                # As a subset of one, since a tool may be called "none" or "auto".
                tools, choice = _only(tools, {function.name}), "required"
            case _Allowed(subset):
                tools, choice = _only(tools, {tool.function.name for tool in subset.tools}), subset.mode
        if tools:
            yield Setting("tools", tools, "tools")
            yield Setting("tool_choice", choice, "tool_choice")
        elif choice == "required":
            raise Refusal("tool_choice requires a call, and there are no tools", field="tool_choice")

    def _template_settings(self, template: str) -> Iterator[Setting]:
        variables, effort = self.chat_template_kwargs.copy(), self.reasoning_effort
        yield Setting("continue_final_message", self.continue_final_message, "continue_final_message")
        yield Setting("thinking", self.thinking, "thinking")
        yield Setting("thinking", variables.pop("enable_thinking", None), "chat_template_kwargs")
        if effort == "none":
            yield Setting("thinking", False, "reasoning_effort")
        elif effort and "reasoning_effort" in template:
            variables["reasoning_effort"] = effort
        elif effort:
            message = "reasoning_effort can only be 'none', because this model's template has no levels"
            raise Refusal(message, field="reasoning_effort", code="unsupported_value")
        yield Setting("template_variables", variables or None, "chat_template_kwargs")


def _only(tools: list[Json], names: set[str]) -> list[Json]:
    kept = [tool for tool in tools if _name_of(tool) in names]
    if missing := names.difference(map(_name_of, kept)):
        raise Refusal(f"tool_choice names {min(missing)!r}, which is not in tools", field="tool_choice")
    return kept


def _name_of(tool: Json) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


class EmbeddingBody(Struct):
    input: str | Annotated[list[Any], _TEXT_COUNT]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Any = None
    input_type: Literal["query", "search_query", "document", "search_document", "passage"] | None = None
    """OpenAI has no such field. These are the words that Voyage, Cohere and NVIDIA use."""
    user: Any = None

    @property
    def kind(self) -> Literal["document", "query"] | None:
        return self.input_type and ("query" if self.input_type.endswith("query") else "document")

    def __post_init__(self) -> None:
        if isinstance(self.input, list) and isinstance(self.input[0], int | list):
            raise Refusal(
                "input must be text, since a client's token ids are seldom this model's; "
                "in LangChain, pass check_embedding_ctx_length=False",
                field="input",
            )


class _Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(Struct):
    query: str
    documents: Annotated[list[str | _Document], _TEXT_COUNT]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    user: Any = None
