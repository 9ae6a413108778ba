"""One repetition's network as arrays, and what the kernel asks of its outages and its radio."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import networkx as nx
import numpy as np

from netsim.core.arrays import Floats, Ids, Mask


class Outages(Protocol):
    """When links and nodes are down, as a pure function of time and round. Arguments broadcast.

    A link is down while the graph lacks it, a partition cuts it, or either of its ends is down.
    """

    def cut(self, links: Ids, start: float | Floats, end: float | Floats, round: int) -> Floats:
        """The first time from `start` to `end` (finite, inclusive) at which each link is down, or infinity."""

    def path_cut(self, links: Sequence[int], start: float, end: float, round: int) -> float:
        """The least `cut` of the links of one path, without the cost of NumPy's calls."""

    def spans(self, nodes: Ids, times: Floats) -> tuple[Floats, Floats]:
        """The start and end of each node's first outage that ends after its time, or infinities."""

    def next_change(self, time: float) -> float:
        """The first later time at which any link or node may come up or go down, or infinity."""

    def down_after(self, node: int, time: float) -> float:
        """The first time from `time` on at which the node is down, or infinity."""

    def up_after(self, node: int, time: float) -> float:
        """The first time from `time` on at which the node is up, or infinity."""


class Reception(Protocol):
    """What receivers measure of the `count`-th message from each sender. Arguments broadcast.

    `displaced` marks the messages that come from an attacker's radio, which is physics, not a label for the receiver.
    """

    tries: Any  # by link or for all: how often a packet must be sent on average, as far as routing knows

    def loss(self, dst: Ids, src: Ids, time: float | Floats, round: int, count: int, displaced: Mask) -> Floats:
        """The probability that each packet is lost."""

    def alpha(self, dst: Ids, src: Ids, time: float | Floats, round: int, count: int, displaced: Mask) -> Floats:
        """The probability that each message came from the sender it claims, judged from the measurement alone."""


@dataclass(eq=False)
class Network:
    """Nodes are 0 to `size` - 1, and the master, if any, is `size`. Directed links are sorted by (dst, src)."""

    seed: int
    repetition: int
    graph: nx.Graph  # as the topology gave it, without the master
    size: int
    master: int | None
    src: Ids
    dst: Ids
    ends: Ids  # [2, edge]: the undirected edges (lower id, higher id), in order
    edge: Ids  # by link; -1 for the two ideal links between a master and the node that hosts it
    latency: Floats
    jitter: Floats
    bandwidth: Floats
    loss: Floats
    speed: Floats  # by node, as are the rest
    uplink: Floats
    downlink: Floats
    attackers: Mask
    outages: Outages | None = None
    radio: Reception | None = None

    @property
    def total(self) -> int:
        return len(self.speed)

    @cached_property
    def first_in(self) -> Ids:
        """The links into node v are `first_in[v]` to `first_in[v + 1]`."""
        return np.searchsorted(self.dst, np.arange(self.total + 1))

    @cached_property
    def route_cost(self) -> Floats:
        """By link, what a route keeps least in total."""
        return self.latency * (self.radio.tries if self.radio else 1)

    def links_out(self, node: int) -> Ids:
        order, first = self._by_source
        return order[first[node] : first[node + 1]]

    def find(self, src: Ids | int, dst: Ids | int) -> Ids:
        """The link from each `src` to `dst`, or -1."""
        code = np.asarray(dst) << 32 | src
        place = self._codes.searchsorted(code)
        return np.where(self._codes[place] == code, place, -1)

    def outage_spans(self, node: int, start: float, end: float) -> Iterator[tuple[float, float]]:
        """When a node is down between two times."""
        while self.outages and (down := self.outages.down_after(node, start)) < end:
            start = self.outages.up_after(node, down)
            yield down, min(start, end)
            if start >= end:
                return

    def downtimes(self, ends: Floats) -> Floats:
        """By node, how long it is down from time 0 to its entry of `ends`."""
        reached, total = np.zeros((2, self.total))
        while self.outages and len(nodes := np.flatnonzero(reached < ends)):
            nodes = nodes[reached[nodes] <= np.median(reached[nodes])]  # only the outages near one time are cached
            down, up = np.clip(self.outages.spans(nodes, reached[nodes]), reached[nodes], ends[nodes])
            total[nodes] += up - down
            reached[nodes] = up
        return total

    def radio_loss(self, links: Ids, firsts: Ids, time: float, round: int, count: int, displaced: Any) -> Floats:
        """The probability that the radio loses a packet on each path, whose `links` start at `firsts`.

        A relay sends from where it is, so only the first hop can be `displaced`.
        """
        assert self.radio
        by_hop = np.zeros(len(links), bool)
        by_hop[firsts] = displaced
        losses = self.radio.loss(self.dst[links], self.src[links], time, round, count, by_hop)
        return 1 - np.multiply.reduceat(1 - losses, firsts)

    def slot_of(self, src: Ids | int, dst: Ids | int) -> Ids:
        """The place of each `src` among the links into `dst`, or -1."""
        link = self.find(src, dst)
        return np.where(link < 0, -1, link - self.first_in[dst])

    @cached_property
    def _codes(self) -> Ids:
        return np.append(self.dst << 32 | self.src, 2**62)

    @cached_property
    def _by_source(self) -> tuple[Ids, Ids]:
        order = np.argsort(self.src, kind="stable")
        return order, np.searchsorted(self.src[order], np.arange(self.total + 1))
