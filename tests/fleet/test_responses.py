"""Responses in a store that two servers share."""

from contextlib import asynccontextmanager

import anyio
import openai
import pytest

from llama_actors import Session, StoreError
from llama_actors.server import open_response_store
from llama_actors.testing import Script
from tests.server.serving import collect, scripted

pytestmark = pytest.mark.anyio

TEXT = "Hello there, and welcome."
DAY = 24 * 3600 * 10**6


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server(store, tmp_path):
    @asynccontextmanager
    async def open_one(script):
        options = {"store": store, "cache_dir": tmp_path / "cache"}
        async with open_response_store(store) as kept, scripted(script, options, responses=kept) as served:
            served.responses = served.openai.responses
            yield served

    return open_one


async def begun(served):
    """A background response that has stalled, and its first events."""
    served.script.stall(after_tokens=5)
    async with await served.responses.create(input="a\0b", background=True, stream=True) as stream:
        seen = [await anext(stream) for _ in range(7)]
    return seen[0].response.id, seen


async def test_any_server_reads_follows_and_deletes_a_response(server, sql):
    async with server(TEXT) as first, server("More") as second:
        response = await first.responses.create(input="a\0ü")
        assert await second.responses.retrieve(response.id) == response
        await second.responses.create(input="go on", previous_response_id=response.id)
        assert second.sent == [("user", "a\0ü"), ("assistant", TEXT), ("user", "go on")]
        await second.responses.delete(response.id)
        with pytest.raises(openai.NotFoundError):
            await first.responses.retrieve(response.id)
    assert sql("SELECT count(*) FROM responses") == [(1,)]


async def test_another_server_streams_the_same_events(server, sql):
    async with server(TEXT) as first, server("Never") as second:
        id, seen = await begun(first)
        here, there = [await each.responses.retrieve(id, stream=True) for each in (first, second)]
        first.script.resume()
        events = [event async for event in here]
        others = [event async for event in there]
        assert (events[:7], others[:-1]) == (seen, events[:-1])
        assert (others[-1].response.output_text, second.script.prompts) == (TEXT, [])
        with anyio.fail_after(30):
            while sql("SELECT 1 FROM sessions"):
                await anyio.sleep(0.01)


async def test_another_server_cancels_it(server):
    async with server(Script("x" * 9000, tokens_per_second=50)) as first, server("Never") as second:
        started = await first.responses.create(input="hello", background=True)
        assert (await second.responses.cancel(started.id)).status == "cancelled"
        events = await collect(first.responses.retrieve(started.id, stream=True))
        assert events[-1].response.status == "cancelled"


async def test_it_is_carried_on_by_the_server_that_is_asked_after_its_own_has_gone(server):
    async with server(Script(TEXT * 99, tokens_per_second=50)) as first:
        async with await first.responses.create(input="hello", background=True, stream=True) as stream:
            seen = [await anext(stream) for _ in range(7)]
    async with server(TEXT * 99) as second:
        rest = await collect(second.responses.retrieve(seen[0].response.id, stream=True, starting_after=6))
    pieces = [event.delta for event in (*seen, *rest) if event.type == "response.output_text.delta"]
    assert "".join(pieces) == rest[-1].response.output_text == TEXT * 99


async def test_a_session_is_never_stored_without_the_response_that_leads_to_it(server, sql, monkeypatch):
    async def fail(chat, *arguments, **options):
        stored.extend(sql("SELECT 'responses/' || id FROM responses") + sql("SELECT name FROM sessions"))
        raise StoreError("the disk is full")

    stored = []
    monkeypatch.setattr(Session, "start", fail)
    async with server(TEXT) as served:
        with pytest.raises(openai.InternalServerError):
            await served.responses.create(input="hello", background=True)
    assert (len(stored), len(set(stored))) == (2, 1)
    assert sql("SELECT 1 FROM responses") == sql("SELECT 1 FROM sessions") == []


async def test_a_response_expires_unless_its_conversation_goes_on(server, sql):
    async with server(TEXT) as served:
        kept, dropped = [await served.responses.create(input="hello") for _ in range(2)]
        sql(f"UPDATE responses SET expires = expires - {20 * DAY}")
        await served.responses.create(input="more", previous_response_id=kept.id)
        sql(f"UPDATE responses SET expires = expires - {20 * DAY}")
        with pytest.raises(openai.NotFoundError):
            await served.responses.retrieve(dropped.id)
        await served.responses.create(input="again", previous_response_id=kept.id)
        assert sql("SELECT count(*) FROM responses") == [(3,)]
