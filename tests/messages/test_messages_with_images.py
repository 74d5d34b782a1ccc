"""How images get into messages, and what is refused on the way."""

import base64
import hashlib
import os
import pickle
from copy import deepcopy
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_actors import Image, Message, ToolCall, blocking, open_model
from llama_actors import images as limits
from llama_actors.messages import RequestTooLarge, as_dict, as_messages, as_part, request_messages
from llama_actors.sessions.journal import decode, encode
from llama_actors.testing import Script
from tests.support.pictures import CAT, DOG


def part(data):
    return as_part("image/png", base64.b64encode(data).decode())


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture
def cat(tmp_path):
    (path := tmp_path / "cat.png").write_bytes(CAT)
    return path


def test_paths_and_bytes_stand_before_the_text_and_images_are_sorted_by_place(cat):
    message = Message("user", "abc", images=[Image(DOG, 3), cat, Image(CAT, 1), bytearray(DOG), str(cat)])
    assert message.images == (Image(CAT), Image(DOG), Image(CAT), Image(CAT, 1), Image(DOG, 3))
    assert message.content == "abc"


def test_a_lone_path_or_file_is_one_image(cat):
    assert {Message("user", images=one).images for one in (cat, str(cat), CAT, Image(CAT))} == {(Image(CAT),)}


def test_an_image_is_copied_whole_and_never_printed():
    message = Message("user", "hi", images=[Image(CAT, 1)])
    assert message.images[0].digest == hashlib.sha256(CAT).hexdigest()
    copies = pickle.loads(pickle.dumps(message)), deepcopy(message), decode(encode(message), Message)
    assert {*copies, replace(message)} == {message}
    assert {each.images[0].digest for each in copies} == {message.images[0].digest}
    assert "images=(Image(at=1),)" in repr(message)


@pytest.mark.parametrize(
    ("make", "error", "fault"),
    [
        (lambda: Message("user", "hi", images=[Image(CAT, 3)]), ValueError, "at 3"),
        (lambda: Message("user", "hi", images=[Image(CAT, -1)]), ValueError, "at -1"),
        (lambda: Message("user", [text("hi")], images=[CAT]), TypeError, "must be a str"),
        (lambda: Message("user", images=[5]), TypeError, "must be a path"),
        (lambda: Message("user", images=["~nobody-at-all.png"]), ValueError, "No such file"),
        (lambda: Message("user", images=["https://example.invalid/cat.png"]), ValueError, "is a URL"),
        (lambda: Image("cat.png"), TypeError, "as bytes"),
        (lambda: Image(CAT, 1.0), TypeError, "must be an int"),
        (lambda: Image(bytes(limits.LARGEST_FILE_BYTES + 1)), ValueError, "limit"),
    ],
)
def test_a_bad_image_names_its_fault(make, error, fault):
    with pytest.raises(error, match=fault):
        make()


def test_only_a_regular_file_within_the_limit_is_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a regular file"):
            Message("user", images=[path])
    (huge := tmp_path / "huge.png").touch()
    os.truncate(huge, 1 << 40)
    with pytest.raises(ValueError, match=r"huge\.png.*limit is 33,554,432"):
        Message("user", images=[huge])


def test_parts_keep_their_order_and_only_neighbouring_texts_get_a_newline():
    plain = {"type": "image_url", "image_url": part(DOG)["image_url"]["url"]}
    [message] = request_messages(user(part(CAT), text("é"), text("b"), plain, part(CAT), text("c"), plain))
    assert message == Message("user", "é\nbc", images=[CAT, Image(DOG, 3), Image(CAT, 3), Image(DOG, 4)])


@given(st.data(), st.text(max_size=6), st.sampled_from(["system", "user", "assistant", "tool"]))
def test_a_message_comes_back_exactly_from_its_dict(data, content, role):
    image = st.builds(Image, st.sampled_from([CAT, DOG, b"", b"junk"]), st.integers(0, len(content)))
    calls = data.draw(st.sampled_from([(), (ToolCall("look", id="1"),)]))
    message = Message(role, content, images=data.draw(st.lists(image, max_size=4)), tool_calls=calls)
    assert as_messages([as_dict(message), message]) == [message, message]


def test_a_dict_has_parts_only_if_there_are_images_and_gives_their_real_types():
    assert as_dict(Message("user", "hi")) == {"role": "user", "content": "hi"}
    jpeg = as_part("image/jpeg", base64.b64encode(DOG).decode())
    assert as_dict(Message("user", "hi", images=[DOG, Image(CAT, 2)])) == user(jpeg, text("hi"), part(CAT))


@pytest.mark.parametrize(
    "encoded", [base64.encodebytes(DOG + b"!"), base64.b64encode(DOG + b"!").rstrip(b"=")]
)
def test_base64_may_have_line_breaks_or_lack_its_padding(encoded):
    assert as_messages(user(as_part("image/jpeg", encoded.decode())))[0].images == (Image(DOG + b"!"),)


def test_a_dict_never_has_a_file_read_or_a_url_fetched(cat):
    for url in (str(cat), cat.as_uri(), "http://example.invalid/cat.png", "data:image/svg+xml,<svg/>", ""):
        with pytest.raises(ValueError, match="No URL is fetched and no file is read"):
            request_messages(user({"type": "image_url", "image_url": {"url": url}}))
    with pytest.raises(ValueError, match="has 'images'"):
        request_messages({"role": "user", "content": "hi", "images": [str(cat)]})


@pytest.mark.parametrize("encoded", ["AA*A", "A", "AA==AA==", "ÅÅÅÅ", "\ud800"], ids=ascii)
def test_bad_base64_is_refused(encoded):
    with pytest.raises(ValueError, match="message 0 has an image_url whose data is not valid base64"):
        request_messages(user(as_part("image/png", encoded)))


@pytest.mark.anyio
async def test_base64_counts_as_text_everywhere_but_in_a_message():
    large = part(bytes(7_000_000))
    assert len(request_messages(user(large, text("hi")))[0].images[0].data) == 7_000_000
    with pytest.raises(RequestTooLarge, match="characters"):
        request_messages(user(large, text("x" * 9_000_000)))
    async with open_model(Script("answer")) as model:
        with pytest.raises(ValueError, match="metadata is larger"):
            await model.session("alice", metadata=user(large))


def test_a_request_past_the_limits_is_refused_before_its_images_are_decoded_or_read(cat):
    assert len(request_messages(user(*[part(CAT)] * 63), images=cat)[0].images) == 64
    with pytest.raises(RequestTooLarge, match="limit of 64"):
        request_messages([user(as_part("image/png", "****"))] * 65)
    with pytest.raises(RequestTooLarge, match="67,108,864 bytes"):
        request_messages([user(as_part("image/png", "*" * 2_000_000))] * 45)
    with pytest.raises(RequestTooLarge, match="limit of 64"):
        request_messages(Message("user", images=[CAT] * 64), images=[cat, "absent.png"])


def test_the_keyword_goes_before_the_text_of_the_users_last_message():
    chat = [Message("user", "a"), Message("user", "b", images=[Image(CAT, 1)]), Message("assistant", "c")]
    expected = [chat[0], Message("user", "b", images=[DOG, Image(CAT, 1)]), chat[2]]
    assert request_messages(chat, [Image(DOG, 9)]) == expected
    assert request_messages(chat[2:], []) == chat[2:]
    with pytest.raises(ValueError, match="no message from the user"):
        request_messages(chat[2:], [CAT])


@pytest.mark.anyio
async def test_generate_stream_and_count_tokens_take_images(cat):
    async with open_model(script := Script("answer")) as model:
        reply = await model.generate("Who?", images=[cat, DOG])
        assert "[image 40x30][image 20x10]Who?" in script.prompts[-1]
        assert list(script.prompts[-1].images) == [CAT, DOG]
        async with model.stream("Who?", images=str(cat)) as stream:
            [_ async for _ in stream]
        assert list(script.prompts[-1].images) == [CAT]
        counted = await model.count_tokens("Who?", images=[cat, DOG])
        assert counted == reply.usage.prompt_tokens > await model.count_tokens("Who?")


@pytest.mark.anyio
async def test_a_call_with_no_message_of_its_own_refuses_images():
    async with open_model(Script("answer")) as model:
        chat = await model.session("alice", messages=[Message("user", "hi")])
        with pytest.raises(ValueError, match="this call takes none"):
            await model.complete("Once", images=[CAT])
        with pytest.raises(ValueError, match="this call takes none"):
            await chat.regenerate(images=[CAT])
        with pytest.raises(ValueError, match="this call takes none"):
            model.map(["hi"], images=[CAT])


def test_the_blocking_api_takes_images_wherever_the_async_one_does(cat):
    with blocking.open_model(script := Script("answer")) as model:
        reply = model.generate("a", images=cat)
        assert model.count_tokens("a", images=cat) == reply.usage.prompt_tokens
        with model.stream("b", images=[DOG]) as stream:
            list(stream)
        chat = model.session("alice")
        chat.send("c", images=[cat])
        chat.edit("d", images=DOG)
        with chat.stream("e", images=[cat]) as stream:
            list(stream)
        chat.start("f", images=[cat]).result()
    seen = [list(prompt.images) for prompt in script.prompts]
    assert seen == [[CAT], [DOG], [CAT], [DOG], [DOG, CAT], [DOG, CAT, CAT]]
