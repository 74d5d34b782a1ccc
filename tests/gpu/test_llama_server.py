"""The benchmark's rival has the same GPU as we do."""

import pytest

from benchmarks.harness import Setup
from benchmarks.peers import Trace, open_llama_server, open_ours, user
from tests.gpu.comparing import on_gpu
from tests.support.tiny import words

pytestmark = [pytest.mark.gpu, pytest.mark.anyio]


async def test_llama_server_finds_the_gpu_and_writes_what_we_do(dense, gpus):
    setup, texts = Setup(dense, threads=1), []
    for opening in (open_llama_server(setup, "--device", gpus[0].name), on_gpu(open_ours(setup))):
        async with opening as peer:
            texts.append((await peer.chat(user(words(30)), 16, Trace())).text)
    assert texts[0] == texts[1] != ""
