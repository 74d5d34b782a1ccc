"""What a user's program does with each extra: `extras.py EXTRA ARGUMENT...` prints its result as JSON.

Each function is named after its extra, and imports our feature before anything that the extra brings.
"""

import asyncio
import json
import sys
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

from llama_actors import Ray, ToolCall, open_model
from llama_actors.testing import Script

EXACT = {"context_size": 1024, "threads": 1, "kv_type": "f32", "speculation": "off"}


async def mcp():
    from llama_actors.mcp import mcp_tools  # noqa: I001
    from mcp import Client
    from mcp.server import MCPServer

    server = MCPServer("weather", log_level="CRITICAL")

    @server.tool()
    def forecast(city: str) -> str:
        return f"rain in {city}"

    call = ToolCall("forecast", arguments={"city": "Oslo"})
    script = Script(lambda prompt: last.content if (last := prompt.messages[-1]).role == "tool" else call)
    async with Client(server) as client, open_model(script) as model:
        return (await model.generate("Rain?", tools=await mcp_tools(client))).text


async def metrics():
    from llama_actors.metrics import Collector  # noqa: I001
    from prometheus_client import CollectorRegistry

    async with open_model(Script("Yes.")) as model:
        (registry := CollectorRegistry()).register(Collector({"chat": model}))
        await model.generate("Rain?", max_tokens=3)
        return registry.get_sample_value("llama_actors_completion_tokens_total", {"model": "chat"})


async def otel():
    """The extra has only the API, so this stands in for the SDK that an application would choose."""
    from opentelemetry import trace

    recorded = {}

    class Span(trace.NonRecordingSpan):
        def is_recording(self):
            return True

        def set_attributes(self, attributes):
            recorded.update(attributes)

    class Tracer(trace.NoOpTracer, trace.NoOpTracerProvider):
        def get_tracer(self, *arguments, **options):
            return self

        @contextmanager
        def start_as_current_span(self, name, *, attributes, **options):
            recorded.update(attributes)
            yield Span(trace.INVALID_SPAN_CONTEXT)

    trace.set_tracer_provider(Tracer())
    async with open_model(Script("Yes.")) as model:
        await model.generate("Rain?", max_tokens=3)
    return [recorded["gen_ai.operation.name"], recorded["gen_ai.usage.output_tokens"]]


async def postgres(url):
    async with open_model(Script("Yes."), store=url) as model:
        await (await model.session("alice")).send("Rain?")
    async with open_model(Script("No."), store=url) as model:
        return [message.content for message in (await model.session("alice")).history]


async def ray(path):
    """Only for an environment without Ray, which looks up outside addresses by itself."""
    async with open_model(path, isolation=Ray()):
        pass


async def server():
    from llama_actors.server import open_server

    def fetch(request):
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.read().decode()

    body = json.dumps({"messages": [{"role": "user", "content": "Rain?"}]}).encode()
    async with open_model(Script("Yes.")) as model, open_server({"chat": model}, port=0) as serving:
        request = Request(f"{serving.url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        reply = json.loads(await asyncio.to_thread(fetch, request))
        counts = await asyncio.to_thread(fetch, f"{serving.url}/metrics")
    return [reply["choices"][0]["message"]["content"], "llama_actors_requests_total{" in counts]


async def vision(path, *images):
    async with open_model(path, **EXACT) as model:
        options = {"temperature": 0, "max_tokens": 8}
        return [(await model.generate("What is it?", images=[image], **options)).text for image in images]


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))))
