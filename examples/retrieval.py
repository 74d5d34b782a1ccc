"""An embedding pool finds the note that bears on a question, and a chat answers from it.

Usage: retrieval.py [MODEL] [EMBEDDING_MODEL]
"""

import asyncio
import sys

from llama_actors import EmbedderSpec, ModelSpec, open_supervisor

NOTES = [
    "The office opens at eight and closes at six.",
    "The wifi password is written behind the reception desk.",
    "Bicycles are parked in the basement.",
    "Lunch is served on the third floor from noon.",
]
QUESTION = "Where can I leave my bike?"


async def main(
    source: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    async with open_supervisor() as supervisor:
        pool = await supervisor.start(EmbedderSpec(embedder))
        model = await supervisor.start(ModelSpec(source))

        # Vectors have length 1, so a dot product is their cosine.
        scores = await pool.embed(NOTES) @ await pool.embed(QUESTION, kind="query")
        found = NOTES[scores.argmax()]

        chat = await model.session("visitor", system="Answer in one sentence, from the note.")
        reply = await chat.send(QUESTION, context=f"Note: {found}", max_tokens=60, temperature=0)
        print(reply.text)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
