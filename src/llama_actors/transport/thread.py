"""A host in the application's own process."""

import atexit
import os
from typing import Any

from llama_actors.actors.tasks import in_thread
from llama_actors.engine.hosting import Host, HostSpec
from llama_actors.transport.inbox import Inbox
from llama_actors.transport.link import Link

_open_hosts: set[Host] = set()
os.register_at_fork(after_in_child=_open_hosts.clear)  # Their threads stayed behind.


@atexit.register
def _stop_hosts() -> None:
    """No thread may be inside llama.cpp when the interpreter starts to take itself apart."""
    hosts = list(_open_hosts)
    for host in hosts:
        host.stop()
    for host in hosts:
        host.join()


class ThreadLink(Link):
    can_be_killed = False

    def __init__(self, spec: HostSpec) -> None:
        self.pid = os.getpid()
        self._inbox = Inbox()
        self._host = spec.build(self._inbox.put)
        _open_hosts.add(self._host)

    def send(self, command: object) -> None:
        self._host.handle(command)

    async def receive(self) -> list[Any]:
        return await self._inbox.take()

    async def close(self, *, kill: bool) -> None:
        self._host.stop()
        await in_thread(self._join)

    def _join(self) -> None:
        self._host.join()
        _open_hosts.discard(self._host)
        self._inbox.close()
