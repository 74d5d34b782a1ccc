from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_actors.engine.job import TextAssembler


def assemble(pieces, stops=()):
    assembler, texts = TextAssembler(tuple(stops)), []
    for piece in pieces:
        texts.append(assembler.add(piece))
        if assembler.stop:
            break
    return [*texts, assembler.flush()]


@pytest.mark.parametrize(
    ("pieces", "stop", "expected"),
    [
        ([b"one", b" two", b" three"], "two thr", ["one", " ", "", ""]),
        ([b"the", b" end"], "ending", ["th", "e ", "end"]),
        ([b"a", b"a", b"a", b"b"], "aab", ["", "", "a", "", ""]),
    ],
)
def test_only_what_may_begin_a_stop_is_held_back(pieces, stop, expected):
    assert assemble(pieces, [stop]) == expected


def test_a_byte_that_is_not_utf8_becomes_a_replacement_and_half_a_character_is_dropped():
    assert "".join(assemble([b"a\xff", b"b", "🦙".encode()[:2]])) == "a\ufffdb"


letters = st.text("ab🦙é", min_size=1, max_size=4)


@given(st.text("ab🦙é"), st.lists(letters, max_size=3), st.lists(st.integers(0, 60)))
def test_the_text_does_not_depend_on_how_tokens_split_it(text, stops, cuts):
    data = text.encode()
    edges = [0, *sorted(cuts), len(data) + 60]
    pieces = [data[start:end] for start, end in pairwise(edges)]
    expected = text
    for end in range(len(text) + 1):
        if ending_here := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending_here))]
            break
    assert "".join(assemble(pieces, stops)) == expected
