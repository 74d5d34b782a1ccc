"""What a user's program does, for any Python that has the package: `generate.py MODEL`.

It prints, as JSON, the reply and which kernels and libraries made it.
"""

import asyncio
import json
import sys
from pathlib import Path

from llama_actors import _native, open_model

PROMPT = [10, 20, 30]
TOKENS = 8


async def complete(path: str) -> str:
    async with open_model(path, context_size=64, threads=2, speculation="off") as model:
        reply = await model.complete(PROMPT, max_tokens=TOKENS, temperature=0)
    return reply.text


def loaded_libraries() -> list[str]:
    files = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    parts = ("_native.", "libactors-", "libggml", "libgomp", "libllama", "libmtmd")
    return sorted(file for file in files if Path(file).name.startswith(parts))


async def kernels(path: str) -> str:
    async with open_model(path, context_size=64, threads=1) as model:
        return model.info.kernels


if __name__ == "__main__":
    report = {"text": asyncio.run(complete(sys.argv[1])), "kernels": asyncio.run(kernels(sys.argv[1]))}
    print(json.dumps(report | {"backends": _native.backend_features(), "libraries": loaded_libraries()}))
