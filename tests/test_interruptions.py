"""Uplinks, crashes and `[stop]` in both engines, against times worked out by hand."""

from typing import ClassVar, Literal

import numpy as np
import pytest
import torch

from netsim.core.errors import RunError
from netsim.kernel.protocol import Protocol
from netsim.kernel.wire import Blob
from netsim.protocols.local import LocalTraining
from tests.simulating import assert_balanced, run

pytestmark = pytest.mark.parametrize("engine", ["event", "lockstep"])


class Beats(Protocol):
    """A second of work, and then 1,000 bytes to each neighbour."""

    kind: Literal["beats"] = "beats"
    quorum: int | None = None
    flops: float = 1.0
    learns: ClassVar[bool] = False

    async def run(self, node):
        for round in range(1, node.rounds + 1):
            await node.compute(lambda state: state, None, flops=self.flops)
            await node.exchange(Blob(1000), quorum=self.quorum)
            node.report(round)

    @property
    def only_exchanges(self):
        return True


def beats(engine, nodes=None, link=None, **keys):
    """Left alone, a round of the three nodes takes 1 s of work, 1 s of sending and 1 s of latency."""
    scenario = {"rounds": 3, "protocol": "beats", "topology": {"kind": "complete", "nodes": 3}} | keys
    link = {"latency": "1 s", "bandwidth": "8 kbit/s"} | (link or {})
    result = run(engine, **scenario, link=link, nodes={"speed": "1 FLOP/s"} | (nodes or {}))
    assert_balanced(result)
    return result


def test_two_messages_share_an_uplink(engine):
    assert beats(engine, {"uplink": "8 kbit/s"}).tables["rounds"]["virtual_time_s"].tolist() == [4, 8, 12]


def test_a_message_that_is_cut_leaves_the_uplink_to_the_other(engine):
    """After 1 s each is half sent, and the other half then takes 0.5 s."""
    result = beats(engine, {"uplink": "8 kbit/s"}, rounds=1, faults={"crash": {"nodes": [2], "at": "2 s"}})
    assert result.metrics["virtual_time_s"] == 3.5 and result.metrics["messages_dropped"] == 4


def test_a_crash_pauses_work(engine):
    result = beats(engine, rounds=1, faults={"crash": {"nodes": [0], "at": "0.25 s", "recover": "0.75 s"}})
    nodes = result.tables["nodes"]
    assert nodes["compute_s"].tolist() == [1, 1, 1] and nodes["offline_s"].tolist() == [0.5, 0, 0]
    assert nodes["clock_s"].tolist() == [3, 3.5, 3.5]


def test_a_message_from_a_node_that_was_seen_down_counts_for_the_quorum(engine):
    """Node 0 starts to wait at 1 s. Node 1 is back and sends at 1.5 s, and node 2 is slow to send its bytes."""
    result = beats(
        engine,
        {"uplink": ["1 Gbit/s", "1 Gbit/s", "800 bit/s"]},
        rounds=1,
        protocol={"kind": "beats", "quorum": 1},
        faults={"crash": {"nodes": [1], "at": "0.75 s", "recover": "1.25 s"}},
    )
    assert result.tables["nodes"]["clock_s"][0] == 3.5


def test_a_time_limit_counts_what_was_done_of_a_round(engine):
    result = beats(engine, stop={"time": "4.5 s"}, evaluate_every="2 s")
    curves, metrics = result.tables["rounds"], result.metrics
    assert curves["virtual_time_s"].tolist() == [2, 4, 4.5] and curves["round"].tolist() == [0, 1, 1]
    assert curves["bytes_sent"].tolist() == [6000, 12000, 12000]
    assert (metrics["compute_s"], metrics["transfer_s"], metrics["messages_in_flight"]) == (2, 2.5, 6)


def test_the_last_bytes_of_a_budget_go_to_the_lowest_ids(engine):
    result = beats(engine, stop={"bytes": "9.5 kB"})
    assert result.metrics["virtual_time_s"] == 4
    assert result.tables["nodes"]["messages_sent"].tolist() == [4, 3, 2]


@pytest.mark.parametrize("keys", [{"stop": {"time": "1 h"}}, {"faults": {"crash": {"nodes": [2], "at": 0}}}])
def test_a_stall_is_still_reported(engine, keys):
    with pytest.raises(RunError, match="node 0 waits in round 1 for node 1"):
        beats(engine, link={"loss": 1.0}, **keys)


def test_work_that_would_turn_a_clock_back_is_refused(engine):
    with pytest.raises(RunError, match=r"cannot work for -1\.0 FLOPs"):
        beats(engine, protocol={"kind": "beats", "flops": -1.0})


class Scripted(LocalTraining):
    """Each round takes a second, in which two nodes swap 1,000 bytes. They report a model in the rounds `shown`."""

    kind: Literal["scripted"] = "scripted"
    exchanges: int = 1
    shown: tuple[int, ...] = (1, 2, 3)
    farewell: bool = False
    first: int = 1

    async def run(self, node):
        for round in range(self.first, self.first + node.rounds):
            for _ in range(self.exchanges):
                await node.exchange(Blob(1000))
            await node.sleep(until=round)
            model = node.data.start() + round
            node.report(round, model if round in self.shown else None)
            model.zero_()
        if self.farewell:
            await node.exchange(Blob(1000))
            await node.sleep(1)

    @property
    def only_exchanges(self):
        return True


def scripted(engine, protocol, **keys):
    data = {"kind": "arrays", "x": np.arange(80.0).reshape(40, 2), "y": np.arange(40) % 2}
    scenario = {"rounds": 3, "topology": {"kind": "complete", "nodes": 2}, "data": data, "model": "logistic"}
    return run(engine, **scenario | keys, protocol={"kind": "scripted"} | protocol)


@pytest.mark.parametrize("exchanges", [1, 2])
@pytest.mark.parametrize("budget", [{}, {"bytes": "1 GB"}], ids=["alone", "with a budget"])
def test_nothing_is_sent_once_the_accuracy_is_reached(engine, exchanges, budget):
    metrics = scripted(engine, {"exchanges": exchanges}, stop={"accuracy": 0.0} | budget, evaluate_every=2).metrics
    assert metrics["virtual_time_s"] == metrics["rounds"] == 2
    assert metrics["bytes_sent"] == metrics["bytes_to_target"] == 2 * exchanges * 2000
    assert metrics["messages_in_flight"] == 0


@pytest.mark.parametrize(("stop", "end"), [({"accuracy": 0.0}, 0.25), ({"bytes": "2 kB"}, 1)], ids=str)
def test_a_long_outage_does_not_overfill_the_time_grid_of_a_run_that_stops_early(engine, stop, end):
    """Node 0 is down from the start, so the other two send 2,000 bytes a second to each other."""
    keys = {"topology": {"kind": "complete", "nodes": 3}, "evaluate_every": "0.25 s"}
    crash = {"nodes": [0], "at": 0, "recover": "24 h"}
    assert scripted(engine, {}, **keys, stop=stop, faults={"crash": crash}).metrics["virtual_time_s"] == end


def test_a_time_grid_counts_what_is_sent_after_the_last_report(engine):
    """Node 0 is down from 2.5 s to 5.5 s, so node 1 says farewell at 3 s, long before the last round is complete."""
    keys = {"topology": {"kind": "complete", "nodes": 3}, "evaluate_every": "2.25 s"}
    crash = {"nodes": [0], "at": "2.5 s", "recover": "5.5 s"}
    curves = scripted(engine, {"farewell": True}, **keys, faults={"crash": crash}).tables["rounds"]
    assert curves["virtual_time_s"][:2].tolist() == [2.25, 4.5]
    assert curves["bytes_sent"][:2].tolist() == [3 * 6000, 3 * 6000 + 2000]


@pytest.mark.parametrize("keys", [{}, {"stop": {"time": "2.5 s"}}, {"evaluate_every": "0.7 s"}], ids=str)
def test_a_report_without_a_model_keeps_the_last_one(engine, keys):
    never, second = (scripted(engine, {"shown": shown}, **keys) for shown in ((), (2,)))
    for result in (never, second):
        assert np.isfinite(result.tables["rounds"]["loss"]).all()
    for name, initial in never.weights.items():
        np.testing.assert_allclose(second.weights[name], [initial + 2] * 2, 1e-6)


def test_a_model_may_be_changed_once_it_is_reported(engine):
    """An attacker's turn comes between the report and its evaluation."""
    keys = {"attack": {"kind": "sign_flip", "nodes": 1}}
    never, always = (scripted(engine, protocol, **keys) for protocol in ({"shown": ()}, {}))
    for name, initial in never.weights.items():
        np.testing.assert_allclose(always.weights[name], [initial + 3], 1e-6)


class TensorBeats(Beats):
    kind: Literal["tensor_beats"] = "tensor_beats"

    async def run(self, node):
        await node.compute(lambda state: state, None, flops=torch.tensor([5]))
        node.report(1)


def test_work_may_be_counted_in_a_tensor(engine):
    assert beats(engine, protocol="tensor_beats", rounds=1).metrics["virtual_time_s"] == 5


def test_rounds_are_reported_in_turn(engine):
    with pytest.raises(RunError, match="reported round 0 after round 0"):
        scripted(engine, {"first": 0})
