"""Usage: python -m benchmarks [WORKLOAD...] [--rounds N] [--model SOURCE] [--threads N]"""

import argparse
import asyncio

from benchmarks import embeddings, generation, server, sessions, speculation, typed
from benchmarks.harness import Setup
from llama_actors.engine.sizing import usable_cores
from llama_actors.models import resolve

WORKLOADS = {
    "one-stream": generation.one_stream,
    "eight-streams": generation.eight_streams,
    "stall": generation.stall,
    "cancel": generation.cancel,
    "isolation": generation.isolation,
    "chats": sessions.chats,
    "resume": sessions.resume,
    "idle": sessions.idle,
    "speculation": speculation.speed,
    "acceptance": speculation.acceptance,
    "server": server.overhead,
    "typed": typed.objects,
    "embed": embeddings.throughput,
    "embed-small-calls": embeddings.small_calls,
    "embed-query": embeddings.query,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload called {', '.join(unknown)}")
    setup = Setup(resolve(arguments.model), arguments.threads, arguments.rounds)
    for name in arguments.workloads or WORKLOADS:
        print(f"\n## {name}\n", flush=True)
        asyncio.run(WORKLOADS[name](setup))


main()
