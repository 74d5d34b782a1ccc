"""OpenAI's chat and plain completions: several choices at once, whole or as events, and their usage."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from llama_actors import Logprob, ModelInfo, Reasoning, Text, ToolCall
from llama_actors.replies import Part
from llama_actors.server.bodies import (
    MOST_CHOICES,
    MOST_MESSAGES,
    TOOL_COUNT,
    Effort,
    FieldOption,
    GenerationBody,
    allow_only,
    thinking_options,
    token_limit,
    tool_options,
)
from llama_actors.server.exchange import Exchange, encoded
from llama_actors.server.generation import Generation, Writer, finite, token_text, with_alternatives
from llama_actors.server.refusals import Json, Refusal
from llama_actors.server.service import Service

_Alternatives: TypeAlias = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Struct, forbid_unknown_fields=True, frozen=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _ChoicesBody(GenerationBody, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    stream_options: _StreamOptions = _StreamOptions()


class CompletionBody(_ChoicesBody, kw_only=True):
    prompt_field = "prompt"

    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    logprobs: _Alternatives | None = None
    best_of: int = 1
    echo: Any = None
    suffix: Any = None

    def __post_init__(self) -> None:
        if (count := len(self.prompts()) * self.n) > MOST_CHOICES:
            message = f"the prompts come to {count} choices, and the limit is {MOST_CHOICES}"
            raise Refusal(message, field="prompt")
        if self.best_of not in (1, self.n):
            raise Refusal("best_of is supported only as 1 or n", field="best_of", code="unsupported_value")
        allow_only(self, echo=False, suffix="")

    def prompts(self) -> list[Any]:
        """A text or a list of token ids is one prompt, and any other list is several."""
        given = self.prompt
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    def _options(self, model: ModelInfo) -> Iterator[FieldOption]:
        yield from super()._options(model)
        yield FieldOption("logprobs", self.logprobs, "logprobs")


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


class ChatBody(_ChoicesBody, kw_only=True):
    prompt_field = "messages"

    messages: Annotated[list[Json], Meta(max_length=MOST_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    response_format: _PlainText | _AnyObject | _BySchema | None = None
    tools: Annotated[list[Json], TOOL_COUNT] = []
    tool_choice: Literal["auto", "none", "required"] | _Function | _Allowed | None = None
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    reasoning_effort: Effort | None = None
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
        allow_only(self, modalities=["text"], verbosity="medium")
        allow_only(self, add_generation_prompt=not self.continue_final_message)

    def _options(self, model: ModelInfo) -> Iterator[FieldOption]:
        yield from super()._options(model)
        yield token_limit(self.max_completion_tokens, "max_completion_tokens")
        yield FieldOption("logprobs", self.top_logprobs if self.logprobs else None, "top_logprobs")
        match self.response_format:
            case _AnyObject(schema):
                yield FieldOption("json_schema", schema or {"type": "object"}, "response_format")
            case _BySchema(described):
                yield FieldOption("json_schema", described.schema, "response_format")
        match self.tool_choice:
            case _Function(function):
                yield from tool_options(self.tools, "required", {function.name})
            case _Allowed(subset):
                yield from tool_options(
                    self.tools, subset.mode, {tool.function.name for tool in subset.tools}
                )
            case choice:
                yield from tool_options(self.tools, choice)
        yield FieldOption("continue_final_message", self.continue_final_message, "continue_final_message")
        yield FieldOption("thinking", self.thinking, "thinking")
        yield from thinking_options(
            model, self.reasoning_effort, "reasoning_effort", self.chat_template_kwargs
        )


async def chat(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, ChatBody) as (body, model):
        head = _head(
            exchange, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        )
        one_call = not body.parallel_tool_calls
        choices = [_ChatChoice(exchange, head, index, body.logprobs, one_call) for index in range(body.n)]
        generation = Generation(service, exchange, model, body)
        async with generation.writing(model.stream, [body.messages], choices):
            await _conclude(exchange, body, head, choices)


async def complete(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, CompletionBody) as (body, model):
        head, prompts = _head(exchange, body, "cmpl", "text_completion"), body.prompts()
        wants_logprobs = body.logprobs is not None
        choices = [
            _TextChoice(exchange, head, index, wants_logprobs) for index in range(len(prompts) * body.n)
        ]
        open_stream = partial(model.stream_complete, special=service.settings.parse_special)
        async with Generation(service, exchange, model, body).writing(open_stream, prompts, choices):
            await _conclude(exchange, body, head, choices)


def _head(exchange: Exchange, body: _ChoicesBody, id_prefix: str, kind: str) -> Json:
    head = {"id": f"{id_prefix}-{exchange.id}", "object": kind, "created": int(time.time())}
    return head | {"model": exchange.model} | ({"usage": None} if body.stream_options.include_usage else {})


async def _conclude(exchange: Exchange, body: _ChoicesBody, head: Json, choices: Sequence["_Choice"]) -> None:
    """A prompt counts once, however many choices it has."""
    usages = [choice.reply.usage for choice in choices]
    prompts = usages[:: body.n]
    prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
    }
    ending = head | {"choices": [], "usage": usage, "timings": exchange.timings}
    if not body.stream:
        await exchange.respond(ending | {"choices": [choice.whole() for choice in choices]})
    elif body.stream_options.include_usage:
        await exchange.send_events([ending])


class _Choice(Writer):
    def __init__(self, exchange: Exchange, head: Json, index: int, wants_logprobs: bool) -> None:
        self._exchange = exchange
        self._head = head
        self._index = index
        self._wants_logprobs = wants_logprobs

    @abstractmethod
    def whole(self) -> Json:
        """What a client that does not stream gets at the end."""

    def _numbered(self, **fields: object) -> Json:
        return {"index": self._index, "logprobs": None, "finish_reason": None} | fields

    def _chunk(self, **fields: object) -> list[Json]:
        return [self._head | {"choices": [self._numbered(**fields)]}]

    def _last_chunk(self, **fields: object) -> list[Json]:
        [chunk] = self._chunk(finish_reason=self.reply.finish_reason, **fields)
        return [chunk | {"timings": self._exchange.timings_of(self.reply)}]


class _ChatChoice(_Choice):
    def __init__(
        self, exchange: Exchange, head: Json, index: int, wants_logprobs: bool, one_call: bool
    ) -> None:
        super().__init__(exchange, head, index, wants_logprobs)
        self.stops_at_call = one_call
        self._texts: list[str] = []
        self._entries: list[msgspec.Raw] = []
        self._calls: list[Json] = []

    def begin(self) -> list[Json]:
        return self._chunk(delta={"role": "assistant", "content": ""})

    def add(self, part: Part) -> list[Json]:
        match part:
            case Text(text):
                entries = [encoded(with_alternatives(entry)) for entry in part.logprobs]
                self._texts.append(text)
                self._entries += entries
                return self._chunk(delta={"content": text}, logprobs=self._logprobs(entries))
            case Reasoning(text):
                return self._chunk(delta={"reasoning_content": text})
            case ToolCall(name):
                function = {"name": name, "arguments": msgspec.json.encode(part.arguments).decode()}
                self._calls.append({"id": part.id, "type": "function", "function": function})
                return self._chunk(delta={"tool_calls": [{"index": len(self._calls) - 1} | self._calls[-1]]})

    def end(self) -> list[Json]:
        return self._last_chunk(delta={})

    def whole(self) -> Json:
        text = "".join(self._texts)
        message = {"role": "assistant", "content": text or (None if self._calls else ""), "refusal": None}
        optional = {"reasoning_content": self.reply.reasoning, "tool_calls": self._calls}
        return self._numbered(
            message=message | {key: value for key, value in optional.items() if value},
            logprobs=self._logprobs(self._entries),
            finish_reason=self.reply.finish_reason,
        )

    def _logprobs(self, entries: list[msgspec.Raw]) -> Json | None:
        return {"content": entries, "refusal": None} if self._wants_logprobs else None


class _TextChoice(_Choice):
    def __init__(self, exchange: Exchange, head: Json, index: int, wants_logprobs: bool) -> None:
        super().__init__(exchange, head, index, wants_logprobs)
        self._columns: dict[str, list[object]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        self._offset = 0
        """Where the next token begins in the text."""

    def add(self, part: Part) -> list[Json]:
        assert isinstance(part, Text)
        start = len(self._columns["tokens"])
        for entry in part.logprobs:
            likeliest = encoded({token_text(each): finite(each) for each in (*entry.alternatives, entry)})
            row = (token_text(entry), finite(entry), likeliest, self._offset)
            for column, cell in zip(self._columns.values(), row, strict=True):
                column.append(cell)
            self._offset += _characters_begun(entry)
        return self._chunk(text=part.text, logprobs=self._logprobs_from(start))

    def end(self) -> list[Json]:
        return self._last_chunk(text="")

    def whole(self) -> Json:
        reply = self.reply
        return self._numbered(
            text=reply.text, logprobs=self._logprobs_from(0), finish_reason=reply.finish_reason
        )

    def _logprobs_from(self, start: int) -> Json | None:
        return (
            {name: cells[start:] for name, cells in self._columns.items()} if self._wants_logprobs else None
        )


def _characters_begun(entry: Logprob) -> int:
    """A token may hold part of a character, so count the bytes that do not continue one."""
    return sum(not 0x80 <= byte < 0xC0 for byte in entry.piece)
