"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llama_actors import Message, ModelInfo, Reasoning, Text, ToolCall
from llama_actors.messages import as_part, request_messages
from llama_actors.replies import Part
from llama_actors.server.bodies import (
    MOST_MESSAGES,
    TOOL_COUNT,
    Effort,
    FieldOption,
    GenerationBody,
    thinking_options,
    tool_options,
)
from llama_actors.server.exchange import Exchange
from llama_actors.server.generation import Generation, Writer
from llama_actors.server.refusals import Json, Refusal, blaming
from llama_actors.server.service import Service

_MOST_BLOCKS = 3 * MOST_MESSAGES
_SIGNATURE = "unsigned"
"""Clients send a thinking block back only if it has one. It is never checked."""


class _Text(Struct, tag="text"):
    text: str


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""

    def __post_init__(self) -> None:
        if self.type != "base64":
            raise ValueError("an image's source must be base64, since no URL is fetched and no file is read")


class _Image(Struct, tag="image"):
    source: _Source


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """Only the service that wrote it can read it."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[_Text | _Image] | None = None
    is_error: bool | None = None


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Image | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]


class _Tool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class _Format(Struct, tag="json_schema"):
    schema: Json


class _OutputConfig(Struct, forbid_unknown_fields=True, frozen=True):
    effort: Effort | None = None
    format: _Format | None = None


class CountBody(GenerationBody, kw_only=True):
    prompt_field = "messages"

    messages: Annotated[list[_Turn], Meta(min_length=1, max_length=MOST_MESSAGES)]
    system: str | list[_Text] = ""
    stop_sequences: list[str] = []
    tools: Annotated[list[_Tool], TOOL_COUNT] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig = _ThinkingConfig("disabled")
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """Where clients of the beta API put `output_config.format`."""
    thread: Any = None

    # These have no effect.
    cache_control: Any = None
    context_management: Any = None
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None

    def __post_init__(self) -> None:
        if sum(len(turn.content) for turn in self.messages if isinstance(turn.content, list)) > _MOST_BLOCKS:
            raise Refusal(f"there are more blocks than the limit of {_MOST_BLOCKS:,}", field="messages")
        # The SDK's tool runner asks for a thread, and carries on without one if it gets this error code.
        if self.thread is not None:
            message = "thread is not supported; send all the messages each time"
            raise Refusal(message, field="thread", code="thread_unsupported_request")

    def conversation(self) -> list[Message]:
        system = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        with blaming("messages"):
            return request_messages([*system, *(one for turn in self.messages for one in _messages_of(turn))])

    def _options(self, model: ModelInfo) -> Iterator[FieldOption]:
        yield from super()._options(model)
        yield FieldOption("stop", self.stop_sequences or None, "stop_sequences")
        for field, shape in (
            ("output_config", self.output_config.format),
            ("output_format", self.output_format),
        ):
            yield FieldOption("json_schema", shape and shape.schema, field)
        tools = [
            {
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                    "strict": tool.strict,
                }
            }
            for tool in self.tools
        ]
        kind, name = self.tool_choice.type, self.tool_choice.name or ""
        choice = "required" if kind in ("any", "tool") else kind
        yield from tool_options(tools, choice, {name} if kind == "tool" else None)
        thinks = self.thinking.type != "disabled"
        yield from thinking_options(model, self.output_config.effort, "thinking", {}, thinks)
        yield FieldOption("continue_final_message", self.messages[-1].role == "assistant", "messages")


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]


def _parts(content: str | Sequence[_Text | _Image]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": block.text}
        if isinstance(block, _Text)
        else as_part(block.source.media_type, block.source.data)
        for block in content
    ]


def _messages_of(turn: _Turn) -> Iterator[Json]:
    """The results of calls are blocks of a user's turn here, and messages of their own in a chat."""
    blocks = [_Text(turn.content)] if isinstance(turn.content, str) else turn.content
    said, thoughts, calls = list[_Text | _Image](), [], []
    for block in blocks:
        match block, turn.role:
            case (_Text() as piece, _) | (_Image() as piece, "user"):
                said.append(piece)
            case _Thinking(thought), "assistant":
                thoughts.append(thought)
            case _RedactedThinking(), "assistant":
                pass
            case _ToolUse(identifier, name, arguments), "assistant":
                calls.append({"id": identifier, "function": {"name": name, "arguments": arguments}})
            case _ToolResult(identifier), "user":
                yield {"role": "tool", "content": _result_of(block), "tool_call_id": identifier}
            case _:
                kind = block.__struct_config__.tag
                raise Refusal(f"a {kind} block cannot be in a turn of the role {turn.role}", field="messages")
    if said or turn.role == "assistant" or not blocks:
        reply = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": turn.role, "content": _parts(said)} | reply


def _result_of(result: _ToolResult) -> str | list[Json]:
    blocks = result.content if isinstance(result.content, list) else [_Text(result.content or "")]
    match blocks:
        case [_Text(text), *rest] if result.is_error:
            return _parts([_Text(f"Error: {text}"), *rest])
    return _parts([_Text("Error: "), *blocks] if result.is_error else blocks)


async def create_message(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, MessagesBody) as (body, model):
        writer = _MessageWriter(exchange, body)
        generation = Generation(service, exchange, model, body)
        async with generation.writing(model.stream, [body.conversation()], [writer]):
            if not body.stream:
                await exchange.respond(writer.whole())


async def count_tokens(service: Service, exchange: Exchange) -> None:
    async with service.call(exchange, CountBody) as (body, model):
        with service.limits.places(model):
            count = await Generation(service, exchange, model, body).count_tokens(body.conversation())
        await exchange.respond({"input_tokens": count})


class _MessageWriter(Writer):
    def __init__(self, exchange: Exchange, body: MessagesBody) -> None:
        self.stops_at_call = bool(body.tool_choice.disable_parallel_tool_use)
        self._exchange = exchange
        self._body = body
        self._blocks: list[Json] = []
        self._pieces: list[str] = []
        """The last block's text so far."""

    def begin(self) -> Iterator[Json]:
        """The prompt's tokens are counted in the last delta, since it is not yet known which are cached."""
        unknown = {
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self._head() | {"content": []} | unknown}

    def add(self, part: Part) -> list[Json]:
        match part:
            case Text(text):
                return self._extend({"type": "text", "text": ""}, text)
            case Reasoning(text):
                if self._body.thinking.type == "disabled":  # Some models think even so.
                    return []
                shown = "" if self._body.thinking.display == "omitted" else text
                return self._extend({"type": "thinking", "thinking": "", "signature": ""}, shown)
            case ToolCall(name):
                events = self._open({"type": "tool_use", "id": part.id, "name": name, "input": {}})
                self._blocks[-1]["input"] = part.arguments
                arguments = msgspec.json.encode(part.arguments).decode()
                return [*events, self._delta("input_json_delta", partial_json=arguments)]

    def end(self) -> list[Json]:
        timings = self._exchange.timings_of(self.reply)
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage(), "timings": timings}
        return [*self._close(), delta, {"type": "message_stop"}]

    def whole(self) -> Json:
        rest = {"content": self._blocks, "usage": self._usage(), "timings": self._exchange.timings}
        return self._head() | self._ending() | rest

    def _head(self) -> Json:
        exchange = self._exchange
        return {"id": f"msg_{exchange.id}", "type": "message", "role": "assistant", "model": exchange.model}

    def _ending(self) -> Json:
        reply = self.reply
        if reply.finish_reason == "length":
            is_as_asked = reply.usage.completion_tokens >= self._body.max_tokens
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        elif reply.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": reply.stop_string if reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _extend(self, empty: Json, text: str) -> list[Json]:
        kind = empty["type"]
        events = [] if self._blocks and self._blocks[-1]["type"] == kind else self._open(empty)
        self._pieces.append(text)
        return [*events, self._delta(f"{kind}_delta", **{kind: text})] if text else events

    def _open(self, empty: Json) -> list[Json]:
        events = self._close()
        self._blocks.append(empty.copy())
        return [*events, self._event("content_block_start", content_block=empty)]

    def _close(self) -> list[Json]:
        if not self._blocks:
            return []
        block, events = self._blocks[-1], []
        if block["type"] != "tool_use":
            block[block["type"]], self._pieces = "".join(self._pieces), []
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            events.append(self._delta("signature_delta", signature=_SIGNATURE))
        return [*events, self._event("content_block_stop")]

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._event("content_block_delta", delta={"type": kind, **fields})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "index": len(self._blocks) - 1, **fields}
