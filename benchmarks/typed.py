"""Typed objects, and what their masks cost."""

import json
from contextlib import aclosing
from functools import partial
from time import perf_counter
from typing import Literal
from unittest.mock import patch

import msgspec

from benchmarks.harness import Figures, Setup, compare
from benchmarks.peers import LlamaServer, Ours, open_llama_server, open_ours, user
from llama_actors.engine.engine import Engine
from llama_actors.engine.job import Job

OBJECTS = 6


class Ticket(msgspec.Struct, forbid_unknown_fields=True):
    customer_sentiment_category: Literal["positive", "neutral", "negative"]
    requires_immediate_human_attention: bool
    responsible_department_name: Literal["billing", "shipping", "technical"]
    estimated_priority_from_one_to_five: Literal[1, 2, 3, 4, 5]


async def objects(setup: Setup) -> None:
    """One request after another, each for a four-field object with long keys."""

    async def from_ours(ours: Ours, text: str) -> Ticket:
        return (await ours.model.generate(text, type=Ticket, temperature=0)).value

    async def from_server(server: LlamaServer, text: str) -> Ticket:
        shape = {
            "type": "json_schema",
            "json_schema": {"schema": msgspec.json.schema(Ticket)["$defs"]["Ticket"]},
        }
        body = {"messages": user(text), "temperature": 0, "response_format": shape}
        async with aclosing(server.post("/v1/chat/completions", body)) as lines:
            response = json.loads(b"".join([line async for line in lines]))
        return msgspec.json.decode(response["choices"][0]["message"]["content"], type=Ticket)

    async def workload(ask, number: int) -> Figures:
        began = perf_counter()
        for order in range(OBJECTS):
            await ask(f"Classify this ticket as JSON: order {number}{order} came late and broken.")
        return {"objects/s": OBJECTS / (perf_counter() - began)}

    async with open_ours(setup) as ours, open_llama_server(setup) as server:
        asks = {"llama_actors": partial(from_ours, ours), "llama-server": partial(from_server, server)}
        for ask in asks.values():
            await ask("Warm up.")
        await compare({name: partial(workload, ask) for name, ask in asks.items()}, setup.rounds)

        seconds = {"constrain": 0.0, "step": 0.0}
        with _timed(Job, "constrain", seconds), _timed(Engine, "step", seconds):
            await workload(asks["llama_actors"], setup.rounds)
        print(f"\nMasks took {100 * seconds['constrain'] / seconds['step']:.2f}% of the time in steps.")


def _timed(owner: type, name: str, seconds: dict[str, float]):
    original = getattr(owner, name)

    def wrapper(*arguments):
        began = perf_counter()
        try:
            return original(*arguments)
        finally:
            seconds[name] += perf_counter() - began

    return patch.object(owner, name, wrapper)
