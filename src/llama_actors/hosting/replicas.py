"""The replicas behind one handle, the work that each has, and which work is to blame when one crashes.

Models and pools share this. Nothing here has a task or does I/O.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from llama_actors.actors import Incarnation
from llama_actors.actors.tasks import ForkGuard
from llama_actors.errors import ActorStopped, afresh
from llama_actors.hosting.link import Link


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


class Work:
    """Something that a replica computes, and that may be what crashes it."""

    strikes_to_run_alone: ClassVar[int]
    """With so many it is a suspect. One more, with nothing else running, makes it the culprit."""
    strikes = 0
    """The crashes that count against it."""
    is_cleared = False
    """Whether it has got far enough, since it last started, that a crash is no strike."""
    crashes: tuple["Crash", ...] = ()
    """Every crash that it was running at."""


AnyWork = TypeVar("AnyWork", bound=Work)


class Replica(Generic[AnyWork]):
    """The place of one host, as it stands from one restart to the next."""

    def __init__(self) -> None:
        self.link: Link | None = None
        """Only while it serves."""
        self.latest_link: Link | None = None
        self.incarnation: Incarnation | None = None
        self.runs = 0
        self.refunds = 0
        """Restarts that turned out to be some work's fault, and are not yet back in its budget."""
        self.work: set[AnyWork] = set()
        self.running: set[AnyWork] = set()
        """The part of `work` that is being computed."""

    @property
    def restarts_left(self) -> int:
        return self.refunds + (self.incarnation.restarts_left if self.incarnation else 0)

    def send(self, command: object) -> None:
        if self.link:
            self.link.send(command)

    def count_active(self) -> int:
        return len(self.running)

    def stats(self) -> ReplicaStats:
        return ReplicaStats(
            serving=self.link is not None,
            active=self.count_active(),
            queued=len(self.work) - len(self.running),
            restarts=max(self.runs - 1, 0),
            pid=self.latest_link.pid if self.latest_link else 0,
            node=self.latest_link.node if self.latest_link else None,
        )


AnyReplica = TypeVar("AnyReplica", bound=Replica[Any])


class Crash:
    """It costs its replica a restart, which is given back if the fault is traced to one piece of work."""

    def __init__(self, error: Exception, replica: Replica[Any] | None = None) -> None:
        self.error = error
        self._payer = replica

    def refund(self) -> None:
        """Only the first call counts."""
        if self._payer:
            self._payer.refunds += 1
            self._payer = None


def find_culprit(running: Collection[AnyWork], crash: Crash) -> AnyWork | None:
    """Give strikes to what was running. A suspect that crashes a host by itself is the culprit."""
    for work in running:
        work.strikes += not work.is_cleared
        work.crashes += (crash,)
        if len(running) == 1 and work.strikes > work.strikes_to_run_alone:
            return work
    return None


class Dispatcher(ABC, Generic[AnyReplica, AnyWork]):
    """Gives work to replicas, and outlives their restarts.

    Work that has too many strikes is a suspect. One replica is emptied and reserved for the suspects, which
    run there one at a time, so that the next crash is proof.
    """

    def __init__(self, replicas: Sequence[AnyReplica], what: str) -> None:
        self.replicas = replicas
        self.stopped: ActorStopped | None = None
        self.suspects: list[AnyWork] = []
        self._reserved: AnyReplica | None = None
        self._admits_only_suspects = False
        """Crashes go on elsewhere. If other work kept starting, they would outrun their refunds."""
        self._fork_guard = ForkGuard(what)

    @abstractmethod
    def detach(self, replica: AnyReplica, crash: Crash | None) -> None:
        """Take back the work of a replica that was serving."""

    def stop(self, reason: ActorStopped) -> None:
        self.stopped = reason

    def check_usable(self) -> None:
        self._fork_guard.check()
        if self.stopped:
            raise afresh(self.stopped)

    def serving(self) -> list[AnyReplica]:
        return [replica for replica in self.replicas if replica.link and not self.stopped]

    def blame(self, replica: AnyReplica, running: Sequence[AnyWork], crash: Crash | None) -> AnyWork | None:
        """A replica is gone. Return the culprit if there is proof, and otherwise note any new suspects."""
        if self._reserved is replica:
            self._reserved = None
        elif self.suspects and running:
            self._admits_only_suspects = True
        if crash is None:
            return None
        if culprit := find_culprit(running, crash):
            return culprit
        new = [work for work in running if work not in self.suspects]
        self.suspects += [work for work in new if work.strikes >= work.strikes_to_run_alone]
        return None

    def drop_suspect(self, work: AnyWork) -> bool:
        """Return whether it was a suspect."""
        if was_suspect := work in self.suspects:
            self.suspects.remove(work)
        return was_suspect

    def open_to(self, work: AnyWork | None, needed: AnyReplica | None = None) -> list[AnyReplica]:
        """The replicas that may take this work now. `needed` is the only one the next suspect can use."""
        serving = self.serving()
        self._admits_only_suspects &= bool(self.suspects)
        if not (self.suspects and serving):
            self._reserved = None
            return serving
        chosen = needed or self._reserved or min(serving, key=lambda replica: len(replica.work))
        if work not in self.suspects:
            return [
                replica for replica in serving if replica is not chosen and not self._admits_only_suspects
            ]
        # Suspects that have been cleared may run on beside the next. Other work must finish first.
        if work is not self.suspects[0] or (chosen.work and chosen is not self._reserved):
            return []
        self._reserved = chosen
        return [chosen]
