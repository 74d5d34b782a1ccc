"""OpenTelemetry spans, in the conventions for generative AI.

An application that collects spans has imported OpenTelemetry to set that up. For any other, nothing is
imported and nothing is done.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from llama_actors.messages import Message, pieces_of

if TYPE_CHECKING:
    import opentelemetry.trace

_CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURING = ("true", "span_only", "span_and_event")


class Span:
    def __init__(self, span: "opentelemetry.trace.Span") -> None:
        self._span = span
        self.takes_content = os.environ.get(_CAPTURE_CONTENT, "").lower() in _CAPTURING
        """Whether the operator has asked for prompts, replies and tools' arguments."""

    def set(self, attributes: Mapping[str, Any]) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})

    def fail(self, kind: str) -> None:
        """An error's message may quote a prompt or a reply, so only its type is recorded."""
        from opentelemetry.trace import StatusCode

        self._span.set_attribute("error.type", kind)
        self._span.set_status(StatusCode.ERROR)


@contextmanager
def span(operation: str, subject: str) -> Iterator[Span | None]:
    """Gives `None` unless the span is being recorded."""
    if "opentelemetry.trace" not in sys.modules:
        yield None
        return
    from opentelemetry import trace

    attributes = {"gen_ai.operation.name": operation}
    if operation == "execute_tool":
        attributes |= {"gen_ai.tool.name": subject, "gen_ai.tool.type": "function"}
    else:
        attributes |= {"gen_ai.provider.name": "llama_actors", "gen_ai.request.model": subject}
    with trace.get_tracer("llama_actors").start_as_current_span(
        f"{operation} {subject}", attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as started:
        recorded = Span(started) if started.is_recording() else None
        try:
            yield recorded
        except Exception as error:
            if recorded:
                recorded.fail(type(error).__name__)
            raise


@contextmanager
def continuing_trace(headers: Mapping[str, str]) -> Iterator[None]:
    """Make spans children of a client's `traceparent`, unless the application has a span open already."""
    if "opentelemetry.trace" not in sys.modules:
        yield
        return
    from opentelemetry import context, propagate, trace

    is_traced = trace.get_current_span().get_span_context().is_valid
    token = context.attach(context.get_current() if is_traced else propagate.extract(headers))
    try:
        yield
    finally:
        context.detach(token)


def described(messages: Sequence[Message], **more: str) -> str:
    """Messages as the conventions' JSON."""
    return json.dumps(
        [{"role": message.role, "parts": _parts(message), **more} for message in messages], ensure_ascii=False
    )


def _parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}]
    thoughts = [{"type": "reasoning", "content": message.reasoning}] if message.reasoning else []
    said = [
        {"type": "text", "content": piece} if isinstance(piece, str) else {"type": "image"}
        for piece in pieces_of(message)
    ]
    calls = [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.tool_calls
    ]
    return [*thoughts, *said, *calls]
