"""A graph that is given and not generated: as plain lists, and as a scenario writes it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import networkx as nx
import numpy as np

from netsim.core.settings import unknown
from netsim.core.units import RATE, TIME

MAX_NODES = 1_000_000
MAX_LINKS = 20_000_000
EDGE_UNITS = {"latency": TIME, "bandwidth": RATE}

Edge = tuple[Any, Any, dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    """A given graph as plain lists: each node's attributes, and distinct edges between node numbers."""

    nodes: list[dict[str, Any]]
    edges: list[Edge]
    directed: bool

    @classmethod
    def of(cls, nodes: Mapping[Any, dict[str, Any]], edges: Iterable[Edge], directed: bool) -> Self:
        """Numbers the nodes, drops self-loops, and merges parallel edges into the best that they offer."""
        names = list(nodes)
        if all(str(name).removeprefix("-").isdecimal() for name in names):
            names.sort(key=int)
        numbers = {name: number for number, name in enumerate(names)}
        merged: dict[tuple[int, int], dict[str, float]] = {}
        for source, target, values in edges:
            u, v = numbers[source], numbers[target]
            pair = (u, v) if directed or u < v else (v, u)
            if earlier := merged.get(pair):
                values = earlier | values
                for name, value in earlier.items():
                    values[name] = (min if name == "latency" else max)(value, values[name])
            if u != v:
                merged[pair] = values
        layout = cls([nodes[name] for name in names], [(u, v, values) for (u, v), values in merged.items()], directed)
        if not names:
            raise ValueError("the graph has no nodes")
        if len(names) > MAX_NODES or layout.links() > MAX_LINKS:
            raise ValueError(f"the graph exceeds the limit of {MAX_NODES:,} nodes and {MAX_LINKS:,} links")
        return layout

    def links(self) -> int:
        return len(self.edges) * (1 if self.directed else 2)

    def graph(self) -> nx.Graph:
        graph = nx.DiGraph() if self.directed else nx.Graph()
        graph.add_nodes_from(enumerate(self.nodes))
        graph.add_edges_from(self.edges)
        return graph


def read_edges(written: object) -> list[Edge]:
    if not isinstance(written, list | tuple):
        raise ValueError('expected a list such as [[0, 1], [1, 2, { latency = "5 ms" }]]')
    edges: list[Edge] = []
    for edge in written:
        match edge:
            case [int(u), int(v)] if 0 <= u < MAX_NODES and 0 <= v < MAX_NODES:
                edges.append((u, v, {}))
            case [int(u), int(v), dict(values)] if 0 <= u < MAX_NODES and 0 <= v < MAX_NODES:
                edges.append((u, v, _quantities(u, v, values)))
            case _:
                raise ValueError(
                    f'{edge!r} is not an edge; write [0, 1] or [0, 1, {{ latency = "5 ms" }}], '
                    f"with node numbers from 0 to {MAX_NODES - 1}"
                )
    return edges


def _quantities(u: object, v: object, values: dict[str, Any]) -> dict[str, float]:
    try:
        return {name: EDGE_UNITS[name].parse(value) for name, value in values.items()}
    except (KeyError, ValueError) as error:
        cause = unknown("key", error.args[0], EDGE_UNITS) if isinstance(error, KeyError) else error
        raise ValueError(f"edge [{u!r}, {v!r}]: {cause}") from None


def write_edges(edges: list[Edge]) -> list[list[Any]]:
    return [
        [u, v, {name: EDGE_UNITS[name].format(value) for name, value in values.items()}] if values else [u, v]
        for u, v, values in edges
    ]


def table_of(graph: nx.Graph) -> dict[str, Any]:
    """The `graph` table for a networkx graph, whose bare numbers are seconds and bytes a second."""

    def spelled(name: str, value: object) -> object:
        return EDGE_UNITS[name].format(float(value)) if isinstance(value, Real) else value

    edges = (
        (u, v, _quantities(u, v, {name: spelled(name, data[name]) for name in EDGE_UNITS if name in data}))
        for u, v, data in graph.edges(data=True)
    )
    nodes = {name: {"label": name} | data for name, data in graph.nodes(data=True)}
    layout = Layout.of(nodes, edges, graph.is_directed())
    labels = [str(node["label"]) for node in layout.nodes]
    placed = all(np.shape(node.get("pos", ())) == (2,) for node in layout.nodes)
    return {
        "kind": "graph",
        "nodes": len(nodes),
        "edges": write_edges(layout.edges),
        "directed": layout.directed,
        "labels": [] if labels == [str(number) for number in range(len(nodes))] else labels,
        "positions": [[float(x) for x in node["pos"]] for node in layout.nodes] if placed else [],
    }
