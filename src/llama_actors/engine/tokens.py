"""Token sequences, as arrays: a ninth of a list's memory, and compared at C speed."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

Tokens: TypeAlias = "array[int]"


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


def common_length(a: Tokens, b: Tokens) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
