"""What the context's sequences hold, and how many KV cells that takes."""

from llama_actors.engine.backend import Blob
from llama_actors.engine.cache.shelf import Prefix
from llama_actors.engine.tokens import Tokens, pack


class Slot(Prefix):
    def __init__(self, index: int) -> None:
        self.index = index
        self.scope = ""
        self.owner = None
        self.tokens = pack()
        self.checkpoints: dict[int, Blob] = {}
        self.busy = False
        self.wanted_back = False
        self.last_used = 0


class Slots:
    """A cell that several slots share counts once.

    Slots only ever share their beginnings, so the length that each pair shares says it all.
    """

    def __init__(self, count: int, cells: int) -> None:
        self.all = [Slot(index) for index in range(count)]
        self.cells = cells
        self.used = 0
        self._shared = [[0] * count for _ in range(count)]

    def own_cells(self, slot: Slot) -> int:
        return len(slot.tokens) - max(self._shared[slot.index])

    def cells_of(self, slots: list[Slot]) -> int:
        return sum(
            len(slot.tokens)
            - max((self._shared[slot.index][other.index] for other in slots[:place]), default=0)
            for place, slot in enumerate(slots)
        )

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        slot.tokens += tokens
        self.used += len(tokens)

    def cut(self, slot: Slot, length: int) -> None:
        self.used -= min(self.own_cells(slot), len(slot.tokens) - length)
        del slot.tokens[length:]
        slot.checkpoints = {at: state for at, state in slot.checkpoints.items() if at <= length}
        self._set_shared(slot, [min(shared, length) for shared in self._shared[slot.index]])

    def copy(self, source: Slot, target: Slot) -> None:
        self.cut(target, 0)
        target.tokens, target.checkpoints = source.tokens[:], source.checkpoints.copy()
        self._share(source, target, len(source.tokens))

    def deduplicate(self, source: Slot, target: Slot, length: int) -> None:
        """The target shares nothing yet."""
        self.used -= length
        self._share(source, target, length)

    def _share(self, source: Slot, target: Slot, length: int) -> None:
        shared = [min(other, length) for other in self._shared[source.index]]
        shared[source.index] = length
        self._set_shared(target, shared)

    def _set_shared(self, slot: Slot, lengths: list[int]) -> None:
        self._shared[slot.index] = lengths
        for row, length in zip(self._shared, lengths, strict=True):
            row[slot.index] = length
