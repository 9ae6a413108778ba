import gzip
import math
import subprocess
import sys
from contextlib import suppress

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netsim.core.errors import InputError
from netsim.network import topology_files
from netsim.network.topology import Topology

GML = """# a graph [ in a comment
graph [
  node [ id 7 label "Zürich" Longitude 0 Latitude 0 ]
  node [ id 3 label "Zürich" Longitude 0 Latitude 90.0 ]
  node [ id 9 ]
  node [ id 12 label "drawn" graphics [ x 1 y 2 ] ]
  edge [ source 7 target 3 ]
  edge [ source 3 target 9 ]
  edge [ source 9 target 9 ]
  edge [ source 9 target 12 latency_s 4e-3 bandwidth "16 bit/s" ]
  edge [ source 12 target 9 latency_s 0.005 bandwidth "24 bit/s" ]
]
"""
ROUND_TRIPS = {"kind": "matrix", "unit": "ms", "round_trip": True}


@pytest.fixture
def load(tmp_path):
    def load(name, content, **keys):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(content)
        topology = Topology.model_validate({"kind": "file", "path": str(tmp_path / name)} | keys)
        graph = topology.graph(0)
        assert list(graph) == list(range(topology.size))
        assert topology.links() == graph.to_directed().number_of_edges()
        return graph

    return load


def latencies(graph):
    return {(u, v): latency for u, v, latency in graph.edges(data="latency")}


@pytest.mark.parametrize(("name", "content"), [("a.gml", GML), ("a.GML.gz", gzip.compress(GML.encode(), mtime=0))])
def test_gml_with_every_ordinary_quirk(load, name, content):
    graph = load(name, content)
    assert [label for _, label in graph.nodes(data="label")] == ["Zürich", "Zürich", "9", "drawn"]
    assert [pos for _, pos in graph.nodes(data="pos")] == [(0, 90), (0, 0), None, (1, 2)]
    assert latencies(graph) == {(0, 1): pytest.approx(math.pi / 2 * 6371 / 200_000), (0, 2): None, (2, 3): 0.004}
    assert graph.edges[2, 3]["bandwidth"] == 3


def test_the_files_latencies_can_be_ignored(load):
    assert set(latencies(load("a.gml", GML, geographic=False, latency_from="none")).values()) == {None}


def test_graphml_keeps_direction_and_defaults(load):
    written = nx.DiGraph([("b", "a", {"lag": 2.0}), ("a", "b", {})], edge_default={"lag": 7.0})
    graph = load("a.graphml", "\n".join(nx.generate_graphml(written)), latency_from="lag", latency_unit="ms")
    assert latencies(graph) == {(0, 1): 0.002, (1, 0): 0.007}


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("10 2 1.5\n2 30 4\n30 30 1\n", {"latency_unit": "ms"}),
        ("\ufeff% note\r\n10\t2\t1.5\r\n\r\n2\t30\t4 # slow\r\n30\t2\t9", {"latency_unit": "ms"}),
        ("10;2;1,5\n2;30;4\n;;\n", {"latency_unit": "ms"}),
        ("10 2 1.5 ms 1 Mbit/s\n2 30 4ms 1Mbps\n", {}),
        ("10 2 {'latency': 0.0015, 'x': 1}\n2 30 {'latency': 0.004}\n30 30 {}\n", {"latency_unit": "s"}),
        ("source target cost delay\n10 2 0 1.5\n2 30 0 4\n", {"latency_unit": "ms"}),
        ("Links\nLatency (ms);From;To\n1,5;10;2\n4;2;30\n", {}),
        ('src,dst,latency\n"10",2,1.5 ms\n2,30,4 ms\n', {}),
    ],
)
def test_spellings_of_one_edge_list(load, content, keys):
    graph = load("edges.txt", content, **keys)
    assert dict(graph.nodes(data="label")) == {0: "2", 1: "10", 2: "30"}
    assert latencies(graph) == {(0, 1): 0.0015, (0, 2): 0.004}


def test_an_edge_list_may_be_directed_and_name_its_nodes(load):
    graph = load("edges.csv", 'New York,Oslo\n"Paris, TX",New York\n', directed=True)
    assert [label for _, label in graph.nodes(data="label")] == ["New York", "Oslo", "Paris, TX"]
    assert list(graph.edges) == [(0, 1), (2, 0)]


@pytest.mark.parametrize(
    "content",
    [
        "0 2 4\n2 0 -1\n4 -1 0\n",
        "# ms\n\t2\t4\n2\t\t\n4\t\t\n",
        "0;2,0;4;\n2;0;NaN;\n4;NaN;0;\n",
        ",2.0,4\n2,0,\n4,,0\n",
        "a,b,c\n0,2,4\n2,0,\n4,,0\n",
        "host,a,b,c\na,0,2,4\nb,2,0,inf\nc,4,inf,0\n",
        "  a b c\na 0 2 4\nb 2 0 -\nc 4 - 0\n",
        ",0,1,2\n0,,2,4\n1,2,,\n2,4,,\n",
    ],
)
def test_spellings_of_one_matrix(load, content):
    assert latencies(load("rtt.txt", content, **ROUND_TRIPS)) == {(0, 1): 0.001, (0, 2): 0.002}


def test_a_one_way_matrix_runs_from_row_to_column(load):
    content, keys = "0 1 9\n0 0 9\n9 9 0\n", {"kind": "matrix", "unit": "s", "round_trip": False, "nodes": 2}
    assert latencies(load("m.txt", content, zero="instant", **keys)) == {(0, 1): 1, (1, 0): 0}
    assert latencies(load("m.txt", content, zero="no_link", **keys)) == {(0, 1): 1}


@pytest.mark.parametrize(
    ("name", "content", "keys", "cause"),
    [
        ("a.gml", GML[:-40], {}, "not valid GML, or truncated"),
        ("a.gml", "graph [ ]", {}, "no nodes"),
        ("a.gml", GML.replace("90.0", "400"), {}, "not on the Earth"),
        ("a.gml", GML, {"latency_from": "latency"}, "did you mean 'latency_s'"),
        ("a.gml", GML.encode("latin-1"), {}, "line 3: not UTF-8"),
        ("a.gml.gz", gzip.compress(GML.encode(), mtime=0)[:-20], {}, "ended before"),
        ("a.graphml", "<graphml><graph>", {}, "not valid GraphML, or truncated"),
        ("e.txt", "# nothing\n", {}, "no data"),
        ("m.txt", "\x0c\n\xa0\n", ROUND_TRIPS, "no data"),
        ("e.txt", "0 1\n#REF! 2\n2 3\n", {}, "line 2: '#REF!' is a spreadsheet's error"),
        ("m.txt", "0\t#N/A\n1\t0\n", ROUND_TRIPS, "line 1: '#N/A' is a spreadsheet's error"),
        ("m.txt", "Round trips,,\n,a,b\na,0,1\nb,1,0\n", ROUND_TRIPS, "line 1, 'Round trips', looks like a title"),
        ("e.txt", "0 1\n1 2\n2", {}, "line 3 names one node"),
        ("e.txt", "0 1 5ms\n1 2", {}, "line 2 has 2 columns"),
        ("e.txt", "# Nodes: 3 Edges: 2\n0 1\n", {}, "truncated"),
        ("e.txt", "0 1 5\n", {}, "set latency_unit"),
        ("e.txt", "0 1\n", {"latency_unit": "ms"}, "no attributes"),
        ("e.txt", "0 1 -5\n", {"latency_unit": "ms"}, "edge 0 - 1.*negative"),
        ("e.csv", "Oslo,Rome\nOSLO,Bern\n", {}, "look like one node"),
        ("e.csv", "left,right\n0,1\n1,2\n", {}, "line 1 has names"),
        ("e.csv", "src,dst,delay_min,delay_max\n0,1,1,2\n", {}, "set latency_from"),
        ("m.txt", "0 1 2\n1 0 2\n", ROUND_TRIPS, "not square.*2 rows of 3"),
        ("m.txt", "a b c\n0 1 2\n1 0 2\n", ROUND_TRIPS, "not square"),
        ("m.txt", "0 1 2\n1 0 2\n2 2", ROUND_TRIPS, "line 3 has 2 entries"),
        ("m.txt", "0 1\n-3 0\n", ROUND_TRIPS, "line 2, entry 1"),
        ("m.txt", "0\t1,234\n1,234\t0\n", ROUND_TRIPS, "'1,234' is not a latency"),
        ("m.txt", ",a,b\nb,0,1\na,1,0\n", ROUND_TRIPS, "same names"),
        ("m.txt", "0 0\n1 0\n", ROUND_TRIPS, "row 1, column 2 is 0"),
        ("m.txt", "0 1\n1 0\n", ROUND_TRIPS | {"nodes": 3}, "has 2 nodes"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_files_are_refused_with_the_file_and_the_cause(load, name, content, keys, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(name, content, **keys)


SAMPLES = [
    ("a.gml", GML, {}),
    ("a.graphml", "\n".join(nx.generate_graphml(nx.Graph([(1, 2, {"delay_ms": 2.5})]))), {}),
    ("e.txt", "10 2 1.5 ms 1 Mbit/s\n2 30 4ms 1Mbps\n", {}),
    ("e.txt", "10 2 {'latency': 0.0015}\n2 30 {}\n", {"latency_unit": "s"}),
    ("e.csv", "src,dst,latency_ms\n10,2,1.5\n2,30,4\n", {}),
    ("m.txt", "0 2\n2 0\n", ROUND_TRIPS),
    ("m.txt", "host,a,b\na,0,2\nb,2,0\n", ROUND_TRIPS),
]
SCRAPS = st.sampled_from([*',;|\t\n\r "{}[]-.0#', "", "nan", "inf", "1e308", "9" * 30, "\0", "²", "\x0c", "\xa0"])


@settings(max_examples=200)
@given(
    sample=st.sampled_from(SAMPLES), edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), SCRAPS), max_size=4)
)
def test_a_damaged_file_gives_a_sound_graph_or_is_refused(tmp_path_factory, sample, edits):
    name, text, keys = sample
    for share, removed, scrap in edits:
        place = int(share * len(text))
        text = text[:place] + scrap + text[place + removed :]
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(text.encode())
    with suppress(InputError):
        graph = Topology.model_validate({"kind": "file", "path": path} | keys).graph(0)
        assert all(0 <= latency < math.inf for _, _, latency in graph.edges(data="latency", default=0))


def test_a_file_is_read_again_only_after_it_changes(tmp_path, monkeypatch):
    path, reads, content = tmp_path / "e.txt", [], topology_files.content_of
    monkeypatch.setattr(topology_files, "content_of", lambda path: reads.append(path) or content(path))
    table = {"kind": "file", "path": str(path)}
    path.write_text("0 1\n")
    Topology.model_validate(table).graph(0).add_edge(0, 5)
    assert (len(Topology.model_validate(table).graph(1)), len(reads)) == (2, 1)
    path.write_text("0 1\n1 2\n")
    assert (Topology.model_validate(table).size, len(reads)) == (3, 2)


def test_registering_the_kinds_imports_nothing_heavy():
    code = "import sys, netsim.network.topology_files; sys.exit(bool({'pandas', 'scipy', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["Abilene", "AttMpls", "Geant2012", "Uninett2010"])
def test_the_zoo_reads_alike_in_both_formats(shared_data, name):
    paths = [shared_data / "topology" / f"{name}.{form}" for form in ("gml", "graphml")]
    gml, graphml = (Topology.model_validate({"kind": "file", "path": path}).graph(0) for path in paths)
    assert nx.utils.graphs_equal(gml, graphml)
    plain = nx.Graph(nx.read_graphml(paths[1], node_type=int))
    assert nx.utils.edges_equal(gml.edges, plain.edges)
    if name == "Abilene":  # New York and Chicago are 1,145 km apart
        assert gml.edges[0, 1]["latency"] == pytest.approx(1145 / 200_000, rel=0.01)


def test_the_autonomous_systems(shared_data):
    path = shared_data / "topology" / "as20000102.txt"
    graph, plain = Topology.model_validate({"kind": "file", "path": path}).graph(0), nx.read_edgelist(path)
    assert (len(graph), graph.number_of_edges()) == (6474, plain.number_of_edges() - nx.number_of_selfloops(plain))


def test_planetlab(shared_data):
    path = shared_data / "latency" / "planetlab.tsv"
    graph = Topology.model_validate(ROUND_TRIPS | {"path": path}).graph(0)
    np.testing.assert_allclose(nx.to_numpy_array(graph, weight="latency"), np.loadtxt(path) / 2000)


def test_a_matrix_is_not_taken_for_an_edge_list(load):
    with pytest.raises(InputError, match='kind = "matrix"'):
        load("rtt.tsv", "0\t1.5\t2.5\t1\t2\t3\t4\t5\n" * 8, latency_unit="ms", bandwidth_from="none")


@pytest.mark.parametrize("text", ["source,target\n2,1.0\n1,0.0\n", "2.0 1.0\n1.0 0.0\n"])
def test_a_whole_number_written_as_a_float_names_the_same_node(tmp_path, text):
    (path := tmp_path / "e.csv").write_text(text)
    graph = Topology.model_validate({"kind": "file", "path": str(path)}).graph(0)
    assert dict(graph.nodes(data="label")) == {0: "0", 1: "1", 2: "2"}
    assert sorted(graph.edges) == [(0, 1), (1, 2)]
