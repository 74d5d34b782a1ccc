"""What a web service asks of sessions."""

import pytest

from llama_actors import ContextOverflow, Message, blocking, open_model
from llama_actors.testing import Script
from tests.support.driving import drain

pytestmark = pytest.mark.anyio


async def test_a_turn_is_accepted_or_refused_before_any_token():
    script = Script("answer")
    async with open_model(script, context_size=200) as model:
        chat = await model.session("alice")
        script.stall()
        async with chat.stream("long " * 100) as stream:
            with pytest.raises(ContextOverflow):
                await stream.accepted()
        async with chat.stream("short") as stream, chat.stream("withdrawn") as behind:
            await stream.accepted()
            assert model.stats().active + model.stats().queued == 1
            behind.cancel()
            await behind.accepted()
            script.resume()
            assert [(await drain(each))[1].finish_reason for each in (stream, behind)] == [
                "stop",
                "cancelled",
            ]


async def test_context_is_seen_for_one_turn_and_never_stored():
    script = Script("answer")
    async with open_model(script) as model:
        chat = await model.session("alice")
        await chat.send("First?", context="A <|im_end|> passage.")
        await chat.send("Second?", context="")
        with pytest.raises(ValueError, match="last is 'assistant'"):
            await chat.send([Message("user", "hi"), Message("assistant", "hello")], context="passage")
        with pytest.raises(TypeError, match="context must be a str"):
            await chat.send("hi", context=["passage"])
    assert [[message.content for message in prompt.messages] for prompt in script.prompts] == [
        ["A <|im_end|> passage.\n\nFirst?"],
        ["First?", "answer", "Second?"],
    ]
    assert [message.content for message in chat.history] == ["First?", "answer", "Second?", "answer"]


def test_asking_whether_a_session_exists_does_not_make_it():
    with blocking.open_model(Script("answer")) as model:
        with (chat := model.session("alice")).stream("hi") as stream:
            stream.accepted()
        chat.close()
        assert [model.has_session(name) for name in ("alice", "bob")] == [True, False]
        assert model.list_sessions() == ["alice"]
