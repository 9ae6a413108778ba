"""The event engine defines what a scenario means, and lockstep must give the same."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netsim.core.errors import InputError, RunError
from netsim.kernel.engines import choose_engine, simulate, trace
from netsim.kernel.experiment import Experiment
from tests.simulating import assert_balanced, experiment, run, run_all

CLOCKS = ("clock_s", "virtual_time_s")


def among(*choices):
    return st.sampled_from(choices)


def table(**keys):
    """Each key may be left out."""
    return st.fixed_dictionaries({}, optional=keys)


def between(low, high):
    return {"kind": "uniform", "low": low, "high": high}


TOPOLOGIES = among(
    {"kind": "complete", "nodes": 5},
    {"kind": "erdos_renyi", "nodes": 7, "p": 0.5},
    {"kind": "erdos_renyi", "nodes": 7, "p": 0.4, "directed": True},
    {"kind": "erdos_renyi", "nodes": 4, "p": 0.15},
    {"kind": "ring", "nodes": 4, "directed": True},
    {"kind": "star", "nodes": 9},
    {"kind": "random_regular", "nodes": 6, "degree": 3},
)
LINKS = table(
    latency=among(0, "2 ms", between("1 ms", "9 ms")),
    jitter=among("3 ms", between(0, "9 ms")),
    bandwidth=among("unlimited", "50 kbit/s", between("10 kbit/s", "100 kbit/s")),
    loss=among(0.2, between(0.0, 0.6)),
    packet=among("8 B"),
    reliable=st.booleans(),
    overhead=among("5 B"),
)
ATTACKS = st.fixed_dictionaries(
    {
        "kind": among("opposite", "sign_flip", "gaussian", "label_flip", "ipm", "alie", "non_finite", "silent"),
        "nodes": among(1, 2),
    },
    optional={"placement": among("random"), "start": among(3), "duty": among(0.5), "victims": among(0.5)},
).map(lambda attack: attack | {"victims": 1.0} if attack["kind"] == "label_flip" else attack)
TRUST = table(rule=among("cumulative", "everyone"), margin=among(0.1), follows=among("role"), probes=among(3))
SCENARIOS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 999),
        "topology": TOPOLOGIES,
        "link": LINKS,
        "protocol": table(
            quorum=among(1, 2, 3),
            deadline=among("5 ms", "12 ms", "1 s"),
            period=among("10 ms"),
            kappa=among(between(0.0, 0.3)),
            clip_duals=st.booleans(),
        ),
    },
    optional={
        "nodes": among({"speed": {"kind": "lognormal", "median": "20 kFLOP/s", "sigma": 1.0}}),
        "attack": ATTACKS,
        "trust": TRUST,
        "dynamics": st.fixed_dictionaries(
            {"kind": among("redraw", "markov", "waypoint"), "period": among(1, 2, "7 ms", "30 ms")}
        ),
        "faults": among({"partition": {"nodes": [0, 1], "at": "12 ms", "repair": "35 ms"}}),
        "radio": table(sensitivity=among("-75 dBm"), lossy=st.booleans()),
        "compression": among("half", "quantize", {"kind": "top_k", "share": 0.5}),
    },
)
UPLINKS = among("40 kbit/s", between("20 kbit/s", "200 kbit/s"))
CRASHES = among(
    {"crash": {"nodes": [1], "at": "9 ms"}},
    {"crash": {"nodes": [0, 2], "at": 0}},
    {"crash": {"nodes": [1], "at": "10 ms", "recover": "30 ms"}},
    {"crash": {"mean_up": "30 ms", "mean_down": "10 ms"}},
    {"crash": {"mean_up": "60 ms"}},
    {"crash": {"share": 1.0, "at": "20 ms"}},
    {"availability": {"period": "20 ms", "length": "15 ms"}},
)
INTERRUPTIONS = table(
    nodes=st.fixed_dictionaries({"uplink": UPLINKS}),
    faults=CRASHES,
    stop=table(time=among("1 us", "10 ms", "33 ms", "70 ms"), bytes=among("10 B", "400 B", "1111 B")),
    evaluate_every=among("5 ms", "7 ms", 4),
)


def merged(scenario, more):
    return scenario | {key: scenario[key] | value if key in scenario else value for key, value in more.items()}


def completed(scenario):
    scenario = scenario | {"rounds": 6, "repetitions": 2, "data": {"kind": "logistic_stream", "dim": 4}}
    scenario["protocol"] = {"kind": "trust_mtl"} | scenario["protocol"]
    if "radio" in scenario and "trust" in scenario:
        scenario["trust"] = {"kind": "rssi"} | scenario["trust"]
    return scenario


def outcome(engine, scenario):
    try:
        return run_all(engine, **scenario)
    except RunError as error:
        assert "stalled" in str(error)
        return None


def assert_agree(first, second, tolerance=1e-9, exact=CLOCKS):
    """Clocks and counts to the bit, and sums to rounding."""
    assert first.tables.keys() == second.tables.keys()
    for name, columns in (first.tables | {"weights": first.weights, "metrics": first.metrics}).items():
        others = getattr(second, name) if name in ("weights", "metrics") else second.tables[name]
        assert columns.keys() == others.keys()
        for key, values in columns.items():
            if np.asarray(values).dtype != float or key in exact:
                np.testing.assert_equal(values, others[key], err_msg=f"{name}.{key}")
            else:
                np.testing.assert_allclose(values, others[key], tolerance, tolerance, err_msg=f"{name}.{key}")


def assert_engines_agree(scenario):
    events, lockstep = outcome("event", scenario), outcome("lockstep", scenario)
    assert (events is None) == (lockstep is None)
    for first, second in zip(events or (), lockstep or (), strict=True):
        assert_balanced(first)
        assert_agree(first, second)


@settings(max_examples=100)
@given(SCENARIOS.map(completed))
def test_engines_agree(scenario):
    assert_engines_agree(scenario)


@settings(max_examples=150)
@given(SCENARIOS.map(completed), INTERRUPTIONS)
def test_engines_agree_with_uplinks_crashes_limits_and_a_time_grid(scenario, interruptions):
    assert_engines_agree(merged(scenario, interruptions))


@settings(max_examples=60)
@given(SCENARIOS.map(completed), table(nodes=st.fixed_dictionaries({"uplink": UPLINKS}), faults=CRASHES))
def test_messages_sent_one_by_one_agree_with_the_fan_out(scenario, more):
    """Single messages share an uplink in the general flow model, which rounds otherwise."""
    scenario = merged(scenario, more) | {"repetitions": 1}
    fanned = outcome("event", scenario)
    with mock.patch.object(Experiment, "contended", True):
        single = outcome("event", scenario)
    assert (fanned is None) == (single is None)
    if fanned:
        assert_agree(fanned[0], single[0], exact=() if "nodes" in more else CLOCKS)


@settings(max_examples=40)
@given(
    SCENARIOS.map(completed),
    among(0, 1, 3),
    among(
        {},
        {"crash": {"nodes": [1], "at": "9 ms"}},
        {"crash": {"mean_up": "30 ms", "mean_down": "10 ms"}},
    ),
    table(uplink=UPLINKS, downlink=UPLINKS),
)
def test_what_only_the_event_engine_runs_is_accounted_for(scenario, staleness, faults, nodes):
    scenario["protocol"] = {"deadline": "1 s"} | scenario["protocol"] | {"staleness": staleness}
    result = run("event", **merged(scenario, {"nodes": nodes}) | {"faults": faults})
    assert_balanced(result)
    assert result.metrics["rounds"] == 6 and np.isfinite(result.weights["x"]).all()


@pytest.mark.parametrize(
    "more",
    [
        {"stop": {"accuracy": 0.4}},
        {"stop": {"accuracy": 0.4, "bytes": "150 kB"}, "evaluate_every": 2},
        {"stop": {"accuracy": 0.4}, "evaluate_every": "3 ms"},
        {"stop": {"accuracy": 0.4, "bytes": "150 kB"}, "evaluate_every": "3 ms"},
        {"stop": {"time": "25 ms"}, "evaluate_every": "4 ms"},
        {"faults": {"crash": {"mean_up": "40 ms"}}, "evaluate_every": "10 ms"},
    ],
    ids=[
        "accuracy",
        "accuracy or bytes",
        "accuracy on a grid",
        "either on a grid",
        "time on a grid",
        "crashes on a grid",
    ],
)
def test_engines_score_the_same_models_where_nodes_are_in_different_rounds(more):
    scenario = {
        "rounds": 12,
        "repetitions": 2,
        "data": "digits",
        "model": "logistic",
        "topology": {"kind": "ring", "nodes": 6},
        "nodes": {"speed": {"kind": "lognormal", "median": "300 MFLOP/s", "sigma": 0.7}},
        "protocol": {"kind": "gossip", "mode": "average", "quorum": 1},
    }
    for events, lockstep in zip(*(run_all(each, **scenario | more) for each in ("event", "lockstep")), strict=True):
        assert np.ptp(events.tables["nodes"]["messages_sent"]) > 0
        np.testing.assert_equal(events.tables["links"], lockstep.tables["links"])
        for name, curve in events.tables["rounds"].items():
            np.testing.assert_allclose(curve, lockstep.tables["rounds"][name], 1e-4 if name == "loss" else 1e-9)
        for name, weights in events.weights.items():
            np.testing.assert_allclose(weights, lockstep.weights[name], atol=1e-4)


@pytest.mark.parametrize("protocol", [{"kind": "trust_mtl"}, {"kind": "gossip", "mode": "average"}])
def test_engines_agree_on_a_data_set(protocol):
    scenario = {
        "rounds": 3,
        "data": "digits",
        "model": "logistic",
        "topology": {"kind": "erdos_renyi", "nodes": 6},
        "link": {"jitter": "2 ms", "loss": 0.2},
        "attack": {"kind": "sign_flip", "nodes": 1},
        "protocol": protocol | {"deadline": "7 ms"},
    }
    events, lockstep = run("event", **scenario), run("lockstep", **scenario)
    np.testing.assert_equal(events.tables["nodes"]["clock_s"], lockstep.tables["nodes"]["clock_s"])
    np.testing.assert_equal(events.tables["links"], lockstep.tables["links"])
    for name, weights in events.weights.items():
        np.testing.assert_allclose(weights, lockstep.weights[name], atol=1e-4)


@settings(max_examples=25)
@given(SCENARIOS.map(completed))
def test_a_repetition_does_not_depend_on_its_batch(scenario):
    scenario["protocol"] = {"deadline": "1 s"} | scenario["protocol"]
    together, (alone,) = simulate(experiment(**scenario), [3, 0, 1]), simulate(experiment(**scenario), [1])
    assert_agree(together[2], alone)


@pytest.mark.parametrize("engine", ["event", "lockstep"])
def test_timing_only_keeps_clocks_and_counts(engine):
    scenario = completed({"protocol": {"quorum": 2}, "topology": {"nodes": 6}, "link": {"jitter": "2 ms"}})
    scenario |= {"attack": {"nodes": 2}, "trust": {"rule": "cumulative"}}
    full, timing = run(engine, **scenario), run(engine, timing_only=True, **scenario)
    assert not timing.weights and "regret" not in timing.metrics
    for name in ("nodes", "links", "trust"):
        np.testing.assert_equal(timing.tables[name], full.tables[name])


def test_a_trace_shows_every_message():
    scenario = completed({"protocol": {}, "topology": {"nodes": 4}, "link": {"jitter": "2 ms"}})
    messages = trace(experiment(**scenario)).messages
    assert len(messages) == 6 * 4 * 3
    assert max(message[3] for message in messages) == pytest.approx(run(**scenario).metrics["virtual_time_s"], abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"protocol": {"kind": "trust_mtl", "staleness": 1}}, "do not align"),
        ({"nodes": {"downlink": "1 Mbit/s"}}, "other senders"),
    ],
)
def test_lockstep_is_refused_where_it_would_be_wrong(keys, reason):
    assert choose_engine(experiment(protocol="trust_mtl")) == "lockstep"
    inexact = experiment(**{"protocol": "trust_mtl"} | keys)
    assert choose_engine(inexact) == "event"
    with pytest.raises(InputError, match=reason):
        choose_engine(inexact, "lockstep")


def test_lockstep_on_a_gpu_agrees_with_the_cpu(cuda):
    scenario = completed({"protocol": {"deadline": "6 ms"}, "link": {"jitter": "2 ms"}, "compression": "half"})
    scenario |= {"topology": {"kind": "erdos_renyi", "nodes": 9}, "attack": {"nodes": 3}, "trust": {"margin": 0.0}}
    for pair in zip(*(simulate(experiment(**scenario), [0, 1], device=each) for each in ("cpu", cuda)), strict=True):
        assert_agree(*pair, tolerance=1e-6)
