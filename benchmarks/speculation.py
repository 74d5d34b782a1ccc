"""What drafting gains, and how often an MTP head's drafts are accepted."""

import asyncio
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.generation import streams
from benchmarks.harness import Figures, Setup, compare
from benchmarks.peers import Peer, Trace, open_llama_server, open_ours, user
from llama_actors import MTP
from tests.support import tiny

_DRAFT_MTP = 3  # llama.cpp's COMMON_SPECULATIVE_TYPE_DRAFT_MTP
PASSAGE = (
    "The harbour at Kessick was built in 1874, after a winter in which the town lost eleven boats. Its two "
    "granite walls curve towards each other and leave a gap of forty yards, which pilots call the Needle. "
    "Herring paid for the walls, and coal paid for the crane that still stands on the north quay. When both "
    "trades failed, the council let the warehouses to sailmakers, a brewery and a school for divers. Today "
    "about sixty yachts keep moorings there, and a ferry leaves for the islands every morning at seven."
)


async def speed(setup: Setup) -> None:
    """With `--model` naming a GGUF that has a trained MTP head, this measures that head."""

    async def copying(peer: Peer, number: int) -> Figures:
        trace = await peer.chat(
            user(f"Repeat text {number} exactly, word for word.\n\n{PASSAGE}"), 110, Trace()
        )
        return {"tokens/s after the first": 109 / (trace.times[-1] - trace.times[0])}

    workloads = {
        "Copying the input": copying,
        "Free prose": partial(streams, 1, 128),
        "A full batch": partial(streams, 8, 64),
    }
    async with open_ours(setup, speculation="auto") as auto, open_ours(setup) as off:
        print(f"The drafter is {auto.model.info.drafter}.")
        for title, workload in workloads.items():
            print(f"\n{title}:\n")
            await compare({"auto": partial(workload, auto), "off": partial(workload, off)}, setup.rounds)


async def acceptance(setup: Setup) -> None:
    """On the tests' synthetic hybrid model, three drafts at a time."""

    async def workload(peer: Peer, number: int) -> Figures:
        prompts = [user(tiny.words(20, 4 * number + index)) for index in range(4)]
        traces = await asyncio.gather(*(peer.chat(prompt, 200, Trace()) for prompt in prompts))
        return {
            "accepted, %": 100
            * sum(trace.accepted for trace in traces)
            / sum(trace.drafted for trace in traces)
        }

    with tempfile.TemporaryDirectory() as folder:
        setup = replace(setup, model=tiny.write_hybrid(Path(folder, "hybrid.gguf")))
        async with (
            open_ours(setup, speculation=MTP(3)) as ours,
            open_llama_server(
                setup, **{"speculative.types": [_DRAFT_MTP], "speculative.draft.n_max": 3}
            ) as server,
        ):
            await compare(
                {"llama_actors": partial(workload, ours), "llama-server": partial(workload, server)},
                setup.rounds,
            )
