"""What adapting to a template means for a request, through the public API."""

import pytest
from structlog.testing import capture_logs

from llama_actors import InvalidConstraint, Message, ToolCall, open_model
from llama_actors.testing import Script
from tests.formats.families import strict, tool
from tests.formats.test_upstream import FOLDER
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, open_tiny, saying
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

ASKED = Message("user", "Count.")


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def look(place: str) -> str:
    """Look somewhere."""
    return words(20, seed=len(place))


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("Qwen3.5-4B", "</think>\n\nOne, "),
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>One, "),
        ("google-gemma-2-2b-it", "<start_of_turn>model\nOne, "),
        ("muse-glimmer", "to=user<|message|>One, "),
    ],
)
@pytest.mark.parametrize("regex", [None, " two.*"])
async def test_a_last_message_is_continued_with_its_white_space(name, ending, regex):
    script = Script(" two<think>")
    async with open_model(script, chat_template=template(name)) as model:
        reply = await model.generate(
            [ASKED, Message("assistant", "One, ")], continue_final_message=True, regex=regex
        )
    assert script.prompts[0].endswith(ending)
    assert (reply.text, reply.reasoning) == (" two<think>", "")


async def test_a_continued_message_is_one_message_in_later_rounds():
    script = Script(
        [Message("assistant", " see.", tool_calls=(ToolCall("look", arguments={"place": "up"}),)), "Sky."]
    )
    async with open_model(script) as model:
        await model.generate(
            [ASKED, Message("assistant", "Let me")], continue_final_message=True, tools=[look]
        )
    assert [message.role for message in script.prompts[1].messages] == ["user", "assistant", "tool"]
    assert script.prompts[1].messages[1].content.startswith("Let me see.<tool_call>")


async def test_only_an_assistants_message_in_a_chat_can_be_continued():
    async with open_model(Script("Hm.")) as model:
        chat = await model.session("chat")
        for ask in (model.generate, model.complete, chat.send):
            with pytest.raises(ValueError, match="continue"):
                await ask("Count.", continue_final_message=True)


async def test_text_parts_are_lines_and_reasoning_is_read_under_either_key():
    script = Script("Fine.")
    parts = [{"type": "text", "text": text} for text in ("item 4", "5 left")]
    answer = {"role": "assistant", "content": "So", "reasoning": "Nine in all."}
    async with open_model(script, chat_template=template("Qwen-Qwen3-0.6B")) as model:
        await model.generate([{"role": "user", "content": parts}, answer], continue_final_message=True)
    assert "item 4\n5 left" in script.prompts[0]
    assert "<think>\nNine in all.\n</think>" in script.prompts[0]


async def test_a_schema_that_a_template_cannot_take_apart_is_described_instead():
    script = Script("Fine.")
    async with open_model(script, chat_template=template("openai-gpt-oss-120b")) as model:
        await model.generate("Go.", tools=[tool("odd_tool", odd_key={"type": "string", "description": 7})])
    assert "odd_key" in script.prompts[0]
    assert "You can call these tools" in script.prompts[0]


async def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    email = {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}
    invite = tool("invite", ("to",), to={"type": "array", "items": email, "uniqueItems": True})
    call = ToolCall("invite", arguments={"to": ["a@b.c"]})
    script = Script([call, ToolCall("invite", arguments={"to": ["nobody"]})])
    async with open_model(script) as model:
        reply = await model.generate("Go.", tools=[invite], tool_choice="required")
        assert reply.tool_calls[0].arguments == call.arguments
        assert script.prompts[0].tools[0]["function"]["parameters"] == invite["function"]["parameters"]
        with pytest.raises(Exception, match="nobody"):
            await model.generate("Go.", tools=[invite], tool_choice="required")
        with pytest.raises(InvalidConstraint, match="uniqueItems"):
            await model.generate("Go.", tools=[strict(invite)], tool_choice="required")


async def test_a_file_without_a_template_gets_chatml_if_it_has_those_tokens(dense, tmp_path):
    with capture_logs() as events:
        async with open_tiny(tiny.write_dense(tmp_path / "bare.gguf", template=None)) as model:
            reply = await model.generate(words(9), max_tokens=8, **GREEDY)
    assert any("ChatML" in event["event"] for event in events)
    async with open_tiny(dense) as model:
        assert_same(reply, await model.generate(words(9), max_tokens=8, **GREEDY))


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|><|im_start|>"])
@pytest.mark.parametrize("method", ["generate", "complete"])
async def test_a_stop_string_may_hold_a_control_token(dense, stop, method):
    options = {"logit_bias": {tiny.CONTROL.index("<|im_start|>"): 1000}, "max_tokens": 5}
    async with open_tiny(dense) as model:
        stopped, unstopped = [
            await getattr(model, method)("Go.", stop=each, **options) for each in (stop, "x")
        ]
    assert (stopped.text, stopped.finish_reason, stopped.usage.completion_tokens) == (
        "",
        "stop",
        stop.count("<"),
    )
    assert (unstopped.text, unstopped.finish_reason) == ("", "length")


@pytest.mark.parametrize("kind", ["hybrid", "sliding_window"])
@pytest.mark.parametrize("name", ["Qwen3.5-4B", "google-gemma-4-31B-it"], ids=["own tokens", "other tokens"])
async def test_an_agents_chat_never_reads_its_history_again(kind, name, request):
    """Both templates drop the reasoning of a turn's rounds once another turn follows."""
    call, answer = {
        "Qwen3.5-4B": (
            "Hm.</think><tool_call><function=look><parameter=place>up</parameter></function></tool_call>",
            "Hm.</think>Sky.",
        ),
        "google-gemma-4-31B-it": (
            '<|channel>thought Hm.<channel|><|tool_call>call:look{place:<|"|>up<|"|>}<tool_call|>',
            "Sky.",
        ),
    }[name]
    path = request.getfixturevalue(kind)
    async with open_tiny(path, chat_template=template(name), context_size=8192, batch_size=512) as model:
        chat, options = (
            await model.session("agent", system="Be thorough."),
            {"tools": [look], "thinking": True},
        )
        with saying(answer, *[call] * 6, answer, answer):
            first = await chat.send(words(200), **options)
            await chat.send(words(5, seed=1), **options)
            assert sum(message.role == "tool" for message in chat.history) == 6
            last = await chat.send(words(5, seed=2), **options)
    assert last.usage.cached_tokens > first.usage.prompt_tokens
