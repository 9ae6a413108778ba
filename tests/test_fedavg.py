"""FedAvg and the baselines beside it, against plain torch and closed forms."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from netsim.kernel import deferred
from tests.plain_training import module_with
from tests.simulating import run
from tests.small_runs import BY_HAND, MODEL_BYTES, Plain, assert_close, scenario, small, times

UNEQUAL = (3, 8, 9, 21)
COUNTER = "4.num_batches_tracked"


@pytest.fixture(params=["stacked", "fused"])
def either_mean(request, monkeypatch):
    """Large means are formed inside the trainer."""
    if request.param == "fused":
        monkeypatch.setattr(deferred, "_MERGED_VALUES", 0)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ({"kind": "mlp", "hidden": [6]}, {"epochs": 2}),
        ("logistic", {"weighting": "uniform", "momentum": 0.9, "proximal": 0.5}),
        ("qoe_net", {"optimizer": "adam", "lr": 0.01, "weight_decay": 0.02}),  # with batch normalisation and dropout
    ],
)
def test_fedavg_equals_a_plain_loop(either_mean, model, keys):
    table = scenario("fedavg", UNEQUAL, {"batch": 4} | keys, model=model)
    shares = dict(enumerate([1] * 4 if "weighting" in keys else UNEQUAL))
    result, expected = run(**table), Plain(table).fedavg(shares, shares, shares)
    if model == "qoe_net":  # a module rounds its counter in every round, and netsim only at the end
        assert result.weights.pop(COUNTER) == round(3 * np.average([1, 2, 2, 5], weights=UNEQUAL))
        del expected[COUNTER]
    assert_close(result, expected, 1e-4)


@pytest.mark.parametrize("name", ["fedavg", "centralized"])
def test_one_full_batch_step_is_centralized_gradient_descent(name):
    table = scenario(name, UNEQUAL, {"batch": "full", "lr": 0.5}, model={"kind": "mlp", "hidden": [6]}, rounds=5)
    plain, x, y = Plain(table), torch.tensor(table["data"]["x"]).float(), torch.tensor(table["data"]["y"])
    module = module_with(plain.architecture, plain.initial)
    for _ in range(5):
        gradients = torch.autograd.grad(cross_entropy(module(x), y), list(module.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(module.parameters(), gradients, strict=True):
                parameter -= 0.5 * gradient
    assert_close(run(**table), module.state_dict())


def test_a_round_takes_its_slowest_client_and_two_transfers():
    result = small("fedavg", UNEQUAL, {"epochs": 2}, **BY_HAND)
    assert times(result) == [48, 96, 144]
    assert result.tables["rounds"]["bytes_sent"].tolist() == [2 * 4 * MODEL_BYTES * round for round in (1, 2, 3)]
    assert result.tables["nodes"]["compute_s"].tolist() == [3 * 2 * rows for rows in (*UNEQUAL, 0)]


def test_the_masters_links_and_speed_add_to_a_round():
    master = {"uplink": "40 B/s", "downlink": "20 B/s", "speed": "80 FLOP/s"}
    # Four downloads at once take 4 s, four uploads 8 s, and the mean of 4 x 10 values 1 s.
    assert times(small("fedavg", rounds=1, master=master, **BY_HAND)) == [(4 + 2) + 8 + (8 + 2) + 1]


def test_a_master_can_sit_anywhere_on_a_graph():
    table = {"topology": {"kind": "line", "nodes": 4}, "rounds": 1, **BY_HAND}
    # From an end, three downloads share the first link. From node 1, two do, and reach two hops.
    assert times(small("fedavg", master={"node": 0}, **table)) == [(3 + 6) + 8 + (1 + 6)]
    assert times(small("fedavg", master={"node": 1}, **table)) == [(2 + 4) + 8 + (1 + 4)]


def test_each_round_draws_its_clients_evenly():
    result = small("fedavg", (2,) * 10, {"clients_per_round": 3}, rounds=300, timing_only=True)
    assert result.metrics["bytes_sent"] == 300 * 3 * 2 * MODEL_BYTES
    assert np.abs(result.tables["nodes"]["messages_sent"][:10] - 90).max() < 3.5 * (300 * 0.3 * 0.7) ** 0.5


@pytest.mark.parametrize(("keys", "length"), [({"quorum": 2}, 10), ({"deadline": "11 s"}, 11)])
def test_a_late_update_never_enters_a_later_round(keys, length):
    table = scenario("fedavg", (2, 4, 9), keys, **BY_HAND)
    result = run(**table)
    assert times(result) == [length, 2 * length, 3 * length]
    assert_close(result, Plain(table).fedavg(*[{0: 2, 1: 4}] * 3))
    assert result.metrics["wasted_flops"] == 2 * 9 * 32 + 32 * (length - 3)  # the last job is cut short by the end


def test_a_straggler_skips_to_the_newest_order():
    result = small("fedavg", (1, 20), {"quorum": 1}, rounds=9, **BY_HAND)
    assert times(result)[-1] == 63  # node 1 works from 3 s on, without a pause
    assert result.tables["nodes"]["messages_sent"].tolist()[:2] == [9, 3]


def test_a_crashed_client_is_not_awaited_and_returns_later():
    table = scenario("fedavg", (2, 9), faults={"crash": {"nodes": [1], "at": "5 s", "recover": "9 s"}}, **BY_HAND)
    result = run(**table)
    assert times(result) == [8, 16, 31]
    assert_close(result, Plain(table).fedavg({0: 2}, {0: 2}, {0: 2, 1: 9}))


def test_saturation_stops_once_the_validation_loss_has_stopped_falling():
    table = scenario("fedavg", (20, 20), {"saturation": 3, "tolerance": 0.02, "lr": 0.5}, rounds=100)
    plain, best, best_round, round = Plain(table), np.inf, 0, 0
    held = np.concatenate([plain.shards.of(node, 1).validation for node in (0, 1)])
    model, samples = plain.initial, plain.shards.federation.samples
    while round - best_round < 3:
        round += 1
        model = (plain.train(model, 0, round) + plain.train(model, 1, round)) / 2
        loss = cross_entropy(module_with(plain.architecture, model)(samples.x[held]), samples.y[held]).item()
        best, best_round = (loss, round) if loss < best - 0.02 else (best, best_round)
    metrics = run(**table).metrics
    assert len(held) == 8 and 3 < best_round < 90
    assert (metrics["saturation_round"], metrics["rounds"]) == (best_round, round)


def test_centralized_training_pays_for_the_raw_rows():
    result = small("centralized", (2, 6), rounds=2, master={"speed": "64 FLOP/s"}, **BY_HAND)
    row = 4 * 4 + 1  # float32 features, and a byte for the label
    assert result.metrics["bytes_sent"] == 8 * row
    assert times(result) == [2 + (6 * row / 40 + 2) + jobs * 8 / 2 for jobs in (1, 2)]


def test_isolated_nodes_send_nothing_and_keep_their_own_models():
    table = scenario("isolated", (5, 9), rounds=2, **BY_HAND)
    plain, result = Plain(table), run(**table)
    models = torch.stack([plain.train(plain.train(plain.initial, node, 1), node, 2) for node in (0, 1)])
    assert_close(result, plain.state(models) | {"nodes": [0, 1]})
    assert result.metrics["bytes_sent"] == 0 and result.tables["nodes"]["clock_s"].tolist() == [10, 18]


def test_a_tree_finds_a_threshold_that_a_shallower_one_cannot():
    x = np.repeat([0.0, 1, 2], 40)[:, None]
    data = {"kind": "arrays", "x": x, "y": (x[:, 0] == 1).astype(int)}
    metrics = small("isolated", (1, 1), {"trees": [1, 2]}, data=data, rounds=1).metrics
    assert metrics["tree2_accuracy"] == metrics["tree2_auc"] == 1 > metrics["tree1_auc"]
