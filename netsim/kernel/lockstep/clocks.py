"""The clocks of many nodes, which pause for crashes and halt at the limits of `[stop]`."""

from math import inf
from typing import Any

import numpy as np

from netsim.core.arrays import Floats, Ids, Mask
from netsim.kernel.closing import transfer_time
from netsim.kernel.lockstep.downtime import Downtime
from netsim.kernel.lockstep.limits import Limits
from netsim.kernel.world import World


class Clocks:
    """A node that is no longer `live` keeps its row, and the time at which it dropped out.

    It is then `dead` if it is down for good, and otherwise the run ends while it waits or works.
    """

    def __init__(self, worlds: list[World], places: Ids, limits: Limits) -> None:
        experiment, self._member = worlds[0].experiment, places // worlds[0].network.size
        self._limits, self._downtime = limits, Downtime(worlds, places) if experiment.crashes else None
        self._speed = np.concatenate([world.network.speed for world in worlds])[places]
        self._steady = not (self._downtime or experiment.stop.applies)
        self.now = np.array([world.start for world in worlds])[self._member]
        self.free = self.now  # when each node's messages have left it
        self.live, self.dead = self.now <= experiment.stop.time, np.zeros(len(places), bool)
        self.compute_s, self.transfer_s, self.flops = np.zeros((3, len(places)))
        limits.reached[self._member[~self.live]] = True
        self.recover()

    def sleep(self, until: Floats) -> None:
        if (until > self.now).any():
            start = self.now
            self._advance(np.maximum(start, until))
            self.transfer_s += transfer_time(start, self.now, self.free, 0.0, 0.0)
            self.recover()

    def close(self, round: int, end: Floats, sent: Floats, arrival: Floats) -> None:
        """Ends the wait of an exchange. The last message to come was `sent` and had its `arrival` at these times."""
        start, limits = self.now, self._limits
        self._advance(end)
        if not self._steady:
            self.live = self.live & ((end < limits.time[self._member]) | (round < limits.round[self._member]))
            arrival = np.where(self.live, arrival, 0.0)
        self.transfer_s += transfer_time(start, self.now, self.free, sent, arrival)

    def work(self, flops: Any) -> None:
        """A crash pauses the work."""
        left = flops / self._speed
        if self._steady:
            self.flops += flops
            self.compute_s += left
            self.now = self.now + left
            return
        working = self.live
        while working.any():
            start, end = self.now, self.now + left
            down = self._downtime.down_after(start) if self._downtime else inf
            self._advance(np.where(working, np.minimum(end, down), start))
            paused = working & (self.now < end)
            span = np.where(paused, self.now - start, left * working)
            done = np.divide(flops * span, left, out=flops * working * 1.0, where=paused)
            self.flops += done
            self.compute_s += span
            self.recover()
            working, left, flops = paused & self.live, left - span, flops - done

    def recover(self) -> None:
        """Nodes that are down wait until they are up."""
        if self._downtime and ((up := self._downtime.up_after(self.now)) > self.now).any():
            self.dead = self.dead | (self.live & (up == inf))
            self.live = self.live & ~self.dead
            self._advance(up)

    def may_stall(self) -> Mask:
        """The nodes for which a wait without end is not just the end of the run."""
        return self.live & ~self._limits.reached[self._member]

    def _advance(self, end: Floats) -> None:
        if self._steady:
            self.now = end
            return
        limit = self._limits.time[self._member]
        halted = self.live & ((end > limit) | (end == inf))
        self._limits.reached[self._member[halted & (end < inf)]] = True
        end = np.minimum(end, np.maximum(limit, self.now))  # a rehearsal lowers the limit when nodes are past it
        self.now, self.live = np.where(self.live & (end < inf), end, self.now), self.live & ~halted
