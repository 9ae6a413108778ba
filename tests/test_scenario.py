"""Reading scenarios: precedence, arms, sweeps, and the messages for bad input."""

import tomllib
from contextlib import suppress

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netsim
from netsim.core import units
from netsim.study import writing
from netsim.study.overrides import factored, merged, parse_settings
from netsim.study.source import shipped

FILE = """\
rounds = 7

[topology]
kind = "erdos_renyi"
nodes = 12
p = 0.9

[link]
latency = "5 ms"

[protocol]
kind = "fedavg"
lr = 0.5
quorum = 3

[arms.plain]
[arms.slow]
link.latency = "50 ms"
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="study.toml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def latency(experiment):
    return experiment.link.latency.written


def test_precedence_is_file_then_set_then_arm_then_point(write):
    scenario = netsim.load(write(FILE + '[sweep]\n"link.latency" = ["1 s"]'), ["link.latency=20 ms"])
    assert latency(netsim.load(write(FILE)).arms["plain"]) == 0.005
    assert latency(scenario.arms["plain"]) == 0.02
    assert latency(scenario.arms["slow"]) == 0.05
    assert latency(scenario.experiment("slow", next(iter(scenario.grid)))) == 1


def test_a_new_kind_in_an_arm_replaces_the_table(write):
    arm = netsim.load(write(FILE + '[arms.ring]\nprotocol.kind = "ring"')).arms["ring"]
    assert (arm.protocol.kind, arm.protocol.lr) == ("ring", 0.1)


def test_a_new_kind_from_set_keeps_the_keys_that_it_has(write):
    arm = netsim.load(write(FILE), ["protocol.kind=ring", "topology.kind=line"]).arms["plain"]
    assert (arm.protocol.kind, arm.protocol.lr, arm.topology.size) == ("ring", 0.5, 12)


def test_a_file_never_carries_over_to_another_kind(write, tmp_path):
    scenario = netsim.load(write(f"[data]\nkind = 'mnist'\npath = '{tmp_path}'"), ["data.kind=fashion_mnist"])
    assert scenario.arms["default"].data.path is None


def test_a_table_without_a_kind_is_shared_by_the_arms_but_its_typos_are_not_lost():
    arms = {"a": {"protocol.kind": "ring"}, "b": {"protocol.kind": "fedavg"}}
    loaded = netsim.load({"protocol": {"lr": 0.5, "quorum": 2}, "arms": arms}).arms
    assert (loaded["a"].protocol.lr, loaded["b"].protocol.quorum) == (0.5, 2)
    with pytest.raises(netsim.InputError, match="did you mean 'epochs'"):
        netsim.load({"protocol": {"epoch": 2}, "arms": arms})


def test_none_unsets_a_key_or_a_table():
    table = {"attack": {"nodes": 2}, "trust": {}, "protocol": {"quorum": 2}}
    arm = netsim.load(table, ["trust=none", "protocol.quorum=none", "attack.share=0.5"]).arms["default"]
    assert (arm.trust, arm.protocol.quorum, arm.attack.count(10)) == (None, None, 5)


def test_paths_are_relative_to_the_file(write, tmp_path, monkeypatch):
    write("0 1\n1 2\n", "edges.txt")
    monkeypatch.chdir("/")
    assert netsim.load(write('topology = { kind = "file", path = "edges.txt" }')).arms["default"].topology.size == 3


@pytest.mark.parametrize("change", [lambda text: b"\xef\xbb\xbf" + text, lambda text: text.replace(b"\n", b"\r\n")])
def test_files_as_windows_saves_them(write, change):
    assert netsim.load(write(change(FILE.encode()))).arms == netsim.load(write(FILE)).arms


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("latency = \"5", "latancy = \"5", r"study.toml, line 9.*link: unknown key 'latancy'; did you mean 'latency'"),
        ('"5 ms"', '"5 MB"', r"line 9.*link.latency: 'MB' is not a unit of time"),
        ('"5 ms"', '"-5 ms"', r"line 9.*cannot be negative"),
        ('"5 ms"', "5", r"line 9.*needs a unit"),
        ('"5 ms"', "5 ms", r"not valid TOML.*line 9.*quotes"),
        ('"50 ms"', '"fast"', r"line 18, arm 'slow': link.latency"),
        ("rounds = 7", "rounds = 0", r"line 1.*rounds: must be greater than or equal to 1, got 0"),
        ("rounds = 7", "round = 7", r"line 1: unknown key 'round'; did you mean 'rounds'"),
        ("rounds = 7", "lr = 1", r"line 1: unknown key 'lr'; did you mean protocol.lr\?"),
        ("quorum = 3", "repetitions = 3", r"unknown key 'repetitions'; it belongs at the top of the file"),
        ("rounds = 7", "data.label = 'y'", r"unknown key 'label'; it needs data.kind = 'csv'"),
        ("quorum = 3", "zzz = 3", r"unknown key 'zzz'; choose from aggregator"),
        ("rounds = 7", "attack.nodes = 13", r"13 attackers among 12 nodes"),
        ("rounds = 7", "link2.x = 1", r"did you mean 'link'"),
        ("rounds = 7", "x = " + "[" * 3000 + "]" * 3000, r"nested"),
        ('"fedavg"', '"fedavrg"', r"line 11.*did you mean 'fedavg'"),
        ('"fedavg"', '"os:system"', r"unknown protocol kind"),
        ("quorum = 3", "quorum = 30", r"line 14.*only 12 clients"),
        ("[arms.plain]", "[arms.plain]\nname = 'x'", r"name belongs to the whole scenario"),
        ("[arms.plain]", "[sweep]\nseed = 3", r"line 17: sweep: seed needs a list"),
        ("[arms.plain]", "[sweep]\nseed = [3, 3]", r"lists seed = 3 twice"),
        ("[arms.plain]", f"[sweep]\nseed = {[*range(99_999), 5]}", r"lists seed = 5 twice"),
        ("rounds = 7", "stop = {\n  bytes = '1 kB', # }\n\ttime = 5,\n}", r"line 3.*stop.time.*needs a unit"),
        ("rounds = 7", "arms.a = {\n  rounds = 1,\n}\nrounds = 0", r"line 4, arm 'plain'.*got 0"),
        ("rounds = 7", "description = '''\n[a]\nrounds = [\n'''\nrounds = 0", r"line 5.*got 0"),
        ("rounds = 7", "sweep.'seed, rounds' = [\n[1, 2]\n]\ntarget_accuracy = 7", r"line 4.*target_accuracy"),
        ("rounds = 7", r'plugins = ["own\kinds.py"]', r"line 1.*write a path with /"),
        ("rounds = 7", r'plugins = ["own\extra.py"]', r"line 1.*does not exist.*write a path with /"),
        ("rounds = 7", "rounds = " + "7" * 5000, r"study.toml: a number has too many digits"),
    ],
    ids=lambda text: text[:30],
)  # fmt: skip
def test_errors_name_the_place_and_the_cause(write, old, new, message):
    with pytest.raises(netsim.InputError, match=message):
        netsim.load(write(FILE.replace(old, new)))


@pytest.mark.parametrize(
    "setting",
    ["report.metrics=auc", "plugins=a.py", "arms.slow.link.latency=5", "arms.new.protocol.lr=-1", "sweep.seed=3",
     "sweep.protocol.lr=[-1]", "link.latancy=0", "lnik.latency=0", "name=7"],
)  # fmt: skip
def test_a_wrong_setting_is_not_blamed_on_the_file(write, setting):
    with pytest.raises(netsim.InputError, match=r"study.toml, --set"):
        scenario = netsim.load(write(f"name = 'x'\n{FILE}[report]\n"), [setting])
        scenario.experiment("plain", next(iter(scenario.grid)))


def test_none_removes_an_axis_of_the_sweep(write):
    path = write(FILE + "[sweep]\nseed = [1, 2]\nlink.loss = [0, 0.1, 0.2]")
    assert [point.values for point in netsim.load(path, ["sweep.link.loss=none"]).grid] == [{"seed": 1}, {"seed": 2}]


def test_a_frozendict_is_a_table():
    table = frozendict(link=frozendict(latency="2 s"), sweep=frozendict(seed=(1, 2)))
    scenario = netsim.load(table, frozendict(topology=frozendict(nodes=3)))
    assert (scenario.arms["default"].topology.size, len(scenario.grid)) == (3, 2)
    assert writing.settings(scenario.arms["default"])["link"]["latency"] == "2 s"


def test_a_swept_list_needs_no_quotes():
    settings = ["sweep.link.latency=[5ms, 0, '1 s',]", "report.metrics=[auc]", "name=[a,b]", 'sweep.x=["a,b"]']
    assert list(parse_settings(settings).values()) == [["5ms", 0, "1 s"], ["auc"], "[a,b]", ["a,b"]]


def test_errors_about_the_file_itself(write):
    for scenario, message in [
        ("nowhere/study.toml", "cannot read nowhere/study.toml: No such file"),
        ("byzantine_dominent", "did you mean 'byzantine_dominant'"),
        (write(FILE.encode("utf-16"), "wide.toml"), "not UTF-8"),
        (write("", "empty.toml"), "holds no settings"),
        (str(write(FILE, "mine.toml")).removesuffix(".toml"), r"did you mean .*mine.toml"),
    ]:
        with pytest.raises(netsim.InputError, match=message):
            netsim.load(scenario)
    with pytest.raises(netsim.InputError, match=r"--set: link.loss: must be less"):
        netsim.load(write(FILE), ["link.loss=2"])
    with pytest.raises(netsim.InputError, match="unknown arm 'slaw'; did you mean 'slow'"):
        netsim.load(write(FILE), arms=["slaw"])


def test_a_sweep_combines_grids_joint_keys_and_listed_points(write):
    sweep = """
[sweep]
link.latency = ["1 ms", "2 ms"]
"topology.nodes, protocol.quorum" = [[4, 2], [8, 6]]
network = [{ label = "lossy", link.loss = 0.5 }, { label = "thin", link.bandwidth = "8 bit/s" }]
"""
    scenario = netsim.load(write(FILE + sweep))
    points = list(scenario.grid)
    assert len(points) == 8
    assert points[-1].values == {"link.latency": "2 ms", "topology.nodes": 8, "protocol.quorum": 6, "network": "thin"}
    last = scenario.experiment("plain", points[-1])
    assert (last.topology.size, last.protocol.quorum, last.link.bandwidth.written, last.link.loss.written) == (
        8,
        6,
        1,
        0,
    )


def test_a_huge_grid_is_refused_at_once():
    with pytest.raises(netsim.InputError, match="1,000,000 points are over the limit"):
        netsim.load({"sweep": {"seed": range(1000), "rounds": np.arange(1, 1001)}})


def test_a_scenario_from_python_objects():
    scenario = netsim.load({"topology": nx.wheel_graph(6), "rounds": np.int64(3), "model": {"hidden": (4, 4)}})
    arm = netsim.load(scenario, {"protocol.lr": np.float64(0.5)}).arms["default"]
    assert (arm.topology.size, arm.rounds, arm.model.hidden, arm.protocol.lr) == (6, 3, [4, 4], 0.5)


@pytest.mark.parametrize("name", shipped())
def test_resolved_settings_read_back_unchanged(name):
    scenario = netsim.load(name)
    assert netsim.load(tomllib.loads(writing.resolved(scenario))).arms == scenario.arms


values = st.recursive(st.integers(0, 2), lambda parts: st.dictionaries(st.sampled_from("abc"), parts, min_size=1))


@given(st.lists(st.dictionaries(st.sampled_from("abc"), values), min_size=1, max_size=3))
def test_factoring_loses_nothing(tables):
    common, rests = factored(tables)
    assert [merged(common, rest, replace=True) for rest in rests] == tables


KEYS = [
    "link",
    "link.latency",
    "rounds",
    "protocol.kind",
    "trust.rule",
    "arms",
    "arms.a",
    "sweep",
    "sweep.seed",
    "plugins",
]
KEYS += [
    "data",
    "data.path",
    "nodes.speed.kind",
    "attack.ids",
    "name",
    "model.kind",
    "report.metrics",
    "topology.edges",
]
texts = st.text("[]{}=,.\"' 015e-msakind\n\0", max_size=12) | st.text(max_size=8)


@given(st.lists(st.builds("{}={}".format, st.sampled_from(KEYS), texts) | texts, min_size=1, max_size=2))
def test_any_set_is_taken_or_refused_with_a_message(settings):
    try:
        assert netsim.load({"rounds": 2}, settings).arm_names
    except netsim.InputError as error:
        assert str(error)


@given(st.text("0123456789.eE+- ,_msBbit/MGhd\N{MICRO SIGN}\N{FULLWIDTH DIGIT ONE}", max_size=12))
def test_any_quantity_reads_back_or_is_refused(text):
    for unit in (units.TIME, units.SIZE, units.RATE):
        value = None
        with suppress(ValueError):
            value = unit.parse(text)
        assert value is None or unit.parse(unit.format(value)) == value


def test_set_reads_toml_values_and_bare_text():
    parsed = parse_settings(["a=20 ms", "b = [1, 2]", "c=true", "d=1e-3", "e={ kind = 'krum' }", "f=x=y"])
    assert parsed == {"a": "20 ms", "b": [1, 2], "c": True, "d": 0.001, "e": {"kind": "krum"}, "f": "x=y"}


def test_a_sweep_neither_blocks_a_run_nor_takes_the_blame_for_its_base():
    study = {"sweep": {"protocol.lr": [0.03, 0.1]}}
    assert netsim.load(study, "protocol.kind=fedgie").arms["default"].protocol.kind == "fedgie"
    with pytest.raises(netsim.InputError, match=r"^the scenario: rounds: must be"):
        netsim.load(study | {"rounds": 0})


def test_a_fraction_needs_no_leading_zero():
    assert parse_settings(["protocol.lr=.1", "data.path=.1/x"]) == {"protocol.lr": 0.1, "data.path": ".1/x"}
