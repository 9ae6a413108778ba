"""Where `[stop]` ends each repetition, whose nodes are at different times."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from netsim.core.arrays import Floats
from netsim.kernel.world import World

_ROUNDS_UNCHECKED = 8  # that a rehearsal may run past the budget


class Stuck(Exception):
    """A node waits for ever, or far outruns the time grid. Only the event engine can tell if the run ends sooner."""


class Limits:
    """By world. Nothing happens after `time`. Just then, the exchange of `round` may still send `spare` bytes."""

    def __init__(self, worlds: Sequence[World]) -> None:
        self.time = np.array([max(world.experiment.stop.time, world.start) for world in worlds])
        self.round, self.spare = np.full((2, len(worlds)), inf)
        self.reached = np.zeros(len(worlds), bool)

    def lower(self, times: Floats, *, sending: bool) -> None:
        """Ends each world at its time, unless it ends sooner. With `sending`, messages still start just then."""
        round = inf if sending else 0
        sooner = (times < self.time) | ((times == self.time) & (round < self.round))
        self.time[sooner], self.round[sooner], self.spare[sooner] = times[sooner], round, inf


class Budget:
    """Lowers the limits to where the bytes run out. Messages go in order of time, then round, then sender.

    Only the slowest node's later sends settle that, by when others have passed it. So this watches a rehearsal.
    """

    def __init__(self, worlds: Sequence[World], limits: Limits) -> None:
        self._limits = limits
        budget = worlds[0].experiment.stop.bytes
        self._spare = np.array([budget - world.ledger.nodes["bytes_sent"].sum() for world in worlds])
        self._sends: list[list[Any]] = [[np.empty((3, 0))] for _ in worlds]  # times, rounds and bytes
        self._due = _ROUNDS_UNCHECKED

    def charge(self, round: int, times: Floats, sizes: Floats) -> None:
        """`times` and `sizes` are `[world, node]`."""
        sends = np.stack([times, np.full_like(times, round), sizes], 1)
        for kept, new in zip(self._sends, sends, strict=True):
            kept.append(new)
        if round >= self._due:  # the more is unsettled, the more seldom it is sorted
            self.review(times.min(1))
            self._due = round + _ROUNDS_UNCHECKED + max(kept[0].shape[1] for kept in self._sends) // times.shape[1]

    def review(self, slowest: Floats) -> None:
        """No node of a world will send before its `slowest`, so earlier sends are settled."""
        limits = self._limits
        for at, kept in enumerate(self._sends):
            sends = np.concatenate(kept, 1)
            sends = sends[:, sends[2] > 0]
            times, rounds, sizes = sends = sends[:, np.lexsort(sends[1::-1])]
            first = sizes.cumsum().searchsorted(self._spare[at], "right")
            if first < times.searchsorted(limits.time[at], "right"):
                before = ((times == times[first]) & (rounds == rounds[first])).argmax()
                limits.time[at], limits.round[at] = times[first], rounds[first]
                limits.spare[at] = self._spare[at] - sizes[:before].sum()
            settled = times.searchsorted(min(slowest[at], limits.time[at]))
            self._spare[at] -= sizes[:settled].sum()
            kept[:] = [sends[:, settled:]]
