"""Sizes steps from the measured time of earlier ones."""

TILE_ROWS = 64
"""llama.cpp's CPU attention works on tiles of this many rows, and is slower below one."""
_BLOCK_ROWS = 4
"""Its matrix products work on blocks of this many, and read the weights again for any left over."""
_FEWEST_PROMPT_ROWS = 16
_STRETCH_ALONE = 3
_STRETCH_BESIDE_STREAMS = 1.25
"""How many times its budget a step may take for the sake of a whole tile."""


class Pacer:
    """Keeps a step that holds prompt tokens near a time budget.

    The budget bounds both how long a running stream stalls and how long a newcomer waits.
    """

    def __init__(self, budget_seconds: float, batch_size: int) -> None:
        self._budget_seconds = budget_seconds
        self._batch_size = batch_size
        self._row_seconds = budget_seconds / TILE_ROWS if budget_seconds < float("inf") else 0

    def rows(self, streams: int, *, holds_up_streams: bool) -> int:
        """How many tokens the next step may hold, `streams` of them being running streams'."""
        affordable = min(self._budget_seconds / max(self._row_seconds, 1e-9), 2 * self._batch_size)
        stretch = _STRETCH_BESIDE_STREAMS if holds_up_streams else _STRETCH_ALONE
        if affordable * stretch >= TILE_ROWS:
            rows = max(int(affordable) // TILE_ROWS, 1) * TILE_ROWS
        else:  # The time measured may be that of tiles, and rows without one cost up to twice as much.
            rows = min(int(affordable), TILE_ROWS // 2) // _BLOCK_ROWS * _BLOCK_ROWS
        return min(max(rows, streams + _FEWEST_PROMPT_ROWS), self._batch_size)

    def record(self, rows: int, prompt_rows: int, seconds: float) -> None:
        # A smaller step is mostly fixed cost, and would make rows look dearer than they are.
        if prompt_rows >= _FEWEST_PROMPT_ROWS:
            self._row_seconds += (seconds / rows - self._row_seconds) / 2
