"""Who attacks and when, and what an attack sees: the base of the `[attack]` table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from netsim.core import draws
from netsim.core.arrays import Ids, Mask
from netsim.core.gathered import Gathered
from netsim.core.settings import Choice, Count, Probability
from netsim.core.tensor import Tensor


@dataclass(frozen=True)
class Scene:
    """One exchange as the attackers see it, for several victims at once.

    The vectors are models where peers exchange them, and updates (model less the one sent out) at a master.
    """

    received: Gathered  # what each sender would send if it were honest
    honest: Tensor  # [victim, slot]: the honest messages that arrived
    hostile: Tensor  # [victim, slot]: the slots to fill
    victim: Tensor | None  # [victim, value]: a peer's own model, which counts as honest
    keys: Callable[[], draws.Keys]  # [victim, slot]: an address for each message's draws
    defence: Callable[[Tensor], Tensor] | None = None  # the victims' aggregator, [input, value] to [value]

    @cached_property
    def mean(self) -> Tensor:
        """`[victim, 1, value]`: the mean of the honest vectors, or zero if there are none."""
        return self._average(self.received, self.victim)

    @cached_property
    def deviation(self) -> Tensor:
        """`[victim, 1, value]`: their standard deviation about that mean, without Bessel's correction."""
        wide = Gathered(self.received.table.double(), self.received.index)
        own = None if self.victim is None else self.victim.double()
        squares = self._average(Gathered(wide.table.square(), wide.index), None if own is None else own.square())
        return (squares - self._average(wide, own).square()).clamp(min=0).sqrt().to(self.received.table.dtype)

    def _average(self, received: Gathered, own: Tensor | None) -> Tensor:
        weights = self.honest.to(received.table.dtype)
        total, count = received.weighted_sum(weights), weights.sum(1, keepdim=True)
        return (total / count.clamp(min=1) if own is None else (total + own) / (count + 1))[:, None]


class Attack(Choice, family="attack", default="opposite"):
    """Attackers keep the protocol's timing. An attack replaces what they send."""

    nodes: Annotated[int, Field(ge=0)] | None = None
    """How many of the nodes attack. Give this, `share` or `ids`."""
    share: Probability | None = None
    """The share of the nodes that attack, rounded to the nearest node."""
    ids: list[Annotated[int, Field(ge=0)]] | None = None
    """The nodes that attack."""
    placement: Literal["last", "random", "best_connected"] = "last"
    """Which nodes attack, unless `ids` says: those with the highest ids, any, or those with the most links."""
    start: Count = 1
    """The first round of the attack. Before it, attackers behave."""
    duty: Probability = 1.0
    """The share of rounds in which each attacker attacks, drawn at random."""
    victims: Probability = 1.0
    """The share of its receivers that each attacker lies to; the others get its honest value."""
    dual: Annotated[float, Field(ge=-1e30, le=1e30)] = 1.0
    """The value that attackers send for each edge, which in trust_mtl is the dual."""

    uses_own: ClassVar[bool] = False  # whether `forge` reads what attackers would have sent
    by_message: ClassVar[bool] = False  # whether `forge` makes a vector for each slot, which takes memory
    flips_labels: ClassVar[bool] = False  # attackers train on label `classes - 1 - y`, and `forge` is not called
    silent: ClassVar[bool] = False  # attackers send nothing

    @model_validator(mode="after")
    def _counted_once(self) -> Self:
        if sum(value is not None for value in (self.nodes, self.share, self.ids)) != 1:
            raise ValueError("say who attacks with exactly one of nodes, share and ids")
        return self

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.flips_labels and self.victims < 1:
            raise ValueError(f"{self.kind} trains one model and sends it to all, so it cannot have `victims` below 1")
        return self

    @property
    def malformed(self) -> bool:
        """Whether receivers reject the payload on sight, so that `forge` is not called."""
        return False

    def forge(self, scene: Scene) -> Tensor:
        """`[victim, slot, value]`, or `[victim, 1, value]` where a victim gets the same from every attacker."""
        raise NotImplementedError

    def count(self, nodes: int) -> int:
        if self.ids is not None:
            return len(set(self.ids))
        return int(self.share * nodes + 0.5) if self.share is not None else self.nodes or 0

    @property
    def constant(self) -> bool:
        """Whether every message of an attacker is an attack."""
        return self.start == 1 and self.duty == self.victims == 1

    def place(self, degrees: Ids, key: int) -> Mask:
        ids = np.arange(len(degrees))
        lots = draws.uniform(draws.fold(key, ids))
        rank = {"last": ids, "random": lots, "best_connected": degrees + lots}[self.placement]
        chosen = self.ids if self.ids is not None else np.argsort(-rank)[: self.count(len(ids))]
        return np.isin(ids, chosen)

    def acts(self, key: Any, round: int, sender: Any, receiver: Any = None) -> Any:
        """Whether attackers attack in a round: at all, or a given receiver."""
        acts: Any = round >= self.start
        if self.duty < 1:
            acts = acts & (draws.uniform(draws.fold(key, 0, round, sender)) < self.duty)
        if self.victims < 1 and receiver is not None:
            acts = acts & (draws.uniform(draws.fold(key, 1, receiver, sender)) < self.victims)
        return acts
