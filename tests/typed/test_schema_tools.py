"""A `Tool` with a name, a description or a schema of its own."""

from dataclasses import replace
from functools import partial

import pytest

from llama_actors import InvalidConstraint, Tool, ToolCall, blocking, open_model
from llama_actors.chat.tools import parse_tools
from llama_actors.testing import Script
from tests.typed.test_tools import google, results

pytestmark = pytest.mark.anyio

SEARCH = {
    "type": "object",
    "properties": {"query": {"type": "string"}, "max-results": {"type": "integer", "minimum": 1}},
    "required": ["query"],
}


def echo(**arguments):
    """Say it back."""
    return arguments


def described(tool):
    return parse_tools([tool]).schemas[0]["function"]


def searching(**arguments):
    """It calls the tool, and then repeats the result."""

    def reply(prompt):
        last = prompt.messages[-1]
        return last.content if last.role == "tool" else ToolCall("web-search.v2", arguments=arguments)

    return Script(reply)


async def test_the_model_is_shown_the_schema_and_the_handler_gets_keywords():
    tool = Tool(echo, name="web-search.v2", description="Search.", schema=SEARCH)
    async with open_model(script := searching(**{"query": "llamas", "max-results": 2})) as model:
        reply = await model.generate("Find llamas.", tools=[tool])
    assert reply.text == '{"query": "llamas", "max-results": 2}'
    shown = {"name": "web-search.v2", "description": "Search.", "parameters": SEARCH}
    assert script.prompts[0].tools == [{"type": "function", "function": shown}]


def test_it_works_in_the_blocking_api():
    with blocking.open_model(searching(query="llamas")) as model:
        tools = [Tool(echo, name="web-search.v2", schema=SEARCH)]
        assert model.generate("Find llamas.", tools=tools).text == '{"query": "llamas"}'


async def test_another_worker_approves_the_call_of_a_started_turn(tmp_path):
    tools = [Tool(echo, name="web-search.v2", schema=SEARCH, needs_approval=True)]
    options = {"store": tmp_path / "chats.db", "cache_dir": tmp_path}
    async with open_model(searching(query="llamas"), **options) as model:
        turn = await (await model.session("alice")).start("Find llamas.", tools=tools)
        [call] = (await turn.result()).pending_calls
    async with open_model(searching(), **options) as model:
        reply = await (await model.session("alice")).resume({call.id: True}, tools=tools)
    assert reply.text == '{"query": "llamas"}'


async def test_a_name_and_a_description_each_override_a_functions_own():
    usual = described(google)
    assert described(Tool(google, name="weather")) == usual | {"name": "weather"}
    assert described(Tool(google, description="")) == usual | {"description": ""}
    assert described(Tool(echo, schema=SEARCH)) == {
        "name": "echo",
        "description": "Say it back.",
        "parameters": SEARCH,
    }
    assert await results(Tool(lambda number: 2 * number, name="double"), {"number": 2}) == ["4"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({}, "'query' is a required property"),
        ({"query": 7}, "7 is not of type 'string' - at `$.query`"),
        ({"query": "a", "max-results": 0}, "0 is less than the minimum of 1"),
        ({"query": "a", "max-results": True}, "True is not of type 'integer'"),
        ({"query": "a", "is_admin": True}, "there is no argument called 'is_admin'"),
    ],
)
async def test_arguments_that_break_the_schema_go_back_to_the_model_and_not_to_the_handler(arguments, reason):
    def search(query=None, is_admin=False, **rest):
        pytest.fail("it was called")

    [result] = await results(Tool(search, schema=SEARCH), arguments)
    assert result.startswith(f"Error: invalid arguments: {reason}")


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"not": {"const": "root"}}, "alice", "root"),
        ({"type": "string", "pattern": "^(?!root)"}, "alice", "root"),
        ({"type": "string", "nullable": True}, None, 7),
        ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, {"value": None}, {"value": 7}),
        # Python cannot read the pattern, and nobody can follow the reference. The rest still holds.
        ({"pattern": r"^\p{L}+$", "maxLength": 3}, "Åse", "Åsne"),
        ({"$ref": "#/$defs/missing", "type": "string"}, "a", 7),
        ({"$ref": "urn:elsewhere", "type": "string"}, "a", 7),
    ],
)
async def test_a_schema_is_checked_beyond_what_a_grammar_can_enforce(value, good, bad):
    tool = Tool(lambda value: "ran", name="f", schema={"properties": {"value": value}})
    accepted, refused = await results(tool, {"value": good}, {"value": bad})
    assert (accepted, refused[:24]) == ("ran", "Error: invalid arguments")


async def test_a_schema_is_read_by_the_draft_that_it_names():
    pair = {"items": [{"type": "string"}], "additionalItems": False}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"pair": pair}}
    good, bad = await results(Tool(echo, schema=schema), {"pair": ["a"]}, {"pair": ["a", 1]})
    assert (good, "Additional items" in bad) == ('{"pair": ["a"]}', True)


async def test_an_open_schema_admits_other_names_as_far_as_the_handler_does():
    schema = SEARCH | {"properties": {"query": {}}, "additionalProperties": {"type": "integer"}}
    given = {"query": "a", "page": 2}
    assert await results(Tool(echo, schema=schema), given) == ['{"query": "a", "page": 2}']
    assert await results(Tool(lambda query: query, name="f", schema=schema), given) == [
        "Error: invalid arguments: got an unexpected keyword argument 'page'"
    ]


async def test_an_empty_schema_means_no_arguments():
    assert await results(Tool(echo, schema={}), {}, {"a": 1}) == [
        "{}",
        "Error: invalid arguments: there is no argument called 'a'",
    ]


@pytest.mark.parametrize("name", ["self", "table", "user"])
async def test_the_model_cannot_set_what_is_bound_even_under_an_open_schema(name):
    class Database:
        def read(self, table, **arguments):
            return arguments

    tool = Tool(partial(Database().read, "orders", user="alice"), schema={"type": "object"})
    assert await results(tool, {"row": 1}, {name: "root"}) == [
        '{"user": "alice", "row": 1}',
        f"Error: invalid arguments: there is no argument called {name!r}",
    ]


async def test_neither_the_callers_schema_nor_the_models_call_is_shared():
    schema = {"properties": {"tags": {"type": "array"}}}
    tool = Tool(lambda tags: tags.pop(), name="last", schema=schema)
    schema["properties"]["tags"]["type"] = "string"
    assert await results(tool, arguments := {"tags": [1, 2]}) == ["2"]
    assert (arguments, described(tool)["parameters"]["properties"]) == (
        {"tags": [1, 2]},
        {"tags": {"type": "array"}},
    )


def test_a_tool_with_a_schema_can_be_hashed_and_varied():
    tool = Tool(echo, schema=SEARCH)
    assert len({tool, Tool(echo, schema=SEARCH), replace(tool, idempotent=True)}) == 2


@pytest.mark.parametrize("tool", [echo, Tool(echo, name="other"), partial(lambda name, **rest: 0, "search")])
def test_a_function_that_names_no_parameter_is_pointed_to_a_schema(tool):
    with pytest.raises(TypeError, match=r"takes only \*\*.*Tool\(function, schema="):
        parse_tools([tool])


@pytest.mark.parametrize(
    ("function", "options", "error", "cause"),
    [
        (echo, {"name": "two words"}, ValueError, "1 to 128 letters"),
        (echo, {"name": ""}, ValueError, "1 to 128 letters"),
        (echo, {"name": 7}, TypeError, "name must be a str"),
        (echo, {"description": "\ud800"}, ValueError, "lone surrogate"),
        (echo, {"schema": '{"type": "object"}'}, TypeError, "schema must be a dict"),
        (echo, {"schema": {"type": "string"}}, ValueError, "type 'object'"),
        (echo, {"schema": {"properties": {"a": {"type": "str"}}}}, ValueError, r"at `\$.properties.a.type`"),
        (echo, {"schema": {"properties": {"a": str}}}, InvalidConstraint, "not JSON"),
        (echo, {"schema": {"$schema": []}}, ValueError, "not valid"),
        (lambda arguments: 0, {"schema": SEARCH}, TypeError, "as keywords.*'arguments'"),
        (lambda query: 0, {"schema": SEARCH}, TypeError, "as keywords.*'max-results'"),
        (partial(echo, query="a"), {"schema": SEARCH}, TypeError, "'query', which is already bound"),
    ],
)
def test_a_bad_tool_is_refused_as_it_is_made(function, options, error, cause):
    with pytest.raises(error, match=cause):
        Tool(function, **options)
