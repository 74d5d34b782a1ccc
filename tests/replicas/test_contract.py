"""What holds wherever the replicas run. Each test runs on threads, on processes and on a Ray cluster."""

import os
import signal
from contextlib import ExitStack

import anyio
import numpy as np
import pytest

from llama_actors import MTP, ActorStopped, InvalidConstraint, LoadError, Ray, open_embedder
from llama_actors.engine.protocol import Closed
from tests.embeddings.encoders import mixed_texts
from tests.replicas.brake import slow_motion
from tests.support.driving import (
    GREEDY,
    assert_same,
    drain,
    fresh,
    gather,
    open_tiny,
    outcome,
    read,
    until,
    until_idle,
)
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

SAMPLED = {"max_tokens": 160, "temperature": 1, "seed": 5, "repeat_penalty": 1.2, "logprobs": True}


@pytest.fixture(scope="module", params=["thread", "process", pytest.param("ray", marks=pytest.mark.ray)])
def isolation(request):
    if request.param != "ray":
        return request.param
    request.getfixturevalue("cluster")
    return Ray()


@pytest.fixture(scope="module")
async def model(anyio_backend, hybrid, isolation, braked):
    options = {"isolation": isolation, "replicas": 2, "speculation": MTP(), "max_restarts": 20}
    async with open_tiny(hybrid, **options) as opened:
        yield opened


@pytest.fixture(autouse=True)
async def _whole_again(model):
    await until(lambda: all(replica.serving for replica in model.stats().replicas))
    yield
    await until_idle(model)


def kill(replica):
    """A thread cannot be killed, so its engine reports a failure instead."""
    link = replica.link
    os.kill(link.pid, signal.SIGKILL) if link.can_be_killed else link._inbox.put(Closed(0, "killed"))


def busy_replica(model):
    return max(model._responder.router.replicas, key=lambda replica: replica.load)


async def test_concurrent_requests_spread_out_and_give_a_lone_engines_text(model, hybrid):
    options = SAMPLED | {"max_tokens": 30}
    replies = await gather(*(model.generate(words(9), **options) for _ in range(20)))
    expected = await fresh(hybrid, words(9), **options)
    for reply in replies:
        assert_same(reply, expected)
    assert all(replica.last_chosen for replica in model._responder.router.replicas)


async def test_a_cancel_ends_in_one_done_and_stops_the_engine(model):
    with slow_motion(model):
        async with model.stream(words(9), **GREEDY) as stream:
            head = await read(stream, 2)
            stream.cancel()
            pieces, reply = await drain(stream)
    assert (reply.finish_reason, reply.text) == ("cancelled", head + "".join(pieces))
    assert model.stats().active == 0


async def test_a_session_is_reused_at_once_after_each_cancel(model, hybrid):
    chat = await model.session("impatient")
    with slow_motion(model):
        for _ in range(4):
            async with chat.stream(words(9), **GREEDY) as stream:
                await read(stream, 1)
    reply = await chat.send(words(9), **GREEDY, max_tokens=20)
    assert_same(reply, await fresh(hybrid, words(9), max_tokens=20))
    assert len(chat.history) == 2


async def test_a_bad_request_fails_alone_and_costs_no_restart(model):
    restarts = model.stats().restarts
    error, reply = await gather(
        outcome(model.generate("hi", grammar="start: (")), model.generate("hi", choices=["yes", "no"])
    )
    assert (type(error), model.stats().restarts) == (InvalidConstraint, restarts)
    assert reply.value in ("yes", "no")


async def test_a_subclass_of_str_crosses_the_link(model):
    reply = await model.generate("hi", choices=["yes"], stop=np.str_("s"), cache_scope=np.str_("tenant"))
    assert reply.text == "ye"


async def test_sessions_stay_with_their_caches(model):
    chats = [await model.session(f"regular {number}") for number in range(3)]
    first = [await chat.send(words(20 + number), max_tokens=4) for number, chat in enumerate(chats)]
    second = await gather(*(chat.send("more", max_tokens=4) for chat in reversed(chats)))
    for before, after in zip(first, reversed(second), strict=True):
        assert after.usage.cached_tokens > before.usage.prompt_tokens // 2


async def test_streams_move_when_a_replica_dies_and_it_is_replaced(model, hybrid):
    restarts = model.stats().restarts
    chats = [await model.session("shared"), await model.session("dedicated", dedicated=True)]
    starters = [model.stream, model.stream, *(chat.stream for chat in chats)]
    with slow_motion(model):
        streams = [await start(words(9), **SAMPLED).__aenter__() for start in starters]
        heads = [await read(stream, 1) for stream in streams]
        kill(model._responder.router._replica_of(chats[1]._session.engine))
    results = await gather(*map(drain, streams))

    expected = await fresh(hybrid, words(9), **SAMPLED)
    for head, (pieces, reply) in zip(heads, results, strict=True):
        assert head + "".join(pieces) == expected.text
        assert_same(reply, expected)
    assert [chat.history[-1].content for chat in chats] == [expected.text] * 2
    await until(lambda: all(replica.serving for replica in model.stats().replicas))
    assert model.stats().restarts == restarts + 1


async def test_a_cancel_that_a_dead_replica_never_answers_still_ends(model):
    with slow_motion(model):
        async with model.stream(words(9), **GREEDY) as stream:
            await read(stream, 1)
            kill(busy_replica(model))
            stream.cancel()
            assert (await drain(stream))[1].finish_reason == "cancelled"


@pytest.mark.parametrize("anyio_backend", ["asyncio"], scope="module")
class TestOpeningAndClosing:
    @pytest.fixture
    def _whole_again(self):
        """These open their own."""

    async def test_a_file_that_the_host_cannot_load_is_a_load_error(self, dense, isolation, tmp_path):
        (path := tmp_path / "cut.gguf").write_bytes(dense.read_bytes()[:-2000])
        with pytest.raises(LoadError, match="truncated"):
            async with open_tiny(path, isolation=isolation, replicas=2):
                pass

    async def test_closing_ends_streams_and_saves_the_cache_that_is_wanted(
        self, dense, isolation, braked, tmp_path
    ):
        options = {"isolation": isolation, "store": tmp_path / "chats.db", "cache_dir": tmp_path}
        with ExitStack() as after_closing:
            async with open_tiny(dense, **options) as model:
                await (await model.session("alice")).send(words(30), max_tokens=4)
                await (await model.session("bob")).send("A secret. " * 10, max_tokens=4)
                await model.delete_session("bob")
                after_closing.enter_context(slow_motion(model))
                stream = await model.stream(words(9), **GREEDY).__aenter__()
        assert isinstance(await outcome(drain(stream)), ActorStopped)
        assert len(list(tmp_path.glob("*.kv"))) == 1

    async def test_a_pool_loses_no_text_with_a_replica(self, encoder, isolation):
        texts, results = mixed_texts(600), []

        async def embed():
            results.append(await pool.embed(texts))

        async with open_embedder(encoder, isolation=isolation, replicas=2, threads=1) as pool:
            await embed()
            async with anyio.create_task_group() as group:
                group.start_soon(embed)
                await until(lambda: all(replica.active for replica in pool.stats().replicas))
                kill(pool._pool.replicas[0])
            await until(lambda: pool.stats().restarts and pool.stats().replicas[0].serving)
            assert [replica.restarts for replica in pool.stats().replicas] == [1, 0]
        np.testing.assert_allclose(*results, atol=2e-3)
