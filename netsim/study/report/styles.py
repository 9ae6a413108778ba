"""Each arm's colour, and which arms and points share a panel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netsim.study.report.comparison import Comparison, Row

# Okabe and Ito's palette for colour-blind readers, with a wine red for its yellow, which is too pale for a line.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#000000", "#882255")
MOST_SERIES = 24
MOST_PANELS = 6

_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (4, 1.2, 1, 1.2)), (0, (8, 2)))
_MARKERS = "os^DvPXp"


@dataclass(frozen=True)
class Style:
    colour: str
    dash: Any = "-"
    marker: str = ""
    hollow: bool = False

    @classmethod
    def numbered(cls, number: int) -> Style:
        turn, place = divmod(number, len(COLOURS))
        return cls(COLOURS[place], _DASHES[turn % len(_DASHES)], _MARKERS[(place + turn) % len(_MARKERS)])


@dataclass(frozen=True)
class Series:
    row: Row
    label: str
    style: Style


def arm_styles(comparison: Comparison) -> dict[str, Style]:
    """By label. Across folders an arm keeps its colour and changes its line, unless there is only one arm."""
    arms = {arm: number for number, arm in enumerate(dict.fromkeys(row.arm for row in comparison.rows))}
    if len(arms) == 1:
        return {label: Style.numbered(number) for number, label in enumerate(comparison.labels)}
    styles, uses = {}, Counter[int]()
    for label, number in {row.label: arms[row.arm] % len(COLOURS) for row in comparison.rows}.items():
        styles[label] = Style.numbered(number + uses[number] * len(COLOURS))
        uses[number] += 1
    return styles


def evenly[T](items: Sequence[T], most: int) -> list[T]:
    """With the first and the last."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


class Panels:
    """A panel of arms for each of a few points; or, for a sweep of one arm, one panel of a few points.

    The arms of a run that is reported beside a sweep are in every panel.
    """

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self._styles = comparison, arm_styles(comparison)
        swept: dict[str, list[Row]] = {}
        for row in comparison.rows:
            swept.setdefault(row.where, []).append(row)
        unswept = swept.pop("", [])
        points = {where: unswept + rows for where, rows in swept.items()} or {"": unswept}
        overlaid = len(comparison.labels) == 1 < len(points)
        chosen = evenly(list(points), len(COLOURS) if overlaid else MOST_PANELS)
        self.note = f" {len(chosen)} of {len(points):,} points are shown." * (len(chosen) < len(points))
        self.note += f" The first {MOST_SERIES} arms are shown." * (max(map(len, points.values())) > MOST_SERIES)
        self.by_title = {where: [self._arm(row) for row in points[where][:MOST_SERIES]] for where in chosen}
        if overlaid:
            rows = [points[where][0] for where in chosen]
            self.by_title = {
                "": [Series(row, _marked(row.where, row), Style.numbered(at)) for at, row in enumerate(rows)]
            }
        self.series = {each.row: each for panel in self.by_title.values() for each in panel}

    @cached_property
    def middle(self) -> tuple[dict[Row, Series], str]:
        """The series of the middle panel, and a caption's remark on which they are. A sweep's ends are its extremes.

        A folder that has no such point adds its own middle one.
        """
        title, panel = list(self.by_title.items())[len(self.by_title) // 2]
        series, remark = {each.row: each for each in panel}, f" At {title}." if title else self.note
        for results, folder in zip(self.comparison.results, self.comparison.folders, strict=True):
            own = [row for row in self.comparison.rows if row.results is results]
            if own and not series.keys() & own:
                rows = [row for row in own if row.place == own[len(own) // 2].place][:MOST_SERIES]
                series |= {row: self._arm(row) for row in rows}
                remark += f" {folder} is at {rows[0].where}." * bool(rows[0].values)
        return series, remark

    def _arm(self, row: Row) -> Series:
        return Series(row, _marked(row.label, row), self._styles[row.label])


def _marked(label: str, row: Row) -> str:
    return label + " (diverged)" * bool(row.diverged)
