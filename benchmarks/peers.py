"""Us and llama-server behind one interface. Run as a program, this module is that server."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from time import perf_counter
from typing import Any, Protocol
from urllib.parse import urlsplit

from benchmarks.harness import Setup
from llama_actors import Done, Model, Text, open_model

Messages = list[dict[str, str]]
SLOTS = 8
CONTEXT_SIZE = 4096


@dataclass
class Trace:
    """Filled in as a reply arrives."""

    began: float = field(default_factory=perf_counter)
    times: list[float] = field(default_factory=list)
    text: str = ""
    prefilled: int = 0
    drafted: int = 0
    accepted: int = 0

    def add(self, text: str) -> None:
        self.times.append(perf_counter())
        self.text += text


class Peer(Protocol):
    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        """Stream exactly this many greedy tokens."""


class Ours:
    def __init__(self, model: Model) -> None:
        self.model = model
        end_tokens = model._service.prompts.tokenizer.end_tokens
        self.options: dict[str, Any] = {
            "temperature": 0,
            "logit_bias": dict.fromkeys(end_tokens, float("-inf")),
        }

    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        async with self.model.stream(messages, max_tokens=tokens, **self.options) as stream:
            async for event in stream:
                match event:
                    case Text(text):
                        trace.add(text)
                    case Done(reply):
                        trace.prefilled = reply.usage.prompt_tokens - reply.usage.cached_tokens
                        trace.drafted, trace.accepted = (
                            reply.usage.drafted_tokens,
                            reply.usage.accepted_tokens,
                        )
        return trace


class LlamaServer:
    """The client is bare sockets, so that it takes as little as it can from the server's cores."""

    def __init__(self, address: str) -> None:
        self.address = address

    async def post(self, path: str, body: object) -> AsyncIterator[bytes]:
        """The lines of the response. Closing the iterator hangs up."""
        url, payload = urlsplit(self.address), json.dumps(body).encode()
        reader, writer = await asyncio.open_connection(url.hostname, url.port, limit=1 << 28)
        try:
            head = f"POST {path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(payload)}\r\n"
            writer.write(
                f"{head}Connection: close\r\nContent-Type: application/json\r\n\r\n".encode() + payload
            )
            if b" 200 " not in (status := await reader.readline()):
                raise RuntimeError(status + await reader.read())
            await reader.readuntil(b"\r\n\r\n")
            async for line in reader:
                yield line
        finally:
            writer.close()

    async def chat(self, messages: Messages, tokens: int, trace: Trace) -> Trace:
        body = {
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        async with aclosing(self.post("/v1/chat/completions", body)) as lines:
            async for line in lines:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if text := chunk["choices"][0]["delta"].get("content"):
                        trace.add(text)
                    if timings := chunk.get("timings"):
                        trace.prefilled = timings["prompt_n"]
                        trace.drafted, trace.accepted = (
                            timings.get("draft_n", 0),
                            timings.get("draft_n_accepted", 0),
                        )
        return trace


@asynccontextmanager
async def open_ours(setup: Setup, **options: Any) -> AsyncIterator[Ours]:
    """Speculation is off unless it is asked for, as it is in llama-server."""
    defaults = {"slots": SLOTS, "context_size": CONTEXT_SIZE, "threads": setup.threads, "speculation": "off"}
    async with open_model(setup.model, **defaults | options) as model:
        yield Ours(model)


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
    pipes = {
        "stdin": asyncio.subprocess.PIPE,
        "stdout": asyncio.subprocess.PIPE,
        "stderr": asyncio.subprocess.DEVNULL,
    }
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, json.dumps(defaults | parameters), **pipes
    )
    try:
        async for line in process.stdout:
            if line.startswith(b"http://"):
                yield LlamaServer(line.decode().strip())
                return
        raise RuntimeError("llama-server did not start; is the bench dependency group installed?")
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _serve(parameters: dict[str, Any]) -> None:
    import xllamacpp

    native = xllamacpp.CommonParams()
    for path, value in parameters.items():
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(native) if owner else native, name, value)
    server = xllamacpp.Server(native)
    print(server.listening_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]))
