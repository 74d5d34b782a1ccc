"""Servers that die, freeze or go silent under an open model."""

import subprocess
import sys

import anyio
import pytest

from llama_actors import ActorStopped, TooManyRestarts
from tests.devices.peers import GRAPH_COMPUTE, HELLO, SET_TENSOR, Mock, Relay, Worker, hang_up
from tests.support.driving import GREEDY, assert_same, drain, fresh, open_tiny, outcome, read, until
from tests.support.tiny import words

pytestmark = pytest.mark.anyio
LONG = GREEDY | {"max_tokens": 60}


async def test_an_outage_costs_one_restart_however_long_and_streams_go_on(dense, workers, caplog):
    with Relay(workers[0]) as survivor, Worker() as victim:
        async with open_tiny(dense, rpc_servers=[survivor.address, victim.address], max_restarts=1) as model:
            survivor.hold_after(graphs=20)
            async with model.stream(words(9), **LONG) as stream:
                head = await read(stream, 2)
                victim.kill()
                survivor.release()
                with Mock(hang_up, victim.port) as stranger:
                    await until(lambda: stranger.connections > 3)
                    async with model.stream("Cancelled while there is no server.") as impatient:
                        impatient.cancel()
                        assert (await drain(impatient))[1].finish_reason == "cancelled"
                victim.revive()
                pieces, reply = await drain(stream)
            assert model.stats().restarts == 1
    expected = await fresh(dense, words(9), **LONG)
    assert head + "".join(pieces) == expected.text
    assert_same(reply, expected)
    assert "RPC server crashed" in caplog.text


async def test_a_frozen_server_is_noticed_and_waited_for(dense, workers, caplog):
    with Relay(workers[0]) as relay:
        async with open_tiny(dense, rpc_servers=[relay.address], hang_seconds=2) as model:
            relay.hold_after(graphs=20)
            async with model.stream(words(9), **LONG) as stream:
                head, greetings = await read(stream, 2), relay.commands[HELLO]
                with workers[0].stopped():
                    relay.release()
                    await until(lambda: relay.commands[HELLO] > greetings)
                pieces, _ = await drain(stream)
    assert head + "".join(pieces) == (await fresh(dense, words(9), **LONG)).text
    assert "no progress" in caplog.text


async def test_a_model_gives_up_when_its_patience_runs_out(dense):
    async def outlast(victim):
        options = {"rpc_patience_seconds": 0.3, "max_restarts": 1}
        async with open_tiny(dense, rpc_servers=[victim.address], **options) as model:
            victim.kill()
            with Mock(hang_up, victim.port):
                assert isinstance(await outcome(model.generate("hello")), ActorStopped)

    with Worker() as victim, pytest.raises(TooManyRestarts) as failure:
        await outlast(victim)
    assert f"after 0.3 s of waiting, {victim.address} hung up" in str(failure.value.__cause__)


async def test_a_model_that_waits_for_its_server_can_be_closed(dense, monkeypatch):
    # Or its worker would be killed in the end, whatever it did.
    monkeypatch.setattr("llama_actors.hosting.process.EXIT_SECONDS", 1e6)
    with Worker() as victim:
        model = await (opening := open_tiny(dense, rpc_servers=[victim.address])).__aenter__()
        victim.kill()
        with Mock(hang_up, victim.port) as stranger:
            stream = await model.stream("hello").__aenter__()
            await until(lambda: stranger.connections)
            await opening.__aexit__(None, None, None)
    assert isinstance(await outcome(drain(stream)), ActorStopped)


async def test_a_load_that_is_stuck_on_a_silent_server_can_be_cancelled(dense, workers, monkeypatch):
    monkeypatch.setattr("llama_actors.hosting.process.EXIT_SECONDS", 1e6)
    with Relay(workers[0], silent_from=GRAPH_COMPUTE) as relay, anyio.CancelScope() as scope:

        def cancel_once_stuck(progress):
            if relay.commands[GRAPH_COMPUTE]:
                scope.cancel()

        async with open_tiny(dense, rpc_servers=[relay.address], progress=cancel_once_stuck):
            pass
    assert scope.cancelled_caught


def test_a_load_that_is_stuck_on_a_silent_server_ends_its_process(dense, workers):
    program = """
import os, sys
from llama_actors.llama.backend import LlamaWeights
from llama_actors.llama import rpc
from llama_actors.engine.protocol import ContextSettings, WeightsSettings
rpc.STALL_SECONDS = 0.3
settings = WeightsSettings(parts=(os.fsencode(sys.argv[1]),), rpc_servers=(sys.argv[2],))
LlamaWeights(settings).open(ContextSettings())
"""
    with Relay(workers[0], silent_from=SET_TENSOR) as relay:
        result = subprocess.run(
            [sys.executable, "-c", program, dense, relay.address], capture_output=True, text=True
        )
    assert (result.returncode, result.stderr) == (
        1,
        f"loading on {relay.address} made no progress for 0.3 s\n",
    )
