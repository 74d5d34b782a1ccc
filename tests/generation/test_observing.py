"""What operators see: ids, timings, log lines, spans and metrics."""

import json
import logging
from dataclasses import asdict

import anyio
import httpx
import pytest
import structlog
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from llama_actors import ContextOverflow, InvalidOutput, ToolCall, ToolError, open_embedder, open_model
from llama_actors.generation import router, timing
from llama_actors.metrics import Collector
from llama_actors.server import create_app
from llama_actors.testing import Script, Topics
from tests.support.driving import gather, outcome, until

pytestmark = pytest.mark.anyio


def look_up(key: str) -> str:
    if key == "missing":
        raise ToolError("the secret is missing")
    return "secret result"


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test says so."""

    class Clock:
        now = 1.0

        def perf_counter(self):
            return self.now

    clock = Clock()
    for module in (timing, router):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The real setter works only once.
    return exporter.get_finished_spans


async def test_each_request_has_an_id_of_its_own_on_its_reply_or_error_and_in_its_log_lines():
    async with open_model(Script("[1, 2]"), context_size=64) as model:
        chat = await model.session("alice")
        with structlog.testing.capture_logs() as lines:
            outcomes = [
                await model.generate("hi"),
                await chat.send("hi"),
                await (await chat.start("hi")).result(),
                await outcome(model.generate("x" * 99)),
                await outcome(model.generate("hi", type=list[int], max_tokens=2)),
                await outcome((await chat.start("x" * 99)).result()),
            ]
    assert [type(each) for each in outcomes[3:]] == [ContextOverflow, InvalidOutput, ContextOverflow]
    ended = {line["request_id"]: line["result"] for line in lines if line["event"] == "request ended"}
    results = ["stop"] * 3 + ["ContextOverflow", "InvalidOutput", "ContextOverflow"]
    assert ended == dict(zip((each.request_id for each in outcomes), results, strict=True))
    assert {line["request_id"] for line in lines} == ended.keys()
    assert outcomes[4].reply.request_id == outcomes[4].request_id


async def test_plain_logging_has_the_callers_context_and_the_id_that_it_bound(caplog):
    async with open_model(Script("ok")) as model:
        with caplog.at_level(logging.INFO, "llama_actors"):
            with structlog.contextvars.bound_contextvars(request_id=41, user="alice"):
                reply = await model.generate("hi")
    assert (reply.request_id, len(caplog.messages)) == ("41", 2)
    assert all("request_id='41'" in line and "user='alice'" in line for line in caplog.messages)
    assert structlog.contextvars.get_contextvars() == {}


async def test_every_moment_of_a_turn_counts_in_its_own_phase(clock, monkeypatch):
    def taking(seconds, function):
        async def slow(*arguments, **keywords):
            clock.now += seconds
            return await function(*arguments, **keywords)

        return slow

    async def tool() -> str:
        clock.now += 100
        return "done"

    script = Script([ToolCall("tool"), "first", "second"])
    async with open_model(script) as model:
        chat, (prompts, store) = (
            await model.session("alice"),
            (model._responder.prompts, model._sessions.home.store),
        )
        monkeypatch.setattr(prompts, "chat", taking(1, prompts.chat))
        monkeypatch.setattr(store, "revise", taking(10, store.revise))
        with structlog.testing.capture_logs() as lines:
            async with chat.stream("one", tools=[tool]) as first, chat.stream("two") as second:
                *_, (*_, one), (*_, two) = [[event async for event in each] for each in (first, second)]
    spent = [
        {name: value for name, value in asdict(done.reply.timings).items() if value} for done in (one, two)
    ]
    assert spent == [
        {"prepare_seconds": 2, "tool_seconds": 100, "store_seconds": 10},
        {"turn_seconds": 112, "prepare_seconds": 1, "store_seconds": 10},
    ]
    assert [line["total_seconds"] for line in lines if line["event"] == "request ended"] == [112, 123]


async def test_waiting_for_a_slot_is_told_from_generating(clock):
    async def pass_time():
        await until(lambda: model.stats().completion_tokens and model.stats().queued)
        clock.now += 5
        script.resume()

    (script := Script("Hello")).stall(after_tokens=2)
    async with open_model(script, slots=1) as model:
        *replies, _ = await gather(model.generate("a"), model.generate("b"), pass_time())
    spent = {(reply.timings.queue_seconds, reply.timings.generation_seconds) for reply in replies}
    assert spent == {(0, 5), (5, 0)}


async def test_spans_follow_the_conventions_and_hold_no_text(spans):
    calls = [ToolCall("look_up", arguments={"key": key}) for key in ("secret", "missing")]
    async with open_model(Script([*calls, "secret reply", "[secret"])) as model:
        with trace.get_tracer("app").start_as_current_span("handler"):
            reply = await (await model.session("secret name")).send("secret", tools=[look_up], max_tokens=99)
            await outcome(model.complete("secret", regex=".{9}", max_tokens=3))
    found, missing, chat, completion, handler = spans()
    assert [span.name for span in spans()[1:4]] == [
        "execute_tool look_up",
        "chat script",
        "text_completion script",
    ]
    parents = [span.parent.span_id for span in spans()[:4]]
    assert parents == [chat.context.span_id] * 2 + [handler.context.span_id] * 2
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.max_tokens": 99,
        "gen_ai.response.id": reply.request_id,
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": reply.usage.completion_tokens,
    }.items() <= chat.attributes.items()
    errors = [span.attributes.get("error.type") for span in spans()[:4]]
    assert errors == [None, "ToolError", None, "InvalidOutput"]
    assert found.attributes["gen_ai.tool.call.id"] == reply.tool_calls[0].id
    names = {name for span in spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert names <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert "secret" not in "".join(span.to_json() for span in (found, missing, chat, completion))


async def test_spans_hold_the_text_if_the_operator_asks(spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    async with open_model(Script([ToolCall("look_up", arguments={"key": "a"}), "Found"])) as model:
        await model.generate("Find it", tools=[look_up])
    tool, chat = (span.attributes for span in spans())
    assert (json.loads(tool["gen_ai.tool.call.arguments"]), tool["gen_ai.tool.call.result"]) == (
        {"key": "a"},
        "secret result",
    )
    assert json.loads(chat["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Find it"}]}
    ]
    kinds = [
        part["type"] for message in json.loads(chat["gen_ai.output.messages"]) for part in message["parts"]
    ]
    assert kinds == ["tool_call", "tool_call_response", "text"]


async def test_the_server_continues_a_clients_trace_and_probes_leave_no_span(spans):
    parent = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    async with open_model(Script("ok")) as model, open_embedder(Topics(["cat"])) as pool:
        transport = httpx.ASGITransport(create_app({"chat": model, "embed": pool}))
        async with httpx.AsyncClient(transport=transport, base_url="http://test", headers=parent) as client:
            await client.post("/v1/completions", json={"prompt": "hi"})
            usage = (await client.post("/v1/embeddings", json={"input": "a cat"})).json()["usage"]
            assert [(await client.get(path)).status_code for path in ("/health", "/ready")] == [200, 200]
        await pool.embed("a cat")
    assert [span.parent and f"{span.parent.span_id:x}" for span in spans()] == ["b" * 16, "b" * 16, None]
    assert [span.attributes["gen_ai.usage.input_tokens"] for span in spans()[1:]] == [
        usage["total_tokens"]
    ] * 2


async def test_an_application_can_register_the_collector_and_scrape_from_a_thread():
    models, registry = {}, CollectorRegistry(auto_describe=True)
    registry.register(Collector(models))
    async with (
        open_model(Script("ok"), context_size=64) as models["chat"],
        open_embedder(Topics(["a"])) as models["e"],
    ):
        replies = [await models["chat"].generate("hi") for _ in range(2)]
        await outcome(models["chat"].generate("x" * 99))
        await models["e"].embed(["a", "b"])
        text = await anyio.to_thread.run_sync(generate_latest, registry)
    samples = {
        (sample.name.removeprefix("llama_actors_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }
    assert {
        ("completion_tokens_total", "chat"): 6,
        ("texts_total", "e"): 2,
        ("replies_total", "chat", "stop"): 2,
        ("replies_total", "chat", "ContextOverflow"): 1,
        ("first_token_seconds_count", "chat"): 2,
        ("total_seconds_bucket", "+Inf", "chat"): 3,
        ("tool_seconds_count", "chat"): 0,
    }.items() <= samples.items()
    queued = sum(reply.timings.queue_seconds for reply in replies)
    assert samples["queue_seconds_sum", "chat"] == pytest.approx(queued)
