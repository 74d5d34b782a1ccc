"""Rounds of work with a kill in each, and a rest after each at which nothing may be missing or left over."""

import pickle
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import anyio
import httpx
import numpy as np
import psycopg

from llama_actors import MTP, PromptLookup
from llama_actors.engine import grammar
from tests.embeddings.encoders import write_encoder
from tests.images.tiny_vision import KINDS, Seeing
from tests.speculation.drafters import write_pair
from tests.support.driving import gather
from tests.support.postgres import Proxy, Server, random_cuts, running_server
from tests.support.soak import oracle
from tests.support.soak.fleet.client import Client, Notes
from tests.support.soak.fleet.worker import CONTEXT_SIZE, Served
from tests.support.soak.fleet.workers import Workers
from tests.support.soak.mix import MOST_GROWTH, check_levels
from tests.support.soak.orders import choices
from tests.support.soak.vectors import undisturbed_vectors
from tests.support.tiny import WORDS

_CLIENTS, _ACTS = 6, 6
_HANG_SECONDS, _SETTLING_SECONDS = 600, 60
_FEWEST_ROUNDS = 60
"""To look for leaks. The first quarter must outlast the rise as models and RAM caches come into use."""
_MOST_GROWTH = MOST_GROWTH | {
    "native heap in kB": 2000,
    "threads, less those of pools": 2,  # A model starts one at its first image or snapshot.
    "descriptors, less those of connection pools": 2,
}
_LIVE_LEASES = "SELECT session FROM leases WHERE expires > extract(epoch FROM now()) * 1000000"
_TABLES = (
    "sessions",
    "turns",
    "leases",
    "journals",
    "records",
    "tool_runs",
    "images",
    "image_uses",
    "responses",
)


def write_models(folder: Path) -> dict[str, Served]:
    """Each has a folder, since a projector is found beside its model."""
    models = {}
    for number, kind in enumerate(KINDS):
        (home := folder / f"seeing-{number}").mkdir()
        speculation = MTP() if "hybrid" in kind else PromptLookup()
        models[kind] = Served(Seeing.write(kind, home).path, speculation, takes_images=True)
    for name in ("small model", "assistant", "eagle3", "dflash"):
        (home := folder / name).mkdir()
        pair = write_pair(name, home)
        models[name] = Served(pair.model, pair.speculation())
    write_encoder(folder / "encoder.gguf")
    (folder / "models").write_bytes(pickle.dumps(models))
    (folder / "tool runs").touch()
    return models


@dataclass
class Fleet:
    store: str
    folder: Path
    workers: Workers
    models: dict[str, Served]
    vectors: dict[str, np.ndarray]
    counts: Counter[str]
    rng: random.Random
    notes: Notes = field(default_factory=Notes)

    def client(self) -> Client:
        rng = random.Random(self.rng.random())
        return Client(self.workers, self.models, self.vectors, self.notes, self.counts, rng)

    def sql(self, query: str) -> set[Any]:
        with psycopg.connect(self.store, options="-c search_path=llama_actors") as connection:
            return {value for (value,) in connection.execute(query)}

    async def fill_grammar_caches(self) -> None:
        """The rounds would fill the survivor's so slowly that it would look like a leak."""
        for model, word in product(self.models, WORDS[: grammar._CACHE_SIZE]):
            body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
            await self.workers.post("survivor", "/v1/chat/completions", body | choices([word]))

    async def work(self) -> None:
        self.notes, done = Notes(), 0

        async def keep_acting(client: Client) -> None:
            nonlocal done
            for _ in range(_ACTS):
                await client.act()
                done += 1

        async def kill(rng: random.Random) -> None:
            moment = rng.randrange(_CLIENTS * (_ACTS - 1))
            while done < moment:
                await anyio.sleep(0.01)
            await anyio.sleep(rng.uniform(0, 0.3))
            await self.workers.kill()
            await self.workers.start("victim")

        clients = [self.client() for _ in range(_CLIENTS)]
        await gather(kill(self.rng), *map(keep_acting, clients))

    async def check(self) -> None:
        """Hold the store to what the clients were told."""
        notes, client = self.notes, self.client()
        for role in self.workers.urls:
            await _eventually_none(f"requests of the {role}", lambda: self._busy(role))  # noqa: B023
        for (model, name), history in notes.histories.items():
            assert await client.history(model, name) == history, f"history: {name} has changed"
        messages = [message for history in notes.histories.values() for message in history]
        digests = {image.digest for message in messages for image in message.images}
        assert digests <= self.sql("SELECT digest FROM images"), "lost: an image"

        runs = Counter(map(int, (self.folder / "tool runs").read_text().split()))
        assert max(runs.values(), default=0) <= 1, "doubled: a tool ran twice"
        assert notes.tool_results <= runs.keys(), "a tool's result was made up"
        self.counts["tool runs"] = len(runs)

        stored = self.sql("SELECT id FROM responses")
        assert notes.responses <= stored, "lost: a response"
        assert len(stored - notes.responses) <= notes.unanswered_responses, "doubled: a response"
        for model, claims in notes.claims.items():
            self.counts.update(await oracle.verify(self.models[model].path, claims, CONTEXT_SIZE))

    async def clear(self) -> None:
        """Delete all that a client can name. Then the store must be empty."""

        async def rows(query: str) -> set[Any]:
            return self.sql(query)

        client = self.client()
        for identifier in self.sql("SELECT id FROM responses"):
            await self.workers.insist(self.rng, "DELETE", f"/v1/responses/{identifier}")
        await _eventually_none("leases", lambda: rows(_LIVE_LEASES))
        await gather(*(client.delete(*chat) for chat in self.notes.histories))
        for table in _TABLES:
            await _eventually_none(table, lambda: rows(f"SELECT {table}::text FROM {table}"))  # noqa: B023
        assert not self.workers.complaints(), "a worker has complained"

    async def _busy(self, role: str) -> list[str]:
        return (await self.workers.get(role, "/stats"))["busy"]


async def _eventually_none(what: str, find: Callable[[], Awaitable[Any]]) -> None:
    deadline = time.monotonic() + _SETTLING_SECONDS
    while found := await find():
        assert time.monotonic() < deadline, f"leak: {what}: {str(found)[:1000]}"
        await anyio.sleep(0.05)


@asynccontextmanager
async def open_fleet(server: Server, folder: Path, seed: int) -> AsyncIterator[Fleet]:
    models, store, counts = write_models(folder), server.new_database(), Counter[str]()
    vectors = await undisturbed_vectors(folder / "encoder.gguf")
    limits = httpx.Limits(max_keepalive_connections=0)
    cuts = random_cuts(seed)
    # A worker whose first login fails does not start, so start-up and password messages are spared.
    with Proxy(server, lambda data: data[:1] not in b"\0p" and cuts(data)) as proxy:
        async with httpx.AsyncClient(trust_env=False, timeout=None, limits=limits) as client:
            workers = Workers(proxy.url(store), folder, client, counts)
            try:
                await gather(workers.start("survivor"), workers.start("victim"))
                yield Fleet(store, folder, workers, models, vectors, counts, random.Random(seed))
                await workers.stop()
                assert not workers.complaints(), "a worker has complained"
            finally:
                await workers.close()
                print(*workers.complaints(), sep="\n", file=sys.stderr)
    counts["connections to the store cut"] = proxy.cut_count


async def fleet(folder: Path, seconds: int, seed: int) -> Counter[str]:
    levels = defaultdict[str, list[int]](list)
    with running_server() as server:
        async with open_fleet(server, folder, seed) as run:
            await run.fill_grammar_caches()
            deadline = time.monotonic() + seconds
            while not levels or time.monotonic() < deadline:
                with anyio.fail_after(_HANG_SECONDS):
                    await run.work()
                    await run.check()
                    await run.clear()
                readings = await run.workers.get("survivor", "/levels")
                print(f"round {run.counts['kills']}: {readings}", file=sys.stderr)
                for name, reading in readings.items():
                    levels[name].append(reading)
            for name, drafted in (await run.workers.get("survivor", "/stats"))["drafted"].items():
                run.counts[f"tokens drafted by the survivor: {name}"] = drafted
    if run.counts["kills"] < _FEWEST_ROUNDS:
        print(f"Leaks were not checked, since that takes {_FEWEST_ROUNDS} rounds.", file=sys.stderr)
        return run.counts
    return run.counts + check_levels(levels, _MOST_GROWTH)
