import pytest

from llama_actors import Message, ToolCall, open_model
from llama_actors.testing import Script

pytestmark = pytest.mark.anyio

TOOLS = [{"name": "f"}]


def calls_and_results(prompt):
    calls = sum(message.content.count("<tool_call>") for message in prompt.messages)
    return calls, sum(message.role == "tool" for message in prompt.messages)


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("result_length", [10, 300])
async def test_trimming_never_parts_a_result_from_its_call(with_ids, result_length):
    def respond(prompt):
        seen.append(calls_and_results(prompt))
        return "Done." if prompt.messages[-1].role == "tool" else ToolCall("f")

    seen = []
    async with open_model(Script(respond), context_size=1024) as model:
        chat = await model.session("alice")
        for turn in range(20):
            [call] = (await chat.send("?" * (turn * 37 % 300), tools=TOOLS)).tool_calls
            result = Message("tool", "r" * result_length, tool_call_id=call.id if with_ids else None)
            reply = await chat.send(result, tools=TOOLS)
    assert reply.trimmed_messages > 0
    assert [calls for calls, _ in seen] == [results for _, results in seen]


async def test_results_that_answer_no_call_do_not_prevent_trimming():
    async with open_model(Script(lambda prompt: "Noted."), context_size=512) as model:
        chat = await model.session("alice")
        replies = [await chat.send(Message("tool", "r" * 100)) for _ in range(10)]
    assert replies[-1].trimmed_messages > 0


@pytest.mark.parametrize("length", [100_000, 5_000_000])
async def test_a_huge_history_is_trimmed_or_given_whole_to_the_policy(length):
    def last_only(messages, overflow):
        seen.append((len(messages), overflow.prompt_tokens > overflow.context_size))
        return messages[-1:]

    seen, history = [], [Message("user", "a" * length), Message("assistant", "b" * length)]
    async with open_model(Script(lambda prompt: "Yes."), context_size=512) as model:
        for name, policy in (("alice", "trim"), ("bob", last_only)):
            chat = await model.session(name, messages=history, on_overflow=policy)
            assert (await chat.send("hi")).trimmed_messages == 2
    assert seen == [(3, True)]
