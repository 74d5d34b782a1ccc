"""Decides which texts share a batch, and whose turn it is. No I/O, and no clock."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

Owner = TypeVar("Owner")


class Row(NamedTuple, Generic[Owner]):
    """One text of a call."""

    call: Owner
    position: int
    tokens: list[int]


def shortest_first(call: Owner, texts: Sequence[list[int]]) -> deque[Row[Owner]]:
    rows = (Row(call, position, tokens) for position, tokens in enumerate(texts))
    return deque(sorted(rows, key=lambda row: len(row.tokens)))


class Packer(Generic[Owner]):
    """Calls wait in two lanes, which take turns, so that neither holds the other up by more than a batch.

    Small calls, which fit one batch, go in the order that they came and share batches. Bulk calls get
    one batch each in rotation, but for one that follows another: that waits until the other is all taken.
    """

    def __init__(self, batch_size: int, max_texts: int) -> None:
        self._batch_size = batch_size
        self._max_texts = max_texts
        # A plain dict would walk past every call that has left its front.
        self._small = OrderedDict[Owner, deque[Row[Owner]]]()
        self._bulk = OrderedDict[Owner, deque[Row[Owner]]]()
        self._follows: dict[Owner, Owner] = {}
        self._small_went_last = False

    def __bool__(self) -> bool:
        return bool(self._small or self._bulk)

    def __len__(self) -> int:
        return sum(len(rows) for lane in (self._small, self._bulk) for rows in lane.values())

    def add(self, call: Owner, rows: deque[Row[Owner]], follows: Owner | None = None) -> None:
        """`rows` are as `shortest_first` gives them."""
        tokens = accumulate(len(row.tokens) for row in rows)
        is_small = len(rows) == 1 or all(total <= self._batch_size for total in tokens)
        (self._small if is_small else self._bulk)[call] = rows
        if follows is not None and not is_small:
            self._follows[call] = follows

    def drop(self, call: Owner) -> None:
        self._small.pop(call, None)
        self._bulk.pop(call, None)
        self._follows.pop(call, None)

    def take(self) -> list[Row[Owner]]:
        """The next batch, which is empty if nothing waits. A text longer than a batch goes alone."""
        self._small_went_last = bool(self._small) and not (self._small_went_last and self._bulk)
        lane = self._small if self._small_went_last else self._bulk
        batch: list[Row[Owner]] = []
        while lane:
            call = next(each for each in lane if self._follows.get(each) not in lane)
            its_turn = not batch  # Filling the gap that another left is not a turn.
            self._fill(batch, lane[call])
            if lane[call]:
                if its_turn and lane is self._bulk:
                    lane.move_to_end(call)
                break
            self.drop(call)
        return batch

    def _fill(self, batch: list[Row[Owner]], rows: deque[Row[Owner]]) -> None:
        """The longest texts go first, and the shortest fill the gap that they leave."""
        room = self._batch_size - sum(len(row.tokens) for row in batch)
        for end, take in ((-1, rows.pop), (0, rows.popleft)):
            while rows and len(batch) < self._max_texts and (len(rows[end].tokens) <= room or not batch):
                batch.append(take())
                room -= len(batch[-1].tokens)
