"""Traces against the Trace Event Format, and against times worked out by hand."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

import netsim
from netsim.core.errors import InputError
from netsim.kernel.trace import Trace
from netsim.study import chrome
from netsim.study.report.comparison import Comparison
from netsim.study.report.styles import Panels
from netsim.study.report.timeline import timeline

# The model has 650 weights, so a message of 2,600 bytes takes 1 ms on the wire, and 6 ms in all.
STUDY = {
    "rounds": 2,
    "topology": {"nodes": 3},
    "model": "logistic",
    "link": {"latency": "5 ms", "bandwidth": "20.8 Mbit/s"},
    "arms": {"fedavg": {}, "lossy": {"rounds": 10, "protocol": {"kind": "gossip"}, "link": {"loss": 0.4}}},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return netsim.run(STUDY, out=tmp_path_factory.mktemp("traced"), trace=True, report=False, device="cpu")


def events(results, arm, phases):
    content = json.loads(results.trace(arm).read_text(), parse_constant=pytest.fail)
    return [event for event in content["traceEvents"] if event["ph"] in phases]


@pytest.mark.parametrize("arm", STUDY["arms"])
def test_events_follow_the_format(results, arm):
    tracks = defaultdict(list)
    for event in events(results, arm, "MXsfi"):
        assert {"name", "ph", "pid", "tid", "ts"} <= event.keys()
        if event["ph"] == "X":
            assert event["dur"] >= 0
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert tracks.keys() == {event["tid"] for event in events(results, arm, "M") if event["name"] == "thread_name"}
    for slices in tracks.values():  # which may nest, but not overlap
        lasting = sorted(each for each in slices if each[1] > each[0])
        assert all(first[1] <= second[0] + 1e-6 for first, second in pairwise(lasting))
    starts, ends = ({event["id"]: event for event in events(results, arm, phase)} for phase in "sf")
    assert starts.keys() == ends.keys() and len(starts) == len(events(results, arm, "s"))
    for number, start in starts.items():
        end = ends[number]
        assert (start["cat"], start["name"], end["bp"]) == (end["cat"], end["name"], "e")
        assert start["ts"] < end["ts"] and start["tid"] != end["tid"]
        for event in (start, end):  # an arrow binds to a slice that encloses it
            assert any(begin <= event["ts"] <= finish for begin, finish in tracks[event["tid"]])


def test_a_track_for_each_node_and_an_arrow_for_each_message(results):
    names = {event["tid"]: event["args"]["name"] for event in events(results, "fedavg", "M")[1:]}
    assert list(names.values()) == ["node 0", "node 1", "node 2", "master"]
    starts, ends = (sorted(events(results, "fedavg", phase), key=lambda event: event["id"]) for phase in "sf")
    arrows = [(names[start["tid"]], names[end["tid"]]) for start, end in zip(starts, ends, strict=True)]
    downloads = [("master", f"node {node}") for node in range(3)]
    assert sorted(arrows) == sorted((downloads + [pair[::-1] for pair in downloads]) * 2)
    assert [end["ts"] - start["ts"] for start, end in zip(starts, ends, strict=True)] == pytest.approx([6000] * 12)
    assert {start["args"]["bytes"] for start in starts} == {2600}
    computing = [event for event in events(results, "fedavg", "X") if event["name"] == "compute"]
    assert computing[0]["ts"] == 6000
    spent = results.nodes.query("arm == 'fedavg'")["compute_s"].sum()
    assert sum(event["dur"] for event in computing) == pytest.approx(spent * 1e6)


def test_a_lost_message_has_a_mark_and_no_arrow(results):
    metrics = results.summary["arms"]["lossy"]["metrics"]
    assert len(events(results, "lossy", "i")) == metrics["messages_dropped"]["mean"] > 0
    assert len(events(results, "lossy", "f")) == metrics["messages_delivered"]["mean"] > 0


def test_the_opening_of_a_long_trace_is_read_back(tmp_path, monkeypatch):
    messages = [(0, 1, float(t), t + 0.5, 8.0, t, t % 3 > 0) for t in range(100)]
    trace = Trace(1, True, [(0, "compute", t + 0.5, t + 0.75) for t in range(100)], messages)
    (path := tmp_path / "trace.json").write_text(json.dumps(chrome.chrome_trace(trace)))
    assert chrome.read_opening(path) == trace
    monkeypatch.setattr(chrome, "_OPENING", 5000)
    opening = chrome.read_opening(path)
    assert not opening.complete and 0 < len(opening.messages) < 100
    assert opening.messages == messages[: len(opening.messages)]
    path.write_text("[]")
    with pytest.raises(InputError, match="damaged"):
        chrome.read_opening(path)


def test_the_timeline_tells_a_crash_from_work(tmp_path):
    crash = {"arms": {}, "faults": {"crash": {"nodes": [1], "at": "1 ms", "recover": "9 ms"}}}
    crashed = netsim.run(STUDY | crash, out=tmp_path, trace=True, report=False, device="cpu")
    (sheet,) = timeline(Panels(Comparison([crashed])))
    spans = {
        drawn.get_label(): [tuple(path.get_extents().intervalx) for path in drawn.get_paths()]
        for drawn in sheet.axes[0].collections
    }
    assert spans["offline"] == [pytest.approx((0.001, 0.009))]
    assert min(start for start, _ in spans["compute"]) == pytest.approx(0.006)


def test_the_timeline_shows_probes_where_a_node_is_up(tmp_path):
    """Four slots, each of 5 ms of latency and 1 ms for 2,600 bytes."""
    crash = {"arms": {}, "faults": {"crash": {"nodes": [1], "at": "1 ms", "recover": "9 ms"}}}
    probes = {"trust": {"rule": "everyone", "probes": 4, "probe_size": "2600 B"}}
    probed = netsim.run(STUDY | crash | probes, out=tmp_path, trace=True, report=False, device="cpu")
    (sheet,) = timeline(Panels(Comparison([probed])))
    (drawn,) = (drawn for drawn in sheet.axes[0].collections if drawn.get_label() == "probes")
    spans = sorted(tuple(path.get_extents().intervalx) for path in drawn.get_paths())
    assert spans == [pytest.approx(span) for span in [(0, 0.001), *[(0, 0.024)] * 3, (0.009, 0.024)]]
