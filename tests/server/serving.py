"""The application behind a real socket, on the test's own event loop."""

import asyncio
import json
from contextlib import asynccontextmanager

import anyio
import openai
from prometheus_client.parser import text_string_to_metric_families

from llama_actors.actors.tasks import open_bare_task_group
from llama_actors.server import create_app
from llama_actors.server.standalone import Server, listen

HELLO = [{"role": "user", "content": "hello"}]


def client_for(port, prefix="", api_key="unused"):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{port}{prefix}/v1"
    return openai.AsyncOpenAI(base_url=address, api_key=api_key, max_retries=0, http_client=direct)


@asynccontextmanager
async def hosted(app, prefix=""):
    server = Server(app)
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
    with anyio.fail_after(30):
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
