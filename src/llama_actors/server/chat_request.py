"""The fields of `/v1/chat/completions`."""

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llama_actors import Model
from llama_actors.server.chat_reply import ChatChoice
from llama_actors.server.fields import Fields, Json
from llama_actors.server.generation import Generation
from llama_actors.server.order import Alternatives, Order
from llama_actors.server.refusals import Refusal

_MOST_MESSAGES = 10_000
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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


def read_chat(fields: Fields, model: Model) -> Generation:
    order = Order(fields, "messages")
    messages = _read_messages(fields)
    order.set("max_tokens", fields.take("max_completion_tokens"), "max_completion_tokens")
    _read_logprobs(fields, order)
    _read_format(fields, order)
    _read_tools(fields, order)
    _read_thinking(fields, order, model.info.chat_template or "")
    one_call = not fields.take("parallel_tool_calls", bool, True)
    fields.allow_only(modalities=["text"], verbosity="medium")
    fields.ignore("metadata", "prediction", "safety_identifier", "service_tier", "store")
    fields.ignore("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
    fields.finish()
    choices = [
        ChatChoice(partial(model.stream, messages, **options), "logprobs" in options, one_call)
        for options in order.options_for_each_choice()
    ]
    return Generation(model, order, choices)


def _read_messages(fields: Fields) -> list[Json]:
    messages: list[Json] = fields.require("messages", Annotated[list[Json], Meta(max_length=_MOST_MESSAGES)])
    for index, message in enumerate(messages):
        for key in ("audio", "function_call", "refusal"):  # The library would pass over these.
            if message.get(key):
                raise Refusal(f"message {index} has {key}, which is not supported", field="messages")
    return messages


def _read_logprobs(fields: Fields, order: Order) -> None:
    alternatives = fields.take("top_logprobs", Alternatives, 0)
    if fields.take("logprobs", bool):
        order.set("logprobs", alternatives, "top_logprobs")
    elif alternatives:
        raise Refusal("top_logprobs needs logprobs to be true", field="top_logprobs")


def _read_format(fields: Fields, order: Order) -> None:
    match fields.take("response_format", _PlainText | _AnyObject | _BySchema):
        case _AnyObject(schema):
            order.set("json_schema", schema or {"type": "object"}, "response_format")
        case _BySchema(described):
            order.set("json_schema", described.schema, "response_format")


def _read_tools(fields: Fields, order: Order) -> None:
    tools: list[Json] = fields.take("tools", list[Json], [])
    choice = fields.take("tool_choice", Literal["auto", "none", "required"] | _Function | _Allowed)
    match choice:
        case _Function(function):
            # As a subset of one, since a tool may be called "none" or "auto".
            tools, choice = _only(tools, {function.name}), "required"
        case _Allowed(subset):
            tools, choice = _only(tools, {tool.function.name for tool in subset.tools}), subset.mode
    if tools:
        order.set("tools", tools)
        order.set("tool_choice", choice)
    elif choice == "required":
        raise Refusal("tool_choice requires a call, and there are no tools", field="tool_choice")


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


def _read_thinking(fields: Fields, order: Order, template: str) -> None:
    variables = fields.take("chat_template_kwargs", dict[str, Any], {})
    order.set("thinking", fields.take("thinking", bool))
    order.set("thinking", variables.pop("enable_thinking", None), "chat_template_kwargs")
    effort = fields.take("reasoning_effort", _Effort)
    if effort == "none":
        order.set("thinking", False, "reasoning_effort")
    elif effort and "reasoning_effort" in template:
        variables["reasoning_effort"] = effort
    elif effort:
        message = "reasoning_effort can only be 'none', because this model's template has no levels"
        raise Refusal(message, field="reasoning_effort", code="unsupported_value")
    order.set("template_variables", variables or None, "chat_template_kwargs")
