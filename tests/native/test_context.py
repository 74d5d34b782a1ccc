"""Bad values must raise. If one reached a llama.cpp assert, it would end the test run."""

import math
import random
import threading
from contextlib import suppress

import pytest

from llama_actors import _native
from tests.support import tiny


def make_context(path, *, mtp=False, **values):
    model = _native.Model(bytes(path), load_mtp=mtp)
    parameters = _native.ContextParameters()
    abilities = {"batches": True, "rewinds": not (model.recurrent or model.sliding_window)}
    for name, value in ({"sequences": 2, "draft_tokens": 3} | abilities | values).items():
        setattr(parameters, name, value)
    return _native.Context(model, parameters, model if mtp else None)


@pytest.mark.parametrize(
    "values",
    [
        {"cache_size": 0},
        {"cache_size": 2**31 - 1},
        {"batch_size": 0},
        {"batch_size": 5},
        {"sequences": 0},
        {"sequences": 257},
        {"sequences": 256, "batch_size": 512},
        {"idle_sequences": -1},
        {"idle_sequences": 254, "batch_size": 512},
        {"draft_tokens": -1},
        {"threads": 0},
        {"threads": 513},
        {"key_type": "q2_k"},
        {"rope_scaling": "cubic"},
        {"rope_factor": math.nan},
        {"rope_base": -1},
        {"adapters": [(b"a\0b", 1)]},
    ],
    ids=str,
)
def test_bad_context_parameters_raise(dense, values):
    with pytest.raises(ValueError, match=r"\w"):
        make_context(dense, **values)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "entries in a step"),
        ([(0, [], 0)], "needs tokens"),
        ([(2, [5], 0)], "a sequence must be from 0 to 1"),
        ([(0, [5], 0), (0, [5], 0)], "named twice"),
        ([(0, [-1], 0)], "token id"),
        ([(0, [10**6], 0)], "token id"),
        ([(0, [5] * 257, 0)], "tokens in a batch"),
        ([(0, [5], 2)], "samples"),
        ([(0, [5], 1)], "no sampler"),
    ],
)
def test_a_bad_batch_raises(dense, entries, message):
    with pytest.raises(ValueError, match=message):
        make_context(dense).run(entries)


def test_a_vocabulary_cannot_make_a_context(dense):
    with pytest.raises(ValueError, match="weights"):
        _native.Context(_native.Model(bytes(dense), vocabulary_only=True), _native.ContextParameters())


def test_a_full_cache_is_an_outcome_and_changes_nothing(dense):
    context = make_context(dense)
    assert context.run([(0, [5] * 250, 0)])[0] == "done"
    assert context.run([(1, [5] * 10, 0)])[0] == "full"
    assert context.run([(1, [5] * 6, 0)])[0] == "done"


def test_state_that_is_truncated_altered_or_foreign_is_refused(dense, hybrid):
    context, other = make_context(dense), make_context(hybrid)
    for each in (context, other):
        each.run([(0, [5, 6, 7], 0)])
    state = bytes(context.save(0))
    flipped = bytes([*state[:99], state[99] ^ 1, *state[100:]])
    for bad in (b"", state[:-1], state + b"\0", flipped, other.save(0), context.checkpoint(0)):
        with pytest.raises(_native.NativeError, match="damaged"):
            context.restore(1, bad)
    context.restore(1, state)


def test_a_second_thread_is_refused_while_the_gil_is_released(smollm):
    context = make_context(smollm)
    refusals = []

    def decode():
        while not refusals:
            with suppress(RuntimeError):
                context.run([(0, [5] * 16, 0)])
                context.rewind(0, 0)

    thread = threading.Thread(target=decode)
    thread.start()
    while not refusals:
        try:
            context.rewind(1, 0)
        except RuntimeError as error:
            refusals.append(str(error))
    thread.join()
    assert refusals == ["this context is in use by another thread"]


def test_an_interrupted_run_leaves_the_sequence_as_it_was(dense):
    context = make_context(dense)
    context.run([(0, [5, 6, 7], 0)])
    state = bytes(context.save(0))
    context.set_interrupted(True)
    assert context.run([(0, [8] * 100, 0)]) == ("interrupted", [])
    assert bytes(context.save(0)) == state
    assert not [
        line
        for level, line in _native.drain_log()
        if "abort" in line or ("graph" in line and level == "error")
    ]


@pytest.mark.parametrize(
    ("kind", "mtp"), [("dense", False), ("sliding_window", False), ("hybrid", False), ("hybrid", True)]
)
def test_random_calls_in_any_order_never_abort(request, kind, mtp):
    rng = random.Random(0)
    context = make_context(request.getfixturevalue(kind), mtp=mtp, sequences=3, batch_size=64)
    blobs, succeeded = [b""], set()

    def sequence():
        return rng.randint(-1, 3) if rng.random() < 0.05 else rng.randrange(3)

    def entry():
        return sequence(), rng.choices(range(300), k=rng.choice([1, 2, 4, 30])), rng.randint(0, 4)

    def sampling():
        values = [0, 0.5, 1, 1e-30, 1e30, -1, math.inf, math.nan]
        names = rng.sample(["temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty"], 2)
        bias = [(rng.randrange(300), rng.choice([*values, -math.inf]))]
        return _native.SamplerParameters(
            top_k=rng.choice([0, 1, 40, 2**31 - 1]),
            penalty_window=8,
            logit_bias=bias,
            logprobs=2,
            **{name: rng.choice(values) for name in names},
        )

    calls = {
        "run": lambda: context.run([entry() for _ in range(rng.randint(1, 2))]),
        "start_sampling": lambda: context.start_sampling(sequence(), sampling(), [5], 0),
        "commit": lambda: context.commit(rng.choices(range(4), k=rng.randint(1, 2))),
        "rewind": lambda: context.rewind(
            sequence(), rng.choice([0, 1, 2, 4, 30]), rng.choice([None, *blobs[-6:]])
        ),
        "copy": lambda: context.copy(sequence(), sequence()),
        "segment": lambda: blobs.append(context.save(sequence(), *sorted(rng.sample([-1, 0, 1, 4, 30], 2)))),
        "save": lambda: blobs.append(rng.choice([context.save, context.checkpoint])(sequence())),
        "restore": lambda: context.restore(sequence(), rng.choice(blobs[-6:]), rng.choice([0, 0, -1, 1, 4])),
        "draft": lambda: context.draft([(sequence(), 5, rng.randint(0, 4))]),
    }
    for name in rng.choices(list(calls), weights=[5, 2, 2, 1, 1, 1, 1, 1, 1], k=5000):
        with suppress(ValueError, _native.NativeError):
            calls[name]()
            succeeded.add(name)
    assert succeeded >= calls.keys() - {"draft", "segment"}


@pytest.mark.parametrize("pre_tokenizer", ["gpt-4o", "tekken", "deepseek-v3"])
def test_a_very_long_match_does_not_overflow_a_regex_pre_tokenizer(tmp_path, pre_tokenizer):
    path = tiny.write_dense(tmp_path / "regex.gguf", metadata={"tokenizer.ggml.pre": pre_tokenizer})
    vocabulary = _native.Model(bytes(path), vocabulary_only=True)
    for unit in ("x", " ", "─-", " \u00a0", "/\n", "é"):
        assert (
            vocabulary.detokenize(vocabulary.tokenize(unit * 40_000, special=True), special=True)
            == unit * 40_000
        )
    for length in range(4084, 4099):
        assert vocabulary.tokenize("-" * length + "<|im_end|>-", special=True)[-2] == 2


@pytest.mark.parametrize(("kind", "mtp"), [("sliding_window", False), ("hybrid", False), ("hybrid", True)])
def test_logits_equal_a_fresh_runs_after_any_mix_of_drafts_chunks_and_copies(request, kind, mtp):
    """Drafts of unequal lengths beside prompt chunks are what llama.cpp alone rolls back wrongly."""
    rng, path = random.Random(0), request.getfixturevalue(kind)
    exact = {"key_type": "f32", "value_type": "f32", "cache_size": 1024}
    context, reference = make_context(path, mtp=mtp, sequences=5, **exact), make_context(path, **exact)
    held, checkpoints = [[] for _ in range(5)], [{} for _ in range(5)]
    for each, sequence in [(reference, 0), *((context, sequence) for sequence in range(5))]:
        each.start_sampling(sequence, _native.SamplerParameters(logprobs=0), [], 0)

    def step():
        lengths = {
            sequence: rng.choice([1, 2, 3, 4, 9]) for sequence in rng.sample(range(5), rng.randint(1, 5))
        }
        entries = [
            (sequence, rng.choices(range(800, 1700), k=n), n if n <= 4 else 1)
            for sequence, n in lengths.items()
        ]
        _, results = context.run(entries)
        context.commit(dropped := [rng.randrange(samples) for _, _, samples in entries])
        for (sequence, tokens, samples), result, count in zip(entries, results, dropped, strict=True):
            reference.rewind(0, 0)
            ((expected,),) = reference.run([(0, held[sequence] + tokens[: len(tokens) - samples + 1], 1)])[1]
            assert result[0][1] == pytest.approx(expected[1], abs=2e-3)
            held[sequence] += tokens[: len(tokens) - count]

    for action in rng.choices(
        ["step", "checkpoint", "rewind", "copy", "restore"], weights=[5, 1, 1, 1, 1], k=400
    ):
        one, other = rng.sample(range(5), 2)
        if action == "step":
            step()
        elif action == "checkpoint" and held[one]:
            checkpoints[one][len(held[one])] = context.checkpoint(one)
        elif action == "rewind":
            length = rng.choice([0, *checkpoints[one]])
            context.rewind(one, length, checkpoints[one].get(length))
            del held[one][length:]
            checkpoints[one] = {at: state for at, state in checkpoints[one].items() if at <= length}
        elif action in ("copy", "restore") and held[one]:
            context.copy(one, other) if action == "copy" else context.restore(other, context.save(one))
            held[other], checkpoints[other] = held[one].copy(), checkpoints[one].copy()


def test_a_segment_is_refused_unless_it_goes_on_from_what_the_sequence_keeps(dense):
    context = make_context(dense)
    context.run([(0, range(20), 0)])
    whole, first, second = (bytes(context.save(0, *ends)) for ends in [(0, 20), (0, 10), (10, 20)])
    for keep in (0, 9):
        context.restore(1, first)
        with pytest.raises(_native.NativeError, match=f"does not go on from token {keep}"):
            context.restore(1, second, keep)
        with pytest.raises(ValueError, match="empty"):
            context.save(1)
    context.restore(1, first)
    context.restore(1, second, 10)
    context.restore(0, context.save(1))
    assert bytes(context.save(0)) == whole


def test_a_step_cannot_hold_the_idle_sequences_as_well(dense):
    context = make_context(dense, idle_sequences=2)
    assert context.run([(1, [5], 0), (3, [5], 0)])[0] == "done"
    with pytest.raises(ValueError, match="entries in a step"):
        context.run([(sequence, [5], 0) for sequence in range(3)])
