"""One repetition, ready to run, and the addresses and evidence of the messages in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from netsim.byzantine.trust import Signal
from netsim.core import draws
from netsim.core.arrays import Ids
from netsim.core.spread import address
from netsim.kernel.experiment import Experiment
from netsim.kernel.ledger import Ledger
from netsim.kernel.tasks import Shards
from netsim.network.graph import Network


@dataclass(eq=False)
class World:
    experiment: Experiment
    network: Network
    shards: Shards | None  # None for a stream, and where nothing is learnt
    index: int  # among the repetitions of its batch
    start: float = 0.0  # when the probes are over
    probed: dict[tuple[int, int], float] = field(default_factory=dict)  # the beta they leave, by (receiver, sender)
    _roots: dict[str, int] = field(default_factory=dict)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.network)

    @cached_property
    def honest(self) -> Ids:
        return np.flatnonzero(~self.network.attackers[: self.network.size])

    @property
    def radio_loses(self) -> bool:
        return bool(self.network.radio and self.experiment.radio and self.experiment.radio.lossy)

    def root(self, purpose: str) -> int:
        if purpose not in self._roots:
            self._roots[purpose] = draws.root(self.network.seed, self.network.repetition, purpose)
        return self._roots[purpose]


class Pairs:
    """Receivers and senders: two ints, or arrays `[row]` or `[row, slot]` whose row i lies in `worlds[member[i]]`."""

    def __init__(self, worlds: Sequence[World], dst: Any, src: Any, member: Ids | None = None) -> None:
        self.worlds, self.dst, self.src, self.member = worlds, dst, src, member
        self._attack = worlds[0].experiment.attack
        self._keys: dict[str, Any] = {}

    @cached_property
    def rows(self) -> list[slice]:
        """Each world's rows, which lie together."""
        if self.member is None:
            return [slice(None)]
        first = np.searchsorted(self.member, np.arange(len(self.worlds) + 1)).tolist()
        return list(map(slice, first[:-1], first[1:], strict=True))

    def by_world(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """`function(world, *arrays)` on each world's rows of the arrays, joined."""
        if len(self.worlds) == 1 or not len(self.dst):
            return function(self.worlds[0], *arrays)
        parts = ((world, rows) for world, rows in zip(self.worlds, self.rows, strict=True) if rows.stop > rows.start)
        return np.concatenate(
            [function(world, *(part[rows] if np.ndim(part) else part for part in arrays)) for world, rows in parts]
        )

    def root(self, purpose: str) -> Any:
        if len(self.worlds) == 1:
            return self.worlds[0].root(purpose)
        roots = np.array([world.root(purpose) for world in self.worlds], np.uint64)[self.member]
        return roots if self.dst.ndim == 1 else roots[:, None]

    def key(self, purpose: str) -> Any:
        """Each pair's address; its n-th message draws at `fold(key, n)`."""
        if purpose not in self._keys:
            master = self.worlds[0].network.master
            self._keys[purpose] = draws.fold(self.root(purpose), address(self.dst, master), address(self.src, master))
        return self._keys[purpose]

    @cached_property
    def from_attacker(self) -> Any:
        return self.by_world(lambda world, src: world.network.attackers[src], self.src)

    def attacking(self, round: int) -> Any:
        """Whether each sender attacks its receiver in this round."""
        if not self._attack or self._attack.constant:
            return self.from_attacker
        return self.from_attacker & self._attack.acts(self.root("attacking"), round, self.src, self.dst)

    def displaced(self, round: int) -> Any:
        """Whether each message of this round leaves from an attacker's radio, for loss and evidence alike."""
        trust = self.worlds[0].experiment.trust
        return self.from_attacker if trust and trust.follows == "role" else self.attacking(round)

    def signal(self, time: Any, round: int, count: int, first_hop: Any = None) -> Signal:
        """What receivers can observe of each pair's `count`-th message, sent at `time` by way of `first_hop`."""
        key, hostile = draws.fold(self.key("evidence"), count), self.displaced(round)
        return Signal(key, hostile, lambda: self.radio("alpha", time, round, count, hostile, first_hop))

    def radio(self, question: str, time: Any, round: int, count: int, displaced: Any, first_hop: Any = None) -> Any:
        def answer(world: World, dst: Any, src: Any, time: Any, displaced: Any) -> Any:
            if not world.network.radio:  # a random graph came out with no link, so these slots are padding
                return np.zeros(src.shape)
            ask = getattr(world.network.radio, question)
            if isinstance(src, int):
                return ask(np.array([dst]), np.array([src]), time, round, count, np.array([displaced])).item()
            return ask(dst, src, time, round, count, displaced)

        return self.by_world(answer, self.dst if first_hop is None else first_hop, self.src, time, displaced)
