"""Sends each round to a replica, and brings its outputs back to the request's task."""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, count
from typing import Self

import anyio

from llama_actors.actors.tasks import Signal
from llama_actors.engine.protocol import (
    SHARED,
    Cancel,
    Close,
    Closed,
    ContextSettings,
    Forget,
    Gauges,
    Measure,
    Measured,
    Open,
    Output,
    ProjectorFile,
    Report,
    Submit,
)
from llama_actors.errors import (
    ActorCrashed,
    ActorStopped,
    InvalidConstraint,
    InvalidOutput,
    LlamaError,
    LoadError,
    caused_by,
)
from llama_actors.hosting.link import with_traceback
from llama_actors.hosting.replicas import Crash, Dispatcher, Replica, Work, find_culprit
from llama_actors.log import Logger

log = Logger("llama_actors.model")

_MOST_REMEMBERED = 1 << 16
_FAILURES = {"failed": InvalidOutput, "refused": InvalidConstraint, "unloadable": LoadError}
_STEPS_TO_CLEAR = 2
"""The first token comes from the prompt, so only the second shows that a round can be decoded."""

_numbers = count()  # Shared by all models, so that a log needs no more to tell requests apart.


class Ticket(Work):
    """A round's dealings with the router. Iterating gives its outputs, for as long as it is submitted.

    It is at one replica or at none, and leaves only with that replica's ending or with its loss. So two
    replicas never write the same reply.
    """

    strikes_to_run_alone = 2
    command: Submit
    turn_hashes: list[int] | None = None

    def __init__(self, engine: int, session: str | None) -> None:
        self.number = next(_numbers)
        self.engine = engine
        self.session = session
        self.replica: ModelReplica | None = None
        self.is_submitted = False
        self.outputs: list[Output] = []
        self.error: LlamaError | None = None
        self.changed = Signal()
        self.steps = 0
        """Those that gave it tokens, since it was last submitted."""
        self.cached_tokens = 0
        self.started_at = self.first_token_at = 0.0

    def cancel(self) -> None:
        """Tell its engine, if one has it. It stays there until that engine answers with an ending."""
        if (replica := self.replica) and self not in replica.leaving:
            replica.leaving.add(self)
            replica.movable.pop(self, None)
            replica.send(Cancel(self.engine, self.number))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self.outputs:
            if not self.is_submitted:
                raise self.error or StopAsyncIteration()
            await self.changed.wait()
        return self.outputs.pop(0)


class ModelReplica(Replica[Ticket]):
    def __init__(self) -> None:
        super().__init__()
        self.slots = 0
        self.leaving: set[Ticket] = set()
        """Those that it has been told to cancel."""
        self.movable = OrderedDict[Ticket, None]()
        """Those that it has not begun, and that have no reason to be here. Oldest first."""
        self.gauges: dict[int, Gauges] = {}
        self.to_forget = deque[str](maxlen=_MOST_REMEMBERED)
        """Sessions that lost text while it was away."""
        self.last_chosen = 0

    @property
    def load(self) -> int:
        return len(self.work) - len(self.leaving)


@dataclass(slots=True)
class _DedicatedEngine:
    settings: ContextSettings
    replica: ModelReplica | None = None
    """Where it is open, or opening. If it is lost, the next round opens it again, on any replica."""
    is_open: bool = False
    has_opened: bool = False
    losses: int = 0
    failure: str | None = None


class Router(Dispatcher[ModelReplica, Ticket]):
    """It has no task. Requests call it, and the model's actor feeds it the replicas' events.

    Rounds wait in the engines' own queues, which know of priorities. Only an outage or a suspect holds
    them here.
    """

    def __init__(self, replicas: int) -> None:
        super().__init__([ModelReplica() for _ in range(replicas)], "model")
        self.end_tokens: Collection[int] = ()
        self.tickets: dict[int, Ticket] = {}
        self.totals = Counter[str]()
        self._held: set[Ticket] = set()
        self._moving: set[Ticket] = set()
        """Taken from a crowded replica, to be submitted to another."""
        self._homes = OrderedDict[Hashable, ModelReplica]()
        """Where the state of each session, and of each recent prompt, was last computed."""
        self._choices = count(1)
        self._engines: dict[int, _DedicatedEngine] = {}
        self._engine_numbers = count(SHARED + 1)
        self._changed = Signal()
        """A replica or a dedicated engine has come or gone, or a picture has been measured."""
        self._measured: dict[int, Measured | None] = {}
        self._projector_crashes: set[object] | None = set()
        """The links that were lost while the projector loaded. `None` once it has loaded anywhere."""

    # What a request's task does.

    def submit(self, ticket: Ticket, command: Submit) -> None:
        self.tickets[ticket.number] = ticket
        ticket.command, ticket.is_submitted, ticket.steps = command, True, 0
        self._send(ticket)
        if ticket in self._moving:
            self._moving.remove(ticket)
            self._use_room()

    async def withdraw(self, ticket: Ticket) -> None:
        """Return once no engine has it. Only an engine's own ending shows that its slot is free."""
        self._moving.discard(ticket)
        if ticket.replica:
            ticket.cancel()
            with anyio.CancelScope(shield=True):
                while ticket.replica:
                    await ticket.changed.wait()
        self._end(ticket)

    async def measure(self, projector: ProjectorFile, width: int, height: int) -> Measured:
        """Ask a replica how its projector lays out a picture."""
        self._measured[number := next(_numbers)] = None
        try:
            while not (answer := self._measured[number]):
                self.check_usable()
                if len(self._projector_crashes or ()) > 1:
                    raise LoadError("the model crashed twice while its projector was being loaded")
                if serving := self.serving():
                    await self._ask(
                        min(serving, key=lambda one: one.load), Measure(number, projector, width, height)
                    )
                else:
                    await self._changed.wait()
        finally:
            del self._measured[number]
        if answer.error:
            raise LoadError(answer.error)
        self._projector_crashes = None
        return answer

    async def _ask(self, replica: ModelReplica, question: Measure) -> None:
        link = replica.link
        replica.send(question)
        while not (self._measured[question.number] or self.stopped) and replica.link is link:
            await self._changed.wait()
        if self._projector_crashes is not None and not self._measured[question.number]:
            self._projector_crashes.add(link)

    # What the model's actor reports.

    def measured(self, answer: Measured) -> None:
        if answer.number in self._measured:
            self._measured[answer.number] = answer
            self._changed.notify()

    def receive(self, replica: ModelReplica, report: Report) -> None:
        def here(number: int) -> Ticket | None:
            return ticket if (ticket := self.tickets.get(number)) and ticket.replica is replica else None

        replica.gauges.pop(report.engine, None)  # So that the latest comes last.
        replica.gauges[report.engine] = report.gauges
        self.totals["prefilled_tokens"] += report.prefilled_tokens
        self.totals["encoded_tiles"] += report.encoded_tiles
        for admitted in filter(None, map(here, report.admitted)):
            replica.running.add(admitted)
            replica.movable.pop(admitted, None)
        replica.running.difference_update(map(here, report.paused))
        for number, cached_tokens in report.started:
            if ticket := here(number):
                self._remember_home(ticket, replica)
                if not ticket.started_at:
                    ticket.started_at, ticket.cached_tokens = time.perf_counter(), cached_tokens
                    self.totals.update(prompt_tokens=len(ticket.command.prompt), cached_tokens=cached_tokens)
        for output in report.outputs:
            if ticket := here(output.request):
                self._deliver(ticket, replica, output)

    def attach(self, replica: ModelReplica, slots: int) -> None:
        replica.slots = slots
        while replica.to_forget:
            replica.send(Forget(SHARED, replica.to_forget.pop()))
        self._changed.notify()
        self._send_held()
        self._use_room()

    def detach(self, replica: ModelReplica, crash: Crash | None) -> None:
        replica.gauges.clear()
        for engine in self._engines.values():
            if engine.replica is replica:
                engine.replica, engine.is_open = None, False
                engine.losses += 1
                if engine.losses > 1 and not engine.has_opened:  # Its settings may be the cause.
                    engine.failure = "the model crashed twice while this session's context was being made"
        self._changed.notify()

        running = _in_order(replica.running)
        if crash and not replica.restarts_left:
            self._spare_replica(running, crash)
        self._take_back(replica.work, self.blame(replica, running, crash))

    def engine_opened(self, number: int) -> None:
        if (engine := self._engines.get(number)) and engine.replica:
            engine.is_open = engine.has_opened = True
            self._changed.notify()

    def engine_closed(self, replica: ModelReplica, event: Closed) -> None:
        """A dedicated engine. Whatever it was doing, it was doing for its session's one round."""
        replica.gauges.pop(event.engine, None)
        if (engine := self._engines.get(event.engine)) is None:
            return
        own, culprit = [ticket for ticket in replica.work if ticket.engine == event.engine], None
        if event.error and engine.is_open:
            crash = Crash(with_traceback(ActorCrashed(event.error), event.traceback))
            log.warning("dedicated engine crashed", engine=event.engine, exc_info=crash.error)
            culprit = find_culprit(own, crash)
        elif event.error:
            engine.failure = event.error
            for ticket in own:
                ticket.error = LoadError(event.error)
        engine.replica, engine.is_open = None, False
        self._changed.notify()
        self._take_back(own, culprit)

    def stop(self, reason: ActorStopped) -> None:
        super().stop(reason)
        for replica in self.replicas:
            self.detach(replica, None)

    # What a session does.

    def add_engine(self, settings: ContextSettings) -> int:
        number = next(self._engine_numbers)
        self._engines[number] = _DedicatedEngine(settings)
        return number

    async def open_engine(self, number: int) -> None:
        engine = self._engines[number]
        while not engine.is_open:
            self.check_usable()
            if engine.failure:
                raise LoadError(engine.failure)
            if serving := self.serving():
                held = Counter(other.replica for other in self._engines.values())
                self._open_on(number, min(serving, key=lambda replica: (held[replica], replica.load)))
            await self._changed.wait()

    async def remove_engine(self, number: int) -> None:
        if replica := self._replica_of(number):
            replica.send(Close(number))
        while self._replica_of(number):
            await self._changed.wait()
        del self._engines[number]

    def forget(self, session: str, keep: list[int], engine: int = SHARED) -> None:
        """Have every cache drop the session's state, but for what it has in common with `keep`."""
        for replica in self.replicas:
            if replica.link and not self.stopped:
                replica.send(Forget(SHARED, session, keep))
            else:
                replica.to_forget.append(session)
        if home := self._replica_of(engine):
            home.send(Forget(engine, session, keep))
        if not keep:
            self._homes.pop(session, None)

    # Moving tickets.

    def _send(self, ticket: Ticket) -> None:
        needed = self._replica_of(self.suspects[0].engine) if self.suspects else None
        allowed = self.open_to(ticket, needed)
        if bound := self._replica_of(ticket.engine):
            allowed = [bound] if bound in allowed else []
        if not allowed:
            self._held.add(ticket)
            return
        self._held.discard(ticket)
        replica = ticket.replica = self._choose(ticket, allowed)
        replica.work.add(ticket)
        if ticket.engine != SHARED:
            self._open_on(ticket.engine, replica)
        elif len(self.replicas) > 1 and self._homes.get(ticket.session) is not replica:
            replica.movable[ticket] = None
        replica.send(ticket.command)

    def _send_held(self) -> None:
        for ticket in _in_order(self._held):
            self._send(ticket)

    def _deliver(self, ticket: Ticket, replica: ModelReplica, output: Output) -> None:
        if output.ending == "cancelled" and ticket in self._moving:
            self._release(ticket)  # The text that this ending flushes will be held back again.
            return
        ticket.outputs.append(output)
        ticket.changed.notify()
        if output.samples:
            ticket.steps += 1
            ticket.first_token_at = ticket.first_token_at or time.perf_counter()
            self.totals["completion_tokens"] += len(output.samples)
            self.totals["drafted_tokens"] += output.drafted
            self.totals["accepted_tokens"] += output.accepted
        if output.ending:
            ticket.error = _FAILURES[output.ending](output.error) if output.ending in _FAILURES else None
            self._end(ticket)
        elif ticket.steps >= _STEPS_TO_CLEAR and not ticket.is_cleared:
            self._clear(ticket, replica)

    def _clear(self, ticket: Ticket, replica: ModelReplica) -> None:
        """It is making progress, so earlier crashes no longer count against it."""
        if ticket in self.suspects and not replica.restarts_left:
            return  # The next crash would be the last, so it has to be proof.
        ticket.is_cleared, ticket.strikes = True, 0
        if self.drop_suspect(ticket):
            self._send_held()

    def _spare_replica(self, running: list[Ticket], crash: Crash) -> None:
        """This crash would spend the last of a replica's budget. Refund it if a round may be at fault."""
        unexplained = {past for ticket in self.tickets.values() if ticket.strikes for past in ticket.crashes}
        # One that was at earlier crashes too may be causing one after every few tokens.
        recurring = [ticket for ticket in running if len(ticket.crashes) >= Ticket.strikes_to_run_alone]
        for ticket in recurring:
            ticket.is_cleared, ticket.strikes = False, Ticket.strikes_to_run_alone
        if recurring or len(unexplained) >= Ticket.strikes_to_run_alone:
            crash.refund()

    def _take_back(self, tickets: Iterable[Ticket], culprit: Ticket | None) -> None:
        """Their engine is gone. Each one's task will submit it again, with the tokens that it has."""
        for ticket in _in_order(tickets):
            self._release(ticket)
        if culprit:
            for crash in culprit.crashes:
                crash.refund()
            message = f"this request crashes the model, even when it runs alone: {crash.error}"
            culprit.error = caused_by(crash.error, ActorCrashed(message))
            self._end(culprit)
        self._send_held()

    def _release(self, ticket: Ticket) -> None:
        """Take it from its replica. Unless `_end` follows, its task submits it again."""
        if replica := ticket.replica:
            for group in (replica.work, replica.running, replica.leaving):
                group.discard(ticket)
            replica.movable.pop(ticket, None)
        ticket.replica, ticket.is_submitted, ticket.is_cleared = None, False, False
        ticket.changed.notify()

    def _end(self, ticket: Ticket) -> None:
        if self.tickets.pop(ticket.number, None):
            self._release(ticket)
            self._held.discard(ticket)
            self._moving.discard(ticket)
            if self.drop_suspect(ticket):
                self._send_held()
            self._use_room()

    def _use_room(self) -> None:
        """Give an emptied replica to a suspect, or else free slots to rounds that wait elsewhere."""
        if self.suspects:
            if self.suspects[0] in self._held:
                self._send(self.suspects[0])
            return
        serving = self.serving()
        for _ in range(sum(max(one.slots - one.load, 0) for one in serving) - len(self._moving)):
            if not (crowded := [one for one in serving if one.movable and one.load > one.slots]):
                return
            self._moving.add(ticket := next(iter(max(crowded, key=lambda one: one.load).movable)))
            ticket.cancel()

    # Choosing a replica.

    def _choose(self, ticket: Ticket, allowed: Sequence[ModelReplica]) -> ModelReplica:
        """A session goes where its cache is. Other rounds go to the least loaded replica.

        The exception is a chat that its caller sends whole each time: it is known by its earlier prompt, and
        follows that as long as there is a free slot. So does another question about the same images.
        """
        home = self._homes.get(ticket.session)
        if len(self.replicas) > 1 and home not in allowed:
            earlier = next(filter(self._homes.__contains__, self._turn_hashes(ticket)[-2::-1]), None)
            home = self._homes.pop(earlier, None)  # Used once, so that many branches of a chat spread out.
            home = home or self._homes.get(_hash_of_images(ticket.command))
            home = home if home and home.load < home.slots else None
        if home and home in allowed:
            return home
        # Taking turns spreads new sessions over replicas that are equally idle.
        chosen = min(allowed, key=lambda one: (one.load, one.last_chosen))
        chosen.last_chosen = next(self._choices)
        return chosen

    def _remember_home(self, ticket: Ticket, replica: ModelReplica) -> None:
        if len(self.replicas) == 1:
            return
        if ticket.session and (left := self._homes.get(ticket.session, replica)) is not replica:
            left.send(Forget(SHARED, ticket.session))  # Or it would later save its state over the newer.
        for key in filter(
            None, [ticket.session, _hash_of_images(ticket.command), *self._turn_hashes(ticket)[-1:]]
        ):
            self._homes[key] = replica
            self._homes.move_to_end(key)
        while len(self._homes) > _MOST_REMEMBERED:
            self._homes.popitem(last=False)

    def _turn_hashes(self, ticket: Ticket) -> list[int]:
        """A hash of the prompt up to the end of each of its turns. A chat's next prompt shares them all."""
        if ticket.turn_hashes is None:
            tokens, hashes, start = ticket.command.prompt, [hash(ticket.command.scope)], 0
            for end in compress(count(1), map(self.end_tokens.__contains__, tokens)):
                hashes.append(hash((hashes[-1], *tokens[start:end])))
                start = end
            ticket.turn_hashes = hashes[1:]
        return ticket.turn_hashes

    def _replica_of(self, number: int) -> ModelReplica | None:
        return engine.replica if (engine := self._engines.get(number)) else None

    def _open_on(self, number: int, replica: ModelReplica) -> None:
        if (engine := self._engines[number]).replica is None:
            engine.replica = replica
            replica.send(Open(number, engine.settings))


def _hash_of_images(command: Submit) -> int | None:
    """Of the prompt up to the end of its last image."""
    end = command.pictures[-1].tiles[-1][1] if command.pictures else 0
    return hash((command.scope, *command.prompt[:end])) if end else None


def _in_order(tickets: Iterable[Ticket]) -> list[Ticket]:
    return sorted(tickets, key=lambda ticket: ticket.number)
