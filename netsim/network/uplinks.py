"""Max-min fair shares of uplinks whose flows all start together and meet no others, as those of an exchange do."""

from typing import Any

import numpy as np

from netsim.core.arrays import Floats, Ids


class Uplinks:
    """Arrays are by link: its sender, its own `bandwidth`, and its sender's `capacity`."""

    def __init__(self, senders: Ids, bandwidth: float | Floats, capacity: Floats) -> None:
        _, first, self._senders = np.unique(senders, return_index=True, return_inverse=True)
        self._bandwidth, self._capacity = np.broadcast_to(bandwidth, senders.shape), capacity[first]
        self._sizes, self._until, self._durations = np.full((3, len(senders)), np.nan)

    def at_most(self, sizes: Any) -> Floats:
        """A bound on `durations`: at any time a flow fills its link, or its sender's uplink is full."""
        totals = np.bincount(self._senders, np.broadcast_to(sizes, self._senders.shape))
        return 2 * (sizes / self._bandwidth + (totals / self._capacity)[self._senders])

    def durations(self, sizes: Any, until: Any) -> Floats:
        """How long each flow takes to send its bytes; infinite if it is cut first, `until` seconds after the start."""
        changed = (sizes != self._sizes) | (until != self._until)
        if changed.any():  # most senders do as they did in the last round
            self._sizes[:], self._until[:] = sizes, until
            links = np.flatnonzero(np.bincount(self._senders, changed)[self._senders])
            self._durations[links] = 0.0
            self._flow(links[self._sizes[links] > 0])
        return self._durations

    def _flow(self, links: Ids) -> None:
        """Each step takes every sender to the next end of one of its flows."""
        left, now = self._sizes[links], np.zeros(len(links))
        while len(links):
            senders, rates, until = self._senders[links], self._rates(links), self._until[links]
            ends, first = now + left / rates, np.full(len(self._capacity), np.inf)
            np.minimum.at(first, senders, np.minimum(ends, until))
            then = first[senders]
            self._durations[links] = np.where(ends <= until, ends, np.inf)
            rest = (ends > then) & (until > then)
            left = np.maximum(left[rest] - rates[rest] * (then - now)[rest], 0.0)
            links, now = links[rest], then[rest]

    def _rates(self, links: Ids) -> Floats:
        """A flow that its own link holds below an equal share leaves the rest to the others."""
        senders, bandwidth, count = self._senders[links], self._bandwidth[links], len(self._capacity)
        held = np.zeros(len(links), bool)
        while True:
            room = self._capacity - np.bincount(senders[held], bandwidth[held], count)
            share = (room / np.maximum(np.bincount(senders[~held], minlength=count), 1))[senders]
            if not (slower := ~held & (bandwidth < share)).any():
                return np.where(held, bandwidth, share)
            held |= slower
