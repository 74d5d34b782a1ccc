"""The threads that work beside the weights."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from llama_actors.errors import LoadError

Result = TypeVar("Result")

_STACK_BYTES = 8 << 20  # Some platforms give a thread too little for llama.cpp's graphs.
_stack_size_lock = threading.Lock()


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    """It is a daemon, because Python would join any other before the hook that stops it could run."""
    thread = threading.Thread(target=work, name=f"llama-actors-{name}", daemon=True)
    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return thread


class WorkQueue:
    """Does slow work for a decode thread, in order of arrival, on threads that start when they are needed.

    `ThreadPoolExecutor` refuses work once the interpreter begins to exit, which is when snapshots are saved.
    """

    def __init__(self, name: str, most_threads: int = 1) -> None:
        self._name = name
        self._most_threads = most_threads
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads: list[threading.Thread] = []

    def add(self, work: Callable[[], Result], on_done: Callable[[], None] = lambda: None) -> Future[Result]:
        """Calls must not overlap."""
        future: Future[Result] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        future.add_done_callback(lambda _: on_done())
        if len(self._threads) < min(len(self._unfinished), self._most_threads):
            with suppress(RuntimeError):  # Python 3.12 starts no thread once it has begun to exit.
                self._threads.append(start_thread(self._name, self._work))
        if self._threads:
            self._queue.put((work, future))
        else:
            _do(work, future)
        return future

    def finish(self) -> None:
        self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while task := self._queue.get():
            _do(*task)
            del task  # It may hold a snapshot.
        self._queue.put(None)  # The other threads need to see it too.


def _do(work: Callable[[], Result], future: Future[Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def failure_and_traceback(work: Callable[[], None]) -> tuple[str | None, str]:
    """Run a thread's work. A failure comes back as text, since the exception would keep a context alive."""
    try:
        work()
    except LoadError as failure:
        return encodable(str(failure)), ""
    except BaseException as failure:
        message = "".join(traceback.format_exception_only(failure)).strip()
        return encodable(message), encodable(traceback.format_exc())
    return None, ""


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()  # A path may hold bytes that are not UTF-8.
