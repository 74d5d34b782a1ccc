"""One of the hosts behind a handle, as it stands from one restart to the next."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from llama_actors.transport.link import Link


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaStats:
    """A snapshot of one replica."""

    serving: bool
    """False while it starts or restarts, and once it is given up."""
    active: int
    queued: int
    """Work that waits at this replica."""
    restarts: int
    pid: int
    """Of its latest process, on the machine where that ran."""
    node: str | None
    """Ray's id for that machine."""


class Replica(ABC):
    """A dispatcher subclasses this, to keep account of the work that each replica has."""

    def __init__(self) -> None:
        self.link: Link | None = None
        """Only while it serves."""
        self.latest: Link | None = None
        """The last link that served."""
        self.runs = 0
        self.refunds = 0
        """Restarts that turned out to be a request's fault, and are not yet back in its budget."""

    @abstractmethod
    def count_work(self) -> tuple[int, int]:
        """How much is active, and how much is queued."""

    def send(self, command: object) -> None:
        if self.link:
            self.link.send(command)

    def stats(self) -> ReplicaStats:
        active, queued = self.count_work()
        return ReplicaStats(
            serving=self.link is not None,
            active=active,
            queued=queued,
            restarts=max(self.runs - 1, 0),
            pid=self.latest.pid if self.latest else 0,
            node=self.latest.node if self.latest else None,
        )


class Crash:
    """It costs its replica a restart, which is given back if the fault is traced to a request."""

    def __init__(self, replica: Replica, error: Exception) -> None:
        self.error = error
        self._payer: Replica | None = replica

    def refund(self) -> None:
        """Only the first call counts."""
        if self._payer:
            self._payer.refunds += 1
            self._payer = None
