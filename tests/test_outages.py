import math
import tomllib
import tracemalloc

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from simulating import run

from netsim.core.errors import InputError
from netsim.network.dynamics import Waypoint
from netsim.network.platform import Platform
from netsim.network.steps import whole

INF = math.inf
RANDOM_FAULTS = {
    "crash": [{"mean_up": "3 s", "mean_down": "1 s"}, {"nodes": [1], "at": "2 s", "recover": "9 s"}],
    "partition": {"share": 0.5, "mean_up": "5 s", "mean_down": "0.5 s"},
    "availability": {"period": "7 s", "length": "6 s", "share": 0.5},
}
CHANGING = [
    {"dynamics": {"kind": "redraw", "p": 0.8, "period": "0.3 s"}},
    {"dynamics": {"kind": "markov", "p_up": 0.3, "period": "0.7 s"}},
    {"dynamics": {"kind": "waypoint", "speed": "20 m/s", "period": "0.1 s"}},
    {"dynamics": {"kind": "schedule", "graphs": [[[0, 1]], [[1, 0], [2, 3]]], "period": "2 s", "repeat": False}},
    {"faults": RANDOM_FAULTS},
    {"faults": RANDOM_FAULTS, "dynamics": {"kind": "markov", "period": 2}},
    {"faults": {"crash": {"mean_up": "20 s"}}, "dynamics": {"kind": "redraw", "p": 0.9, "period": "1 s"}},
]


def build(nodes=5, hub=False, **tables):
    platform = Platform.model_validate({"topology": {"nodes": nodes}} | tables)
    return next(platform.networks([0], hub, lambda degrees, _: np.zeros(len(degrees), bool)))


def up(network, time=0.0, round=1):
    return network.outages.cut(np.arange(len(network.src)), time, time, round) == INF


def edges(network, time=0.0, round=1):
    live = up(network, time, round)
    return {(u, v) for u, v in zip(network.src[live].tolist(), network.dst[live].tolist(), strict=True) if u < v}


def cut(network, u, v, start, end):
    return float(network.outages.cut(network.find(u, v), start, end, 1))


def test_a_network_that_never_changes_has_no_outages_and_no_radio():
    for network in (build(), build(dynamics="static"), build(faults={"crash": {"nodes": [], "at": "1 s"}})):
        assert (network.outages, network.radio) == (None, None)


@given(st.integers(0, 10**9), st.floats(1e-6, 1e3))
def test_a_boundary_belongs_to_the_step_that_it_starts(step, length):
    assert whole(step * length, length) == step
    assert whole(np.nextafter([step * length], -1), length) == step - 1


@pytest.mark.parametrize("tables", CHANGING)
def test_a_cut_is_the_first_moment_down_whatever_the_order_of_queries(tables):
    walked, network, rng = build(**tables), build(**tables), np.random.default_rng(0)
    changes = [0.0]
    while changes[-1] < 80:
        changes.append(walked.outages.next_change(changes[-1]))
    changes = np.array(changes)
    states = np.array([up(walked, time, 3) for time in changes[:-1].tolist()])
    assert 0 < states.mean() < 1
    for _ in range(30):
        links = rng.integers(len(network.src), size=(3, 4))
        start = np.where(
            rng.random((3, 4)) < 0.3, rng.choice(changes[changes < 70], (3, 4)), rng.uniform(0, 70, (3, 4))
        )
        end = start + rng.choice([0, 0.2, 5], (3, 4))
        cuts = network.outages.cut(links, start, end, 3)
        for link, first, last, found in zip(links.flat, start.flat, end.flat, cuts.flat, strict=True):
            moments = np.append(first, changes[(changes > first) & (changes <= last)])
            down = ~states[changes.searchsorted(moments, "right") - 1, link]
            assert found == moments[down].min(initial=INF)
            assert found == network.outages.cut(np.array([link]), float(first), float(last), 3)[0]
            assert found == network.outages.path_cut([int(link)], float(first), float(last), 3)
        path, first, last = [int(network.find(u, u + 1)) for u in range(3)], start.item(0), end.item(0)
        assert (
            network.outages.path_cut(path, first, last, 3) == walked.outages.cut(np.array(path), first, last, 3).min()
        )


def test_downtime_adds_up_overlapping_outages_once():
    crashes = [{"nodes": [0, 1], "at": "2 s", "recover": "5 s"}, {"nodes": [1, 2], "at": "4 s"}]
    availability = {"nodes": [0], "period": "10 s", "length": "4 s", "offset": 0}
    network = build(4, faults={"crash": crashes, "availability": availability})
    assert network.downtimes(np.array([25.0, 7, 3, 9])).tolist() == [8 + 6 + 1, 5, 0, 0]


@pytest.mark.parametrize("tables", CHANGING)
def test_more_nodes_change_nobody_and_both_directions_go_together(tables):
    few, many = build(5, True, **tables), build(9, True, **tables)
    same = many.find(np.where(few.src == 5, 9, few.src), np.where(few.dst == 5, 9, few.dst))
    for step in range(1, 40):
        live = up(few, step * 0.9, step)
        assert (live == up(many, step * 0.9, step)[same]).all()
        assert (live == live[few.find(few.dst, few.src)]).all()


@pytest.mark.parametrize("tables", CHANGING)
def test_settings_survive_a_round_trip_through_toml(tables):
    platform = Platform.model_validate(tables)
    keys = platform.model_dump(include=set(tables))

    def present(value):
        if isinstance(value, dict):
            return {key: present(part) for key, part in value.items() if part is not None}
        return [present(part) for part in value] if isinstance(value, list) else value

    assert Platform.model_validate(tomllib.loads(tomli_w.dumps(present(keys)))) == platform


def test_by_rounds_the_graph_follows_the_round_alone():
    network = build(30, dynamics={"kind": "redraw", "p": 0.3, "period": 2})
    assert edges(network, 0.0, 0) == edges(network, 5.0, 1) == edges(network, 99.0, 2) != edges(network, 0.0, 3)
    assert network.outages.next_change(0.0) == INF
    states = np.array([up(network, round=round) for round in range(1, 400, 2)])
    assert states.mean() == pytest.approx(0.3, abs=0.006)
    assert (states[1:] & states[:-1]).mean() == pytest.approx(0.09, abs=0.005)


@pytest.mark.parametrize(("p_down", "p_up"), [(0.1, 0.3), (0.9, 0.6), (1.0, 1.0), (0.02, 0.02)])
def test_a_markov_edge_has_its_transition_probabilities_and_no_other_memory(p_down, p_up):
    network = build(40, dynamics={"kind": "markov", "p_down": p_down, "p_up": p_up})
    states = np.array([up(network, round=round) for round in [*range(1, 301), 10**12]])
    older, old, new = states[:-3], states[1:-2], states[2:-1]
    assert states[[0, -1]].mean(1) == pytest.approx(p_up / (p_up + p_down), abs=0.06)
    assert 1 - new[old].mean() == pytest.approx(p_down, abs=0.006)
    assert new[~old].mean() == pytest.approx(p_up, abs=0.006)
    assert 1 - new[old & ~older].mean() == pytest.approx(p_down, abs=0.012)


def test_a_schedule_repeats_or_keeps_its_last_graph():
    table = {"kind": "schedule", "graphs": [[[0, 1], [2, 1]], [], [[0, 1]]], "period": "2 s"}
    network, once = build(dynamics=table), build(dynamics=table | {"repeat": False})
    assert [edges(network, time) for time in (1.9, 2.0, 4.0, 6.0)] == [
        {(0, 1), (1, 2)},
        set(),
        {(0, 1)},
        {(0, 1), (1, 2)},
    ]
    assert [cut(network, 0, 1, *span) for span in ((1, 1.9), (1, 2), (3, 9), (5, 9))] == [INF, 2, 3, 8]
    assert (cut(once, 0, 1, 5, 1e9), once.outages.next_change(3.0), once.outages.next_change(4.0)) == (INF, 4, INF)
    with pytest.raises(InputError, match=r"graph 2: the topology has no edge \[0, 7\]"):
        build(dynamics={"kind": "schedule", "graphs": [[], [[0, 1], [0, 7]]]})


def test_walkers_keep_their_speed_retrace_their_past_and_link_within_range():
    table = {"kind": "waypoint", "area": "10 m", "range": "4 m", "speed": "3.6 km/h", "stride": "0.1 s"}
    network = build(20, True, dynamics=table)
    places = Waypoint.model_validate(table).places(network)
    path = np.array([places(step) for step in range(400)])
    moves = np.abs(np.diff(path[:, :20], axis=0))
    assert moves.max() == pytest.approx(0.1) == np.median(moves)
    assert (path[:, 20] == 5 + 5j).all() and 0 <= path.view(float).min() < path.view(float).max() <= 10
    assert (up(network, round=300) == (np.abs(path[299, network.src] - path[299, network.dst]) <= 4)).all()
    late = np.array([places(step) for step in range(10**4, 10**5, 300)])[:, :20]
    assert (places(3) == path[3]).all()
    # Walkers crowd the middle: the variance of each coordinate is near 1/20 of the side squared, not 1/12.
    assert late.real.var() == pytest.approx(5, rel=0.15)


def test_walkers_rest_for_the_pause():
    table = {"kind": "waypoint", "area": "10 m", "speed": "1 m/s", "pause": "5 s", "stride": "0.1 s"}
    places = Waypoint.model_validate(table).places(build(200))
    still = np.diff([places(step)[:200] for step in range(500, 1500)], axis=0) == 0
    assert still.mean() == pytest.approx(4.9 / (5 + 5.214), abs=0.015)  # a leg is 0.5214 sides on average


def test_the_links_of_a_hosted_master_fail_only_with_its_host():
    faults = {"partition": {"nodes": [2], "at": 0}, "crash": {"share": 1.0, "at": "5 s"}}
    network = build(5, True, master={"node": 2}, dynamics={"p": 0.0}, faults=faults)
    assert (edges(network, 4.0), edges(network, 5.0)) == ({(2, 5)}, set())
    assert network.outages.down_after(5, 0.0) == INF


def test_scheduled_crashes_overlap_recover_or_last():
    crashes = [
        {"nodes": [1], "at": "2 s", "recover": "6 s"},
        {"nodes": [1], "at": "3 s", "recover": "4 s"},
        {"nodes": [1, 2], "at": "6 s", "recover": "7 s"},
        {"nodes": [2], "at": "9 s"},
    ]
    network = build(faults={"crash": crashes})
    outages = network.outages
    assert [outages.down_after(1, time) for time in (0.0, 5.0, 7.0)] == [2, 5, INF]
    assert [outages.up_after(1, time) for time in (1.0, 2.0, 4.5, 7.0)] == [1, 7, 7, 7]
    assert (outages.down_after(2, 7.0), outages.up_after(2, 9.0), outages.next_change(9.0)) == (9, INF, INF)
    assert [cut(network, *query) for query in ((0, 1, 0, 1.9), (1, 0, 0, 2), (1, 2, 7, 20), (0, 3, 0, 20))] == [
        INF,
        2,
        9,
        INF,
    ]


def test_a_partition_cuts_only_the_links_across_it_and_crashes_nobody():
    faults = {"partition": {"nodes": [0, 1], "at": "1 s", "repair": "2 s"}}
    network = build(4, True, faults=faults)
    assert edges(network, 1.0) == {(0, 1), (2, 3), (2, 4), (3, 4)}
    assert len(edges(network, 0.5)) == len(edges(network, 2.0)) == 10
    assert network.outages.down_after(0, 0.0) == INF
    assert not Platform.model_validate({"faults": faults}).crashes
    assert Platform.model_validate({"faults": {"crash": {"mean_up": "1 s"}}}).crashes
    assert Platform.model_validate({"faults": {"availability": {"period": "2 s", "length": "1 s"}}}).crashes


@pytest.mark.parametrize("time", [0.5, 31.99, 32.01, 33, 1e9])  # 32 s is the end of a block of draws
def test_random_crashes_follow_the_two_state_chain(time):
    network = build(topology={"kind": "star", "nodes": 8000}, hub=True, faults={"crash": RANDOM_FAULTS["crash"][0]})
    links = network.links_out(8000)
    wait = network.outages.cut(links, time, time + 1e3, 1) - time
    assert (wait == 0).mean() == pytest.approx((1 - math.exp(-time * 4 / 3)) / 4, abs=0.015)
    assert wait[wait > 0].mean() == pytest.approx(3, rel=0.05)
    rest = [network.outages.up_after(node, time) - time for node in network.dst[links[wait == 0]][:900].tolist()]
    assert np.mean(rest) == pytest.approx(1, rel=0.1)


def test_a_random_crash_without_recovery_is_exponential_and_permanent():
    network = build(topology={"kind": "star", "nodes": 4000}, hub=True, faults={"crash": {"mean_up": "5 s"}})
    times = network.outages.cut(network.links_out(4000), 0.0, 1e6, 1)
    assert np.quantile(times, [0.5, 0.9]) == pytest.approx(5 * np.log([2, 10]), rel=0.07)
    assert network.outages.up_after(0, float(times[0])) == INF


def test_availability_comes_round_from_each_offset():
    outages = build(2, faults={"availability": {"period": "10 s", "length": "3 s", "offset": [0, "8 s"]}}).outages
    assert [outages.down_after(node, 0.0) for node in (0, 1)] == [3, 1]
    assert [outages.up_after(node, 104.0) for node in (0, 1)] == [110, 108]
    crowd = build(
        topology={"kind": "star", "nodes": 4000}, hub=True, faults={"availability": {"period": "1 d", "length": "6 h"}}
    )
    assert up(crowd, 1e6).mean() == pytest.approx(0.25, abs=0.025)


def test_memory_does_not_grow_with_the_run():
    network = build(6, dynamics={"kind": "markov", "period": "1 s"}, faults=RANDOM_FAULTS)
    tracemalloc.start()
    used = []
    for first in (0, 2100):
        for time in range(first, first + 2100, 7):
            up(network, float(time))
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] < 1.2 * used[0]


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"dynamics": {"period": 0}}, "whole number of rounds"),
        ({"dynamics": {"period": 1.5}}, "whole number of rounds"),
        ({"dynamics": {"period": "2"}}, "needs a unit"),
        ({"dynamics": {"period": "0 s"}}, "at least 1 us"),
        ({"dynamics": "contacts"}, "topology.kind"),
        ({"dynamics": {"kind": "waypoint", "speed": 0}}, "above zero"),
        ({"faults": {"crash": {"nodes": [10], "at": 0}}}, "names node 10, but the nodes are 0 to 9"),
        ({"faults": {"crash": {"at": "1 s"}}}, "say which nodes"),
        ({"faults": {"crash": {"nodes": [0]}}}, "give either"),
        ({"faults": {"crash": {"mean_up": "1 s", "recover": "2 s"}}}, "give either"),
        ({"faults": {"crash": {"nodes": [0], "at": 0, "mean_down": "2 s"}}}, "give either"),
        ({"faults": {"partition": {"nodes": [0], "at": "2 s", "repair": "1 s"}}}, "later than"),
        ({"faults": {"availability": {"period": "1 s", "length": "2 s"}}}, "must not exceed"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(tables, cause):
    with pytest.raises(ValidationError, match=cause):
        Platform.model_validate(tables)


@pytest.mark.parametrize("engine", ["event", "lockstep"])
@pytest.mark.parametrize("rounds", [1, 2])
def test_nodes_that_the_changing_graph_never_joins_are_reported(engine, rounds):
    tables = {"topology": {"nodes": 3}, "dynamics": {"kind": "schedule", "graphs": [[[0, 1]], [[1, 2]]]}}
    result = run(engine, timing_only=True, rounds=rounds, protocol="trust_mtl", **tables)
    assert any("not connected" in warning for warning in result.warnings) == (rounds == 1)
