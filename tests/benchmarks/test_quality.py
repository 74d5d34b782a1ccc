"""The quality benchmark gives each attempt the outcome that it deserves."""

import json
from contextlib import asynccontextmanager

import httpx
import openai
import pytest

from benchmarks import quality
from benchmarks.tasks import QUESTIONS, RECORDS
from llama_actors import ToolCall, open_model
from llama_actors.server import create_app
from llama_actors.testing import Script

pytestmark = pytest.mark.asyncio
ORDER = ToolCall("get_order", arguments={"order_id": 4417})
CUSTOMER = ToolCall("get_customer", arguments={"name": "Mira"})
STRANGER = ToolCall("get_customer", arguments={"name": "Nobody"})


@asynccontextmanager
async def client_of(replies):
    async with (
        open_model(Script(replies)) as model,
        httpx.AsyncClient(transport=httpx.ASGITransport(create_app({"chat": model}))) as transport,
    ):
        yield openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=transport)


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        ([ORDER, CUSTOMER, "She lives in Lisbon."], "right"),
        ([ORDER, STRANGER, CUSTOMER, "lisbon"], "right"),
        ([ORDER, CUSTOMER, "She lives in Quito."], "wrong answer"),
        ([ORDER, STRANGER, "Lisbon"], "a call missing"),
        (["Lisbon"], "no call"),
        (ORDER, "never answered"),
        ([ORDER, CUSTOMER, "Lisbon " * 200], "cut short"),
    ],
)
async def test_an_agent_is_right_only_with_the_calls_and_the_answer(replies, outcome):
    question = QUESTIONS["A call that needs another's result"][0]
    async with client_of(replies) as client:
        assert await quality.run_agent(client, question, []) == outcome


@pytest.mark.parametrize(("age", "outcome"), [(34, "right"), (43, "wrong value")])
async def test_an_extraction_is_right_only_with_every_value(age, outcome):
    record = next(iter(RECORDS["A flat object"].items()))
    async with client_of(json.dumps({"name": "Ines", "age": age, "city": "porto"})) as client:
        assert await quality.extract(client, record, []) == outcome
