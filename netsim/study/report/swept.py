"""The dimensions of a sweep."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netsim.core import units
from netsim.study.report.comparison import Comparison, Row, one_line
from netsim.study.report.metrics import metric

Level = tuple[Any, ...]

_TITLES = {
    "attack.share": "Share of attackers",
    "attack.nodes": "Attackers",
    "topology.nodes": "Nodes",
    "topology.p": "Edge probability",
    "link.latency": "Link latency",
    "link.bandwidth": "Link bandwidth",
    "link.loss": "Link loss",
    "protocol.lr": "Learning rate",
    "evidence gap": "Evidence gap",
}
_UNITS = (units.TIME, units.RATE, units.SIZE, units.SPEED, units.DISTANCE, units.VELOCITY, units.POWER, units.DECIBELS)


@dataclass(frozen=True)
class Dimension:
    """A swept key, or several that move together."""

    keys: tuple[str, ...]
    found: tuple[Level, ...]
    gap: bool = False  # the keys are the two means of uniform evidence, and a level is their difference

    @classmethod
    def over(cls, keys: tuple[str, ...], rows: list[Row]) -> Dimension:
        plain = cls(keys, tuple(dict.fromkeys(map(cls(keys, ()).of, rows))))
        if set(keys) != {"trust.honest", "trust.byzantine"} or any(None in level for level in plain.found):
            return plain
        gaps = tuple(dict.fromkeys(map(cls(keys, (), True).of, rows)))
        return cls(keys, gaps, True) if len(gaps) == len(plain.found) else plain

    def of(self, row: Row) -> Level:
        if self.gap:
            return (round(row.values["trust.honest"] - row.values["trust.byzantine"], 9),)
        return tuple(row.values.get(key) for key in self.keys)

    @property
    def names(self) -> tuple[str, ...]:
        return ("evidence gap",) if self.gap else self.keys

    @property
    def title(self) -> str:
        return ", ".join(map(one_line, self.names))

    @property
    def axis(self) -> str:
        words = self.title.replace("_", " ").capitalize() if re.fullmatch(r"[a-z_]+", self.title) else self.title
        return _TITLES.get(self.title, words)

    @cached_property
    def numbers(self) -> dict[Level, float] | None:
        """Each level's place on a numeric axis: the first key's value, if they all are numbers or like quantities."""
        values = [level[0] for level in self.found]
        numbers = [float(value) for value in values if type(value) in (int, float)]
        for unit in _UNITS:
            if len(numbers) < len(values):
                with suppress(ValueError):
                    numbers = [unit.parse(value) for value in values]
        if len(set(numbers)) < len(values) or not np.isfinite(numbers).all():
            return None
        return dict(zip(self.found, numbers, strict=True))

    @cached_property
    def levels(self) -> list[Level]:
        return sorted(self.found, key=self.numbers.__getitem__) if self.numbers else list(self.found)


def level_text(level: Level) -> str:
    return ", ".join(f"{value:.6g}" if isinstance(value, float) else one_line(value) for value in level)


def dimensions(comparison: Comparison) -> list[Dimension]:
    """Those that vary, without `worst_over`; numeric ones first, and of them the longest."""
    rows = [row for row in comparison.rows if row.values]
    groups: dict[tuple[int, ...], list[str]] = {}
    for key in comparison.keys:
        seen: dict[Any, int] = {}
        pattern = tuple(seen.setdefault(row.values.get(key), len(seen)) for row in rows)
        if len(seen) > 1:
            groups.setdefault(pattern, []).append(key)
    found = [Dimension.over(tuple(keys), rows) for keys in groups.values() if comparison.worst_over not in keys]
    return sorted(found, key=lambda each: (not each.numbers, -len(each.found)))


def worst(comparison: Comparison, name: str) -> list[Row]:
    """For each arm and each value of the other keys, the row with the worst mean over `worst_over`.

    A missing mean, as after divergence or where a target is never reached, is the worst of all.
    """
    sign = -1 if metric(name).higher_is_better else 1
    others = dimensions(comparison)
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in (row for row in comparison.rows if row.values):
        groups.setdefault((row.label, *(each.of(row) for each in others)), []).append(row)
    return [max(rows, key=lambda row: np.nan_to_num(sign * row.mean(name), nan=np.inf)) for rows in groups.values()]
