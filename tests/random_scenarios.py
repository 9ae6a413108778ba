"""Tiny scenarios that cross every feature. `python -m tests.random_scenarios 0 2000` checks that many."""

import random
import sys
import traceback
from collections import Counter
from contextlib import suppress

import numpy as np
from pydantic import ValidationError

from netsim.core.errors import InputError, RunError
from tests.simulating import assert_balanced, assert_identical, run

PROTOCOLS = ["fedavg", "fedgie", "ring", "centralized", "isolated", "gossip", "fedasync", "fedbuff", "trust_mtl"]
SHAPES = ["complete", "star", "ring", "line", "grid", "erdos_renyi", "small_world", "scale_free", "random_geometric"]
ATTACKS = ["opposite", "sign_flip", "gaussian", "label_flip", "ipm", "alie", "mimic", "non_finite", "silent"]
RULES = ["mean", "median", "trimmed_mean", "krum", "multi_krum", "geometric_median", "centered_clipping"]
SPEEDS = ["1 MFLOP/s", "100 kFLOP/s", {"kind": "lognormal", "median": "1 MFLOP/s", "sigma": 1.5}]


class Dice(random.Random):
    def one(self, *options):
        return self.choice(options)

    def some(self, chance, **options):
        """Each key with this chance, and one of its values."""
        return {key: self.choice(values) for key, values in options.items() if self.random() < chance}


def scenario(seed):
    dice = Dice(seed)
    nodes, kind = dice.one(1, 2, 3, 5, 5, 6, 8), dice.choice(PROTOCOLS)
    table = {
        "seed": seed,
        "rounds": dice.one(1, 3, 6),
        "topology": _topology(dice, nodes),
        "link": dice.some(
            0.3,
            latency=[0, "20 ms", {"kind": "uniform", "low": "1 ms", "high": "30 ms"}],
            jitter=["2 ms", "40 ms"],
            bandwidth=["100 kbit/s", "unlimited", {"kind": "choice", "values": ["50 kbit/s", "1 Mbit/s"]}],
            loss=[0.02, 0.3, 0.3, 1.0],
            packet=["50 B"],
            reliable=[True],
            overhead=["40 B"],
        ),
        "nodes": dice.some(0.5, speed=SPEEDS) | dice.some(0.15, uplink=["80 kbit/s"], downlink=["200 kbit/s"]),
        "master": dice.some(0.2, speed=["1 MFLOP/s"], uplink=["100 kbit/s"], downlink=["90 kbit/s"], node=[nodes - 1]),
        "data": _data(dice),
        "model": dice.one("logistic", {"kind": "mlp", "hidden": [4]}, "logistic" if kind == "fedgie" else "qoe_net"),
        "protocol": _protocol(dice, kind, nodes),
        "faults": dice.some(0.2, **_faults(dice, nodes)),
        "stop": dice.some(0.07, time=["30 ms", "0.4 s"], bytes=["300 B", "5 kB"], accuracy=[0.6]),
    }
    table |= dice.some(0.25, dynamics=[_dynamics(dice)], evaluate_every=[2, "50 ms"], target_accuracy=[0.6])
    table |= dice.some(0.15, radio=[dice.some(0.4, attackers=["sybil", "insider"], lossy=[False], area=["300 m"])])
    table |= dice.some(0.4, attack=[_attack(dice, nodes)], compression=[_compression(dice)])
    if dice.random() < 0.35:
        table["trust"] = dice.some(0.5, rule=["cumulative", "cumulative", "everyone", "nobody"], probes=[3, 40])
        table["trust"] |= dice.some(0.3, follows=["role"], margin=[0.5]) | (
            {"kind": "rssi"} if "radio" in table else {}
        )
    if kind == "trust_mtl" and dice.random() < 0.5:
        table["data"] = {"kind": "logistic_stream", "dim": 6}
    return table


def _topology(dice, nodes):
    kind = dice.choice(SHAPES + ["complete", "star"] * 2)
    directed = dice.some(0.3, directed=[True]) if kind in ("ring", "erdos_renyi") else {}
    return {"kind": kind, "nodes": nodes} | directed | ({"degree": 2} if kind in ("small_world", "scale_free") else {})


def _data(dice):
    x = np.random.default_rng(0).normal(size=(60, 5)).round(2)
    rows = {"kind": "arrays", "x": x, "y": (x[:, 0] + x[:, 1] > 0).astype(int)}
    return rows | dice.some(0.3, partition=["dirichlet", "shards"], alpha=[0.01], train_rows=[4, 17])


def _protocol(dice, kind, nodes):
    count, deadlines = [1, (nodes + 1) // 2, nodes], ["8 ms", "60 ms", "2 s"]
    rule = {"kind": dice.choice(RULES)} | dice.some(0.15, byzantine=[0, 1], clip=[0.5], bucket=[2], mix=[True])
    federated = {"clients_per_round": count, "quorum": count[:2], "weighting": ["uniform"], "aggregator": [rule]}
    asynchronous = {"concurrency": count, "max_staleness": [0, 2], "aggregator": [rule]}
    average = kind == "gossip" and dice.random() < 0.4
    options = {
        "fedavg": federated | {"saturation": [1]},
        "fedgie": federated,
        "ring": {"order": ["random", [nodes - 1, 0, 0], [0]]},
        "isolated": {"trees": [[], [2]]},
        "gossip": {"aggregator": [rule]} | ({"quorum": count} if average else {"period": [0, "10 ms"]}),
        "fedasync": asynchronous,
        "fedbuff": asynchronous | {"buffer": count, "wait": [True]},
        "trust_mtl": {"quorum": count, "staleness": [1, 3], "period": ["10 ms"]},
    }
    table = {"kind": kind} | dice.some(0.4, **options.get(kind, {})) | ({"mode": "average"} if average else {})
    if kind != "isolated" and (kind != "gossip" or average):
        table |= dice.some(0.5, deadline=deadlines)
    if kind not in ("fedgie", "trust_mtl"):
        table |= dice.some(0.15, epochs=[3], batch=[4, "full"], optimizer=["adam"], patience=[1], lr=[1e5])
    return table


def _faults(dice, nodes):
    victims = {"nodes": dice.sample(range(nodes), dice.one(1, 1, (nodes + 1) // 2, nodes))}
    at, spells = f"{dice.one(0, 3, 5, 12, 30, 110)} ms", {"mean_up": "80 ms", "mean_down": "40 ms"}
    return {
        "crash": [victims | {"at": at}, victims | {"at": at, "recover": "0.2 s"}, spells, {"mean_up": "0.1 s"}],
        "partition": [victims | {"at": at}, victims | {"at": at, "repair": "0.15 s"}, victims | spells],
        "availability": [{"period": "0.1 s", "length": dice.one("20 ms", "70 ms")}],
    }


def _dynamics(dice):
    table = dice.one({"kind": "redraw"}, {"kind": "redraw", "p": 0.9}, {"kind": "markov"}, {"kind": "waypoint"})
    return table | {"period": dice.one(1, 2, "15 ms", "0.2 s")}


def _attack(dice, nodes):
    kind = dice.choice(ATTACKS)
    table = {"kind": kind, "nodes": dice.one(nodes // 3, nodes // 2, nodes - 1)}
    table |= dice.some(0.2, placement=["random", "best_connected"], start=[2], duty=[0.5], victims=[0.5])
    if kind == "label_flip":
        table.pop("victims", None)
    options = {"non_finite": {"value": ["inf", "huge", "shape"]}, "ipm": {"search": [True]}, "alie": {"search": [True]}}
    return table | dice.some(0.7, **options.get(kind, {}))


def _compression(dice):
    table = dice.one({"kind": "half"}, {"kind": "quantize", "bits": 4}, {"kind": "top_k", "share": 0.3})
    return table | dice.some(0.25, direction=["both", "both", "down"])


def may_stall(table):
    """Only a message that vanishes unnoticed, with no deadline for it, can stop a run."""
    link, protocol = table["link"], table["protocol"]
    lossy = link.get("loss") or ("radio" in table and table["radio"].get("lossy", True))
    repeats = link.get("reliable") or protocol["kind"] in ("ring", "centralized")
    silent = table.get("attack", {}).get("kind") == "silent"
    return "deadline" not in protocol and (silent or bool(lossy and not repeats))


def check(seed):
    """Says whether the scenario ran, stalled or was refused. Anything else is an exception."""
    table = scenario(seed)
    try:
        result = run(**table)
    except ValidationError, InputError:
        return "refused"
    except RunError as error:
        if "stalled" in str(error) and may_stall(table):
            return "stalled"
        raise
    assert_balanced(result)
    assert_identical(result, run(**table))
    with suppress(InputError):  # where durations depend on results
        timing = run(timing_only=True, **table).metrics
        assert all(timing[name] == result.metrics[name] for name in ("virtual_time_s", "bytes_sent", "flops"))
    assert result.metrics["rounds"] == table["rounds"] or table["stop"] or result.warnings or _saturates(table)
    return "ran"


def _saturates(table):
    return "saturation" in table["protocol"]


if __name__ == "__main__":
    outcomes = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[check(seed)] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed}:", traceback.format_exc(limit=-2), flush=True)
    print(dict(outcomes))
    sys.exit(outcomes["failed"] > 0)
