"""A response as clients see it: its output items, and the numbered events that lead to them.

Both follow from its record alone, so every reader on every worker gets the same ones.
"""

import re
import secrets
import time
from typing import Self

import msgspec
from anyio.lowlevel import checkpoint
from msgspec import Struct

from llama_actors import Message, Model, Reasoning, Reply, Text, ToolCall
from llama_actors.generation.answer import text_of
from llama_actors.generation.journal import Emitted
from llama_actors.replies import Part
from llama_actors.server.generation import Writer, with_alternatives
from llama_actors.server.refusals import Json, Refusal
from llama_actors.server.responses.store import Row
from llama_actors.sessions.journal import encode

ID = re.compile(r"resp_[0-9a-f]{32}")
ITEM_ID = re.compile(r"(?:msg|rs|fc)_(?P<response>[0-9a-f]{32})_(?P<index>[0-9]{1,9})")

_UNFINISHED = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}
_PARTS_PER_YIELD = 64
_ANSWERED = ("completed", "incomplete")


class Record(Struct):
    """It is stored, so its fields are part of the store's schema."""

    head: Json
    """The fields of the response that never change."""
    sent: list[Message] = []
    """Until it ends. Then they are among the row's messages."""
    parts: list[Emitted] = []
    ending: Json | None = None
    """The rest of its fields, but for its output."""


class Response(Writer):
    def __init__(self, head: Json, sent: list[Message]) -> None:
        self.head = head
        self.id: str = head["id"]
        self.stops_at_call = not head["parallel_tool_calls"]
        self.ending: Json | None = None
        self.output: list[Json] = []
        """The items that are done."""
        self.events: list[Json] = []
        self._sent = sent
        self._parts: list[Part] = []
        self._item: Json | None = None
        """The one that is being written, as it was when it was added."""
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._emit("created", response=self.as_json())
        self._emit("in_progress", response=self.as_json())

    @classmethod
    def new(cls, model: str, shown: Json, sent: list[Message]) -> Self:
        """Its id is all that a client needs to read it, so it is random, and is not the one in the log."""
        head = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        return cls(head | {"model": model} | shown, sent)

    @classmethod
    async def of(cls, record: Record) -> Self:
        response = cls(record.head, record.sent)
        await response.catch_up(record)
        return response

    async def catch_up(self, record: Record) -> None:
        for emitted in record.parts[len(self._parts) :]:
            self.add(emitted.part)
            if len(self._parts) % _PARTS_PER_YIELD == 0:
                await checkpoint()
        if record.ending:
            self.finish(record.ending)

    def as_row(self, ending: Json | None) -> Row:
        """As it will be with this ending."""
        record = Record(self.head, [] if ending else self._sent, list(map(Emitted.of, self._parts)), ending)
        calls = tuple(part for part in self._parts if isinstance(part, ToolCall))
        text, reasoning = text_of(Text, self._parts), text_of(Reasoning, self._parts)
        messages = [*self._sent, Message("assistant", text, reasoning=reasoning, tool_calls=calls)]
        added = encode(messages) if ending and ending["status"] in _ANSWERED else None
        return Row(self.id, self.head["previous_response_id"], ending is not None, added, encode(record))

    def as_json(self) -> Json:
        return self.head | _UNFINISHED | {"output": self.output.copy()} | (self.ending or {})

    def begin(self) -> list[Json]:
        return self.events.copy()

    def add(self, part: Part) -> list[Json]:
        known = len(self.events)
        self._parts.append(part)
        match part:
            case Text(text):
                self._continue("message")
                self._pieces.append(text)
                self._logprobs += (logprobs := list(map(with_alternatives, part.logprobs)))
                self._emit_content("output_text.delta", delta=text, logprobs=logprobs)
            case Reasoning(text):
                self._continue("reasoning")
                self._pieces.append(text)
                self._emit_content("reasoning_text.delta", delta=text)
            case ToolCall(name):
                self._open("fc", type="function_call", call_id=part.id, name=name, arguments="")
                arguments = msgspec.json.encode(part.arguments).decode()
                self._emit_in_item("function_call_arguments.delta", delta=arguments)
                self._emit_in_item("function_call_arguments.done", name=name, arguments=arguments)
                self._done("completed", arguments=arguments)
        return self.events[known:]

    def finish(self, ending: Json) -> list[Json]:
        known, status = len(self.events), ending["status"]
        if status == "completed" and not (self._item or self.output):
            self._continue("message")  # Clients take a response with no item for a fault.
        self._close("completed" if status == "completed" else "incomplete")
        self.ending = ending
        if error := ending.get("error"):
            self.events.append(error_event(len(self.events), error))
        # There is no event of its own for a cancel.
        self._emit("incomplete" if status == "cancelled" else status, response=self.as_json())
        return self.events[known:]

    def fail(self, refusal: Refusal, error: Json) -> list[Json]:
        return [] if self.ending else self.finish(failed_ending(refusal, error))

    def _continue(self, kind: str) -> None:
        if self._item and self._item["type"] == kind:
            return
        if kind == "message":
            self._open("msg", type=kind, role="assistant", content=[])
        else:
            self._open("rs", type=kind, summary=[], content=[])
        self._emit_content("content_part.added", part=self._content())

    def _open(self, id_prefix: str, **fields: object) -> None:
        self._close("completed")
        identifier = f"{id_prefix}_{self.id.removeprefix('resp_')}_{len(self.output)}"
        self._item = {"id": identifier, "status": "in_progress", **fields}
        self._emit("output_item.added", output_index=len(self.output), item=self._item)

    def _close(self, status: str) -> None:
        if self._item:
            content = self._content()
            logprobs = {"logprobs": content["logprobs"]} if "logprobs" in content else {}
            self._emit_content(f"{content['type']}.done", text=content["text"], **logprobs)
            self._emit_content("content_part.done", part=content)
            self._done(status, content=[content])

    def _done(self, status: str, **fields: object) -> None:
        assert self._item
        item = self._item | fields | {"status": status}
        self._emit("output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)
        self._item, self._pieces, self._logprobs = None, [], []

    def _content(self) -> Json:
        assert self._item
        text = "".join(self._pieces)
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs.copy()}

    def _emit_content(self, kind: str, **fields: object) -> None:
        self._emit_in_item(kind, content_index=0, **fields)

    def _emit_in_item(self, kind: str, **fields: object) -> None:
        assert self._item
        self._emit(kind, item_id=self._item["id"], output_index=len(self.output), **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        self.events.append({"type": f"response.{kind}", "sequence_number": len(self.events), **fields})


async def ending_of(model: Model, reply: Reply, timings: Json) -> Json:
    """The engine does not tell reasoning from text, so its tokens are counted afresh."""
    usage = reply.usage
    reasoning_tokens = len(await model.tokenize(reply.reasoning)) if reply.reasoning else 0
    status = {"length": "incomplete", "cancelled": "cancelled"}.get(reply.finish_reason, "completed")
    return {
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "completed_at": int(time.time()) if status == "completed" else None,
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "timings": timings,
    }


def failed_ending(refusal: Refusal, error: Json) -> Json:
    """A response's error may have only a few codes."""
    code = "invalid_prompt" if refusal.status < 500 else "server_error"
    return {"status": "failed", "error": error["error"] | {"code": code}}


def error_event(number: int, error: Json) -> Json:
    """Its published type has the fields at the top, but OpenAI's client raises only if they are nested."""
    return error | {"type": "error", "sequence_number": number, "error": error}
