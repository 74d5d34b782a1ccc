"""Whatever is drafted, each token is the one that the request's own sampler would have chosen."""

import pytest

from llama_actors import MTP, PromptLookup
from tests.speculation.drafters import replies
from tests.support.driving import assert_same, fresh, open_tiny
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("kind", "speculation"),
    [
        ("hybrid", MTP()),
        ("hybrid", MTP(9)),
        ("hybrid", PromptLookup()),
        ("dense", PromptLookup()),
        ("sliding_window", PromptLookup(8)),
    ],
)
async def test_a_seeded_sample_is_the_same_with_speculation_on_and_off(request, kind, speculation):
    path = request.getfixturevalue(kind)
    options = {
        "max_tokens": 400,
        "temperature": 1.5,
        "min_p": 0.001,
        "seed": 3,
        "frequency_penalty": 0.5,
        "logprobs": True,
    }
    drafted, acceptance = await replies(path, 3, options, speculation=speculation)
    for reply, expected in zip(drafted, (await replies(path, 3, options))[0], strict=True):
        assert_same(reply, expected)
    assert 0 < acceptance < 1


async def test_limits_and_stops_hold_inside_a_run_of_accepted_drafts(hybrid):
    whole = (await fresh(hybrid, words(5), max_tokens=14)).text
    async with open_tiny(hybrid, speculation=MTP()) as model:
        for length in range(1, 13):
            cut = await model.generate(words(5), max_tokens=length, temperature=0)
            stopped = await model.generate(words(5), stop=whole[5 * length : 5 * length + 7], temperature=0)
            assert cut.text == stopped.text == whole[: 5 * length]
            assert (cut.usage.completion_tokens, stopped.usage.completion_tokens) == (length, length + 2)
