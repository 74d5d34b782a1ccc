import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import anyio
import pytest

from llama_actors import (
    ActorCrashed,
    ActorStopped,
    InvalidOutput,
    LoadError,
    Message,
    ModelSpec,
    Overloaded,
    ToolCall,
    TooManyRestarts,
    open_model,
    open_supervisor,
)
from llama_actors.hosting.link import Watchdog
from llama_actors.testing import Script
from tests.support.driving import drain, gather, read, until

pytestmark = pytest.mark.anyio


@dataclass
class Point:
    label: str
    x: int


def double(number: int) -> int:
    return 2 * number


@pytest.mark.parametrize("text", ["", "Hello.", "🦙 한국어 ▁\0\r\n", "<|im_end|>", "  spaces \n"])
async def test_text_goes_in_and_comes_out_exactly(text):
    script = Script(text)
    async with open_model(script) as model:
        pieces, reply = await drain(model.stream(text))
    assert ("".join(pieces), reply.text, reply.finish_reason) == (text, text, "stop")
    assert reply.usage.completion_tokens == len(text.encode()) + 1
    assert script.prompts[0].messages == [Message("user", text)]


async def test_a_list_is_given_out_in_order_and_then_runs_out():
    async with open_model(Script(["one", "two"])) as model:
        assert [(await model.generate("same", seed=1)).text for _ in range(2)] == ["one", "two"]
        with pytest.raises(InvalidOutput, match="replies have run out"):
            await model.generate("same")
        assert model.stats().restarts == 0


async def test_a_function_answers_each_of_many_concurrent_prompts():
    async with open_model(Script(lambda prompt: prompt.upper() * 9), slots=3, cache_size=128) as model:
        replies = await gather(*(model.complete(f"word {number}") for number in range(30)))
    assert [reply.text for reply in replies] == [f"WORD {number}" * 9 for number in range(30)]


@pytest.mark.parametrize(("function", "cause"), [(lambda _: 1 / 0, "ZeroDivisionError"), (len, "not int")])
async def test_a_faulty_function_fails_its_request_and_is_named(function, cause):
    async with open_model(Script(function)) as model:
        with pytest.raises(InvalidOutput, match=cause):
            await (await model.session("a")).send("hi")


async def test_stops_and_limits_apply():
    async with open_model(Script("one two three")) as model:
        assert (await model.generate("hi", stop="two thr")).text == "one "
        cut = await model.generate("hi", max_tokens=2)
    assert (cut.text, cut.finish_reason) == ("on", "length")


@pytest.mark.parametrize("dedicated", [False, True])
async def test_a_session_runs_scripted_calls_and_reuses_its_prefix(dedicated, tmp_path):
    calls = tuple(ToolCall("double", arguments={"number": number}) for number in (1, 2))
    script = Script([Message("assistant", "Wait.", reasoning="Hm.", tool_calls=calls), "Done.", "Again."])
    async with open_model(script, store=tmp_path / "store.db", cache_dir=tmp_path / "cache") as model:
        chat = await model.session("alice", system="Be brief.", dedicated=dedicated)
        reply = await chat.send("Double.", tools=[double])
        assert (reply.reasoning, reply.text, len(reply.tool_calls)) == ("Hm.", "Wait.Done.", 2)
        assert (await chat.send("More.", tools=[double])).usage.cached_tokens > len(script.prompts[0])
    assert script.prompts[0].tools[0]["function"]["name"] == "double"
    assert script.prompts[1].messages[-2:] == [Message("tool", "2"), Message("tool", "4")]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("thinking", "reasoning"), [(None, "Hm."), (True, "Hm."), (False, "")])
async def test_a_typed_reply_can_follow_reasoning(thinking, reasoning):
    line = Message("assistant", json.dumps({"label": "é", "x": 3}, ensure_ascii=False), reasoning="Hm.")
    async with open_model(Script(line)) as model:
        reply = await model.generate("hi", type=Point, thinking=thinking)
    assert (reply.value, reply.reasoning) == (Point("é", 3), reasoning)


@pytest.mark.parametrize("text", ["yep", "ye", "yes!"])
async def test_a_reply_that_breaks_its_constraint_is_refused_and_not_bent(text):
    async with open_model(Script(text)) as model:
        with pytest.raises(InvalidOutput, match=f"the reply {text!r} breaks"):
            await model.generate("hi", choices=["yes", "no"])


@pytest.mark.parametrize("options", [{}, {"regex": "[a-z]{3}de[a-z]+"}])
async def test_a_stream_resumes_after_a_crash_with_the_same_reply(options):
    script = Script(["abcdefghi"])
    script.crash(after_tokens=4)
    async with open_supervisor() as supervisor:
        model = await supervisor.start(ModelSpec(str(script), isolation="process"))
        pieces, _ = await drain(model.stream("hi", **options))
        assert ("".join(pieces), model.stats().restarts, len(script.prompts)) == ("abcdefghi", 1, 1)


async def test_three_crashes_fail_the_request_and_spare_the_model():
    script = Script("fine")
    script.crash(times=3)
    async with open_model(script) as model:
        with pytest.raises(ActorCrashed):
            await model.generate("hi")
        assert (await model.generate("hi")).text == "fine"


async def test_a_failed_load_fails_an_opening_and_can_exhaust_a_supervisor():
    script = Script("fine")
    script.fail_load()
    with pytest.raises(LoadError, match="script"):
        await open_model(script).__aenter__()

    async def give_up():
        async with open_model(script, max_restarts=2) as model:
            script.crash()
            script.fail_load(times=9)
            with pytest.raises(ActorStopped):
                await model.generate("hi")

    with pytest.raises(TooManyRestarts):
        await give_up()


async def test_a_stall_holds_at_an_exact_token_and_fills_the_queue():
    script = Script("abcdef")
    script.stall(after_tokens=2)
    async with open_model(script, slots=1, max_queue=1) as model, model.stream("a") as first:
        assert await read(first, 2) == "ab"
        async with model.stream("b"):
            with pytest.raises(Overloaded):
                await model.generate("c")
            assert (model.stats().completion_tokens, model.tree().mailbox) == (2, 1)
        script.resume()
        assert (await drain(first))[1].text == "abcdef"


async def test_the_watchdog_ends_a_stall_under_process_isolation(monkeypatch):
    async def watch_only_the_stall(watchdog, run=Watchdog.run):
        """On a busy machine, any other step could take long enough to pass for a hang."""
        await until(lambda: opened and opened[0].stats().completion_tokens >= 2)
        await (anyio.sleep_forever() if opened[0].stats().restarts else run(watchdog))

    monkeypatch.setattr(Watchdog, "run", watch_only_the_stall)
    script, opened = Script("abcdef"), []
    script.stall(after_tokens=2)
    async with open_model(script, isolation="process", hang_seconds=0.2) as model:
        opened.append(model)
        assert (await model.generate("hi")).text == "abcdef"
        assert model.stats().restarts == 1


@pytest.mark.parametrize("slow", [False, True])
async def test_a_stalled_or_slow_model_still_closes(slow):
    script = Script("abcdef", tokens_per_second=0.001 if slow else 1000)
    script.stall()
    with anyio.fail_after(60):
        async with open_model(script) as model, model.stream("hi"):
            await until(lambda: model.stats().active)
    assert model.stats().completion_tokens == 0


async def test_a_models_tree_shows_its_sessions_and_their_backlog():
    script = Script("ok")
    script.stall()
    async with open_model(script) as model:
        chats = [await model.session(name) for name in ("alice", "bob\n\x1b[2J")]
        async with chats[1].stream("a"), chats[1].stream("b"), chats[1].stream("c"):
            await until(lambda: model.stats().active)
            assert str(model.tree()).splitlines() == [
                "model: running, restarts 0, mailbox 0",
                "├─ alice: running, restarts 0, mailbox 0",
                r"└─ 'bob\n\x1b[2J': running, restarts 0, mailbox 2",
            ]
    assert str(model.tree()) == "model: stopped, restarts 0, mailbox 0"


def test_a_script_leaves_no_file_behind():
    path = Path(os.fspath(Script("hi")))
    gc.collect()
    assert not path.parent.exists()


@pytest.mark.parametrize("replies", [None, b"hi", {"prompt": "reply"}])
def test_replies_of_another_kind_are_refused(replies):
    with pytest.raises(TypeError, match="a reply must be"):
        Script(replies)


def test_the_manuals_example_passes():
    text = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    program = f"{example}\nimport asyncio\nasyncio.run(test_the_reply_survives_a_crash())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""
