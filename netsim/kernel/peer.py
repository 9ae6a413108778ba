"""The interface of a protocol with aligned rounds, for both engines."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.errors import RunError
from netsim.core.gathered import Gathered
from netsim.core.spread import Spread
from netsim.core.tensor import Tensor
from netsim.kernel.slots import Slots
from netsim.kernel.tasks import LocalData
from netsim.kernel.wire import Blob
from netsim.kernel.world import World
from netsim.learning.device import upload
lazy from netsim.kernel.batch import Batch


class Inbox:
    """What one exchange brought. Arrays are `[node, slot]`, with a slot for each neighbour that can send to a node."""

    __slots__ = ("count", "degrees", "models", "per_edge", "reject", "trusted")

    count: Any
    """`[node]`: how many messages arrived in time, trusted or not."""
    trusted: Tensor
    """The slots whose message arrived in time, is well formed and is trusted. Ignore all others."""
    models: Gathered
    per_edge: Tensor
    """The number that each neighbour sent to this node alone."""
    degrees: Callable[[], tuple[Tensor, Tensor]]
    """Gives how many neighbours each node `[node, 1]`, and each of its senders, had in this round."""
    reject: Callable[[Mask], None]
    """Counts the messages of these slots as rejected, where the protocol finds them unusable."""


class Peer:
    """One node in the event engine, and many at once in lockstep. Tensors have a first axis of nodes in both."""

    def __init__(self, batch: Batch, worlds: Sequence[World], member: Ids, ids: Ids) -> None:
        self._batch, self._worlds, self._member, self._ids = batch, worlds, member, ids
        self._reported = 0
        self.rounds: int = batch.experiment.rounds
        """The length of the run."""

    @cached_property
    def data(self) -> LocalData:
        assert self._batch.task, "this protocol sets learns = False"
        return LocalData(self._batch.task, self._worlds, self._member, self._ids)

    def by_edge(self, values: Spread, name: str) -> Tensor:
        """`[node, slot]`: the setting called `name`, for each edge."""
        slots = self._slots
        spread = slots.pairs.by_world(lambda world, links: by_link(world, values, name)[links], slots.links)
        return upload(spread, self._batch.device).to(self.data.start().dtype)

    def key(self, round: int) -> draws.Keys:
        """`[node]`: an address for the protocol's own draws."""
        roots = np.array([world.root("protocol") for world in self._worlds], np.uint64)
        return draws.fold(roots[self._member], self._ids, round)

    async def exchange(
        self,
        model: Tensor | Blob,
        per_edge: Tensor | None = None,
        *,
        quorum: int | None = None,
        deadline: float = inf,
        staleness: int = 0,
    ) -> Inbox:
        """Sends `model` to every neighbour, with its own entry of `per_edge`, and waits for theirs.

        The wait ends when all have answered, when `quorum` trusted messages are in, or at the deadline. With
        `staleness` it is for the messages of that many rounds ago, and the inbox holds each neighbour's latest.
        """
        raise NotImplementedError

    async def compute[State](self, update: Callable[..., State], state: State, *arguments: Any, flops: Any) -> State:
        """Returns `update(state, *arguments)` after the time that `flops` take. Timing-only runs skip the call."""
        raise NotImplementedError

    async def train_own(self, x: Tensor, round: int) -> Tensor:
        """The nodes' models `[node, value]` after one training job each, and after the time that takes."""
        return await self.compute(self.data.train, x, round, flops=self.data.flops)

    async def sleep(self, seconds: Any = 0.0, *, until: Any = 0.0) -> None:
        raise NotImplementedError

    def report(self, round: int, model: Any = None) -> None:
        """Ends this node's round. `model` is its own, which is evaluated; without it, the last one is."""
        raise NotImplementedError

    def _end_round(self, round: int) -> None:
        if round != self._reported + 1 or round > self.rounds:
            raise RunError(f"node {self._ids[0]} reported round {round} after round {self._reported}")
        self._reported = round

    @cached_property
    def _attacks(self) -> bool:
        return bool(self._worlds[self._member[0]].network.attackers[self._ids[0]])

    @cached_property
    def _computes(self) -> bool:
        """Attackers whose values nobody will see only keep time."""
        attack = self._batch.experiment.attack
        needed = not (attack and self._attacks and attack.constant) or attack.uses_own or attack.flips_labels
        return bool(needed and self._batch.learns)

    @cached_property
    def _slots(self) -> Slots:
        return Slots(self._batch, self._worlds, self._member, self._ids, filters=not self._attacks)

    def _size(self, model: Tensor | Blob, per_edge: Tensor | None) -> float:
        payload = model.nbytes if isinstance(model, Blob) else self._batch.up.nbytes
        return payload + (0 if per_edge is None else 4) + self._batch.overhead


def by_link(world: World, values: Spread, name: str) -> Floats:
    network = world.network
    return np.append(values.by_edge(name, world.root(name), network.ends)[network.edge], 0)
