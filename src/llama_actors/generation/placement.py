"""Where each request is: at one replica, or waiting for one."""

from collections.abc import Iterable

from llama_actors.engine.protocol import SHARED, Cancel
from llama_actors.generation.engines import Engines
from llama_actors.generation.request import Request
from llama_actors.generation.routing import ModelReplica, Quarantine, Router


class Placement:
    """Requests wait in the engines' own queues, which know of priorities. Only an outage holds them here."""

    def __init__(self, engines: Engines) -> None:
        self.router = Router(engines.replicas)
        self.quarantine = Quarantine()
        self.places: dict[Request, ModelReplica] = {}
        self.unsent: set[Request] = set()
        self.moving: set[Request] = set()
        """Withdrawn from a crowded replica, to be sent to another."""
        self._engines = engines

    def send(self, request: Request) -> None:
        engines, suspects = self._engines, self.quarantine.suspects
        needed = engines.place_of(suspects[0].engine) if suspects else None
        allowed = self.quarantine.allows(request, engines.serving(), needed)
        if bound := engines.place_of(request.engine):
            allowed = [bound] if bound in allowed else []
        if not allowed:
            self.unsent.add(request)
            return
        self.unsent.discard(request)
        replica = self.places[request] = self.router.choose(request, allowed)
        replica.requests.add(request)
        if request.engine == SHARED and self.router.home_of(request) is not replica:
            replica.movable[request] = None
        engines.ensure(request.engine, replica)
        replica.send(request.command())

    def withdraw(self, request: Request) -> None:
        """It keeps its place until the engine answers with an ending."""
        replica = self.places[request]
        if request not in replica.leaving:
            replica.leaving.add(request)
            replica.movable.pop(request, None)
            replica.send(Cancel(request.engine, request.number))

    def drop(self, request: Request) -> None:
        if replica := self.places.pop(request, None):
            replica.release(request)
        self.unsent.discard(request)
        self.moving.discard(request)

    def resume(self) -> None:
        for request in in_order(self.unsent):
            self.send(request)

    def acquit(self, request: Request) -> None:
        if request in self.quarantine.suspects:
            self.quarantine.suspects.remove(request)
            self.resume()

    def use_room(self) -> None:
        """Give an empty replica to a suspect, or else free slots to requests that wait elsewhere."""
        if suspects := self.quarantine.suspects:
            if suspects[0] in self.unsent:
                self.send(suspects[0])
            return
        serving = self._engines.serving()
        for _ in range(sum(max(one.slots - one.load, 0) for one in serving) - len(self.moving)):
            if not (crowded := [one for one in serving if one.movable and one.load > one.slots]):
                return
            request = next(iter(max(crowded, key=lambda one: one.load).movable))
            self.moving.add(request)
            self.withdraw(request)


def in_order(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.number)
