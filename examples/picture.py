"""Two questions about a picture. The second finds the picture in the cache, so it is answered at once.

Usage: picture.py IMAGE [MODEL]
"""

import asyncio
import sys

from llama_actors import open_model


async def main(image: str, source: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> None:
    async with open_model(source) as model:
        for question in ("What is in this picture?", "Is there any writing in it?"):
            reply = await model.generate(question, images=[image], temperature=0, max_tokens=60)
            print(reply.text.strip())
            print(f"[{reply.usage.cached_tokens} of {reply.usage.prompt_tokens} tokens were cached]")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
