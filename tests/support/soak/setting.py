"""The models, and how one episode opens them."""

import random
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llama_actors import MTP, Draft, Embedder, Model, PromptLookup, open_embedder
from tests.embeddings.encoders import write_encoder
from tests.speculation.drafters import write_dflash, write_eagle3
from tests.support import tiny
from tests.support.driving import open_tiny

LOOPS = ("asyncio", "trio")
CONTEXT_SIZE = 1280
USERS = 6
CHATS_PER_USER = 3

_WRITERS = {
    "dense": tiny.write_dense,
    "hybrid": tiny.write_hybrid,
    "sliding window": tiny.write_sliding_window,
    "encoder": write_encoder,
    "eagle3": write_eagle3,
    "dflash": write_dflash,
}
_SPECULATIONS = {"off": "off", "auto": "auto", "lookup": PromptLookup(), "MTP": MTP()}
_DRAFTERS = {
    "dense": ["eagle3", "dflash", "hybrid"],
    "hybrid": ["MTP", "MTP", "dense"],
    "sliding window": ["dense"],
}
_ENDLESS = 10**6
_AMPLE_BYTES = 1 << 26


def write_models(folder: Path) -> dict[str, Path]:
    return {name: write(folder / f"{name}.gguf") for name, write in _WRITERS.items()}


@dataclass(frozen=True, kw_only=True)
class Setting:
    loop: str = "asyncio"
    model: str = "hybrid"
    speculation: str = "MTP"
    """Or the name of the file that drafts."""
    isolation: str = "thread"
    replicas: int = 1
    slots: int = 4
    cramped: bool = False
    """Whether all the slots share the cells of one sequence, so that requests are paused."""
    ram_cache_bytes: int = _AMPLE_BYTES
    max_queue: int | None = None
    batch_size: int = 64
    blows: tuple[int, ...] = (2,)
    """For each round, how many times something is broken."""
    acts: int = 12
    """Of each user in a round."""

    @classmethod
    def draw(cls, rng: random.Random) -> "Setting":
        model = rng.choice(["dense", "dense", "hybrid", "hybrid", "hybrid", "sliding window"])
        return cls(
            loop=rng.choice(LOOPS),
            model=model,
            speculation=rng.choice(["off", "auto", "lookup", *_DRAFTERS[model]]),
            isolation=rng.choice(["thread", "process"]),
            replicas=rng.choice([1, 1, 2]),
            slots=rng.choice([1, 2, 4, 4, 8]),
            cramped=rng.random() < 0.3,
            ram_cache_bytes=rng.choice([0, 1 << 21, _AMPLE_BYTES]),
            max_queue=rng.choice([None, None, None, 2]),
            batch_size=rng.choice([32, 64, 256]),
            blows=tuple(rng.choices([0, 1, 2, 4], k=rng.choice([1, 2, 3, 5]))),
        )

    @property
    def keeps_each_sessions_state(self) -> bool:
        """In a cramped cache, a snapshot may not fit beside the running requests."""
        return not self.cramped

    def open_model(self, path: Path, folder: Path, **changes: Any) -> AbstractAsyncContextManager[Model]:
        options = {
            "speculation": _SPECULATIONS.get(self.speculation) or Draft(path.with_stem(self.speculation), 3),
            "isolation": self.isolation,
            "replicas": self.replicas,
            "slots": self.slots,
            "context_size": CONTEXT_SIZE,
            "cache_size": CONTEXT_SIZE * (1 if self.cramped else self.slots + 1),
            "ram_cache_bytes": self.ram_cache_bytes,
            "max_queue": self.max_queue,
            "batch_size": self.batch_size,
            "store": folder / "chats.db",
            "cache_dir": folder / "snapshots",
            "max_dedicated_sessions": USERS * CHATS_PER_USER,
            "max_restarts": _ENDLESS,
        }
        return open_tiny(path, **options | changes)

    def open_pool(self, path: Path) -> AbstractAsyncContextManager[Embedder]:
        hosting = {"isolation": self.isolation, "replicas": self.replicas, "max_restarts": _ENDLESS}
        return open_embedder(path, workers=2, threads=2, **hosting)
