import tracemalloc
from collections import OrderedDict
from functools import cache
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

from netsim.core import draws
from netsim.kernel import peer
from netsim.kernel.regret import optimal_losses
from netsim.learning.data.stream import LogisticStream
from netsim.protocols.trust_mtl import TrustMtl
from tests.simulating import assert_balanced, experiment, run, run_all

ENGINES = pytest.mark.parametrize("engine", ["event", "lockstep"])
DIM, KAPPA = 4, 0.1
SMALL = {"data": {"kind": "logistic_stream", "dim": DIM}, "protocol": "trust_mtl"}


def mtl(**keys):
    return {"protocol": {"kind": "trust_mtl"} | keys}


def samples_of(nodes, rounds, batch=1):
    return LogisticStream(dim=DIM).samples(0, np.zeros(nodes, int), np.arange(nodes), 1, rounds, batch).astype(float)


def algorithm_1(nodes, honest, rounds, guarded=False, their_dual=1.0, batch=1, linked=lambda t, u, v: True):
    """The paper's loop, message by message. Returns the models of rounds 1 to T + 1, and the last beta."""
    samples, eta = samples_of(honest, rounds, batch), rounds**-0.5
    delta = 1 / (4 * eta**2)
    played, dual, beta = [np.zeros((honest, DIM))], np.zeros((nodes, nodes)), np.zeros((nodes, nodes))
    for t in range(1, rounds + 1):
        x, old = played[-1], dual.copy()
        played.append(x.copy())
        for v in range(honest):
            heard = [u for u in range(nodes) if u != v and linked(t, u, v)]
            mean = x[[v, *(u for u in heard if u < honest)]].mean(0)
            q = -np.mean([sample * special.expit(-sample @ x[v]) for sample in samples[t - 1, v]], 0)
            for u in heard:
                x_u, dual_uv = (x[u], old[u, v]) if u < honest else (-mean / (np.linalg.norm(mean) or 1), their_dual)
                if beta[v, u] >= (0.3 if guarded else 0):
                    q += (old[v, u] + (np.clip(dual_uv, 0, old[v, u]) if guarded else dual_uv)) * 2 * (x[v] - x_u)
                    r = np.square(x[v] - x_u).sum() - KAPPA**2 - delta * eta * old[v, u]
                    dual[v, u] = max(0, old[v, u] + eta * r)
                draw = draws.uniform(draws.fold(draws.root(0, 0, "evidence"), v, u, t))
                alpha = (0.55 if u < honest else 0.45) + 0.8 * (draw - 0.5)
                beta[v, u] = min(beta[v, u] + alpha - 0.5, 0.8 if guarded else np.inf)
            played[-1][v] = (x[v] - eta * q) / max(1, np.linalg.norm(x[v] - eta * q))
    return np.array(played), beta


PAPER = SMALL | mtl(clip_duals=False) | {"trust": {"rule": "cumulative"}}


@ENGINES
@pytest.mark.parametrize(("guarded", "dual", "batch"), [(False, 1.0, 1), (False, 3.0, 2), (True, 1e6, 1)])
def test_weights_are_those_of_the_papers_loop(engine, guarded, dual, batch):
    trust = {"margin": 0.3, "ceiling": 0.8} if guarded else {"rule": "cumulative"}
    table = SMALL | mtl(clip_duals=guarded, batch=batch) | {"trust": trust, "attack": {"nodes": 4, "dual": dual}}
    result = run(engine, rounds=40, topology={"nodes": 7}, link={"jitter": "2 ms"}, **table)
    played, beta = algorithm_1(7, 3, 40, guarded, dual, batch)
    np.testing.assert_allclose(result.weights["x"], played[-1], atol=1e-10)
    beliefs = result.tables["trust"]
    np.testing.assert_allclose(beliefs["beta"], beta[beliefs["receiver"], beliefs["sender"]], atol=1e-12)
    assert result.metrics["bytes_sent"] == 40 * 7 * 6 * 4 * (DIM + 1)


@ENGINES
def test_trust_and_duals_survive_a_neighbours_absence(engine):
    graphs = [[[0, 1], [0, 2], [1, 2], [0, 3]], [[1, 2]], [[0, 1], [2, 3]]]
    dynamics = {"kind": "schedule", "period": 5, "graphs": graphs}
    result = run(engine, rounds=35, topology={"nodes": 4}, attack={"nodes": 1}, dynamics=dynamics, **PAPER)
    played, beta = algorithm_1(4, 3, 35, linked=lambda t, u, v: sorted([u, v]) in graphs[(t - 1) // 5 % 3])
    np.testing.assert_allclose(result.weights["x"], played[-1], atol=1e-10)
    np.testing.assert_allclose(result.tables["trust"]["beta"], beta[:3][~np.eye(4, dtype=bool)[:3]], atol=1e-12)


@ENGINES
def test_a_one_way_link_carries_no_dual_back(engine):
    result = run(engine, rounds=30, topology={"kind": "ring", "nodes": 4, "directed": True}, **PAPER)
    played, _ = algorithm_1(4, 4, 30, linked=lambda t, u, v: v == (u + 1) % 4)
    np.testing.assert_allclose(result.weights["x"], played[-1], atol=1e-10)


def test_ten_times_the_rounds_add_no_samples_to_the_memory_of_regret(monkeypatch):
    monkeypatch.setattr("netsim.kernel.regret._HELD_BYTES", 2**16)
    monkeypatch.setattr("netsim.kernel.regret._optimal_losses", OrderedDict())
    peaks, nodes, batch = [], 3, 5000

    def traced(*given):
        tracemalloc.start()
        losses = optimal_losses(*given)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return losses

    monkeypatch.setattr("netsim.kernel.outcome.optimal_losses", traced)
    for rounds in (15, 150):
        run("lockstep", rounds=rounds, topology={"nodes": nodes}, **SMALL | mtl(batch=batch))
    assert peaks[1] - peaks[0] < 4 * 135 * nodes * batch * DIM / 100


@pytest.mark.parametrize(("engine", "rounds_held"), [("event", 30), ("lockstep", 13), ("lockstep", 1)])
def test_regret_and_violation_follow_their_definitions(engine, rounds_held, monkeypatch):
    monkeypatch.setattr("netsim.kernel.regret.held_rounds", lambda *_: rounds_held)
    monkeypatch.setattr("netsim.learning.hindsight._TILE", 7 * DIM)
    monkeypatch.setattr("netsim.kernel.regret._optimal_losses", OrderedDict())
    result = run(engine, rounds=30, topology={"nodes": 5}, attack={"nodes": 2}, **PAPER)
    played, samples, t = algorithm_1(5, 3, 30)[0][:-1], samples_of(3, 30)[:, :, 0], np.arange(1, 31)

    def losses(x):
        return np.logaddexp(0, -(samples * x).sum(-1)).sum(-1)

    def g(x):
        return np.square(x - np.roll(x, 1, -2)).sum(-1) - KAPPA**2

    def slack(x):
        return np.append(-g(x.reshape(3, DIM)), 1 - np.square(x.reshape(3, DIM)).sum(1))

    constraint = {"type": "ineq", "fun": slack}
    best = optimize.minimize(
        lambda x: losses(x.reshape(3, DIM)).mean(), np.zeros(12), constraints=constraint, tol=1e-12
    )
    curves, violation = result.tables["rounds"], g(played).cumsum(0) / t[:, None]
    regret = (losses(played) - losses(best.x.reshape(3, DIM))).cumsum() / t
    np.testing.assert_allclose(curves["regret"], regret, atol=5e-3)
    assert curves["regret"][-1] == pytest.approx(regret[-1], abs=2e-5)
    np.testing.assert_allclose(curves["violation"], violation.mean(1), atol=1e-10)
    np.testing.assert_allclose(curves["worst_violation"], violation.max(1), atol=1e-10)


def test_misclassification_follows_its_closed_form_below_lemma_1():
    table = PAPER | {"rounds": 201, "repetitions": 40, "topology": {"nodes": 21}, "attack": {"nodes": 10}}
    results = run_all(timing_only=True, **table)
    trusts, distrusts = (
        np.mean([result.tables["rounds"][name] for result in results], 0) for name in ("false_trust", "false_distrust")
    )
    assert (trusts[0], distrusts[0]) == (1, 0)  # beta starts at 0, which trusts everyone
    for seen in (1, 25, 50, 100, 200):
        # One alpha is on the wrong side with probability 7/16. A sum of many is close to normal.
        chance = 7 / 16 if seen == 1 else stats.norm.cdf(-0.05 * seen**0.5 / (0.8 / 12**0.5))
        bound = np.exp(-2 * seen * 0.05**2)
        assert experiment(**table).trust.bounds(seen) == pytest.approx((bound, bound))
        for rate in (trusts[seen], distrusts[seen]):
            assert rate == pytest.approx(chance, abs=3.5 * (chance / 4400) ** 0.5) and rate < bound


@ENGINES
@pytest.mark.parametrize(
    ("rule", "rounds", "t_f"), [("cumulative", 9, 2), ("guarded", 14, 13), ("guarded", 12, np.nan)]
)
def test_t_f_is_the_round_after_the_last_misjudgement(engine, rule, rounds, t_f):
    """Beta moves by 1/4 a message, so it reaches the margin of 3 with the twelfth."""
    trust = {"rule": rule, "honest": 0.75, "byzantine": 0.25, "width": 0.0}
    result = run(engine, rounds=rounds, topology={"nodes": 3}, attack={"nodes": 1}, trust=trust, **SMALL)
    np.testing.assert_equal(result.metrics["t_f"], t_f)


def test_guarded_drops_a_sleeper_as_fast_as_its_ceiling_allows():
    """From 8, beta is still 3 after 20 hostile messages, so the 21st is the last that is trusted."""
    trust = {"honest": 0.75, "byzantine": 0.25, "width": 0.0}
    result = run(rounds=130, topology={"nodes": 3}, attack={"nodes": 1, "start": 101}, trust=trust, **SMALL)
    assert result.metrics["t_f"] == 122


@ENGINES
def test_attackers_change_no_honest_draw(engine):
    table = SMALL | mtl(deadline="6 ms") | {"rounds": 25, "link": {"jitter": "2 ms", "loss": 0.2}}
    table |= {"trust": {"rule": "nobody"}, "dynamics": {"kind": "redraw"}}
    for trust in ({"rule": "nobody"}, {"margin": 0.1, "byzantine": 0.2, "width": 0.4}):
        table |= mtl(deadline="6 ms", period="10 ms") | {"trust": trust}
        alone = run(engine, topology={"nodes": 4}, **table)
        attacked = run(engine, topology={"nodes": 9}, attack={"nodes": 5}, **table)
        np.testing.assert_allclose(attacked.weights["x"], alone.weights["x"], atol=1e-12)
        links = attacked.tables["links"]
        honest = (links["src"] < 4) & (links["dst"] < 4)
        np.testing.assert_equal(links["messages"][honest], alone.tables["links"]["messages"])


def test_renumbering_gives_the_same_outcome_within_noise():
    table = SMALL | {"rounds": 100, "repetitions": 24, "topology": {"nodes": 9}, "trust": {"rule": "cumulative"}}
    regrets = [
        [result.metrics["regret"] for result in run_all(attack=attack, **table)]
        for attack in ({"nodes": 6}, {"ids": [0, 1, 2, 3, 4, 5]}, {"nodes": 6, "placement": "random"})
    ]
    assert stats.f_oneway(*regrets).pvalue > 0.01


def test_a_dominant_attack_barely_moves_guarded_regret():
    def regret(nodes, rule, dual=1.0, **keys):
        table = mtl(**keys) | {"attack": {"nodes": nodes - 15, "dual": dual}, "trust": {"rule": rule}}
        return np.mean([each.metrics["regret"] for each in run_all(repetitions=2, topology={"nodes": nodes}, **table)])

    free = regret(15, "everyone")
    assert free == pytest.approx(0.50, abs=0.04)  # an independent prototype's figure
    assert regret(45, "guarded", dual=1e6) < 1.1 * free


@ENGINES
@pytest.mark.parametrize("attack", [{"kind": "non_finite"}, {"kind": "sign_flip", "scale": 1e30, "dual": 1e30}])
def test_absurd_payloads_leave_models_finite(engine, attack):
    result = run(engine, rounds=8, topology={"nodes": 4}, attack=attack | {"nodes": 1}, **SMALL)
    assert np.linalg.norm(result.weights["x"], axis=1).max() <= 1 + 1e-12
    if attack["kind"] == "non_finite":
        assert result.metrics["messages_rejected"] == 8 * 3
        np.testing.assert_allclose(result.weights["x"], run(rounds=8, topology={"nodes": 3}, **SMALL).weights["x"])


@ENGINES
def test_a_payload_whose_distance_overflows_is_as_good_as_absent(engine):
    table = mtl(step=0.5) | {"rounds": 4, "data": "digits", "model": "logistic", "topology": {"nodes": 8}}
    huge, absent = (
        run(engine, attack={"kind": "non_finite", "value": v, "nodes": 1}, **table) for v in ("huge", "nan")
    )
    assert not huge.metrics["diverged"]
    for name, weights in absent.weights.items():
        np.testing.assert_allclose(huge.weights[name], weights, atol=1e-5)


@ENGINES
def test_one_diverged_node_spoils_neither_its_neighbours_nor_the_attack(engine, monkeypatch):
    start = peer.LocalData.start
    monkeypatch.setattr(
        peer.LocalData, "start", lambda data: start(data).masked_fill(torch.tensor(data._ids == 0)[:, None], torch.nan)
    )
    table = PAPER | {"rounds": 5, "topology": {"nodes": 4}, "attack": {"nodes": 1}, "trust": None}
    result = run(engine, **table)
    assert np.isfinite(result.weights["x"][1:]).all() and result.metrics["diverged"]
    assert result.metrics["messages_rejected"] == 5 * 2 + 5  # node 0's own, and what was forged from its model


@pytest.mark.parametrize(("staleness", "jitter", "loss"), [(1, 0, 0.0), (3, 0, 0.0), (4, 0.1, 0.3)])
def test_stale_steps_use_the_latest_message_that_has_arrived(staleness, jitter, loss, monkeypatch):
    """Each node's model is replaced by its round, so an inbox shows which messages it holds."""
    delay, sent, used = 0.035, {}, []

    async def run_node(self, node):
        for t in range(1, node.rounds + 1):
            sent[node.id, t] = node.now
            inbox = await node.exchange(torch.full((1, DIM), float(t)), deadline=1.0, staleness=staleness)
            used.append((node.id, t, node.now, (inbox.models.vectors()[0, :, 0] * inbox.trusted[0]).tolist()))
            await node.work(1)
            node.report(t)

    def arrival(node, sender, round):
        key = draws.fold(draws.root(0, 0, "channel"), node, sender, round)
        lost = draws.uniform(draws.fold(key, 0)) >= 1 - loss
        return np.inf if lost else sent[sender, round] + (delay + jitter * draws.uniform(key))

    monkeypatch.setattr(TrustMtl, "run", run_node)
    link = {"latency": f"{delay} s", "jitter": f"{jitter} s", "loss": loss, "bandwidth": "unlimited"}
    table = SMALL | mtl(staleness=staleness) | {"link": link}
    run(rounds=20, topology={"nodes": 3}, nodes={"speed": ["100 FLOP/s", "61 FLOP/s", "13 FLOP/s"]}, **table)
    for node, t, now, rounds in used:
        for sender, round in zip(sorted({0, 1, 2} - {node}), rounds, strict=True):
            window = range(max(1, t - staleness), min(20, t + staleness + 1) + 1)
            assert round == max((s for s in window if arrival(node, sender, s) <= now), default=0)
            assert loss or round >= t - staleness
    assert {t - min(rounds) for _, t, _, rounds in used} >= {staleness}


@pytest.mark.parametrize("uplink", ["unlimited", "1000000 Gbit/s"])
@pytest.mark.parametrize("jitter", [0, 0.1])
def test_with_staleness_the_next_message_ends_the_wait_for_a_lost_one(uplink, jitter):
    """A limited uplink sends each message as a transfer of its own."""
    delay, work, loss, staleness, rounds, nodes = 0.035, 0.001, 0.2, 4, 40, range(3)

    def answer(node, sender, round):
        key = draws.fold(draws.root(0, 0, "channel"), node, sender, round)
        due = start(sender, round) + delay + jitter * draws.uniform(key)
        lost = draws.uniform(draws.fold(key, 0)) >= 1 - loss
        return max(due, answer(node, sender, round + 1)) if lost else due

    @cache
    def start(node, round):
        if round == 1:
            return 0
        awaited = round - 1 - staleness
        answers = [answer(node, sender, awaited) for sender in nodes if sender != node and awaited > 0]
        return max([start(node, round - 1), *answers, (round - 1) * work])

    link = {"latency": f"{delay} s", "jitter": f"{jitter} s", "loss": loss, "bandwidth": "unlimited"}
    table = SMALL | mtl(staleness=staleness, period=f"{work} s") | {"link": link, "topology": {"nodes": 3}}
    result = run(rounds=rounds, nodes={"speed": "unlimited", "uplink": uplink}, **table)
    assert_balanced(result)
    assert result.metrics["messages_dropped"] > 20
    assert result.tables["nodes"]["clock_s"] == pytest.approx([start(node, rounds + 1) for node in nodes])


def test_staleness_hides_latency_and_still_learns():
    table = SMALL | {
        "rounds": 150,
        "topology": {"nodes": 5},
        "attack": {"nodes": 2},
        "link": {"bandwidth": "unlimited"},
    }
    table |= {"trust": {"honest": 0.8, "byzantine": 0.2, "width": 0.4}}
    aligned, stale = run(**table).metrics, run(**table | mtl(staleness=2)).metrics
    assert stale["virtual_time_s"] == pytest.approx(aligned["virtual_time_s"] / 3, rel=0.01)
    assert stale["regret"] == pytest.approx(aligned["regret"], rel=0.15)
    assert (stale["t_f"], stale["false_trust"]) == (aligned["t_f"] + 2, 0)


def test_a_data_set_gives_accuracy_and_no_regret():
    metrics = run(rounds=60, data="digits", model="logistic", topology={"nodes": 4}, **mtl(batch=32, step=0.5)).metrics
    assert metrics["accuracy"] > 0.8 and "violation" in metrics and "regret" not in metrics


def test_kappa_may_differ_by_edge():
    """Nodes whose kappa spans the ball never feel each other."""
    table = SMALL | {"rounds": 30, "topology": {"nodes": 3}}
    loose = run(**table | mtl(kappa={"default": 2.0, "0-1": KAPPA}))
    played, _ = algorithm_1(3, 3, 30, linked=lambda t, u, v: (u, v) in permutations((0, 1)))
    tight = run(**table | PAPER | mtl(kappa={"default": 2.0, "0-1": KAPPA}, clip_duals=False))
    np.testing.assert_allclose(tight.weights["x"], played[-1], atol=1e-10)
    np.testing.assert_allclose(loose.weights["x"][2], played[-1][2], atol=1e-10)
