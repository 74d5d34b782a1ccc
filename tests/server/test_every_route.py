"""What holds on all routes that use a model: the key, the limits, cancelling, ids and CORS."""

import asyncio

import anyio
import pytest
import structlog

from llama_actors import ModelSpec, open_model, open_models
from llama_actors.server import create_app, open_server
from llama_actors.testing import Script
from tests.server.serving import HELLO, chat, endless, plain_client, posting, scripted
from tests.support.driving import until, until_idle

pytestmark = pytest.mark.anyio

GENERATING = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "hello"},
    "/v1/responses": {"input": "hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9000},
}
OTHERS = {
    "/v1/responses/input_tokens": {"input": "hello"},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"content": "hello"},
    "/detokenize": {"tokens": [1]},
}


async def test_only_the_probes_need_no_key():
    async with scripted("x", api_key="secret") as served:
        statuses = {
            (route.path, method): (
                await served.plain.request(method, route.path, headers={"x-api-key": "no"})
            ).status_code
            for route in create_app({}).routes
            for method in route.methods
        }
    assert {path for (path, _), status in statuses.items() if status != 401} == {"/health", "/ready"}


async def test_the_queue_and_the_size_limit_hold():
    async with scripted(endless(), {"slots": 1}, max_queue=0, max_body_bytes=999) as served:
        async with await chat(served.openai, stream=True):
            for path, body in (GENERATING | OTHERS).items():
                assert (await served.plain.post(path, json=body)).status_code == 429, path
                assert (await served.plain.post(path, content=" " * 1000)).status_code == 413, path


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
async def test_a_disconnect_cancels(path, stream):
    async with scripted(endless()) as served:
        async with posting(served.openai.base_url.port, GENERATING[path] | {"stream": stream}, path):
            await until(lambda: served.model.stats().completion_tokens)
        await until(lambda: served.model.stats().results == {"cancelled": 1})


@pytest.mark.parametrize("path", GENERATING)
async def test_a_clients_id_is_in_the_reply_and_in_each_log_line_beside_the_timings(path):
    async with scripted("Hi") as served:
        with structlog.testing.capture_logs() as lines:
            response = await served.plain.post(
                path, json=GENERATING[path], headers={"x-request-id": "trace-7"}
            )
            await until(lambda: lines[-1]["event"] == "http request ended")
    assert response.headers["x-request-id"] == "trace-7"
    assert {line["request_id"] for line in lines} == {"trace-7"}
    timings = response.json()["timings"]
    phases = {name: seconds for name, seconds in timings.items() if name.endswith("_seconds")}
    assert phases.items() <= lines[-1].items()
    assert phases.pop("total_seconds") == pytest.approx(sum(phases.values()), abs=1e-3)
    assert (timings["predicted_n"], timings["total_seconds"] > 0) == (3, True)


@pytest.mark.parametrize("given", [None, "two words", "a='b'", "x" * 129, "ü"])
async def test_an_id_that_is_missing_or_not_plain_is_replaced_even_on_an_error(given):
    headers = {"x-request-id": given.encode()} if given else {}
    async with scripted("Hi") as served:
        for path in ("/v1/chat/completions", "/nowhere"):
            response = await served.plain.post(path, json={}, headers=headers)
            assert len(response.headers["x-request-id"]) == 24


async def test_only_named_origins_get_cors_headers():
    async def allowed(served, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
        before = await served.plain.options("/v1/messages", headers={"origin": origin} | asked)
        refused = await served.plain.post("/v1/messages", headers={"origin": origin})
        assert refused.status_code == 401
        return [each.headers.get("access-control-allow-origin") for each in (before, refused)]

    site = "https://app.example.com"
    async with scripted("x", api_key="secret", cors_origins=[site]) as served:
        assert await allowed(served, site) == [site, site]
        assert await allowed(served, "https://app.example.com.example.org") == [None, None]
    async with scripted("x", api_key="secret") as served:
        assert await allowed(served, site) == [None, None]


@pytest.mark.parametrize(
    "origins", [["*"], ["null"], ["https://a.example/"], ["a.example"], "https://a.example"]
)
def test_what_is_not_a_list_of_origins_is_refused(origins):
    with pytest.raises((ValueError, TypeError), match="origin"):
        create_app({}, cors_origins=origins)


async def test_a_model_that_drains_is_healthy_and_not_ready():
    async with scripted("x") as served:
        assert (await served.plain.get("/ready")).status_code == 200
        await served.model.drain(0)
        assert [(await served.plain.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]


@pytest.mark.parametrize("leaving", ["in time", "too late", "by an error", "by a cancel"])
async def test_leaving_open_server_drains_or_ends_its_requests_and_frees_the_port(leaving):
    async def serve():
        async with open_server(
            {"chat": model}, port=0, drain_seconds=0 if leaving == "too late" else 60
        ) as server:
            ports.append(server.port)
            await until(lambda: model.stats().completion_tokens)
            if leaving == "by an error":
                raise KeyError
            if leaving == "by a cancel":
                asyncio.current_task().cancel()
                await anyio.sleep_forever()

    ports = []
    async with open_model(endless()) as model:
        task = asyncio.create_task(serve())
        await until(lambda: ports)
        async with plain_client(ports[0]) as plain:
            response = await plain.post(
                "/v1/completions", json={"prompt": "a", "max_tokens": 20 if leaving == "in time" else -1}
            )
        assert response.status_code == (200 if leaving == "in time" else 503)
        await asyncio.wait([task])
        assert task.cancelled() if leaving == "by a cancel" else isinstance(task.exception(), KeyError | None)
        await until_idle(model)
    with pytest.raises(OSError, match="connect"):
        await anyio.connect_tcp("127.0.0.1", ports[0])


def test_open_server_says_that_it_needs_asyncio():
    async def main():
        async with open_server({}, port=0):
            pass

    with pytest.raises(RuntimeError, match="needs asyncio"):
        anyio.run(main, backend="trio")


async def test_a_managers_models_load_on_demand_and_only_by_their_listed_names(dense):
    scripts = {name: Script(name) for name in "ab"}
    scripts["b"].fail_load()
    async with (
        open_models({name: ModelSpec(script) for name, script in scripts.items()}) as models,
        open_server(models, port=0) as server,
        plain_client(server.port) as plain,
    ):

        async def ask(name, **fields):
            return await plain.post("/v1/completions", json={"model": name, "prompt": "x"} | fields)

        assert [(await ask(str(dense))).status_code, (await ask("a", n=0)).status_code] == [404, 400]
        assert (models.loaded, (await plain.get("/ready")).status_code) == ({}, 200)
        failed = await ask("b")
        assert (failed.status_code, str(scripts["b"]) in failed.text) == (503, False)
        assert [(await ask(name)).json()["choices"][0]["text"] for name in "ab"] == ["a", "b"]
        assert 'llama_actors_completion_tokens_total{model="b"} 2.0' in (await plain.get("/metrics")).text
