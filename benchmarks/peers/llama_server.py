"""A client of llama.cpp's own server."""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import Figures, Setup
from benchmarks.peers.peer import CONTEXT_SIZE, SLOTS, Messages, Peer, Trace, user
from benchmarks.rounds import peak_memory

# A program by itself, so that the memory of our own imports is not counted against it.
_PROGRAM = """
import json, operator, sys, xllamacpp
parameters = xllamacpp.CommonParams()
for path, value in json.loads(sys.argv[1]).items():
    owner, _, name = path.rpartition(".")
    setattr(operator.attrgetter(owner)(parameters) if owner else parameters, name, value)
server = xllamacpp.Server(parameters)
print(server.listening_address, flush=True)
sys.stdin.read()
"""


class LlamaServer(Peer):
    """The client is bare sockets, so that it takes as little as it can from the server's cores."""

    def __init__(self, address: str, pid: int, endless: dict[str, Any]) -> None:
        """`endless` is what keeps a reply from ending early."""
        self._url = urlsplit(address)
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
        url, payload = self._url, json.dumps(body).encode()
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
async def open_llama_server(setup: Setup, **parameters: Any) -> AsyncIterator[LlamaServer]:
    """`parameters` are dotted attributes of llama.cpp's `common_params`. The rest keep their defaults."""
    defaults = {
        "model.path": str(setup.model),
        "cpuparams.n_threads": setup.threads,
        "cpuparams_batch.n_threads": setup.threads,
        "n_parallel": SLOTS,
        "n_ctx": SLOTS * CONTEXT_SIZE,
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", _PROGRAM, json.dumps(defaults | parameters)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        assert process.stdout
        async for line in process.stdout:
            if line.startswith(b"http://"):
                yield LlamaServer(line.decode().strip(), process.pid, {"ignore_eos": True})
                return
        raise RuntimeError("llama-server did not start; is the bench dependency group installed?")
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
