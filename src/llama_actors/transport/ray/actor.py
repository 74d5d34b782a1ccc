"""The Ray actor: a host behind a few remote calls. Commands and events cross in MessagePack batches."""

import os
import threading
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from llama_actors.engine.hosting import HostSpec
from llama_actors.engine.protocol import Report
from llama_actors.engine.threads import failure_of
from llama_actors.transport.ray.origin import Origin

Item = TypeVar("Item")


class RemoteHost:
    def __init__(self) -> None:
        os.environ["GGML_NO_BACKTRACE"] = "1"  # Or an abort would first start a debugger.
        self._events: SimpleQueue[tuple[Any, threading.Event | None] | None] = SimpleQueue()
        self._receipts: list[threading.Event] = []

    def introduce(self) -> tuple[str, int, str]:
        """The one call that must mean the same in every release: version, process and node."""
        import ray

        return version("llama-actors"), os.getpid(), ray.get_runtime_context().get_node_id()

    def start(self, spec: HostSpec, origin: Origin) -> str | None:
        """Return what went wrong, if anything."""

        def build() -> None:
            weights = replace(spec.weights, parts=origin.find(spec.weights.parts))
            self._host = replace(spec, weights=weights).build(self._emit)

        commands: Any = spec.commands
        self._decoder = msgpack.Decoder(list[commands])
        return failure_of(build)

    def handle(self, batch: bytes) -> None:
        for command in self._decoder.decode(batch):
            self._host.handle(command)

    def events(self) -> bytes | None:
        """Wait for at least one. `None` means that the host has stopped."""
        while self._receipts:  # This call shows that the answer to the one before has arrived.
            self._receipts.pop().set()
        taken, last = take_all(self._events)
        self._receipts += [receipt for _, receipt in taken if receipt]
        return None if last else msgpack.encode([event for event, _ in taken])

    def stop(self) -> None:
        self._host.stop()
        self._host.join()
        self._events.put(None)

    def _emit(self, event: Any) -> None:
        """An engine waits until the application knows what it is about to run.

        An abort takes the unsent events with it, and the request that caused it would never be blamed.
        """
        receipt = threading.Event() if isinstance(event, Report) and event.admitted else None
        self._events.put((event, receipt))
        if receipt:
            receipt.wait()


def take_all(queue: SimpleQueue[Item | None]) -> tuple[list[Item], bool]:
    """Wait for an item. Return all that there are, and whether a `None` says that they are the last."""
    items = [queue.get()]
    items += [queue.get() for _ in range(queue.qsize())]
    return [item for item in items if item is not None], None in items
