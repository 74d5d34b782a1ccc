import os
import signal
import threading

import anyio
import pytest

from llama_actors import (
    MTP,
    ActorCrashed,
    ActorStopped,
    LoadError,
    ModelSpec,
    Session,
    TooManyRestarts,
    open_supervisor,
)
from llama_actors.engine.protocol import SHARED, Closed, Open, Pong
from llama_actors.hosting.link import TICKS, HostLost, ThreadLink, Watchdog
from tests.support.driving import assert_same, before, drain, fresh, gather, open_tiny, outcome, read, until
from tests.support.tiny import byte_token, words

pytestmark = pytest.mark.anyio

SAMPLED = {
    "max_tokens": 600,
    "temperature": 1,
    "seed": 5,
    "repeat_penalty": 1.2,
    "logprobs": True,
    "stop": "never",
}


@pytest.mark.parametrize(
    ("number", "last_words"),
    [(signal.SIGKILL, "signal 9"), (signal.SIGABRT, "Fatal Python error"), (signal.SIGSTOP, "no progress")],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("kind", "speculation"), [("dense", "off"), ("hybrid", MTP())])
async def test_streams_resume_when_the_worker_dies_or_hangs(
    request, kind, speculation, number, last_words, caplog
):
    path = request.getfixturevalue(kind)
    async with open_tiny(path, isolation="process", speculation=speculation, hang_seconds=2) as model:
        shared, dedicated = await model.session("shared"), await model.session("dedicated", dedicated=True)
        starters = [model.stream, shared.stream, dedicated.stream]
        streams = [await start(words(9), **SAMPLED).__aenter__() for start in starters]
        heads = [await read(stream, 2) for stream in streams]
        os.kill(victim := model.stats().pid, number)
        results = await gather(*map(drain, streams))
        assert (model.stats().restarts, model.stats().pid in (victim, os.getpid())) == (1, False)
    expected = await fresh(path, words(9), **SAMPLED)
    for head, (pieces, reply) in zip(heads, results, strict=True):
        assert head + "".join(pieces) == expected.text
        assert_same(reply, expected)
    assert shared.history[-1].content == dedicated.history[-1].content == expected.text
    assert last_words in caplog.text


async def test_in_thread_mode_a_failed_decode_rebuilds_the_context(dense):
    steps = iter(range(10_000))

    def fail_twice(entries, masks):
        if next(steps) in (5, 300):
            raise RuntimeError("the decode failed")

    async with open_tiny(dense) as model:
        with before("run", fail_twice):
            reply = await model.generate(words(9), **SAMPLED)
        assert model.stats().restarts == 2
    assert_same(reply, await fresh(dense, words(9), **SAMPLED))


async def test_a_request_that_always_crashes_fails_alone_and_spends_no_restarts(dense):
    def crash_on_poison(entries, masks):
        if any(byte_token(ord("!")) in tokens for _, tokens, _ in entries):
            raise RuntimeError("poison")

    async with open_tiny(dense, max_restarts=3) as model:
        with before("run", crash_on_poison):
            for _ in range(3):
                error, *replies = await gather(
                    outcome(model.generate("!")),
                    *(model.generate(words(9), **SAMPLED | {"max_tokens": 20}) for _ in "ab"),
                )
                assert isinstance(error, ActorCrashed)
                assert "poison" in str(error)
                assert replies[0].text == replies[1].text != ""
        assert model.stats().restarts > 3


async def test_a_cancel_during_a_restart_ends_the_stream(dense):
    async with open_tiny(dense, isolation="process") as model, model.stream(words(9)) as stream:
        await read(stream, 1)
        os.kill(model.stats().pid, signal.SIGKILL)
        stream.cancel()
        assert (await drain(stream))[1].finish_reason == "cancelled"
        assert (await model.generate("next", max_tokens=2)).finish_reason == "length"


async def test_giving_up_fails_handles_at_once_and_raises_when_the_block_ends(dense):
    async def use():
        async with open_tiny(dense, isolation="process", max_restarts=0) as model:
            chat = await model.session("alice")
            async with chat.stream(words(9)) as stream:
                head = await read(stream, 1)
                os.kill(model.stats().pid, signal.SIGKILL)
                errors.append(await outcome(drain(stream)))
            assert errors[0].reply.text.startswith(head)
            errors.extend([await outcome(model.generate("hi")), await outcome(chat.send("hi"))])

    errors = []
    with pytest.raises(TooManyRestarts):
        await use()
    assert list(map(type, errors)) == [ActorStopped] * 3


async def test_a_sibling_restarted_by_its_supervisor_resumes_too(dense):
    async with open_supervisor("rest_for_one") as supervisor:
        first = await supervisor.start(ModelSpec(dense, isolation="process", threads=1))
        second = await supervisor.start(ModelSpec(dense, threads=1))
        async with second.stream(words(9), max_tokens=2000) as stream:
            head = await read(stream, 1)
            os.kill(first.stats().pid, signal.SIGKILL)
            pieces, reply = await drain(stream)
        await until(lambda: second.stats().restarts == 1)
    assert (reply.usage.completion_tokens, head + "".join(pieces)) == (2000, reply.text)


async def test_a_blocked_event_loop_is_not_mistaken_for_a_hang_and_does_not_stall_the_worker(dense):
    async with open_tiny(dense, isolation="process", hang_seconds=1) as model:
        async with model.stream(words(9), max_tokens=2000, logprobs=20) as stream:
            await read(stream, 1)
            threading.Event().wait(1.5)
            assert (await drain(stream))[1].usage.completion_tokens == 2000
        assert model.stats().restarts == 0


@pytest.mark.parametrize(
    ("pulses", "hangs"),
    [(lambda tick: {}, False), (lambda tick: {0: tick}, False), (lambda tick: {0: tick, 1: 7}, True)],
)
async def test_the_watchdog_tells_idle_and_slow_from_stuck(pulses, hangs):
    class Answering:
        pid = ticks = 0

        def send(self, ping):
            self.ticks += 1
            watchdog.hear(Pong(100, pulses(self.ticks)))

    watchdog = Watchdog(link := Answering(), 0.01)

    async def stop_later():
        await until(lambda: link.ticks > 3 * TICKS)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(stop_later)
        assert isinstance(await outcome(watchdog.run()), HostLost)
        group.cancel_scope.cancel()
    assert (link.ticks <= 3 * TICKS) == hangs


@pytest.mark.parametrize(("crashes", "kind"), [(1, Session), (2, LoadError)])
async def test_a_dedicated_context_is_given_up_if_it_takes_the_host_down_twice(dense, crashes, kind):
    def crash_on_open(link, command):
        if isinstance(command, Open) and command.engine and next(fates, False):
            link._inbox.put(Closed(SHARED, "crashed"))
        else:
            send(link, command)

    fates, send = iter([True] * crashes), ThreadLink.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ThreadLink, "send", crash_on_open)
        async with open_tiny(dense) as model:
            assert isinstance(await outcome(model.session("alice", dedicated=True)), kind)
            assert (await model.generate("hi", max_tokens=1)).finish_reason == "length"
            assert model.stats().restarts == crashes


@pytest.mark.parametrize("dedicated", [False, True])
async def test_a_request_that_crashes_before_its_first_step_is_blamed_too(dense, dedicated):
    def crash_on_poison(slot, sampling, history, produced):
        if sampling.seed == 13:
            raise MemoryError

    async with open_tiny(dense) as model:
        chat = await model.session("alice", dedicated=dedicated)
        with before("start_sampling", crash_on_poison):
            error, reply = await gather(
                outcome(chat.send("hi", seed=13)), model.generate(words(9), **SAMPLED)
            )
    assert (type(error), reply.finish_reason) == (ActorCrashed, "length")


async def test_a_workers_load_error_may_quote_a_path_that_is_not_utf8(dense, tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.gguf")).write_bytes(dense.read_bytes()[:-2000])
    with pytest.raises(LoadError, match="truncated"):
        async with open_tiny(path, isolation="process"):
            pass
