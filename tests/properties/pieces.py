"""Ways to cut a text or a run of bytes."""

from itertools import pairwise
from typing import AnyStr

from hypothesis import strategies as st


def splits(whole: AnyStr) -> st.SearchStrategy[list[AnyStr]]:
    """Pieces that join to the whole. Some may be empty."""
    cuts = st.lists(st.integers(0, len(whole)), max_size=8).map(sorted)
    return cuts.map(lambda cuts: [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])])


def singly(whole: AnyStr) -> list[AnyStr]:
    return [whole[at : at + 1] for at in range(len(whole))]
