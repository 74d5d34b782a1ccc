"""The application behind a real socket, on the test's own event loop."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anthropic
import anyio
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from llama_actors import Model, open_model
from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.server import create_app, open_server
from llama_actors.server.standalone import Uvicorn, listen
from llama_actors.testing import Script

HELLO = [{"role": "user", "content": "hello"}]


def client_for(port, prefix="", api_key="unused"):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{port}{prefix}/v1"
    return openai.AsyncOpenAI(base_url=address, api_key=api_key, max_retries=0, http_client=direct)


def plain_client(port, **options):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60, **options)


def anthropic_for(port, api_key="unused"):
    direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{port}"
    return anthropic.AsyncAnthropic(base_url=address, api_key=api_key, max_retries=0, http_client=direct)


def endless():
    """Its reply takes longer than any test may."""
    return Script("x" * 9000, tokens_per_second=20)


@dataclass
class Scripted:
    script: Script
    model: Model
    openai: openai.AsyncOpenAI
    anthropic: anthropic.AsyncAnthropic
    plain: httpx.AsyncClient

    @property
    def sent(self):
        """The roles and texts of the last prompt."""
        return [(message.role, message.content) for message in self.script.prompts[-1].messages]


@asynccontextmanager
async def scripted(replies, model_options=None, **options):
    """A server of one scripted model, with a client for each protocol."""
    script = replies if isinstance(replies, Script) else Script(replies)
    async with (
        open_model(script, **model_options or {}) as model,
        open_server({"chat": model}, port=0, **{"drain_seconds": 0} | options) as server,
        client_for(server.port) as first,
        anthropic_for(server.port) as second,
        plain_client(server.port) as plain,
    ):
        yield Scripted(script, model, first, second, plain)


@asynccontextmanager
async def hosted(app, prefix=""):
    server = Uvicorn(app)
    with listen("127.0.0.1", 0) as listener:
        async with open_bare_task_group() as group:
            group.start_soon(server.serve, [listener])
            async with client_for(listener.getsockname()[1], prefix) as client:
                yield client
            server.should_exit = True


def serving(models, **options):
    return hosted(create_app(models, **options))


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(messages=messages, **{"model": "chat"} | fields)


async def collect(request):
    return [chunk async for chunk in await request]


async def get(client, path):
    """From the root, where the client's own paths start at /v1."""
    return await client.get(str(client.base_url).removesuffix("/v1/") + path, cast_to=str)


async def metric(client, name, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(await get(client, "/metrics"))
        for sample in family.samples
        if sample.name == f"llama_actors_{name}" and labels.items() <= sample.labels.items()
    )


async def until_counted(client, count=1, **labels):
    with anyio.fail_after(60):
        while await metric(client, "requests_total", **labels) < count:
            await anyio.sleep(0.01)


@asynccontextmanager
async def posting(port, body, path="/v1/chat/completions", framing=None):
    """Send bytes as they are, and give the reader of the response. Leaving the block hangs up."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    framing = framing or f"Content-Length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"POST {path} HTTP/1.1\r\nHost: test\r\n{framing}\r\n\r\n".encode() + body)
        yield reader
    finally:
        writer.transport.abort()


async def status_of(reader):
    return int((await reader.readline()).split()[1])
