"""The attacks that netsim ships."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from math import isclose, sqrt
from typing import Annotated, ClassVar, Literal

from pydantic import Field
lazy import torch

from netsim.byzantine.attack import Attack, Scene
from netsim.core import draws
from netsim.core.gathered import Gathered

Strength = Annotated[float, Field(ge=0, le=1e30)]

_LADDER = (0.125, 0.5, 2.0, 8.0, 32.0)  # the strengths that a search tries first
_REFINEMENTS = 4
_CHUNK = 2**17


class Opposite(Attack):
    """Sends the point of norm 1 opposite to the honest mean."""

    kind: Literal["opposite"] = "opposite"

    def forge(self, scene: Scene) -> torch.Tensor:
        return -torch.nn.functional.normalize(scene.mean, dim=-1)


class SignFlip(Attack):
    """Sends the negative of what it would have sent."""

    kind: Literal["sign_flip"] = "sign_flip"
    scale: Strength = 1.0
    """The factor on the negated vector."""

    uses_own: ClassVar[bool] = True
    by_message: ClassVar[bool] = True

    def forge(self, scene: Scene) -> torch.Tensor:
        return scene.received.vectors().mul_(-self.scale)


class Gaussian(Attack):
    """Sends normal noise around zero, drawn anew for each message."""

    kind: Literal["gaussian"] = "gaussian"
    sigma: Strength = 1.0
    """The standard deviation of each value."""

    by_message: ClassVar[bool] = True

    def forge(self, scene: Scene) -> torch.Tensor:
        table, keys = scene.received.table, scene.keys().ravel()
        width, places = table.shape[2], scene.hostile.numpy(force=True).ravel().nonzero()[0]
        forged, step = table.new_zeros(len(keys), width), max(1, _CHUNK // width)
        for first in range(0, len(places), step):
            some = places[first : first + step]
            forged[some] = torch.from_numpy(draws.normals(keys[some], width)).to(table) * self.sigma
        return forged.view(*scene.hostile.shape, width)


class LabelFlip(Attack):
    """Trains as usual, but on the label `classes - 1 - y`."""

    kind: Literal["label_flip"] = "label_flip"

    flips_labels: ClassVar[bool] = True


class _Shift(Attack):
    """All attackers send one point on a line."""

    search: bool = False
    """Whether to find, for each victim and round, the strength that moves its aggregator farthest."""

    def _along(self, scene: Scene, start: torch.Tensor, step: torch.Tensor, strength: torch.Tensor) -> torch.Tensor:
        """`start + strength * step`, from `[victim, 1, value]` twice and `[victim]`."""
        if self.search and scene.defence is not None:
            for victim in scene.hostile.any(1).nonzero().flatten().tolist():
                harm = _harm(scene, scene.defence, victim, start[victim], step[victim])
                strength[victim] = _most_harmful(harm, float(strength[victim]))
        return start + strength[:, None, None] * step


class Ipm(_Shift):
    """Inner-product manipulation: sends the honest mean update, reversed and scaled."""

    kind: Literal["ipm"] = "ipm"
    epsilon: Strength = 2.0
    """The factor on the reversed update."""

    def forge(self, scene: Scene) -> torch.Tensor:
        start = torch.zeros_like(scene.mean) if scene.victim is None else scene.victim[:, None]
        return self._along(scene, start, start - scene.mean, start.new_full((len(start),), self.epsilon))


class Alie(_Shift):
    """A little is enough: sends the honest mean less z standard deviations in each coordinate."""

    kind: Literal["alie"] = "alie"
    z: Annotated[float, Field(ge=-1e30, le=1e30)] | None = None
    """By default, the largest that enough honest inputs are expected to exceed for the attackers to get a majority."""

    def forge(self, scene: Scene) -> torch.Tensor:
        mean = scene.mean
        z = self._derived(scene).to(mean.dtype) if self.z is None else mean.new_full((len(mean),), self.z)
        return self._along(scene, mean, -scene.deviation, z)

    @staticmethod
    def _derived(scene: Scene) -> torch.Tensor:
        honest, hostile = scene.honest.sum(1) + (scene.victim is not None), scene.hostile.sum(1)
        supporters = ((honest + hostile) // 2 + 1 - hostile).clamp(min=1)
        return torch.where(honest > supporters, torch.special.ndtri(1 - supporters.double() / honest), 0)


class Mimic(Attack):
    """Copies the honest message that lies farthest from the honest mean."""

    kind: Literal["mimic"] = "mimic"

    def forge(self, scene: Scene) -> torch.Tensor:
        received = scene.received
        slot = received.squared_distance(scene.mean[:, 0]).masked_fill(~scene.honest, -1).argmax(1, keepdim=True)
        copied = Gathered(received.table, received.index.gather(1, slot)).vectors()
        return torch.where(scene.honest.any(1)[:, None, None], copied, scene.mean)


class NonFinite(Attack):
    """Sends NaN, infinity, 1e30 or a wrong shape."""

    kind: Literal["non_finite"] = "non_finite"
    value: Literal["nan", "inf", "huge", "shape"] = "nan"
    """What is wrong. Receivers reject all but `huge`, which is 1e30 in every place and so reaches the aggregator."""

    @property
    def malformed(self) -> bool:
        return self.value != "huge"

    def forge(self, scene: Scene) -> torch.Tensor:
        table = scene.received.table
        return table.new_full((len(scene.hostile), 1, table.shape[2]), 1e30)


class Silent(Attack):
    """Sends nothing."""

    kind: Literal["silent"] = "silent"

    silent: ClassVar[bool] = True


def _harm(
    scene: Scene, defence: Callable[[torch.Tensor], torch.Tensor], victim: int, start: torch.Tensor, step: torch.Tensor
) -> Callable[[float], float]:
    """How far each strength moves one victim's aggregate from the honest mean."""
    arrived = scene.honest[victim] | scene.hostile[victim]
    updates, target = scene.received.vectors_of(victim, arrived), scene.mean[victim, 0]
    hostile = scene.hostile[victim, arrived].nonzero().flatten()
    if scene.victim is not None:  # a peer aggregates differences from its own model, and that model too
        own = scene.victim[victim]
        updates, start, target = torch.cat([updates, own[None]]).sub_(own), start - own, target - own

    @cache
    def harm(strength: float) -> float:
        updates[hostile] = start + strength * step
        return float((defence(updates) - target).double().norm())

    return harm


def _most_harmful(harm: Callable[[float], float], given: float) -> float:
    """Harm tends to rise until the defence rejects the attack, and then to stay level, so this seeks that edge."""

    def while_accepted(strength: float) -> float:
        return 0 if isclose(harm(strength), harm(_LADDER[-1]), rel_tol=1e-5) else harm(strength)

    below, above = max(pairwise(_LADDER), key=lambda rungs: while_accepted(rungs[0]))
    for _ in range(_REFINEMENTS):
        between = sqrt(below * above)
        below, above = (between, above) if while_accepted(between) > while_accepted(below) else (below, between)
    return max(given, below, _LADDER[-1], key=harm)
