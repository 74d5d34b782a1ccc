"""An actor of your own, in the same tree as the model that it uses. A bad message crashes only it.

Usage: custom_actor.py [MODEL]
"""

import asyncio
import sys
from functools import partial

from llama_actors import Actor, ActorCrashed, ActorSpec, Model, ModelSpec, open_supervisor


class Triage(Actor[dict[str, str], str]):
    def __init__(self, model: Model) -> None:
        self.model = model

    async def receive(self, message: dict[str, str]) -> str:
        prompt = f"In one word, what is this complaint about?\n\n{message['text']}"
        reply = await self.model.generate(prompt, choices=["billing", "shipping", "other"], temperature=0)
        return reply.text


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_supervisor("rest_for_one") as supervisor:
        model = await supervisor.start(ModelSpec(source))
        triage = await supervisor.start(ActorSpec(partial(Triage, model)), name="triage")
        for ticket in [{"text": "My card was billed twice."}, {}, {"text": "Shipping is far too slow."}]:
            try:
                print(ticket, "->", await triage.ask(ticket))
            except ActorCrashed as error:
                print(ticket, "->", repr(error.__cause__))
        print(supervisor.tree())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
