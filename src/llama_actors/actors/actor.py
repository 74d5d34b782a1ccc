"""Actors for applications: objects that are given one message at a time, and the mailbox that queues them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Generic, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from llama_actors.actors.child import Child, ChildStatus, Incarnation
from llama_actors.actors.tasks import Signal
from llama_actors.errors import ActorCrashed, ActorStopped, LlamaError, Overloaded, afresh, caused_by

Item = TypeVar("Item")


class _Waiters(OrderedDict[Signal, None]):
    """Waiting tasks, served in order. Only the first is ever woken."""

    __slots__ = ()

    async def wait_until(self, ready: Callable[[], bool]) -> None:
        place = Signal()
        self[place] = None
        try:
            while not (next(iter(self)) is place and ready()):
                await place.wait()
        finally:
            # Also when cancelled, or a wake-up meant for this task would be lost with it.
            del self[place]
            self.wake()

    def wake(self) -> None:
        if self:
            next(iter(self)).notify()


class Mailbox(Generic[Item]):
    """A first-in, first-out queue of at most `size` items, for the tasks of one event loop.

    A cancelled `put` or `get` has done nothing. Items are never handed to a sleeping task, which
    `Task.cancel()` could still reach: each call moves its own, with no `await` left to go.
    """

    __slots__ = ("_getters", "_items", "_putters", "_reason", "_size")

    def __init__(self, size: int) -> None:
        _check_size(size)
        self._size = size
        self._items: deque[Item] = deque()
        self._putters = _Waiters()
        self._getters = _Waiters()
        self._reason: ActorStopped | None = None

    def __len__(self) -> int:
        return len(self._items)

    async def put(self, item: Item) -> None:
        """Add an item, waiting for room. Raises `ActorStopped` once the mailbox is closed."""
        await checkpoint()
        await self._putters.wait_until(self._can_put)
        self._raise_if_closed()
        self._items.append(item)
        self._getters.wake()

    def put_nowait(self, item: Item) -> None:
        """Add an item, or raise `Overloaded` where `put` would wait."""
        self._raise_if_closed()
        if self._putters or not self._can_put():
            raise Overloaded(f"the mailbox is full (it holds {self._size})")
        self._items.append(item)
        self._getters.wake()

    async def get(self) -> Item:
        """Take the oldest item, waiting for one. Raises `ActorStopped` once the mailbox is closed."""
        await checkpoint()
        await self._getters.wait_until(self._can_get)
        self._raise_if_closed()
        self._putters.wake()
        return self._items.popleft()

    def discard(self, item: Item) -> None:
        """Take back this very object, if it is still queued."""
        for position, queued in enumerate(self._items):
            if queued is item:
                del self._items[position]
                self._putters.wake()
                return

    def close(self, reason: ActorStopped | None = None) -> list[Item]:
        """Fail every waiting and future call with `reason`, and return the items that were left."""
        self._reason = self._reason or reason or ActorStopped("the mailbox is closed")
        left = list(self._items)
        self._items.clear()
        self._putters.wake()
        self._getters.wake()
        return left

    def _can_put(self) -> bool:
        return len(self) < self._size  # A closed mailbox is empty.

    def _can_get(self) -> bool:
        return bool(self._items or self._reason)

    def _raise_if_closed(self) -> None:
        if self._reason is not None:
            raise afresh(self._reason)


def _check_size(size: int) -> None:
    if not size >= 1:
        raise ValueError(f"a mailbox's size must be 1 or more, not {size!r}")


Message = TypeVar("Message")
Answer = TypeVar("Answer")

# Identifies the call of an actor's method that the running code is part of.
# A context variable, unlike a task's identity, follows an actor into `gather` and `wait_for`.
_current_activity: ContextVar[object] = ContextVar("llama_actors.activity")


class Actor(ABC, Generic[Message, Answer]):
    """An object that handles one message at a time, so that its state needs no lock.

    Subclass it, and start it with an `ActorSpec`. Each restart gets a new instance, and the messages that
    are still queued. The message that caused a crash is not retried.

    Example:
        class Tally(Actor[int, int]):
            total = 0

            async def receive(self, message: int) -> int:
                self.total += message
                return self.total

        tally = await supervisor.start(ActorSpec(Tally))
        await tally.tell(40)
        assert await tally.ask(2) == 42
    """

    ref: ActorRef[Message, Answer]
    """This actor's own handle, from `on_start` onwards."""

    _exiting = False

    @abstractmethod
    async def receive(self, message: Message) -> Answer:
        """Handle one message. What it returns answers an `ask`; what it raises crashes the actor."""

    async def on_start(self) -> None:
        """Prepare, before the first message."""

    async def on_stop(self) -> None:
        """Clean up, shielded from cancellation, however the actor ends once `on_start` has returned."""

    def exit(self) -> None:
        """From `receive` or `on_start`: exit normally when it returns."""
        self._exiting = True


@dataclass(frozen=True)
class ActorSpec(Generic[Message, Answer]):
    """Describes an actor to `Supervisor.start`, which returns its `ActorRef`.

    Args:
        factory: Makes the actor for each run: its class, or a `functools.partial` with arguments.
        mailbox_size: How many messages may be queued before senders must wait.
    """

    factory: Callable[[], Actor[Message, Answer]]
    _: KW_ONLY
    mailbox_size: int = 64

    def __post_init__(self) -> None:
        _check_size(self.mailbox_size)

    def build(self) -> Child[ActorRef[Message, Answer]]:
        return _ActorChild(self)


class ActorRef(Generic[Message, Answer]):
    """The handle of an actor. It survives restarts, and raises `ActorStopped` after the last."""

    __slots__ = ("_child",)

    def __init__(self, child: _ActorChild[Message, Answer]) -> None:
        self._child = child

    async def tell(self, message: Message) -> None:
        """Queue a message, waiting for room. An actor telling itself gets `Overloaded` instead."""
        if self._child.is_calling():
            self.tell_nowait(message)
        else:
            await self._child.mailbox.put(_Envelope(message))

    def tell_nowait(self, message: Message) -> None:
        """Queue a message, or raise `Overloaded`."""
        self._child.mailbox.put_nowait(_Envelope(message))

    async def ask(self, message: Message) -> Answer:
        """Queue a message and return its answer, or raise `ActorCrashed` if it crashes the actor.

        Cancelling the call withdraws a message that is still queued. One being handled runs on.
        """
        if self._child.is_calling():
            raise RuntimeError("an actor cannot ask itself, as it would wait for ever; use tell")
        envelope: _Envelope[Message, Answer] = _Envelope(message)
        await self._child.mailbox.put(envelope)
        try:
            while not envelope.done:
                await envelope.changed.wait()
        finally:
            if not envelope.done:
                self._child.mailbox.discard(envelope)
        if envelope.error:
            raise envelope.error
        return envelope.answer


@dataclass(slots=True, eq=False)
class _Envelope(Generic[Message, Answer]):
    """A queued message, and its answer or error. Only its first ending counts."""

    message: Message
    done: bool = False
    answer: Answer = field(init=False)
    error: LlamaError | None = None
    changed: Signal = field(default_factory=Signal)

    def end(self, error: LlamaError | None = None) -> None:
        if not self.done:
            self.done, self.error = True, error
            self.changed.notify()


class _ActorChild(Child[ActorRef[Message, Answer]]):
    """Keeps the mailbox, so that queued messages outlive each instance of the actor."""

    def __init__(self, spec: ActorSpec[Message, Answer]) -> None:
        self.name = getattr(spec.factory, "__name__", "actor")
        self.handle = ActorRef(self)
        self.mailbox: Mailbox[_Envelope[Message, Answer]] = Mailbox(spec.mailbox_size)
        self._factory = spec.factory
        self._envelope: _Envelope[Message, Answer] | None = None
        self._activity: object = None

    def is_calling(self) -> bool:
        """Whether the running code is part of what this actor is busy with."""
        return self._activity is not None and _current_activity.get(None) is self._activity

    async def run(self, incarnation: Incarnation) -> None:
        actor = self._factory()
        actor.ref = self.handle
        with self._busy():
            await actor.on_start()
        try:
            incarnation.started()
            while not actor._exiting:
                await self._serve_one(actor)
        finally:
            with anyio.CancelScope(shield=True), self._busy():
                await actor.on_stop()

    def describe(self, status: ChildStatus) -> ChildStatus:
        return replace(status, mailbox=len(self.mailbox))

    def closed(self, reason: ActorStopped) -> None:
        for envelope in filter(None, [self._envelope, *self.mailbox.close(reason)]):
            envelope.end(afresh(reason))

    async def _serve_one(self, actor: Actor[Message, Answer]) -> None:
        try:
            envelope = self._envelope = await self.mailbox.get()
        except ActorStopped:
            await anyio.sleep_forever()  # The supervisor says when this actor is to stop.
        try:
            with self._busy():
                envelope.answer = await actor.receive(envelope.message)
            envelope.end()
        except BaseException as error:
            what = "crashed on" if isinstance(error, Exception) else "was interrupted during"
            envelope.end(caused_by(error, ActorCrashed(f"{self.name} {what} this message")))
            raise
        finally:
            self._envelope = None

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._activity = object()
        token = _current_activity.set(self._activity)
        try:
            yield
        finally:
            _current_activity.reset(token)
            self._activity = None
