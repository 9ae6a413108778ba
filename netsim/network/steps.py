"""Things that change in steps, where a step lasts some rounds or some virtual time."""

from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, PlainSerializer, PlainValidator

from netsim.core.units import TIME, Time


def _long_enough(seconds: float) -> float:
    if seconds < 1e-6:
        raise ValueError("this time must be at least 1 us")
    return seconds


Duration = Annotated[Time, AfterValidator(_long_enough)]


def whole(time: Any, length: float, origin: Any = 0.0) -> Any:
    """The last k with `origin + k * length <= time` in floats, so that a boundary belongs to the step it starts."""
    count = (time - origin) // length
    count = count + (origin + (count + 1) * length <= time) - (origin + count * length > time)
    return count.astype(np.int64) if isinstance(count, np.ndarray) else int(count)


class Pace(NamedTuple):
    """How long a step lasts. One of the two is zero."""

    rounds: int = 0
    seconds: float = 0.0

    def step(self, time: Any, round: int) -> Any:
        """Steps count from 0 and rounds from 1. What comes before round 1 belongs to the first step."""
        return max(round - 1, 0) // self.rounds if self.rounds else whole(time, self.seconds)


def _read_pace(value: object) -> Pace:
    if isinstance(value, str):
        return Pace(seconds=_long_enough(TIME.parse(value)))
    if type(value) is not int or value < 1:
        raise ValueError(f'expected a whole number of rounds from 1, or a time such as "2 s", got {value!r}')
    return Pace(rounds=value)


Period = Annotated[
    Pace,
    PlainValidator(_read_pace, json_schema_input_type=int | str),
    PlainSerializer(lambda pace: pace.rounds or TIME.format(pace.seconds)),
]


def remembered[T](of_step: Callable[[int], T], size: int) -> Callable[[int], T]:
    """Keeps the latest results, which take `size` bytes each: about 1 MB of them, and at least four."""
    return lru_cache(min(max(2**20 // (size + 1), 4), 256))(of_step)


def look_up(table: Callable[[int], Any], steps: Any, items: Any) -> Any:
    """`table(step)[..., item]` for each step and item."""
    if isinstance(steps, int):
        return table(steps).take(items, axis=-1)
    if not steps.size or steps.min() == steps.max():
        return table(int(steps.max(initial=0))).take(items, axis=-1)
    steps, items = np.broadcast_arrays(steps, items)
    first, *others = np.unique(steps).tolist()
    found = table(first).take(items, axis=-1)
    for step in others:
        found[..., steps == step] = table(step).take(items[steps == step], axis=-1)
    return found
