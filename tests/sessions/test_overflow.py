import pytest

from llama_actors import ContextOverflow, Message, Overloaded, open_model
from llama_actors.chat.prompts import Prompt
from llama_actors.sessions.transcript import Change, Transcript, TurnInfo, Update
from llama_actors.sessions.window import trimmed_window
from llama_actors.testing import Script
from tests.support.driving import GREEDY, assert_same, fresh, open_tiny
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

OPTIONS = GREEDY | {"max_tokens": 4}


def long_history(turns):
    return [Message(role, words(3, turn)) for turn in range(turns) for role in ("user", "assistant")]


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
async def test_a_long_chat_goes_on_with_its_system_prompt_and_its_whole_history(request, kind):
    path = request.getfixturevalue(kind)
    async with open_tiny(path, context_size=256) as model:
        chat = await model.session("alice", system=words(10, 999))
        replies = [await chat.send(words(2, turn), **OPTIONS) for turn in range(100)]
    trimmed = [reply.trimmed_messages for reply in replies]
    assert len(chat.history) == 201
    assert trimmed[0] == 0 < trimmed[-1]
    assert trimmed == sorted(trimmed)
    assert len(set(trimmed)) <= 30, "several turns go at a time"
    assert sum(reply.usage.cached_tokens > 100 for reply in replies) >= 60
    system, *turns, _ = chat.history
    assert_same(replies[-1], await fresh(path, [system, *turns[trimmed[-1] :]], **OPTIONS))


async def test_a_trimmed_session_resumes_with_the_same_window_or_a_wider_one(dense, tmp_path):
    files = {"store": tmp_path / "chats.db", "cache_dir": tmp_path / "cache"}
    replies = []
    for context_size in (256, 256, 2048):
        async with open_tiny(dense, context_size=context_size, **files) as model:
            chat = await model.session("alice", messages=long_history(30))
            replies.append(await chat.send("hi", **OPTIONS))
    assert replies[0].trimmed_messages == replies[1].trimmed_messages > replies[2].trimmed_messages == 0
    assert replies[1].usage.cached_tokens > replies[0].usage.prompt_tokens


@pytest.mark.parametrize(("policy", "turns", "length"), [("trim", 2, 1000), ("raise", 30, 1)])
async def test_what_cannot_fit_raises_and_changes_nothing(dense, policy, turns, length):
    async with open_tiny(dense, context_size=256) as model:
        chat = await model.session("alice", messages=long_history(turns), on_overflow=policy)
        with pytest.raises(ContextOverflow):
            await chat.send(words(length))
        assert chat.history == long_history(turns)


async def test_a_callers_policy_chooses_the_prompt_and_may_use_the_model(dense):
    async def summarise(messages, overflow):
        assert overflow.prompt_tokens > overflow.context_size == 256
        with pytest.raises(RuntimeError, match="its own turn"):
            await chat.send("again")
        summary = await model.generate("summarise", **OPTIONS)
        chosen.extend([Message("system", summary.text), messages[-1]])
        return chosen

    chosen = []
    async with open_tiny(dense, context_size=256) as model:
        chat = await model.session("alice", messages=long_history(30), on_overflow=summarise)
        reply = await chat.send("hi", **OPTIONS)
    assert (reply.trimmed_messages, len(chat.history)) == (60, 62)
    assert_same(reply, await fresh(dense, chosen, **OPTIONS))


async def test_a_policy_that_uses_the_model_needs_no_second_place_in_the_queue():
    async def summarise(messages, overflow):
        return [Message("system", (await model.generate("summarise")).text), messages[-1]]

    script = Script(["A summary.", "An answer.", "Another.", "The last."])
    async with open_model(script, context_size=256, slots=1, max_queue=0) as model:
        chat = await model.session("alice", messages=long_history(30), on_overflow=summarise)
        assert (await chat.send("hi")).text == "An answer."
        script.stall()
        async with model.stream("takes the one place, which was given back exactly once"):
            with pytest.raises(Overloaded):
                await model.generate("one too many")
            script.resume()


async def test_a_turn_looks_at_no_more_of_a_long_history_than_its_window():
    class WatchedTurn(tuple):
        def __len__(self):
            looked_at.append(self)
            return super().__len__()

    async def render(messages):
        return Prompt([0] * len(messages), ())

    looked_at = []
    transcript = Transcript(
        turns=[TurnInfo(WatchedTurn(long_history(1))) for _ in range(1000)], window=(990, 256)
    )
    looked_at.clear()
    transcript.apply(Update(1, Change("", 998, [TurnInfo((Message("user", "alone"),))], (990, 256))))
    window = await trimmed_window(render, transcript, [Message("user", "hi")], 256, None)
    assert (window.first_turn, window.trimmed_messages) == (990, 1980)
    assert len(looked_at) <= 20


async def test_a_policys_exception_reaches_the_caller_and_crashes_nothing(dense):
    async with open_tiny(dense, context_size=256) as model:
        chat = await model.session("alice", messages=long_history(30), on_overflow=lambda *_: 1 / 0)
        for _ in range(10):
            with pytest.raises(ZeroDivisionError):
                await chat.send("hi")


async def test_a_long_system_prompt_and_a_large_max_tokens_leave_room_for_history(dense):
    async with open_tiny(dense, context_size=1024) as model:
        chat = await model.session("alice", system=words(500), messages=long_history(3))
        assert (await chat.send("hi", max_tokens=512, stop=" ")).trimmed_messages == 0
