"""Runs workloads, and writes their summary and the chart into docs/performance.md."""

import argparse
import platform
import re
import sys
from pathlib import Path

from benchmarks import report, rounds
from benchmarks.harness import Setup, Workload, discover
from benchmarks.peers import server_with
from benchmarks.results import Result
from llama_actors.llama.hardware import all_devices, gpus_among, label, usable_cores
from llama_actors.sources import resolve


def parse(workloads: dict[str, Workload]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(workloads)}")
    parser.add_argument("--rounds", type=int, help="exactly this many, however long they take")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--against", action="append", default=[], metavar="NAME", help="only these rivals")
    parser.add_argument(
        "--try",
        dest="trials",
        action="append",
        default=[],
        metavar="FLAGS",
        help="add llama-server with these",
    )
    parser.add_argument("--no-save", action="store_true", help="only print; --against and --try imply it")
    parser.add_argument("--show", action="store_true", help="only print the saved results, in full")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - workloads.keys():
        parser.error(f"there is no workload called {', '.join(unknown)}")
    if arguments.threads < 1 or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error("--rounds and --threads must be at least 1")
    return arguments


def processor() -> str:
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return name[1] if name else platform.machine()


def main() -> None:
    workloads = discover()
    arguments = parse(workloads)
    chosen = [workloads[name] for name in arguments.workloads or workloads]
    if arguments.show:
        print(*(report.section(*measured) for measured in report.saved(chosen)), sep="\n\n")
        return
    setup = Setup(resolve(arguments.model), arguments.threads, arguments.trials)
    only = [*arguments.against, *map(server_with, arguments.trials)] if arguments.against else []
    hardware = ", ".join([processor(), *map(label, gpus_among(all_devices()))])
    conditions = f"{Path(arguments.model).name}, {setup.threads} threads, {hardware}"
    failures = []
    for workload in chosen:
        try:
            result = Result(conditions, rounds.run(workload, setup, arguments.rounds, only))
        except ChildProcessError as error:
            failures.append(f"{workload.name}: {error}")
            continue
        print(report.section(workload, result), end="\n\n", flush=True)
        if not (arguments.no_save or arguments.against or arguments.trials):
            result.save(workload.name)
            report.publish(workloads.values())
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
