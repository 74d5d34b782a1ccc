"""A request runs in a task that the model owns. Its caller waits for the result, or reads a stream.

The caller's part is all synchronous, because `Task.cancel()` cuts through any shield in the caller's task.
Nothing of the application's can reach the request's own task, so the shields there hold.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled
from structlog.contextvars import bind_contextvars

from llama_actors.actors.tasks import Signal, callback_scheduler
from llama_actors.errors import ActorCrashed, ActorStopped, LlamaError, Overloaded, afresh, caused_by
from llama_actors.generation.journal import Emitted, Record, Recorder
from llama_actors.generation.options import Options
from llama_actors.generation.router import Ticket
from llama_actors.generation.timing import Stopwatch
from llama_actors.log import choose_request_id
from llama_actors.replies import Done, Event, Part, Reply, Usage

Result = TypeVar("Result")
Handler: TypeAlias = Callable[["Request"], Awaitable[Result]]
"""A request's whole life. It enters `request.cancellable()` once, around the part that may be cut short."""

EVENTS_PER_YIELD = 32

enclosing_requests: ContextVar[tuple["Request", ...]] = ContextVar("llama_actors.requests", default=())
"""The requests whose tools or overflow policies the running code is part of."""


@dataclass(eq=False)
class RequestGroup:
    """A model's requests: the task group that they run in, and the bounded queue that they wait in."""

    tasks: TaskGroup
    check_usable: Callable[[], None]
    slots: int
    max_queue: int | None
    call_soon: Callable[[Callable[[], object]], None] = field(default_factory=callback_scheduler)
    live: set["Request"] = field(default_factory=set)
    queue: set["Request"] = field(default_factory=set)
    """Those that hold a slot or wait for one, or whose prompt is being made."""
    is_draining: bool = False
    one_ended: Signal = field(default_factory=Signal)

    @property
    def takes_work(self) -> bool:
        """A request that is under way may need more of the model to finish, for its tools."""
        return not (self.is_draining and self.live.isdisjoint(enclosing_requests.get()))

    async def drain(self, seconds: float) -> None:
        self.is_draining = True
        with anyio.move_on_after(seconds):
            while self.live:
                await self.one_ended.wait()
        while self.live:
            self.interrupt(ActorStopped("the model was drained before this request could finish"))
            await self.one_ended.wait()

    def interrupt(self, reason: ActorStopped) -> None:
        for request in self.live:
            request.interrupt(reason)

    async def run(self, handler: Handler[Result]) -> Result:
        await checkpoint_if_cancelled()
        result: Result = await Request(self, handler).result()
        return result


class Request:
    """What a caller shares with the task that serves it. Making one starts that task."""

    def __init__(self, group: RequestGroup, handler: Handler[Any], reader: "Reader | None" = None) -> None:
        group.check_usable()
        self.id = choose_request_id()
        self.stopwatch = Stopwatch()
        self.reader = reader
        self.recorder: Recorder | None = None
        self.options: Options | None = None
        """Once it is being answered."""
        self.rounds: list[Reply] = []
        self.ticket: Ticket | None = None
        """The latest round's, once the request has been accepted."""
        self.cancelled = self.is_at_tools = self.ended = False
        self.changed = Signal()
        self._group = group
        self._scope: anyio.CancelScope | None = anyio.CancelScope()
        self._interruption: LlamaError | None = None
        self._outcome: Any = None
        group.live.add(self)
        # The task gets a copy of the caller's context variables, for its tools and its log lines.
        group.tasks.start_soon(self._run, handler, name="llama_actors request")

    async def _run(self, handler: Handler[Any]) -> None:
        enclosing_requests.set((*enclosing_requests.get(), self))
        bind_contextvars(request_id=self.id)
        try:
            self._outcome = await handler(self)
        except anyio.get_cancelled_exc_class() as error:
            # An overflow policy can leak one. If it went further, it would cancel every other request.
            self._outcome = caused_by(
                error, ActorCrashed("a cancellation that nobody asked for ended this request")
            )
        except BaseException as error:
            self._outcome = error
            is_awaited = self.reader.is_waiting if self.reader else not self.cancelled
            if not (isinstance(error, Exception) or is_awaited):
                raise  # Ctrl-C must not wait for a reader who may never come.
        finally:
            if isinstance(self._outcome, LlamaError):
                self.explain(self._outcome)
            self.ended = True
            self._group.live.remove(self)
            self._group.queue.discard(self)
            self._group.one_ended.notify()
            self.changed.notify()

    # The task's side.

    @contextmanager
    def cancellable(self) -> Iterator[None]:
        """A cancel ends this block quietly, and loses once the block is over."""
        assert self._scope
        try:
            with self._scope:
                yield
        finally:
            self._scope = None
            self._group.queue.discard(self)
        if self._interruption:
            raise self._interruption

    def join_queue(self, *, may_refuse: bool = True) -> None:
        """Take a place in the model's queue until the cancellable block ends, or raise `Overloaded`."""
        group = self._group
        if self.cancelled or self in group.queue:
            return
        if may_refuse and group.max_queue is not None and len(group.queue) >= group.slots + group.max_queue:
            raise Overloaded(
                f"all {group.slots} slots are taken and the queue is full (max_queue={group.max_queue})"
            )
        group.queue.add(self)

    @contextmanager
    def out_of_queue(self) -> Iterator[None]:
        """Run the caller's own code, which may need this place to use the model.

        The place is taken back without a refusal, because that code has run by then.
        """
        had_place = self in self._group.queue
        self._group.queue.discard(self)
        yield
        if had_place and not self.cancelled:
            self._group.queue.add(self)

    def accept(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.changed.notify()

    def emit(self, part: Part) -> None:
        """It never waits for a slow reader. The context's size bounds what can pile up."""
        if self.reader:
            self.reader.events.append(part)
            self.changed.notify()
        elif self.recorder:
            self.recorder.record(Emitted.of(part))

    def record(self, record: Record) -> None:
        if self.recorder:
            self.recorder.record(record)

    async def run_when_awaited(self, tools: Callable[[], Awaitable[Result]]) -> Result:
        """A stream's tools start only once its reader has had every event so far, and asks for the next."""
        self.is_at_tools = True
        self.stopwatch.begin("tool_seconds")
        try:
            while self.reader and (self.reader.is_behind or not self.reader.is_waiting):
                await self.changed.wait()
            await checkpoint_if_cancelled()
            return await tools()
        finally:
            self.is_at_tools = False
            self.stopwatch.begin("prepare_seconds")
            self.changed.notify()

    def reply_so_far(self) -> Reply:
        """The rounds as one reply, with the id and all the time until now."""
        reply = _joined(self.rounds) if self.rounds else Reply(finish_reason="error")
        return replace(reply, request_id=self.id, timings=self.stopwatch.read())

    def explain(self, error: LlamaError) -> None:
        """A tool may pass on another request's error, which keeps what it has."""
        error.request_id = error.request_id or self.id
        if error.reply is None and self.rounds:
            error.reply = self.reply_so_far()

    def reply(self) -> Reply:
        reply = self.reply_so_far()
        return replace(reply, finish_reason="cancelled", value=None) if self.cancelled else reply

    # The caller's side.

    def cancel(self) -> None:
        if self._scope and not self._scope.cancel_called:
            self.cancelled = True
            self._scope.cancel()
            # The task would do both, but a turn of the loop later than the caller's next request.
            self._group.queue.discard(self)
            if self.ticket:
                self.ticket.cancel()

    def abandon(self) -> None:
        """`cancel`, for the garbage collector, which may run on any thread and in the middle of any code."""
        if not self.ended:
            self._group.queue.discard(self)
            self._group.call_soon(self.cancel)

    def interrupt(self, reason: LlamaError) -> None:
        """Like `cancel`, but the request fails."""
        if self._scope and not self._scope.cancel_called:
            self._interruption = afresh(reason)
            self._scope.cancel()

    async def wait(self) -> None:
        """Wait for a change. Cancelling this cancels any tools, and lets them clean up first."""
        try:
            await self.changed.wait()
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                while self.is_at_tools:
                    self.cancel()
                    await self.changed.wait()
            raise

    async def result(self) -> Any:
        try:
            while not self.ended:
                await self.wait()
        finally:
            self.cancel()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome


@dataclass(eq=False, slots=True)
class Reader:
    """How far the caller has come in a stream."""

    events: list[Part] = field(default_factory=list)
    position: int = 0
    is_waiting: bool = False
    stops_at_cancel: bool = False
    """Whether a cancel also drops the events that were not read yet."""
    task: object = None
    """The coroutine of the task that reads. It is followed only for a turn that has tools to run."""

    @property
    def is_behind(self) -> bool:
        return self.position < len(self.events)


class Stream:
    """A reply as it is written: an async iterator of events, which ends with `Done` or raises.

    Leaving its `async with` block cancels it. The block holds no cancel scope or task group, so it is safe
    to `yield` inside it. A tool starts only when the next event is awaited, and a timeout that cuts that
    wait short while a tool runs cancels the request.

    Example:
        async with model.stream("Tell a story.") as stream:
            async for event in stream:
                if isinstance(event, Text):
                    print(event.text, end="")
    """

    def __init__(self, start: Callable[[Reader], Request], *, enters_when_accepted: bool) -> None:
        self._start: Callable[[Reader], Request] | None = start
        self._enters_when_accepted = enters_when_accepted
        self._reader = Reader()
        self._request: Request | None = None
        self._cancelled = self._finished = False
        self._reads_in_a_row = 0

    def cancel(self) -> None:
        """Stop generating, from any task. `Done` still follows, with the text so far.

        It returns at once, and calling it again does nothing.
        """
        self._cancelled = True
        if self._request:
            self._request.cancel()

    async def accepted(self) -> None:
        """Wait until the request is queued at the model, which is the moment to send a response's headers.

        Entering a model's stream has done this already. A session's must first wait for its earlier turns.

        Raises:
            LlamaError: The request was refused, as with `ContextOverflow` or `Overloaded`.
        """
        await self.__aenter__()
        if self._request:
            await _acceptance(self._request)

    async def __aenter__(self) -> Self:
        if start := self._start:
            self._start = None
            try:
                self._request = start(self._reader)
                if self._cancelled:
                    self._request.cancel()
                if self._enters_when_accepted:
                    await _acceptance(self._request)
            except BaseException:
                self._finished = True
                self.cancel()
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._start:
            await self.__aenter__()
        request, reader = self._request, self._reader
        if reader.task is not None:
            reader.task = anyio.get_current_task().coro
        if reader.is_behind or (request and request.ended):
            # On a busy loop, yielding for every event would leave a reader ever further behind.
            self._reads_in_a_row += 1
            await (checkpoint_if_cancelled() if self._reads_in_a_row % EVENTS_PER_YIELD else checkpoint())
        while request and not self._finished:
            if reader.is_behind and not (reader.stops_at_cancel and request.cancelled):
                reader.position += 1
                return reader.events[reader.position - 1]
            if request.ended:
                self._finished = True
                return Done(await request.result())
            reader.is_waiting, self._reads_in_a_row = True, 0
            if request.is_at_tools:
                request.changed.notify()
            try:
                await request.wait()
            finally:
                reader.is_waiting = False
        raise StopAsyncIteration

    def __del__(self) -> None:
        if self._request:
            self._reader.task = None
            self._request.abandon()


async def _acceptance(request: Request) -> None:
    while not (request.ticket or request.ended):
        await request.changed.wait()
    if not request.ticket:
        await request.result()


def _joined(rounds: Sequence[Reply]) -> Reply:
    if len(rounds) == 1:
        return rounds[0]
    return replace(
        rounds[-1],
        text="".join(reply.text for reply in rounds),
        reasoning="".join(reply.reasoning for reply in rounds),
        tool_calls=tuple(call for reply in rounds for call in reply.tool_calls),
        messages=tuple(message for reply in rounds for message in reply.messages),
        logprobs=tuple(entry for reply in rounds for entry in reply.logprobs),
        usage=Usage(
            **{name: sum(getattr(reply.usage, name) for reply in rounds) for name in Usage.__slots__}
        ),
    )
