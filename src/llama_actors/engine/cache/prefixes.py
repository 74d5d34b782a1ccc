"""Gives each request a slot that holds the longest valid prefix of its tokens, wherever that was."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, count

from llama_actors.engine.backend import Backend, StateLost
from llama_actors.engine.cache.disk import SnapshotFile, SnapshotFolder
from llama_actors.engine.cache.shelf import Prefix, Shelf, Snapshot
from llama_actors.engine.cache.slots import Slot, Slots
from llama_actors.engine.protocol import Logged
from llama_actors.engine.tokens import Tokens, common_length, pack

_WORTH_KEEPING_TOKENS = 64
_CHECKPOINTS_PER_SLOT = 4
_RESTORE_ADVANTAGE_ON_CPU = 128
_RESTORE_ADVANTAGE_ON_GPU = 16
"""Restoring a token is at least this many times cheaper than computing it."""


@dataclass(eq=False)
class Claim:
    """A request's hold on the cache."""

    scope: str
    owner: str | None
    tokens: Tokens
    boundaries: set[int]
    slot: Slot | None = None
    fetch: Future[Snapshot | None] | None = None
    most_kept: int | None = None
    """How many of its tokens may outlast it, if its owner has been forgotten."""

    @property
    def index(self) -> int:
        assert self.slot
        return self.slot.index


class PrefixCache:
    def __init__(
        self,
        backend: Backend,
        folder: SnapshotFolder | None,
        wake: Callable[[], None],
        log: Callable[[Logged], None],
    ) -> None:
        self._backend = backend
        self._limits = backend.limits
        self._slots = Slots(self._limits.slots, self._limits.cache_size)
        self._ram = Shelf[Snapshot]()
        self._folder = folder
        self._wake = wake
        self._log = log
        self._uses = count(1)
        self._claims: dict[str | None, set[Claim]] = {}  # By owner, whether seated or not.

    @property
    def free_cells(self) -> int:
        return self._slots.cells - self._slots.used

    @property
    def kv_bytes(self) -> int:
        return self._slots.used * self._limits.bytes_per_token

    @property
    def ram_bytes(self) -> int:
        return self._ram.size + self._checkpoint_bytes()

    @property
    def disk_bytes(self) -> int:
        return self._folder.size if self._folder else 0

    def reclaimable_cells(self) -> int:
        return self._slots.cells - self._slots.cells_of([slot for slot in self._slots.all if slot.busy])

    def cells_of(self, claims: list[Claim]) -> int:
        return self._slots.cells_of([claim.slot for claim in claims if claim.slot])

    def reusable(self, claim: Claim) -> int:
        return self._best(claim)[1]

    def track(self, claim: Claim) -> None:
        self._claims.setdefault(claim.owner, set()).add(claim)

    def untrack(self, claim: Claim) -> None:
        self._claims[claim.owner].remove(claim)
        if not self._claims[claim.owner]:
            del self._claims[claim.owner]

    def seat(self, claim: Claim) -> bool:
        """Return false while a snapshot is on its way from the disk."""
        if claim.fetch and not claim.fetch.done():
            return False
        source, length = self._best(claim)
        if isinstance(source, SnapshotFile) and self._folder:
            claim.fetch = self._folder.fetch(source, claim.scope, self._wake)
            return False
        self._learn_boundary(claim, length)
        slot = claim.slot = self._vacate(claim, source, length)
        claim.fetch = None
        slot.busy = True
        try:
            self._fill(slot, source, length)
        except StateLost as error:
            self._lose(slot, error)
            if isinstance(source, Snapshot) and source in self._ram:
                self._ram.remove(source)
        slot.scope, slot.owner, slot.wanted_back = claim.scope, claim.owner, False
        self._hold_ram_budget()
        return True

    def release(self, claim: Claim, *, wanted_back: bool = False) -> None:
        if slot := claim.slot:
            slot.busy, slot.wanted_back, slot.last_used = False, wanted_back, next(self._uses)
            if claim.most_kept is not None:
                self._cut_back(slot, claim.most_kept)
        claim.slot = claim.fetch = None

    def next_stop(self, claim: Claim) -> int:
        """Where a chunk of the claim's tokens has to end, for a checkpoint or for good."""
        assert claim.slot
        stops = () if self._limits.rewindable else claim.boundaries
        return min([len(claim.tokens), *(at for at in stops if at > len(claim.slot.tokens))])

    def extend(self, claim: Claim, count: int) -> None:
        """Note that the backend has computed the claim's next tokens."""
        slot = claim.slot
        assert slot
        self._slots.extend(slot, claim.tokens[len(slot.tokens) : len(slot.tokens) + count])
        if not self._limits.rewindable and len(slot.tokens) in claim.boundaries:
            slot.checkpoints[len(slot.tokens)] = self._backend.checkpoint(slot.index)
            if len(slot.checkpoints) > _CHECKPOINTS_PER_SLOT:
                del slot.checkpoints[sorted(slot.checkpoints)[1]]  # The first is the system prompt's.
            self._hold_ram_budget()

    def mark_emptied(self, claim: Claim) -> None:
        assert claim.slot
        self._slots.cut(claim.slot, 0)

    def make_room(self, cells: int) -> bool:
        while self.free_cells < cells and self.evict_one():
            pass
        return self.free_cells >= cells

    def evict_one(self) -> bool:
        idle = [slot for slot in self._slots.all if slot.tokens and not slot.busy]
        if idle:
            slot = min(idle, key=lambda slot: slot.last_used)
            self._shelve(slot)
            self._rewind(slot, 0)
            self._hold_ram_budget()
        return bool(idle)

    def forget(self, owner: str, keep: list[int]) -> None:
        """Slots are cut back to what they share with `keep`. A snapshot cannot be cut, so it goes whole."""
        kept = pack(keep)
        for claim in self._claims.get(owner, ()):
            claim.most_kept = common_length(claim.tokens[: claim.most_kept], kept)
        for slot in self._slots.all:
            if slot.owner == owner and not slot.busy:
                self._cut_back(slot, common_length(slot.tokens, kept))
        self._ram.remove_owner(owner)
        if self._folder:
            self._folder.forget(owner)

    def hibernate(self) -> None:
        """Move all that is worth keeping to the disk, before the context is freed."""
        if self._folder:
            for claim in chain.from_iterable(self._claims.values()):
                self.release(claim)
            self._spill(self._folder)
            for slot in self._slots.all:  # One at a time, so that RAM never holds them all.
                self._shelve(slot)
                self._rewind(slot, 0)
                self._spill(self._folder)

    def _spill(self, folder: SnapshotFolder) -> None:
        for snapshot in self._ram.shrink(0):
            folder.put(self._limits.fingerprint, snapshot, may_wait=True)

    def _best(self, claim: Claim) -> tuple[Prefix | None, int]:
        in_slots = [slot for slot in self._slots.all if slot.scope == claim.scope]
        saved: list[Prefix] = [*self._ram.near(claim.scope, claim.tokens)]
        if claim.fetch and claim.fetch.done():
            saved += filter(None, [claim.fetch.result()])
        elif self._folder:
            saved += self._folder.near(self._limits.fingerprint, claim.scope, claim.tokens)
        room = self.reclaimable_cells() if saved else 0
        advantage = _RESTORE_ADVANTAGE_ON_CPU if self._limits.on_cpu else _RESTORE_ADVANTAGE_ON_GPU

        best: Prefix | None = None
        best_length = 0
        # The claim's own slot wins a tie. A snapshot has to be worth restoring, and has to fit whole.
        in_slots.sort(key=lambda slot: (slot.busy, slot.owner != claim.owner))
        for prefix in [*in_slots, *saved]:
            gain = prefix.usable(claim.tokens, rewindable=self._limits.rewindable) - best_length
            size = 0 if isinstance(prefix, Slot) else len(prefix.tokens)
            cost = 0 if isinstance(best, Snapshot | SnapshotFile) else size // advantage
            if gain > cost and size <= room:
                best, best_length = prefix, best_length + gain
        return best, best_length

    def _learn_boundary(self, claim: Claim, length: int) -> None:
        """Where two prompts have parted, a third may, so a checkpoint there will pay."""
        if not self._limits.rewindable:
            others = [*self._slots.all, *self._ram.near(claim.scope, claim.tokens)]
            common = max(
                (common_length(other.tokens, claim.tokens) for other in others if other.scope == claim.scope),
                default=0,
            )
            if common - length >= _WORTH_KEEPING_TOKENS:
                claim.boundaries.add(min(common, len(claim.tokens) - 1))

    def _vacate(self, claim: Claim, source: Prefix | None, length: int) -> Slot:
        """Choose a slot, and shelve what it holds unless that is of no more use."""
        idle = [slot for slot in self._slots.all if not slot.busy]
        for slot in idle:
            superseded = (
                slot is source and len(slot.tokens) - length < _WORTH_KEEPING_TOKENS and not slot.wanted_back
            )
            if slot.owner == claim.owner and (slot.owner or superseded):
                return slot
        slot = min(idle, key=lambda slot: (bool(slot.tokens), slot.last_used))
        if slot is not source or length < len(slot.tokens) or slot.owner:
            self._shelve(slot)
        return slot

    def _fill(self, slot: Slot, source: Prefix | None, length: int) -> None:
        if isinstance(source, Slot) and source is not slot:
            self._backend.copy(source.index, slot.index)
            self._slots.copy(source, slot)
        elif isinstance(source, Snapshot):
            self._rewind(slot, 0)
            self.make_room(len(source.tokens))
            self._backend.restore(slot.index, source.state)
            self._slots.extend(slot, source.tokens)
            slot.checkpoints = source.checkpoints.copy()
            if source in self._ram:
                self._ram.touch(source)
                if length == len(source.tokens) and not source.owner:  # The slot now holds all of it.
                    self._ram.remove(source)
        self._rewind(slot, length)
        if isinstance(source, Snapshot) and self._limits.rewindable:
            self._deduplicate(slot, source.scope)

    def _deduplicate(self, slot: Slot, scope: str) -> None:
        """A restored copy of a system prompt would take cells, and attention would read every copy."""
        others = [other for other in self._slots.all if other is not slot and other.scope == scope]
        common = {other: common_length(other.tokens, slot.tokens) for other in others}
        if any(common.values()):
            twin = max(common, key=common.__getitem__)
            self._backend.deduplicate(twin.index, slot.index, common[twin])
            self._slots.deduplicate(twin, slot, common[twin])

    def _rewind(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            self._backend.rewind(slot.index, length, slot.checkpoints.get(length))
            self._slots.cut(slot, length)

    def _cut_back(self, slot: Slot, most: int) -> None:
        try:
            self._rewind(slot, slot.nearest_cut(most, self._limits.rewindable))
        except StateLost as error:
            self._lose(slot, error)

    def _lose(self, slot: Slot, error: StateLost) -> None:
        self._slots.cut(slot, 0)
        self._log(Logged("warning", "cached state dropped", {"reason": str(error)}))

    def _shelve(self, slot: Slot) -> None:
        wanted = slot.owner or slot.wanted_back or self._slots.own_cells(slot) >= _WORTH_KEEPING_TOKENS
        if slot.tokens and wanted and (self._limits.ram_cache_bytes or self._folder):
            state = self._backend.save(slot.index)
            self._ram.add(Snapshot(slot.scope, slot.owner, slot.tokens[:], state, slot.checkpoints.copy()))
            self._log(Logged("debug", "prefix evicted", {"tier": "slot", "tokens": len(slot.tokens)}))

    def _hold_ram_budget(self) -> None:
        budget = self._limits.ram_cache_bytes
        while self._checkpoint_bytes() > budget:
            holders = [slot for slot in self._slots.all if slot.checkpoints]
            slot = max(holders, key=lambda slot: (len(slot.checkpoints), -slot.last_used))
            del slot.checkpoints[min(slot.checkpoints)]
        for snapshot in self._ram.shrink(budget - self._checkpoint_bytes()):
            self._log(Logged("debug", "prefix evicted", {"tier": "ram", "tokens": len(snapshot.tokens)}))
            if self._folder:
                self._folder.put(self._limits.fingerprint, snapshot)

    def _checkpoint_bytes(self) -> int:
        return sum(len(state) for slot in self._slots.all for state in slot.checkpoints.values())
