"""Packs texts into batches, gives those to workers, and narrows a crash down to one text."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from anyio.lowlevel import checkpoint

from llama_actors.actors.tasks import Signal
from llama_actors.engine.protocol import Ping
from llama_actors.errors import ActorCrashed, ActorStopped, LlamaError, afresh, caused_by
from llama_actors.hosting.replicas import Crash, Dispatcher, Replica, Work
from llama_actors.llama.embedder import Embed, Embedded, Shape

_FLOAT_BYTES = 4


class Submission:
    """The texts of one call. It ends once: with every result, with an error, or by being dropped."""

    def __init__(
        self, count: int, width: int, first_index: int, text_errors: dict[int, Exception] | None = None
    ) -> None:
        self.first_index = first_index
        """What its caller calls the first text."""
        self.text_errors = text_errors
        """By index, if a text is to fail alone. Its values then stay zero."""
        self.missing = count - len(text_errors or ())
        self.values = bytearray(count * width * _FLOAT_BYTES)
        self.error: LlamaError | None = None
        self.changed = Signal()
        self.ended = not self.missing

    async def wait(self) -> None:
        if self.ended:
            await checkpoint()
        while not self.ended:
            await self.changed.wait()


class Row(NamedTuple):
    """One text of a call."""

    call: Submission
    position: int
    tokens: list[int]


def shortest_first(call: Submission, texts: Sequence[list[int]]) -> deque[Row]:
    """A text with no tokens was refused, and has no row."""
    rows = (Row(call, position, tokens) for position, tokens in enumerate(texts) if tokens)
    return deque(sorted(rows, key=lambda row: len(row.tokens)))


class Packer:
    """Calls wait in two lanes, which take turns, so that neither holds the other up by more than a batch.

    Small calls, which fit one batch, go in the order that they came and share batches. Bulk calls get
    one batch each in rotation, but for one that follows another: that waits until the other is all taken.
    """

    def __init__(self, batch_size: int, max_texts: int) -> None:
        self._batch_size = batch_size
        self._max_texts = max_texts
        # A plain dict would walk past every call that has left its front.
        self._small = OrderedDict[Submission, deque[Row]]()
        self._bulk = OrderedDict[Submission, deque[Row]]()
        self._follows: dict[Submission, Submission] = {}
        self._small_went_last = False

    def __bool__(self) -> bool:
        return bool(self._small or self._bulk)

    def __len__(self) -> int:
        return sum(len(rows) for lane in (self._small, self._bulk) for rows in lane.values())

    def add(self, call: Submission, rows: deque[Row], follows: Submission | None = None) -> None:
        """`rows` are as `shortest_first` gives them."""
        tokens = accumulate(len(row.tokens) for row in rows)
        is_small = len(rows) == 1 or all(total <= self._batch_size for total in tokens)
        (self._small if is_small else self._bulk)[call] = rows
        if follows is not None and not is_small:
            self._follows[call] = follows

    def drop(self, call: Submission) -> None:
        self._small.pop(call, None)
        self._bulk.pop(call, None)
        self._follows.pop(call, None)

    def take(self) -> list[Row]:
        """The next batch, which is empty if nothing waits. A text longer than a batch goes alone."""
        self._small_went_last = bool(self._small) and not (self._small_went_last and self._bulk)
        lane = self._small if self._small_went_last else self._bulk
        batch: list[Row] = []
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

    def _fill(self, batch: list[Row], rows: deque[Row]) -> None:
        """The longest texts go first, and the shortest fill the gap that they leave."""
        room = self._batch_size - sum(len(row.tokens) for row in batch)
        for end, take in ((-1, rows.pop), (0, rows.popleft)):
            while rows and len(batch) < self._max_texts and (len(rows[end].tokens) <= room or not batch):
                batch.append(take())
                room -= len(batch[-1].tokens)


class Batch(Work):
    strikes_to_run_alone = 1

    def __init__(self, rows: list[Row], suspected_of: Crash | None = None) -> None:
        self.rows = rows
        if suspected_of:
            self.strikes, self.crashes = 1, (suspected_of,)

    def wanted(self) -> list[Row]:
        return [row for row in self.rows if not row.call.ended]


class PoolReplica(Replica[Batch]):
    def __init__(self) -> None:
        super().__init__()
        self.running = self.work  # Nothing waits at a pool's replica.
        self.idle: list[int] = []
        self.busy: dict[int, tuple[Batch, list[int]]] = {}
        """Each busy worker's batch, and the workers that sit idle while it uses their threads."""
        self.may_be_dead = False
        """Another replica has died since this one last answered a ping. They may share a machine."""

    def count_active(self) -> int:
        return sum(len(batch.rows) for batch in self.running)


class PoolDispatcher(Dispatcher[PoolReplica, Batch]):
    """A worker has one batch at a time, so the next is chosen as late as it can be."""

    def __init__(self, replicas: int) -> None:
        super().__init__([PoolReplica() for _ in range(replicas)], "pool")
        self.batches = self.texts = self.tokens = 0
        self._submissions: set[Submission] = set()
        self._retries: list[Batch] = []

    def set_shape(self, shape: Shape, batch_size: int) -> None:
        self.width = shape.width
        self._packer = Packer(batch_size, shape.max_texts)

    @property
    def queued(self) -> int:
        return len(self._packer) + sum(len(batch.wanted()) for batch in self._retries)

    def submit(self, submission: Submission, rows: deque[Row], follows: Submission | None) -> None:
        self.check_usable()
        if rows:
            self._submissions.add(submission)
            self._packer.add(submission, rows, follows)
            self.feed()

    def end(self, submission: Submission, error: LlamaError | None = None) -> None:
        """Drop what it still has queued. A batch that is running runs on."""
        if not submission.ended:
            self._submissions.remove(submission)
            self._packer.drop(submission)
            submission.ended, submission.error = True, error
            submission.changed.notify()

    def receive(self, replica: PoolReplica, event: Embedded) -> None:
        batch, borrowed = replica.busy.pop(event.worker)
        replica.idle += [*borrowed, event.worker]
        replica.work.remove(batch)
        self.drop_suspect(batch)
        size = self.width * _FLOAT_BYTES
        for at, (call, position, tokens) in enumerate(batch.rows):
            call.values[position * size : (position + 1) * size] = event.values[at * size : (at + 1) * size]
            self._settle_text(call)
            self.tokens += len(tokens)
        self.texts += len(batch.rows)
        self.batches += 1
        self.feed()

    def detach(self, replica: PoolReplica, crash: Crash | None) -> None:
        batches = [batch for batch, _ in replica.busy.values()]
        replica.busy.clear()
        replica.work.clear()
        if culprit := self.blame(replica, batches, crash):
            self.drop_suspect(culprit)
            batches = self._narrow_down(culprit)
            self.suspects[:0] = batches
        self._retries[:0] = batches
        for other in self.replicas:  # A batch that went from one dead replica to the next would look guilty.
            other.may_be_dead = other.link is not None
            other.send(Ping())
        self.feed()

    def hear(self, replica: PoolReplica) -> None:
        if replica.may_be_dead:
            replica.may_be_dead = False
            self.feed()

    def stop(self, reason: ActorStopped) -> None:
        super().stop(reason)
        for submission in list(self._submissions):
            self.end(submission, afresh(reason))

    def feed(self) -> None:
        for batch in self._retries.copy():
            batch.rows = batch.wanted()
            if not batch.rows:
                self._retries.remove(batch)
                self.drop_suspect(batch)
        for batch in self._retries.copy():
            if replica := self._choose(batch):
                self._retries.remove(batch)
                self._send(batch, replica)
        while self._packer and (replica := self._choose(None)):
            self._send(Batch(self._packer.take()), replica)

    def _choose(self, batch: Batch | None) -> PoolReplica | None:
        """The least busy replica comes first, since a replica's workers share its memory bus."""
        able = [replica for replica in self.open_to(batch) if replica.idle and not replica.may_be_dead]
        return min(able, key=lambda replica: len(replica.work), default=None)

    def _send(self, batch: Batch, replica: PoolReplica) -> None:
        worker, borrowed = replica.idle.pop(), list[int]()
        if not (replica.work or self._retries or self._packer):  # It is all the work that there is.
            borrowed, replica.idle = replica.idle, []
        replica.busy[worker] = batch, borrowed
        replica.work.add(batch)
        replica.send(Embed(worker, [row.tokens for row in batch.rows], alone=bool(borrowed)))

    def _narrow_down(self, culprit: Batch) -> list[Batch]:
        """Fail its one text, or return its halves to try. The search costs no restarts, since it ends."""
        first, last, rows = culprit.crashes[0], culprit.crashes[-1], culprit.rows
        last.refund()
        if middle := len(rows) // 2:
            return [Batch(rows[:middle], first), Batch(rows[middle:], first)]
        first.refund()
        [(call, position, _)] = rows
        index = call.first_index + position
        error = caused_by(
            last.error, ActorCrashed(f"text {index} crashes the worker, even alone: {last.error}")
        )
        if call.text_errors is None:
            self.end(call, error)
        else:
            call.text_errors[index] = error
            self._settle_text(call)
        return []

    def _settle_text(self, call: Submission) -> None:
        call.missing -= 1
        if not call.missing:
            self.end(call)
