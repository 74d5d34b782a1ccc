"""What is particular to Ray. test_contract.py has what it shares with the other transports."""

import os
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

import anyio
import pytest

from llama_actors import ActorCrashed, LoadError, Ray
from tests.devices.peers import Worker
from tests.replicas.brake import slow_motion
from tests.replicas.fatal import FatalSpec
from tests.support.driving import assert_same, drain, fresh, gather, open_tiny, read, until
from tests.support.tiny import words

pytestmark = [pytest.mark.ray, pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SAMPLED = {"max_tokens": 400, "temperature": 1, "seed": 5, "logprobs": True}


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists()


def serving(model):
    return [replica for replica in model.stats().replicas if replica.serving]


async def output_of(program, address):
    environment = os.environ | {"RAY_ADDRESS": address}
    result = await anyio.run_process([sys.executable, "-c", program], env=environment, check=False)
    assert (result.returncode, b"Traceback" in result.stderr) == (0, False), result.stderr.decode()
    return result.stdout.decode()


async def test_a_replica_that_goes_silent_is_replaced(cluster, braked, dense):
    async with open_tiny(dense, isolation=Ray(), hang_seconds=3) as model:
        async with model.stream(words(9), **SAMPLED | {"max_tokens": 2000}) as stream:
            with slow_motion(model):
                head = await read(stream, 1)
                os.kill(silent := model.stats().pid, signal.SIGSTOP)
            pieces, reply = await drain(stream)
        assert (head + "".join(pieces), reply.usage.completion_tokens) == (reply.text, 2000)
        assert model.stats().restarts == 1
    await until(lambda: is_gone(silent))


async def test_a_request_that_aborts_its_replica_at_once_is_still_blamed(cluster, dense, monkeypatch):
    monkeypatch.setattr("llama_actors.model.actor.ModelHostSpec", FatalSpec)
    async with open_tiny(dense, isolation=Ray(), max_restarts=3) as model:
        with pytest.raises(ActorCrashed, match="even when it runs alone"):
            await model.generate("!")


async def test_a_replica_on_ray_uses_an_rpc_server_and_outlives_it(cluster, dense):
    options = SAMPLED | {"max_tokens": 20}
    with Worker() as worker:
        async with open_tiny(dense, isolation=Ray(), rpc_servers=[worker.address]) as model:
            worker.kill()
            worker.revive()
            assert_same(await model.generate(words(9), **options), await fresh(dense, words(9), **options))
            assert model.stats().restarts == 1


async def test_requests_for_cpus_and_gpus_reach_ray_and_are_given_back(cluster, dense):
    import ray

    def free():
        return [ray.available_resources().get(name, 0) for name in ("CPU", "GPU")]

    await until(lambda: free() == [4, 1])
    async with open_tiny(dense, isolation=Ray(cpus=2, gpus=0.5), threads=None, gpu_layers=0) as model:
        assert model.info.threads == 2
        await until(lambda: free() == [2, 0.5])
    await until(lambda: free() == [4, 1])


@pytest.mark.parametrize(
    ("isolation", "message"),
    [
        (Ray(cpus=99, placement_seconds=0.5), "no room for a replica with cpus=99 and gpus=0"),
        (Ray(gpus=1), "needs a GPU"),
        (Ray(options={"memorie": 1}), "memorie"),
    ],
)
async def test_a_replica_that_cannot_start_is_a_load_error(cluster, dense, isolation, message):
    with pytest.raises(LoadError, match=message):
        async with open_tiny(dense, isolation=isolation):
            pass


async def test_a_node_with_another_release_is_refused(cluster, dense, monkeypatch):
    monkeypatch.setattr("llama_actors.hosting.ray.version", lambda name: "0.0.1")
    with pytest.raises(LoadError, match=r"this program has 0\.0\.1"):
        async with open_tiny(dense, isolation=Ray()):
            pass


async def test_giving_up_on_the_wait_for_room_withdraws_the_request(cluster, dense):
    import ray

    with anyio.move_on_after(1) as scope:
        async with open_tiny(dense, isolation=Ray(cpus=99)):
            pass
    assert scope.cancelled_caught
    await until(lambda: {actor["State"] for actor in ray._private.state.actors().values()} == {"DEAD"})


async def test_a_program_joins_the_cluster_by_itself_and_may_exit_mid_stream(cluster, dense):
    program = f"""
import asyncio, sys
from llama_actors import Ray, open_model
async def main():
    model = await open_model({str(dense)!r}, isolation=Ray()).__aenter__()
    await anext(model.stream("hi"))
    print(model.stats().pid)
asyncio.run(main())
"""
    pid = int((await output_of(program, cluster.address)).split()[-1])
    await until(lambda: is_gone(pid))


async def test_ray_shutdown_under_an_open_model_stops_it_and_is_not_undone(cluster, dense):
    program = f"""
import asyncio, logging, ray
from llama_actors import ActorStopped, Ray, TooManyRestarts, open_model
logging.disable()
async def main():
    async with open_model({str(dense)!r}, isolation=Ray(), max_restarts=2) as model:
        ray.shutdown()
        ray.init = lambda **options: print("init")
        try:
            await model.generate("hi")
        except ActorStopped:
            print("stopped")
try:
    asyncio.run(main())
except TooManyRestarts as error:
    print(error.__cause__)
"""
    assert await output_of(program, cluster.address) == "stopped\nthe connection to Ray was closed\n"


@pytest.mark.parametrize(
    ("address", "message"),
    [("", "no Ray cluster to join"), ("local", "none is started"), ("127.0.0.1:{port}", "cannot reach")],
)
async def test_with_no_cluster_to_join_none_is_started_or_waited_for(
    cluster, dense, monkeypatch, tmp_path, address, message
):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", None)
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", set)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address.format(port=deaf.getsockname()[1]))
        with pytest.raises(LoadError, match=message):
            async with open_tiny(dense, isolation=Ray()):
                pass


async def test_a_node_dies_under_load_and_its_replicas_come_back_on_a_new_one(cluster, braked, dense):
    expected = await fresh(dense, words(9), **SAMPLED)
    spared, doomed = cluster.workers
    async with open_tiny(dense, isolation=Ray(), replicas=4) as model:
        assert Counter(replica.node for replica in serving(model)) == {spared: 2, doomed: 2}
        chats = [await model.session(str(number)) for number in range(8)]
        starters = [chat.stream for chat in chats] + [model.stream] * 16
        with slow_motion(model):
            streams = [await start(words(9), **SAMPLED).__aenter__() for start in starters]
            heads = [await read(stream, 1) for stream in streams[:8]] + [""] * 16
            assert all(replica.active for replica in serving(model))
            cluster.kill(doomed)

        for head, (pieces, reply) in zip(heads, await gather(*map(drain, streams)), strict=True):
            assert head + "".join(pieces) == expected.text
            assert_same(reply, expected)
        assert {chat.history[-1].content for chat in chats} == {expected.text}
        await until(lambda: {replica.node for replica in serving(model)} == {spared})

        new = cluster.add(num_cpus=2)
        await until(lambda: len(serving(model)) == 4)
        assert Counter(replica.node for replica in serving(model)) == {spared: 2, new: 2}
        assert {(one.node, one.restarts > 0) for one in serving(model)} == {(spared, False), (new, True)}
