"""The replies of `/v1/chat/completions`."""

from collections.abc import Callable, Iterable

import msgspec

from llama_actors import Logprob, Reasoning, Stream, Text, ToolCall
from llama_actors.server.choice import Choice, finite, token_text
from llama_actors.server.fields import Json


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, make_stream: Callable[[], Stream], wants_logprobs: bool, one_call: bool) -> None:
        super().__init__(make_stream)
        self._wants_logprobs = wants_logprobs
        self._one_call = one_call
        self._texts: list[Text] = []
        self._calls: list[Json] = []

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def chunk(self, event: object, stream: Stream) -> Json | None:
        if self._is_cut:
            return None
        match event:
            case Text(text):
                self._texts.append(event)
                return {"delta": {"content": text}, "logprobs": self._logprobs([event])}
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
        text = "".join(event.text for event in self._texts)
        message = {"role": "assistant", "content": text or (None if self._calls else ""), "refusal": None}
        optional = {"reasoning_content": self.reply.reasoning, "tool_calls": self._calls}
        return {
            "message": message | {key: value for key, value in optional.items() if value},
            "logprobs": self._logprobs(self._texts),
            "finish_reason": self._finish_reason,
        }

    @property
    def _is_cut(self) -> bool:
        """Without `parallel_tool_calls`, the reply ends at its first call."""
        return self._one_call and bool(self._calls)

    @property
    def _finish_reason(self) -> str:
        return "tool_calls" if self._is_cut else self.reply.finish_reason

    def _logprobs(self, texts: Iterable[Text]) -> Json | None:
        if not self._wants_logprobs:
            return None
        content = [
            _describe(entry) | {"top_logprobs": [_describe(other) for other in entry.alternatives]}
            for text in texts
            for entry in text.logprobs
        ]
        return {"content": content, "refusal": None}


def _describe(entry: Logprob) -> Json:
    return {"token": token_text(entry), "logprob": finite(entry), "bytes": list(entry.piece)}
