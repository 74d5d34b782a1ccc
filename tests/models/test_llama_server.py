"""The same requests to our server and to the pinned llama-server, with the same files."""

import base64
import io
from contextlib import asynccontextmanager

import httpx
import pytest
from PIL import Image

from benchmarks.harness import Setup
from benchmarks.peers import Trace, open_llama_server, open_ours, user
from llama_actors import open_model
from llama_actors.messages import as_part
from llama_actors.server import open_server
from llama_actors.sources import resolve, resolve_projector
from tests.images.tiny_vision import KINDS, Seeing, picture
from tests.server.test_llama_server import CURSOR, FIM
from tests.speculation import drafters
from tests.support.tiny import words, write_dense
from tools import upstream

pytestmark = [pytest.mark.anyio, pytest.mark.models]

EXACT = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def both(path, flags="", **options):
    """Yields a function that posts to each, and returns our answer and theirs."""
    async with (
        open_model(path, threads=2, context_size=4096, speculation="off", **options) as model,
        open_server({"model": model}, port=0, drain_seconds=0) as ours,
        open_llama_server(Setup(path, threads=2), *flags.split()) as theirs,
        httpx.AsyncClient(trust_env=False, timeout=600) as client,
    ):

        async def post(route, **body):
            responses = [await client.post(url + route, json=body) for url in (ours.url, theirs.address)]
            return [response.raise_for_status().json() for response in responses]

        yield post


async def ask(post, *pieces, tokens=24):
    content = [
        {"type": "text", "text": piece} if isinstance(piece, str) else as_part("image/png", encoded(piece))
        for piece in pieces
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
    ours, theirs = await post("/v1/chat/completions", logprobs=True, top_logprobs=1, **body)
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    return ours["choices"][0], theirs["choices"][0]


def encoded(data):
    return base64.b64encode(data).decode()


def logprobs(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


@pytest.mark.parametrize("kind", KINDS)
async def test_each_way_to_place_an_image(kind, tmp_path):
    seeing = Seeing.write(kind, tmp_path)
    async with both(seeing.path, f"--mmproj {seeing.projector} {EXACT}", kv_type="f32") as post:
        for pieces in [
            (picture(), words(5)),
            (words(40, 1), picture(1, (30, 70)), words(3), picture(2), "?"),
        ]:
            ours, theirs = await ask(post, *pieces)
            assert ours["message"]["content"] == theirs["message"]["content"]
            assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=0.02)


@pytest.mark.timeout(1200)  # It takes minutes on two busy cores.
async def test_smolvlm_reads_a_photograph():
    name, file = "HuggingFaceTB/SmolVLM-256M-Instruct", io.BytesIO()
    Image.open(upstream.source() / "tools/mtmd/test-1.jpeg").save(file, "PNG")  # JPEG decoders differ.
    async with both(resolve(name), f"--mmproj {resolve_projector(name)}") as post:
        ours, theirs = await ask(post, file.getvalue(), "What is the headline?")
    assert "men walk on moon" in ours["message"]["content"].lower()
    assert ours["message"]["content"].strip() == theirs["message"]["content"].strip()


async def test_tokenizing_and_infilling(tmp_path):
    path = write_dense(tmp_path / "coder.gguf", extra_tokens=FIM)
    async with both(path, EXACT, kv_type="f32") as post:
        for flags in [{}, {"add_special": True}, {"parse_special": False}, {"with_pieces": True}]:
            ours, theirs = await post("/tokenize", content="naïve<|im_end|> babe\n", **flags)
            assert ours == theirs
        ours, theirs = await post("/detokenize", tokens=[0, 100, 2, 900])
        assert ours == theirs
        for extra in [[], [{"filename": "a.py", "text": words(9)}]]:
            ours, theirs = await post("/infill", input_extra=extra, n_predict=9, temperature=0, **CURSOR)
            for field in ("content", "tokens_evaluated", "tokens_predicted", "stop_type"):
                assert ours[field] == theirs[field]


@pytest.mark.parametrize("name", [name for name in drafters.NAMES if name != "recurrent small model"])
async def test_each_drafter_is_accepted_as_often(name, tmp_path):
    """llama-server aborts when a recurrent model drafts for one that is not."""
    pair = drafters.write_pair(name, tmp_path)
    kind = "simple" if pair.kind == "model" else pair.kind
    flags = f"--spec-type draft-{kind} --spec-draft-n-max 3 --spec-draft-p-min 0 {EXACT}".split()
    flags += ["--model-draft", str(pair.drafter)] if pair.drafter else []
    setup, shares = Setup(pair.model, threads=1), []
    for opening in (
        open_ours(setup, speculation=pair.speculation(3), kv_type="f32"),
        open_llama_server(setup, *flags),
    ):
        async with opening as peer:
            traces = [await peer.chat(user(words(20, seed)), 200, Trace()) for seed in range(6)]
        shares.append(sum(trace.accepted for trace in traces) / sum(trace.drafted for trace in traces))
    assert shares[0] == pytest.approx(shares[1], abs=0.05)
