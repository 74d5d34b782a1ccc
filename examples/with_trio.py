"""The same API on trio: nurseries batch, and cancel scopes cancel. It needs trio.

Usage: with_trio.py [MODEL]
"""

import sys

import trio

from llama_actors import Model, open_model


async def ask(model: Model, country: str) -> None:
    with trio.move_on_after(60):
        reply = await model.generate(f"What is the capital of {country}?", max_tokens=20, temperature=0)
        print(f"{country}: {reply.text}")


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_model(source) as model, trio.open_nursery() as nursery:
        for country in ["France", "Japan", "Peru"]:
            nursery.start_soon(ask, model, country)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
