"""Work that is put off and stacked gives what it would have given at once."""

from typing import ClassVar, Literal

import numpy as np
import pytest

from netsim.byzantine.aggregator import Aggregator
from netsim.core.errors import RunError
from netsim.core.settings import written
from netsim.kernel import deferred
from netsim.kernel.wire import Blob
from netsim.protocols.local import LocalTraining
from tests.simulating import assert_identical, run
from tests.small_runs import Plain, assert_close, scenario


class Uneven(LocalTraining):
    """Client i trains i + 1 times. The master weighs them by an array, and also reads the first one's model."""

    kind: Literal["test_uneven"] = "test_uneven"
    aggregator: Aggregator = written("mean")
    blobs: bool = False

    has_master: ClassVar[bool] = True

    async def serve(self, master):
        replies = await master.ask(np.arange(master.nodes), master.initial)
        master.publish(1, await master.aggregate(master.initial, replies, self.aggregator, weights=np.array([1, 3])))
        await master.value(replies[0].payload)

    async def run(self, node):
        model = (order := await node.recv()).payload
        for _ in range(node.id + 1):
            model = await node.train(model)
        node.reply(order, Blob(8) if self.blobs else model)


def test_a_large_mean_takes_updates_that_were_computed_meanwhile(monkeypatch):
    monkeypatch.setattr(deferred, "_MERGED_VALUES", 0)
    plain = Plain(table := scenario("fedavg", (8, 8), rounds=1))
    once, twice = plain.train(plain.initial, 0, 1), plain.train(plain.train(plain.initial, 1, 1), 1, 2)
    assert_close(run(**table | {"protocol": Uneven()}), plain.state((once + 3 * twice) / 4))


def test_only_weights_can_be_aggregated():
    with pytest.raises(RunError, match="node 2 aggregated a message from node 0 with no weights"):
        run(**scenario("fedavg", (8, 8), rounds=1) | {"protocol": Uneven(blobs=True)})


@pytest.mark.parametrize("kind", ["half", "quantize", "top_k"])
@pytest.mark.parametrize("name", ["fedavg", "gossip"])
def test_messages_decode_together_as_they_do_alone(name, kind, monkeypatch):
    table = scenario(name, compression={"kind": kind, "direction": "both"})
    together = run(**table)
    monkeypatch.setattr(deferred, "_STACKED_VALUES", 0)
    assert_identical(together, run(**table))
