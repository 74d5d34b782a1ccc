"""The context's slots, and how each job gets one with the longest prefix of its tokens in any tier."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, count

from llama_actors.engine.backend import Backend, Blob, StateLost
from llama_actors.engine.cache.disk import SnapshotFile, SnapshotFolder
from llama_actors.engine.cache.index import (
    Prefix,
    Segment,
    Snapshot,
    SnapshotIndex,
    Tokens,
    common_length,
    pack,
)
from llama_actors.engine.protocol import Gauges, Logged

_WORTH_KEEPING_TOKENS = 64
_CHECKPOINTS_PER_SLOT = 4
_RESTORE_ADVANTAGE_ON_CPU = 128
_RESTORE_ADVANTAGE_ON_GPU = 16
"""Restoring a token is at least this many times cheaper than computing it."""


class Slot(Prefix):
    def __init__(self, index: int) -> None:
        self.index = index
        self.scope = ""
        self.owner = None
        self.tokens = pack()
        self.checkpoints: dict[int, Blob] = {}
        self.busy = False
        self.paused = False
        self.last_used = 0


class Slots:
    """Counts the KV cells that the slots use. A cell that several share counts once.

    Slots only ever share their beginnings, so one length for each pair describes all the sharing.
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
        shared = self._shared[source.index].copy()
        shared[source.index] = len(source.tokens)
        self._set_shared(target, shared)

    def _set_shared(self, slot: Slot, lengths: list[int]) -> None:
        self._shared[slot.index] = lengths
        for row, length in zip(self._shared, lengths, strict=True):
            row[slot.index] = length


@dataclass(eq=False)
class Claim:
    """A job's tokens as the cache sees them, and its slot once it has one."""

    scope: str
    owner: str | None
    boundaries: set[int]
    tokens: Tokens = field(default_factory=pack)
    slot: Slot | None = None
    fetch: Future[Snapshot | None] | None = None
    keep: Tokens | None = None
    """If its owner has been forgotten, the only tokens that may outlast it."""

    @property
    def slot_index(self) -> int:
        assert self.slot
        return self.slot.index

    @property
    def computed(self) -> int:
        return len(self.slot.tokens) if self.slot else 0


class PrefixCache:
    """State that leaves a slot goes to RAM, and from there to the disk. Only its decode thread uses it."""

    def __init__(
        self,
        backend: Backend,
        folder: SnapshotFolder | None,
        wake: Callable[[], None],
        log: Callable[[Logged], None],
    ) -> None:
        self._backend = backend
        self._limits = backend.limits
        self.shares = backend.limits.cache.shares
        self._slots = Slots(self._limits.slots + self._limits.idle_slots, self._limits.cache_size)
        self._ram = SnapshotIndex[Snapshot]()
        self._folder = folder
        self._wake = wake
        self._log = log
        self._uses = count(1)
        self._claims: dict[str | None, set[Claim]] = {}  # By owner, whether seated or not.

    @property
    def free_cells(self) -> int:
        return self._slots.cells - self._slots.used

    @property
    def gauges(self) -> Gauges:
        return Gauges(
            kv_bytes=self._slots.used * self._limits.bytes_per_token,
            ram_bytes=self._ram.size + self._checkpoint_bytes(),
            disk_bytes=self._folder.size if self._folder else 0,
        )

    def reclaimable_cells(self) -> int:
        return self._slots.cells - self._slots.cells_of([slot for slot in self._slots.all if slot.busy])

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
        slot = claim.slot = self._choose_slot(claim, source, length)
        claim.fetch = None
        slot.busy = True
        try:
            self._fill(slot, source, length)
        except StateLost as error:
            self._lose(slot, error)
            if isinstance(source, Snapshot):
                self._ram.discard(source)
        slot.scope, slot.owner, slot.paused = claim.scope, claim.owner, False
        self._enforce_ram_budget()
        return True

    def release(self, claim: Claim, *, paused: bool = False) -> None:
        if slot := claim.slot:
            slot.busy, slot.paused, slot.last_used = False, paused, next(self._uses)
            if claim.keep is not None:
                self._cut_back(slot, claim.keep)
        claim.slot = claim.fetch = None

    def next_stop(self, claim: Claim) -> int:
        """Where a chunk of the claim's tokens has to end, either for a checkpoint or because they end."""
        stops = () if self._limits.cache.rewinds else claim.boundaries
        return min([len(claim.tokens), *(at for at in stops if at > claim.computed)])

    def extend(self, claim: Claim, count: int) -> None:
        """Note that the backend has computed the claim's next tokens."""
        slot = claim.slot
        assert slot
        self._slots.extend(slot, claim.tokens[len(slot.tokens) : len(slot.tokens) + count])
        if not self._limits.cache.rewinds and len(slot.tokens) in claim.boundaries:
            slot.checkpoints[len(slot.tokens)] = self._backend.checkpoint(slot.index)
            if len(slot.checkpoints) > _CHECKPOINTS_PER_SLOT:
                # The first is the system prompt's. Those that this prompt names are for its next turn.
                later = sorted(slot.checkpoints)[1:]
                del slot.checkpoints[min(later, key=lambda at: at in claim.boundaries)]
            self._enforce_ram_budget()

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
            self._save_to_ram(slot)
            self._rewind(slot, 0)
            self._enforce_ram_budget()
        return bool(idle)

    def forget(self, owner: str, keep: list[int]) -> None:
        """Slots are cut back to what they share with `keep`. A snapshot cannot be cut, so it goes whole."""
        kept = pack(keep)
        for claim in self._claims.get(owner, ()):
            claim.keep = kept if claim.keep is None else kept[: common_length(kept, claim.keep)]
        for slot in self._slots.all:
            if slot.owner == owner and not slot.busy:
                self._cut_back(slot, kept)
        self._ram.remove_owner(owner)
        if self._folder:
            self._folder.forget(owner)

    def save_to_disk(self) -> None:
        """Before the context is freed. A file holds a shared prefix again, so only the latest may fit."""
        if self._folder:
            for claim in chain.from_iterable(self._claims.values()):
                self.release(claim)
            room = self._folder.budget_bytes
            for snapshot in self._take_latest_first():
                room -= self._folder.put(self._limits.fingerprint, snapshot, may_wait=True, most_bytes=room)

    def _take_latest_first(self) -> Iterator[Snapshot]:
        """One slot at a time, so that RAM never holds them all."""
        for slot in sorted(self._slots.all, key=lambda slot: -slot.last_used):
            if snapshot := self._save_to_ram(slot):
                self._ram.discard(snapshot)
                yield snapshot
            self._rewind(slot, 0)
        yield from reversed(self._ram.shrink(0))

    def _best(self, claim: Claim) -> tuple[Prefix | None, int]:
        in_slots = [slot for slot in self._slots.all if slot.tokens and slot.scope == claim.scope]
        saved: list[Prefix] = [*self._ram.near(claim.scope, claim.tokens)]
        if claim.fetch and claim.fetch.done():
            saved += filter(None, [claim.fetch.result()])
        elif self._folder:
            saved += self._folder.near(self._limits.fingerprint, claim.scope, claim.tokens)
        room = self.reclaimable_cells() if saved or not self.shares else 0
        advantage = _RESTORE_ADVANTAGE_ON_CPU if self._limits.on_cpu else _RESTORE_ADVANTAGE_ON_GPU

        best: Prefix | None = None
        best_length = 0
        # The claim's own slot wins a tie. A snapshot has to be worth restoring, and has to fit whole.
        in_slots.sort(key=lambda slot: (slot.busy, slot.owner != claim.owner))
        for prefix in [*in_slots, *saved]:
            gain = prefix.usable(claim.tokens, rewindable=self._limits.cache.rewinds) - best_length
            size = 0 if isinstance(prefix, Slot) and (self.shares or not prefix.busy) else len(prefix.tokens)
            cost = 0 if isinstance(best, Snapshot | SnapshotFile) else size // advantage
            if gain > cost and size <= room:
                best, best_length = prefix, best_length + gain
        return best, best_length

    def _learn_boundary(self, claim: Claim, length: int) -> None:
        """Plan a checkpoint where this prompt diverges from a cached one, since later ones may too."""
        if not self._limits.cache.rewinds:
            others = [*self._slots.all, *self._ram.near(claim.scope, claim.tokens)]
            common = max(
                (common_length(other.tokens, claim.tokens) for other in others if other.scope == claim.scope),
                default=0,
            )
            if common - length >= _WORTH_KEEPING_TOKENS:
                claim.boundaries.add(min(common, len(claim.tokens) - 1))

    def _choose_slot(self, claim: Claim, source: Prefix | None, length: int) -> Slot:
        """Choose a slot, and save what it holds unless that is of no more use."""
        idle = [slot for slot in self._slots.all if not slot.busy]
        for slot in idle:
            superseded = slot is source and not (_is_worth_keeping(slot.tokens, length) or slot.paused)
            if slot.owner == claim.owner and (slot.owner or superseded):
                return slot
        slot = min(idle, key=lambda slot: (bool(slot.tokens), slot.last_used))
        if slot is not source or length < len(slot.tokens) or slot.owner:
            self._save_to_ram(slot)
        return slot

    def _fill(self, slot: Slot, source: Prefix | None, length: int) -> None:
        if isinstance(source, Slot):
            self._copy(source, slot)
        elif isinstance(source, Snapshot):
            self._restore(slot, source, length)
            self._ram.touch(source)
            if length == len(source.tokens) and not source.owner:  # The slot now holds all of it.
                self._ram.discard(source)
        self._rewind(slot, length)

    def _copy(self, source: Slot, target: Slot) -> None:
        if source is not target and self.shares:
            self._backend.copy(source.index, target.index)
            self._slots.copy(source, target)
        elif source is not target:
            self._restore(target, self._snapshot(source), len(source.tokens))

    def _restore(self, slot: Slot, snapshot: Snapshot, length: int) -> None:
        """Bring back at least `length` tokens. Those that a slot already holds are shared with it."""
        held = 0
        if self._limits.cache.rewinds:
            in_scope = [other for other in self._slots.all if other.scope == snapshot.scope]
            common = {other: common_length(other.tokens, snapshot.tokens) for other in in_scope}
            if held := min(max(common.values(), default=0), length):
                self._copy(max(common, key=common.__getitem__), slot)
        self._rewind(slot, held)
        for segment in snapshot.segments:
            if len(slot.tokens) < min(segment.end, length):
                if not self.make_room(segment.end - segment.start):  # It needs room for all of itself.
                    self._rewind(slot, segment.start)
                self._backend.restore(slot.index, segment.state, len(slot.tokens))
                self._slots.extend(slot, snapshot.tokens[len(slot.tokens) : segment.end])
        slot.checkpoints = snapshot.checkpoints.copy()

    def _snapshot(self, slot: Slot) -> Snapshot:
        """Segments that RAM already has are shared. New ones end where other sequences diverge."""
        segments: list[Segment] = []
        ends = {len(slot.tokens)}
        if self._limits.cache.rewinds:
            common = {
                other: common_length(other.tokens, slot.tokens)
                for other in self._ram.near(slot.scope, slot.tokens)
            }
            usable = [[each for each in other.segments if each.end <= common[other]] for other in common]
            segments = max(usable, key=_end_of, default=[])
            ends |= {max(common.values(), default=0), len(slot.tokens) - self._slots.own_cells(slot)}
        for end in sorted(ends):
            start = _end_of(segments)
            if end - start >= (1 if end == len(slot.tokens) else _WORTH_KEEPING_TOKENS):
                segments.append(Segment(start, end, self._backend.save(slot.index, start, end)))
        return Snapshot(slot.scope, slot.owner, slot.tokens[:], segments, slot.checkpoints.copy())

    def _rewind(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            self._backend.rewind(slot.index, length, slot.checkpoints.get(length))
            self._slots.cut(slot, length)

    def _cut_back(self, slot: Slot, keep: Tokens) -> None:
        try:
            self._rewind(slot, slot.nearest_cut(common_length(slot.tokens, keep), self._limits.cache.rewinds))
        except StateLost as error:
            self._lose(slot, error)

    def _lose(self, slot: Slot, error: StateLost) -> None:
        self._slots.cut(slot, 0)
        self._log(Logged("warning", "cached state dropped", {"reason": str(error)}))

    def _save_to_ram(self, slot: Slot) -> Snapshot | None:
        shared = len(slot.tokens) - self._slots.own_cells(slot)
        wanted = slot.owner or slot.paused or _is_worth_keeping(slot.tokens, shared)
        if not (slot.tokens and wanted and (self._limits.ram_cache_bytes or self._folder)):
            return None
        self._ram.add(snapshot := self._snapshot(slot))
        self._log(Logged("debug", "prefix evicted", {"tier": "slot", "tokens": len(slot.tokens)}))
        return snapshot

    def _enforce_ram_budget(self) -> None:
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


def _is_worth_keeping(tokens: Tokens, start: int) -> bool:
    """Those from `start` on. Even a small image is slow to encode again."""
    return len(tokens) - start >= _WORTH_KEEPING_TOKENS or min(tokens[start:], default=0) < 0


def _end_of(segments: list[Segment]) -> int:
    return segments[-1].end if segments else 0
