"""Evidence about senders, and the rules that turn it into trust: the `[trust]` table.

Each message yields alpha, the probability that its sender is honest. A receiver sums alpha - 0.5 into beta, and judges
a message by the beta of those before it. Everything here takes floats and arrays alike.
"""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from netsim.core import draws
from netsim.core.settings import Choice, Probability, written
from netsim.core.units import Size


class Rule(Choice, family="trust_rule", default="guarded"):
    """Whom a receiver trusts. A rule sees evidence only, never who attacks."""

    weighs_evidence: ClassVar[bool] = True

    def trusts(self, beta: Any, trust: Trust) -> Any:
        raise NotImplementedError

    def updated(self, beta: Any, alpha: Any, trust: Trust) -> Any:
        return beta + (alpha - 0.5)


class Cumulative(Rule):
    """Trusts while beta is at least 0, as in the trust paper."""

    kind: Literal["cumulative"] = "cumulative"

    def trusts(self, beta: Any, trust: Trust) -> Any:
        return beta >= 0


class Guarded(Rule):
    """Trusts while beta is at least `margin`, and caps beta at `ceiling`."""

    kind: Literal["guarded"] = "guarded"

    def trusts(self, beta: Any, trust: Trust) -> Any:
        return beta >= trust.margin

    def updated(self, beta: Any, alpha: Any, trust: Trust) -> Any:
        return np.minimum(super().updated(beta, alpha, trust), trust.ceiling)


class Everyone(Rule):
    """Filters nobody."""

    kind: Literal["everyone"] = "everyone"
    weighs_evidence: ClassVar[bool] = False

    def trusts(self, beta: Any, trust: Trust) -> Any:
        return np.ones_like(beta, bool)


class Nobody(Rule):
    """Filters everybody, so that each node learns alone."""

    kind: Literal["nobody"] = "nobody"
    weighs_evidence: ClassVar[bool] = False

    def trusts(self, beta: Any, trust: Trust) -> Any:
        return np.zeros_like(beta, bool)


class Signal(NamedTuple):
    """The physical side of some messages."""

    key: Any  # the address of each one's draw
    hostile: Any  # whether each comes from an attacker
    radio: Callable[[], Any]  # alpha from the received power


class Trust(Choice, family="trust", default="uniform"):
    """Without this table nobody is filtered."""

    rule: Rule = written("guarded")
    """How evidence becomes trust: guarded, cumulative, everyone or nobody."""
    margin: float = 3.0
    """The beta that `guarded` asks for."""
    ceiling: float = 8.0
    """The most beta that `guarded` remembers, so that an honest past cannot shield a node that turns."""
    follows: Literal["behaviour", "role"] = "behaviour"
    """Whether an attacker's messages look hostile only when it attacks, or always."""
    probes: Annotated[int, Field(ge=0, le=10**6)] = 0
    """Small messages that each node sends before learning starts, to give evidence."""
    probe_size: Size = written("32 B")
    """The size of a probe."""

    needs_radio: ClassVar[bool] = False

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.margin > self.ceiling:
            raise ValueError(f"margin {self.margin} is above ceiling {self.ceiling}, so nobody could be trusted")
        return self

    def alpha(self, signal: Signal) -> Any:
        raise NotImplementedError

    def trusts(self, beta: Any) -> Any:
        return self.rule.trusts(beta, self)

    def observed(self, beta: Any, signal: Signal) -> Any:
        return self.rule.updated(beta, self.alpha(signal), self)


class Uniform(Trust):
    """Alpha is uniform around a mean that depends on whether the sender attacks, as in the trust paper."""

    kind: Literal["uniform"] = "uniform"
    honest: Probability = 0.55
    """The mean alpha of an honest message."""
    byzantine: Probability = 0.45
    """The mean alpha of an attacker's message."""
    width: Probability = 0.8
    """The length of the interval that alpha is drawn from."""

    @model_validator(mode="after")
    def _probabilities(self) -> Self:
        if max(abs(self.honest - 0.5), abs(self.byzantine - 0.5)) + self.width / 2 > 0.5 + 1e-12:
            raise ValueError(f"width {self.width} around {self.honest} and {self.byzantine} takes alpha outside 0 to 1")
        return self

    def alpha(self, signal: Signal) -> Any:
        alpha = draws.uniform(signal.key)
        alpha *= self.width
        alpha += signal.hostile * (self.byzantine - self.honest) + (self.honest - self.width / 2)
        return alpha

    def bounds(self, observations: Any) -> tuple[Any, Any]:
        """Lemma 1: the most that `cumulative` trusts an attacker, and distrusts an honest node."""
        gaps = (max(0.5 - self.byzantine, 0), max(self.honest - 0.5, 0))
        return np.exp(-2 * observations * gaps[0] ** 2), np.exp(-2 * observations * gaps[1] ** 2)


class Rssi(Trust):
    """Alpha is the posterior that the received power came from the claimed sender; see `[radio]`."""

    kind: Literal["rssi"] = "rssi"
    needs_radio: ClassVar[bool] = True

    def alpha(self, signal: Signal) -> Any:
        return signal.radio()
