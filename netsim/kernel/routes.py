"""The links that a message crosses: the direct one, or else the path of least latency that is up."""

from bisect import bisect_left
from functools import cached_property, lru_cache
from math import inf
from typing import Any

import numpy as np
lazy from scipy.sparse import csgraph, csr_array

from netsim.core.spread import Ids
from netsim.network.graph import Network

_HOP = 1e-12  # among paths of equal latency, the one with the fewest hops
_FAR = 1e300  # a search stops short of the links that are down, whose latency is infinite


class Router:
    def __init__(self, network: Network) -> None:
        self._network, self._outages = network, network.outages
        self._senders, self._first_in = network.src.data, network.first_in.data  # which index as Python ints
        self._up: Any = None
        self._valid = (0.0, -inf, 0)  # from when, until when and in which round `_up` holds
        self._tree = lru_cache(16)(self._search)

    def link(self, src: int, dst: int) -> int | None:
        last = self._first_in[dst + 1]
        place = bisect_left(self._senders, src, self._first_in[dst], last)
        return place if place < last and self._senders[place] == src else None

    def is_up(self, link: int, time: float, round: int) -> bool:
        return not self._outages or self._outages.path_cut((link,), time, time, round) == inf

    def path(self, src: int, dst: int, time: float, round: int, always_up: bool = False) -> tuple[int, ...] | None:
        """None if no path is up."""
        link = self.link(src, dst)
        if link is not None and (always_up or self.is_up(link, time, round)):
            return (link,)
        if self._outages and not always_up:
            if time in (self._outages.down_after(src, time), self._outages.down_after(dst, time)):
                return None
            self._refresh(time, round)
        inward = dst == self._network.master  # one tree then serves every client
        root, node = (dst, src) if inward else (src, dst)
        before, links = self._tree(root, inward), []
        while node != root:
            if (next_node := before[node]) < 0:
                return None
            links.append(self.link(node, next_node) if inward else self.link(next_node, node))
            node = next_node
        return tuple(links if inward else reversed(links))  # type: ignore[arg-type]

    def reachable(self, src: int, time: float, round: int) -> Any:
        """By node, whether a path to it is up; None if one is to all."""
        if self._outages:
            self._refresh(time, round)
        elif len(self._network.links_out(src)) == self._network.total - 1:
            return None
        return np.asarray(self._tree(src, False)) >= 0

    def _refresh(self, time: float, round: int) -> None:
        assert self._outages
        since, until, of_round = self._valid
        if not (since <= time < until and round == of_round):
            up = self._outages.cut(np.arange(len(self._senders)), time, time, round) == inf
            self._valid = (time, self._outages.next_change(time), round)
            if not np.array_equal(up, self._up):
                self._up = up
                self._tree.cache_clear()

    def _search(self, root: int, inward: bool) -> Any:
        graph, links = self._graphs[inward]
        if self._up is not None:
            graph.data = np.where(self._up, self._network.route_cost + _HOP, inf)[links]
        return csgraph.dijkstra(graph, indices=root, return_predecessors=True, limit=_FAR)[1].data

    @cached_property
    def _graphs(self) -> list[tuple[Any, Ids]]:
        """The links as a matrix and as its transpose, each with the link behind each entry."""
        network, graphs = self._network, []
        for rows, columns in ((network.src, network.dst), (network.dst, network.src)):
            links = np.argsort(rows, kind="stable")
            firsts = rows[links].searchsorted(np.arange(network.total + 1))
            entries = (network.route_cost[links] + _HOP, columns[links].astype(np.int32), firsts.astype(np.int32))
            graphs.append((csr_array(entries, shape=(network.total, network.total)), links))
        return graphs
