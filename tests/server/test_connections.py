"""Clients that leave, stall or come in crowds."""

import asyncio
import re
import socket
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from unittest.mock import patch

import anyio
import openai
import pytest

from llama_actors import open_embedder, open_model
from llama_actors.server import create_app, exchange, standalone
from llama_actors.testing import Script, Topics
from tests.embeddings.encoders import mixed_texts
from tests.server.serving import (
    HELLO,
    chat,
    collect,
    endless,
    get,
    metric,
    posting,
    serving,
    status_of,
    until_counted,
)
from tests.support.driving import open_tiny, until, until_idle
from tests.support.gate import gate
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("state", "steps"), [("queued", 1), ("prefilling", 2), ("generating", 15)])
async def test_a_disconnect_cancels_its_request(dense, stream, state, steps):
    body = {"messages": [{"role": "user", "content": words(600)}], "stream": stream, "temperature": 0}
    async with open_tiny(dense, slots=1) as model, serving({"chat": model}) as client:
        with gate(after=steps) as held:
            async with AsyncExitStack() as stack:
                if state == "queued":
                    await stack.enter_async_context(model.stream("first"))
                async with posting(client.base_url.port, body):
                    await held.reached()
                    await until(
                        lambda: (model.stats().active, model.stats().queued) == (1, state == "queued")
                    )
                await until_counted(client, status="499")
        await until_idle(model)
        stats = model.stats()
        assert stats.completion_tokens < 15
        assert stats.prefilled_tokens < {"queued": 64, "prefilling": 300, "generating": 700}[state]
        assert (await chat(client, max_tokens=1)).choices


async def test_closing_the_clients_stream_cancels_every_choice(client, model):
    before, left = model.stats().completion_tokens, await metric(client, "requests_total", status="499")
    with gate(after=3):
        async with await chat(client, stream=True, n=6) as stream:
            await anext(stream)
        await until_counted(client, left + 1, status="499")
    await until_idle(model)
    assert model.stats().completion_tokens - before <= 4 * 4


async def test_a_disconnect_drops_the_texts_not_yet_embedded(encoders):
    async with open_embedder(encoders[0], threads=1) as pool, serving({"embed": pool}) as client:
        async with posting(client.base_url.port, {"input": mixed_texts(1, 500) * 2048}, "/v1/embeddings"):
            await until(lambda: pool.stats().queued)
        await until_counted(client, status="499")
        assert (pool.stats().queued, pool.stats().texts < 2048) == (0, True)


@pytest.mark.parametrize("keeper", ["server", "model"])
async def test_a_full_queue_is_429_until_a_place_is_free(dense, encoders, keeper):
    async with (
        open_tiny(dense, slots=1, max_queue=1 if keeper == "model" else None) as model,
        open_embedder(encoders[0], threads=1) as pool,
        serving({"chat": model, "embed": pool}, max_queue=1 if keeper == "server" else 9) as client,
    ):
        with gate():
            async with await chat(client, stream=True, n=2):
                for stream in (False, True):
                    with pytest.raises(openai.RateLimitError) as caught:
                        await chat(client, stream=stream)
                    assert caught.value.response.headers["retry-after"] == "1"
                assert (await client.embeddings.create(model="embed", input="open")).data
            await until_counted(client, status="499")
        assert len((await chat(client, n=2, max_tokens=1)).choices) == 2


async def test_more_choices_than_could_ever_wait_are_not_worth_retrying(model):
    async with serving({"chat": model}, max_queue=0) as client:
        with pytest.raises(openai.BadRequestError) as caught:
            await chat(client, n=5)
    assert caught.value.param == "n"


async def test_the_slots_of_every_replica_take_requests():
    async with (
        open_model(Script("Hi."), slots=2, replicas=2) as model,
        serving({"chat": model}, max_queue=0) as client,
    ):
        assert len((await chat(client, n=4)).choices) == 4
        with pytest.raises(openai.BadRequestError, match=r"the queue \(4\)"):
            await chat(client, n=5)


async def test_a_body_over_the_limit_is_refused_declared_or_not(model):
    async with serving({"chat": model}, max_body_bytes=1000) as client:
        with pytest.raises(openai.APIStatusError, match="1,000 bytes") as caught:
            await chat(client, user="x" * 3_000_000)
        assert caught.value.status_code == 413
        unfinished = b"258\r\n%b\r\n" % (b" " * 600) * 2
        async with posting(client.base_url.port, unfinished, framing="Transfer-Encoding: chunked") as reader:
            assert await status_of(reader) == 413
        assert (await chat(client, max_tokens=1)).choices


async def test_bodies_in_flight_share_one_budget(model, monkeypatch):
    monkeypatch.setattr(exchange, "SPARE_BODY_BYTES", 0)
    async with serving({"chat": model}, max_body_bytes=1000) as client:
        with gate():
            async with await chat(client, stream=True, user="x" * 600):
                with pytest.raises(openai.RateLimitError, match="large requests"):
                    await chat(client, user="x" * 600)
            await until_counted(client, status="499")
        assert (await chat(client, user="x" * 600, max_tokens=1)).choices


async def test_an_upload_that_stalls_is_given_up(client, monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.01)
    async with posting(client.base_url.port, b"{", framing="Content-Length: 100") as reader:
        assert await status_of(reader) == 408


async def until_dropped(port, opening, trickle=b""):
    """Send this, then the trickle again and again, and return all that came before the server hung up.

    Once each request whose headers are whole has been answered, the server has no patience for idleness.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(opening)
    received = b""
    with closing(writer), suppress(ConnectionError), anyio.fail_after(60), ExitStack() as stack:
        while not reader.at_eof():
            if received.count(b"HTTP/1.1") == opening.count(b"\r\n\r\n"):
                stack.enter_context(patch.object(standalone, "PATIENCE_SECONDS", 0))
            writer.write(trickle)
            with anyio.move_on_after(0.02):
                received += await reader.read(1 << 16)
    return received


@pytest.fixture
def frequent_sweeps(monkeypatch):
    monkeypatch.setattr(standalone, "_TICKS_PER_SWEEP", 1)


@pytest.mark.usefixtures("frequent_sweeps")
@pytest.mark.parametrize(
    ("opening", "trickle"),
    [
        (b"", b""),
        (b"POST /v1/chat/completions HTTP/1.1\r\nHo", b""),
        (b"POST /v1/chat/completions HTTP/1.1\r\nHost: ", b"x"),
        (b"GET /health HTTP/1.1\r\nHost: test\r\n\r\nGET /", b"x"),
        (b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 99999999\r\n\r\n", b"x"),
    ],
    ids=["silent", "half the headers", "slow headers", "slow second request", "refused body"],
)
async def test_a_connection_with_no_request_in_progress_is_dropped(client, opening, trickle):
    received = await until_dropped(client.base_url.port, opening, trickle)
    assert received.count(b"HTTP/1.1") == opening.count(b"\r\n\r\n")


@pytest.mark.usefixtures("frequent_sweeps")
async def test_a_slow_reply_keeps_its_connection_while_idle_ones_are_dropped(model):
    async with serving({"chat": model}) as client:
        with gate():
            stream = await chat(client, stream=True, max_tokens=2)
            assert await until_dropped(client.base_url.port, b"") == b""
        assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"


@pytest.mark.usefixtures("frequent_sweeps")
async def test_a_client_that_never_reads_loses_its_connection(monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.05)
    async with open_embedder(Topics(["x"], dimensions=1024)) as pool:
        server = standalone.Uvicorn(create_app({"embed": pool}))
        with standalone.listen("127.0.0.1", 0) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            async with anyio.create_task_group() as group:
                group.start_soon(server.serve, [listener])
                async with posting(listener.getsockname()[1], {"input": ["x"] * 2048}, "/v1/embeddings"):
                    await until(lambda: pool.stats().texts == 2048)
                    monkeypatch.setattr(standalone, "PATIENCE_SECONDS", 0)
                    await until(lambda: not server.server_state.connections)
                server.should_exit = True


async def test_an_upload_that_trickles_is_given_up(model, monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", 0.3)
    headers = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 99999\r\n\r\n"
    async with serving({"chat": model}) as client:
        await until_dropped(client.base_url.port, headers, b" ")
        await until_counted(client, status="408")


async def test_models_that_come_and_go_leave_no_metrics_behind(model):
    models = {}
    async with serving(models) as client:
        for number in range(5):
            models.clear()
            models[f"tenant-{number}"] = model
            await chat(client, max_tokens=1)
            await until_counted(client, model=f"tenant-{number}")
        assert set(re.findall(r"tenant-\d", await get(client, "/metrics"))) == {"tenant-4"}


async def test_a_waiting_stream_gets_heartbeats_that_clients_pass_over(client, monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.001)
    with gate():
        stream = await chat(client, stream=True, max_tokens=2)
        async with posting(client.base_url.port, {"messages": HELLO, "stream": True}) as reader:
            with anyio.fail_after(60):
                await reader.readuntil(b": waiting\n\n")
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"


async def test_a_model_that_stops_ends_its_stream_with_an_error():
    models = {}
    async with serving(models) as client:
        async with open_model(endless()) as models["chat"]:
            stream = await chat(client, stream=True, n=8)
        with pytest.raises(openai.APIError) as caught:
            [chunk async for chunk in stream]
        assert caught.value.code == "model_stopped"
        with pytest.raises(openai.InternalServerError) as caught:
            await collect(chat(client, stream=True))
        assert caught.value.status_code == 503
