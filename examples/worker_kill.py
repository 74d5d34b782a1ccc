"""The worker process is killed in mid-reply. The reader sees a pause, and nothing repeated or missing.

Usage: worker_kill.py [MODEL]
"""

import asyncio
import os
import signal
import sys

from llama_actors import Done, Text, open_model


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_model(source, isolation="process") as model:
        victim = model.stats().pid
        async with model.stream("Tell me a long story about a llama.", max_tokens=200) as stream:
            async for event in stream:
                match event:
                    case Text(text):
                        print(text, end="", flush=True)
                        if victim:
                            os.kill(victim, signal.SIGKILL)
                            victim = 0
                    case Done(reply):
                        print(f"\n[{reply.finish_reason} after {reply.usage.completion_tokens} tokens]")
        print(model.tree())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
