"""How often an agent loop and typed extraction succeed, on our server and on llama-server.

Both get the same file, and the same greedy requests from OpenAI's client. The tasks are in tasks.py.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import openai
from pydantic import BaseModel, ValidationError

from benchmarks.harness import Setup
from benchmarks.peers import OURS, SERVER, Server, open_llama_server, open_our_server
from benchmarks.report import table
from benchmarks.tasks import AGENT_SYSTEM, QUESTIONS, RECORDS, TOOLS, Question
from llama_actors.llama.hardware import usable_cores
from llama_actors.sources import resolve
from tools import upstream

RIGHT = "right"
MOST_ROUNDS = 4
AT_ONCE = 4
REQUEST: dict[str, Any] = {"model": "any", "temperature": 0, "max_tokens": 128}
SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": tool.description,
            "parameters": {
                "type": "object",
                "properties": {tool.parameter: {"type": tool.type}},
                "required": [tool.parameter],
            },
        },
    }
    for name, tool in TOOLS.items()
]

_SERVERS: dict[str, tuple[Callable[..., AbstractAsyncContextManager[Server]], list[str]]] = {
    OURS: (open_our_server, ["--slots", str(AT_ONCE), "--context-size", "2048"]),
    SERVER: (open_llama_server, ["--parallel", str(AT_ONCE), "--ctx-size", str(AT_ONCE * 2048)]),
}
_OWN_TEMPLATE = "own"


@dataclass(frozen=True)
class Attempt:
    kind: str
    outcome: str
    messages: list[Any]


async def run_agent(client: openai.AsyncOpenAI, question: Question, messages: list[Any]) -> str:
    """The usual loop, which adds to `messages` as it goes. Return `RIGHT`, or what went wrong."""
    messages += [{"role": "system", "content": AGENT_SYSTEM}, {"role": "user", "content": question.text}]
    made = set()
    for _ in range(MOST_ROUNDS):
        choice = (await client.chat.completions.create(messages=messages, tools=SCHEMAS, **REQUEST)).choices[
            0
        ]
        messages.append(choice.message.model_dump(exclude_none=True))
        if choice.finish_reason == "length":
            return "cut short"
        if not choice.message.tool_calls:
            if not made.issuperset(question.calls):
                return "a call missing" if made else "no call"
            text = choice.message.content or ""
            has_facts = all(re.search(rf"\b{fact}\b", text, re.IGNORECASE) for fact in question.facts)
            return RIGHT if has_facts else "wrong answer"
        for call in choice.message.tool_calls:
            key, result = _look_up(call.function.name, call.function.arguments)
            made.add((call.function.name, key))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    return "never answered"


def _look_up(name: str, arguments: str) -> tuple[object, object]:
    """The row's key, and the row. As in a real agent, a bad call gets an error that the model can read."""
    try:
        key = json.loads(arguments)[TOOLS[name].parameter]
        key = key.lower() if isinstance(key, str) else key
        return key, TOOLS[name].rows[key]
    except (KeyError, TypeError, ValueError):
        return None, {"error": "not found"}


async def extract(client: openai.AsyncOpenAI, record: tuple[str, BaseModel], messages: list[Any]) -> str:
    text, expected = record
    messages += [{"role": "system", "content": expected.__doc__}, {"role": "user", "content": text}]
    try:
        reply = await client.chat.completions.parse(
            messages=messages, response_format=type(expected), **REQUEST
        )
    except openai.LengthFinishReasonError:
        return "cut short"
    except ValidationError:
        return "invalid"
    message = reply.choices[0].message
    messages.append({"role": "assistant", "content": message.content})
    if message.parsed is None:
        return "invalid"
    return (
        RIGHT
        if message.parsed.model_dump_json().lower() == expected.model_dump_json().lower()
        else "wrong value"
    )


SUITES: dict[str, tuple[Callable[..., Any], list[tuple[str, Any]]]] = {
    "agent": (run_agent, [(kind, each) for kind, questions in QUESTIONS.items() for each in questions]),
    "extraction": (extract, [(kind, each) for kind, records in RECORDS.items() for each in records.items()]),
}


async def run_suite(client: openai.AsyncOpenAI, suite: str) -> list[Attempt]:
    solve, tasks = SUITES[suite]
    places = asyncio.Semaphore(AT_ONCE)

    async def attempt(kind: str, task: Any) -> Attempt:
        messages: list[Any] = []
        async with places:
            try:
                return Attempt(kind, await solve(client, task, messages), messages)
            except openai.APIStatusError as error:
                return Attempt(kind, f"status {error.status_code}", [*messages, error.message])

    return await asyncio.gather(*(attempt(kind, task) for kind, task in tasks))


def summary(attempts: list[Attempt]) -> dict[str, str]:
    right = Counter(attempt.kind for attempt in attempts if attempt.outcome == RIGHT)
    failures = Counter(attempt.outcome for attempt in attempts if attempt.outcome != RIGHT)
    totals = Counter(attempt.kind for attempt in attempts)
    return {
        **{kind: f"{right[kind]} of {total}" for kind, total in totals.items()},
        "All": f"{right.total()} of {len(attempts)}",
        "Failures": ", ".join(f"{outcome} {count}" for outcome, count in failures.most_common()),
    }


async def run(arguments: argparse.Namespace) -> None:
    setup = Setup(resolve(arguments.model), arguments.threads)
    rows = []
    for template in arguments.template or [_OWN_TEMPLATE]:
        file = upstream.source() / "models" / "templates" / f"{template}.jinja"
        override = [] if template == _OWN_TEMPLATE else ["--chat-template-file", str(file)]
        for name in arguments.server or _SERVERS:
            opening, flags = _SERVERS[name]
            async with (
                opening(setup, *flags, *override) as server,
                openai.AsyncOpenAI(
                    base_url=f"{server.address}/v1", api_key="unused", max_retries=0
                ) as client,
            ):
                attempts = await run_suite(client, arguments.suite)
            contender = {"Server": name, "Template": template}
            rows.append(contender | summary(attempts))
            if arguments.transcripts:
                with arguments.transcripts.open("a") as lines:
                    lines.writelines(json.dumps(contender | asdict(each)) + "\n" for each in attempts)
    print(table(list(rows[0]), [list(row.values()) for row in rows]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--server", action="append", choices=_SERVERS, help="only this one")
    parser.add_argument(
        "--template",
        action="append",
        metavar="NAME",
        help=f"one of llama.cpp's models/templates, or {_OWN_TEMPLATE} for the file's; may be repeated",
    )
    parser.add_argument("--transcripts", type=Path, metavar="FILE", help="add each attempt as a line of JSON")
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
