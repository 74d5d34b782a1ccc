"""Four chats stream at once on one model, and one of them is cancelled part-way.

Usage: demo.py [MODEL]
"""

import asyncio
import sys

from rich.console import Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text as Plain

from llama_actors import Done, Model, Text, open_model

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short poem about llamas.",
    "Give me three tips for better sleep.",
    "Tell me a very long story.",
]


async def chat(model: Model, question: str, panel: Panel, cancel_after: int | None) -> None:
    reply = panel.renderable = Plain()
    async with model.stream(question, max_tokens=80) as stream:
        async for event in stream:
            match event:
                case Text(text):
                    reply.append(text)
                    if cancel_after and len(reply) > cancel_after:
                        stream.cancel()
                case Done(done):
                    panel.subtitle = f"{done.finish_reason} after {done.usage.completion_tokens} tokens"


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    print(f"Opening {source}. The first time, this downloads and converts it.")
    async with open_model(source) as model:
        panels = {question: Panel("", title=question, title_align="left") for question in QUESTIONS}
        with Live(Group(*panels.values()), refresh_per_second=15):
            async with asyncio.TaskGroup() as group:
                for question, panel in panels.items():
                    group.create_task(chat(model, question, panel, 60 if question is QUESTIONS[-1] else None))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
