"""Upstream's tiny model of every architecture. `make test` runs a sample, and `make test-models` all."""

import pytest
from structlog.testing import capture_logs

from llama_actors import MTP, CacheAbilities, Draft, LoadError, _native
from llama_actors.llama import abilities
from llama_actors.llama.drafters import EXPOSING_LAYERS
from tests.models import scenarios, written
from tests.models.scenarios import LONG, OPTIONS, Subject
from tests.support import tiny
from tests.support.driving import open_tiny, sampled

pytestmark = pytest.mark.anyio

SAMPLE = {"llama-dense", "gpt-oss-moe", "qwen35moe-moe", "mamba2-dense", "plamo2-dense", "deepseek4-moe"}
REFUSED = dict.fromkeys(["dream", "llada", "llada-moe", "rnd1"], "is a diffusion model") | {
    "cogvlm": "logits of the wrong tokens"
}
LOOSE = {"gemma4": 0.1}
"""Its ten layers amplify rounding. The control still moves it twenty times as far."""
LEFT_TO_UPSTREAM = {"bloom", "grok", "inkling2", "jais", "mamba", "mamba2", "mpt", "refact"}
"""They have no attention, no flash attention, ALiBi, or a mask for each head."""
NOT_IN_Q8_0 = {"laguna", "gemma4"}
"""The first's heads are no multiple of a block. The second amplifies llama.cpp's rounding of queries."""
WAYS = [
    scenarios.batched,
    scenarios.on_a_busy_prefix,
    scenarios.paused,
    scenarios.with_drafts,
    scenarios.from_ram_and_disk,
    scenarios.from_shared_segments,
]


@pytest.fixture(scope="module")
def anyio_backend():
    """All that differs between architectures happens in the host, which has no event loop."""
    return "asyncio"


@pytest.fixture
def folder(tmp_path):
    """pytest would keep every model, and they come to gigabytes."""
    yield tmp_path
    for path in tmp_path.rglob("*.gguf"):
        path.unlink()


@pytest.mark.parametrize(
    "name",
    sampled(SAMPLE, (name for name in written.names() if written.architecture_of(name) not in REFUSED)),
)
async def test_every_way_to_come_by_state_agrees_with_running_alone(name, folder):
    subject = Subject(written.write(name, folder), folder / "snapshots")
    await subject.prepare(LOOSE.get(written.architecture_of(name), scenarios.TOLERANCE))
    for way in WAYS:
        await way(subject)
    architecture = written.architecture_of(name)
    difference = await scenarios.beside_upstreams_attention(subject, "f16")
    if architecture in LEFT_TO_UPSTREAM:
        assert difference is None
    else:
        assert difference < subject.tolerance
        if architecture not in NOT_IN_Q8_0:
            assert await scenarios.beside_upstreams_attention(subject, "q8_0") < subject.control / 20


@pytest.mark.parametrize(
    "name", [name for name in written.names() if written.architecture_of(name) in REFUSED]
)
async def test_what_cannot_run_is_refused_as_what_it_is(name, folder):
    with pytest.raises(LoadError, match=REFUSED[written.architecture_of(name)]):
        await open_tiny(written.write(name, folder)).__aenter__()


def test_cogvlm_is_refused_for_a_true_reason(folder):
    """Whatever follows the first token of a batch, its logits are those after that token."""
    context = _native.Context(
        _native.Model(bytes(written.write("cogvlm-dense", folder))), _native.ContextParameters()
    )
    logprobs = []
    for tokens in ([5], [5, 6, 7]):
        context.rewind(0, 0, None)
        context.start_sampling(0, _native.SamplerParameters(temperature=0, logprobs=0), [], 0)
        logprobs.append(context.run([(0, tokens, 1)])[1][0][0][1])
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_the_known_architectures_are_those_that_are_run_here():
    run = {written.architecture_of(name) for name in written.names()} - REFUSED.keys()
    assert run | {"apertus", "bitnet", "gemma3n", "step35"} == abilities.KNOWN


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-dense", CacheAbilities()),
        ("gemma3-dense", CacheAbilities(memory="sliding_window", rewinds=False)),
        ("qwen35-dense", CacheAbilities(memory="recurrent", rewinds=False)),
        ("deepseek4-moe", CacheAbilities(memory="recurrent", rewinds=False, shares=False)),
    ],
)
async def test_the_probe_takes_away_only_what_is_unsafe(name, expected, folder):
    async with open_tiny(written.write(name, folder)) as model:
        assert model.info.cache == expected


async def test_an_architecture_that_we_have_never_seen_takes_the_safe_way(folder, monkeypatch):
    monkeypatch.setattr(abilities, "KNOWN", frozenset())
    subject = await Subject(written.write("llama-dense", folder), folder / "snapshots").prepare()
    assert subject.abilities == CacheAbilities(
        rewinds=False, shares=False, batches=False, takes_drafts_back=False
    )
    for way in WAYS:
        await way(subject)


@pytest.mark.parametrize(
    "name",
    sampled(
        SAMPLE,
        [
            "qwen35moe-moe",
            "cohere2moe-moe",
            "deepseek2-moe",
            "deepseek32-moe",
            "glm4moe-moe",
            "glm-dsa-moe",
            "hy_v3-moe",
        ],
    ),
)
async def test_an_mtp_head_changes_no_reply(name, folder):
    await scenarios.with_a_head(
        await Subject(written.with_head(written.write(name, folder)), folder).prepare()
    )


@pytest.mark.parametrize("name", ["glm4-dense", "exaone4-dense", "bailingmoe2-moe", "qwen3next-moe"])
async def test_a_head_that_llama_cpp_cannot_use_is_passed_over_unless_it_was_asked_for(name, folder):
    subject = await Subject(written.with_head(written.write(name, folder)), folder).prepare()
    with capture_logs() as events:
        async with subject.open(speculation="auto") as model:
            assert model.info.drafter != "mtp"
            subject.check(LONG, await model.complete(LONG, **OPTIONS))
    assert "drafter not used" in [event["event"] for event in events]
    with pytest.raises(LoadError, match="speculation='off'"):
        await subject.open(speculation=MTP()).__aenter__()


@pytest.mark.parametrize(
    "name",
    sampled(SAMPLE, (name for name in written.names() if written.architecture_of(name) in EXPOSING_LAYERS)),
)
async def test_a_head_can_read_the_layers_of_each_architecture_that_is_said_to_expose_them(name, folder):
    subject = Subject(written.write(name, folder), folder)
    await subject.prepare(LOOSE.get(written.architecture_of(name), scenarios.TOLERANCE))
    speculation = Draft(written.eagle3_for(subject.path), 3)
    if not subject.abilities.takes_drafts_back:
        with pytest.raises(LoadError, match="cannot take drafts back"):
            await subject.open(speculation=speculation).__aenter__()
        return
    async with subject.open(speculation=speculation) as model:
        subject.check(LONG, reply := await model.complete(LONG, **OPTIONS))
    assert reply.usage.drafted_tokens


async def test_a_snapshot_is_not_read_under_another_position_encoding(folder):
    path = written.write("phi3-dense", folder)
    for cache_size, cached in [(256, 0), (512, 0), (512, len(LONG) - 1)]:
        async with open_tiny(path, cache_size=cache_size, cache_dir=folder) as model:
            assert (await model.complete(LONG, max_tokens=1)).usage.cached_tokens == cached


@pytest.mark.parametrize("unspecified", [-1, 0])
async def test_a_pooling_type_that_pools_nothing_does_not_make_an_embedder(unspecified, folder):
    path = tiny.write_dense(folder / "model.gguf", pooling_type=unspecified % 2**32)
    async with open_tiny(path) as model:
        assert (await model.generate("Hello", max_tokens=3)).usage.completion_tokens == 3
