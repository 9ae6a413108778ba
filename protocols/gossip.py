"""Gossip learning: peers train their own models and mix them with their neighbours'."""

from typing import Any, ClassVar, Literal

lazy import torch

from netsim.byzantine.aggregator import Aggregator
from netsim.core.settings import Count, written
from netsim.core.units import Time, TimeLimit
from netsim.kernel.experiment import Experiment
from netsim.kernel.node import Node
from netsim.kernel.peer import Inbox, Peer
from netsim.protocols.local import LocalTraining, check_aggregator


class Gossip(LocalTraining):
    """Peers push their model to a random neighbour, or average with all neighbours in rounds (D-PSGD)."""

    kind: Literal["gossip"] = "gossip"
    mode: Literal["push", "average"] = "push"
    """`push` runs on each node's own timer. `average` is D-PSGD with Metropolis weights."""
    period: Time = written("100 ms")
    """In `push`, the time from one step of a node to its next, unless training and sending take longer."""
    quorum: Count | None = None
    """In `average`, a node goes on once this many trusted messages are in."""
    deadline: TimeLimit = written("unlimited")
    """In `average`, the longest that a node waits in a round."""
    aggregator: Aggregator = written("mean")
    """How a node combines its own model with those it received."""

    defaults: ClassVar[dict[str, Any]] = {"rounds": 100}

    async def run(self, node: Node) -> None:
        await (self.push(node) if self.mode == "push" else self.average(node))

    async def push(self, node: Node) -> None:
        model, tick = node.initial, node.now + self.period * node.draw(node.id, 0)
        for round in range(1, node.rounds + 1):
            await node.sleep(until=tick)
            await node.flush()
            tick = node.now + self.period
            model = await node.aggregate(model, node.received(), self.aggregator, with_own=True)
            model = await node.train(model, round)
            if neighbours := node.neighbours:
                node.send(neighbours[int(node.draw(node.id, round) * len(neighbours))], model)
            node.report(round, model)

    async def average(self, node: Peer) -> None:
        x = node.data.start()
        for round in range(1, node.rounds + 1):
            x = await node.train_own(x, round)
            inbox = await node.exchange(x, quorum=self.quorum, deadline=self.deadline)
            flops = self.aggregator.flops(inbox.count + 1, node.data.size)
            x = await node.compute(self.mix, x, inbox, node.key(round), flops=flops)
            node.report(round, x)

    def mix(self, x: torch.Tensor, inbox: Inbox, keys: Any) -> torch.Tensor:
        weights = inbox.trusted / (1 + torch.maximum(*inbox.degrees())).to(x.dtype)
        if self.aggregator.linear:
            return (1 - weights.sum(1, keepdim=True)) * x + inbox.models.weighted_sum(weights)
        mixed, unsound = x.clone(), torch.zeros_like(inbox.trusted)
        for row, (own, trusted) in enumerate(zip(x, inbox.trusted, strict=True)):
            updates = torch.cat([inbox.models.vectors_of(row, trusted), own[None]]) - own
            shares = torch.cat([weights[row, trusted], 1 - weights[row].sum(0, keepdim=True)])
            sound = self.aggregator.admits(updates)
            unsound[row, trusted] = ~sound[:-1]
            mixed[row] += self.aggregator(updates[sound], shares[sound] / shares[sound].sum(), int(keys[row]))
        inbox.reject(unsound.numpy(force=True))
        return mixed

    @property
    def only_exchanges(self) -> bool:
        return self.mode == "average"

    @property
    def free_running(self) -> bool:
        return self.mode == "push"

    def check(self, experiment: Experiment) -> None:
        if self.mode == "average" and self.patience:
            raise ValueError('protocol.patience cannot be used with mode = "average", whose steps have a fixed cost')
        if self.mode == "push" and (self.quorum or self.deadline < float("inf")):
            raise ValueError(
                'protocol.quorum and protocol.deadline belong to mode = "average": a push waits for nobody'
            )
        check_aggregator(self.aggregator, experiment.topology.size)
