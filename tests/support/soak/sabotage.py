"""Breaks things under the users' feet, and keeps count of what that should have cost."""

import os
import random
import signal
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llama_actors import Embedder, Model
from tests.support.driving import before, until
from tests.support.soak.watch import Watch

_CRASHES = ("worker kills", "embedding worker kills", "failed decodes")


def worker_pids(handle: Model | Embedder) -> list[int]:
    return [replica.pid for replica in handle.stats().replicas if replica.pid != os.getpid()]


async def kill_worker(handle: Model | Embedder, rng: random.Random) -> int:
    """Return its process id, once another has taken its place."""
    victim = rng.choice(worker_pids(handle))
    os.kill(victim, signal.SIGKILL)
    await until(lambda: victim not in worker_pids(handle))
    return victim


class Saboteur:
    """One blow at a time, each after the last has healed."""

    def __init__(self, model: Model, pool: Embedder, snapshots: Path, watch: Watch) -> None:
        self.counts = Counter[str]()
        self.victims: list[int] = []
        self.healed = 0
        self._begun = 0
        self._model, self._pool, self._snapshots, self._watch = model, pool, snapshots, watch

    def blows_since(self, healed: int) -> int:
        """How many can have been felt by what began when `self.healed` had this value."""
        return self._begun - healed

    async def strike(self, rng: random.Random, is_quiet: Callable[[], bool]) -> None:
        self._begun += 1
        if rng.random() < 0.2:
            self._damage_snapshots(rng)
        elif not worker_pids(self._model):
            await self._fail_a_decode(is_quiet)
        elif rng.random() < 0.75:
            self.victims.append(await kill_worker(self._model, rng))
            self.counts["worker kills"] += 1
        else:
            self.victims.append(await kill_worker(self._pool, rng))
            self.counts["embedding worker kills"] += 1
        self.healed += 1

    def check_cost(self) -> None:
        """Nothing but a blow may cause a restart or a complaint, and each causes just one."""
        counts, crashes = self.counts, sum(self.counts[name] for name in _CRASHES)
        restarts = self._model.stats().restarts, self._pool.stats().restarts
        earned = counts["worker kills"] + counts["failed decodes"], counts["embedding worker kills"]
        assert restarts == earned, f"failures stay small: {restarts} restarts after {counts}"
        expected = Counter({"child crashed": crashes, "restarting child": crashes})
        expected["dedicated engine crashed"] = counts["failed decodes in dedicated sessions"]
        if counts["snapshots damaged"]:
            expected["snapshot dropped"] = self._watch.complaints["snapshot dropped"]
        assert self._watch.complaints == expected, (
            f"failures stay small: after {counts} the log has {self._watch.complaints}: "
            f"{self._watch.last_complaints}"
        )

    async def _fail_a_decode(self, is_quiet: Callable[[], bool]) -> None:
        once, struck = threading.Lock(), []

        def fail(*arguments: object) -> None:
            if once.acquire(blocking=False):
                struck.append(threading.current_thread().name)
                raise RuntimeError("sabotage")

        def recoveries() -> int:
            return self._model.stats().restarts + self._watch.complaints["dedicated engine crashed"]

        earlier = recoveries()
        with before("run", fail):
            await until(lambda: struck or is_quiet())
        if not once.acquire(blocking=False):
            await until(lambda: recoveries() > earlier)
            shared = struck[0].endswith("decode-0")
            self.counts["failed decodes" if shared else "failed decodes in dedicated sessions"] += 1

    def _damage_snapshots(self, rng: random.Random) -> None:
        """A few bytes of each, so that llama.cpp would take the state and compute nonsense from it."""
        for path in self._snapshots.glob("*.kv"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                self.counts["snapshots damaged"] += 1
                file.seek(int(rng.random() * os.fstat(file.fileno()).st_size))
                file.truncate() if rng.random() < 0.3 else file.write(b"\x7f" * 64)
