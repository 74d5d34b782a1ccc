"""Decides which replica takes a request. No I/O, and no clock."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from itertools import count

from llama_actors.engine.protocol import SHARED, Forget, Gauges
from llama_actors.generation.request import Request
from llama_actors.hosting.replicas import Replica

_MOST_REMEMBERED = 1 << 16


class ModelReplica(Replica):
    def __init__(self) -> None:
        super().__init__()
        self.slots = 0
        self.requests: set[Request] = set()
        self.running: set[Request] = set()
        self.leaving: set[Request] = set()
        """Those that it has been told to cancel."""
        self.movable = OrderedDict[Request, None]()
        """Those that it has not begun, and that have no reason to be here. Oldest first."""
        self.gauges: dict[int, Gauges] = {}
        self.to_forget = deque[str](maxlen=_MOST_REMEMBERED)
        """Sessions that were deleted while it was away."""
        self.last_chosen = 0

    @property
    def load(self) -> int:
        return len(self.requests) - len(self.leaving)

    def count_work(self) -> tuple[int, int]:
        return len(self.running), len(self.requests) - len(self.running)

    def release(self, request: Request) -> None:
        for group in (self.requests, self.running, self.leaving):
            group.discard(request)
        self.movable.pop(request, None)


class Router:
    """A session goes where its cache is. Other requests go to the least loaded replica.

    The exception is a chat that its caller sends whole each time: it is known by its earlier prompt, and
    follows that as long as there is a free slot.
    """

    def __init__(self, replicas: Sequence[ModelReplica]) -> None:
        self._has_choice = len(replicas) > 1
        self._homes = OrderedDict[Hashable, ModelReplica]()
        self._turns = count(1)

    def choose(self, request: Request, candidates: Sequence[ModelReplica]) -> ModelReplica:
        home = self.home_of(request)
        if self._has_choice and home not in candidates:
            earlier = next(filter(self._homes.__contains__, request.turn_marks[-2::-1]), None)
            home = self._homes.pop(earlier, None)  # Used once, so that many branches of a chat spread out.
            home = home if home and home.load < home.slots else None
        # Taking turns spreads new sessions over replicas that are equally idle.
        chosen = home if home in candidates else min(candidates, key=lambda one: (one.load, one.last_chosen))
        assert chosen
        if chosen is not home:
            chosen.last_chosen = next(self._turns)
        return chosen

    def home_of(self, request: Request) -> ModelReplica | None:
        return self._homes.get(request.owner)

    def remember(self, request: Request, replica: ModelReplica) -> None:
        """Note that the replica is computing this prompt."""
        if self._has_choice:
            if request.owner and (left := self._homes.get(request.owner, replica)) is not replica:
                left.send(Forget(SHARED, request.owner))  # Or it would later save its state over the newer.
            for key in filter(None, [request.owner, *request.turn_marks[-1:]]):
                self._homes[key] = replica
                self._homes.move_to_end(key)
            while len(self._homes) > _MOST_REMEMBERED:
                self._homes.popitem(last=False)


class Quarantine:
    """Gives a request that may be crashing engines a replica to itself, so that the next crash is proof."""

    def __init__(self) -> None:
        self.suspects: list[Request] = []
        """Only the first may run."""
        self._ward: ModelReplica | None = None
        self._outbreak = False
        """Crashes go on outside the ward. Nobody else starts, or they would outrun their refunds."""

    def admit(self, requests: list[Request]) -> None:
        self.suspects += [request for request in requests if request not in self.suspects]

    def lose(self, replica: ModelReplica) -> None:
        if self._ward is replica:
            self._ward = None
        elif self.suspects and replica.running:
            self._outbreak = True

    def allows(
        self, request: Request, serving: list[ModelReplica], needed: ModelReplica | None
    ) -> list[ModelReplica]:
        """The replicas open to this request. `needed` is the only one that the first suspect can use."""
        self._outbreak &= bool(self.suspects)
        if not (self.suspects and serving):
            self._ward = None
            return serving
        ward = needed or self._ward or min(serving, key=lambda replica: len(replica.requests))
        if request not in self.suspects:
            return [replica for replica in serving if replica is not ward and not self._outbreak]
        # Suspects that have been cleared may run on beside the next. Anyone else must finish first.
        if request is not self.suspects[0] or (ward.requests and ward is not self._ward):
            return []
        self._ward = ward
        return [ward]
