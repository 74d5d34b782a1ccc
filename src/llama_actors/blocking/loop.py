"""The event loop behind the blocking API: one for the process, on a thread of its own.

It never closes. So no call can be lost in a race with its closing, and a handle whose model has been
closed fails just as an async one does.
"""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from llama_actors.actors.tasks import ForkGuard
from llama_actors.errors import TooManyRestarts

P = ParamSpec("P")
Result = TypeVar("Result")
Handle = TypeVar("Handle")


class Loop:
    def __init__(self) -> None:
        self._fork_guard = ForkGuard("model")
        self._loop = asyncio.SelectorEventLoop()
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

    def submit(
        self, work: Callable[P, Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[Result]:
        """Start a task, with the caller's context variables. Cancelling the future cancels it."""
        self.check_can_wait()

        async def task() -> Result:
            return await work(*args, **kwargs)

        return asyncio.run_coroutine_threadsafe(task(), self._loop)

    def wait(self, work: Callable[P, Awaitable[Result]], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Ctrl-C, or whatever else a signal handler raises, cancels the work."""
        future = self.submit(work, *args, **kwargs)
        try:
            return future.result()
        finally:
            future.cancel()

    def call(self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Even a function that does not await must read the actors' state on their own thread."""

        async def work() -> Result:
            return function(*args, **kwargs)

        return function(*args, **kwargs) if threading.current_thread() is self._thread else self.wait(work)

    def soon(self, function: Callable[[], object]) -> None:
        """Never waits, so it is safe in a signal handler and in the garbage collector."""
        if not self.is_inherited:
            self._loop.call_soon_threadsafe(function)

    def _run(self) -> None:
        with suppress(ImportError):
            import sniffio

            # Tasks copy their callers' context variables, and a caller's may say that this is trio.
            sniffio.thread_local.name = "asyncio"
        # anyio keeps its worker threads for as long as the task that the loop was started with.
        root = self._loop.create_task(asyncio.Event().wait())
        while not root.done():
            # asyncio lets these out of any task, a tool's for one. That task's caller gets them too.
            with suppress(KeyboardInterrupt, SystemExit):
                # nest_asyncio replaces the loop's own method with one that hides that task from anyio.
                asyncio.BaseEventLoop.run_until_complete(self._loop, root)


_loops: dict[int, Loop] = {}
"""By process id. A parent's must not be collected after a fork: it shares its selector with the child."""
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def shared_loop() -> Loop:
    with _lock:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = Loop()
        return _loops[os.getpid()]


def awaiting(
    method: Callable[Concatenate[Any, P], Awaitable[Result]],
) -> Callable[Concatenate[Any, P], Result]:
    """Make a blocking method of a handle's async one, with its signature and its docstring."""
    return wraps(method)(
        lambda self, /, *args, **kwargs: self._loop.wait(method, self._handle, *args, **kwargs)
    )


def calling(method: Callable[Concatenate[Any, P], Result]) -> Callable[Concatenate[Any, P], Result]:
    """`awaiting`, for a method that is not async."""
    return wraps(method)(
        lambda self, /, *args, **kwargs: self._loop.call(method, self._handle, *args, **kwargs)
    )


_blocks: dict[Future[None], Callable[[], None]] = {}
"""Each open block, and the way to ask it to end."""
os.register_at_fork(after_in_child=_blocks.clear)


@atexit.register
def _close_all() -> None:
    """Closing in order, unlike merely exiting, finishes the store's writes and saves sessions' state."""
    blocks = _blocks.copy()
    for ask_to_end in blocks.values():
        ask_to_end()
    for block in blocks:
        block.exception()


class Lifetime(Generic[Handle]):
    """Holds an `async with` block open on the loop, until closed, unreferenced, or the program exits."""

    def __init__(self, opening: AbstractAsyncContextManager[Handle]) -> None:
        self._loop = shared_loop()
        opened: Future[Handle] = Future()
        ending = asyncio.Event()

        async def hold() -> None:
            async with opening as handle:
                opened.set_result(handle)
                await ending.wait()

        block = self._loop.submit(hold)
        try:
            either: list[Future[Any]] = [opened, block]
            wait(either, return_when=FIRST_COMPLETED)
            if not opened.done():
                block.result()
            self._handle = opened.result()
            self._block: Future[None] | None = block
            self._ask_to_end = _blocks[block] = partial(self._loop.soon, ending.set)
            block.add_done_callback(_blocks.pop)
            weakref.finalize(self, self._ask_to_end).atexit = False
        except BaseException:
            block.cancel()
            raise

    def close(self) -> None:
        """Fail the calls under way with `ActorStopped`, and wait until the memory is free.

        It raises `TooManyRestarts` if the supervisor had given up. Calling it again does nothing.
        """
        if (block := self._block) and not self._loop.is_inherited:
            self._loop.check_can_wait()
            self._ask_to_end()
            block.exception()
            self._block = None
            block.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self.close()
        except TooManyRestarts:
            if kind is None:
                raise

    def __reduce__(self) -> str:
        raise TypeError(f"{self!r} cannot be copied or sent to another process; open it there instead")
