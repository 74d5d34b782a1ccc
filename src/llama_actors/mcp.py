"""The tools of a Model Context Protocol server, for `tools=`. This needs the `mcp` extra."""

from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any

from llama_actors.actors.tasks import in_thread
from llama_actors.chat.arguments import as_json
from llama_actors.chat.tools import LONGEST_NAME, UNFIT_FOR_NAMES, Tool
from llama_actors.errors import InvalidConstraint, ToolError
from llama_actors.extras import needing_extra
from llama_actors.log import Logger
from llama_actors.validation import checked_text, converted

with needing_extra("mcp"):
    from mcp import Client, ClientSession, MCPError, types

__all__ = ["mcp_tools"]

log = Logger("llama_actors.mcp")

_MOST_PAGES = 1000


async def mcp_tools(
    client_session: ClientSession | Client, *, prefix: str | None = None, trust_hints: bool | None = False
) -> list[Tool]:
    """Return a `Tool` for each one that the server lists now. They work while the connection is open.

    A tool's error goes to the model. A broken connection or a timeout reaches the caller, as the SDK's
    `MCPError`. A tool whose schema is not valid is left out, with a warning in the log.

    Args:
        client_session: The SDK's `ClientSession`, once it is initialized, or its `Client`.
        prefix: Goes before each name, to keep those of several servers apart.
        trust_hints: Believe the server's annotations. A tool then needs approval unless it is marked as
            read-only or not destructive, and is idempotent if it is marked so or as read-only.

    Example:
        async with mcp.Client(mcp.StdioServerParameters(command="weather-server")) as client:
            reply = await model.generate("Rain in Oslo?", tools=await mcp_tools(client))
    """
    if not isinstance(client_session, ClientSession | Client):
        raise TypeError(f"mcp_tools takes a ClientSession or a Client, not {type(client_session).__name__}")
    prefix = "" if prefix is None else checked_text("prefix", prefix)
    trusted = converted("trust_hints", trust_hints, bool | None)
    listed = await _list_tools(
        client_session.session if isinstance(client_session, Client) else client_session
    )
    tools = []
    for own_name, name in _fit_names(listed, prefix).items():
        make = partial(_as_tool, client_session, listed[own_name], name, trust_hints=trusted)
        try:
            tools.append(await in_thread(make))  # Checking a schema takes milliseconds.
        except (ValueError, InvalidConstraint) as error:
            log.warning("MCP tool left out", tool=own_name, reason=str(error))
    return tools


async def _list_tools(session: ClientSession) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        tools |= {tool.name: tool for tool in page.tools}
        if page.next_cursor in (None, cursor):
            return tools
        cursor = page.next_cursor
    raise RuntimeError(f"the MCP server's list of tools has more pages than the limit of {_MOST_PAGES:,}")


def _fit_names(own_names: Iterable[str], prefix: str) -> dict[str, str]:
    """Map each to a distinct name that a model can write, whatever order the server lists them in."""
    fitted = {name: UNFIT_FOR_NAMES.sub("_", prefix + name)[:LONGEST_NAME] or "_" for name in own_names}
    taken: set[str] = set()
    for name in sorted(fitted, key=lambda name: (fitted[name] != prefix + name, name)):
        stem, suffixes = fitted[name], map("_{}".format, count(2))
        while fitted[name] in taken:
            suffix = next(suffixes)
            fitted[name] = stem[: LONGEST_NAME - len(suffix)] + suffix
        taken.add(fitted[name])
    return fitted


def _as_tool(client: ClientSession | Client, listed: types.Tool, name: str, *, trust_hints: bool) -> Tool:
    async def call(**arguments: Any) -> str:
        try:
            result = await client.call_tool(listed.name, arguments)
        except MCPError as error:
            if error.code != types.INVALID_PARAMS:
                raise
            raise ToolError(error.message) from error
        if result.is_error:
            raise ToolError(_text_of(result) or "the tool failed, and gave no reason")
        return _text_of(result)

    hints = listed.annotations or types.ToolAnnotations()
    return Tool(
        call,
        name=name,
        description=listed.description or listed.title or "",
        schema=listed.input_schema,
        # In the protocol, a tool that says nothing may be destructive.
        needs_approval=bool(trust_hints and not hints.read_only_hint and hints.destructive_hint is not False),
        idempotent=bool(trust_hints and (hints.read_only_hint or hints.idempotent_hint)),
    )


def _text_of(result: types.CallToolResult) -> str:
    """Servers repeat their structured content as text, so it is shown only where there is none."""
    parts = list(map(_block_text, result.content))
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(as_json(result.structured_content))
    return "\n".join(parts)


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=resource):
            return f"[binary resource, not shown: {resource.uri}]"
        case types.ResourceLink():
            return f"[{block.name}]({block.uri})"
    return f"[{block.type}, not shown: {block.mime_type}]"
