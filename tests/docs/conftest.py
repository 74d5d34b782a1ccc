"""What stands in for the models and the servers that the manual names."""

import json
import shlex
import sys

import pytest
from anyio.from_thread import start_blocking_portal

from llama_actors import ToolCall, open_model
from llama_actors.testing import Script, Topics
from tests.embeddings.encoders import write_encoder
from tests.server.serving import serving
from tests.typed import mcp_servers

REPLIES = {
    "What is my name?": "Alice",
    "invoice": json.dumps({"number": "A-17", "total": 240.0}),
    "Refund order 7.": ToolCall("refund", arguments={"order": 7}),
    "Rain in Oslo?": ToolCall("forecast", arguments={"city": "Oslo"}),
}
"""By words in the last message. Only a block with a constraint or a tool needs an entry."""


def answer(prompt):
    last = prompt.messages[-1].content if prompt.messages else prompt
    return next((reply for words, reply in REPLIES.items() if words in last), "Fine.")


@pytest.fixture
def portal():
    """One event loop for all of a page's blocks, beside the thread that runs those with no `await`."""
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture(scope="session")
def chat_source():
    return Script(answer)


@pytest.fixture(scope="session")
def embedder_source():
    return Topics(["llama animals"])


@pytest.fixture(scope="session")
def ranker_source(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("docs") / "ranker.gguf", classifier=True, pooling=None)


@pytest.fixture
def mcp_command(tmp_path):
    path = tmp_path / "weather-server"
    path.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, mcp_servers.__file__, 'usual'])}\n")
    path.chmod(0o700)
    return path


@pytest.fixture
def model(portal, chat_source):
    with portal.wrap_async_context_manager(open_model(chat_source)) as model:
        yield model


@pytest.fixture
def server_address(portal, model, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with portal.wrap_async_context_manager(serving({"chat": model})) as client:
        yield client.base_url
