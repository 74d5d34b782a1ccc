"""What drafting gains, and how often an MTP head's drafts are accepted."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.generation import RATE, streams
from benchmarks.harness import Contenders, Figures, Setup, workload
from benchmarks.peers import OURS, SERVER, Peer, Trace, contending, open_llama_server, open_ours, user
from llama_actors import MTP

PASSAGE = (
    "The harbour at Kessick was built in 1874, after a winter in which the town lost eleven boats. Its two "
    "granite walls curve towards each other and leave a gap of forty yards, which pilots call the Needle. "
    "Herring paid for the walls, and coal paid for the crane that still stands on the north quay. When both "
    "trades failed, the council let the warehouses to sailmakers, a brewery and a school for divers. Today "
    "about sixty yachts keep moorings there, and a ferry leaves for the islands every morning at seven."
)


@workload("speculation", seconds=35)
def speed(setup: Setup) -> Contenders:
    """Speculation

    `speculation="auto"` against `"off"`. That is prompt lookup, unless `--model` names a GGUF with an MTP
    head; no trained head has been measured. Copying is timed from its first token.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        prompt = user(f"Repeat text {number} exactly, word for word.\n\n{PASSAGE}")
        copy = await peer.chat(prompt, 110, Trace())
        return {
            f"copying a passage, {RATE}": 109 / (copy.times[-1] - copy.times[0]),
            f"free prose, {RATE}": (await streams(1, 128, peer, number))[RATE],
            f"eight streams of prose, {RATE}": (await streams(8, 64, peer, number))[RATE],
        }

    return {choice: contending(open_ours(setup, speculation=choice), measure) for choice in ("auto", "off")}


@workload("acceptance", seconds=5)
def acceptance(setup: Setup) -> Contenders:
    """MTP acceptance

    The share of drafts that are accepted, three at a time. The model is the tests' synthetic hybrid.
    """
    from tests.support import tiny  # Its imports would add to the other workloads' memory.

    @asynccontextmanager
    async def on_hybrid(opening: Callable[[Setup], AbstractAsyncContextManager[Peer]]) -> AsyncIterator[Peer]:
        with tempfile.TemporaryDirectory() as folder:
            async with opening(replace(setup, model=tiny.write_hybrid(Path(folder, "hybrid.gguf")))) as peer:
                yield peer

    async def measure(peer: Peer, number: int) -> Figures:
        prompts = [user(tiny.words(20, 4 * number + index)) for index in range(4)]
        traces = await asyncio.gather(*(peer.chat(prompt, 200, Trace()) for prompt in prompts))
        accepted, drafted = sum(trace.accepted for trace in traces), sum(trace.drafted for trace in traces)
        return {"accepted, %": 100 * accepted / drafted}

    drafting = "--spec-type", "draft-mtp", "--spec-draft-n-max", "3"
    return {
        OURS: contending(on_hybrid(partial(open_ours, speculation=MTP(3))), measure),
        SERVER: contending(on_hybrid(lambda hybrid: open_llama_server(hybrid, *drafting)), measure),
    }
