"""Online decentralized multi-task learning with trust: Algorithm 1 of the trust paper.

Line numbers are those of the algorithm. Lines 7 to 9, the evidence and the trusted set, belong to every protocol
and are done by the exchange.
"""

from functools import partial
from math import inf
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field
lazy import torch

from netsim.core.settings import Count, written
from netsim.core.spread import Of, Spread
from netsim.core.tensor import Tensor
from netsim.core.units import Time, TimeLimit
from netsim.kernel.experiment import Experiment
from netsim.kernel.peer import Inbox, Peer
from netsim.kernel.protocol import Protocol, Proximity
from netsim.kernel.regret import KAPPA
from netsim.learning.architecture import Architecture
from netsim.learning.jobs import Learner
from netsim.learning.training.settings import Training

Positive = Annotated[float, Field(gt=0, le=1e12)]


class State(NamedTuple):
    x: Tensor  # [node, value]
    dual: Tensor  # [node, neighbour]


class TrustMtl(Protocol):
    """Each peer learns its own model, within kappa of the neighbours that it trusts."""

    kind: Literal["trust_mtl"] = "trust_mtl"
    kappa: Annotated[Spread, Of(Annotated[float, Field(ge=0, le=1e12)])] = written(0.1)
    """How far apart the models of two neighbours may be. It may differ by edge."""
    step: Positive | None = None
    """The step size eta; by default 1 / sqrt(rounds)."""
    delta: Annotated[float, Field(ge=0, le=1e12)] | None = None
    """The regulariser of the duals; by default 1 / (4 eta^2)."""
    radius: Positive | None = None
    """Models stay within this of their start; by default 1 on the stream, and no limit on a data set."""
    batch: Count = 1
    """The samples that a node sees in a round."""
    clip_duals: bool = True
    """Holds a received dual between 0 and the node's own for that edge. The paper does not."""
    quorum: Count | None = None
    """Goes on once this many trusted messages are in."""
    deadline: TimeLimit = written("unlimited")
    """The longest that a node waits in a round."""
    staleness: Annotated[int, Field(ge=0, le=1000)] = 0
    """Above 0, nodes step on their own clocks with each neighbour's latest message, at most this many rounds old."""
    period: Time = written(0)
    """Round t starts no earlier than (t - 1) times this, as when samples come at a fixed rate."""

    reads_streams: ClassVar[bool] = True
    defaults: ClassVar[dict[str, Any]] = {"rounds": 1000, "data": {"kind": "logistic_stream"}}

    async def run(self, node: Peer) -> None:
        kappa, start = node.by_edge(self.kappa, KAPPA), node.data.start()
        update = partial(self.update, node, start, kappa.square())
        state = State(start, torch.zeros_like(kappa))  # line 3
        for t in range(1, node.rounds + 1):  # line 4
            await node.sleep(until=(t - 1) * self.period)
            inbox = await node.exchange(  # lines 5 to 9
                state.x, state.dual, quorum=self.quorum, deadline=self.deadline, staleness=self.staleness
            )
            flops = node.data.flops + (6 * inbox.count + 5) * node.data.size
            state = await node.compute(update, state, inbox, t, flops=flops)
            node.report(t, state.x)

    def update(self, node: Peer, start: Tensor, kappa2: Tensor, state: State, inbox: Inbox, t: int) -> State:
        x, dual = state
        eta, radius = self.step or node.rounds**-0.5, self._radius(node.data.streams)
        delta = 1 / (4 * eta**2) if self.delta is None else self.delta
        theirs = inbox.per_edge.clamp(min=0).clamp_(max=dual) if self.clip_duals else inbox.per_edge

        g = inbox.models.squared_distance(x).sub_(kappa2)  # line 10
        trusted = inbox.trusted & (g < inf)  # a distance that overflows would leave no finite dual
        pull = (dual + theirs).mul_(trusted).mul_(2)
        if radius == inf:  # nothing else bounds the models, so a step goes at most halfway to the neighbours
            pull = pull / (2 * eta * pull.sum(1, keepdim=True)).clamp(min=1)
        q = node.data.gradient(x, t).addcmul_(pull.sum(1, keepdim=True), x)  # line 11
        q -= inbox.models.weighted_sum(pull)
        r = g.sub_(delta * eta * dual)  # line 12
        x = _project(x.sub(q, alpha=eta), start, radius)  # line 13
        return State(x, torch.where(trusted, dual.add(r, alpha=eta).clamp_(min=0), dual))  # line 14

    @property
    def only_exchanges(self) -> bool:
        return True

    @property
    def aligned(self) -> bool:
        return not self.staleness

    def proximity(self, experiment: Experiment) -> Proximity:
        return Proximity(self.kappa, self._radius(experiment.streams), self.batch)

    def learner(self, architecture: Architecture) -> Learner:
        return Training(steps=1, batch=self.batch, lr=1.0).learner(architecture)

    def _radius(self, streams: bool) -> float:
        return self.radius or (1.0 if streams else inf)


def _project(x: Tensor, centre: Tensor, radius: float) -> Tensor:
    if radius == inf:
        return x
    offset = x - centre
    return centre.addcmul(offset, (radius / offset.norm(dim=1, keepdim=True)).clamp_(max=1))
