"""llama.cpp's server and ours, as programs, and one client for both."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import Figures, Setup
from benchmarks.peers.ours import end_tokens
from benchmarks.peers.peer import CONTEXT_SIZE, SLOTS, Messages, Peer, Trace, user
from benchmarks.rounds import peak_memory
from tools import upstream


class Server(Peer):
    """The client is bare sockets, so that it takes as little as it can from the server's cores."""

    def __init__(self, address: str, pid: int, endless: dict[str, Any]) -> None:
        """`endless` is what keeps a reply from ending early."""
        self.address = address
        self._pid = pid
        self._endless = endless

    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
        async with aclosing(self._post("/v1/chat/completions", body | self._endless)) as lines:
            async for line in lines:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if text := chunk["choices"][0]["delta"].get("content"):
                        trace.add(text)
                    if timings := chunk.get("timings"):
                        trace.prefilled = timings["prompt_n"]
                        trace.drafted = timings.get("draft_n", 0)
                        trace.accepted = timings.get("draft_n_accepted", 0)
        return trace

    async def json(self, prompt: str, schema: dict[str, Any]) -> str:
        shape = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = {"messages": user(prompt), "temperature": 0, "response_format": shape}
        return str((await self._ask("/v1/chat/completions", body))["choices"][0]["message"]["content"])

    async def embed(self, texts: list[str]) -> Any:
        return (await self._ask("/v1/embeddings", {"input": texts}))["data"]

    def memory(self) -> Figures:
        return peak_memory(self._pid)

    async def _ask(self, path: str, body: object) -> Any:
        return json.loads(b"".join([line async for line in self._post(path, body)]))

    async def _post(self, path: str, body: object) -> AsyncGenerator[bytes, None]:
        """The lines of the response. Closing the iterator hangs up."""
        url, payload = urlsplit(self.address), json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(payload)}\r\n"
            "Connection: close\r\nContent-Type: application/json\r\n\r\n"
        )
        reader, writer = await asyncio.open_connection(url.hostname, url.port, limit=1 << 28)
        try:
            writer.write(head.encode() + payload)
            if b" 200 " not in (status := await reader.readline()):
                raise RuntimeError(status + await reader.read())
            await reader.readuntil(b"\r\n\r\n")
            async for line in reader:
                yield line
        finally:
            writer.close()


@asynccontextmanager
async def open_llama_server(setup: Setup, *flags: str) -> AsyncIterator[Server]:
    """It has as many slots as we do, and as much room in each. `flags` come last, so they win."""
    defaults = f"--port 0 --threads {setup.threads} --parallel {SLOTS} --ctx-size {SLOTS * CONTEXT_SIZE}"
    command = upstream.llama_server(), "--model", setup.model, *defaults.split(), *flags
    # A release build keeps its backends in bin, and the server looks for them in its working folder.
    backends = next(upstream.libraries().glob("bin"), None)
    async with _listening(*command, env=upstream.server_environment(), cwd=backends) as (address, pid):
        yield Server(address, pid, {"ignore_eos": True})


@asynccontextmanager
async def open_our_server(setup: Setup, *flags: str) -> AsyncIterator[Server]:
    defaults = f"--port 0 --threads {setup.threads} --slots {SLOTS} --context-size {CONTEXT_SIZE}"
    command = sys.executable, "-m", "llama_actors.cli", "serve", setup.model, "--quiet", *defaults.split()
    async with _listening(*command, "--speculation", "off", *flags) as (address, pid):
        yield Server(address, pid, {"logit_bias": dict.fromkeys(end_tokens(setup), -1000)})


@asynccontextmanager
async def _listening(*command: str | Path, **options: Any) -> AsyncIterator[tuple[str, int]]:
    """Run a server, and yield its address and process id once its log has named the address."""
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE, **options)
    assert process.stderr
    try:
        address = await _logged_address(process.stderr)
        # A full pipe would stop the server. This task ends when the server does.
        _draining = asyncio.create_task(process.stderr.read())  # noqa: RUF006
        yield address, process.pid
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


async def _logged_address(log: asyncio.StreamReader) -> str:
    text = ""
    async for line in log:
        text += line.decode(errors="replace")
        if address := re.search(r"http://127\.0\.0\.1:\d+", text):
            return address[0]
    raise RuntimeError(f"the server did not start:\n{text}")
