"""Questions about a picture."""

import base64
import io
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial

from PIL import Image

from benchmarks.harness import Contenders, Figures, Goal, Round, Setup, workload
from benchmarks.peers import OURS, SERVER, Peer, Trace, open_llama_server, open_ours
from llama_actors.messages import as_part
from llama_actors.sources import resolve, resolve_projector
from tools import upstream

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FIRST = "first question, s"
_SECOND = "second question, s"
_SOONER = "first over second"


async def first_token_seconds(peer: Peer, number: int, question: str) -> float:
    """Each round's picture differs in one pixel, so that no cache has it."""
    picture = Image.open(upstream.source() / "tools/mtmd/test-1.jpeg").convert("RGB")
    picture.putpixel((0, 0), (number, 0, 0))
    picture.save(file := io.BytesIO(), "PNG")
    content = [
        as_part("image/png", base64.b64encode(file.getvalue()).decode()),
        {"type": "text", "text": question},
    ]
    trace = await peer.chat([{"role": "user", "content": content}], 1, Trace())
    return trace.times[0] - trace.began


async def reopening(setup: Setup, number: int) -> Figures:
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for question in ("What is this?", "What is the headline?"):
            async with open_ours(setup, cache_dir=folder) as ours:
                seconds.append(await first_token_seconds(ours, number, question))
    return {_FIRST: seconds[0], _SECOND: seconds[1], _SOONER: seconds[0] / seconds[1]}


@asynccontextmanager
async def llama_server(setup: Setup) -> AsyncIterator[Round]:
    async with open_llama_server(setup, "--mmproj", str(resolve_projector(MODEL))) as server:

        async def measure(number: int) -> Figures:
            return {_FIRST: await first_token_seconds(server, number, "What is this?")}

        yield measure


@workload("images", seconds=0, goals=[Goal(_FIRST, [SERVER], at_most=1), Goal(_SOONER, at_least=10)])
def images(setup: Setup) -> Contenders:
    """Questions about a picture

    SmolVLM-256M's time to the first token, for a photograph that it reads as 17 tiles. We open the model anew
    before each question, so both times include loading the projector, and the second comes from the disk.
    """
    setup = replace(setup, model=resolve(MODEL))
    return {OURS: nullcontext(partial(reopening, setup)), SERVER: llama_server(setup)}
