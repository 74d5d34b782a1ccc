"""Answers a chat or a plain completion: several choices at once, whole or as events, and their usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import ClassVar

import msgspec

from llama_actors import (
    Done,
    InvalidConstraint,
    InvalidOutput,
    Logprob,
    Model,
    Reasoning,
    Reply,
    Stream,
    Text,
    ToolCall,
)
from llama_actors.actors.tasks import run_together
from llama_actors.server.bodies import ChatBody, GenerationBody, Json, Refusal, blaming
from llama_actors.server.exchange import Exchange, encoded

_CONSTRAINTS = ("json_schema", "regex", "grammar", "choices", "tools")
"""The options that can make a constraint."""
_UNLIKELIEST = -9999.0
"""OpenAI's stand-in for the logarithm of zero, which JSON cannot hold."""


class Choice(ABC):
    """Puts one stream's events into the shapes of a route."""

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


class Completion:
    def __init__(self, model: Model, body: GenerationBody) -> None:
        self._model = model
        self._body = body
        self._settings = body.settings(model.info.chat_template or "")
        self._open_stream: Callable[..., Stream] = (
            model.stream if isinstance(body, ChatBody) else model.stream_complete
        )
        wants_logprobs = "logprobs" in self._settings
        self.choices: list[Choice] = [
            ChatChoice(wants_logprobs, one_call=not body.parallel_tool_calls)
            if isinstance(body, ChatBody)
            else TextChoice(wants_logprobs)
            for _ in range(len(body.prompts()) * body.n)
        ]
        """Those of one prompt are together."""

    async def answer(self, exchange: Exchange) -> None:
        try:
            await self._answer(exchange)
        except InvalidConstraint as error:
            field = next(
                (self._settings[name].field for name in _CONSTRAINTS if name in self._settings), None
            )
            raise Refusal(str(error), field=field, code="invalid_constraint") from None

    async def _answer(self, exchange: Exchange) -> None:
        kind = self.choices[0]
        head = {
            "id": f"{kind.id_prefix}-{exchange.id}",
            "object": kind.chunk_object if self._body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": exchange.model,
        } | ({"usage": None} if self._body.stream_options.include_usage else {})

        async def send(index: int, chunk: Json | None) -> None:
            if chunk and self._body.stream:
                await exchange.send_event(head | {"choices": [_numbered(index, chunk)]})

        async with AsyncExitStack() as stack:
            # All are accepted before a byte is sent, so that a refusal can still be a status code.
            streams = await self._enter(stack)
            if self._body.stream:
                async with exchange.events():
                    await self._follow_all(streams, send)
                    if self._body.stream_options.include_usage:
                        await exchange.send_event(head | {"choices": [], "usage": self._usage()})
            else:
                await self._follow_all(streams, send)
                choices = [_numbered(index, choice.whole()) for index, choice in enumerate(self.choices)]
                await exchange.respond(head | {"choices": choices, "usage": self._usage()})

    async def _enter(self, stack: AsyncExitStack) -> list[Stream]:
        options = {setting.option: setting.value for setting in self._settings.values()}
        streams = []
        with blaming(self._body.prompt_field):
            for prompt in self._body.prompts():
                for number in range(self._body.n):
                    if self._body.seed is not None:  # With one seed for all, the choices would be the same.
                        options["seed"] = self._body.seed + number
                    try:
                        stream = self._open_stream(prompt, **options)
                    except (ValueError, TypeError):
                        self._refuse_first_bad_option()
                        raise
                    streams.append(await stack.enter_async_context(stream))
        return streams

    def _refuse_first_bad_option(self) -> None:
        """The library names a bad option only in its message, so this adds options until it objects.

        Making a stream checks its arguments, and starts nothing.
        """
        options = {}
        for option, value, field in self._settings.values():
            options[option] = value
            with blaming(field):
                self._open_stream("a valid prompt", **options)

    async def _follow_all(
        self, streams: Sequence[Stream], send: Callable[[int, Json | None], Awaitable[None]]
    ) -> None:
        async def follow(index: int, choice: Choice, stream: Stream) -> None:
            await send(index, choice.opening())
            while not isinstance(event := await self._next_event(stream), Done):
                await send(index, choice.chunk(event, stream))
            choice.reply = event.reply
            await send(index, choice.closing())

        pairs = enumerate(zip(self.choices, streams, strict=True))
        await run_together(partial(follow, index, choice, stream) for index, (choice, stream) in pairs)

    async def _next_event(self, stream: Stream) -> object:
        try:
            event = await anext(stream)
        except InvalidOutput as error:
            # To OpenAI, constrained output that is cut short is a reply like any other.
            if error.reply and error.reply.finish_reason == "length":
                return Done(error.reply)
            raise
        match event:
            # The end token can arrive with the last of the text, and OpenAI does not list it.
            case Text(text, logprobs=[*others, last]) if not text.encode().endswith(last.piece):
                if not await self._model.detokenize([last.token], special=False):
                    return Text(text, logprobs=tuple(others))
        return event

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        usages = [choice.reply.usage for choice in self.choices]
        prompts = usages[:: self._body.n]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        }


def _numbered(index: int, choice: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | choice
