import gc
import inspect
import pickle
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar

import numpy as np
import pytest

import llama_actors
from llama_actors import (
    ActorStopped,
    Done,
    LoadError,
    Text,
    TextOverflow,
    ToolCall,
    TooManyRestarts,
    blocking,
)
from llama_actors.testing import Script
from tests.embeddings.encoders import write_encoder
from tests.support.tiny import words


def echo():
    return Script(lambda prompt: prompt.messages[-1].content)


def calling(tool):
    """Calls the tool, and then repeats its result."""
    return Script(
        lambda prompt: ToolCall(tool) if prompt.messages[-1].content == "go" else prompt.messages[-1].content
    )


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with blocking.open_embedder(
        write_encoder(tmp_path_factory.mktemp("encoder") / "e.gguf"), threads=1
    ) as pool:
        yield pool


@pytest.mark.parametrize("name", ["Model", "Session", "Stream", "Embedder"])
def test_every_async_method_has_a_blocking_twin(name):
    def members(kind):
        return {
            key: list(inspect.signature(value).parameters) if callable(value) else None
            for key, value in vars(kind).items()
            if not key.startswith("_") and key != "info"
        }

    assert members(getattr(blocking, name)) == members(getattr(llama_actors, name))


def test_a_real_model_generates_streams_and_tokenizes(dense):
    with blocking.open_model(dense, threads=1) as model:
        reply = model.complete(words(5), temperature=0, max_tokens=6)
        *texts, done = model.stream_complete(model.tokenize(words(5)), temperature=0, max_tokens=6)
        assert "".join(event.text for event in texts) == done.reply.text == reply.text
        assert model.detokenize(model.tokenize("héllo")) == "héllo"
        assert model.generate("hi", type=bool).value in (True, False)
    with pytest.raises(ActorStopped):
        model.generate("hi")
    assert model.tree().state == "stopped"


def test_errors_arrive_as_themselves():
    with pytest.raises(LoadError, match="does not exist"):
        blocking.open_model("/no/such/model.gguf")
    with blocking.open_model(echo()) as model:
        with pytest.raises(TypeError, match="did you mean 'max_tokens'"):
            model.stream("hi", max_token=3)
        with pytest.raises(TypeError, match="another process"):
            pickle.dumps(model)


def test_threads_share_a_batch_and_each_gets_its_own_reply():
    script = echo()
    script.stall()
    with blocking.open_model(script, slots=16) as model, ThreadPoolExecutor(16) as threads:
        replies = [threads.submit(model.generate, f"thread {number}") for number in range(16)]
        until(lambda: len(script.prompts) == 16)
        script.stall(after_tokens=32)
        until(lambda: model.stats().active == 16)
        script.resume()
        assert [reply.result().text for reply in replies] == [f"thread {number}" for number in range(16)]


def test_a_session_takes_the_turns_of_many_threads_one_at_a_time():
    with blocking.open_model(echo()) as model, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: model.session("shared").send(str(number)), range(24)))
        chat = model.session("shared")
        said = [message.content for message in chat.history]
        assert (said[::2], sorted(map(int, said[::2]))) == (said[1::2], list(range(24)))
        chat.rewind(23)
        assert (
            model.import_session(chat.export(), name="copy").history
            == chat.fork("fork").history
            == chat.history
        )
        chat.delete()
        assert (model.delete_session("copy"), model.list_sessions()) == (True, ["fork"])
        assert {model.session("fork")} == {model.session("fork")}


def test_another_thread_can_cancel_a_stream_and_leaving_its_block_does():
    with blocking.open_model(Script("la" * 5000, tokens_per_second=20)) as model:
        with model.stream("hi") as stream:
            assert next(stream) == Text("l")
            threading.Thread(target=stream.cancel).start()
            *_, done = stream
        assert (type(done), done.reply.finish_reason) == (Done, "cancelled")
        with model.stream("hi") as stream:
            next(stream)
        next(model.stream("dropped without a block"))
        until(lambda: not model.stats().active)
        assert model.stats().completion_tokens < 5000


def test_closing_fails_the_calls_of_other_threads():
    script = echo()
    script.stall()
    model = blocking.open_model(script)
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(model.generate, "hi")
        until(lambda: script.prompts)
        model.close()
        model.close()
        assert isinstance(reply.exception(), ActorStopped)


def test_closing_reports_once_that_the_supervisor_gave_up():
    script = echo()
    model = blocking.open_model(script, max_restarts=0)
    script.crash()
    with pytest.raises(ActorStopped):
        model.generate("hi")
    with pytest.raises(TooManyRestarts):
        model.close()
    model.close()


def test_a_model_closes_when_the_last_reference_to_it_goes():
    model = blocking.open_model(echo())
    chat, inner = model.session("a"), model._handle
    del model
    gc.collect()
    assert chat.send("still here").text == "still here"
    del chat
    gc.collect()
    until(lambda: inner.tree().state == "stopped")


@pytest.mark.anyio
async def test_it_works_inside_a_running_loop():
    with blocking.open_model(echo()) as model:
        assert model.session("a").send("notebook").text == "notebook"


def test_a_tool_sees_its_callers_context_and_can_use_the_model():
    user = ContextVar("user")

    def ask() -> str:
        return model.generate(user.get()).text

    user.set("alice")
    with blocking.open_model(calling("ask"), slots=1) as model:
        assert model.session("a").send("go", tools=[ask]).text == "alice"


def test_many_tools_at_once_can_all_use_the_model():
    everyone = threading.Barrier(50, timeout=60)

    def ask() -> str:
        everyone.wait()
        return model.generate("yes", choices=["yes", "no"]).value

    with ThreadPoolExecutor(50) as threads, blocking.open_model(calling("ask")) as model:
        assert set(threads.map(lambda _: model.generate("go", tools=[ask]).text, range(50))) == {"yes"}


def test_calls_that_would_deadlock_raise():
    def reenter() -> str:
        return chat.send("again").text

    async def on_the_loop() -> str:
        return model.generate("again").text

    for tool in (reenter, on_the_loop):
        with blocking.open_model(calling(tool.__name__)) as model:
            chat = model.session("a")
            with pytest.raises(RuntimeError, match="wait for ever"):
                chat.send("go", tools=[tool])


def test_a_tool_that_exits_reaches_its_caller_and_spares_the_loop():
    def leave() -> str:
        sys.exit(3)

    with blocking.open_model(calling("leave")) as model:
        with pytest.raises(SystemExit):
            model.generate("go", tools=[leave])
        assert model.generate("alive").text == "alive"


def test_an_overflow_policy_can_use_the_model():
    with blocking.open_model(echo(), context_size=64) as model:
        chat = model.session("a", on_overflow=lambda messages, error: model.generate("summary").text)
        assert chat.send("x" * 100).text == "summary"


@pytest.mark.parametrize("count", [0, 3, 8, 21])
def test_a_pool_reads_a_cursor_on_its_own_thread(pool, count):
    texts = [words(3, seed) for seed in range(count)]
    with closing(sqlite3.connect(":memory:")) as database:

        def rows():
            return (database.execute("SELECT ?", [text]).fetchone()[0] for text in texts)

        with pool.stream(rows(), chunk_size=4) as stream:
            streamed = [vector for chunk in stream for vector in chunk.vectors]
        assert stream.done == count
        np.testing.assert_allclose(
            np.reshape(streamed, (count, pool.info.dimensions)), pool.embed(rows()), atol=1e-3
        )


def test_a_pools_stream_reads_two_chunks_ahead_and_reports_errors(pool):
    source = iter([words(1)] * 100)
    with pool.stream(source, chunk_size=4) as stream:
        next(stream)
    assert len(list(source)) == 92
    with pytest.raises(TextOverflow, match="text 1 "):
        list(pool.stream([words(1), words(5000)]))
    [chunk] = pool.stream([words(1), words(5000)], on_error="return")
    assert (list(chunk.errors), chunk.vectors.any(axis=1).tolist()) == ([1], [True, False])
    with pytest.raises(TypeError, match="some order"):
        pool.embed({"a", "b"})
