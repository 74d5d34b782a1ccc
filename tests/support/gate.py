"""Holds the decode thread at a chosen point, so that a test need not race it."""

import threading
from contextlib import contextmanager

from tests.support.driving import before, until


class Gate:
    def __init__(self, after):
        self._passes = threading.Semaphore(after)
        self._waiting = self._open = False

    def __call__(self, *arguments):
        if not self._open and not self._passes.acquire(blocking=False):
            self._waiting = True
            assert self._passes.acquire(timeout=60)

    async def reached(self):
        await until(lambda: self._waiting)

    def open(self):
        self._open = True
        self._passes.release(100)


@contextmanager
def gate(method="run", *, after=0):
    """The backend's method goes through `after` times, and then waits until the gate is opened."""
    held = Gate(after)
    try:
        with before(method, held):
            yield held
    finally:
        held.open()
