"""Bar charts, side by side, as plain SVG."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from benchmarks.results import Result, number

_COLUMNS = 2
_PANEL_WIDTH = 440
_LABEL_WIDTH = 210
_LONG_LABEL = 32
_LONGEST_BAR = 180
_ROW_HEIGHT = 20
_HEAD_HEIGHT = 54
_SUBJECT_COLOUR, _RIVAL_COLOUR = "#1f6feb", "#afb8c1"


@dataclass(frozen=True)
class Panel:
    title: str
    figure: str
    result: Result


def draw(panels: Sequence[Panel]) -> str:
    shapes, top = [], 0
    for first in range(0, len(panels), _COLUMNS):
        row = panels[first : first + _COLUMNS]
        for column, panel in enumerate(row):
            shapes += [f'<g transform="translate({column * _PANEL_WIDTH} {top})">', *_shapes(panel), "</g>"]
        top += _HEAD_HEIGHT + _ROW_HEIGHT * max(len(panel.result.runs) for panel in row)
    size = f'width="{_COLUMNS * _PANEL_WIDTH}" height="{top + _ROW_HEIGHT}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _shapes(panel: Panel) -> Iterator[str]:
    result = panel.result
    values = result.typical(panel.figure)
    better = "more" if "/s" in panel.figure else "less"
    yield f'<text x="16" y="28" font-size="14" font-weight="bold">{escape(panel.title)}</text>'
    yield f'<text x="16" y="45" fill="#57606a">{escape(panel.figure)} ({better} is better)</text>'
    for place, (name, value) in enumerate(values.items()):
        top = _HEAD_HEIGHT + place * _ROW_HEIGHT
        width = max(round(_LONGEST_BAR * value / max(values.values())), 1)
        colour = _SUBJECT_COLOUR if name.startswith(result.subject) else _RIVAL_COLOUR
        small = ' font-size="10"' if len(name) > _LONG_LABEL else ""
        yield f'<text x="{_LABEL_WIDTH - 6}" y="{top + 12}" text-anchor="end"{small}>{escape(name)}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{width}" height="15" fill="{colour}"/>'
        yield f'<text x="{_LABEL_WIDTH + width + 5}" y="{top + 12}">{number(value)}</text>'
