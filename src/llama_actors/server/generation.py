"""From a protocol's body to the library's streams, and from their events to that protocol's writers."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from llama_actors import (
    ContextOverflow,
    Done,
    Event,
    InvalidConstraint,
    InvalidOutput,
    Logprob,
    Model,
    Reply,
    Stream,
    Text,
    ToolCall,
)
from llama_actors.actors.tasks import run_together
from llama_actors.generation.options import RANDOM_SEED
from llama_actors.replies import FinishReason, Part
from llama_actors.server.bodies import GenerationBody
from llama_actors.server.exchange import Exchange
from llama_actors.server.refusals import Json, Refusal, blaming
from llama_actors.server.service import Service

OpenStream: TypeAlias = Callable[..., Stream]

_CONSTRAINTS = ("json_schema", "regex", "grammar", "choices", "tools")
"""The options that can make a constraint."""
_UNLIKELIEST = -9999.0
"""OpenAI's stand-in for the logarithm of zero, which JSON cannot hold."""


class Writer(ABC):
    """Puts one reply into a protocol's shapes. Each method returns the events for a client that streams."""

    reply: Reply
    """Set before `end`."""
    stops_at_call = False
    """Whether the first tool call ends the reply, for a client that wants no parallel ones."""
    cut: FinishReason | None = None
    """Once it is set, the reply has ended for this reason, and no more is added."""

    def begin(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def add(self, part: Part) -> Iterable[Json]: ...

    def end(self) -> Iterable[Json]:
        return ()

    def fail(self, refusal: Refusal, error: Json) -> Iterable[Json]:
        return [error]


class Generation:
    """One HTTP request's call to a model."""

    def __init__(self, service: Service, exchange: Exchange, model: Model, body: GenerationBody) -> None:
        self._limits = service.limits
        self._exchange = exchange
        self._model = model
        self._body = body
        self._given = body.options(model.info)
        self.options = {given.option: given.value for given in self._given.values()}

    @asynccontextmanager
    async def writing(
        self, open_stream: OpenStream, prompts: Sequence[Any], writers: Sequence[Writer]
    ) -> AsyncIterator[None]:
        """The block runs once every reply has ended, to send the last events or the whole response.

        The writers of one prompt are together. All are accepted before a byte is sent, so that a refusal
        can still be a status code.
        """
        exchange, per_prompt = self._exchange, len(writers) // len(prompts)
        capacity = self._limits.capacity(self._model)
        if len(writers) > capacity:  # A 429 would invite endless tries.
            message = f"{len(writers)} choices exceed the slots and the queue ({capacity})"
            raise Refusal(message, field="n" if per_prompt > 1 else "prompt")
        async with AsyncExitStack() as stack:
            stack.enter_context(self._limits.places(self._model, len(writers)))
            with self.blaming(open_stream):
                streams = [
                    await stack.enter_async_context(open_stream(prompt, **self._options_of(number)))
                    for prompt in prompts
                    for number in range(per_prompt)
                ]
            if self._body.stream:
                await stack.enter_async_context(exchange.events(partial(_failure, exchange, writers[0])))
            with self._blaming_constraint():
                await run_together(partial(self._write, *pair) for pair in zip(writers, streams, strict=True))
            exchange.slowest = max(
                (writer.reply for writer in writers), key=lambda reply: reply.timings.total_seconds
            )
            yield

    async def count_tokens(self, messages: Any) -> int:
        with self.blaming(self._model.stream):
            return await self._model.count_tokens(messages, **self.options)

    async def check(self, messages: Any) -> None:
        """Refuse now what would fail later, for a request that no client waits for."""
        count, size = await self.count_tokens(messages), self._model.info.context_size
        with blaming(self._body.prompt_field):
            if count >= size:
                raise ContextOverflow(count, size)

    @contextmanager
    def blaming(self, open_stream: OpenStream) -> Iterator[None]:
        """Refuse the request for the field that the library objects to inside the block."""
        with blaming(self._body.prompt_field), self._blaming_constraint():
            try:
                yield
            except (ValueError, TypeError):
                # The library names a bad option only in its message, so this adds options until it objects.
                # Making a stream checks its arguments, and starts nothing.
                options = {}
                for option, value, field in self._given.values():
                    options[option] = value
                    with blaming(field):
                        open_stream("a valid prompt", **options)
                raise

    @contextmanager
    def _blaming_constraint(self) -> Iterator[None]:
        try:
            yield
        except InvalidConstraint as error:
            field = next((self._given[name].field for name in _CONSTRAINTS if name in self._given), None)
            raise Refusal(str(error), field=field, code="invalid_constraint") from None

    def _options_of(self, choice: int) -> dict[str, Any]:
        """With one seed for all, the choices would be the same."""
        seed = self.options.get("seed", RANDOM_SEED)
        return self.options if seed == RANDOM_SEED else self.options | {"seed": (seed + choice) % 2**64}

    async def _write(self, writer: Writer, stream: Stream) -> None:
        async def cancel() -> None:
            stream.cancel()

        send = self._exchange.send_events
        await send(writer.begin())
        if self._body.n_predict == 0:
            writer.cut = "length"
        await follow(self._model, stream, writer, send, cancel)
        if self._body.n_predict == 0:
            writer.reply = replace(writer.reply, text="", reasoning="")
        await send(writer.end())


async def follow(
    model: Model,
    events: AsyncIterator[Event],
    writer: Writer,
    send: Callable[[Iterable[Json]], Awaitable[None]],
    cancel: Callable[[], Awaitable[None]],
) -> None:
    """Give a writer the parts of a reply, and then the reply."""
    while not isinstance(event := await _next_event(model, events), Done):
        if not writer.cut:
            await send(writer.add(event))
            if isinstance(event, ToolCall) and writer.stops_at_call:
                writer.cut = "tool_calls"
            if writer.cut:
                await cancel()
    writer.reply = replace(event.reply, finish_reason=writer.cut or event.reply.finish_reason)


async def _next_event(model: Model, events: AsyncIterator[Event]) -> Event:
    try:
        event = await anext(events)
    except InvalidOutput as error:
        # In every protocol, constrained output that is cut short is a reply like any other.
        if error.reply and (error.reply.finish_reason == "length" or error.reply.stop_string):
            return Done(error.reply)
        raise
    match event:
        # The end token can arrive with the last of the text, and OpenAI does not list it.
        case Text(text, logprobs=[*others, last]) if not text.encode().endswith(last.piece):
            if not await model.detokenize([last.token], special=False):
                return Text(text, logprobs=tuple(others))
    return event


def _failure(exchange: Exchange, writer: Writer, refusal: Refusal) -> Iterable[Json]:
    return writer.fail(refusal, exchange.error_for(refusal))


def with_alternatives(entry: Logprob) -> Json:
    """As OpenAI's chat and responses both have it."""
    return _describe(entry) | {"top_logprobs": [_describe(other) for other in entry.alternatives]}


def _describe(entry: Logprob) -> Json:
    return {"token": token_text(entry), "logprob": finite(entry), "bytes": list(entry.piece)}


def token_text(entry: Logprob) -> str:
    return entry.piece.decode(errors="backslashreplace")


def finite(entry: Logprob) -> float:
    return max(entry.logprob, _UNLIKELIEST)
