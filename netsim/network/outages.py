"""A changing graph and faults, joined into the `Outages` that the kernel asks."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import inf
from operator import itemgetter
from typing import Any

import numpy as np

from netsim.core.arrays import Floats, Ids, Mask
from netsim.network.dynamics import Changes
from netsim.network.faults import Faults
from netsim.network.graph import Network, Outages
from netsim.network.steps import remembered, whole
from netsim.network.timelines import NEVER, Timeline


def outages_of(network: Network, changes: Changes | None, faults: Faults) -> Outages | None:
    nodes, partitions = faults.of_nodes(network), faults.of_links(network)
    graph = _Graph(network, changes) if changes else None
    return _Faulty(network, graph, nodes, partitions) if nodes or partitions else graph


class _Graph:
    """Edges come and go in steps, and nodes stay up."""

    def __init__(self, network: Network, changes: Changes) -> None:
        self._pace, up, self._last = changes
        edge = network.edge
        self._down = remembered(lambda step: np.concatenate([~up(step), [False]]).take(edge), len(edge))

    def cut(self, links: Ids, start: Any, end: Any, round: int) -> Floats:
        if self._pace.rounds:
            return np.where(self._down(self._round_step(round))[links], start, inf)
        if not links.size:
            return np.full(links.shape, inf)
        step, closing = self._step(float(start.min()) if isinstance(start, np.ndarray) else start)
        if (end.max() if isinstance(end, np.ndarray) else end) < closing:
            return np.where(self._down(step)[links], start, inf)
        cuts: Any = inf
        while True:
            cuts = np.minimum(cuts, np.where(self._down(step)[links] & (start < closing), start, inf))
            start = np.maximum(start, closing)
            start = np.where((cuts == inf) & (start <= end), start, inf)
            if (earliest := float(start.min())) == inf:
                return cuts
            step, closing = self._step(earliest)

    def path_cut(self, links: Sequence[int], start: float, end: float, round: int) -> float:
        step, closing = (self._round_step(round), inf) if self._pace.rounds else self._step(start)
        while not any(map(self._down(step).item, links)):
            if closing > end:
                return inf
            start, (step, closing) = closing, self._step(closing)
        return start

    def spans(self, nodes: Ids, times: Floats) -> tuple[Floats, Floats]:
        never = np.full(np.broadcast(nodes, times).shape, inf)
        return never, never

    def next_change(self, time: float) -> float:
        return inf if self._pace.rounds else self._step(time)[1]

    def down_after(self, node: int, time: float) -> float:
        return inf

    def up_after(self, node: int, time: float) -> float:
        return time

    def _round_step(self, round: int) -> int:
        return int(min(self._pace.step(0, round), self._last))

    def _step(self, time: float) -> tuple[int, float]:
        """The step that holds a time, and its end."""
        step = whole(time, self._pace.seconds)
        return (step, (step + 1) * self._pace.seconds) if step < self._last else (int(self._last), inf)


class Watch:
    """Keeps each item's next outage, which answers every query from the time it was found until it ends."""

    def __init__(self, count: int, find: Callable[[Ids, Floats], Floats]) -> None:
        self._find = find
        self._known = np.full((count, 3), inf)  # found at, start, end

    def span(self, items: Any, times: Any) -> tuple[Floats, Floats]:
        known = self._known.take(items, axis=0)
        stale = (times < known[..., 0]) | (times >= known[..., 2])
        if np.count_nonzero(stale):
            items, times = np.broadcast_arrays(items, times)
            known, stale = self._known.take(items, axis=0), stale & (times < inf)
            items, times = items[stale], times[stale]
            known[stale] = self._known[items] = np.vstack([times, self._find(items, times)]).T
        return known[..., 1], known[..., 2]


class _SingleWatch:
    """The same for one item at a time, in plain floats."""

    def __init__(self, count: int, timelines: Sequence[Timeline]) -> None:
        self._timelines = timelines
        self._known = [(inf, inf, inf)] * count

    def span(self, item: int, time: float) -> tuple[float, float]:
        found, start, end = self._known[item]
        if not found <= time < end and time < inf:
            start, end = min([line.span_of(item, time) for line in self._timelines], key=itemgetter(0), default=NEVER)
            self._known[item] = (time, start, end)
        return start, end


def _earliest(spans: Iterable[Any], count: int) -> Floats:
    first, *others = list(spans) or [np.full((2, count), inf)]
    return reduce(lambda best, other: np.where(other[0] < best[0], other, best), others, first)


class _Faulty:
    """Nodes crash and partitions cut links, on top of a graph that may change."""

    def __init__(
        self, network: Network, graph: _Graph | None, nodes: list[Timeline], partitions: list[tuple[Mask, Timeline]]
    ) -> None:
        self._src, self._dst, self._graph, self._partitions = network.src, network.dst, graph, partitions
        self._timelines = nodes + [timeline for _, timeline in partitions]
        self._nodes = Watch(network.total, lambda ids, at: _earliest((line.span(ids, at) for line in nodes), len(ids)))
        self._links = Watch(len(network.src), self._link_spans)
        self._node = _SingleWatch(network.total, nodes)
        self._splits = [(crossing, _SingleWatch(1, [timeline])) for crossing, timeline in partitions]
        self._quiet = (inf, inf)  # no fault starts or ends between these times

    def cut(self, links: Ids, start: Any, end: Any, round: int) -> Floats:
        cuts = np.maximum(self._links.span(links, start)[0], start)
        cuts = np.where(cuts <= end, cuts, inf)
        return np.minimum(cuts, self._graph.cut(links, start, end, round)) if self._graph else cuts

    def path_cut(self, links: Sequence[int], start: float, end: float, round: int) -> float:
        cut = self._node.span(self._src.item(links[0]), start)[0]
        for link in links:
            if (down := self._node.span(self._dst.item(link), start)[0]) < cut:
                cut = down
        for crossing, watch in self._splits:
            if any(map(crossing.item, links)):
                cut = min(cut, watch.span(0, start)[0])
        cut = inf if cut > end else max(cut, start)
        return min(cut, self._graph.path_cut(links, start, end, round)) if self._graph else cut

    def spans(self, nodes: Ids, times: Floats) -> tuple[Floats, Floats]:
        return self._nodes.span(nodes, times)

    def next_change(self, time: float) -> float:
        if not self._quiet[0] <= time < self._quiet[1]:
            self._quiet = time, min(timeline.next_change(time) for timeline in self._timelines)
        return min(self._quiet[1], self._graph.next_change(time) if self._graph else inf)

    def down_after(self, node: int, time: float) -> float:
        return max(self._node.span(node, time)[0], time)

    def up_after(self, node: int, time: float) -> float:
        while time < inf and (span := self._node.span(node, time))[0] <= time:
            time = span[1]
        return time

    def _link_spans(self, links: Ids, times: Floats) -> Floats:
        starts, ends = self._nodes.span(np.stack([self._src[links], self._dst[links]]), times)
        spans: list[Any] = list(zip(starts, ends, strict=True))
        for crossing, timeline in self._partitions:
            spans.append(np.where(crossing[links], timeline.span(np.zeros_like(links), times), inf))
        return _earliest(spans, len(links))
