import pytest
from openai.types import Completion

from tests.server.serving import collect
from tests.support.driving import saying
from tests.support.tiny import words

# The client calls this endpoint deprecated.
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:deprecated")]


async def test_a_prompt_may_be_text_or_tokens_alone_or_in_a_list(client, model):
    texts = [words(4, seed) for seed in (1, 2)]
    tokens = [await model.tokenize(text) for text in texts]
    first, second = [(await model.complete(text, max_tokens=5, temperature=0)).text for text in texts]
    cases = [(texts[0], [first]), (tokens[0], [first]), (texts, [first, second]), (tokens, [first, second])]
    for prompt, expected in cases:
        completion = await client.completions.create(
            model="chat", prompt=prompt, max_tokens=5, temperature=0, n=2
        )
        Completion.model_validate(completion.to_dict())
        assert [choice.text for choice in completion.choices] == [text for text in expected for _ in "12"]
        assert completion.usage.prompt_tokens == 4 * len(expected)


async def test_a_stream_joins_to_the_whole_text(client):
    request = {"model": "chat", "prompt": words(4), "max_tokens": 9, "temperature": 0}
    (whole,) = (await client.completions.create(**request)).choices
    *chunks, last = await collect(
        client.completions.create(stream=True, stream_options={"include_usage": True}, **request)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 9)


async def test_logprobs_give_each_tokens_place_in_characters(client):
    request = {"model": "chat", "prompt": "x", "logprobs": 0}
    with saying("aéb", "aéb"):
        whole = (await client.completions.create(**request)).choices[0].logprobs
        *chunks, _ = await collect(client.completions.create(stream=True, **request))
    assert (whole.tokens, whole.text_offset) == (["a", "\\xc3", "\\xa9", "b"], [0, 1, 2, 2])
    assert [chunk.choices[0].logprobs.text_offset for chunk in chunks] == [[0], [1, 2], [2]]


async def test_top_logprobs_hold_the_chosen_token(client):
    completion = await client.completions.create(model="chat", prompt=words(3), logprobs=2, max_tokens=3)
    logprobs = completion.choices[0].logprobs
    assert all(len(top) in (2, 3) for top in logprobs.top_logprobs)
    chosen = [top[token] for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True)]
    assert chosen == logprobs.token_logprobs
