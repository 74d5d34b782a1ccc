"""One request cannot put unbounded work into a step. These tests count work; they do not time it."""

import sys
from contextlib import contextmanager

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from llama_actors.engine import grammar
from llama_actors.engine.grammar import GrammarCompiler
from llama_actors.engine.job import TextAssembler
from llama_actors.engine.protocol import Submit
from tests.support.bench import Bench
from tests.support.driving import drain, open_tiny
from tests.support.gate import Gate

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextmanager
def counting_calls():
    """Yield a list that gets an item for each call of a function, built-in ones included."""
    calls = []
    sys.setprofile(lambda frame, event, _: event.endswith("call") and calls.append(event))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def compiler_that_counts(tokenized):
    def tokenize(text):
        tokenized.append(text)
        return list(text.encode())

    return GrammarCompiler([*(bytes([byte]) for byte in range(128)), b"<end>"], [], [128], tokenize)


def test_a_character_costs_the_same_whatever_the_number_and_length_of_the_stops():
    def cost(stops):
        assembler = TextAssembler(stops)
        assembler.add(b"a" * 2000)
        with counting_calls() as calls:
            assembler.add(b"a" * 20)
        return len(calls)

    assert cost(tuple("a" * (1023 - number) + "b" for number in range(256))) == cost(("aab",))


@given(st.text("ab🦙é"), st.lists(st.text("ab🦙é\ufffd", min_size=1, max_size=5), max_size=3), st.data())
def test_resuming_holds_back_what_an_unbroken_run_would(text, stops, data):
    pieces = [bytes([byte]) for byte in (text * 3).encode()]
    cut = data.draw(st.integers(0, len(pieces)))
    unbroken, resumed = TextAssembler(tuple(stops)), TextAssembler(tuple(stops))
    unbroken.add(b"".join(pieces[:cut]))
    assume(not unbroken.stop)
    resumed.resume(reversed(pieces[:cut]))
    rest = b"".join(pieces[cut:])
    assert (resumed.add(rest), resumed.flush()) == (unbroken.add(rest), unbroken.flush())


def test_resuming_reads_only_the_end_of_a_long_output():
    bench = Bench()
    with counting_calls() as calls:
        bench.submit(0, [5], max_tokens=4000, generated=(1,) * 3000, stop=("ab",))
    assert len(calls) < 200


def test_a_prompt_is_not_read_until_its_job_is_first_in_line():
    bench = Bench(slots=1)
    unreadable = [None] * 10
    bench.engine.handle([Submit(0, 0, [5], 4), Submit(0, 1, unreadable, 4)])
    bench.step(2)
    assert bench.text(0) == "aa"


def test_prompt_lookup_gives_up_on_matches_that_straddle_tokens():
    bench = Bench(drafter="prompt_lookup", draft_tokens=3, batch_size=4096)
    bench.submit(0, [256] * 3000 + [1] * 7)
    bench.step()
    with counting_calls() as calls:
        bench.step()
    assert (len(calls) < 1000, bench.text(0)[:2]) == (True, "aa")


async def test_a_long_forced_text_comes_a_bounded_piece_at_a_time(dense):
    stops = ["a" * (1023 - number) + "b" for number in range(256)]
    async with open_tiny(dense) as model:
        async with model.stream("go", regex="a{1500}") as stream:
            pieces, _ = await drain(stream)
        held_back = await model.generate("go", regex="a{1500}", stop=stops)
    assert "".join(pieces) == held_back.text == "a" * 1500
    assert max(map(len, pieces)) <= 513


def test_a_forced_text_is_tokenized_once_however_many_masks_it_takes():
    matcher = compiler_that_counts(tokenized := []).compile("start: /a{1000}/")
    matcher.replay(b"a" * 1000)
    assert matcher.finished
    assert sum(map(len, tokenized)) < 3000


def test_the_grammar_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(grammar, "_CACHE_BYTES", 5_000_000)
    compiler = compiler_that_counts(tokenized := [])

    def was_cached(letter):
        tokenized.clear()
        compiler.compile(f"start: /{letter}{{1000}}/")
        return not tokenized

    assert list(map(was_cached, "aabcca")) == [False, True, False, False, True, False]


async def test_a_slow_grammar_does_not_hold_up_another(dense, monkeypatch):
    held, compile_grammar = Gate(0), GrammarCompiler.compile

    def compile_slowly(compiler, text):
        if "slow" in text:
            held()
        return compile_grammar(compiler, text)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    async with open_tiny(dense) as model, model.stream("go", choices=["slow"]) as slow:
        await held.reached()
        assert (await model.generate("go", choices=["fast"])).value == "fast"
        held.open()
        assert (await drain(slow))[1].value == "slow"


def test_a_scope_counts_towards_the_ram_budget():
    bench = Bench(slots=1, ram_cache_bytes=50_000)
    for request in range(40):
        bench.submit(request, [5] * 70, max_tokens=1, scope=f"{request:8000}")
        bench.finish()
    bench.submit(40, [5] * 70, max_tokens=1, scope=f"{20:8000}")
    bench.finish()
    assert sum(bench.batch_rows) == 41 * 70
