"""Wrote the store, the export and the snapshot in 0.1.0/, under that release. They are never written again.

For a later release, run `python -m tests.released.write_files FOLDER` with that release installed.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import anyio

from llama_actors import Message, ToolCall, open_model
from llama_actors.testing import Script
from tests.support import tiny

PIN = Path(__file__).parents[2] / "vendor" / "llama.cpp" / "pin"
ODD_NAMES = [
    "a/b\\c",
    " spaced\tout\n",
    "'; DROP TABLE turns; --",
    "日本語 🦙",
    "nul\0byte",
    "100%_",
    "n" * 1024,
]
WINDOW_SIZE = 400
EXACT = {
    "threads": 1,
    "context_size": 256,
    "kv_type": "f32",
    "flash_attention": False,
    "gpu_layers": 0,
    "speculation": "off",
}
GREEDY = {"temperature": 0, "logprobs": True, "max_tokens": 6}


def forecast(city: str) -> str:
    return f"rain in {city}"


def write_model(folder):
    """A snapshot belongs to a file of one size, content and time of change."""
    path = tiny.write_dense(folder / "dense.gguf")
    os.utime(path, (1_700_000_000, 1_700_000_000))
    return path


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def answer(prompt):
    last = prompt.messages[-1]
    if last.content == "Rain in Oslo or Tromsø?":
        calls = tuple(ToolCall("forecast", arguments={"city": city}) for city in ("Oslo", "Tromsø"))
        return Message("assistant", "Checking.", reasoning="Two cities.", tool_calls=calls)
    if last.content == "rain in Tromsø":
        return ToolCall("forecast", arguments={"city": "Bergen"})
    if last.content == "Book it.":
        return ToolCall("book", arguments={"seats": [1, 2.5, None], "who": {"name": "Åse", "adult": True}})
    return Message("assistant", "Take an umbrella.", reasoning="It rains.") if last.role == "tool" else "Yes."


async def write_scripted_sessions(folder, store):
    async with open_model(Script(answer), store=store, cache_dir=store.parent / "unused") as model:
        tools = await model.session("tools", system="Answer briefly.\nUse «tools».")
        await tools.send("Rain in Oslo or Tromsø?", tools=[forecast])
        await tools.send([Message("user", "Sure?", name="alice"), Message("user", 'Really "sure"?\u2028')])
        book = {"type": "function", "function": {"name": "book", "parameters": {"type": "object"}}}
        await tools.send("Book it.", tools=[book])
        (folder / "export.json").write_text(tools.export() + "\n", "utf-8")
        await (await tools.fork("forked and rewound")).rewind(2)
        await model.session("empty")
        await model.session("seeded", messages=[Message("developer", "Be kind."), Message("user", "")])
        for name in ODD_NAMES:
            await (await model.session(name)).send(f"Is this {name[:30]}?")
        await (await model.session("deleted")).delete()
    async with open_model(
        Script("Yes."), store=store, cache_dir=store.parent / "unused", context_size=WINDOW_SIZE
    ) as model:
        chat = await model.session("trimmed", system="Agree.")
        trimmed = [(await chat.send(f"Is it {n}?", max_tokens=8)).trimmed_messages for n in range(15)]
        return trimmed[-1]


async def write_all(folder, scratch):
    store, snapshots, path = scratch / "store.db", scratch / "snapshots", write_model(scratch)
    trimmed_messages = await write_scripted_sessions(folder, store)
    async with open_model(path, store=store, cache_dir=snapshots, **EXACT) as model:
        chat = await model.session("cached", cache_scope="tenant")
        usage = (await chat.send(tiny.words(12), **GREEDY)).usage
        histories = {name: (await model.session(name)).history for name in await model.list_sessions()}
    shutil.copy(store, folder)
    shutil.copytree(snapshots, folder / "snapshots")
    contents = {
        "llama_cpp_pin": PIN.read_text().strip(),
        "model_sha256": digest(path),
        "snapshot_tokens": usage.prompt_tokens + usage.completion_tokens - 1,
        "trimmed_messages": trimmed_messages,
        "histories": histories,
    }
    (folder / "contents.json").write_text(json.dumps(contents, default=dataclasses.asdict) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(write_all, Path(sys.argv[1]), Path(scratch))
