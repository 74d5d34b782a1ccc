"""Against real servers, each in a process of its own."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client
from structlog.testing import capture_logs

from llama_actors import Message, ToolCall, open_model
from llama_actors.mcp import mcp_tools
from llama_actors.testing import Script
from tests.typed.mcp_servers import ODD_NAMES
from tests.typed.test_tools import results

pytestmark = pytest.mark.anyio


def server(kind):
    return StdioServerParameters(
        command=sys.executable, args=[str(Path(__file__).parent / "mcp_servers.py"), kind]
    )


@asynccontextmanager
async def open_session(kind):
    async with stdio_client(server(kind), sys.__stderr__) as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield session


@pytest.fixture(scope="module")
async def usual(anyio_backend):
    async with open_session("usual") as session:
        yield session


@pytest.fixture(scope="module")
async def unusual(anyio_backend):
    async with Client(stdio_client(server("unusual"), sys.__stderr__)) as client:
        yield client


async def by_name(client, **options):
    return {tool.name: tool for tool in await mcp_tools(client, **options)}


def calling(*calls):
    """It makes these calls, and then repeats their results."""

    def reply(prompt):
        said = [message.content for message in prompt.messages if message.role == "tool"]
        return " | ".join(said) if said else Message("assistant", tool_calls=calls)

    return Script(reply)


async def test_a_model_sees_a_servers_tools_and_gets_their_results_and_errors(usual):
    given = [{"city": "Oslo", "days": 2}, {"city": "Atlantis"}, {"days": 2}]
    script = calling(*(ToolCall("forecast", arguments=each) for each in given))
    async with open_model(script) as model:
        reply = await model.generate("Rain?", tools=await mcp_tools(usual))
    good, failed, invalid = reply.text.split(" | ")
    assert (good, invalid) == (
        "rain in Oslo for 2 days",
        "Error: invalid arguments: 'city' is a required property",
    )
    assert (failed[:7], failed[-12:]) == ("Error: ", "no such city")
    shown = script.prompts[0].tools[0]["function"]
    assert (shown["description"], shown["parameters"]["required"]) == ("Look up the weather.", ["city"])


async def test_cancelling_a_request_cancels_its_call_at_the_server(usual):
    async def until_server_says(words):
        with anyio.fail_after(60):
            while await results(tools["waits"], {}) != [words]:
                await anyio.sleep(0.01)

    tools = await by_name(usual)
    async with open_model(calling(ToolCall("wait"))) as model:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: model.generate("Wait.", tools=tools.values()))
            await until_server_says("1 began, 0 cancelled")
            group.cancel_scope.cancel()
        await until_server_says("1 began, 1 cancelled")


async def test_a_server_that_dies_fails_the_request_and_not_the_model():
    async with open_session("usual") as session, open_model(calling(ToolCall("die"))) as model:
        with pytest.raises(MCPError, match="closed"):
            await model.generate("Die.", tools=await mcp_tools(session))
        assert (await model.generate("Hello.")).finish_reason == "stop"


async def test_a_servers_hints_count_only_if_they_are_trusted(usual):
    async def options(**given):
        return {tool.name: (tool.needs_approval, tool.idempotent) for tool in await mcp_tools(usual, **given)}

    assert set((await options()).values()) == {(False, False)}
    assert await options(trust_hints=True) == {
        "forecast": (False, True),
        "wait": (False, False),
        "waits": (True, True),
        "die": (True, False),
    }


async def test_every_page_is_listed_and_a_malformed_tool_is_left_out_with_a_warning(unusual):
    with capture_logs() as logs:
        assert len(await mcp_tools(unusual)) == 10
    [warning] = logs
    assert (warning["tool"], "$.properties.a.type" in warning["reason"]) == ("malformed", True)


async def test_a_list_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr("llama_actors.mcp._MOST_PAGES", 20)
    async with open_session("endless") as session:
        with pytest.raises(RuntimeError, match="more pages than the limit"):
            await mcp_tools(session)


async def test_names_that_a_model_cannot_write_are_changed_and_still_reach_their_tools(unusual):
    tools = await by_name(unusual)
    fitted = ["files_read_3", "files_read_2", "files_read", "x" * 128, "x" * 126 + "_2"]
    assert [(await results(tools[name], {}))[0] for name in fitted] == ODD_NAMES
    assert await results((await by_name(unusual, prefix="disk."))["disk.files_read"], {}) == ["files_read"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "mixed",
            "Found:\n[image, not shown: image/png]\n[audio, not shown: audio/wav]\n[Notes](notes://1)\n"
            "Buy hay.\n[binary resource, not shown: notes://3]",
        ),
        ("structured", '{"city": "Tromsø"}'),
        ("both", '{"a": 1}'),
        ("silent", "Error: the tool failed, and gave no reason"),
        ("refuse", "Error: the date is in the past"),
    ],
)
async def test_every_kind_of_result_becomes_text(unusual, name, expected):
    assert await results((await by_name(unusual))[name], {}) == [expected]


async def test_only_a_session_or_a_client_is_taken():
    with pytest.raises(TypeError, match="not StdioServerParameters"):
        await mcp_tools(server("usual"))
