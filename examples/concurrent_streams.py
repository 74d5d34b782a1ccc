"""Several streams at once. Nothing asks for batching: calls that overlap are decoded together.

Usage: concurrent_streams.py [MODEL]
"""

import asyncio
import sys

from llama_actors import Model, Text, open_model


async def describe(model: Model, animal: str) -> None:
    async with model.stream(f"Describe a {animal} in one sentence.", max_tokens=30) as stream:
        async for event in stream:
            if isinstance(event, Text):
                print(f"{animal:>8}: {event.text!r}")


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_model(source) as model:
        await asyncio.gather(*(describe(model, animal) for animal in ["llama", "penguin", "whale"]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
