"""Which edges of the topology are up in each step: the `[dynamics]` table."""

from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from netsim.core import draws
from netsim.core.arrays import Mask
from netsim.core.errors import InputError
from netsim.core.settings import Choice, Probability, written
from netsim.core.spread import Of, Spread, address
from netsim.core.units import Distance, Time, Velocity
from netsim.network.graph import Network
from netsim.network.layout import MAX_NODES
from netsim.network.mobility import Points, Walk
from netsim.network.steps import Duration, Pace, Period, remembered
from netsim.network.topology import Topology
from netsim.network.traces import ContactTrace

Pair = Annotated[list[Annotated[int, Field(ge=0, le=MAX_NODES)]], Field(min_length=2, max_length=2)]


class Changes(NamedTuple):
    """One repetition's graphs. `up(step)` marks the edges that are up, and stays as it is from step `last` on."""

    pace: Pace
    up: Callable[[int], Mask]
    last: float = inf


class Dynamics(Choice, family="dynamics", default="redraw"):
    """The topology holds every possible edge, and this table says which are up. Both directions go together."""

    def changes(self, network: Network, topology: Topology) -> Changes | None:
        raise NotImplementedError


class Static(Dynamics):
    """Every edge is always up, as without this table."""

    kind: Literal["static"] = "static"

    def changes(self, network: Network, topology: Topology) -> None:
        return None


class _Periodic(Dynamics):
    period: Period = written(1)
    """How long each graph lasts: a whole number of rounds, or a time such as "2 s"."""


def _edge_keys(network: Network) -> draws.Keys:
    key = draws.root(network.seed, network.repetition, "dynamics")
    return draws.fold(key, *address(network.ends, network.master))


class Redraw(_Periodic):
    """Each edge is up with probability p, afresh in every period."""

    kind: Literal["redraw"] = "redraw"
    p: Probability = 0.5
    """The probability that an edge is up."""

    def changes(self, network: Network, topology: Topology) -> Changes:
        keys, last = _edge_keys(network), inf if 0 < self.p < 1 else 0
        return Changes(self.period, lambda step: draws.uniform(draws.fold(keys, step)) < self.p, last)


class Markov(_Periodic):
    """Each edge goes down and comes up as a Markov chain, which starts in its long-run state."""

    kind: Literal["markov"] = "markov"
    p_down: Annotated[float, Field(ge=1e-9, le=1)] = 0.1
    """The probability that an edge that is up is down in the next period."""
    p_up: Annotated[float, Field(ge=1e-9, le=1)] = 0.1
    """The probability that an edge that is down is up in the next period."""

    def changes(self, network: Network, topology: Topology) -> Changes:
        keys = _edge_keys(network)

        @lru_cache(64)
        def up(step: int) -> Mask:
            """Draws the powers of two, then midpoints given both ends, so that any step is a few draws away."""
            gap = step & -step
            if step == 0:
                chance: Any = self._share
            elif step == gap:
                chance = self._transitions(step - step // 2)[:, 1].take(up(step // 2))
            else:
                moves = self._transitions(gap)
                midway = np.outer(moves[:, 1], moves[1]) / np.maximum(moves @ moves, 1e-300)
                chance = midway.take(2 * up(step - gap).view(np.int8) + up(step + gap))
            return draws.uniform(draws.fold(keys, step)) < chance

        return Changes(self.period, up)

    @property
    def _share(self) -> float:
        return self.p_up / (self.p_up + self.p_down)

    def _transitions(self, steps: int) -> Any:
        """`[from, to]` over so many steps, where 1 is up."""
        share, mixed = self._share, 1 - (1 - self.p_up - self.p_down) ** steps
        rise, fall = share * mixed, (1 - share) * mixed
        return np.array([[1 - rise, rise], [fall, 1 - fall]])


class Schedule(_Periodic):
    """A written list of graphs, one for each period."""

    kind: Literal["schedule"] = "schedule"
    graphs: Annotated[list[list[Pair]], Field(min_length=1)]
    """The edges that are up in each period, as in [[[0, 1], [1, 2]], [[0, 2]]]. A master's number is `nodes`."""
    repeat: bool = True
    """Start again after the last graph. Otherwise it stays."""

    def changes(self, network: Network, topology: Topology) -> Changes:
        edges = []
        for number, graph in enumerate(self.graphs, 1):
            u, v = np.array(graph, np.int64).reshape(-1, 2).T
            edges.append(np.append(network.edge, -1)[np.maximum(network.find(u, v), network.find(v, u))])
            if (edges[-1] < 0).any():
                cause = f"the topology has no edge {graph[edges[-1].argmin()]}"
                raise InputError(f"dynamics.graphs, graph {number}: {cause}; topology.kind is {topology.kind!r}")

        def up(step: int) -> Mask:
            return np.bincount(edges[step % len(edges)], minlength=network.ends.shape[1]) > 0

        return Changes(self.period, up, inf if self.repeat and len(edges) > 1 else len(edges) - 1)


class Contacts(Dynamics):
    """An edge is up while the topology's contact trace has a contact on it."""

    kind: Literal["contacts"] = "contacts"
    period: Period | None = None
    """How long each graph lasts: a whole number of rounds, or a time. By default the trace plays in real time."""
    stride: Duration | None = None
    """How much of the trace each graph covers: by default `period` if that is a time, else the trace's resolution."""
    repeat: bool = True
    """Start again at the end of the trace. Otherwise every edge stays down."""

    def changes(self, network: Network, topology: Topology) -> Changes:
        assert isinstance(topology, ContactTrace)
        trace = topology.read()
        stride = self.stride or (self.period and self.period.seconds) or topology.resolution
        # The margin keeps a contact that ends on a boundary, give or take rounding, out of the next step.
        first = np.floor(trace.start / stride + 1e-4)
        after = np.maximum(np.ceil(trace.end / stride - 1e-4), first + 1)
        edge, steps, longest = network.edge[network.find(trace.src, trace.dst)], int(after.max()), (after - first).max()

        def up(step: int) -> Mask:
            step = step % steps if self.repeat else step
            near = slice(*first.searchsorted([step - longest, step], "right"))
            return np.bincount(edge[near][after[near] > step], minlength=network.ends.shape[1]) > 0

        return Changes(self.period or Pace(seconds=stride), up, inf if self.repeat else steps)


class Waypoint(_Periodic):
    """Nodes move between random points of a square, and an edge is up while its ends are in range."""

    kind: Literal["waypoint"] = "waypoint"
    area: Annotated[Distance, Field(ge=1)] = written("100 m")
    """The side of the square. A master that no node hosts sits in the middle."""
    range: Distance = written("50 m")
    """The longest link."""
    speed: Annotated[Spread, Of(Velocity)] = written("2 m/s")
    """How fast a node moves. It may differ by node."""
    pause: Time = written(0)
    """How long a node rests at each point."""
    stride: Duration | None = None
    """How much movement lies between two graphs: by default `period` if that is a time, else 10 s."""

    def changes(self, network: Network, topology: Topology) -> Changes:
        places, (u, v) = self.places(network), network.ends
        return Changes(self.period, lambda step: np.abs(places(step)[u] - places(step)[v]) <= self.range)

    def places(self, network: Network, purpose: str = "places") -> Callable[[int], Points]:
        """Each node's position in a step, and then the middle of the square. Each `purpose` has its own walks."""
        key = draws.root(network.seed, network.repetition, purpose)
        speed = self.speed.by_node("dynamics.speed", draws.fold(key, 0), network.size)
        walk = Walk(draws.fold(key, 1, np.arange(network.size)), self.area, speed, self.pause)
        stride, middle = self.stride or self.period.seconds or 10.0, [self.area * (0.5 + 0.5j)]
        return remembered(lambda step: np.concatenate([walk.at(step * stride), middle]), 16 * network.total)
