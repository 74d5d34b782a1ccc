"""What a client asks for, and its input items as messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from llama_actors import Message, ModelInfo
from llama_actors.messages import request_messages
from llama_actors.server.bodies import (
    MOST_MESSAGES,
    TOOL_COUNT,
    Effort,
    FieldOption,
    GenerationBody,
    allow_only,
    read_field,
    thinking_options,
    token_limit,
    tool_options,
)
from llama_actors.server.refusals import Json, Refusal, blaming


class _InputText(Struct, tag="input_text"):
    text: str


class _OutputText(Struct, tag="output_text"):
    text: str


class _InputImage(Struct, tag="input_image"):
    image_url: str


class _Thought(Struct):
    text: str


_Content: TypeAlias = str | list[_InputText | _OutputText | _InputImage]


class _Message(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Reasoning(Struct, tag="reasoning"):
    summary: list[_Thought] | None = None
    content: list[_Thought] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _Result(Struct, tag="function_call_output"):
    call_id: str
    output: _Content


class Reference(Struct, tag="item_reference"):
    id: str


Item: TypeAlias = _Message | _Reasoning | _Call | _Result | Reference


class _Tool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Function(Struct, tag="function"):
    name: str


class _Allowed(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_Function]


class _PlainText(Struct, tag="text", frozen=True):
    pass


class _AnyObject(Struct, tag="json_object"):
    pass


class _BySchema(Struct, tag="json_schema"):
    schema: Json
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class _TextConfig(Struct, forbid_unknown_fields=True, frozen=True):
    format: _PlainText | _AnyObject | _BySchema | None = _PlainText()
    verbosity: Literal["low", "medium", "high"] | None = None
    """It has no effect, but the openai-agents SDK sends one by default."""


class _ReasoningConfig(Struct, frozen=True):
    """The reasoning itself is given, so whether a summary is wanted makes no difference."""

    effort: Effort | None = None


_Label: TypeAlias = Annotated[str, Meta(max_length=2048)]

_SHOWN = (
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "top_p",
    "truncation",
)
"""The fields that a response repeats."""


class ResponsesBody(GenerationBody, kw_only=True):
    prompt_field = "input"

    input: str | Annotated[list[Json], Meta(max_length=MOST_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: int | None = None
    tools: Annotated[list[_Tool], TOOL_COUNT] = []
    tool_choice: Literal["auto", "none", "required"] | _Function | _Allowed = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    chat_template_kwargs: Json = {}
    include: list[str] = []
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    metadata: Annotated[dict[_Label, _Label], Meta(max_length=64)] = {}
    truncation: str = "disabled"

    # These cannot change the result.
    max_tool_calls: Any = None
    """It counts only calls of OpenAI's own tools."""
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    stream_options: Any = None

    def __post_init__(self) -> None:
        allow_only(self, truncation="disabled")
        if self.background and not self.store:
            raise Refusal("a background response must be stored, or nobody could read it", field="store")
        if self.background and self.n_predict == 0:
            raise Refusal("a background response must have at least one token", field="n_predict")

    def shown(self) -> Json:
        return {name: msgspec.to_builtins(getattr(self, name)) for name in _SHOWN}

    def items(self) -> list[Item]:
        return [_Message("user", self.input)] if isinstance(self.input, str) else read_items(self.input)

    def _options(self, model: ModelInfo) -> Iterator[FieldOption]:
        yield from super()._options(model)
        yield token_limit(self.max_output_tokens, "max_output_tokens")
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            yield FieldOption("logprobs", self.top_logprobs, "top_logprobs")
        match self.text.format:
            case _AnyObject():
                yield FieldOption("json_schema", {"type": "object"}, "text")
            case _BySchema(schema):
                yield FieldOption("json_schema", schema, "text")
        tools = [{"function": msgspec.structs.asdict(tool)} for tool in self.tools]
        match self.tool_choice:
            case _Function(name):
                yield from tool_options(tools, "required", {name})
            case _Allowed(mode, allowed):
                yield from tool_options(tools, mode, {tool.name for tool in allowed})
            case choice:
                yield from tool_options(tools, choice)
        yield from thinking_options(model, self.reasoning.effort, "reasoning", self.chat_template_kwargs)


def read_items(given: Sequence[Json]) -> list[Item]:
    """Two kinds may leave their type out."""

    def typed(item: Json) -> Json:
        return item | {"type": item.get("type") or ("message" if "role" in item else "item_reference")}

    items: list[Item] = read_field("input", list(map(typed, given)), list[Item])
    return items


def messages_of(items: Sequence[Item]) -> list[Message]:
    """An assistant's reasoning, text and calls are separate items, and one message in a chat."""
    messages: list[Json] = []
    for is_reply, group in groupby(items, _is_the_assistants):
        together = list(group)
        messages += [_reply(together)] if is_reply else map(_other, together)
    with blaming("input"):
        return request_messages(messages)


def _is_the_assistants(item: Item) -> bool:
    return isinstance(item, _Reasoning | _Call) or (isinstance(item, _Message) and item.role == "assistant")


def _reply(items: list[Item]) -> Json:
    thoughts = (item.content or item.summary or () for item in items if isinstance(item, _Reasoning))
    return {
        "role": "assistant",
        "content": [part for item in items if isinstance(item, _Message) for part in _parts(item.content)],
        "reasoning_content": "\n".join(thought.text for some in thoughts for thought in some),
        "tool_calls": [
            {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            for item in items
            if isinstance(item, _Call)
        ],
    }


def _other(item: Item) -> Json:
    if isinstance(item, _Result):
        return {"role": "tool", "content": _parts(item.output), "tool_call_id": item.call_id}
    assert isinstance(item, _Message)
    return {"role": item.role, "content": _parts(item.content)}


def _parts(content: _Content) -> list[Json]:
    return [
        {"type": "image_url", "image_url": part.image_url}
        if isinstance(part, _InputImage)
        else {"type": "text", "text": part.text}
        for part in ([_InputText(content)] if isinstance(content, str) else content)
    ]
