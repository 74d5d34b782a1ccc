"""What a worker leaves in the log, and how it is closed."""

import os
import signal
import time
from pathlib import Path

import pytest

from llama_actors import open_embedder
from llama_actors.engine.host import ModelHost
from llama_actors.hosting.link import EXIT_SILENCE_SECONDS
from llama_actors.llama.backend import LlamaWeights, ModelHostSpec
from tests.embeddings.conftest import bench, encoder
from tests.support.driving import open_tiny, outcome
from tests.support.tiny import byte_token

__all__ = ["bench", "encoder"]

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


def the_faulty_function(tokens):
    if byte_token(ord("!")) in tokens:
        raise RuntimeError("the decode failed")
    if byte_token(ord("?")) in tokens:
        os.abort()


class FaultyWeights(LlamaWeights):
    def open(self, settings):
        context = super().open(settings)
        run = context.run
        context.run = lambda entries, masks: the_faulty_function(entries[0][1]) or run(entries, masks)
        return context


class FaultySpec(ModelHostSpec, frozen=True):
    def build(self, emit):
        return ModelHost(FaultyWeights(self.weights), self.weights, emit)


class SlowToLeave(ModelHost):
    def join(self):
        time.sleep(EXIT_SILENCE_SECONDS + 1)
        super().join()
        Path(os.environ["LEFT"]).touch()


class SlowToLeaveSpec(ModelHostSpec, frozen=True):
    def build(self, emit):
        return SlowToLeave(LlamaWeights(self.weights), self.weights, emit)


@pytest.mark.parametrize(
    ("isolation", "dedicated", "message"),
    [("thread", False, "!"), ("thread", True, "!"), ("process", False, "!"), ("process", False, "?")],
)
async def test_a_crash_logs_the_hosts_traceback(dense, monkeypatch, caplog, isolation, dedicated, message):
    monkeypatch.setattr("llama_actors.model.actor.ModelHostSpec", FaultySpec)
    async with open_tiny(dense, isolation=isolation) as model:
        await outcome((await model.session("alice", dedicated=dedicated)).send(message))
    assert caplog.text.count("in the_faulty_function") == 3


@pytest.mark.parametrize(
    ("word", "options"), [("raise", {}), ("hang", {"isolation": "process", "hang_seconds": 1})]
)
async def test_so_does_a_pools_worker_that_fails_or_hangs(encoder, bench, caplog, word, options):
    async with open_embedder(encoder, **options) as pool:
        await outcome(pool.embed(word))
    assert 'faults.py", line' in caplog.text


async def test_a_stopped_worker_is_killed_without_waiting_for_it_to_save(dense, monkeypatch):
    monkeypatch.setattr("llama_actors.hosting.process.EXIT_SECONDS", 1e6)
    async with open_tiny(dense, isolation="process") as model:
        os.kill(pid := model.stats().pid, signal.SIGSTOP)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_one_that_is_only_slow_to_save_is_waited_for(dense, monkeypatch, tmp_path):
    monkeypatch.setattr("llama_actors.model.actor.ModelHostSpec", SlowToLeaveSpec)
    monkeypatch.setenv("LEFT", str(left := tmp_path / "left"))
    async with open_tiny(dense, isolation="process"):
        pass
    assert left.exists()
