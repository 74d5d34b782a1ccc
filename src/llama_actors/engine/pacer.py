"""Learns what a step costs, and chooses how many prompt tokens the next one reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llama_actors.engine.protocol import Limits

_FEWEST_ROWS_ON_CPU = 16
_FEWEST_ROWS_ON_GPU = 32
"""For fewer, llama.cpp sends the GPU none of the weights that are on the CPU, and costs are different."""
_BLOCK_ROWS = 4
"""llama.cpp's matrix products work on blocks of this many, and read the weights again for any left over."""
_FIXED_COSTS_BESIDE_STREAMS = 2
_FIXED_COSTS_ALONE = 12
"""Whatever the budget, a step may take this many times its fixed cost. Less would mostly repeat that cost."""
_SHARE_OF_QUIET_TIME = 1 / 4
"""How much of the work done since the last command may be lost by giving way to the next."""

_USUAL_FIXED_ROWS_ON_CPU, _USUAL_FIXED_ROWS_ON_GPU = 4, 128
_USUAL_CELLS_PER_ROW = 8192
_NOISE = 0.15
"""How far a step's time usually is from the best prediction, as the logarithm of their ratio."""


@dataclass(slots=True)
class CostModel:
    """A step takes a fixed time, a time for each row, and a time for each cell that a row attends to.

    The proportions of the three belong to the machine and the model. Their scale drifts with the load.
    """

    fixed_rows: int
    """So many rows cost as much as the fixed part."""
    cells_per_row: int
    """And so many cells as much as a row."""
    error: float
    """How badly it has predicted so far."""
    row_seconds: float = 0

    @property
    def fixed_seconds(self) -> float:
        return self.fixed_rows * self.row_seconds

    def rows_within(self, seconds: float, depth: int) -> int:
        """Each row attends to `depth` cells, and to the rows before it."""
        spare = max(seconds / self.row_seconds - self.fixed_rows, 0)
        first_row = 1 + depth / self.cells_per_row
        return int(2 * spare / (first_row + math.sqrt(first_row**2 + 2 * spare / self.cells_per_row)))

    def learn(self, rows: int, cells: int, seconds: float) -> None:
        measured = max(seconds, 1e-6) / (self.fixed_rows + rows + cells / self.cells_per_row)
        ratio = measured / (self.row_seconds or measured)
        # As under Student's t, in which one freak step counts for little.
        self.error += 2 * math.log1p((math.log(ratio) / _NOISE) ** 2 / 2)
        self.row_seconds = measured / ratio ** (2 / 3)


def _candidates(usual_fixed_rows: int) -> list[CostModel]:
    """Proportions for anything from a slow CPU to a partly offloaded GPU. Unusual ones need more evidence."""
    return [
        CostModel(fixed, cells, _doubt(fixed / usual_fixed_rows) + _doubt(cells / _USUAL_CELLS_PER_ROW))
        for fixed in (2**power for power in range(13))
        for cells in (2**power for power in range(10, 18))
    ]


def _doubt(times_usual: float) -> float:
    return math.log(times_usual) ** 2 / 2


class Pace(NamedTuple):
    rows: int
    """For prompts."""
    gives_way: bool = False
    """The step is longer than the budget allows, so any command should interrupt it."""


class Pacer:
    """The budget bounds both how long a running stream stalls and how long a newcomer waits."""

    def __init__(self, budget_seconds: float, limits: Limits) -> None:
        self._budget_seconds = budget_seconds
        self._batch_size = limits.batch_size
        self._can_interrupt = limits.on_cpu and limits.cache.rewinds
        self._fewest_rows = _FEWEST_ROWS_ON_CPU if limits.on_cpu else _FEWEST_ROWS_ON_GPU
        self._most_rows_tried = self._fewest_rows
        self._models = _candidates(_USUAL_FIXED_ROWS_ON_CPU if limits.on_cpu else _USUAL_FIXED_ROWS_ON_GPU)
        self._best: CostModel | None = None
        self._quiet_seconds = 0.0

    def pace(self, streams: int, depth: int, *, interruptible: bool = True) -> Pace:
        """For a step with so many running streams, and a prompt of which `depth` tokens have been read."""
        if self._budget_seconds == math.inf:
            return Pace(self._batch_size - streams)
        if self._best is None:
            return Pace(self._beside(streams, self._batch_size))
        least_seconds = self._best.fixed_seconds * (
            _FIXED_COSTS_BESIDE_STREAMS if streams else _FIXED_COSTS_ALONE
        )
        rows = self._beside(streams, self._best.rows_within(max(self._budget_seconds, least_seconds), depth))
        if streams or not (interruptible and self._can_interrupt):
            return Pace(rows)
        more = self._beside(
            streams, self._best.rows_within(self._quiet_seconds * _SHARE_OF_QUIET_TIME, depth)
        )
        return Pace(max(rows, more), gives_way=more > rows)

    def record(self, rows: int, prompt_rows: int, cells: int, seconds: float) -> None:
        self._quiet_seconds += seconds
        if prompt_rows >= self._fewest_rows:
            for model in self._models:
                model.learn(rows, cells, seconds)
            self._best = min(self._models, key=lambda model: model.error)
            self._most_rows_tried = max(self._most_rows_tried, rows)

    def note_disturbance(self) -> None:
        self._quiet_seconds = 0

    def _beside(self, streams: int, affordable_rows: int) -> int:
        """The rows left for prompts. Steps grow by doubling, so that a wrong guess costs little."""
        rows = min(affordable_rows, 2 * self._most_rows_tried) // _BLOCK_ROWS * _BLOCK_ROWS
        return min(max(rows - streams, self._fewest_rows), self._batch_size - streams)
