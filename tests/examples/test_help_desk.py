"""The tutorial's service behind a real socket, which a client can hang up."""

import json
import runpy
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

from llama_actors import ToolCall, TooManyRestarts
from llama_actors.testing import Script, Topics
from tests.server.serving import hosted
from tests.support.driving import until, until_idle

pytestmark = pytest.mark.asyncio


@pytest.fixture(scope="module")
def app():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "help_desk.py"))["app"]


@pytest.fixture
def service(app, tmp_path, monkeypatch):
    topics = Topics(["returns refund", "parcels", "wash"])

    @asynccontextmanager
    async def service(script):
        for name, value in {"MODEL": script, "EMBEDDER": topics, "STORE": tmp_path / "chats.db"}.items():
            monkeypatch.setenv(name, str(value))
        async with app.router.lifespan_context(app) as state:

            async def with_state(scope, receive, send):
                await app(scope | {"state": state.copy()}, receive, send)

            async with hosted(with_state) as other_client:
                address = str(other_client.base_url).removesuffix("/v1/")
                async with httpx.AsyncClient(base_url=address, timeout=60, trust_env=False) as client:
                    yield client, state["desk"].model

    return service


async def ask(client, question, name="alice"):
    response = await client.post(f"/chats/{name}", json={"question": question})
    fields = [line.partition(": ")[2] for line in response.text.splitlines() if line]
    return response.status_code, list(zip(fields[::2], map(json.loads, fields[1::2]), strict=True))


async def test_a_reply_streams_through_a_crash_with_its_article_and_its_tool(service):
    script = Script([ToolCall("order_status", arguments={"number": 7}), "No\n"])
    script.crash(after_tokens=10)
    async with service(script) as (client, model):
        assert await ask(client, "Refund order 7") == (
            200,
            [("tool", "order_status"), ("text", "N"), ("text", "o"), ("text", "\n"), ("done", "stop")],
        )
    assert model.stats().restarts == 1
    assert "Returns are free" in script.prompts[0]
    assert "There is no order 7." in script.prompts[1]


async def test_a_chat_outlives_the_service_until_it_is_deleted(service):
    async with service(Script("Hello.")) as (client, _):
        await ask(client, "Hi.")
    async with service(Script("")) as (client, _):
        assert (await client.get("/chats/alice")).json() == [{"user": "Hi."}, {"assistant": "Hello."}]
        responses = [await client.request(method, "/chats/alice") for method in ("DELETE", "GET", "DELETE")]
    assert [response.status_code for response in responses] == [204, 404, 404]


@pytest.mark.parametrize("tokens_before_leaving", [0, 3])
async def test_a_client_that_leaves_cancels_its_turn(service, stall_until_cancelled, tokens_before_leaving):
    stall_until_cancelled(script := Script("la" * 500), after_tokens=tokens_before_leaving)
    async with service(script) as (client, model):
        async with client.stream("POST", "/chats/alice", json={"question": "Sing"}):
            await until(lambda: script.prompts and model.stats().completion_tokens == tokens_before_leaving)
        await until(lambda: model.stats().results == {"cancelled": 1})
        await until_idle(model)
        assert (await client.get("/chats/alice")).json() == []


async def test_a_question_that_cannot_fit_is_refused(service):
    async with service(Script("")) as (client, _):
        response = await client.post("/chats/alice", json={"question": "la " * 2000})
    assert response.status_code == 413
    assert "the context holds 4096" in response.json()["detail"]


async def test_a_model_that_cannot_restart_makes_the_service_unhealthy(service):
    script = Script("Hello.")

    async def fail():
        async with service(script) as (client, _):
            assert (await client.get("/health")).json() == {"embedder": "running", "model": "running"}
            script.crash()
            script.fail_load(times=100)
            _, [(kind, error)] = await ask(client, "Hi")
            assert (kind, error["status"]) == ("error", 503)
            assert (await client.post("/chats/bob", json={"question": "Hi"})).status_code == 503
            assert (await client.get("/health")).status_code == 503

    with pytest.raises(TooManyRestarts):
        await fail()
