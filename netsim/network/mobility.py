"""Where nodes are. A position is a complex number, in metres."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from netsim.core import draws
from netsim.core.arrays import Floats

Points = NDArray[np.complex128]

_LEGS = 32  # held for each node
_TICK = 1e-6  # seconds; whole ticks add up exactly, so a walk retraces its past bit for bit


def scatter(keys: draws.Keys, side: float) -> Points:
    """A uniform point of the square for each key."""
    return side * (draws.uniform(draws.fold(keys, 0)) + 1j * draws.uniform(draws.fold(keys, 1)))


class Walk:
    """Random waypoint: each walker heads straight for a uniform point of the square, pauses, and picks the next."""

    def __init__(self, keys: draws.Keys, side: float, speed: Floats, pause: float) -> None:
        self._keys, self._side, self._speed, self._pause = keys[:, None], side, speed[:, None], pause
        self._rows = np.arange(len(keys))
        self._centre(np.zeros(len(keys), np.int64), 0)

    def at(self, time: float) -> Points:
        tick, rows = round(time / _TICK), self._rows
        leg = (self._departures <= tick).sum(1) - 1
        while leg.min() < 0 or leg.max() >= _LEGS:
            leg = leg.clip(0)
            self._centre(self._first + leg, self._departures[rows, leg])
            leg = (self._departures <= tick).sum(1) - 1
        progress = np.minimum((tick - self._departures[rows, leg]) * _TICK / self._travel[rows, leg], 1)
        origin = self._points[rows, leg]
        return origin + progress * (self._points[rows, leg + 1] - origin)

    def _centre(self, leg: NDArray[np.int64], departure: Any) -> None:
        """Holds the legs around each walker's `leg`, which starts at the tick `departure`."""
        self._first = np.maximum(leg - _LEGS // 4, 0)
        self._points = scatter(draws.fold(self._keys, self._first[:, None] + np.arange(_LEGS + 1)), self._side)
        self._travel = np.maximum(np.abs(np.diff(self._points)) / self._speed, _TICK)
        ticks = np.minimum(np.ceil((self._travel + self._pause) / _TICK), 2**56).astype(np.int64)
        elapsed = np.pad(ticks, ((0, 0), (1, 0))).cumsum(1)
        self._departures = elapsed + (departure - elapsed[self._rows, leg - self._first])[:, None]
