"""When each of many things is down, as spans of virtual time that include their start and not their end."""

from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from math import inf
from typing import Any, Protocol

import numpy as np

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.network.steps import whole

NEVER = (inf, inf)


class Timeline(Protocol):
    def span(self, items: Ids, times: Floats) -> Floats:
        """`[2, query]`: the start and end of each item's first span that ends after its time, or infinities."""

    def span_of(self, item: int, time: float) -> tuple[float, float]:
        """The same for one item, without the cost of NumPy's calls."""

    def next_change(self, time: float) -> float:
        """The first later time at which any span starts or ends, or infinity."""


def exponential(keys: draws.Keys, mean: float) -> Floats:
    return -mean * np.log1p(-draws.uniform(keys))


def _paired(items: Any, times: Any) -> Any:
    """NumPy orders complex numbers by their real part first, so these sort by item and then by time."""
    pairs = np.array(items, complex)
    pairs.imag = times
    return pairs


class Listed:
    """Given spans, which may overlap."""

    def __init__(self, items: Ids, starts: Floats, ends: Floats) -> None:
        order = np.lexsort((starts, items))
        self._ends = np.append(np.maximum.accumulate(_paired(items[order], ends[order])), inf)
        self._spans = np.stack([np.append(starts[order], inf), self._ends.imag])
        self._columns = (items[order].data, self._spans[0].data, self._spans[1].data)

    def span(self, items: Ids, times: Floats) -> Floats:
        place = self._ends.searchsorted(_paired(items, times), "right")
        return np.where(self._ends[place].real == items, self._spans[:, place], inf)

    def span_of(self, item: int, time: float) -> tuple[float, float]:
        items, starts, ends = self._columns
        last = bisect_right(items, item)
        place = bisect_right(ends, time, bisect_left(items, item), last)
        return (starts[place], ends[place]) if place < last else NEVER

    def next_change(self, time: float) -> float:
        return float(self._changes[self._changes.searchsorted(time, "right")])

    @cached_property
    def _changes(self) -> Floats:
        return np.unique(self._spans)


class Alternating:
    """The `chosen` items start up, and then are up and down for exponential times.

    Time is cut into blocks, so that no query replays the past. In each block an item follows a fresh path that starts
    up. If the last block's path ended down, it stays down until that outage ends or the fresh path goes down too.
    Exponential times have no memory, so this is exact unless neither happens in a whole block: a chance under e^-32.
    """

    def __init__(self, keys: draws.Keys, chosen: Mask, mean_up: float, mean_down: float) -> None:
        self._keys, self._chosen, self._mean_up, self._mean_down = keys, chosen, mean_up, mean_down
        self._length = 8 * (mean_up + mean_down)
        self._block = lru_cache(8)(self._make_block)

    def span(self, items: Ids, times: Floats) -> Floats:
        spans, blocks = np.full((2, len(items)), inf), whole(times, self._length)
        while (pending := self._chosen[items] & (spans[0] == inf)).any():
            block = int(blocks[pending].min())
            pending &= blocks == block
            spans[:, pending] = self._block(block).span(items[pending], times[pending])
            blocks[pending] += 1
        return spans

    def span_of(self, item: int, time: float) -> tuple[float, float]:
        span, block = NEVER, whole(time, self._length)
        while self._chosen[item] and (span := self._block(block).span_of(item, time)) is NEVER:
            block += 1
        return span

    def next_change(self, time: float) -> float:
        block = whole(time, self._length)
        return min(self._block(block).next_change(time), (block + 1) * self._length) if self._chosen.any() else inf

    def _make_block(self, block: int) -> Listed:
        opening, closing = block * self._length, (block + 1) * self._length
        items, starts, ends = self._fresh_path(block)
        if block:
            first_fall = np.full(len(self._keys), inf)
            np.minimum.at(first_fall, items, starts)
            earlier, _, rises = self._fresh_path(block - 1)
            carried, rises = earlier[rises > opening], rises[rises > opening]
            items, starts = np.append(items, carried), np.append(starts, np.full(len(carried), opening))
            ends = np.append(ends, np.minimum(rises, first_fall[carried]))
        return Listed(items, starts, np.minimum(ends, closing))

    def _fresh_path(self, block: int) -> tuple[Ids, Floats, Floats]:
        items = np.flatnonzero(self._chosen)
        rises = np.full(len(items), block * self._length)
        cycles: list[tuple[Ids, Floats, Floats]] = []
        while len(items):
            keys = draws.fold(self._keys[items], block, len(cycles))
            falls = rises + exponential(draws.fold(keys, 0), self._mean_up)
            rises = falls + exponential(draws.fold(keys, 1), self._mean_down)
            inside = falls < (block + 1) * self._length
            items, rises = items[inside], rises[inside]
            cycles.append((items, falls[inside], rises))
        items, falls, rises = map(np.concatenate, zip(*cycles, strict=True))
        return items, falls, rises


class Cyclic:
    """The `chosen` items are up for `length` of every `period`, each from its own offset."""

    def __init__(self, chosen: Mask, offsets: Floats, period: float, length: float) -> None:
        self._chosen, self._offsets, self._period, self._length = chosen, offsets, period, length

    def span(self, items: Ids, times: Floats) -> Floats:
        return np.where(self._chosen[items], self._after(times, self._offsets[items]), inf)

    def span_of(self, item: int, time: float) -> tuple[float, float]:
        return self._after(time, self._offsets.item(item)) if self._chosen[item] else NEVER

    def next_change(self, time: float) -> float:
        items = np.flatnonzero(self._chosen)
        spans = self.span(items, np.full(len(items), time))
        return float(spans[spans > time].min(initial=inf))

    def _after(self, time: Any, offset: Any) -> tuple[Any, Any]:
        cycle = whole(time, self._period, offset)
        return offset + cycle * self._period + self._length, offset + (cycle + 1) * self._period
