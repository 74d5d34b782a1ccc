"""One life of a model: rounds of chaos with a rest after each, a close amid work, and a second opening."""

import gc
import random
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from llama_actors import Message
from tests.support.driving import gather
from tests.support.levels import descriptors, is_child, library_threads
from tests.support.soak import oracle
from tests.support.soak.chat import Chat
from tests.support.soak.orders import Order
from tests.support.soak.sabotage import Saboteur, worker_pids
from tests.support.soak.scene import Scene
from tests.support.soak.setting import CHATS_PER_USER, USERS, Setting
from tests.support.soak.user import User
from tests.support.soak.vectors import undisturbed_vectors
from tests.support.soak.watch import Watch, watching
from tests.support.tiny import words

_HANG_SECONDS = 120
_PER_REQUEST = {"Request", "Exchange", "Job", "Stream"}
_BRIEF = {"max_tokens": 4, "temperature": 0, "logprobs": True}


def run_episode(models: dict[str, Path], setting: Setting, seed: int) -> Counter[str]:
    counts = Counter(["episodes", f"episodes: {setting.loop}", f"episodes: {setting.isolation} isolation"])
    counts["episodes: with replicas"] += setting.replicas > 1
    with TemporaryDirectory() as folder:
        anyio.run(_Episode(models, setting, seed, Path(folder), counts).run, backend=setting.loop)
    return counts


class _Episode:
    _scene: Scene
    _watch: Watch
    _users: list[User]

    def __init__(
        self, models: dict[str, Path], setting: Setting, seed: int, folder: Path, counts: Counter[str]
    ) -> None:
        self._path, self._encoder = models[setting.model], models["encoder"]
        self._setting, self._folder, self._counts = setting, folder, counts
        self._rng = random.Random(seed)

    @property
    def _chats(self) -> list[Chat]:
        return [chat for user in self._users for chat in user.chats]

    async def run(self) -> None:
        vectors = await undisturbed_vectors(self._encoder)
        threads, open_descriptors, leftovers = library_threads(), descriptors(), _request_objects()
        with watching() as self._watch:
            async with (
                self._setting.open_model(self._path, self._folder) as model,
                self._setting.open_pool(self._encoder) as pool,
            ):
                saboteur = Saboteur(model, pool, self._folder / "snapshots", self._watch)
                scene = self._scene = Scene(self._setting, model, pool, saboteur, self._counts)
                self._users = [User(scene, f"user {n}", self._rng.random(), vectors) for n in range(USERS)]
                for blows in self._setting.blows:
                    with anyio.move_on_after(_HANG_SECONDS) as wait:
                        await self._round(blows)
                        await self._rest(leftovers)
                    assert not wait.cancelled_caught, (
                        f"one ending: it hangs, with {self._watch.in_flight}, {model.stats()}\n{model.tree()}"
                    )
                workers = [*saboteur.victims, *worker_pids(model), *worker_pids(pool)]
                await gather(*(user.chats[-1].talk(user.rng) for user in self._users if user.chats))
                readings = [await chat.begin_turn(self._rng) for chat in self._chats[::3]]
                await anyio.sleep(self._rng.uniform(0, 0.05))
                scene.closed = True
            for read in readings:
                await read()
            await self._resume()
            self._check_log()
        self._counts += saboteur.counts

        for thread in library_threads() - threads:
            thread.join(_HANG_SECONDS)  # A thread reports its end just before it ends.
            assert not thread.is_alive(), f"leak: {thread.name} is still running"
        assert descriptors() <= open_descriptors, "leak: a descriptor is still open"
        assert not any(map(is_child, workers)), "leak: a worker was not buried"
        self._counts += await oracle.verify(self._path, scene.claims)

    async def _round(self, blows: int) -> None:
        done, total = 0, USERS * self._setting.acts

        async def keep_acting(user: User) -> None:
            nonlocal done
            for _ in range(self._setting.acts):
                await user.act()
                done += 1

        async def keep_striking(rng: random.Random) -> None:
            for moment in sorted(rng.choices(range(total - USERS), k=blows)):
                while done < moment:
                    await anyio.sleep(0.002)
                await self._scene.saboteur.strike(rng, lambda: done == total)

        await gather(keep_striking(random.Random(self._rng.random())), *map(keep_acting, self._users))

    async def _rest(self, leftovers: int) -> None:
        """Once nobody wants anything, nothing may be going on, or be left of what did."""
        model, pool = self._scene.model, self._scene.pool
        for chat in self._chats:
            await chat.settle()
        while any(stats.active or stats.queued for stats in (model.stats(), pool.stats())):
            await anyio.sleep(0.002)
        tokens = model.stats().completion_tokens
        tokens += await self._probe_cache()
        assert model.stats().completion_tokens == tokens, "one ending: tokens came after it"
        self._check_log()
        names = await model.list_sessions()
        assert set(names) == {chat.name for chat in self._chats}, f"transcript: the store lists {names}"
        # An idle session may hold on to its last turn.
        held = _request_objects() - leftovers
        assert held <= USERS * CHATS_PER_USER, f"leak: {held} objects outlive their requests"

    async def _probe_cache(self) -> int:
        """Return how many tokens that took."""
        model = self._scene.model
        prompt = [Message("system", words(100, self._rng.getrandbits(32))), Message("user", words(3))]
        other = [prompt[0], Message("user", words(3, 1))]
        first, again, sibling = [await model.generate(each, **_BRIEF) for each in (prompt, prompt, other)]
        setting = self._setting  # Checkpoints need RAM, and each replica has a cache of its own.
        if (setting.model == "dense" or setting.ram_cache_bytes) and setting.replicas == 1:
            self._scene.expect_reuse(again, 110, "a repeated prompt")
            self._scene.expect_reuse(sibling, 100, "a shared system prompt")
        stranger = await model.generate(prompt, cache_scope="stranger" + prompt[0].content, **_BRIEF)
        self._scene.expect_no_reuse(stranger)
        return sum(reply.usage.completion_tokens for reply in (first, again, sibling, stranger))

    def _check_log(self) -> None:
        assert not self._watch.faults, self._watch.faults[0]
        assert not self._watch.in_flight, f"one ending: requests {list(self._watch.in_flight)} had none"
        self._scene.saboteur.check_cost()

    async def _resume(self) -> None:
        """In another model, each transcript is what it was, and its state comes from the disk."""
        async with self._setting.open_model(
            self._path, self._folder, isolation="thread", replicas=1
        ) as model:
            for chat in self._chats:
                session, ledger = await model.session(chat.name, **chat.options), chat.ledger
                ledger.settle(session.history)
                self._counts["transcripts read back from the store"] += 1
                if ledger.computed:
                    order = Order("plain", words(3), _BRIEF)
                    reply = await session.send(order.message, **order.options)
                    if tokens := ledger.reusable_tokens(reply):
                        self._scene.expect_reuse(reply, tokens, "a session resumed from the disk")
                    system, *history = session.history[:-1]
                    prompt = [system, *history[reply.trimmed_messages :]]
                    self._scene.claims.append(oracle.Claim(order, [prompt], reply.text, True, reply))


def _request_objects() -> int:
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    return sum(
        number
        for kind, number in kinds.items()
        if kind.__name__ in _PER_REQUEST and str(kind.__module__).startswith("llama_actors")
    )
