"""Small pieces of task plumbing that behave the same on asyncio and trio."""

import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import anyio
from anyio.abc import TaskGroup

Parameters = ParamSpec("Parameters")
Value = TypeVar("Value")


class Signal:
    """Tells waiters to look again at some state. It holds nothing while nobody waits."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()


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


async def in_thread(work: Callable[[], Value], limiter: anyio.CapacityLimiter | None = None) -> Value:
    """Run blocking work, and leave it to finish by itself if cancelled.

    It never waits for anyio's shared limiter, since the application's threads may all be waiting for us.
    """
    return await anyio.to_thread.run_sync(
        work, abandon_on_cancel=True, limiter=limiter or anyio.CapacityLimiter(1)
    )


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
