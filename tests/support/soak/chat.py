"""One session, and all that its user may do with it."""

import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from llama_actors import LoadError, Message, Session, Stream
from tests.support.soak.ledger import Ledger, Turn
from tests.support.soak.manners import Attempt, cut_short, draw_manner, some_time
from tests.support.soak.orders import KINDS, Order, draw_order
from tests.support.soak.scene import Scene


class Chat:
    session: Session

    def __init__(self, scene: Scene, name: str, history: list[Message], options: dict[str, Any]) -> None:
        self.name = name
        self.options = options
        self.ledger = Ledger(scene, history)
        self._scene = scene

    async def open(self, **options: Any) -> None:
        session = None
        while session is None:
            with self._excusing_bad_luck():
                session = await self._scene.model.session(self.name, **self.options, **options)
        self.session = session
        self.ledger.settle(session.history)

    async def take_turn(self, rng: random.Random) -> None:
        # Tools take much of the context, and the oracle cannot follow a trim between two rounds.
        is_young = len(self.ledger.starts) + len(self.ledger.unsettled) < 2
        order = draw_order(rng, [kind for kind in KINDS if is_young or kind != "tool"])
        keeps = order.kind != "tool" and rng.random() < 0.3
        await self._take(
            rng, self._note(order, draw_manner(rng, self._scene.setting.loop, order), keeps=keeps)
        )

    async def talk(self, rng: random.Random) -> None:
        """Take a turn of the kind that the next is sure to be able to reuse."""
        await self._take(rng, self._note(draw_order(rng, ["plain"]), "awaited", keeps=False))

    async def begin_turn(self, rng: random.Random) -> Callable[[], Awaitable[None]]:
        """Send a turn without reading it. Return what reads it."""
        order = draw_order(rng, ["plain", "constrained"])
        turn = self._note(order, "streamed", keeps=False)
        stream: Stream = await self.session.stream(order.message, **order.options).__aenter__()

        async def read() -> None:
            await turn.attempt.read(lambda: stream)
            self._judge(turn)

        return read

    async def take_two_turns_at_once(self, rng: random.Random) -> None:
        readings = [await self.begin_turn(rng) for _ in range(2)]
        for read in reversed(readings):
            await read()

    async def settle(self) -> None:
        if self.ledger.unsettled:
            await self.session.rewind(0)  # It waits its turn like anything else.
        self.ledger.settle(self.session.history)

    async def rewind(self, rng: random.Random) -> None:
        await self.settle()
        if held := len(self.ledger.starts):
            shorter = self.ledger.rewound(turns := rng.randint(1, held))
            done = await self._perhaps(rng, partial(self.session.rewind, turns))
            await self.session.rewind(0)
            if done or self.session.history == shorter:
                self.ledger.history, self.ledger.computed = shorter, None
            self.ledger.settle(self.session.history)
            self._scene.counts["sessions rewound"] += 1

    async def reopen(self, rng: random.Random) -> None:
        await self.take_turn(rng)
        await self._perhaps(rng, self.session.close)
        await self.session.close()
        with self._excusing_bad_luck():
            await self._perhaps(rng, partial(self._scene.model.session, self.name, **self.options))
        await self.open()
        if self.options["dedicated"] and self._scene.setting.replicas > 1:
            self.ledger.computed = None  # Its new context may be at another replica.
        self._scene.counts["sessions closed and resumed"] += 1

    async def fork(self, rng: random.Random, name: str) -> "Chat | None":
        """Return nothing if the user gave up in time."""
        await self.talk(rng)
        await self.settle()
        done = False
        with self._excusing_bad_luck():
            done = await self._perhaps(rng, partial(self.session.fork, name))
        await self.session.rewind(0)
        if name not in await self._scene.model.list_sessions():
            assert not done, "transcript: a fork was not stored"
            return None
        twin = Chat(self._scene, name, self.ledger.history.copy(), self.options)
        await twin.open()
        if not self.options["dedicated"] and self._scene.setting.replicas == 1:
            twin.ledger.computed = self.ledger.computed
        self._scene.counts["sessions forked"] += 1
        await twin.talk(rng)  # Now, while the parent's state is sure to be there.
        return twin

    async def delete(self) -> None:
        await self.session.close()
        self.ledger.settle(self.session.history)
        await self.session.delete()
        assert self.name not in await self._scene.model.list_sessions(), "transcript: a deleted one is there"
        self._scene.counts["sessions deleted"] += 1

    def _note(self, order: Order, manner: str, *, keeps: bool) -> Turn:
        self.ledger.unsettled.append(Turn(Attempt(order, manner), keeps, self._scene.saboteur.healed))
        self._scene.counts["turns of dedicated sessions"] += self.options["dedicated"]
        return self.ledger.unsettled[-1]

    async def _take(self, rng: random.Random, turn: Turn) -> None:
        order = turn.attempt.order
        options = order.options | {"on_cancel": "keep" if turn.keeps else "discard"}
        send, stream = (
            partial(way, order.message, **options) for way in (self.session.send, self.session.stream)
        )
        await turn.attempt.make(rng, send, stream)
        self._judge(turn)
        if turn.attempt.finished:  # So are all before it. Otherwise the next turn races this one's end.
            self.ledger.settle(self.session.history)

    def _judge(self, turn: Turn) -> None:
        self._scene.judge(turn.attempt, self._scene.saboteur.blows_since(turn.healed))

    @contextmanager
    def _excusing_bad_luck(self) -> Iterator[None]:
        """Two crashes while a dedicated context is first made are blamed on it."""
        healed = self._scene.saboteur.healed
        try:
            yield
        except LoadError:
            if not (self.options["dedicated"] and self._scene.saboteur.blows_since(healed) >= 2):
                raise
            self._scene.counts["dedicated sessions refused after two crashes"] += 1

    async def _perhaps(self, rng: random.Random, work: Callable[[], Awaitable[object]]) -> bool:
        """Do it, or cancel it at some moment. Return whether it is known to be done."""
        results: list[object] = []

        async def attempt() -> None:
            try:
                results.append(await work())
            except Exception as error:  # Or it would come out in a task group's wrapping.
                results.append(error)

        impatient, moment = rng.random() < 0.5, partial(some_time, random.Random(rng.random()))
        await (cut_short(attempt, moment) if impatient else attempt())
        self._scene.counts["session edits cancelled"] += not results
        if results and isinstance(results[0], Exception):
            raise results[0]
        return bool(results)
