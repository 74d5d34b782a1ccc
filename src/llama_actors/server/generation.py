"""What chat and plain completions share: sampling options, several choices at once, and usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec import Meta

from llama_actors import Done, InvalidConstraint, InvalidOutput, Logprob, Model, Reply, Stream, Text
from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.server.exchange import Exchange
from llama_actors.server.fields import Fields, blaming
from llama_actors.server.refusals import Refusal

Json: TypeAlias = dict[str, Any]
Alternatives: TypeAlias = Annotated[int, Meta(ge=0, le=20)]

MOST_CHOICES = 128
_CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
_CHECKED_BY_THE_LIBRARY = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "stop", "priority", "cache_scope"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "penalty_window"),
    *_CONSTRAINTS,
)
_UNLIKELIEST = -9999.0
"""OpenAI's stand-in for the logarithm of zero, which JSON cannot hold."""


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Order:
    """What a request asks for, in the library's terms."""

    def __init__(self, fields: Fields, prompt_field: str) -> None:
        self.prompt_field = prompt_field
        self.choices_each: int = fields.take("n", Annotated[int, Meta(ge=1, le=MOST_CHOICES)], 1)
        self.streams: bool = fields.take("stream", bool, False)
        self.streams_usage = fields.take("stream_options", _StreamOptions, _StreamOptions()).include_usage
        self.options: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        """The field that each option came from."""
        for name in _CHECKED_BY_THE_LIBRARY:
            self.set(name, fields.take(name))
        self.set("seed", fields.take("seed", int))
        self.set("logit_bias", fields.take("logit_bias", dict[int, float]))
        self.set("repeat_penalty", fields.take("repetition_penalty"), "repetition_penalty")
        fields.ignore("user")

    def set(self, option: str, value: object, field: str | None = None) -> None:
        if value is None:
            return
        field = field or option
        if self.options.setdefault(option, value) != value:
            raise Refusal(f"{field} and {self.origins[option]} disagree; send only one", field=field)
        self.origins[option] = field

    def options_for_each_choice(self) -> list[Any]:
        """With one seed for all, the choices would be the same."""
        seed = self.options.get("seed")
        return [
            self.options if seed is None else self.options | {"seed": seed + number}
            for number in range(self.choices_each)
        ]


class Choice(ABC):
    """Puts one stream's events into the shapes of an endpoint."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    reply: Reply

    def __init__(self, make_stream: Callable[[], Stream]) -> None:
        self.make_stream = make_stream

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


@dataclass(frozen=True)
class Generation:
    model: Model
    order: Order
    choices: Sequence[Choice]
    """Those of one prompt are together."""

    async def answer(self, exchange: Exchange) -> None:
        try:
            await self._answer(exchange)
        except InvalidConstraint as error:
            origins = self.order.origins
            field = next((origins[name] for name in (*_CONSTRAINTS, "tools") if name in origins), None)
            raise Refusal(str(error), field=field, code="invalid_constraint") from None

    async def _answer(self, exchange: Exchange) -> None:
        kind = self.choices[0]
        head = {
            "id": f"{kind.id_prefix}-{exchange.id}",
            "object": kind.chunk_object if self.order.streams else kind.whole_object,
            "created": int(time.time()),
            "model": exchange.model,
        } | ({"usage": None} if self.order.streams_usage else {})

        async def send(index: int, chunk: Json | None) -> None:
            if chunk and self.order.streams:
                await exchange.send_event(head | {"choices": [_numbered(index, chunk)]})

        async with AsyncExitStack() as stack:
            # All are accepted before a byte is sent, so that a refusal can still be a status code.
            streams = await self._enter(stack)
            if self.order.streams:
                async with exchange.events():
                    await self._follow_all(streams, send)
                    if self.order.streams_usage:
                        await exchange.send_event(head | {"choices": [], "usage": self._usage()})
            else:
                await self._follow_all(streams, send)
                choices = [_numbered(index, choice.whole()) for index, choice in enumerate(self.choices)]
                await exchange.respond(head | {"choices": choices, "usage": self._usage()})

    async def _enter(self, stack: AsyncExitStack) -> list[Stream]:
        order = self.order
        words = {"message": order.prompt_field, "messages": order.prompt_field, "tool": "tools"}
        with blaming(order.prompt_field, words | order.origins):
            return [await stack.enter_async_context(choice.make_stream()) for choice in self.choices]

    async def _follow_all(
        self, streams: Sequence[Stream], send: Callable[[int, Json | None], Awaitable[None]]
    ) -> None:
        failures: list[Exception] = []

        async def follow(index: int, choice: Choice, stream: Stream) -> None:
            try:
                await send(index, choice.opening())
                while not isinstance(event := await self._next_event(stream), Done):
                    await send(index, choice.chunk(event, stream))
                choice.reply = event.reply
                await send(index, choice.closing())
            except Exception as error:  # They tend to fail together, and a response has room for one.
                failures.append(error)
                group.cancel_scope.cancel()

        async with open_bare_task_group() as group:
            for index, (choice, stream) in enumerate(zip(self.choices, streams, strict=True)):
                group.start_soon(follow, index, choice, stream)
        if failures:
            raise failures[0]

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
                if not await self.model.detokenize([last.token], special=False):
                    return Text(text, logprobs=tuple(others))
        return event

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        usages = [choice.reply.usage for choice in self.choices]
        prompts = usages[:: self.order.choices_each]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        }


def token_text(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _UNLIKELIEST)


def _numbered(index: int, choice: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | choice
