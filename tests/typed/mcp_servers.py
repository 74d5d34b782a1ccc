"""Two MCP servers over stdio: one as the SDK's users write them, and one that does all that is unusual."""

import os
import sys

import anyio
from mcp import MCPError, types
from mcp.server import MCPServer, Server
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.stdio import stdio_server

waiting, cancelled = [], []


def forecast(city: str, days: int = 1) -> str:
    """Look up the weather."""
    if city == "Atlantis":
        raise ToolError("no such city")
    return f"rain in {city} for {days} days"


async def wait():
    try:
        waiting.append(True)
        await anyio.sleep_forever()
    finally:
        cancelled.append(True)


def waits() -> str:
    return f"{len(waiting)} began, {len(cancelled)} cancelled"


def die():
    os._exit(1)


def serve_usual():
    server = MCPServer("weather", log_level="CRITICAL")  # This sets up the whole process's logging.
    server.add_tool(forecast, annotations=types.ToolAnnotations(read_only_hint=True))
    server.add_tool(wait, annotations=types.ToolAnnotations(destructive_hint=False))
    server.add_tool(waits, annotations=types.ToolAnnotations(idempotent_hint=True))
    server.add_tool(die)
    server.run()


def text(words):
    return types.TextContent(text=words)


RESULTS = {
    "mixed": types.CallToolResult(
        content=[
            text("Found:"),
            types.ImageContent(data="AAAA", mime_type="image/png"),
            types.AudioContent(data="AAAA", mime_type="audio/wav"),
            types.ResourceLink(name="Notes", uri="notes://1"),
            types.EmbeddedResource(resource=types.TextResourceContents(uri="notes://2", text="Buy hay.")),
            types.EmbeddedResource(resource=types.BlobResourceContents(uri="notes://3", blob="AAAA")),
        ]
    ),
    "structured": types.CallToolResult(content=[], structured_content={"city": "Tromsø"}),
    "both": types.CallToolResult(content=[text('{"a": 1}')], structured_content={"a": 1}),
    "silent": types.CallToolResult(content=[], is_error=True),
}
ODD_NAMES = ["files/read", "files read", "files_read", "x" * 200, "x" * 201]
TOOLS = [
    *(types.Tool(name=name, input_schema={"type": "object"}) for name in [*RESULTS, "refuse", *ODD_NAMES]),
    types.Tool(name="malformed", input_schema={"type": "object", "properties": {"a": {"type": "str"}}}),
]


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    has_more = start + 3 < len(TOOLS) or sys.argv[1] == "endless"
    return types.ListToolsResult(
        tools=TOOLS[start : start + 3], next_cursor=str(start + 3) if has_more else None
    )


async def call_tool(context, params):
    if params.name == "refuse":
        raise MCPError(types.INVALID_PARAMS, "the date is in the past")
    return RESULTS.get(params.name) or types.CallToolResult(content=[text(params.name)])


async def serve_unusual():
    server = Server("unusual", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    serve_usual() if sys.argv[1] == "usual" else anyio.run(serve_unusual)
