"""The points of a `[sweep]` table."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from netsim.kernel.experiment import Experiment
from netsim.study.overrides import Table, flat

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Point:
    values: Table  # as results show it
    changes: Table  # by dotted key

    def __str__(self) -> str:
        return ", ".join(f"{key} = {shown(value)}" for key, value in self.values.items())


def shown(value: Any) -> Any:
    """A swept value as one cell of a table."""
    if isinstance(value, dict) and "kind" in value:
        return " ".join([str(value["kind"]), *(f"{key}={part}" for key, part in flat(value) if key != "kind")])
    return json.dumps(value, default=str) if isinstance(value, dict | list) else value


class Grid:
    """Every combination of one entry from each axis. Raises ValueError(key, cause) for a malformed table."""

    def __init__(self, table: Table) -> None:
        self._axes = [_axis(key, entries) for key, entries in table.items()]
        if len(self) > MAX_POINTS:
            raise ValueError("", f"{len(self):,} points are over the limit of {MAX_POINTS:,}")
        keys = [key for axis in self._axes for key in {*point.changes for point in axis}]
        if twice := _repeated(keys):
            raise ValueError(twice, f"{twice} is swept twice")

    def __len__(self) -> int:
        return min(prod(map(len, self._axes)), 10**18)

    def __iter__(self) -> Iterator[Point]:
        for entries in product(*self._axes):
            values = {key: value for entry in entries for key, value in entry.values.items()}
            yield Point(values, {key: value for entry in entries for key, value in entry.changes.items()})


def _axis(key: str, entries: Any) -> list[Point]:
    if not isinstance(entries, list) or not entries:
        raise ValueError(key, f"{key} needs a list of one or more values, got {repr(entries)[:80]}")
    keys = [part.strip() for part in key.split(",")]
    if len(keys) > 1:
        if not all(isinstance(entry, list) and len(entry) == len(keys) for entry in entries):
            raise ValueError(key, f"{key} moves {len(keys)} keys together, so each entry is a list of {len(keys)}")
        points = [Point(values := dict(zip(keys, entry, strict=True)), values) for entry in entries]
    elif "." not in key and key not in Experiment.model_fields and all(isinstance(each, dict) for each in entries):
        points = [_listed(key, entry) for entry in entries]
    else:
        points = [Point({key: entry}, {key: entry}) for entry in entries]
    points = [Point(_named(point.values, number), point.changes) for number, point in enumerate(points, 1)]
    if (twice := _repeated(map(str, points))) is not None:
        raise ValueError(key, f"{key} lists {twice or '{}'} twice")
    return points


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _named(value: Any, number: int) -> Any:
    """As a file would spell it. Graphs, models and arrays have no spelling, so their place tells them apart."""
    if isinstance(value, dict):
        return {key: _named(part, number) for key, part in value.items()}
    if isinstance(value, list):
        return [_named(part, number) for part in value]
    if isinstance(value, str | int | float | Path):
        return value
    return "none" if value is None else f"{getattr(value, '__name__', type(value).__name__)} #{number}"


def _listed(axis: str, entry: Table) -> Point:
    changes = dict(flat({key: value for key, value in entry.items() if key != "label"}))
    if "label" in entry and axis in ("arm", "point", "repetition", "round", "node"):
        raise ValueError(axis, f"{axis!r} is a column of the results; give this list another name")
    return Point({axis: entry["label"]} if "label" in entry else changes, changes)
