"""Typed objects."""

from time import perf_counter
from typing import Literal

import msgspec

from benchmarks.harness import Contenders, Figures, Goal, Setup, workload
from benchmarks.peers import PYTHON, SERVER, Peer, field, server_with

OBJECTS = 3
_RATE = "objects/s"
_RIVALS = [SERVER, server_with("-kvu --cache-ram 0"), PYTHON]


class Ticket(msgspec.Struct, forbid_unknown_fields=True):
    customer_sentiment_category: Literal["positive", "neutral", "negative"]
    requires_immediate_human_attention: bool
    responsible_department_name: Literal["billing", "shipping", "technical"]
    estimated_priority_from_one_to_five: Literal[1, 2, 3, 4, 5]


@workload("typed", seconds=55, goals=[Goal(_RATE, _RIVALS, at_least=1.8)])
def objects(setup: Setup) -> Contenders:
    """Typed objects

    One request after another, each for a four-field JSON object with long keys. The first round includes
    compiling the grammar.
    """
    schema = msgspec.json.schema(Ticket)["$defs"]["Ticket"]

    async def measure(peer: Peer, number: int) -> Figures:
        began = perf_counter()
        for order in range(OBJECTS):
            prompt = f"Classify this ticket as JSON: order {number}{order} came late and broken."
            msgspec.json.decode(await peer.json(prompt, schema), type=Ticket)
        return {_RATE: OBJECTS / (perf_counter() - began)}

    return field(setup, measure, _RIVALS)
