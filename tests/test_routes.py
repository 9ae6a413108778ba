"""Paths under outages, against networkx."""

from math import inf

import networkx as nx
import numpy as np
import pytest

from netsim.kernel import routes
from netsim.kernel.routes import Router
from netsim.network.platform import Platform
from tests.simulating import run

CHURN = {"crash": {"mean_up": "2 s", "mean_down": "1 s"}}
UNEQUAL = {"kind": "uniform", "low": "1 ms", "high": "9 ms"}
GRAPHS = {
    "regular": {"topology": {"kind": "random_regular", "nodes": 40, "degree": 4}},
    "directed": {"topology": {"kind": "erdos_renyi", "nodes": 40, "p": 0.08, "directed": True}},
    "changing": {"topology": {"kind": "grid", "nodes": 36}, "dynamics": {"kind": "markov", "period": "0.3 s"}},
    "hub": {"topology": {"nodes": 8}, "dynamics": {"kind": "redraw", "p": 0.4, "period": 1}},
}


def graph_at(network, time, round):
    links = np.flatnonzero(network.outages.cut(np.arange(len(network.src)), time, time, round) == inf)
    graph = nx.empty_graph(network.total, nx.DiGraph)
    graph.add_weighted_edges_from(zip(network.src[links], network.dst[links], network.latency[links], strict=True))
    return graph


@pytest.mark.parametrize("steps_a_link", [0, 0.1, 100], ids=["trees", "both", "single searches"])
@pytest.mark.parametrize("latency", ["5 ms", UNEQUAL], ids=["equal", "unequal"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_path_is_up_and_direct_or_of_least_latency(name, latency, steps_a_link, monkeypatch):
    monkeypatch.setattr(routes, "_FEW_LINKS", 0 if steps_a_link else 10**6)
    monkeypatch.setattr(routes, "_LINKS_A_STEP", 1 / (steps_a_link or 1))
    platform = Platform.model_validate(GRAPHS[name] | {"link": {"latency": latency}, "faults": CHURN})
    network = next(platform.networks([0], True, lambda degrees, _: np.zeros(len(degrees), bool)))
    router, master, random, routed = Router(network), network.master, np.random.default_rng(0), 0
    for round, time in enumerate(np.linspace(0, 9, 60).tolist(), 1):
        graph, (one, other) = graph_at(network, time, round), random.choice(network.size, 2, False).tolist()
        for src, dst in ((master, one), (one, master), (other, master), (master, other), (one, other)):
            if not (path := router.path(src, dst, time, round)):
                assert not nx.has_path(graph, src, dst)
                continue
            nodes = [src, *network.dst[list(path)]]
            assert network.src[list(path)].tolist() == nodes[:-1] and nodes[-1] == dst and nx.is_path(graph, nodes)
            if graph.has_edge(src, dst):
                assert len(path) == 1
            else:
                least = nx.dijkstra_path_length(graph, src, dst)
                assert nx.path_weight(graph, nodes, "weight") == pytest.approx(least, abs=1e-10)
                routed += 1
        assert set(np.flatnonzero(router.reachable(master, time, round))) == nx.descendants(graph, master)
    assert routed >= 5


def test_a_master_outwaits_its_host_however_often_the_others_crash(monkeypatch):
    monkeypatch.setattr("netsim.kernel.event._PATIENCE", 5)
    crashes = [{"nodes": [0], "at": 0, "recover": "9 s"}, {"nodes": [2], "mean_up": "0.1 s", "mean_down": "0.1 s"}]
    data = {"kind": "arrays", "x": np.eye(20), "y": np.arange(20) % 2}
    table = {"rounds": 1, "topology": {"kind": "line", "nodes": 3}, "faults": {"crash": crashes}, "data": data}
    metrics = run(timing_only=True, protocol="fedavg", **table).metrics
    assert metrics["empty_rounds"] == 0 and 9 < metrics["virtual_time_s"] < 9.5
