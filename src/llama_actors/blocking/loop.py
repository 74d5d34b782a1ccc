"""The event loop behind the blocking API: one for the process, on a thread of its own.

It never closes. So no call can be lost in a race with its closing, and a handle whose model has been
closed fails just as an async one does.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import anyio

from llama_actors.actors.tasks import ForkGuard

Result = TypeVar("Result")


class Loop:
    def __init__(self) -> None:
        self._fork_guard = ForkGuard("model")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="llama-actors-loop", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked process, to which the loop's thread did not come along."""
        return _loops.get(os.getpid()) is not self

    def check_can_wait(self) -> None:
        self._fork_guard.check()
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a blocking call from an async tool or a progress callback would wait for ever, since "
                "those run on the thread that must answer it; make the tool a plain function"
            )

    def submit(self, work: Callable[[], Awaitable[Result]]) -> Future[Result]:
        """Start a task, with the caller's context variables. Cancelling the future cancels it."""
        self.check_can_wait()

        async def task() -> Result:
            return await work()

        return asyncio.run_coroutine_threadsafe(task(), self._loop)

    def wait(self, work: Callable[[], Awaitable[Result]]) -> Result:
        """Ctrl-C, or whatever else a signal handler raises, cancels the work."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def call(self, function: Callable[[], Result]) -> Result:
        """Even a function that does not await must read the actors' state on their own thread."""

        async def work() -> Result:
            return function()

        return function() if threading.current_thread() is self._thread else self.wait(work)

    def soon(self, function: Callable[[], object]) -> None:
        """Never waits, so it is safe in a signal handler and in the garbage collector."""
        if not self.is_inherited:
            self._loop.call_soon_threadsafe(function)

    def _run(self) -> None:
        with suppress(ImportError):
            import sniffio

            # Tasks copy their callers' context variables, and a caller's may say that this is trio.
            sniffio.thread_local.name = "asyncio"
        root = self._loop.create_task(_root())
        while not root.done():
            # asyncio lets these out of any task, a tool's for one. That task's caller gets them too.
            with suppress(KeyboardInterrupt, SystemExit):
                self._loop.run_until_complete(root)


async def _root() -> None:
    """anyio keeps its worker threads for as long as the loop's first task lives."""
    await anyio.sleep_forever()


_loops: dict[int, Loop] = {}
"""By process id. A parent's must not be collected after a fork: it shares its selector with the child."""
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def shared_loop() -> Loop:
    with _lock:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = Loop()
        return _loops[os.getpid()]
