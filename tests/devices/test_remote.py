"""Models on two real workers. To llama.cpp those are GPUs, so this is also how the GPU paths are run."""

import numpy as np
import pytest
from structlog.testing import capture_logs

from llama_actors import MTP, Draft, LoadError, open_embedder
from tests.devices.peers import GRAPH_COMPUTE, SET_TENSOR, Relay
from tests.embeddings.encoders import mixed_texts, write_encoder
from tests.models import written
from tests.speculation.drafters import write_pair
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, drain, fresh, gather, open_tiny, read, until
from tests.support.tiny import words

pytestmark = pytest.mark.anyio
SHORT = GREEDY | {"max_tokens": 24}
LAYER_BYTES = 4 * 3 * tiny.WIDTH * tiny.FEED_FORWARD
"""At the least."""


@pytest.mark.parametrize(
    ("options", "used"),
    [
        ({}, [True, True]),
        ({"tensor_split": [1], "gpu_layers": 3}, [True, False]),
        ({"split_mode": "none", "main_gpu": 1}, [False, True]),
    ],
    ids=str,
)
async def test_layers_go_where_they_are_sent_and_the_text_is_a_local_runs(
    sliding_window, relays, options, used
):
    async with open_tiny(sliding_window, rpc_servers=[relay.address for relay in relays], **options) as model:
        assert [relay.bytes[SET_TENSOR] > 2 * LAYER_BYTES for relay in relays] == used
        reply = await model.generate(words(70), **SHORT)
    assert [relay.commands[GRAPH_COMPUTE] > 0 for relay in relays] == used
    assert_same(reply, await fresh(sliding_window, words(70), **SHORT))


@pytest.mark.parametrize(("kind", "speculation"), [("dense", "off"), ("hybrid", MTP())])
async def test_remote_state_is_saved_and_restored(request, servers, tmp_path, kind, speculation):
    path = request.getfixturevalue(kind)

    async def converse(**options):
        async with open_tiny(path, slots=1, speculation=speculation, **options) as model:
            chat = await model.session("chat")
            await chat.send(words(300), **SHORT)
            await model.generate(words(300, seed=1), **SHORT)  # Takes the only slot.
            assert model.stats().ram_cache_bytes > 0
            return await chat.send(words(5, seed=2), **SHORT)

    remote, local = await converse(rpc_servers=servers), await converse()
    assert_same(remote, local)
    assert remote.usage == local.usage
    assert (remote.usage.cached_tokens >= 300, remote.usage.accepted_tokens > 0) == (True, kind == "hybrid")


async def test_several_contexts_and_an_adapter_share_the_servers(dense, servers, tmp_path):
    adapters = [tiny.write_adapter(tmp_path / "adapter.gguf")]
    async with open_tiny(dense, adapters=adapters) as model:
        expected = await model.generate(words(9), **SHORT)
    async with open_tiny(dense, adapters=adapters, rpc_servers=servers) as model:
        sessions = [await model.session(str(number), dedicated=number < 2) for number in range(4)]
        for reply in await gather(*(session.send(words(9), **SHORT) for session in sessions)):
            assert_same(reply, expected)


async def test_a_cancel_in_prefill_or_decode_leaves_remote_state_sound(dense, servers):
    prompt = words(1500)
    async with open_tiny(dense, rpc_servers=servers, slots=1) as model:
        async with model.stream(prompt, **GREEDY):
            await until(lambda: model.stats().prefilled_tokens)
        async with model.stream(prompt, **GREEDY) as stream:
            await read(stream, 3)
            stream.cancel()
            await drain(stream)
        reply = await model.generate(prompt, **SHORT)
    assert_same(reply, await fresh(dense, prompt, **SHORT))


async def test_a_pool_of_workers_embeds_remotely(relays, tmp_path):
    encoder, texts = write_encoder(tmp_path / "encoder.gguf"), mixed_texts(40)
    async with open_embedder(encoder, threads=1) as pool:
        expected = await pool.embed(texts)
    async with open_embedder(encoder, workers=2, batch_size=128, rpc_servers=[relays[0].address]) as pool:
        np.testing.assert_allclose(await pool.embed(texts), expected, atol=2e-3)
    assert relays[0].commands[GRAPH_COMPUTE] > 1


async def test_the_default_cache_shrinks_to_fit_a_small_device(dense, workers):
    with Relay(workers[0], memory_bytes=12 << 20) as small:
        async with open_tiny(dense, rpc_servers=[small.address], context_size=None) as model:
            token_bytes = 4 * 2 * 2 * tiny.KV_HEADS * tiny.HEAD
            assert 3 << 20 < model.info.cache_size * token_bytes < 6 << 20


@pytest.mark.parametrize("name", ["small model", "sidecar", "assistant", "eagle3", "dflash"])
async def test_a_drafter_runs_on_the_devices_as_it_does_here(name, servers, tmp_path):
    pair, replies = write_pair(name, tmp_path), []
    for options in ({"rpc_servers": servers}, {}):
        async with open_tiny(pair.model, speculation=pair.speculation(), **options) as model:
            replies.append(await model.generate(words(70), **SHORT))
    assert_same(*replies)
    assert replies[0].usage == replies[1].usage


async def test_a_device_keeps_room_for_a_drafter_and_its_cache(dense, sliding_window, workers):
    async def gpu_layers(megabytes, speculation):
        options = {"context_size": 4096, "slots": 1, "batch_size": 16, "speculation": speculation}
        with Relay(workers[0], memory_bytes=megabytes << 20) as small:
            async with open_tiny(sliding_window, rpc_servers=[small.address], **options) as model:
                return model.info.gpu_layers

    # The drafter's weights take 3 MiB and its cache 4, and it all fits in 18.
    assert (
        await gpu_layers(16, Draft(dense)) < await gpu_layers(16, "off") == await gpu_layers(20, Draft(dense))
    )


@pytest.mark.parametrize(
    ("megabytes", "gpu_layers", "cpu_moe"), [(64, 3, 0), (8, 3, 1), (5, 3, 2), (2, 1, 2)]
)
async def test_a_model_is_fitted_to_a_small_device_and_says_the_same(
    tmp_path, workers, megabytes, gpu_layers, cpu_moe
):
    path, options = written.write("llama-moe", tmp_path), {"context_size": 256, "slots": 1, "batch_size": 16}
    async with open_tiny(path, **options) as model:
        expected = await model.complete(list(range(40)), **SHORT)
    with Relay(workers[0], memory_bytes=megabytes << 20) as small, capture_logs() as events:
        async with open_tiny(path, rpc_servers=[small.address], **options) as model:
            assert_same(await model.complete(list(range(40)), **SHORT), expected)
    assert (model.info.gpu_layers, model.info.cpu_moe) == (gpu_layers, cpu_moe)
    assert 0 < small.bytes[SET_TENSOR] < megabytes << 20
    (placed,) = (event for event in events if event["event"] == "model placed")
    assert (placed["gpu_layers"], placed["cpu_moe"]) == (gpu_layers, cpu_moe)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": 1 << 16, "gpu_layers": -1}, r"RPC0 \(127.0.0.1:\d+\) limits it"),
        ({"split_mode": "row"}, "set split_mode='layer'"),
    ],
)
async def test_what_a_device_cannot_do_is_refused_with_a_remedy(dense, workers, options, message):
    with Relay(workers[0], memory_bytes=12 << 20) as small, pytest.raises(LoadError, match=message):
        async with open_tiny(dense, rpc_servers=[small.address], **options):
            pass
