"""The tables that describe the network, and the making of each repetition's `Network` from them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NamedTuple, Self

import networkx as nx
import numpy as np
from pydantic import Field, model_validator

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.settings import Probability, Settings, written
from netsim.core.spread import Of, Spread, edges_of
from netsim.core.units import Rate, Size, Speed, Time
from netsim.network.dynamics import Contacts, Dynamics, Waypoint
from netsim.network.faults import Faults
from netsim.network.graph import Network
from netsim.network.outages import outages_of
from netsim.network.radio import PathLoss, Radio, Receivers
from netsim.network.radio_trace import Measured
from netsim.network.topology import Complete, Star, Topology
from netsim.network.traces import ContactTrace, RssiTrace

_IMPLIED = {"contacts": ("dynamics", "contacts"), "rssi": ("radio", "trace")}  # by the topology's kind


class Link(Settings):
    """Each direction of each edge. Latency, jitter, bandwidth and loss may differ by edge."""

    latency: Annotated[Spread, Of(Time)] = written("5 ms")
    """One way. A message arrives at: send + size / bandwidth + latency + jitter."""
    jitter: Annotated[Spread, Of(Time)] = written(0)
    """Each message is delayed by a further uniform draw from 0 to this."""
    bandwidth: Annotated[Spread, Of(Rate)] = written("100 Mbit/s")
    """Shared by the transfers that overlap on the link."""
    loss: Annotated[Spread, Of(Probability, most=1)] = written(0.0)
    """The probability of losing each packet."""
    packet: Annotated[Size, Field(ge=1)] | None = None
    """The size of a packet; by default a message is one packet. A message that loses any packet is lost."""
    reliable: bool = False
    """Send lost packets again, at a cost in bytes and time. A lossy radio turns it on where a loss would stall."""
    overhead: Size = written(0)
    """Added to the size of every message."""


class Nodes(Settings):
    """The clients or peers. Each key may differ by node."""

    speed: Annotated[Spread, Of(Speed)] = written("1 GFLOP/s")
    """Compute time is FLOPs over this."""
    uplink: Annotated[Spread, Of(Rate)] = written("unlimited")
    """Shared by everything that the node sends."""
    downlink: Annotated[Spread, Of(Rate)] = written("unlimited")
    """Shared by everything that the node receives."""


class Master(Settings):
    """The master, in protocols that have one."""

    speed: Speed = written("unlimited")
    """For aggregation, which is free by default, and for training in `centralized`, where the default is 1 GFLOP/s."""
    uplink: Rate = written("unlimited")
    """Shared by everything that the master sends."""
    downlink: Rate = written("unlimited")
    """Shared by everything that the master receives."""
    node: Annotated[int, Field(ge=0)] | None = None
    """The node that hosts the master. By default it is linked to every node of a star or complete graph, else at 0."""


class _Wiring(NamedTuple):
    graph: nx.Graph
    src: Ids
    dst: Ids
    ends: Ids
    edge: Ids
    given: dict[str, Floats]  # the graph's own link values; NaN where it has none


class Platform(Settings):
    """Everything about the network, and nothing about what runs on it."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Every random draw follows from this."""
    topology: Topology = written({})
    link: Link = written({})
    nodes: Nodes = written({})
    master: Master = written({})
    dynamics: Dynamics | None = None
    """Which edges are up at each time. Without it all are, unless the topology is a contact trace."""
    faults: Faults = written({})
    radio: Radio | None = None
    """Without it there is no radio, unless the topology is a trace of received power."""

    @classmethod
    def _choose(cls, table: Any) -> tuple[type[Self], Any]:
        """A topology that is a trace brings the table that plays it, and is the default `kind` of that table."""
        topology = table.get("topology") if isinstance(table, dict) else None
        kind = topology.get("kind") if isinstance(topology, dict) else getattr(topology, "kind", None)
        if implied := _IMPLIED.get(str(kind).strip().lower()):
            name, default = implied
            if isinstance(keys := table.get(name) or {}, dict):
                table = table | {name: {"kind": default} | keys}
        return cls, table

    @model_validator(mode="after")
    def _host_exists(self) -> Self:
        if (self.master.node or 0) >= self.topology.size:
            raise ValueError(f"master.node is {self.master.node}, but the nodes are 0 to {self.topology.size - 1}")
        return self

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        self.faults.check(self.topology.size)
        if isinstance(self.dynamics, Contacts) and not isinstance(self.topology, ContactTrace):
            raise ValueError('these dynamics play a trace: set topology.kind = "contacts" and topology.path')
        if isinstance(self.radio, Measured) and not isinstance(self.topology, RssiTrace):
            raise ValueError('this radio plays a trace: set topology.kind = "rssi" and topology.path')
        if isinstance(self.radio, PathLoss):
            if isinstance(self.dynamics, Waypoint) and (self.radio.positions or self.radio.area):
                raise ValueError("waypoint dynamics place the nodes, so remove radio.positions and radio.area")
            if (given := len(self.radio.positions)) not in (0, self.topology.size):
                raise ValueError(f"radio.positions has {given} places for {self.topology.size} nodes")
        return self

    @property
    def crashes(self) -> bool:
        """Whether any node may go down."""
        return self.faults.crashes

    def networks(
        self, repetitions: Iterable[int], master: bool, place: Callable[[Ids, int], Mask]
    ) -> Iterator[Network]:
        """A network for each repetition. `place(degrees, repetition)` marks the attackers."""
        wiring = None
        for repetition in repetitions:
            if wiring is None or self.topology.random:
                wiring = self._wire(self.topology.graph(draws.root(self.seed, repetition, "topology")), master)
            network = self._network(wiring, repetition, master, place)
            changes = self.dynamics.changes(network, self.topology) if self.dynamics else None
            network.outages = outages_of(network, changes, self.faults)
            if self.radio and len(network.src):
                signals = self.radio.signals(network, self.topology, self.dynamics)
                network.radio = Receivers(self.radio, network, signals)
            yield network

    def _wire(self, graph: nx.Graph, master: bool) -> _Wiring:
        size = self.topology.size
        hub = master and self.master.node is None and isinstance(self.topology, Star | Complete)
        edges = [] if hub and isinstance(self.topology, Star) else list(graph.edges(data=True))
        pairs = np.fromiter((*edge[:2] for edge in edges), np.int64, 2 * len(edges)).reshape(-1, 2)
        given = np.array([[edge[2].get(name, np.nan) for edge in edges] for name in ("latency", "bandwidth")], float)
        proper = pairs[:, 0] != pairs[:, 1]
        pairs, given = pairs[proper], given[:, proper]
        if not graph.is_directed():
            pairs, given = np.concatenate([pairs, pairs[:, ::-1]]), np.tile(given, 2)
        if master:
            hosts = np.arange(size) if hub else np.array([self.master.node or 0])
            spokes = np.stack([hosts, np.full_like(hosts, size)], 1)
            pairs = np.concatenate([pairs, spokes, spokes[:, ::-1]])
            given = np.pad(given, ((0, 0), (0, 2 * len(hosts))), constant_values=np.nan)
        order = np.argsort(pairs[:, 1] << 32 | pairs[:, 0])
        src, dst = pairs[order, 0], pairs[order, 1]
        real = hub | (np.maximum(src, dst) < size)
        edge = np.full(len(src), -1)
        ends, edge[real] = edges_of(src[real], dst[real])
        return _Wiring(graph, src, dst, ends, edge, {"latency": given[0, order], "bandwidth": given[1, order]})

    def _network(self, wiring: _Wiring, repetition: int, master: bool, place: Callable[[Ids, int], Mask]) -> Network:
        size = self.topology.size
        graph, src, dst, ends, edge, given = wiring
        values: dict[str, Any] = {}
        for name, ideal in (("latency", 0), ("jitter", 0), ("bandwidth", np.inf), ("loss", 0)):
            key = draws.root(self.seed, repetition, name)
            by_edge = getattr(self.link, name).by_edge(f"link.{name}", key, ends, master=size)
            values[name] = np.append(by_edge, ideal)[edge]
            if name in given:
                values[name] = np.where(np.isnan(given[name]), values[name], given[name])
        for name in ("speed", "uplink", "downlink"):
            by_node = getattr(self.nodes, name).by_node(f"nodes.{name}", draws.root(self.seed, repetition, name), size)
            values[name] = np.append(by_node, [getattr(self.master, name)] * master)
        degrees = np.bincount(src[edge >= 0], minlength=size)[:size]
        attackers = np.append(place(degrees, repetition), np.zeros(int(master), bool))
        master_id = size if master else None
        return Network(
            self.seed, repetition, graph, size, master_id, src, dst, ends, edge, **values, attackers=attackers
        )
