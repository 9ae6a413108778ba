"""One node's end of its exchanges."""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from simpy import Event

from netsim.core.arrays import Ids
from netsim.kernel.slots import Slots
from netsim.network.graph import Network
lazy from netsim.kernel.host import Host


@dataclass(slots=True)
class Heard:
    """What has come over one link, where rounds do not align."""

    sender: int
    link: int
    latest: int = 0  # the round of the newest message that has arrived
    settled: int = 0  # up to this round, nothing newer can still arrive


@dataclass(slots=True, init=False, eq=False, repr=False)
class Port:
    """A node's links, and its latest wait. Each exchange reads these dozens of times, hence the slots."""

    node: Host
    slots: Slots
    inward: slice
    senders: list[int]
    outward: Ids
    receivers: Ids
    degree: int
    slowest: float
    rounds: int
    released: int
    staleness: int
    free: float  # when its messages have left it
    _network: Network
    _heard: list[Heard] | None
    _back: Ids | None

    waiting: bool
    event: Event
    start: float
    patient: bool  # every message will come, and it waits for them all; otherwise the rest apply
    quorum: int | None
    deadline: float
    usable: Any
    excused: Any  # by slot, when it sees that it need not wait
    timer: Event | None

    def __init__(self, node: Host, network: Network) -> None:
        first, last = network.first_in[node.id : node.id + 2].tolist()
        self.node, self.slots, self._network = node, node._slots, network
        self.inward = slice(first, last) if last > first else slice(-1, None)
        self.senders = self.slots.pairs.src[0].tolist()
        self.outward = network.links_out(node.id)
        self.receivers, self.degree = network.dst[self.outward], len(self.outward)
        self.slowest = float(network.bandwidth[self.outward].min(initial=inf))
        self.rounds = self.released = self.staleness = 0
        self.free, self.waiting = 0.0, False
        self.excused = self.timer = self._heard = self._back = None

    @property
    def heard(self) -> list[Heard]:
        if self._heard is None:
            self._heard = list(map(Heard, self.senders, self.slots.links[0].tolist(), strict=True))
        return self._heard

    @property
    def back(self) -> Ids:
        """By slot, this node's place among the slots of that sender, or -1."""
        if self._back is None:
            self._back = self._network.slot_of(self.node.id, np.array(self.senders))
        return self._back
