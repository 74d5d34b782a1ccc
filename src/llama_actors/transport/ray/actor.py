"""The Ray actor: a host behind a few remote calls. Commands and events cross in MessagePack batches."""

import os
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from llama_actors.engine.hosting import HostSpec
from llama_actors.engine.threads import failure_of
from llama_actors.transport.ray.origin import Origin


class RemoteHost:
    def __init__(self) -> None:
        os.environ["GGML_NO_BACKTRACE"] = "1"  # Or an abort would first start a debugger.
        self._events: SimpleQueue[Any] = SimpleQueue()

    def introduce(self) -> tuple[str, int, str]:
        """The one call that must mean the same in every release: version, process and node."""
        import ray

        return version("llama-actors"), os.getpid(), ray.get_runtime_context().get_node_id()

    def start(self, spec: HostSpec, origin: Origin) -> str | None:
        """Return what went wrong, if anything."""

        def build() -> None:
            weights = replace(spec.weights, parts=origin.find(spec.weights.parts))
            self._host = replace(spec, weights=weights).build(self._events.put)

        commands: Any = spec.commands
        self._decoder = msgpack.Decoder(list[commands])
        return failure_of(build)

    def handle(self, batch: bytes) -> None:
        for command in self._decoder.decode(batch):
            self._host.handle(command)

    def events(self) -> bytes | None:
        """Wait for at least one. `None` means that the host has stopped."""
        events = take_all(self._events)
        return None if events is None else msgpack.encode(events)

    def stop(self) -> None:
        self._host.stop()
        self._host.join()
        self._events.put(None)


def take_all(queue: SimpleQueue[Any]) -> list[Any] | None:
    """Wait for an item, and take all that there are. A `None` among them is the end."""
    items = [queue.get()]
    items += [queue.get() for _ in range(queue.qsize())]
    return None if None in items else items
