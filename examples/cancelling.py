"""Three ways to stop a reply. Each frees the request's slot, and disturbs no other.

Usage: cancelling.py [MODEL]
"""

import asyncio
import sys

from llama_actors import Done, Text, open_model

STORY = "Tell me a very long story."


async def main(source: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with open_model(source) as model:
        async with model.stream(STORY) as stream:
            async for event in stream:
                match event:
                    case Text():
                        stream.cancel()  # Done still follows, with the text so far.
                    case Done(reply):
                        print(f"{reply.finish_reason}: {reply.text!r}")

        async with model.stream(STORY) as stream:
            print("left the block after", await anext(stream))

        try:
            async with asyncio.timeout(0.25):
                await model.generate(STORY)
        except TimeoutError:
            print("timed out")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
