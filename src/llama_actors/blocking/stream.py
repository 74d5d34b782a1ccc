"""A reply, as it is written."""

from concurrent.futures import Future
from typing import Any, Self

import llama_actors
from llama_actors.blocking.lifetime import Lifetime
from llama_actors.replies import Event


class Stream:
    """Gives events and then `Done`, or raises. Leaving its `with` block cancels it.

    One thread reads it, and any may cancel it. Ctrl-C during a read cancels it too.
    """

    def __init__(self, stream: llama_actors.Stream, model: Lifetime[Any]) -> None:
        self._stream = stream
        self._model = model
        self._read: Future[Event | None] | None = None

    def cancel(self) -> None:
        """Stop generating. `Done` still follows, with the text so far. Calling it again does nothing."""
        self._model._loop.soon(self._stream.cancel)

    def accepted(self) -> None:
        """Wait until the request is queued at the model, or raise its refusal."""
        self._model._loop.wait(self._stream.accepted)

    def __enter__(self) -> Self:
        self._model._loop.wait(self._stream.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        # An interrupted read is kept for the next try, since it may already hold an event.
        stream = self._stream
        read = self._read = self._read or self._model._loop.submit(lambda: anext(stream, None))
        try:
            read.exception()
        except BaseException:
            self.cancel()
            raise
        self._read = None
        if (event := read.result()) is None:
            raise StopIteration
        return event
