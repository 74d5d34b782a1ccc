"""Models on demand."""

from pathlib import Path

import anyio
import pytest
import structlog

from llama_actors import (
    ActorStopped,
    EmbedderSpec,
    LoadError,
    ModelSpec,
    Overloaded,
    open_models,
)
from llama_actors.testing import Script, Topics
from tests.support.driving import gather, outcome, until
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


@pytest.fixture
def scripts():
    return {name: Script(name) for name in "abc"}


def size_of(script):
    return Path(script).stat().st_size


def managing(scripts, room, **options):
    """With room for so many of them."""
    budget = int(size_of(scripts["a"]) * (room + 0.5))
    specs = {name: ModelSpec(script) for name, script in scripts.items()}
    return open_models(specs, memory_bytes=budget, **options)


async def ask(models, name):
    async with models.use(name) as model:
        return (await model.generate("hi")).text


async def test_each_loads_when_first_used_and_the_least_recently_used_makes_room(scripts):
    async with managing(scripts, 2) as models:
        assert (models.loaded, models.memory_bytes) == ({}, 0)
        assert [await ask(models, name) for name in "aba"] == ["a", "b", "a"]
        first = models.loaded
        assert await ask(models, "c") == "c"
        assert (sorted(models.loaded), models.loaded["a"]) == (["a", "c"], first["a"])
        with pytest.raises(ActorStopped):
            await first["b"].generate("hi")
        with pytest.raises(KeyError, match=r"no model called.*use one of: a, b, c"):
            await ask(models, str(scripts["a"]))
    assert isinstance(await outcome(first["a"].generate("hi")), ActorStopped)
    assert isinstance(await outcome(ask(models, "a")), ActorStopped)


async def test_a_crowd_on_one_models_room_all_get_their_answer_within_the_budget(scripts):
    async def visit(name):
        async with models.use(name) as model:
            residents.append(models.memory_bytes // size_of(scripts["a"]))
            return (await model.generate("hi")).text

    async def keep_visiting(name):
        return {await visit(name) for _ in range(5)}

    residents = []
    async with managing(scripts, 1) as models:
        assert await gather(*map(keep_visiting, "abc" * 3)) == [{name} for name in "abc" * 3]
    assert set(residents) == {1}


async def test_a_model_in_use_is_not_closed_and_serves_on_once_the_other_has_given_up(scripts):
    async with managing(scripts, 1, patience_seconds=0.05) as models, models.use("a") as model:
        with pytest.raises(Overloaded, match="no room for b"):
            await ask(models, "b")
        assert [(await model.generate("hi")).text, await ask(models, "a")] == ["a", "a"]


async def test_a_nested_use_does_not_wait_behind_a_model_that_waits_for_it(scripts):
    async with managing(scripts, 1) as models, anyio.create_task_group() as group, models.use("a"):
        group.start_soon(ask, models, "b")
        await until(lambda: models._current["a"].is_in_the_way)
        with anyio.fail_after(60):
            assert await ask(models, "a") == "a"


async def test_a_model_that_was_drained_is_loaded_again(scripts):
    async with managing(scripts, 1) as models:
        async with models.use("a") as model:
            await model.drain(0)
        assert await ask(models, "a") == "a"


async def test_a_started_turn_keeps_its_model_open(scripts):
    async def ask_other():
        answers.append(await ask(models, "b"))

    answers = []
    scripts["a"].stall()
    async with managing(scripts, 1) as models, anyio.create_task_group() as group:
        async with models.use("a") as model:
            turn = await (await model.session("alice")).start("hi")
        group.start_soon(ask_other)
        await until(lambda: models._current["a"].is_in_the_way)
        assert (answers, list(models.loaded)) == ([], ["a"])
        scripts["a"].resume()
        assert (await turn.result()).text == "a"
    assert answers == ["b"]


async def test_a_waiter_that_leaves_closes_nothing(scripts):
    async with managing(scripts, 1) as models:
        async with models.use("a") as model, anyio.create_task_group() as group:
            group.start_soon(ask, models, "b")
            await until(lambda: models._current["a"].is_in_the_way)
            group.cancel_scope.cancel()
        assert (await ask(models, "a"), models.loaded) == ("a", {"a": model})


@pytest.mark.parametrize("room", [1, 2])
async def test_a_swap_fails_no_request(scripts, room):
    async def keep_asking():
        answers = [await ask(models, "a")]
        while answers[-3:] != ["new"] * 3:
            answers.append(await ask(models, "a"))
        return "".join(answers)

    async with managing(scripts, room) as models:
        assert await ask(models, "a") == "a"
        old, new = models.loaded["a"], Script("new")
        *histories, _ = await gather(*(keep_asking() for _ in range(4)), models.swap("a", ModelSpec(new)))
        assert {history.lstrip("a") for history in histories} == {"new" * 3}
        await until(lambda: models.memory_bytes < 2 * size_of(new))
        assert isinstance(await outcome(old.generate("hi")), ActorStopped)


@pytest.mark.parametrize("room", [1, 2])
async def test_a_swap_that_fails_leaves_the_old_model(scripts, room):
    (broken := Script("new")).fail_load()
    async with managing(scripts, room) as models:
        await ask(models, "a")
        for source in (broken, "/no/such.gguf"):
            with pytest.raises(LoadError):
                await models.swap("a", ModelSpec(source))
            assert await ask(models, "a") == "a"


async def test_a_model_that_fails_to_load_or_is_given_up_is_tried_again(scripts):
    scripts["a"].fail_load()
    async with open_models({"a": ModelSpec(scripts["a"], max_restarts=0)}) as models:
        errors = await gather(*(outcome(ask(models, "a")) for _ in range(2)))
        assert [type(error) for error in errors] == [LoadError] * 2
        assert await ask(models, "a") == "a"
        scripts["a"].crash()
        assert isinstance(await outcome(ask(models, "a")), ActorStopped)
        assert await ask(models, "a") == "a"


async def test_caches_count_against_the_budget_as_they_grow(dense):
    spec = ModelSpec(dense, threads=1, kv_type="f32", context_size=2048)
    async with open_models({"a": spec, "b": spec}, memory_bytes=2 * dense.stat().st_size + 500_000) as models:
        for name, length, loaded in [("a", 9, ["a"]), ("b", 9, ["a", "b"]), ("b", 1000, ["b"])]:
            async with models.use(name) as model:
                await model.complete(words(length), max_tokens=1)
            assert list(models.loaded) == loaded


async def test_embedders_are_managed_too(scripts):
    topics = Topics(["cat"])
    async with open_models({"chat": ModelSpec(scripts["a"]), "embed": EmbedderSpec(topics)}) as models:
        assert models.kinds == {"chat": "generation", "embed": "embedding"}
        async with models.use("embed") as pool:
            assert (await pool.embed("a cat")).shape == (384,)


async def test_a_model_keeps_no_log_fields_of_the_request_that_loaded_it(scripts):
    with structlog.testing.capture_logs() as lines:
        async with managing(scripts, 1) as models:
            with structlog.contextvars.bound_contextvars(user="alice"):
                await ask(models, "a")
    users = {line["event"]: line.get("user") for line in lines}
    assert (users["model loaded"], users["request ended"]) == (None, "alice")


@pytest.mark.parametrize(
    ("specs", "options", "error", "words"),
    [
        (["a"], {}, TypeError, "dict of specs"),
        ({"a": "a.gguf"}, {}, TypeError, "ModelSpec"),
        ({"a": ModelSpec("/no/such.gguf")}, {}, LoadError, "such.gguf"),
        (None, {"memory_bytes": 100}, LoadError, "the budget for all is 100"),
        (None, {"memory_bytes": 0}, ValueError, "memory_bytes"),
    ],
)
async def test_what_could_never_work_is_refused_at_the_start(scripts, specs, options, error, words):
    with pytest.raises(error, match=words):
        async with open_models(specs or {"a": ModelSpec(scripts["a"])}, **options):
            pass
