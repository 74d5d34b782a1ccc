import pytest

from llama_actors import MTP, LoadError, PromptLookup, _native
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, before, fresh, gather, open_tiny
from tests.support.tiny import words

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """What these tests check happens on the decode thread, so one event loop will do."""
    return "asyncio"


@pytest.fixture(scope="module")
def sidecar(tiny_folder):
    return tiny.write_hybrid(tiny_folder / "head.gguf", trunk=False)


@pytest.fixture(scope="module")
def trunk(tiny_folder):
    return tiny.write_hybrid(tiny_folder / "trunk.gguf", head=False)


async def replies(path, count, options, **model_options):
    """Prompts of very different lengths, so that some draft while others are still being read."""
    async with open_tiny(path, slots=8, **model_options) as model:
        results = await gather(
            *(model.generate(words(5 + 60 * seed, seed), **options) for seed in range(count))
        )
        stats = model.stats()
    assert stats.drafted_tokens == sum(reply.usage.drafted_tokens for reply in results)
    assert stats.accepted_tokens == sum(reply.usage.accepted_tokens for reply in results)
    return results, stats.accepted_tokens / max(stats.drafted_tokens, 1)


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("setup", ["embedded", "sidecar", "process", "auto", "long"])
async def test_greedy_text_equals_plain_text(hybrid, trunk, sidecar, count, setup):
    path, options = {
        "embedded": (hybrid, {"speculation": MTP()}),
        "sidecar": (trunk, {"speculation": MTP(head=sidecar)}),
        "process": (hybrid, {"speculation": MTP(), "isolation": "process"}),
        "auto": (hybrid, {"speculation": "auto"}),
        "long": (hybrid, {"speculation": MTP(draft_tokens=9)}),
    }[setup]
    drafted, acceptance = await replies(path, count, GREEDY | {"max_tokens": 120}, **options)
    plain, _ = await replies(hybrid, count, GREEDY | {"max_tokens": 120})
    for reply, expected in zip(drafted, plain, strict=True):
        assert_same(reply, expected)
    # How much "auto" drafts depends on the clock, and a few drafts can all hit or all miss.
    assert any(reply.usage.drafted_tokens for reply in drafted) if setup == "auto" else 0.3 < acceptance < 1


async def test_the_head_is_fed_the_right_hidden_rows(hybrid, tmp_path):
    """A head that is given no hidden rows at all shows what wiring them wrongly would cost."""
    deaf = tiny.write_hybrid(tmp_path / "deaf.gguf", hidden_gain=0)
    (_, acceptance), (_, without_rows) = [
        await replies(path, 8, GREEDY | {"max_tokens": 200}, speculation=MTP()) for path in (hybrid, deaf)
    ]
    assert acceptance > 0.75 > 0.1 > without_rows


@pytest.mark.parametrize(
    ("kind", "speculation"),
    [
        ("hybrid", MTP()),
        ("hybrid", PromptLookup()),
        ("dense", PromptLookup()),
        ("sliding_window", PromptLookup(8)),
    ],
)
async def test_a_seeded_sample_is_the_same_with_speculation_on_and_off(request, kind, speculation):
    path = request.getfixturevalue(kind)
    options = {
        "max_tokens": 400,
        "temperature": 1.5,
        "min_p": 0.001,
        "seed": 3,
        "frequency_penalty": 0.5,
        "logprobs": True,
    }
    drafted, acceptance = await replies(path, 3, options, speculation=speculation)
    for reply, expected in zip(drafted, (await replies(path, 3, options))[0], strict=True):
        assert_same(reply, expected)
    assert 0 < acceptance < 1


async def test_limits_and_stops_hold_inside_a_run_of_accepted_drafts(hybrid):
    whole = (await fresh(hybrid, words(5), max_tokens=14)).text
    async with open_tiny(hybrid, speculation=MTP()) as model:
        for length in range(1, 13):
            cut = await model.generate(words(5), max_tokens=length, temperature=0)
            stopped = await model.generate(words(5), stop=whole[5 * length : 5 * length + 7], temperature=0)
            assert cut.text == stopped.text == whole[: 5 * length]
            assert (cut.usage.completion_tokens, stopped.usage.completion_tokens) == (length, length + 2)


@pytest.mark.parametrize("then", ["go on", "fork", "share", "ram", "disk", "rewind"])
async def test_state_is_right_just_after_a_rejected_draft(hybrid, tmp_path, then):
    """The turn ends on a stop string, in a step that rolls back, and the sequence is then left as it is."""
    whole = (await fresh(hybrid, words(70), max_tokens=9)).text
    options = GREEDY | {"max_tokens": 40}
    tiers = {"ram": {"slots": 1}, "disk": {"slots": 1, "ram_cache_bytes": 0, "cache_dir": tmp_path}}
    rollbacks = []
    async with open_tiny(hybrid, speculation=MTP(), **tiers.get(then, {})) as model:
        chat = await model.session("alice")
        with before("commit", rollbacks.append):
            for last_word in whole.split()[2:]:
                first = await chat.send(words(70), stop=" " + last_word, temperature=0)
                if rollbacks[-1][0]:
                    break
                await chat.rewind()
        assert rollbacks[-1][0] > 0
        if then in tiers:
            await model.generate(words(70, 1), max_tokens=1)
        if then == "rewind":
            await chat.send("undone", **options)
            await chat.rewind()
        speaker = await chat.fork("twin") if then == "fork" else chat
        prompt = [*chat.history, {"role": "user", "content": words(5, 2)}]
        reply = await (
            model.generate(prompt, **options) if then == "share" else speaker.send(words(5, 2), **options)
        )
    assert reply.usage.cached_tokens >= (70 if then == "rewind" else first.usage.prompt_tokens + 2)
    assert_same(reply, await fresh(hybrid, prompt, **options))
    async with open_tiny(hybrid, speculation=MTP()) as model:
        assert reply.usage.accepted_tokens == (await model.generate(prompt, **options)).usage.accepted_tokens


@pytest.mark.parametrize(
    ("speculation", "loads_head", "drafter"),
    [
        ("auto", True, "mtp"),
        (MTP(), True, "mtp"),
        ("off", False, None),
        (PromptLookup(), False, "prompt_lookup"),
    ],
)
async def test_the_head_is_loaded_exactly_when_it_is_needed(
    hybrid, monkeypatch, speculation, loads_head, drafter
):
    loads, load = [], _native.Model
    monkeypatch.setattr(
        _native, "Model", lambda path, **options: loads.append(options) or load(path, **options)
    )
    async with open_tiny(hybrid, speculation=speculation) as model:
        assert (loads[-1]["load_mtp"], model.info.drafter) == (loads_head, drafter)


async def test_auto_falls_back_to_lookup_when_the_head_was_stripped(trunk):
    async with open_tiny(trunk, speculation="auto") as model:
        assert model.info.drafter == "prompt_lookup"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("dense", "no MTP head.*speculation='auto'"),
        ("stripped", "no MTP head.*sidecar"),
        ("only a head", "only an MTP head"),
        ("sidecar without a head", "holds no MTP head"),
        ("width", "64 wide.*own head"),
        ("vocabulary", "another vocabulary.*own head"),
        ("kind", "gemma4-assistant head.*not supported"),
    ],
)
async def test_mtp_that_cannot_work_is_refused_at_open(dense, trunk, sidecar, tmp_path, case, message):
    odd = {
        "width": {"width": 64},
        "vocabulary": {"extra_tokens": ["odd"]},
        "kind": {"architecture": "gemma4-assistant"},
    }
    head = tiny.write_hybrid(tmp_path / "odd.gguf", trunk=False, **odd[case]) if case in odd else None
    path = {"dense": dense, "only a head": sidecar}.get(case, trunk)
    with pytest.raises(LoadError, match=message):
        async with open_tiny(path, speculation=MTP(head=dense if case == "sidecar without a head" else head)):
            pass
