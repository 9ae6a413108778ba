"""When nodes are down, for many nodes of many repetitions at once."""

from collections.abc import Sequence
from math import inf

import numpy as np

from netsim.core.arrays import Floats, Ids
from netsim.kernel.world import Pairs, World
from netsim.network.outages import Watch


class Downtime:
    """Answers for a fixed list of `places`, in which those of one world lie together.

    A place may be listed for several askers. Each entry is watched apart, since only one asker's times keep rising.
    """

    def __init__(self, worlds: Sequence[World], places: Ids) -> None:
        member, nodes = np.divmod(places, worlds[0].network.total)

        def spans(world: World, ids: Ids, times: Floats) -> Floats:
            outages = world.network.outages
            return np.stack(outages.spans(ids, times), 1) if outages else np.full((len(ids), 2), inf)

        def find(entries: Ids, times: Floats) -> Floats:
            ids = nodes[entries]
            return Pairs(worlds, ids, ids, member[entries]).by_world(spans, ids, times).T

        self._watch, self._entries = Watch(len(places), find), np.arange(len(places))

    def down_after(self, times: Floats) -> Floats:
        return np.maximum(self._watch.span(self._entries, times)[0], times)

    def up_after(self, times: Floats) -> Floats:
        while True:
            start, end = self._watch.span(self._entries, times)
            if not (down := (start <= times) & (times < inf)).any():
                return times
            times = np.where(down, end, times)
