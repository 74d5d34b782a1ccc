"""Typed extraction. The model can write only what fits the class, so there is nothing to retry.

Usage: extraction.py [MODEL]
"""

import asyncio
import sys
from dataclasses import dataclass
from typing import Literal

from llama_actors import open_model

EMAIL = "Hello, this is Andes Wool. Please pay 240 euros for the six blankets that we sent you."


@dataclass
class Invoice:
    vendor: str
    total: int
    currency: Literal["EUR", "GBP", "USD"]


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_model(source) as model:
        prompt = f"{EMAIL}\n\nGive this invoice's vendor, total and currency as JSON."
        reply = await model.generate(prompt, type=Invoice, temperature=0, max_tokens=200)
        print(reply.value)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
