"""A request that makes some progress before each crash is still found out."""

from threading import current_thread

import pytest

from llama_actors import ActorCrashed, ModelSpec, open_model, open_supervisor
from llama_actors.testing import Script
from tests.support.driving import before, drain, gather, open_tiny, outcome, read, until
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

POISON = 13


@pytest.mark.parametrize("tokens", [1, 2, 10])
@pytest.mark.parametrize(
    "options", [{}, {"max_restarts": 3}, {"replicas": 2, "isolation": "thread"}], ids=str
)
async def test_a_request_that_crashes_some_tokens_after_each_start_fails_alone(dense, tokens, options):
    def note(context_slot, sampling, history, produced):
        steps_left.pop((slot := (current_thread(), context_slot)), None)
        if sampling.seed == POISON:
            steps_left[slot] = tokens

    def count_down(entries, masks):
        for slot in [(current_thread(), index) for index, _, samples in entries if samples]:
            if slot in steps_left:
                steps_left[slot] -= 1
                if steps_left[slot] < 0:
                    raise RuntimeError("poison")

    steps_left = {}
    async with open_tiny(dense, **options) as model:
        with before("start_sampling", note), before("run", count_down):
            for _ in range(2):
                error, *replies = await gather(
                    outcome(model.generate("hi", seed=POISON, max_tokens=1000, logit_bias={2: -100})),
                    *(model.generate(words(9), seed=1, max_tokens=150) for _ in "ab"),
                )
                assert (type(error), error.reply.finish_reason) == (ActorCrashed, "error")
                assert replies[0].text == replies[1].text != ""
        assert len(model.tree().children) == options.get("replicas", 0)


async def test_one_token_each_time_is_not_progress_however_large_the_budget():
    script = Script("a long enough answer")
    for tokens in (1, 2, 3):
        script.crash(after_tokens=tokens)
    async with open_model(script, max_restarts=1000) as model:
        error = await outcome(model.generate("hi"))
        assert (type(error), error.reply.text) == (ActorCrashed, "a l")
        assert (await model.generate("hi")).text == "a long enough answer"


async def test_the_budget_that_is_watched_may_be_a_supervisors():
    script = Script("a long enough answer")
    for tokens in (3, 6, 9, 12):
        script.crash(after_tokens=tokens)
    async with open_supervisor(max_restarts=3) as supervisor:
        model = await supervisor.start(ModelSpec(script))
        assert isinstance(await outcome(model.generate("hi")), ActorCrashed)
        assert (await model.generate("hi")).text == "a long enough answer"


async def test_a_stream_that_makes_progress_outlives_any_number_of_crashes_that_the_budget_allows():
    script = Script("abc" * 20)
    for tokens in range(3, 60, 3):
        script.crash(after_tokens=tokens)
    async with open_model(script, max_restarts=19) as model, model.stream("hi") as stream:
        assert await read(stream, 1) + "".join((await drain(stream))[0]) == "abc" * 20
        assert model.stats().restarts == 19


async def test_a_nearly_spent_budget_does_not_make_healthy_requests_take_turns():
    script = Script("abc" * 100)
    for tokens in (20, 40, 60):
        script.crash(after_tokens=tokens)
    script.stall(after_tokens=100)
    async with (
        open_model(script, max_restarts=3) as model,
        model.stream("a") as first,
        model.stream("b") as second,
    ):
        await until(lambda: model.stats().completion_tokens >= 100)
        assert (model.stats().restarts, model.stats().active) == (3, 2)
        script.resume()
        assert {reply.text for _, reply in await gather(drain(first), drain(second))} == {"abc" * 100}
