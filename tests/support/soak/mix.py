"""Episode after episode, each in a setting of its own, for as long as asked."""

import faulthandler
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import anyio

from tests.support.levels import allocations
from tests.support.soak.episode import run_episode
from tests.support.soak.setting import LOOPS, Setting, write_models

_STUCK_SECONDS = 900
MOST_GROWTH = {"native heap in kB": 8000, "Python allocations": 20_000}


def mix(folder: Path, seconds: int, seed: int) -> Counter[str]:
    """Each episode's seed follows from the last, so a run can begin again at any of them."""
    models, counts = write_models(folder), Counter[str]()
    levels = defaultdict[str, list[int]](list)
    for loop in LOOPS:  # Or importing one, late in a run, would look like a leak.
        anyio.run(anyio.sleep, 0, backend=loop)
    deadline = time.monotonic() + seconds
    while not counts or time.monotonic() < deadline:
        rng = random.Random(seed)
        setting = Setting.draw(rng)
        print(f"seed={seed} {setting}", file=sys.stderr)
        faulthandler.dump_traceback_later(_STUCK_SECONDS, exit=True)  # A shutdown cannot be cancelled.
        try:
            counts += run_episode(models, setting, seed)
        except BaseException as fault:
            fault.add_note(f'To run this episode again: make soak ARGS="mix=1 seed={seed}"')
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        for name, reading in allocations().items():
            levels[name].append(reading)
        seed = rng.getrandbits(32)
    return counts + check_levels(levels, MOST_GROWTH)


def check_levels(levels: dict[str, list[int]], most_growth: dict[str, int]) -> Counter[str]:
    counts = Counter[str]()
    for name, readings in levels.items():
        early, late = check_level(name, readings, most_growth[name])
        counts.update({f"{name}, early": early, f"{name}, late": late})
    return counts


def check_level(name: str, readings: list[int], most_growth: int) -> tuple[int, int]:
    """Caches fill and empty, so compare the most of the first quarter with the least of the last."""
    quarter = max(len(readings) // 4, 1)
    early, late = max(readings[:quarter]), min(readings[-quarter:])
    assert late - early <= most_growth, f"leak: {name}, at each rest: {readings}"
    return early, late
