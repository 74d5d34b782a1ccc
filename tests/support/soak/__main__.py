"""Usage: python -m tests.support.soak [RUN=SIZE]... [seed=N]

The runs are mix=SECONDS, fleet=SECONDS, cancels=ROUNDS, worker_kills=KILLS and application_kills=KILLS.
"""

import random
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from tests.support.soak import drills
from tests.support.soak.fleet.run import fleet
from tests.support.soak.mix import mix

ASYNC_RUNS = {
    run.__name__: run for run in (fleet, drills.cancels, drills.worker_kills, drills.application_kills)
}


def parse(arguments: list[str]) -> dict[str, int]:
    pairs = [argument.partition("=")[::2] for argument in arguments]
    for name, number in pairs:
        if name not in ("mix", "seed", *ASYNC_RUNS) or not number.isdecimal():
            sys.exit(f"cannot make sense of {name}={number}\n{__doc__}")
    return {name: int(number) for name, number in pairs}


def table(counts: Counter[str]) -> str:
    rows = [f"| {name[0].upper()}{name[1:]} | {number:,} |" for name, number in sorted(counts.items())]
    return "\n".join(["| What | Count |", "|---|--:|", *rows])


def main() -> None:
    runs = parse(sys.argv[1:])
    seed = runs.pop("seed", random.getrandbits(32))
    for name, size in (runs or {"mix": 60}).items():
        print(f"{name}={size} seed={seed}", flush=True)
        with TemporaryDirectory() as scratch:
            arguments = Path(scratch), size, seed
            counts = mix(*arguments) if name == "mix" else anyio.run(ASYNC_RUNS[name], *arguments)
        print(f"No faults.\n\n{table(counts)}\n", flush=True)


if __name__ == "__main__":
    main()
