"""Threads and event loops do not survive a fork, so neither does a handle that needs them."""

import os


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
