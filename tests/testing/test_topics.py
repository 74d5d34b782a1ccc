from pathlib import Path

import pytest

from llama_actors import TextOverflow, blocking
from llama_actors.testing import Topics


@pytest.fixture(scope="module")
def pool():
    topics = Topics(["bike Bicycle", "lunch food"])
    with blocking.open_embedder(topics, threads=1) as pool:
        yield pool


@pytest.mark.parametrize(
    ("first", "second", "cosine"),
    [
        ("Where can I leave my BIKE?", "A bicycle goes in the basement.", 1),
        ("bike", "la " * 500 + "bike", 1),
        ("bike", "lunch", 0),
        ("bike", "bikes", 0),
        ("bike", "", 0),
        ("bike", "food by bicycle", 0.5**0.5),
        ("No topic here", "nor 여기", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_texts_are_as_alike_as_their_topics(pool, first, second, cosine):
    vectors = pool.embed([first, second])
    assert vectors[0] @ vectors[1] == pytest.approx(cosine, abs=0.001)


def test_a_long_text_overflows_as_with_a_real_model(pool):
    with pytest.raises(TextOverflow):
        pool.embed("la " * 511)


def test_another_process_can_open_it_with_any_dimensions():
    topics = Topics(["bike"], dimensions=5)
    with blocking.open_embedder(str(topics), isolation="process", threads=1) as pool:
        assert pool.embed("bike") == pytest.approx([0, 0, 0.5**0.5, -(0.5**0.5), 0], abs=0.001)


def test_its_file_goes_with_it():
    path = Path(Topics([], dimensions=2))
    assert not path.parent.exists()


@pytest.mark.parametrize(
    ("topics", "error", "cause"),
    [
        ("bike", TypeError, "such as a list"),
        ([1], TypeError, "a topic"),
        (["e-mail"], ValueError, "letters and digits"),
        ([" "], ValueError, "letters and digits"),
        (["bike", "BIKE"], ValueError, "in two topics"),
        (["a", "b", "c"], ValueError, "room for 2 topics"),
    ],
)
def test_topics_that_could_not_be_told_apart_are_refused(topics, error, cause):
    with pytest.raises(error, match=cause):
        Topics(topics, dimensions=6)
