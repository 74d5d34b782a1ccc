"""Without a socket, whose buffers would take megabytes to fill, and on trio as well."""

import json

import anyio
import pytest

from llama_actors.server import create_app, exchange
from tests.server.serving import HELLO
from tests.support.driving import open_tiny, until_idle


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    "fields",
    [{"stream": True}, {"max_tokens": 200, "logprobs": True, "top_logprobs": 20}],
    ids=["streamed", "whole"],
)
def test_a_client_that_stops_reading_is_given_up(dense, monkeypatch, backend, fields):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.05)
    scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
    body = {"messages": HELLO, "temperature": 0} | fields
    incoming, sent = [{"type": "http.request", "body": json.dumps(body).encode()}], []

    async def receive():
        return incoming.pop() if incoming else await anyio.sleep_forever()

    async def send(message):
        sent.append(message)
        if len(sent) == 2:  # The next write is the first that stalls.
            monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.05)
        if len(sent) > 2:
            await anyio.sleep_forever()

    async def main():
        async with open_tiny(dense) as model:
            await create_app({"chat": model})(scope, receive, send)
            await until_idle(model)

    anyio.run(main, backend=backend)
    assert (sent[0]["status"], len(sent) > 2) == (200, True)
    assert all(message.get("more_body") for message in sent[1:])
