"""How many replicas and events one application process can drive.

Usage: python -m benchmarks.ceiling [--ray] REPLICASxSTREAMS...

Scripted replicas take 50 steps a second, and every token is read as an event. The engines need cores of their
own, which a small machine lacks, so the ceiling is the rate divided by the application's share of one core.
"""

import argparse
import asyncio
import time
from contextlib import ExitStack

from benchmarks.paced import REPLY_TOKENS, PacedSpec
from llama_actors import Model, Ray, open_model
from llama_actors.hosting.actor import SCRIPTS, connect
from llama_actors.hosting.files import Origin
from llama_actors.hosting.link import Link
from llama_actors.hosting.options import Isolation
from llama_actors.llama.backend import ModelHostSpec
from llama_actors.testing import Script
from llama_actors.validation import absolute

_STEPS_PER_SECOND = 50
_SECONDS = 5


async def measure(isolation: Isolation, replicas: int, streams: int) -> str:
    def paced(spec: ModelHostSpec, where: Isolation) -> Link:
        return connect(PacedSpec(spec.weights, _STEPS_PER_SECOND), where, Origin(str(script), None))

    async def keep_reading(model: Model) -> None:
        while True:
            async with model.stream("Go on.", max_tokens=REPLY_TOKENS) as stream:
                async for _ in stream:
                    pass

    script = Script("")
    SCRIPTS[absolute(script)] = paced
    async with open_model(script, isolation=isolation, replicas=replicas, slots=streams) as model:
        readers = [asyncio.create_task(keep_reading(model)) for _ in range(replicas * streams)]
        await asyncio.sleep(1)
        tokens, began, used = model.stats().completion_tokens, time.perf_counter(), time.process_time()
        await asyncio.sleep(_SECONDS)
        seconds = time.perf_counter() - began
        rate, share = (
            (model.stats().completion_tokens - tokens) / seconds,
            (time.process_time() - used) / seconds,
        )
        for reader in readers:
            reader.cancel()
    most = rate / share
    cells = [replicas, streams, f"{rate:,.0f}", f"{share:.0%}", f"{most:,.0f}"]
    return f"| {' | '.join(map(str, cells))} | {most / streams / _STEPS_PER_SECOND:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true", help="on a cluster of its own; see `make test-ray`")
    parser.add_argument("shapes", nargs="+", metavar="REPLICASxSTREAMS")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        if arguments.ray:
            from tests.replicas import nodes

            stack.enter_context(nodes.running()).add(num_cpus=2)
        print("| Replicas | Streams each | Events/s | Of a core | Ceiling, events/s | Ceiling, replicas |")
        for shape in arguments.shapes:
            replicas, streams = map(int, shape.split("x"))
            print(asyncio.run(measure(Ray(cpus=0) if arguments.ray else "process", replicas, streams)))


if __name__ == "__main__":
    main()
