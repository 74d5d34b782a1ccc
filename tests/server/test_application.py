import json
import logging
from contextlib import asynccontextmanager

import openai
import pytest
from fastapi import FastAPI

from llama_actors.server import create_app
from tests.server.serving import chat, collect, get, hosted, metric, serving
from tests.support.driving import open_tiny

pytestmark = pytest.mark.anyio


async def test_models_are_listed_with_their_kind(client):
    listed = {model.id: model.kind async for model in client.models.list()}
    assert listed == {"chat": "generation", "org/embed": "embedding", "rank": "reranking"}
    assert (await client.models.retrieve("org/embed")).context_size == 512


async def test_a_lone_model_answers_to_any_name(model):
    async with serving({"mine": model}) as client:
        assert (await chat(client, model="gpt-4o", max_tokens=1)).model == "mine"


async def test_everything_but_health_needs_the_key(model):
    async with serving({"chat": model}, api_key="secret") as client:
        for ask in (chat, lambda client: client.models.list(), lambda client: get(client, "/metrics")):
            with pytest.raises(openai.AuthenticationError) as caught:
                await ask(client)
            assert caught.value.code == "invalid_api_key"
        for header in (openai.omit, "Basic secret", "Bearer secre", "Bearer secret2"):
            with pytest.raises(openai.AuthenticationError):
                await chat(client, extra_headers={"Authorization": header})
        assert json.loads(await get(client, "/health")) == {"status": "ok"}
        assert (await chat(client.with_options(api_key="secret"), max_tokens=1)).choices


@pytest.mark.parametrize("options", [{"api_key": ""}, {"max_queue": -1}, {"max_body_bytes": 0}])
def test_a_bad_setting_is_refused(options):
    with pytest.raises(ValueError, match=r"API key|max_"):
        create_app({}, **options)


async def test_metrics_count_requests_and_tokens(models):
    async with serving(models) as client:
        before = await metric(client, "completion_tokens_total", model="chat")
        replies = await metric(client, "first_token_seconds_count")
        await chat(client, max_tokens=5)
        with pytest.raises(openai.NotFoundError):
            await chat(client, model="stranger")
        assert await metric(client, "completion_tokens_total", model="chat") == before + 5
        assert await metric(client, "requests_total", model="chat", status="200") == 1
        assert await metric(client, "requests_total", status="404") == 1
        assert await metric(client, "first_token_seconds_count") == replies + 1
        assert "stranger" not in await get(client, "/metrics")
        assert "ok" in await get(client, "/health")


async def test_the_log_has_the_requests_id_and_none_of_its_text(client, caplog):
    with caplog.at_level(logging.INFO, "llama_actors"):
        completion = await chat(client, max_tokens=1)
        await client.models.list()
    assert completion._request_id in caplog.text
    assert "hello" not in caplog.text


async def test_it_can_be_mounted_before_its_models_are_open(dense):
    models = {}

    @asynccontextmanager
    async def lifespan(app):
        async with open_tiny(dense) as models["chat"]:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/llm", create_app(models))

    @app.middleware("http")
    async def relay(request, call_next):
        return await call_next(request)

    async with hosted(app, "/llm") as client:
        with pytest.raises(openai.InternalServerError, match="no model is open"):
            await chat(client)
        async with app.router.lifespan_context(app):
            assert (await chat(client, max_tokens=2)).usage.completion_tokens == 2
            assert len(await collect(chat(client, max_tokens=2, stream=True))) == 4
            assert "ok" in await get(client, "/health")
        with pytest.raises(openai.InternalServerError, match="has stopped"):
            await get(client, "/health")
