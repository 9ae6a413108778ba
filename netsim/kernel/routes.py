"""The links that a message crosses: the direct one, or else the path of least latency that is up."""

from bisect import bisect_left
from functools import cached_property, lru_cache
from heapq import heappop, heappush
from math import inf
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csgraph, csr_array

from netsim.core.arrays import Floats, Ids, Mask
from netsim.network.graph import Network

_HOP = 1e-12  # among paths of equal latency, the one with the fewest hops
_FEW_LINKS = 1000  # with no more than these, a whole tree is as quick to find as one path
_DENSE = 32  # nor with more links a node, most of which a changing graph lacks at any time
_LINKS_A_STEP = 32  # a tree takes as long over so many links as one step towards the master does

Path = tuple[int, ...]


class _Way(NamedTuple):
    """A link that a path can go on by, judged as if every link were up."""

    detour: float  # what it adds to the shortest path
    distance: float  # from its far end to the master
    node: int
    link: int


class Router:
    """Paths come from trees of shortest paths, each of which holds until a link goes down or comes up.

    In a large sparse graph that happens between any two messages, so the master's paths are searched for singly.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._outages, self._master = network, network.outages, network.master
        self._senders, self._first_in = network.src.data, network.first_in.data  # which index as Python ints
        self._up: Any = None
        self._valid = (0.0, -inf, 0)  # from when, until when and in which round no link changes
        self._refreshed = False  # whether `_up` is of that time
        sparse = len(network.src) <= _DENSE * network.total
        self._steps = self._steps_left = sparse * (len(network.src) - _FEW_LINKS) // _LINKS_A_STEP  # as long as a tree
        self._tree = lru_cache(16)(self._search)
        self._ways_on = lru_cache(2**14)(self._ranked)

    def link(self, src: int, dst: int) -> int | None:
        last = self._first_in[dst + 1]
        place = bisect_left(self._senders, src, self._first_in[dst], last)
        return place if place < last and self._senders[place] == src else None

    def is_up(self, link: int, time: float, round: int) -> bool:
        return not self._outages or self._outages.path_cut((link,), time, time, round) == inf

    def path(self, src: int, dst: int, time: float, round: int, always_up: bool = False) -> Path | None:
        """None if no path is up."""
        link = self.link(src, dst)
        if link is not None and (always_up or self.is_up(link, time, round)):
            return (link,)
        inward = dst == self._master  # one tree then serves every client
        root, leaf = (dst, src) if inward else (src, dst)
        links = None
        if self._outages and not always_up:
            if self.online(src, time) > time or self.online(dst, time) > time:
                return None
            self._look(time, round)
            if root == self._master and self._steps_left > 0 and not self._refreshed:
                links = self._approach(leaf, inward, time, round)
            if links is None:
                self._refresh(time, round)
        if links is None:
            links = self._climb(leaf, root, inward)
        return (links if inward else links[::-1]) or None

    def reachable(self, src: int, time: float, round: int) -> Any:
        """By node, whether a path to it is up; None if one is from the master to every client."""
        total = self._network.total
        if self._outages:
            if self.online(src, time) > time:
                return np.zeros(total, bool)
            self._look(time, round)
            self._refresh(time, round)
        elif len(self._network.links_out(src)) == total - 1:
            return None if src == self._master else np.arange(total) != src
        return np.asarray(self._tree(src, False)) >= 0

    def online(self, node: int, time: float) -> float:
        """When a node is next up. A master is of no use until its host is."""
        return self._outages.up_after(self._host if node == self._master else node, time) if self._outages else time

    @cached_property
    def _host(self) -> int:
        """The node that hosts the master, or else the master."""
        assert self._master is not None
        link = self._network.links_out(self._master)[0]
        return self._network.dst.item(link) if self._network.edge[link] < 0 else self._master

    def _look(self, time: float, round: int) -> None:
        """Notices that links may have changed."""
        assert self._outages
        since, until, of_round = self._valid
        if not (since <= time < until and round == of_round):
            self._valid, self._refreshed = (time, self._outages.next_change(time), round), False
            self._steps_left = self._steps

    def _refresh(self, time: float, round: int) -> None:
        assert self._outages
        if not self._refreshed:
            self._refreshed = True
            up = self._outages.cut(np.arange(len(self._senders)), time, time, round) == inf
            if not np.array_equal(up, self._up):
                self._up = up
                self._tree.cache_clear()

    def _climb(self, node: int, root: int, inward: bool) -> Path:
        """The links from a node up its tree, or none."""
        before, links = self._tree(root, inward), list[Any]()
        while node != root:
            if (next_node := before[node]) < 0:
                return ()
            links.append(self.link(node, next_node) if inward else self.link(next_node, node))
            node = next_node
        return tuple(links)

    def _approach(self, client: int, inward: bool, time: float, round: int) -> Path | None:
        """The same from a client to the master by A*, guided by the distances with all links up. None if it gives up.

        Of a node's ways on, only the best that is untried waits in the queue.
        """
        reached, queue = {client}, list[tuple[float, float, float, int, int, Path]]()

        def offer(node: int, rank: int, detour: float, links: Path) -> None:
            if rank < len(ways := self._ways_on(node, inward)):
                heappush(queue, (detour + ways[rank].detour, ways[rank].distance, detour, node, rank, links))

        offer(client, 0, 0.0, ())
        while queue and self._steps_left > 0:
            self._steps_left -= 1
            longer, _, detour, node, rank, links = heappop(queue)
            way = self._ways_on(node, inward)[rank]
            if way.node not in reached and self.is_up(way.link, time, round):
                if way.node == self._master:
                    return (*links, way.link)
                reached.add(way.node)
                offer(way.node, 0, longer, (*links, way.link))
            offer(node, rank + 1, detour, links)
        return None if queue else ()

    def _ranked(self, node: int, inward: bool) -> list[_Way]:
        """A node's ways on towards the master, best first."""
        network, distances = self._network, self._distances[inward]
        links = network.links_out(node) if inward else np.arange(*network.first_in[node : node + 2])
        others = (network.dst if inward else network.src)[links]
        links, others = links[leads := distances[others] < inf], others[leads]
        detours = network.route_cost[links] + _HOP + distances[others] - distances[node]
        columns = (column.tolist() for column in (detours, distances[others], others, links))
        return sorted(map(_Way, *columns, strict=True))

    @cached_property
    def _distances(self) -> list[Floats]:
        """From the master and to it, with every link up."""
        return [csgraph.dijkstra(self._matrix(inward, None), indices=self._master) for inward in (False, True)]

    def _search(self, root: int, inward: bool) -> Any:
        return csgraph.dijkstra(self._matrix(inward, self._up), indices=root, return_predecessors=True)[1].data

    def _matrix(self, inward: bool, up: Mask | None) -> Any:
        """The costs of the links that are up, by sender or by receiver."""
        network, (links, firsts, others, costs) = self._network, self._sorted[inward]
        if up is not None:
            kept = np.flatnonzero(up if inward else up.take(links))
            firsts, others, costs = kept.searchsorted(firsts).astype(np.int32), others.take(kept), costs.take(kept)
        return csr_array((costs, others, firsts), shape=(network.total, network.total))

    @cached_property
    def _sorted(self) -> list[tuple[Ids, Any, Any, Floats]]:
        """By sender and by receiver: the links in that order, each node's first, their other ends and their costs."""
        network, orders = self._network, []
        for ends, others in ((network.src, network.dst), (network.dst, network.src)):
            links = np.argsort(ends, kind="stable")
            firsts = ends[links].searchsorted(np.arange(network.total + 1)).astype(np.int32)
            orders.append((links, firsts, others[links].astype(np.int32), network.route_cost[links] + _HOP))
        return orders
