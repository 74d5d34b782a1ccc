"""Puts a stream's events into the shape of one of a response's `choices`, for chat or plain text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import msgspec

from llama_actors import Logprob, Reasoning, Reply, Stream, Text, ToolCall
from llama_actors.server.bodies import Json
from llama_actors.server.exchange import encoded

_UNLIKELIEST = -9999.0
"""OpenAI's stand-in for the logarithm of zero, which JSON cannot hold."""


class Choice(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    reply: Reply

    def __init__(self, wants_logprobs: bool) -> None:
        self._wants_logprobs = wants_logprobs

    def opening(self) -> Json | None:
        return None

    @abstractmethod
    def chunk(self, event: object, stream: Stream) -> Json | None:
        """Note an event other than `Done`, and return what a streaming client is to get of it."""

    @abstractmethod
    def closing(self) -> Json: ...

    @abstractmethod
    def whole(self) -> Json:
        """What a client that does not stream gets at the end."""


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, wants_logprobs: bool, one_call: bool) -> None:
        super().__init__(wants_logprobs)
        self._one_call = one_call
        self._texts: list[str] = []
        self._entries: list[msgspec.Raw] = []
        self._calls: list[Json] = []

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def chunk(self, event: object, stream: Stream) -> Json | None:
        if self._is_cut:
            return None
        match event:
            case Text(text):
                entries = [encoded(_with_alternatives(entry)) for entry in event.logprobs]
                self._texts.append(text)
                self._entries += entries
                return {"delta": {"content": text}, "logprobs": self._logprobs(entries)}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case ToolCall(name):
                function = {"name": name, "arguments": msgspec.json.encode(event.arguments).decode()}
                self._calls.append({"id": event.id, "type": "function", "function": function})
                if self._is_cut:
                    stream.cancel()
                return {"delta": {"tool_calls": [{"index": len(self._calls) - 1} | self._calls[-1]]}}
        return None

    def closing(self) -> Json:
        return {"delta": {}, "finish_reason": self._finish_reason}

    def whole(self) -> Json:
        text = "".join(self._texts)
        message = {"role": "assistant", "content": text or (None if self._calls else ""), "refusal": None}
        optional = {"reasoning_content": self.reply.reasoning, "tool_calls": self._calls}
        return {
            "message": message | {key: value for key, value in optional.items() if value},
            "logprobs": self._logprobs(self._entries),
            "finish_reason": self._finish_reason,
        }

    @property
    def _is_cut(self) -> bool:
        """Without `parallel_tool_calls`, the reply ends at its first call."""
        return self._one_call and bool(self._calls)

    @property
    def _finish_reason(self) -> str:
        return "tool_calls" if self._is_cut else self.reply.finish_reason

    def _logprobs(self, entries: list[msgspec.Raw]) -> Json | None:
        return {"content": entries, "refusal": None} if self._wants_logprobs else None


class TextChoice(Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, wants_logprobs: bool) -> None:
        super().__init__(wants_logprobs)
        self._columns: dict[str, list[object]] = {
            name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        }
        self._offset = 0
        """Where the next token begins in the text."""

    def chunk(self, event: object, stream: Stream) -> Json | None:
        if not isinstance(event, Text):
            return None
        start = len(self._columns["tokens"])
        for entry in event.logprobs:
            likeliest = encoded(_by_text([*entry.alternatives, entry]))
            row = (_token_text(entry), _finite(entry), likeliest, self._offset)
            for column, cell in zip(self._columns.values(), row, strict=True):
                column.append(cell)
            self._offset += _characters_begun(entry)
        return {"text": event.text, "logprobs": self._logprobs_from(start)}

    def closing(self) -> Json:
        return {"text": "", "finish_reason": self.reply.finish_reason}

    def whole(self) -> Json:
        return self.closing() | {"text": self.reply.text, "logprobs": self._logprobs_from(0)}

    def _logprobs_from(self, start: int) -> Json | None:
        return (
            {name: cells[start:] for name, cells in self._columns.items()} if self._wants_logprobs else None
        )


def _with_alternatives(entry: Logprob) -> Json:
    return _describe(entry) | {"top_logprobs": [_describe(other) for other in entry.alternatives]}


def _describe(entry: Logprob) -> Json:
    return {"token": _token_text(entry), "logprob": _finite(entry), "bytes": list(entry.piece)}


def _by_text(entries: Sequence[Logprob]) -> dict[str, float]:
    return {_token_text(entry): _finite(entry) for entry in entries}


def _characters_begun(entry: Logprob) -> int:
    """A token may hold part of a character, so count the bytes that do not continue one."""
    return sum(not 0x80 <= byte < 0xC0 for byte in entry.piece)


def _token_text(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, _UNLIKELIEST)
