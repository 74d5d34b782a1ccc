"""A host in an actor on a Ray cluster, and the link to it. Ray is imported only when one is started."""

import atexit
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from importlib.metadata import version
from itertools import takewhile
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from llama_actors.actors.tasks import in_thread
from llama_actors.encoding import as_builtin
from llama_actors.engine.protocol import HostSpec, Report
from llama_actors.engine.threads import failure_and_traceback, start_thread
from llama_actors.hosting.files import Origin
from llama_actors.hosting.link import EXIT_SECONDS, EXIT_SILENCE_SECONDS, HostLost, Inbox, Link, stop_host
from llama_actors.hosting.options import Ray, actor_options

_POLL_SECONDS = 0.2
"""How often a wait looks whether the link, or Ray, has been closed. Ray does not say."""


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
        """What came before a loss is delivered first, since it says what the host was doing."""
        arrivals = await self._inbox.take()
        events = list(takewhile(lambda arrival: not isinstance(arrival, HostLost), arrivals))
        if not events:
            raise arrivals[0]
        if len(events) < len(arrivals):
            self._inbox.put(self._loss)
        return events

    async def close(self, *, kill: bool) -> None:
        await in_thread(lambda: self._leave(EXIT_SECONDS if self._placed.is_set() and not kill else 0))

    def _leave(self, patience_seconds: float) -> None:
        self._outbox.put(None)
        self._heard_at = asked_at = time.monotonic()
        while self._thread.is_alive() and time.monotonic() < min(
            asked_at + patience_seconds, self._heard_at + EXIT_SILENCE_SECONDS
        ):
            self._thread.join(_POLL_SECONDS)
        self._abandoned = True
        self._thread.join(EXIT_SECONDS)

    def _main(self) -> None:
        with self._reporting_loss():
            self._ray = ray = import_ray()
            if not self._spec.weights.restarted:  # A restart must not undo the application's ray.shutdown().
                join_cluster(ray)
            self._check_connected()
            atexit.register(self._leave, 0)  # After Ray's own hook, so that it runs before.
            try:
                actor = ray.remote(RemoteHost).options(**actor_options(self._request)).remote()
                try:
                    self._start(actor)
                    self._bring_events(actor)
                finally:
                    if ray.is_initialized():
                        ray.kill(actor)
            finally:
                atexit.unregister(self._leave)

    def _start(self, actor: Any) -> None:
        request = self._request
        patience_seconds = math.inf if self._spec.weights.restarted else request.placement_seconds
        try:
            theirs, self.pid, self.node = self._call(actor.introduce, patience_seconds=patience_seconds)
        except TimeoutError:
            raise HostLost(
                f"Ray found no room for a replica with cpus={request.cpus:g} and gpus={request.gpus:g} in "
                f"{patience_seconds:g} s; see `ray status`, or raise placement_seconds"
            ) from None
        if theirs != (ours := version("llama-actors")):
            raise HostLost(f"Ray node {self.node} has llama-actors {theirs}, and this program has {ours}")
        failure, traceback = self._call(actor.start, self._spec, self._origin)
        if failure:
            raise HostLost(f"on Ray node {self.node}: {failure}", traceback)
        self._placed.set()

    def _bring_events(self, actor: Any) -> None:
        events: Any = self._spec.events
        decoder = msgpack.Decoder(list[events])
        sender = start_thread("ray-commands", lambda: self._take_commands(actor))
        with self._reporting_loss():
            while batch := self._call(actor.events):
                self._heard_at = time.monotonic()
                self._inbox.put(*decoder.decode(batch))
        self._abandoned = True
        self._outbox.put(None)
        sender.join()

    def _take_commands(self, actor: Any) -> None:
        with self._reporting_loss():
            last = False
            while not last:
                commands, last = take_all(self._outbox)
                self._call(actor.handle, msgpack.encode(commands, enc_hook=as_builtin))
            self._call(actor.stop)

    def _call(self, method: Any, *arguments: object, patience_seconds: float = math.inf) -> Any:
        deadline = time.monotonic() + patience_seconds
        self._check_connected()
        # Not `ray.get`: if a thread is inside that during `ray.shutdown()`, Ray ends the process.
        answer = method.remote(*arguments).future()
        while not wait([answer], _POLL_SECONDS).done:
            self._check_connected()
            if time.monotonic() > deadline:
                raise TimeoutError
        return answer.result()

    def _check_connected(self) -> None:
        """It goes before every call to Ray, which would start a cluster of its own if it had none."""
        if self._abandoned or not self._ray.is_initialized():
            raise HostLost("the connection to Ray was closed")

    @contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._loss = self._loss or HostLost(str(error) or repr(error), getattr(error, "traceback", ""))
            self._placed.set()
            self._inbox.put(self._loss)


_ANSWER_SECONDS = 5
_REMEDY = "start one with `ray start --head`, or name one in RAY_ADDRESS or to ray.init"

_joining = threading.Lock()


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise HostLost("isolation=Ray(...) needs Ray; install this package with its extra `ray`") from None
    return ray


def join_cluster(ray: Any) -> None:
    """Keep the application's own connection, or else connect to the cluster that is running."""
    with _joining:
        if not ray.is_initialized():
            ray.init(address=_live_address(ray))


def _live_address(ray: Any) -> str:
    """Left to itself, Ray starts a cluster where there is none, and waits long for a dead one."""
    try:
        # What `ray.init(address="auto")` would choose. Ray has no public way to ask.
        address: str = ray._private.services.get_ray_address_from_environment("auto", None)
    except ConnectionError:
        raise HostLost(f"there is no Ray cluster to join; {_REMEDY}") from None
    if address == "local":
        raise HostLost(f"RAY_ADDRESS=local asks for a new Ray cluster, and none is started here; {_REMEDY}")
    host, _, port = address.rpartition(":")
    if port.isdecimal() and "://" not in address:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS).close()
        except OSError as error:
            raise HostLost(f"cannot reach a Ray cluster at {address}: {error}; {_REMEDY}") from None
    return address


Item = TypeVar("Item")


class RemoteHost:
    """The Ray actor. Commands and events cross in MessagePack batches."""

    def __init__(self) -> None:
        os.environ["GGML_NO_BACKTRACE"] = "1"  # Or an abort would first start a debugger.
        self._events: SimpleQueue[tuple[Any, threading.Event | None] | None] = SimpleQueue()
        self._receipts: list[threading.Event] = []

    def introduce(self) -> tuple[str, int, str]:
        """The one call that must mean the same in every release: version, process and node."""
        import ray

        return version("llama-actors"), os.getpid(), ray.get_runtime_context().get_node_id()

    def start(self, spec: HostSpec, origin: Origin) -> tuple[str | None, str]:
        """Return what went wrong, if anything, and its traceback."""

        def build() -> None:
            self._host = replace(spec, weights=origin.find(spec.weights)).build(self._emit)

        commands: Any = spec.commands
        self._decoder = msgpack.Decoder(list[commands])
        return failure_and_traceback(build)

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
        stop_host(self._host, self._emit)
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
