"""Who can talk to whom: the `[topology]` table."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import networkx as nx
import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from netsim.core import draws
from netsim.core.settings import Choice, Count, Probability
from netsim.network.layout import MAX_LINKS, MAX_NODES, Edge, Layout, read_edges, table_of, write_edges


class Topology(Choice, family="topology", default="complete"):
    """A networkx graph on the nodes 0 to `size` - 1.

    An edge may carry `latency` (one way, in seconds) and `bandwidth` (bytes a second), which replace `[link]`'s.
    A node may carry `label`, its original name, and `pos`, its (x, y) in figures.
    """

    random: ClassVar[bool] = False  # whether each repetition has its own graph

    @property
    def size(self) -> int:
        """The number of nodes."""
        raise NotImplementedError

    def links(self) -> float:
        """The expected number of directed links, known without building the graph."""
        raise NotImplementedError

    def graph(self, key: int) -> nx.Graph:
        raise NotImplementedError

    @classmethod
    def _choose(cls, table: Any) -> tuple[type[Self], Any]:
        """A networkx graph stands for the whole table, or for its `edges`."""
        if isinstance(table, nx.Graph):
            table = {"edges": table}
        if isinstance(table, dict) and isinstance(graph := table.get("edges"), nx.Graph):
            table = table_of(graph) | {key: value for key, value in table.items() if key != "edges"}
        return super()._choose(table)


class Generated(Topology):
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] = 10
    """Clients or peers, attackers included. A master is one more."""

    @property
    def size(self) -> int:
        return self.nodes

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.links() > MAX_LINKS:
            raise ValueError(f"{self.links():,.0f} links exceed the limit of {MAX_LINKS:,}; lower `nodes`")
        return self


class Complete(Generated):
    """Every node is linked to every other."""

    kind: Literal["complete"] = "complete"

    def links(self) -> float:
        return self.nodes * (self.nodes - 1)

    def graph(self, key: int) -> nx.Graph:
        return nx.complete_graph(self.nodes)


class ErdosRenyi(Generated):
    """Each pair of nodes is linked with probability p."""

    kind: Literal["erdos_renyi"] = "erdos_renyi"
    p: Probability = 0.5
    """The probability of each edge."""
    directed: bool = False
    """Draw the two directions of a pair separately."""

    random: ClassVar[bool] = True

    def links(self) -> float:
        return self.p * self.nodes * (self.nodes - 1)

    def graph(self, key: int) -> nx.Graph:
        p = self.p if 1 - self.p < 1 else 0  # networkx divides by log(1 - p)
        # The undirected generator visits nodes in order, so more nodes leave the earlier edges as they were.
        upward = nx.fast_gnp_random_graph(self.nodes, p, seed=draws.fold(key, 0))
        if not self.directed:
            return upward
        downward = nx.fast_gnp_random_graph(self.nodes, p, seed=draws.fold(key, 1))
        graph = nx.empty_graph(self.nodes, nx.DiGraph)
        graph.add_edges_from(sorted(edge) for edge in upward.edges)
        graph.add_edges_from(sorted(edge, reverse=True) for edge in downward.edges)
        return graph


class Ring(Generated):
    """Each node is linked to the next, and the last to the first."""

    kind: Literal["ring"] = "ring"
    directed: bool = False
    """Links lead only to the next node."""

    def links(self) -> float:
        return self.nodes * (1 if self.directed else 2)

    def graph(self, key: int) -> nx.Graph:
        shape = nx.cycle_graph if self.nodes > 1 else nx.empty_graph  # a cycle of one is a self-loop
        return shape(self.nodes, nx.DiGraph if self.directed else nx.Graph)


class Star(Generated):
    """Every node is linked to a hub: the master if the protocol has one, otherwise node 0."""

    kind: Literal["star"] = "star"

    def links(self) -> float:
        return 2 * self.nodes

    def graph(self, key: int) -> nx.Graph:
        return nx.star_graph(self.nodes - 1)


class Line(Generated):
    """Each node is linked to the next."""

    kind: Literal["line"] = "line"

    def links(self) -> float:
        return 2 * (self.nodes - 1)

    def graph(self, key: int) -> nx.Graph:
        return nx.path_graph(self.nodes)


class Grid(Generated):
    """Nodes fill rows, and each is linked to those beside, above and below it."""

    kind: Literal["grid"] = "grid"
    columns: Count | None = None
    """The nodes in a row; by default the square root of `nodes`, rounded up. The last row may be short."""

    @property
    def _width(self) -> int:
        return min(self.columns or math.isqrt(self.nodes - 1) + 1, self.nodes)

    def links(self) -> float:
        return 2 * (2 * self.nodes - self._width - math.ceil(self.nodes / self._width))

    def graph(self, key: int) -> nx.Graph:
        graph, width = nx.Graph(), self._width
        graph.add_nodes_from((node, {"pos": (node % width, -(node // width))}) for node in range(self.nodes))
        graph.add_edges_from((node - 1, node) for node in range(self.nodes) if node % width)
        graph.add_edges_from((node - width, node) for node in range(width, self.nodes))
        return graph


class _OfDegree(Generated):
    degree: Count = 4
    """The mean number of neighbours."""

    random: ClassVar[bool] = True

    def links(self) -> float:
        return self.nodes * self.degree

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.degree >= self.nodes:
            raise ValueError(f"`degree` ({self.degree}) must be below `nodes` ({self.nodes})")
        if self.links() % 2:
            raise ValueError(f"no graph has {self.nodes} nodes of degree {self.degree}; make one of the two even")
        return self


class RandomRegular(_OfDegree):
    """Every node has the same number of random neighbours."""

    kind: Literal["random_regular"] = "random_regular"

    def graph(self, key: int) -> nx.Graph:
        absent = self.nodes - 1 - self.degree
        if absent < self.degree:  # networkx retries until the last edges fit, which is rare in a dense graph
            return nx.complement(nx.random_regular_graph(absent, self.nodes, seed=key))
        return nx.random_regular_graph(self.degree, self.nodes, seed=key)


class SmallWorld(_OfDegree):
    """A ring of near neighbours with some edges rewired at random (Watts-Strogatz)."""

    kind: Literal["small_world"] = "small_world"
    degree: Annotated[Count, Field(multiple_of=2)] = 4
    """The mean number of neighbours, which is even."""
    p: Probability = 0.1
    """The probability that an edge is rewired."""

    def graph(self, key: int) -> nx.Graph:
        return nx.watts_strogatz_graph(self.nodes, self.degree, self.p, seed=key)


class ScaleFree(_OfDegree):
    """Nodes join in turn and prefer neighbours that have many (Barabasi-Albert)."""

    kind: Literal["scale_free"] = "scale_free"
    degree: Annotated[Count, Field(multiple_of=2)] = 4
    """The mean number of neighbours in a large graph, which is even: each newcomer brings half as many edges."""

    def links(self) -> float:
        return self.degree * (self.nodes - self.degree // 2)

    def graph(self, key: int) -> nx.Graph:
        return nx.barabasi_albert_graph(self.nodes, self.degree // 2, seed=key)


class RandomGeometric(Generated):
    """Nodes lie at random in the unit square, and are linked when they are close."""

    kind: Literal["random_geometric"] = "random_geometric"
    radius: Annotated[float, Field(gt=0)] = 0.5
    """The longest link, as a share of the square's side."""

    random: ClassVar[bool] = True

    def links(self) -> float:
        r = min(self.radius, 1)  # the formula holds up to 1, where 97.5% of pairs are linked
        return self.nodes * (self.nodes - 1) * (math.pi * r**2 - 8 / 3 * r**3 + r**4 / 2)

    def graph(self, key: int) -> nx.Graph:
        points = draws.uniform(draws.fold(key, np.arange(self.nodes)[:, None], np.arange(2))).tolist()
        return nx.random_geometric_graph(self.nodes, self.radius, pos=dict(enumerate(map(tuple, points))))


class Written(Topology):
    """A list of edges, or a networkx graph given from Python."""

    kind: Literal["graph"] = "graph"
    edges: Annotated[list[Edge], PlainValidator(read_edges, json_schema_input_type=list), PlainSerializer(write_edges)]
    """Pairs of node numbers from 0, as in [[0, 1], [1, 2, { latency = "5 ms", bandwidth = "1 Mbit/s" }]]."""
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] | None = None
    """The number of nodes, needed only if some have no edge."""
    directed: bool = False
    """An edge leads only from its first node to its second."""
    labels: list[str] = Field(default=[])
    """Each node's name in figures."""
    positions: list[Annotated[list[float], Field(min_length=2, max_length=2)]] = Field(default=[])
    """Each node's [x, y] in figures."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        used = {*edge[:2] for edge in self.edges}
        last = max(used, default=0)
        if self.nodes is None and len(used) <= last:
            unused = min(set(range(last + 1)) - used)
            raise ValueError(f"node {unused} has no edge; number the nodes from 0, or set `nodes` to keep it")
        if last >= self.size:
            raise ValueError(f"an edge names node {last}, but with `nodes` = {self.size} the last is {self.size - 1}")
        for name, values in (("labels", self.labels), ("positions", self.positions)):
            if values and len(values) != self.size:
                raise ValueError(f"{len(values)} {name} for {self.size} nodes")
        return self

    @property
    def size(self) -> int:
        return self.nodes or 1 + max(*edge[:2] for edge in self.edges)

    def links(self) -> float:
        return len(self.edges) * (1 if self.directed else 2)

    def graph(self, key: int) -> nx.Graph:
        graph = Layout.of({node: {} for node in range(self.size)}, self.edges, self.directed).graph()
        nx.set_node_attributes(graph, dict(enumerate(self.labels)), "label")
        nx.set_node_attributes(graph, dict(enumerate(map(tuple, self.positions))), "pos")
        return graph
