"""Images over HTTP, through each protocol's own client."""

import base64

import anthropic
import openai
import pytest

from tests.images.tiny_vision import picture
from tests.server.serving import scripted, serving
from tests.support.driving import open_tiny

pytestmark = pytest.mark.anyio

FIRST, SECOND = picture(0), picture(1, (30, 20))


@pytest.fixture
def anyio_backend():
    return "asyncio"


def encoded(data):
    return base64.b64encode(data).decode()


def url_of(data):
    return data if isinstance(data, str) else f"data:image/png;base64,{encoded(data)}"


def block(data):
    inline = isinstance(data, bytes) and {"type": "base64", "media_type": "image/png", "data": encoded(data)}
    return {"type": "image", "source": inline or {"type": "url", "url": data}}


async def by_chat(served, first, second):
    images = [{"type": "image_url", "image_url": {"url": url_of(data)}} for data in (first, second)]
    content = [images[0], {"type": "text", "text": " or "}, images[1]]
    await served.openai.chat.completions.create(model="chat", messages=[{"role": "user", "content": content}])


async def by_responses(served, first, second):
    images = [
        {"type": "input_image", "image_url": url_of(data), "detail": "auto"} for data in (first, second)
    ]
    content = [images[0], {"type": "input_text", "text": " or "}, images[1]]
    return await served.openai.responses.create(model="chat", input=[{"role": "user", "content": content}])


async def by_messages(served, first, second):
    messages = [{"role": "user", "content": [block(first), {"type": "text", "text": " or "}, block(second)]}]
    await served.anthropic.messages.create(model="chat", max_tokens=9, messages=messages)


@pytest.mark.parametrize("send", [by_chat, by_responses, by_messages])
async def test_images_arrive_in_their_order_among_the_text(send):
    async with scripted("ok") as served:
        await send(served, FIRST, SECOND)
    assert served.sent == [("user", "[image 64x48] or [image 30x20]")]
    assert served.script.prompts[-1].images == [FIRST, SECOND]


@pytest.mark.parametrize("send", [by_chat, by_responses, by_messages])
async def test_only_sound_inline_data_is_taken(send, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(FIRST)
    async with scripted("ok") as served:
        for bad in (str(path), path.as_uri(), f"{served.plain.base_url}/cat.png", FIRST[:-40], b"text"):
            with pytest.raises(
                (openai.BadRequestError, anthropic.BadRequestError), match=r"base64|damaged|format"
            ):
                await send(served, bad, SECOND)
    assert not served.script.prompts


async def test_a_followed_response_still_has_its_images():
    async with scripted("ok") as served:
        earlier = await by_responses(served, FIRST, SECOND)
        await served.openai.responses.create(model="chat", input="And?", previous_response_id=earlier.id)
    assert served.script.prompts[-1].images == [FIRST, SECOND]


async def test_a_tool_may_answer_with_an_image():
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c"}
    output["output"] = [{"type": "input_image", "image_url": url_of(FIRST)}]
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(FIRST)]}
    asked = {"role": "user", "content": "Look."}
    turns = [asked, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    async with scripted(["ok", "ok"]) as served:
        await served.openai.responses.create(model="chat", input=[asked, call, output])
        await served.anthropic.messages.create(model="chat", max_tokens=9, messages=turns)
    for prompt in served.script.prompts:
        assert (prompt.messages[-1].role, prompt.messages[-1].content) == ("tool", "[image 64x48]")
        assert prompt.images == [FIRST]


async def test_a_model_that_takes_no_images_gives_a_400(dense):
    content = [{"type": "image_url", "image_url": {"url": url_of(FIRST)}}]
    async with open_tiny(dense) as model, serving({"chat": model}) as client:
        with pytest.raises(openai.BadRequestError, match="takes no images"):
            await client.chat.completions.create(
                model="chat", messages=[{"role": "user", "content": content}]
            )
