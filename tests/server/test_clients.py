"""Agent frameworks on their default settings, each through a streamed tool loop and a typed answer."""

import json

import agents
import anthropic
import pydantic
import pydantic_ai
import pytest

from llama_actors import Message, ToolCall
from tests.server.serving import scripted

pytestmark = pytest.mark.anyio

QUESTION = "What is the weather in Oslo?"
CALL = Message(
    "assistant", reasoning="I need the tool.", tool_calls=(ToolCall("weather", arguments={"city": "Oslo"}),)
)


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


FORECAST = Forecast(city="Oslo", degrees=7)


def weather(city: str) -> str:
    """Today's weather.

    Args:
        city: Its name.
    """
    return f"{city}: 7 degrees"


@pytest.fixture
def point_at(monkeypatch):
    """The frameworks make their own clients, from the environment. Nothing may leave this machine."""

    def point(served):
        monkeypatch.setenv("OPENAI_BASE_URL", str(served.openai.base_url))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", str(served.anthropic.base_url))

    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "unused")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    agents.set_tracing_disabled(True)
    return point


def assert_the_model_saw_its_call_answered(served):
    *_, (role, call), result = served.sent
    assert (role, '"Oslo"' in call, result) == ("assistant", True, ("tool", "Oslo: 7 degrees"))
    assert "weather" in [tool["function"]["name"] for tool in served.script.prompts[-1].tools]


async def test_openai():
    tools = [
        {"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
    ]
    async with scripted([CALL, json.dumps(FORECAST.model_dump())]) as served:
        stream = served.openai.responses.stream
        async with stream(model="chat", input=QUESTION, tools=tools) as events:
            first = await events.get_final_response()
        _, call = first.output
        output = weather(**json.loads(call.arguments))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        async with stream(
            model="chat", input=[result], tools=tools, previous_response_id=first.id, text_format=Forecast
        ) as events:
            assert (await events.get_final_response()).output_parsed == FORECAST
        assert_the_model_saw_its_call_answered(served)


async def test_anthropic():
    @anthropic.beta_async_tool(name="weather")
    async def tool(city: str) -> str:
        """Today's weather."""
        return weather(city)

    async with scripted([CALL, json.dumps(FORECAST.model_dump())]) as served:
        runner = served.anthropic.beta.messages.tool_runner(
            model="chat",
            max_tokens=500,
            messages=[{"role": "user", "content": QUESTION}],
            tools=[tool],
            output_format=Forecast,
            stream=True,
        )
        messages = [await stream.get_final_message() async for stream in runner]
        assert [message.stop_reason for message in messages] == ["tool_use", "end_turn"]
        assert messages[-1].parsed_output == FORECAST
        assert_the_model_saw_its_call_answered(served)


async def test_openai_agents(point_at):
    async with scripted([CALL, json.dumps(FORECAST.model_dump())]) as served:
        point_at(served)
        agent = agents.Agent(
            "forecaster",
            instructions="Be brief.",
            tools=[agents.function_tool(weather)],
            output_type=Forecast,
        )
        run = agents.Runner.run_streamed(agent, QUESTION)
        names = [event.name async for event in run.stream_events() if event.type == "run_item_stream_event"]
        assert names == ["tool_called", "tool_output", "message_output_created"]
        assert (run.final_output, served.sent[0]) == (FORECAST, ("system", "Be brief."))
        assert run.context_wrapper.usage.output_tokens == served.model.stats().completion_tokens
        assert_the_model_saw_its_call_answered(served)


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
async def test_pydantic_ai(point_at, provider):
    def reply(prompt):
        if prompt.messages[-1].role != "tool":
            return Message("assistant", tool_calls=CALL.tool_calls)
        return ToolCall("final_result", arguments=FORECAST.model_dump())

    async with scripted(reply) as served:
        point_at(served)
        agent = pydantic_ai.Agent(f"{provider}:chat", tools=[weather], output_type=Forecast)
        async with agent, agent.run_stream(QUESTION) as run:
            assert await run.get_output() == FORECAST
        assert_the_model_saw_its_call_answered(served)
