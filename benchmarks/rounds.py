"""Gives each of a workload's contenders a process, and has them take turns."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import count
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import TypeAlias

from benchmarks.harness import PEAK_MEMORY, Contender, Figures, Setup, Workload

Runs: TypeAlias = dict[str, list[Figures]]
"""Each contender's figures, by round."""

_FEWEST_ROUNDS = 3
_CLOSING_SECONDS = 30


def run(workload: Workload, setup: Setup, rounds: int | None, only: list[str]) -> Runs:
    """The order turns round each time, so that drift in the machine falls on all alike."""
    subject, *rivals = workload.contenders(setup)
    names = [subject, *(name for name in rivals if not only or name in only)]
    runs: Runs = {name: [] for name in names}
    last_seconds = dict.fromkeys(names, 0.0)
    deadline = perf_counter() + workload.seconds
    with ExitStack() as stack:
        pipes = {name: stack.enter_context(_process(workload, name, setup)) for name in names}
        for name in names:
            _receive(name, pipes[name])
        for number in range(rounds) if rounds else count():
            playing = [
                name for name in names if rounds or number < workload.most_rounds.get(name, number + 1)
            ]
            fits = perf_counter() + sum(last_seconds[name] for name in playing) < deadline
            if not (rounds or fits or number < _FEWEST_ROUNDS):
                break
            for name in playing[:: -1 if number % 2 else 1]:
                began = perf_counter()
                pipes[name].send(number)
                runs[name].append(_receive(name, pipes[name]))
                last_seconds[name] = perf_counter() - began
                print(f"round {number + 1}, {name}: {last_seconds[name]:.1f} s", file=sys.stderr)
    return runs


def peak_memory(pid: int | str) -> Figures:
    """Resident, mapped weights included, summed over a process and its children. Only Linux tells."""
    return {PEAK_MEMORY: kibibytes * 1024 / 1e6} if (kibibytes := _peak_kibibytes(pid)) else {}


def _peak_kibibytes(pid: int | str) -> int:
    folder, total = Path(f"/proc/{pid}"), 0
    with suppress(OSError):
        lines = (folder / "status").read_text().splitlines()
        total += sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
        for children in folder.glob("task/*/children"):
            total += sum(map(_peak_kibibytes, children.read_text().split()))
    return total


@contextmanager
def _process(workload: Workload, name: str, setup: Setup) -> Iterator[Connection]:
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = workload.contenders.__module__, workload.name, name, setup, theirs
    process = context.Process(target=_contend, args=arguments)
    with theirs:
        process.start()
    try:
        with ours:
            yield ours
    finally:
        process.join(_CLOSING_SECONDS)
        process.kill()


def _receive(name: str, pipe: Connection) -> Figures:
    try:
        figures: Figures = pipe.recv()
    except EOFError:
        raise ChildProcessError(f"the contender {name!r} failed") from None
    return figures


def _contend(module: str, workload_name: str, name: str, setup: Setup, pipe: Connection) -> None:
    workloads = [value for value in vars(import_module(module)).values() if isinstance(value, Workload)]
    workload = next(each for each in workloads if each.name == workload_name)
    asyncio.run(_play(workload.contenders(setup)[name], pipe))


async def _play(contender: Contender, pipe: Connection) -> None:
    async with contender as play_round:
        pipe.send({})
        while (number := await asyncio.to_thread(_next_round, pipe)) is not None:
            figures = await play_round(number)
            pipe.send({**peak_memory("self"), **figures})


def _next_round(pipe: Connection) -> int | None:
    with suppress(EOFError, ConnectionError):
        return int(pipe.recv())
    return None
