"""Small pieces of task plumbing that behave the same on asyncio and trio."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import current_token

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")


class Signal:
    """Tells waiters to look again at some state.

    Every waiting request and every token goes through one. So on asyncio a waiter has a bare future, which
    is faster than anyio's event, and over a kilobyte smaller.
    """

    __slots__ = ("_event", "_futures")

    def __init__(self) -> None:
        self._event: anyio.Event | None = None
        self._futures: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None
        for future in self._futures:
            if not future.cancelled():
                future.set_result(None)
        self._futures.clear()

    async def wait(self) -> None:
        if not isinstance(loop := current_token().native_token, asyncio.AbstractEventLoop):
            self._event = self._event or anyio.Event()
            return await self._event.wait()
        self._futures.append(future := loop.create_future())
        try:
            await future
        finally:
            if future.cancelled() and future in self._futures:
                self._futures.remove(future)


class _Unwatched:
    """An async generator that event loops do not know of, and so never try to close."""

    def __init__(self, generator: AsyncGenerator[Any, None]) -> None:
        self._generator = generator
        self.athrow, self.aclose = generator.athrow, generator.aclose

    def __anext__(self) -> Awaitable[Any]:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
        try:
            return self._generator.__anext__()
        finally:
            sys.set_asyncgen_hooks(*hooks)


def task_block(
    function: Callable[Parameters, AsyncIterator[Value]],
) -> Callable[Parameters, AbstractAsyncContextManager[Value]]:
    """`asynccontextmanager`, for a block that holds a task group.

    Only the task that entered such a block can leave it. If a program ends without doing so, asyncio would
    try from another task, and print the errors. Cancelling the remaining tasks has tidied up by then.
    """

    @wraps(function)
    def unwatched(*arguments: Any, **keywords: Any) -> Any:
        return _Unwatched(cast(AsyncGenerator[Any, None], function(*arguments, **keywords)))

    return asynccontextmanager(unwatched)


@task_block
async def open_bare_task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises a lone exception as it is, even when that is itself a group."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as wrapper:
        # Dropping a cancellation is safe: its scope raises another at the next checkpoint.
        cancelled = anyio.get_cancelled_exc_class()
        errors = [error for error in wrapper.exceptions if not isinstance(error, cancelled)]
        if len(errors) != 1:
            raise
    else:
        return

    # Raising rewrites `__context__`, which would put the wrapper in place of the error's history.
    error = errors.pop()
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


async def run_together(calls: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """Run each in a task. The first failure cancels the rest and is raised by itself, since they tend to
    fail alike, and `except ValueError` should still match."""
    failures: list[Exception] = []

    async def run(call: Callable[[], Awaitable[object]]) -> None:
        try:
            await call()
        except Exception as failure:
            failures.append(failure)
            group.cancel_scope.cancel()

    async with open_bare_task_group() as group:
        for call in calls:
            group.start_soon(run, call)
    if failures:
        for other in failures[1:]:
            failures[0].add_note(f"Another call also failed: {other!r}")
        raise failures[0]


def as_crash(error: BaseException) -> Exception:
    """Make an ordinary exception of what a child raised. Ctrl-C and the like are raised again."""
    if isinstance(error, Exception):
        return error
    survivable = (Exception, anyio.get_cancelled_exc_class())
    if BaseExceptionGroup("", [error]).split(survivable)[1] is not None:
        raise error
    crash = RuntimeError("a cancellation that the supervisor did not ask for escaped from the child")
    crash.__cause__ = error
    return crash


class ThreadLimit:
    """Lets so many calls of `in_thread` work at once, in the order that they were made.

    anyio frees a limiter's place as soon as its caller is cancelled, although the thread runs on. So the
    thread also holds a semaphore, which the next one waits for.
    """

    def __init__(self, threads: int) -> None:
        self.callers = anyio.CapacityLimiter(threads)
        self.running = threading.Semaphore(threads)


class _Abandoned(BaseException):
    """Unwinds work whose caller has gone. Like a cancellation, it passes through `except Exception`."""


class _ThreadState(threading.local):
    abandoned: threading.Event | None = None


_this_thread = _ThreadState()


async def in_thread(work: Callable[[], Value], limit: ThreadLimit | None = None) -> Value:
    """Run blocking work. A cancelled caller leaves at once, and the work ends at its `stop_if_abandoned`.

    It never waits for anyio's shared limiter, since the application's threads may all be waiting for us.
    """
    limit, abandoned = limit or ThreadLimit(1), threading.Event()

    def run() -> Value:
        while not limit.running.acquire(timeout=0.02):
            if abandoned.is_set():
                raise _Abandoned
        _this_thread.abandoned = abandoned
        try:
            stop_if_abandoned()
            return work()
        finally:
            _this_thread.abandoned = None
            limit.running.release()

    try:
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=limit.callers)
    finally:
        abandoned.set()


def stop_if_abandoned() -> None:
    """Long work calls this now and then. Outside `in_thread` it does nothing.

    anyio's `check_cancelled` would miss `Task.cancel()` and `asyncio.timeout`.
    """
    if (abandoned := _this_thread.abandoned) and abandoned.is_set():
        raise _Abandoned


def callback_scheduler() -> Callable[[Callable[[], object]], None]:
    """Return a way to have this event loop call a function. It never blocks, and is safe on any thread.

    anyio's own `from_thread` waits for the loop, so the garbage collector could not use it.
    """
    loop: Any = current_token().native_token
    schedule = (
        loop.call_soon_threadsafe if isinstance(loop, asyncio.AbstractEventLoop) else loop.run_sync_soon
    )

    def call_soon(function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            schedule(function)

    return call_soon


class ForkGuard:
    def __init__(self, what: str) -> None:
        self._what = what
        self._pid = os.getpid()

    def check(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"this {self._what} was opened before a fork, and belongs to the process that forked this "
                "one; open another here"
            )
