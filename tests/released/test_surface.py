"""Whatever version 0.1.0 made public stays. Additions pass, unless they are required; nothing else does."""

import json
import re
from pathlib import Path

import httpx
import pytest

from llama_actors import open_embedder, open_model
from llama_actors.server import create_app
from llama_actors.testing import Script, Topics
from tests.embeddings.encoders import write_encoder
from tests.released.surface import call_facts, surface

RELEASE = Path(__file__).parent / "0.1.0"
REQUIRED_FIELDS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
    "/v1/completions": {"prompt": "hi"},
    "/v1/embeddings": {"input": "hi"},
    "/v1/rerank": {"query": "hi", "documents": ["there"]},
}


def breaks(released, current):
    """An argument may stop being required. Every other fact must still hold."""

    def required(facts):
        return {fact for fact in facts if fact.startswith("requires ")}

    def plain(facts):
        """A default such as `Timings(queue_seconds=0)` is the same when its class gains a field of zero."""
        return {re.sub(r"\((\w+=0(, )?)+\)$", "()", fact) for fact in facts}

    found = [f"{subject} is gone" for subject in released if subject not in current]
    for subject in released.keys() & current.keys():
        before, now = plain(released[subject]), plain(current[subject])
        found += [f"{subject} lost {fact}" for fact in before - required(before) - now]
        found += [f"{subject} now {fact}" for fact in required(now) - before]
    return sorted(found)


def test_every_name_signature_option_flag_and_route_is_as_released():
    assert breaks(json.loads((RELEASE / "surface.json").read_text()), surface()) == []


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, True),
        (lambda a=0, b=1, *, d=3: None, True),
        (lambda a, b=1, *, d=3, e: None, False),
        (lambda a, b=2, *, d=3: None, False),
        (lambda a, *, b=1, d=3: None, False),
        (lambda z, b=1, *, d=3: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_an_addition_passes(changed, compatible):
    released = {"f": call_facts(lambda a, b=1, *, d=3: None)}
    assert (not breaks(released, {"f": call_facts(changed)})) == compatible


@pytest.mark.anyio
async def test_the_server_accepts_every_field_that_it_accepted(tmp_path):
    async with (
        open_model(Script("{}")) as chat,
        open_embedder(Topics(["hi"])) as embed,
        open_embedder(write_encoder(tmp_path / "r.gguf", classifier=True, pooling=None), threads=1) as rank,
    ):
        transport = httpx.ASGITransport(create_app({"chat": chat, "embed": embed, "rank": rank}))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            for routes, fields in json.loads((RELEASE / "fields.json").read_text()).items():
                for route in routes.split():
                    for name, value in fields.items():
                        response = await client.post(route, json=REQUIRED_FIELDS[route] | {name: value})
                        assert (response.status_code, '"error"' in response.text) == (200, False), name
