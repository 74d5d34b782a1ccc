"""Builds and drives bare_loop.cpp, which describes its input."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.harness import Figures, Setup
from benchmarks.peers.peer import SLOTS, Messages, Peer, user
from benchmarks.rounds import peak_memory
from llama_actors import _native
from llama_actors.chat.template import ChatTemplate
from tools import upstream

_SOURCE = Path(__file__).with_suffix(".cpp")
_REPLY = "(the model's reply)"


class BareLoop(Peer):
    def __init__(self, process: asyncio.subprocess.Process, template: ChatTemplate) -> None:
        self._process = process
        self._template = template

    async def streams(self, prompts: list[str], tokens: int) -> None:
        await self._ask(len(prompts), 1, tokens, *(self._render(user(prompt)) for prompt in prompts))

    async def chats(self, system: str, scripts: list[list[str]], tokens: int) -> int:
        texts = []
        for script in scripts:
            messages = [{"role": "system", "content": system}]
            for message in script:
                messages += [*user(message), {"role": "assistant", "content": _REPLY}]
            texts += self._render(messages[:-1]).split(_REPLY)
        return await self._ask(len(scripts), len(scripts[0]), tokens, *texts)

    async def embed(self, texts: list[str]) -> range:
        return range(await self._ask(len(texts), *texts))

    def memory(self) -> Figures:
        return peak_memory(self._process.pid)

    def _render(self, messages: Messages) -> str:
        return self._template.render(messages=messages, add_generation_prompt=True)

    async def _ask(self, *fields: object) -> int:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write("".join(f"{field}\0" for field in fields).encode())
        return int(await self._process.stdout.readline())


@asynccontextmanager
async def open_bare_loop(setup: Setup, task: str = "generate") -> AsyncIterator[BareLoop]:
    metadata = _native.Model(bytes(setup.model), vocabulary_only=True).metadata()
    process = await asyncio.create_subprocess_exec(
        *(_built(), task, setup.model, str(setup.threads), str(SLOTS)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield BareLoop(process, ChatTemplate(metadata.get("tokenizer.chat_template", "")))
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def _built() -> Path:
    prefix = upstream.libraries()
    program = Path(__file__).parents[2] / "build" / f"bare-loop-{prefix.name}"
    if not program.exists() or program.stat().st_mtime < _SOURCE.stat().st_mtime:
        program.parent.mkdir(exist_ok=True)
        libraries = next(prefix.glob("lib*/libllama.*")).parent
        compiling = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-pthread", f"-I{prefix / 'include'}"]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
        subprocess.run([*compiling, _SOURCE, *linking, "-o", program], check=True)
    return program
