"""Small pieces of task plumbing that behave the same on asyncio and trio."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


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


@asynccontextmanager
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
