"""Who is let in, and how much they may make the server hold."""

import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager

import anyio
from starlette.requests import Request

from llama_actors import Embedder, Model, Overloaded
from llama_actors.server.bodies import Json, decode_json
from llama_actors.server.exchange import PATIENCE_SECONDS, SLICE_BYTES
from llama_actors.server.refusals import Refusal

SPARE_BODY_BYTES = 64 << 20
"""The bodies of all requests in flight may come to this, besides one of the largest size."""


class ClientLimits:
    def __init__(self, api_key: str | None, max_queue: int, max_body_bytes: int) -> None:
        self._api_key = api_key
        self._max_queue = max_queue
        self._max_body_bytes = max_body_bytes
        self._held_bytes = 0
        self._taken = Counter[Model | Embedder]()

    def check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._api_key.encode()):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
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
                        if size % SLICE_BYTES + len(chunk) >= SLICE_BYTES:
                            patience.deadline = anyio.current_time() + PATIENCE_SECONDS
                        size += len(chunk)
                        self._held_bytes += len(chunk)
                        self._check_size(size)
                        if self._held_bytes > self._max_body_bytes + SPARE_BODY_BYTES:
                            raise Overloaded("the server holds too many large requests")
                        body += chunk
            if patience.cancelled_caught:
                message = f"less than {SLICE_BYTES:,} bytes of the body came in {PATIENCE_SECONDS} seconds"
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

    @contextmanager
    def places(self, model: Model | Embedder, count: int = 1) -> Iterator[None]:
        if self._taken[model] + count > self.capacity(model):
            raise Overloaded(f"the model is busy and its queue is full (max_queue={self._max_queue})")
        self._taken[model] += count
        try:
            yield
        finally:
            self._taken -= Counter({model: count})  # Unlike an assignment, this forgets an idle model.

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            message = f"the body is larger than the limit of {self._max_body_bytes:,} bytes"
            raise Refusal(message, status=413, code="request_too_large")
