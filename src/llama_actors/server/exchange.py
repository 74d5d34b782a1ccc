"""One HTTP request and its response, over ASGI, and the limits on what clients may make the server hold."""

import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, contextmanager

import anyio
import msgspec
from anyio.abc import TaskGroup
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send
from structlog.contextvars import get_contextvars

from llama_actors import Embedder, Model, Overloaded, Reply
from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.generation.observing import rounded
from llama_actors.server.bodies import decode_json
from llama_actors.server.refusals import ANTHROPIC, OPENAI, Dialect, Json, Refusal

PATIENCE_SECONDS = 60
"""How long a client may take to send its headers, or to send or read one slice of a body."""
HEARTBEAT_SECONDS = 15
"""Proxies drop a quiet connection, and a queue or a long prompt can be quiet for minutes."""
SPARE_BODY_BYTES = 64 << 20
"""The bodies of all requests in flight may come to this, besides one of the largest size."""
_SLICE_BYTES = 1 << 16
_REQUEST_ID = re.compile(r"[\w.:/+=@|-]{1,128}", re.ASCII)
"""An id goes into headers and log lines, so a client's is used only if it is plain."""


class Exchange:
    tasks: TaskGroup
    """For work that goes on after the response has ended."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, dialect: Dialect | None) -> None:
        """On a route that protocols share, the client's headers tell its dialect."""
        self.request = Request(scope, receive)
        self.dialect = dialect or (ANTHROPIC if "anthropic-version" in self.request.headers else OPENAI)
        self.id = secrets.token_hex(12)
        given = self.request.headers.get("x-request-id", ""), str(get_contextvars().get("request_id") or "")
        self.request_id = next(filter(_REQUEST_ID.fullmatch, given), self.id)
        """Unlike `id`, it may be the client's or the outer application's, and so need not be unique."""
        self.model = ""
        """The served name of the model that it went to."""
        self.status = 499
        """How it ended. Until it has, this is nginx's code for a client that left."""
        self.load_seconds = 0.0
        self.slowest: Reply | None = None
        """The one of its replies that took longest, whose timings stand for the whole request."""
        self._send = send
        self._sending = anyio.Lock(fast_acquire=True)
        self._has_started = False
        self._failure_events: Callable[[Refusal], Iterable[Json]] | None = None
        """Set while it streams."""

    @property
    def timings(self) -> Json:
        assert self.slowest
        return self.timings_of(self.slowest)

    def timings_of(self, reply: Reply) -> Json:
        """Ours, and then llama-server's, which is what front ends expect to find under this name."""
        usage, timings = reply.usage, reply.timings
        figures: Json = self.phases_of(reply) | {"cache_n": usage.cached_tokens}
        for name, tokens, seconds in (
            ("prompt", usage.prompt_tokens - usage.cached_tokens, timings.prompt_seconds),
            ("predicted", usage.completion_tokens, timings.generation_seconds),
        ):
            figures[f"{name}_n"], figures[f"{name}_ms"] = tokens, round(1000 * seconds, 1)
            figures[f"{name}_per_token_ms"] = round(1000 * seconds / tokens, 2) if tokens else 0
            figures[f"{name}_per_second"] = round(tokens / seconds, 2) if seconds else 0
        return figures

    def phases_of(self, reply: Reply) -> dict[str, float]:
        total = {"total_seconds": round(self.load_seconds + reply.timings.total_seconds, 4)}
        return {"load_seconds": round(self.load_seconds, 4)} | rounded(reply.timings) | total

    @asynccontextmanager
    async def while_connected(self) -> AsyncIterator[None]:
        """Cancel the block if the client leaves. The body must have been read."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with open_bare_task_group() as group:
            group.start_soon(watch)
            yield
            group.cancel_scope.cancel()

    async def respond(self, body: object, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        await self.respond_with(msgspec.json.encode(body), "application/json", status, headers)

    async def respond_with(
        self, content: bytes, media_type: str, status: int = 200, headers: Mapping[str, str] = {}
    ) -> None:
        await self._start(
            status, {"content-type": media_type, "content-length": str(len(content)), **headers}
        )
        # In slices, or the ASGI server would buffer all of it for a client that does not read.
        starts = range(0, len(content), _SLICE_BYTES)
        for start in starts[:-1]:
            await self._write(content[start : start + _SLICE_BYTES])
        await self._end(content[starts[-1] :], status)

    @asynccontextmanager
    async def events(
        self, on_failure: Callable[[Refusal], Iterable[Json]] | None = None
    ) -> AsyncIterator[None]:
        """Open a stream of server-sent events. If the block raises, `refuse` ends it, with these events."""

        async def beat() -> None:
            while True:
                await anyio.sleep(HEARTBEAT_SECONDS)
                await self._write(b": waiting\n\n")

        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._start(200, {"content-type": "text/event-stream", **headers})
        self._failure_events = on_failure or (lambda refusal: [self.error_for(refusal)])
        async with open_bare_task_group() as group:
            group.start_soon(beat)
            yield
            group.cancel_scope.cancel()
        await self._end(self.dialect.last_event, 200)

    async def send_events(self, events: Iterable[Json]) -> None:
        """It does nothing unless the response is a stream."""
        if self._failure_events and (content := self._framed(events)):
            # A timer for each token is costly. If this stalls, the next heartbeat times out behind it.
            await self._deliver({"type": "http.response.body", "body": content, "more_body": True})

    def error_for(self, refusal: Refusal) -> Json:
        return self.dialect.error(refusal, self.request_id)

    async def refuse(self, refusal: Refusal) -> None:
        if self._failure_events:
            await self._end(self._framed(self._failure_events(refusal)), refusal.status)
        elif not self._has_started:
            await self.respond(self.error_for(refusal), refusal.status, refusal.headers)

    def _framed(self, events: Iterable[Json]) -> bytes:
        return b"".join(_event(event, self.dialect.names_events) for event in events)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        names = ["x-request-id", "request-id"] if self.dialect is ANTHROPIC else ["x-request-id"]
        headers = {**headers, **dict.fromkeys(names, self.request_id)}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._has_started = True
        await self._deliver_in_time({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, content: bytes) -> None:
        await self._deliver_in_time({"type": "http.response.body", "body": content, "more_body": True})

    async def _end(self, content: bytes, status: int) -> None:
        await self._deliver_in_time({"type": "http.response.body", "body": content})
        self.status, self._failure_events = status, None

    async def _deliver_in_time(self, message: Message) -> None:
        with anyio.move_on_after(PATIENCE_SECONDS):
            return await self._deliver(message)
        raise ClientDisconnect

    async def _deliver(self, message: Message) -> None:
        try:
            async with self._sending:
                await self._send(message)
        except OSError:  # This is how servers of ASGI 2.4 report a closed connection.
            raise ClientDisconnect from None


def encoded(value: object) -> msgspec.Raw:
    """A part of a response, as JSON already.

    That is smaller than Python's objects, and encoding a large response all at once would stall the loop.
    """
    return msgspec.Raw(msgspec.json.encode(value))


def _event(body: Json, is_named: bool) -> bytes:
    # JSON allows these three bare, but clients that split lines as Python does would break there.
    line = msgspec.json.encode(body)
    for separator in "\x85\u2028\u2029":
        line = line.replace(separator.encode(), b"\\u%04x" % ord(separator))
    name = b"event: %b\n" % body["type"].encode() if is_named else b""
    return b"%bdata: %b\n\n" % (name, line)


class ClientLimits:
    def __init__(self, api_key: str | None, max_queue: int, max_body_bytes: int) -> None:
        self._api_key = api_key
        self._max_queue = max_queue
        self._max_body_bytes = max_body_bytes
        self._held_bytes = 0
        self._taken = Counter[Hashable]()

    def check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        keys = request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""
        if not any(secrets.compare_digest(key.encode(), self._api_key.encode()) for key in keys):
            message = "the API key is missing or wrong; send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise Refusal(message, status=401, code="invalid_api_key")

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Json]:
        """Read the body, which counts as held until the block ends."""
        if (declared := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(declared))
        body, size = bytearray(), 0
        try:
            with anyio.move_on_after(PATIENCE_SECONDS) as patience:
                async with aclosing(request.stream()) as chunks:
                    async for chunk in chunks:
                        # Only a whole slice earns more time, or a trickle could hold its bytes for ever.
                        if size % _SLICE_BYTES + len(chunk) >= _SLICE_BYTES:
                            patience.deadline = anyio.current_time() + PATIENCE_SECONDS
                        size += len(chunk)
                        self._held_bytes += len(chunk)
                        self._check_size(size)
                        if self._held_bytes > self._max_body_bytes + SPARE_BODY_BYTES:
                            raise Overloaded("the server holds too many large requests")
                        body += chunk
            if patience.cancelled_caught:
                message = f"less than {_SLICE_BYTES:,} bytes of the body came in {PATIENCE_SECONDS} seconds"
                raise Refusal(message, status=408)
            given = decode_json(body)
            del body
            yield given
        finally:
            self._held_bytes -= size

    def capacity(self, model: Model | Embedder) -> int:
        """Each model has a queue of its own, so a flood at one leaves the others open."""
        at_once = model.info.slots if isinstance(model, Model) else model.info.workers
        return self._max_queue + at_once * model.info.replicas

    def places(self, model: Model | Embedder, count: int = 1) -> AbstractContextManager[None]:
        return self._taking(model, count, self.capacity(model))

    def waiting_for(self, name: str) -> AbstractContextManager[None]:
        """A place among the requests for a model that is not loaded yet."""
        return self._taking(name, 1, self._max_queue + 1)

    @contextmanager
    def _taking(self, queue: Hashable, count: int, capacity: int) -> Iterator[None]:
        if self._taken[queue] + count > capacity:
            raise Overloaded(f"the model is busy and its queue is full (max_queue={self._max_queue})")
        self._taken[queue] += count
        try:
            yield
        finally:
            self._taken -= Counter({queue: count})  # Unlike an assignment, this forgets an idle model.

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"the body is larger than the limit of {self._max_body_bytes:,} bytes"
            raise Refusal(message, status=413, code="request_too_large")
