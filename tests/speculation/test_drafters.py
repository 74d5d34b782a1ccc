"""What holds for every kind of drafter that has weights."""

import random

import pytest

from llama_actors import Draft, _native, open_model
from llama_actors.llama.drafters import lacks_trunk
from llama_actors.llama.weights import tensor_sizes
from llama_actors.testing import Script
from tests.speculation.drafters import replies, write_dflash
from tests.support import tiny
from tests.support.driving import GREEDY, assert_same, before, fresh, gather, open_tiny
from tests.support.soak import drills
from tests.support.tiny import words

pytestmark = pytest.mark.anyio

TIERS = {"ram": {"slots": 1}, "disk": {"slots": 1, "ram_cache_bytes": 0}}


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), (6, {}), (3, {"regex": "( [a-z]{4}| [bdf][aeiou]){40}"})],
    ids=["alone", "in a batch", "with a grammar"],
)
async def test_greedy_text_equals_plain_text(pair, count, options):
    options = GREEDY | {"max_tokens": 80} | options
    drafted, acceptance = await replies(pair.model, count, options, speculation=pair.speculation())
    plain, _ = await replies(pair.model, count, options)
    for reply, expected in zip(drafted, plain, strict=True):
        assert_same(reply, expected)
    assert 0 < acceptance < 1


async def test_a_drafter_whose_inputs_are_zeroed_is_accepted_far_less(pair, tmp_path):
    (_, acceptance), (_, control) = [
        await replies(each.model, 4, GREEDY | {"max_tokens": 120}, speculation=each.speculation(2))
        for each in (pair, pair.without_inputs(tmp_path))
    ]
    assert acceptance > 0.4
    assert control < acceptance / 3


async def after_a_rejected_draft(path, speculation, then, folder):
    """The turn ends on a stop string, in a step that rolls back. Return the next prompt and its reply."""
    whole = (await fresh(path, words(70), max_tokens=12)).text
    options, rollbacks = GREEDY | {"max_tokens": 40}, []
    async with open_tiny(path, speculation=speculation, cache_dir=folder, **TIERS.get(then, {})) as model:
        chat = await model.session("alice")
        with before("commit", rollbacks.append):
            for last_word in whole.split()[2:]:
                first = await chat.send(words(70), stop=" " + last_word, temperature=0)
                if rollbacks[-1][0]:
                    break
                await chat.rewind()
        assert rollbacks[-1][0] > 0
        if then in TIERS:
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
    return prompt, reply


@pytest.mark.parametrize("then", ["go on", "fork", "share", "ram", "disk", "rewind"])
async def test_state_is_right_just_after_a_rejected_draft(pair, tmp_path, then):
    prompt, reply = await after_a_rejected_draft(pair.model, pair.speculation(), then, tmp_path)
    assert_same(reply, await fresh(pair.model, prompt, max_tokens=40))
    async with open_tiny(pair.model, speculation=pair.speculation()) as model:
        undisturbed = await model.generate(prompt, max_tokens=40, temperature=0)
    assert reply.usage.accepted_tokens == undisturbed.usage.accepted_tokens


@pytest.mark.parametrize("kind", ["dense", "sliding_window", "hybrid"])
@pytest.mark.parametrize("then", ["fork", "ram", "disk", "rewind"])
async def test_a_model_that_drafts_for_itself_is_always_right(request, kind, then, tmp_path):
    """Its drafts depend on the whole of its memory, so any cell that is stale or missing shows."""
    path = request.getfixturevalue(kind)
    _, reply = await after_a_rejected_draft(path, Draft(path, 3), then, tmp_path)
    assert reply.usage.accepted_tokens == reply.usage.drafted_tokens > 20


async def test_a_session_is_exact_when_reused_at_once_after_a_cancel_in_any_phase(pair):
    assert (await drills.cancel_and_reuse(pair, rounds=20, seed=3)).keys() == drills.PHASES.keys()


@pytest.mark.parametrize("options", [{}, {"isolation": "process"}], ids=["thread", "process"])
async def test_a_length_of_auto_drafts_and_names_its_drafter(pair, options):
    async with open_tiny(pair.model, speculation=pair.speculation("auto"), **options) as model:
        reply = await model.generate(words(9), max_tokens=60, **GREEDY)
        assert model.info.drafter == pair.kind
    assert_same(reply, await fresh(pair.model, words(9), max_tokens=60))


def native_context(model_path, drafter_path):
    model = _native.Model(bytes(model_path), load_mtp=drafter_path is None)
    tensors = tensor_sizes([bytes(drafter_path or model_path)])
    is_head = lacks_trunk(tensors) or "nextn.pre_projection.weight" in tensors
    drafter = _native.Model(bytes(drafter_path), load_mtp=is_head) if drafter_path else model
    parameters = _native.ContextParameters()
    parameters.sequences, parameters.draft_tokens, parameters.cache_size = 4, 4, 1024
    parameters.key_type = parameters.value_type = "f32"
    parameters.batches = True
    parameters.rewinds = not any(each.recurrent or each.sliding_window for each in (model, drafter))
    context = _native.Context(model, parameters, drafter)
    for sequence in range(4):
        context.start_sampling(sequence, _native.SamplerParameters(), [], 0)
    return context, parameters.rewinds


def assert_drafts_depend_only_on_the_tokens(model, drafter):
    (context, rewinds), rng = native_context(model, drafter), random.Random(0)
    tokens = rng.choices(range(800, 1700), k=50)
    context.run([(0, tokens, 1)])
    for start in range(0, 50, 10):
        context.run([(1, tokens[start : start + 10], 1)])
        context.draft([(1, 900, 4)])
    context.copy(1, 2)
    if rewinds:
        context.restore(3, context.save(1, 0, 20))
        context.restore(3, context.save(1, 20, 50), 20)
    else:
        context.restore(3, context.save(1))
    for pending in range(900, 910):
        first, *others = context.draft([(sequence, pending, 4) for sequence in range(4)])
        assert len(first) == 4
        assert others == [first] * 3


def test_drafts_are_the_same_however_a_sequence_came_by_its_tokens(pair):
    assert_drafts_depend_only_on_the_tokens(pair.model, pair.drafter)


def test_that_holds_for_a_dflash_that_reads_all_of_its_memory(dense, tmp_path):
    assert_drafts_depend_only_on_the_tokens(dense, write_dflash(tmp_path / "dflash.gguf", window=0))


@pytest.mark.parametrize("padded", ["model", "drafter"])
async def test_a_small_model_may_differ_in_its_vocabularys_padding(dense, tmp_path, padded):
    longer = tiny.write_dense(tmp_path / "padded.gguf", extra_tokens=["[PAD1]", "[PAD2]"])
    path, drafter = (longer, dense) if padded == "model" else (dense, longer)
    last = _native.Model(bytes(path), vocabulary_only=True).vocabulary_size - 1
    async with open_tiny(path, speculation=Draft(drafter, 3)) as model:
        reply = await model.complete([900, last, 901], max_tokens=20, temperature=0)
    assert reply.usage.drafted_tokens


async def test_a_drafters_windows_have_room_where_the_model_shares_a_prefix(dense, tmp_path):
    speculation = Draft(write_dflash(tmp_path / "dflash.gguf", window=200), 3)
    async with open_tiny(dense, speculation=speculation, slots=8, cache_size=1024) as model:
        prompts = [words(190) + words(2, seed + 1) for seed in range(8)]
        await model.complete(words(190), max_tokens=1)
        answers = await gather(*(model.complete(prompt, max_tokens=60, temperature=0) for prompt in prompts))
        assert model.stats().restarts == 0
    assert min(reply.usage.cached_tokens for reply in answers) > 100


async def test_a_script_fetches_no_drafter():
    async with open_model(Script("Hello."), speculation=Draft("no/such/file.gguf")) as model:
        assert (await model.generate("Hi")).text == "Hello."
