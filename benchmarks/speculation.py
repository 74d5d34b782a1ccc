"""What drafting gains."""

from dataclasses import replace

from benchmarks.depth import LARGE_MODEL
from benchmarks.generation import RATE, streams
from benchmarks.harness import Contenders, Figures, Goal, Setup, workload
from benchmarks.peers import (
    OURS,
    SERVER,
    Peer,
    Trace,
    contending,
    flags_of,
    open_llama_server,
    open_ours,
    rivals_of,
    server_with,
    user,
)
from llama_actors import Draft
from llama_actors.sources import resolve

PASSAGE = (
    "The harbour at Kessick was built in 1874, after a winter in which the town lost eleven boats. Its two "
    "granite walls curve towards each other and leave a gap of forty yards, which pilots call the Needle. "
    "Herring paid for the walls, and coal paid for the crane that still stands on the north quay. When both "
    "trades failed, the council let the warehouses to sailmakers, a brewery and a school for divers. Today "
    "about sixty yachts keep moorings there, and a ferry leaves for the islands every morning at seven."
)
_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PLAIN = "plain decoding"
_BEST_FOR_DRAFTS = server_with("-kvu -c 4096 --cache-ram 0")
_PEOPLE = [
    "Ada, 36, lives in Leeds. Omar is 52 and from Cairo. Mei, of Taipei, is 29. Jon, 41, is in Oslo.",
    "Lena is 23 and lives in Bonn. Raj, 47, is in Pune. Eva, of Brno, is 31. Tom, 60, lives in Cork.",
    "Ivo, 19, lives in Split. Ana is 44 and from Porto. Kim, of Busan, is 38. Sam, 27, is in Perth.",
]
_TASKS = {
    f"code, {RATE}": [
        "Write a Python class for a stack, with push, pop, peek and size.",
        "Write a Python function for binary search in a sorted list, with a docstring.",
        "Write a Python function that merges two sorted lists, and show how to use it.",
    ],
    f"extraction, {RATE}": [f"List each person's name, age and city in JSON.\n\n{text}" for text in _PEOPLE],
    f"prose, {RATE}": [f"Write a story about {topic}." for topic in ("a lighthouse", "a storm", "a bakery")],
}


@workload(
    "draft-model",
    seconds=200,
    goals=[
        Goal(figure, [rival], at_least=bound)
        for figure in _TASKS
        for rival, bound in [
            (SERVER, 1),
            (_BEST_FOR_DRAFTS, 1),
            (_PLAIN, 1.3 if figure.startswith("extraction") else 0.97),
        ]
    ],
)
def draft_model(setup: Setup) -> Contenders:
    """135M drafting for 1.7B

    SmolLM2-135M drafts for SmolLM2-1.7B in Q4_0, with lengths of `"auto"`, and llama-server has the same
    pair. Each reply has 96 tokens, and its time includes reading the prompt.
    """

    async def measure(peer: Peer, number: int) -> Figures:
        figures = {}
        for figure, prompts in _TASKS.items():
            trace = await peer.chat(user(f"Task {number}. {prompts[number % len(prompts)]}"), 96, Trace())
            figures[figure] = 96 / (trace.times[-1] - trace.began)
        return figures

    setup, small = replace(setup, model=resolve(LARGE_MODEL)), resolve(_SMALL_MODEL)
    drafting = "--spec-type", "draft-simple", "--model-draft", str(small)
    openings = {OURS: open_ours(setup, speculation=Draft(small)), _PLAIN: open_ours(setup)}
    servers = {
        name: open_llama_server(setup, *drafting, *flags_of(name))
        for name in rivals_of(setup, [SERVER, _BEST_FOR_DRAFTS])
    }
    return {name: contending(opening, measure) for name, opening in {**openings, **servers}.items()}


@workload(
    "speculation",
    seconds=45,
    goals=[
        Goal(f"{task}, {RATE}", ["off"], at_least=0.97)
        for task in ("copying a passage", "free prose", "eight streams of prose")
    ],
)
def speed(setup: Setup) -> Contenders:
    """Prompt lookup

    `speculation="auto"` against `"off"`. That is prompt lookup, unless `--model` names a GGUF that has a
    head. Copying is timed from its first token.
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
