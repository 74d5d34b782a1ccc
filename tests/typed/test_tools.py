import contextvars
import datetime
import threading
from dataclasses import dataclass
from functools import partial, wraps
from typing import Annotated, Literal

import anyio
import pydantic
import pytest

from llama_actors.chat import arguments as functions
from llama_actors.chat.tools import parse_tools
from llama_actors.errors import InvalidConstraint, ToolError
from llama_actors.messages import Message, ToolCall

pytestmark = pytest.mark.anyio


@dataclass
class Place:
    city: str


class Order(pydantic.BaseModel):
    item: str


def google(city: str, unit: Literal["C", "F"] = "C"):
    """Look up the weather.

    Args:
        city (str): The city,
            as in: Oslo.

        unit: The scale.

    Returns:
        A forecast.
    """


def sphinx(city: "str", unit: "Literal['C', 'F']" = "C") -> "Unknown":  # noqa: F821
    """Look up the weather.

    :param str city: The city,
        as in: Oslo.
    :param unit: The scale.
    :returns: A forecast.
    """


async def results(function, *arguments):
    toolbox = parse_tools([function])
    name = toolbox.schemas[0]["function"]["name"]
    return [
        message.content
        for message in await toolbox.run([ToolCall(name, arguments=each) for each in arguments])
    ]


@pytest.mark.parametrize("function", [google, sphinx])
def test_a_schema_comes_from_the_signature_and_docstring(function):
    properties = {
        "city": {"type": "string", "description": "The city, as in: Oslo."},
        "unit": {"type": "string", "enum": ["C", "F"], "description": "The scale.", "default": "C"},
    }
    parameters = {
        "type": "object",
        "properties": properties,
        "required": ["city"],
        "additionalProperties": False,
    }
    described = {"name": function.__name__, "description": "Look up the weather.", "parameters": parameters}
    toolbox = parse_tools([function])
    assert toolbox.schemas == [{"type": "function", "function": described}]
    assert toolbox.functions


def test_what_a_docstring_says_beside_its_sections_reaches_the_model():
    def refund(order: int, *, reason: str):
        """Pay back.

        Args:
            order: Its number.

        Keyword Args:
            reason: Why.

        Raises:
            ToolError: If it is unknown.

        Ask first.
        :: Never twice.

        Example:
            refund(7)
        """

    described = parse_tools([refund]).schemas[0]["function"]
    assert described["description"] == "Pay back.\n\nAsk first.\n:: Never twice.\n\nExample:\n    refund(7)"
    notes = [field["description"] for field in described["parameters"]["properties"].values()]
    assert notes == ["Its number.", "Why."]


def test_flat_and_nested_schemas_are_the_same_and_are_not_run():
    flat = {"name": "f", "description": "Do.", "parameters": {"type": "object"}}
    nested = {"type": "function", "function": flat}
    for given in (flat, nested, flat | {"type": "function"}):
        assert parse_tools([given]).schemas == [nested]
        assert not parse_tools([given]).functions


def variadic(*words): ...
def opaque(number: complex): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("tools", "error", "cause"),
    [
        ([google, {"name": "google"}], ValueError, "two tools are called 'google'"),
        ([google, google], ValueError, "two tools are called 'google'"),
        ([variadic], TypeError, r"\*words"),
        ([opaque], TypeError, "opaque.*complex"),
        ([generator], TypeError, "generator"),
        ([lambda: 1], ValueError, "<lambda>"),
        (google, TypeError, "list"),
        (["google"], TypeError, "tool 0"),
        ([{"description": "Do."}], ValueError, "name"),
        ([{"type": "web_search"}], ValueError, "web_search"),
        ([{"name": "f", "input_schema": {}}], ValueError, "input_schema"),
        ([{"name": "f", "parameters": {"type": "string"}}], ValueError, "object"),
        (
            [{"name": "f", "parameters": {"properties": {1: {}}}}],
            InvalidConstraint,
            "key that is not a string",
        ),
        ([{"name": "f", "parameters": {"maxProperties": 10**400}}], InvalidConstraint, "too large"),
    ],
)
def test_bad_tools_are_refused_with_the_cause(tools, error, cause):
    with pytest.raises(error, match=cause):
        parse_tools(tools)


async def test_arguments_arrive_as_their_types_and_results_leave_as_json():
    def plan(place: Place, /, day: datetime.date, _note=None, **rest):
        return {"city": place.city, "year": day.year, "note": _note}

    def repeat(order: Order, times: Annotated[int, pydantic.Field(gt=0)] = 2):
        return [order] * times

    given = {"place": {"city": "Tromsø"}, "day": "2030-01-02", "_note": 1}
    assert await results(plan, given) == ['{"city": "Tromsø", "year": 2030, "note": 1}']
    good, bad = await results(repeat, {"order": {"item": "a"}}, {"order": {"item": "a"}, "times": 0})
    assert good == '[{"item": "a"}, {"item": "a"}]'
    assert "greater than 0" in bad


async def test_partials_methods_callables_and_decorated_functions_work():
    class Adder:
        async def __call__(self, a: int, b: int = 1):
            return a + b

        def add(self, a: int, b: int = 1):
            return a + b

    async def add(a: int, b: int = 1):
        return a + b

    @wraps(add)
    def decorated(**arguments):
        return add(**arguments)

    for tool in (Adder(), Adder().add, decorated, partial(add, b=1)):
        assert await results(tool, {"a": 2}) == ["3"]


async def test_the_model_neither_sees_nor_sets_what_a_partial_binds():
    def read(path: str, user: complex):
        return user

    tool = partial(read, user="alice")
    assert list(parse_tools([tool]).schemas[0]["function"]["parameters"]["properties"]) == ["path"]
    assert await results(tool, {"path": "a"}, {"path": "a", "user": "root"}) == [
        "alice",
        "Error: invalid arguments: there is no argument called 'user'",
    ]


async def test_calls_run_together_with_the_callers_context_and_return_in_order():
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    barrier, second_ran = threading.Barrier(2, timeout=30), anyio.Event()

    async def first():
        await second_ran.wait()
        return "1"

    async def second():
        second_ran.set()

    def blocking():
        barrier.wait()
        return variable.get()

    calls = [ToolCall(name, id=str(i)) for i, name in enumerate(["first", "second", "blocking", "blocking"])]
    assert await parse_tools([first, second, blocking]).run(calls) == [
        Message("tool", content, name=call.name, tool_call_id=call.id)
        for call, content in zip(calls, ["1", "null", "mine", "mine"], strict=True)
    ]


async def test_the_models_mistakes_go_back_to_it():
    def find(number: int):
        raise ToolError("no such order")

    refused, wrong, missing = await results(find, {"number": 1}, {"number": "one"}, {})
    assert refused == "Error: no such order"
    assert "Expected `int`" in wrong
    assert "missing required field `number`" in missing
    [unknown] = await parse_tools([find]).run([ToolCall("other")])
    assert unknown.content == "Error: there is no tool called 'other'; use one of find"


async def test_other_errors_reach_the_caller_bare_and_cancel_the_rest():
    started = []

    async def work(fail: bool):
        started.append(fail)
        if fail:
            raise ValueError("broken")
        await anyio.sleep_forever()

    with pytest.raises(ValueError, match="broken"):
        await results(work, {"fail": False}, {"fail": True}, {"fail": True})
    assert sorted(started) == [False, True, True]


async def test_cancelling_does_not_wait_for_a_blocked_thread():
    release = threading.Event()

    def stuck():
        anyio.from_thread.run_sync(scope.cancel)
        release.wait()

    with anyio.CancelScope() as scope:
        await results(stuck, {})
    release.set()
    assert scope.cancelled_caught


async def test_a_result_that_is_not_json_names_its_tool():
    def odd():
        return object()

    with pytest.raises(TypeError, match="'odd' returned"):
        await results(odd, {})


async def test_functions_with_the_same_arguments_are_described_once_and_keep_their_defaults(monkeypatch):
    class Unseen(pydantic.BaseModel):
        item: str

    def closure(default):
        def order(what: Unseen, count: int = default):
            return count

        return order

    described, shape_of = [], functions.shape_of
    monkeypatch.setattr(functions, "shape_of", lambda kind: described.append(kind) or shape_of(kind))
    for default in range(3):
        toolbox = parse_tools([closure(default)])
        assert toolbox.schemas[0]["function"]["parameters"]["properties"]["count"]["default"] == default
        [result] = await toolbox.run([ToolCall("order", arguments={"what": {"item": "tea"}})])
        assert result.content == str(default)
    assert len(described) == 1


async def test_an_annotation_that_cannot_be_hashed_is_no_obstacle():
    def double(number: Annotated[int, {"unit": "metres"}]):
        return 2 * number

    [result] = await parse_tools([double]).run([ToolCall("double", arguments={"number": 2})])
    assert result.content == "4"


async def test_a_pydantic_field_as_a_default_gives_its_default_its_limits_and_its_description():
    def f(
        name: str = pydantic.Field(description="Whose."),
        count: int = pydantic.Field(3, gt=0),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        label: str = pydantic.Field("a", alias="class"),
    ):
        tags.append(name)
        return [count, tags, label]

    toolbox = parse_tools([f])
    schema = toolbox.schemas[0]["function"]["parameters"]
    assert schema["required"] == ["name"]
    assert schema["properties"]["name"] == {"type": "string", "description": "Whose."}
    assert schema["properties"]["count"] == {"type": "integer", "default": 3, "exclusiveMinimum": 0}
    given = [{"name": "x"}, {"name": "y", "count": 5, "class": "b"}, {"name": "z", "count": 0}, {}]
    first, second, *refused = await toolbox.run([ToolCall("f", arguments=each) for each in given])
    assert (first.content, second.content) == ('[3, ["x"], "a"]', '[5, ["y"], "b"]')
    assert all(result.content.startswith("Error: invalid arguments") for result in refused)
