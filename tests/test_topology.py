import math
import tomllib
from itertools import combinations

import networkx as nx
import numpy as np
import pytest
import tomli_w
from pydantic import ValidationError

from netsim.core.settings import Settings
from netsim.network.topology import Topology

GENERATED = ["complete", "erdos_renyi", "ring", "star", "line", "grid"]
GENERATED += ["random_regular", "small_world", "scale_free", "random_geometric"]
KEY = 2**64 - 3


def build(kind, key=KEY, **keys):
    return Topology.model_validate({"kind": kind, **keys}).graph(key)


def pairs(graph):
    return {tuple(sorted(edge)) for edge in graph.edges}


@pytest.mark.parametrize("kind", GENERATED)
def test_a_generated_graph_is_simple_repeatable_and_as_large_as_announced(kind):
    topology = Topology.model_validate({"kind": kind, "nodes": 150})
    graph = topology.graph(KEY)
    assert list(graph) == list(range(topology.size)) == list(range(150))
    assert nx.number_of_selfloops(graph) == 0
    assert nx.utils.graphs_equal(graph, topology.graph(KEY))
    assert (pairs(graph) != pairs(topology.graph(1))) == topology.random
    tolerance = 0.15 if kind in ("erdos_renyi", "random_geometric", "star") else 0
    assert topology.links() == pytest.approx(2 * graph.number_of_edges(), rel=tolerance)


@pytest.mark.parametrize("kind", ["complete", "erdos_renyi", "ring", "star", "line", "grid", "random_geometric"])
def test_one_node_has_no_edge(kind):
    graph = build(kind, nodes=1)
    assert (list(graph), list(graph.edges)) == ([0], [])


def test_a_grid_fills_rows_and_may_end_in_a_short_one():
    assert pairs(build("grid", nodes=5, columns=3)) == {(0, 1), (1, 2), (3, 4), (0, 3), (1, 4)}
    assert nx.is_isomorphic(build("grid", nodes=16), nx.grid_2d_graph(4, 4))
    assert pairs(build("grid", nodes=3, columns=9)) == pairs(build("line", nodes=3)) == {(0, 1), (1, 2)}


@pytest.mark.parametrize("degree", [1, 10, 50, 97, 99])
def test_a_regular_graph_has_one_degree(degree):
    assert {count for _, count in build("random_regular", nodes=100, degree=degree).degree} == {degree}


def test_a_small_world_without_rewiring_is_a_ring_lattice():
    assert pairs(build("small_world", nodes=9, degree=4, p=0)) == pairs(nx.circulant_graph(9, [1, 2]))


def test_a_geometric_graph_links_the_close_pairs_and_keeps_places_when_it_grows():
    graph = build("random_geometric", nodes=60, radius=0.2)
    pos = dict(graph.nodes(data="pos"))
    assert all(0 <= x < 1 for point in pos.values() for x in point)
    assert pairs(graph) == {(u, v) for u, v in combinations(pos, 2) if math.dist(pos[u], pos[v]) <= 0.2}
    assert pos.items() <= dict(build("random_geometric", nodes=80).nodes(data="pos")).items()


def test_written_edges_carry_quantities():
    graph = build("graph", edges=[[0, 1], [2, 1, {"latency": "5 ms", "bandwidth": "8 Mbit/s"}], [2, 2]], nodes=4)
    assert list(graph) == [0, 1, 2, 3]
    assert list(graph.edges(data=True)) == [(0, 1, {}), (1, 2, {"latency": 0.005, "bandwidth": 1e6})]


def test_whole_number_names_keep_their_order():
    graph = Topology.model_validate(nx.Graph([(10, 2), (2, 0)])).graph(0)
    assert dict(graph.nodes(data="label")) == {0: "0", 1: "2", 2: "10"}
    assert pairs(graph) == {(0, 1), (1, 2)}


@pytest.mark.parametrize("shape", [nx.Graph, nx.DiGraph, nx.MultiGraph])
def test_a_networkx_graph_survives_a_stored_scenario(shape):
    class Scenario(Settings):
        topology: Topology

    given = shape()
    given.add_nodes_from((name, {"pos": np.array([x / 3, 1])}) for x, name in enumerate(["b", (0, 1), "a", "alone"]))
    given.add_edge("a", "b", latency=np.float64(1 / 300), bandwidth=1e6 / 7, colour=object())
    given.add_edge("b", (0, 1), latency="2 ms", bandwidth=math.inf)
    scenario = Scenario.model_validate({"topology": given})
    stored = Scenario.model_validate(tomllib.loads(tomli_w.dumps(scenario.model_dump())))
    assert stored == scenario == Scenario.model_validate({"topology": {"kind": "graph", "edges": given}})
    graph = stored.topology.graph(0)
    assert graph.is_directed() == given.is_directed()
    assert graph.edges[2, 0] == {"latency": 1 / 300, "bandwidth": 1e6 / 7}
    assert graph.edges[0, 1] == {"latency": 0.002, "bandwidth": math.inf}
    assert (len(graph), graph.number_of_edges()) == (4, 2)
    assert graph.nodes[1] == {"label": "(0, 1)", "pos": (1 / 3, 1)}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"kind": "random_regular", "nodes": 5, "degree": 3}, "make one of the two even"),
        ({"kind": "small_world", "nodes": 4, "degree": 4}, "must be below"),
        ({"kind": "scale_free", "degree": 3}, "multiple of 2"),
        ({"kind": "random_geometric", "nodes": 100_000}, "exceed the limit"),
        ({"kind": "graph", "edges": []}, "node 0 has no edge"),
        ({"kind": "graph", "edges": [[1, 2]]}, "number the nodes from 0"),
        ({"kind": "graph", "edges": [[0, 2]], "nodes": 2}, "names node 2"),
        ({"kind": "graph", "edges": [["a", "b"]]}, "is not an edge"),
        ({"kind": "graph", "edges": [[0, 1, {"latency": 5}]]}, "needs a unit"),
        ({"kind": "graph", "edges": [[0, 1, {"latancy": "5 ms"}]]}, "did you mean 'latency'"),
        ({"kind": "graph", "edges": [[0, 1]], "labels": ["a"]}, "1 labels for 2 nodes"),
        (nx.Graph(), "no nodes"),
        (nx.Graph([("a", "b", {"latency": -1})]), r"edge \['a', 'b'\]: a time cannot be negative"),
        (nx.Graph([(0, 1, {"latency": math.nan})]), "is not a time"),
    ],
)
def test_impossible_settings_are_refused_with_the_cause(table, cause):
    with pytest.raises(ValidationError, match=cause):
        Topology.model_validate(table)


@pytest.mark.parametrize("directed", [False, True])
def test_a_probability_below_rounding_gives_no_edges(directed):
    graph = Topology.model_validate({"kind": "erdos_renyi", "nodes": 5, "p": 1e-20, "directed": directed}).graph(0)
    assert (len(graph), len(graph.edges)) == (5, 0)
