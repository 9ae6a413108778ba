"""One node's end of its exchanges."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
from simpy import Event

from netsim.core.arrays import Ids
from netsim.network.graph import Network
lazy from netsim.kernel.host import Host


@dataclass(slots=True)
class Heard:
    """What has come over one link, where rounds do not align."""

    sender: int
    link: int
    latest: int = 0  # the round of the newest message that has arrived
    settled: int = 0  # up to this round, nothing newer can still arrive


class Port:
    """A node's links, and its latest wait."""

    event: Event
    start: float
    patient: bool  # every message will come, and it waits for them all; otherwise the rest apply
    quorum: int | None
    deadline: float
    usable: Any
    excused: Any = None  # by slot, when it sees that it need not wait
    timer: Event | None = None

    def __init__(self, node: Host, network: Network) -> None:
        first, last = network.first_in[node.id : node.id + 2].tolist()
        self.node, self.slots, self._network = node, node._slots, network
        self.inward = slice(first, last) if last > first else slice(-1, None)
        self.senders = self.slots.pairs.src[0].tolist()
        self.outward = network.links_out(node.id)
        self.receivers, self.degree = network.dst[self.outward], len(self.outward)
        self.slowest = float(network.bandwidth[self.outward].min(initial=inf))
        self.rounds = self.released = self.staleness = 0
        self.free = 0.0  # when its messages have left it
        self.waiting = False

    @cached_property
    def heard(self) -> list[Heard]:
        return list(map(Heard, self.senders, self.slots.links[0].tolist(), strict=True))

    @cached_property
    def back(self) -> Ids:
        """By slot, this node's place among the slots of that sender, or -1."""
        return self._network.slot_of(self.node.id, np.array(self.senders))
