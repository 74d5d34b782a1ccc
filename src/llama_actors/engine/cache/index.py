"""Prefixes of tokens, and an index of saved ones that finds the longest match and the least used."""

from array import array
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from llama_actors.engine.backend import Blob

_NEIGHBOURS = 8
_BOOKKEEPING_BYTES = 1024
"""About what a snapshot's objects and its entries in an index take."""

Tokens: TypeAlias = "array[int]"
"""An array takes a ninth of a list's memory, and is compared at C speed."""


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


def common_length(a: Tokens, b: Tokens) -> int:
    """It never ends part of the way through an image's tile, whose rows are negative tokens.

    State cannot be cut there, and one token has too few bits to show that two images are the same.
    """
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    if min([0, *a[low : low + 1], *b[low : low + 1]]) < 0:
        while low and a[low - 1] < 0:
            low -= 1
    return low


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """The saved state of the tokens from `start` to `end`. Snapshots that agree up to `end` can share it."""

    start: int
    end: int
    state: Blob


class Prefix:
    """Tokens whose state is held somewhere."""

    scope: str
    owner: str | None
    tokens: Tokens
    checkpoints: Collection[int]
    segments: Sequence[Segment] = ()
    """Its state, if that is in RAM."""
    size: int
    """In bytes, without its segments. Only saved state has one."""

    def usable(self, wanted: Tokens, *, rewindable: bool) -> int:
        """How many of `wanted` this can supply. The last never counts: decoding it gives the logits."""
        return self.nearest_cut(min(common_length(self.tokens, wanted), len(wanted) - 1), rewindable)

    def nearest_cut(self, length: int, rewindable: bool) -> int:
        """The greatest length, up to this one, that the state can be cut back to."""
        if rewindable or length >= len(self.tokens):
            return min(length, len(self.tokens))
        return max((at for at in self.checkpoints if at <= length), default=0)


class Snapshot(Prefix):
    def __init__(
        self,
        scope: str,
        owner: str | None,
        tokens: Tokens,
        segments: list[Segment],
        checkpoints: dict[int, Blob],
    ) -> None:
        self.scope, self.owner, self.tokens, self.segments = scope, owner, tokens, segments
        self.checkpoints: dict[int, Blob] = checkpoints
        held = sum(map(len, [*checkpoints.values(), scope.encode()])) + len(tokens) * tokens.itemsize
        self.size = held + _BOOKKEEPING_BYTES


Item = TypeVar("Item", bound=Prefix)


class SnapshotIndex(Generic[Item]):
    def __init__(self) -> None:
        self.size = 0
        self._sorted: list[Item] = []
        self._by_use: OrderedDict[Item, None] = OrderedDict()  # The least recently used is first.
        self._by_owner: dict[str, Item] = {}
        self._holders = Counter[Segment]()

    def __contains__(self, item: Item) -> bool:
        return item in self._by_use

    def add(self, item: Item) -> list[Item]:
        """Return what the item replaces: its owner's earlier state."""
        replaced = self.remove_owner(item.owner) if item.owner else []
        insort(self._sorted, item, key=_key)
        self._by_use[item] = None
        if item.owner:
            self._by_owner[item.owner] = item
        self.size += item.size + sum(len(each.state) for each in item.segments if each not in self._holders)
        self._holders.update(item.segments)
        return replaced

    def discard(self, item: Item) -> None:
        if item not in self:
            return
        del self._sorted[bisect_left(self._sorted, _key(item), key=_key)]
        del self._by_use[item]
        if item.owner:
            del self._by_owner[item.owner]
        self.size -= item.size
        for segment in item.segments:
            self._holders[segment] -= 1
            if not self._holders[segment]:
                del self._holders[segment]
                self.size -= len(segment.state)

    def remove_owner(self, owner: str) -> list[Item]:
        if (item := self._by_owner.get(owner)) is None:
            return []
        self.discard(item)
        return [item]

    def shrink(self, size: int) -> list[Item]:
        removed = []
        while self._by_use and self.size > size:
            removed.append(next(iter(self._by_use)))
            self.discard(removed[-1])
        return removed

    def touch(self, item: Item) -> None:
        if item in self:
            self._by_use.move_to_end(item)

    def near(self, scope: str, tokens: Tokens) -> list[Item]:
        """In sorted order the longest common prefix is adjacent, and the best checkpoint is nearby."""
        place = bisect_left(self._sorted, (scope, tokens, 0), key=_key)
        around = self._sorted[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        return [item for item in around if item.scope == scope]


def _key(item: Prefix) -> tuple[str, Tokens, int]:
    return item.scope, item.tokens, id(item)
