"""Routing and supervision, on scripted replicas."""

import sys

import pytest
from msgspec.structs import asdict

from llama_actors import (
    ActorCrashed,
    ActorStopped,
    LoadError,
    ModelSpec,
    Overloaded,
    Ray,
    TooManyRestarts,
    open_embedder,
    open_model,
    open_supervisor,
)
from llama_actors.engine.protocol import Closed
from llama_actors.model.options import parse_model_options
from llama_actors.testing import Script
from tests.embeddings.encoders import mixed_texts
from tests.support.driving import before, drain, gather, open_tiny, outcome, read, until
from tests.support.tiny import byte_token, words

pytestmark = pytest.mark.anyio


def loads(model):
    return [replica.active + replica.queued for replica in model.stats().replicas]


async def stalled(model, script, count):
    script.stall()
    return [await model.stream(f"question {number}").__aenter__() for number in range(count)]


async def test_requests_go_to_the_least_loaded_replica():
    script = Script("answer")
    async with open_model(script, replicas=3) as model:
        streams = await stalled(model, script, 7)
        assert (sorted(loads(model)), model.info.replicas) == ([2, 2, 3], 3)
        script.resume()
        assert {reply.text for _, reply in await gather(*map(drain, streams))} == {"answer"}


async def test_the_queue_is_full_only_when_every_replica_is():
    script = Script("answer")
    async with open_model(script, replicas=2, slots=2, max_queue=1) as model:
        streams = await stalled(model, script, 5)
        with pytest.raises(Overloaded, match="all 4 slots"):
            await model.generate("one too many")
        script.resume()
        await gather(*map(drain, streams))


@pytest.mark.parametrize("sent_whole", [False, True])
async def test_follow_up_turns_find_their_cache_among_four_replicas(sent_whole):
    async def converse(number):
        chat, history, hits = await model.session(f"user {number}"), [], []
        for turn in range(5):
            history.append({"role": "user", "content": f"{number}, {turn}: " + "words " * (10 + number)})
            reply = await (model.generate(history) if sent_whole else chat.send(history[-1]["content"]))
            history += reply.messages
            hits.append(reply.usage.prompt_tokens - reply.usage.cached_tokens < 100 + 6 * number)
        return hits[1:]

    async with open_model(Script(lambda prompt: "ok " * (len(prompt) % 9)), replicas=4) as model:
        assert await gather(*map(converse, range(12))) == [[True] * 4] * 12


async def test_sessions_that_start_one_by_one_spread_over_idle_replicas():
    script = Script("answer")
    async with open_model(script, replicas=3) as model:
        chats = [await model.session(str(number)) for number in range(6)]
        for chat in chats:
            await chat.send("hi")
            await chat.send("again")
        script.stall()
        streams = [await chat.stream("more").__aenter__() for chat in chats]
        await until(lambda: sum(loads(model)) == 6)
        assert loads(model) == [2, 2, 2]
        script.resume()
        await gather(*map(drain, streams))


async def test_a_replica_that_returns_takes_over_part_of_the_backlog():
    script = Script("a long answer " * 1000, tokens_per_second=50)
    async with open_model(script, replicas=2, slots=2) as model:
        streams = [await model.stream(f"question {number}").__aenter__() for number in range(10)]
        script.crash()
        await until(lambda: model.stats().restarts == 1 and min(loads(model)) >= 2)
        assert sum(loads(model)) == len(streams)


async def test_a_request_that_always_crashes_fails_alone_and_spends_no_restarts(dense):
    def crash_on_poison(entries, masks):
        if any(byte_token(ord("!")) in tokens for _, tokens, _ in entries):
            raise RuntimeError("poison")

    async with open_tiny(dense, replicas=3, isolation="thread", max_restarts=3) as model:
        with before("run", crash_on_poison):
            for _ in range(5):
                error, *replies = await gather(
                    outcome(model.generate("!")),
                    *(model.generate(words(9), max_tokens=20, seed=1) for _ in range(5)),
                )
                assert isinstance(error, ActorCrashed)
                assert len({reply.text for reply in replies}) == 1
        await until(lambda: all(replica.serving for replica in model.stats().replicas))
        assert model.stats().restarts >= 15


async def test_a_text_that_always_crashes_fails_alone_and_spends_no_restarts(encoder, bench):
    async with open_embedder(encoder, replicas=2, isolation="thread", max_restarts=1) as pool:
        for _ in range(3):
            error, vectors = await gather(outcome(pool.embed(["babe", "raise"])), pool.embed(mixed_texts(40)))
            assert "text 1 crashes the worker" in str(error)
            assert len(vectors) == 40
        await until(lambda: [child.state for child in pool.tree().children] == ["running"] * 2)


async def test_a_text_is_not_blamed_for_replicas_that_die_together(encoder, bench):
    async def kill_both():
        await until(lambda: bench.batches)
        idle, busy = sorted(pool._pool.replicas, key=lambda replica: len(replica.running))
        idle.link.send = lambda command: None  # It is dead, and nobody knows yet.
        for replica in (busy, idle):
            (link := replica.link)._inbox.put(Closed(0, "killed"))
            await until(lambda replica=replica, link=link: replica.link is not link)
        bench.released.set()

    async with open_embedder(encoder, replicas=2, isolation="thread", workers=1) as pool:
        vectors, _ = await gather(pool.embed(["hold"]), kill_both())
    assert len(vectors) == 1


async def test_a_replica_past_its_budget_is_given_up_alone_until_it_is_the_last():
    async def use():
        async with open_model(script, replicas=2, max_restarts=0) as model:
            script.crash(after_tokens=2)
            assert (await model.generate("hi")).text == "answer"
            await until(lambda: len(model.tree().children) == 1)
            assert sorted(replica.serving for replica in model.stats().replicas) == [False, True]
            script.crash(after_tokens=2)
            errors.append(await outcome(model.generate("hi")))

    script, errors = Script("answer"), []
    with pytest.raises(TooManyRestarts):
        await use()
    assert (type(errors[0]), errors[0].reply.text) == (ActorStopped, "an")


async def test_one_replicas_crash_is_not_its_supervisors_business_but_a_group_restart_takes_all():
    first, second = Script("one"), Script("a longer answer")
    async with open_supervisor("one_for_all") as supervisor:
        lone = await supervisor.start(ModelSpec(first))
        crew = await supervisor.start(ModelSpec(second, replicas=2))
        second.crash(after_tokens=1)
        await crew.generate("hi")
        await until(lambda: crew.stats().restarts and all(one.serving for one in crew.stats().replicas))
        assert (lone.stats().restarts, crew.stats().restarts) == (0, 1)
        assert [child.name for child in crew.tree().children] == ["replica-0", "replica-1"]

        second.stall(after_tokens=2)
        async with crew.stream("hi") as stream:
            head = await read(stream, 1)
            first.crash()
            await lone.generate("hi")
            second.resume()
            assert head + "".join((await drain(stream))[0]) == "a longer answer"
        await until(lambda: crew.stats().restarts == 3)


async def test_replicas_that_fail_to_start_together_raise_one_error():
    script = Script("answer")
    with pytest.raises(LoadError, match="failed this load"):
        async with open_model(
            script, replicas=4, progress=lambda step: step.done == 100 and script.fail_load(times=3)
        ):
            pass


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"isolation": "thread", "threads": 8}),
        ({"replicas": 3}, {"isolation": "process", "threads": 2}),
        ({"replicas": 16, "isolation": "thread"}, {"isolation": "thread", "threads": 1}),
        ({"isolation": Ray()}, {"isolation": Ray(cpus=1), "threads": 1, "gpu_layers": 0}),
        ({"isolation": Ray(), "threads": 6}, {"isolation": Ray(cpus=6), "threads": 6}),
        ({"isolation": Ray(cpus=4, gpus=0.5)}, {"threads": 4, "gpu_layers": None, "reserved_gpus": True}),
        ({"isolation": Ray(gpus=0.25), "replicas": 8}, {"neighbours": 4}),
    ],
)
def test_defaults_follow_from_where_the_replicas_run(given, expected, monkeypatch):
    monkeypatch.setattr("llama_actors.hosting.options.usable_cores", lambda: 8)
    hosting = parse_model_options("m.gguf", given).hosting
    assert expected.items() <= (asdict(hosting) | asdict(hosting.weights)).items()


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: ModelSpec("m.gguf", replicas=0), ValueError, "replicas"),
        (lambda: ModelSpec("m.gguf", replicas=257), ValueError, "<= 256"),
        (lambda: ModelSpec("m.gguf", isolation="ray"), ValueError, r"Ray\(...\), not 'ray'"),
        (lambda: ModelSpec("m.gguf", isolation=Ray), TypeError, r"Ray\(...\)"),
        (lambda: Ray(cpus=-1), ValueError, "cpus"),
        (lambda: Ray(gpus="1"), TypeError, "gpus"),
        (lambda: Ray(options={"num_gpus": 1}), ValueError, r"use Ray\(gpus="),
        (lambda: Ray(options={"max_restarts": 3}), ValueError, "max_restarts"),
    ],
)
def test_bad_options_are_refused_by_name(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


async def test_without_ray_the_error_names_the_extra(dense, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LoadError, match="extra `ray`"):
        async with open_tiny(dense, isolation=Ray()):
            pass
