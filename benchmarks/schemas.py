"""Checks that real JSON schemas are either enforced or refused.

    python -m benchmarks.schemas FOLDER [--model SOURCE]

FOLDER holds schemas at any depth, such as `data/` in https://github.com/guidance-ai/jsonschemabench.
The exit status is 1 if any finished output fails `jsonschema`, or any request fails in another way.
"""

import argparse
import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import anyio
import jsonschema

import llama_actors
from llama_actors.errors import InvalidConstraint, InvalidOutput

SEED = 0
PROMPT = "Write a short example of a JSON value."
OUTCOMES = ("valid", "refused", "cut short", "invalid", "failed")


def sample(folder: Path, count: int) -> list[Path]:
    paths = sorted(folder.rglob("*.json"))
    return random.Random(SEED).sample(paths, min(count, len(paths)))


def violation(schema: Any, text: str) -> str | None:
    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    errors = validator(schema, format_checker=validator.FORMAT_CHECKER).iter_errors(json.loads(text))
    error = jsonschema.exceptions.best_match(errors)
    return error and f"{error.validator} at {error.json_path}: {error.message}"


async def attempt(model: Any, schema: Any, max_tokens: int) -> tuple[str, str]:
    try:
        reply = await model.generate(PROMPT, json_schema=schema, max_tokens=max_tokens, seed=SEED)
    except InvalidConstraint as error:
        return "refused", str(error)
    except InvalidOutput as error:
        cut_short = error.reply is not None and error.reply.finish_reason == "length"
        return "cut short" if cut_short else "invalid", str(error)
    except llama_actors.LlamaError as error:
        return "failed", repr(error)
    problem = violation(schema, reply.text)
    return ("invalid", problem) if problem else ("valid", "")


async def run(arguments: argparse.Namespace) -> Counter[str]:
    counts: Counter[str] = Counter()
    paths = iter(sample(arguments.folder, arguments.count))

    async def work(model: Any) -> None:
        for path in paths:
            outcome, detail = await attempt(model, json.loads(path.read_bytes()), arguments.max_tokens)
            counts[outcome] += 1
            if outcome not in ("valid", "cut short"):
                print(f"{outcome}: {path.name}: {' '.join(detail.split())[:200]}", flush=True)

    async with (
        llama_actors.open_model(arguments.model, slots=arguments.slots) as model,
        anyio.create_task_group() as group,
    ):
        for _ in range(arguments.slots):
            group.start_soon(work, model)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--slots", type=int, default=8)
    arguments = parser.parse_args()
    if not any(arguments.folder.rglob("*.json")):
        parser.error(f"{arguments.folder} holds no .json files")
    counts = anyio.run(run, arguments)
    print(f"{counts.total()} schemas:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    sys.exit(1 if counts["invalid"] or counts["failed"] else 0)


if __name__ == "__main__":
    main()
