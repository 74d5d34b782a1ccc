from hypothesis import given
from hypothesis import strategies as st

from llama_actors.embeddings.dispatcher import Packer, shortest_first


def add(packer, call, texts, follows=None):
    packer.add(call, shortest_first(call, texts), follows)


def owners(packer):
    return ["".join(sorted({row.call for row in batch})) for batch in iter(packer.take, [])]


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=12), max_size=8), st.integers(1, 6))
def test_every_text_goes_once_in_a_batch_that_fits(calls, max_texts):
    packer = Packer(32, max_texts)
    for call, lengths in enumerate(calls):
        add(packer, call, [[0] * length for length in lengths])
    batches = list(iter(packer.take, []))
    taken = sorted((row.call, row.position, len(row.tokens)) for batch in batches for row in batch)
    assert taken == [(call, *text) for call, lengths in enumerate(calls) for text in enumerate(lengths)]
    for batch in batches:
        assert len(batch) <= max_texts
        assert len(batch) == 1 or sum(len(row.tokens) for row in batch) <= 32


def test_short_texts_fill_the_gaps_that_long_ones_leave():
    packer = Packer(10, 8)
    add(packer, "a", [[0] * length for length in (2, 8, 3, 7, 1, 9)])
    assert [[len(row.tokens) for row in batch] for batch in iter(packer.take, [])] == [[9, 1], [8, 2], [7, 3]]


def test_small_and_bulk_calls_take_turns_and_bulk_calls_rotate():
    packer = Packer(10, 8)
    for call in "AB":
        add(packer, call, [[0] * 10] * 2)
    for call in "abcde":
        add(packer, call, [[0] * 5])
    assert owners(packer) == ["ab", "A", "cd", "B", "e", "A", "B"]


def test_a_call_that_follows_another_waits_for_it():
    packer = Packer(10, 8)
    for call, follows in [("A", None), ("B", "A"), ("C", None)]:
        add(packer, call, [[0] * 10] * 2, follows)
    assert owners(packer) == ["A", "C", "A", "B", "C", "B"]
