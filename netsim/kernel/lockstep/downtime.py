"""When nodes are down, for many nodes of many repetitions at once."""

from collections.abc import Sequence
from math import inf

import numpy as np

from netsim.core.spread import Floats, Ids
from netsim.kernel.world import Pairs, World
from netsim.network.outages import Watch


class Downtime:
    """Among the `places` of a question, those of one world lie together."""

    def __init__(self, worlds: Sequence[World]) -> None:
        total = worlds[0].network.total

        def spans(world: World, ids: Ids, times: Floats) -> Floats:
            outages = world.network.outages
            return np.stack(outages.spans(ids, times), 1) if outages else np.full((len(ids), 2), inf)

        def find(places: Ids, times: Floats) -> Floats:
            member, ids = np.divmod(places, total)
            return Pairs(worlds, ids, ids, member).by_world(spans, ids, times).T

        self._span = Watch(len(worlds) * total, find).span

    def down_after(self, places: Ids, times: Floats) -> Floats:
        return np.maximum(self._span(places, times)[0], times)

    def up_after(self, places: Ids, times: Floats) -> Floats:
        while True:
            start, end = self._span(places, times)
            if not (down := (start <= times) & (times < inf)).any():
                return times
            times = np.where(down, end, times)
