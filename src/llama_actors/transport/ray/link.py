"""The application's end of a Ray actor."""

import atexit
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any

from msgspec import msgpack

from llama_actors.actors.tasks import in_thread
from llama_actors.engine.hosting import HostSpec
from llama_actors.engine.threads import start_thread
from llama_actors.transport.inbox import Inbox
from llama_actors.transport.link import EXIT_SECONDS, HostLost, Link
from llama_actors.transport.ray.actor import RemoteHost, take_all
from llama_actors.transport.ray.options import Ray, actor_options
from llama_actors.transport.ray.origin import Origin

_GLANCE_SECONDS = 0.2
"""Ray's waits cannot be interrupted, so they are made this short."""

_joining = threading.Lock()


class RayLink(Link):
    """Any call to Ray may block, so one thread brings events, and another takes commands.

    Each has one call in flight. That keeps the order, which Ray does not promise of concurrent calls, and
    whatever gathers during one round trip goes together in the next.
    """

    def __init__(self, spec: HostSpec, request: Ray, origin: Origin) -> None:
        self._spec, self._request, self._origin = spec, request, origin
        self._inbox = Inbox()
        self._outbox: SimpleQueue[object] = SimpleQueue()
        self._placed = threading.Event()
        self._abandoned = False
        self._loss: HostLost | None = None
        self._thread = start_thread("ray-events", self._main)

    async def open(self) -> None:
        await in_thread(self._placed.wait)
        if self._loss:
            raise self._loss

    def send(self, command: object) -> None:
        self._outbox.put(command)

    async def receive(self) -> list[Any]:
        events = await self._inbox.take()
        if self._loss:
            raise self._loss
        return events

    async def close(self, *, kill: bool) -> None:
        await in_thread(lambda: self._leave(EXIT_SECONDS if self._placed.is_set() and not kill else 0))

    def _leave(self, patience_seconds: float) -> None:
        self._outbox.put(None)
        self._thread.join(patience_seconds)
        self._abandoned = True
        self._thread.join(EXIT_SECONDS)
        self._inbox.close()

    def _main(self) -> None:
        with self._reporting_loss():
            self._ray = ray = _join_cluster()
            atexit.register(self._leave, 0)  # After Ray's own hook, so that it runs before.
            try:
                actor = ray.remote(RemoteHost).options(**actor_options(self._request)).remote()
                try:
                    self._start(actor)
                    self._bring_events(actor)
                finally:
                    if ray.is_initialized():  # If not, any call would start a cluster of its own.
                        ray.kill(actor)
            finally:
                atexit.unregister(self._leave)

    def _start(self, actor: Any) -> None:
        request = self._request
        patience_seconds = math.inf if self._spec.weights.restarted else request.placement_seconds
        try:
            theirs, self.pid, self.node = self._result(actor.introduce.remote(), patience_seconds)
        except TimeoutError:
            raise HostLost(
                f"Ray found no room for a replica with cpus={request.cpus:g} and gpus={request.gpus:g} in "
                f"{patience_seconds:g} s; see `ray status`, or raise placement_seconds"
            ) from None
        if theirs != (ours := version("llama-actors")):
            raise HostLost(f"Ray node {self.node} has llama-actors {theirs}, and this program has {ours}")
        if failure := self._result(actor.start.remote(self._spec, self._origin)):
            raise HostLost(f"on Ray node {self.node}: {failure}")
        self._placed.set()

    def _bring_events(self, actor: Any) -> None:
        events: Any = self._spec.events
        decoder = msgpack.Decoder(list[events])
        sender = start_thread("ray-commands", lambda: self._take_commands(actor))
        with self._reporting_loss():
            while batch := self._result(actor.events.remote()):
                self._inbox.put(*decoder.decode(batch))
        self._abandoned = True
        self._outbox.put(None)
        sender.join()

    def _take_commands(self, actor: Any) -> None:
        with self._reporting_loss():
            while not self._abandoned and (commands := take_all(self._outbox)):
                self._result(actor.handle.remote(msgpack.encode(commands)))
            if not self._abandoned:
                self._result(actor.stop.remote())

    def _result(self, call: Any, patience_seconds: float = math.inf) -> Any:
        deadline = time.monotonic() + patience_seconds
        while not self._abandoned and self._ray.is_initialized():
            try:
                return self._ray.get(call, timeout=_GLANCE_SECONDS)
            except self._ray.exceptions.GetTimeoutError:
                if time.monotonic() > deadline:
                    raise
        raise HostLost("the connection to Ray was closed")

    @contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._loss = self._loss or HostLost(str(error) or repr(error))
            self._placed.set()
            self._inbox.put(self._loss)


def _join_cluster() -> Any:
    """Use the application's own connection to Ray, or else connect to the cluster that is running."""
    try:
        import ray
    except ImportError:
        raise HostLost("isolation=Ray(...) needs Ray; install this package with its extra `ray`") from None
    with _joining:
        if not ray.is_initialized():
            ray.init(address="auto")
    return ray
