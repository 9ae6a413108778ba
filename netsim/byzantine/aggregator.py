"""How a receiver combines updates: `protocol.aggregator`."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
lazy import torch

from netsim.byzantine import robust
from netsim.byzantine.geometry import finite
from netsim.core.errors import RunError
from netsim.core.settings import Choice, Count

Norm = Annotated[float, Field(gt=0)]

_LARGEST_NORM = 1e19


class Aggregator(Choice, family="aggregator", default="mean"):
    """Combines updates, each a model less the receiver's own, after the stages `clip`, `bucket` and `mix` in turn."""

    byzantine: Annotated[int, Field(ge=0)] | None = None
    """How many hostile inputs the rule and `mix` allow for. By default, as many as the rule can."""
    clip: Norm | None = None
    """Scales each update down to at most this norm."""
    bucket: Count = 1
    """Shuffles the updates and averages them in buckets of this size, which then count equally."""
    mix: bool = False
    """Replaces each of n updates by the mean of its n - `byzantine` nearest."""

    spare: ClassVar[int] = robust.MAJORITY

    @property
    def linear(self) -> bool:
        """Whether the result is the weighted mean, which the kernel can form without holding every update."""
        return False

    def check(self, inputs: int) -> None:
        """Raises ValueError if `byzantine` cannot hold for the number of inputs that a full round gives."""
        buckets = self._buckets(inputs)
        largest = robust.bound(buckets, None, self.spare)
        if self.byzantine is not None and self.byzantine > largest:
            given = f"{inputs}" if self.bucket == 1 else f"{inputs} in {buckets} buckets"
            raise ValueError(
                f"{self.kind} with byzantine = {self.byzantine} needs {2 * self.byzantine + self.spare} inputs, "
                f"but a round gives {given}; set byzantine to at most {largest}, or leave it out"
            )

    def admits(self, updates: torch.Tensor) -> torch.Tensor:
        """Which of `[..., value]` are finite. A robust rule also refuses those too large to be squared in float32.

        With two inputs no rule can outvote such an update, and the next training step would overflow.
        """
        return updates.sum(-1).isfinite() if self.linear else updates.norm(dim=-1) < _LARGEST_NORM

    def flops(self, inputs: Any, size: int) -> Any:
        """The modelled cost: passes over the values, without the work on n x n matrices. `inputs` may be by node."""
        buckets = self._buckets(inputs)
        stages = 3 * inputs * (self.clip is not None) + inputs * (self.bucket > 1) + 2 * buckets**2 * self.mix
        return float(size) * (stages + self._flops_per_value(buckets))

    def __call__(self, updates: torch.Tensor, weights: torch.Tensor, key: int) -> torch.Tensor:
        """`[value]` from `[input, value]`, which it leaves unchanged. `weights` add up to 1; `key` addresses draws."""
        if self.clip is not None or self.mix:  # their rows must stay in step with the weights
            updates, weights = finite(updates, weights)
        if self.clip is not None:
            updates = robust.clipped(updates, self.clip)
        if self.bucket > 1:
            updates = robust.bucketed(updates, self.bucket, key)
            weights = updates.new_full((len(updates),), 1 / len(updates))
        if self.mix:
            updates = robust.mixed(updates, robust.bound(len(updates), self.byzantine, self.spare))
        result = self.combine(updates, weights)
        if (shape := getattr(result, "shape", None)) != updates.shape[1:]:  # a plug-in's would be broadcast unnoticed
            gave = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
            raise RunError(f"aggregator {self.kind!r}: combine must give shape {tuple(updates.shape[1:])}, not {gave}")
        return result

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _flops_per_value(self, inputs: int) -> float:
        return 2 * inputs

    def _buckets(self, inputs: int) -> int:
        return -(-inputs // self.bucket)


class Mean(Aggregator):
    """The weighted mean."""

    kind: Literal["mean"] = "mean"

    @property
    def linear(self) -> bool:
        return self.clip is None and self.bucket == 1 and not self.mix

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.mean(updates, weights)


class _Sorting(Aggregator):
    def _flops_per_value(self, inputs: int) -> float:
        return inputs * (1 + np.log2(np.maximum(inputs, 1)))


class Median(_Sorting):
    """The median of each coordinate."""

    kind: Literal["median"] = "median"

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.median(updates)


class TrimmedMean(_Sorting):
    """The mean of each coordinate without its `byzantine` lowest and highest values."""

    kind: Literal["trimmed_mean"] = "trimmed_mean"

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.trimmed_mean(updates, self.byzantine)


class _Scoring(Aggregator):
    spare: ClassVar[int] = robust.KRUM

    def _flops_per_value(self, inputs: int) -> float:
        return inputs**2 + inputs


class Krum(_Scoring):
    """The update that lies closest to its n - `byzantine` - 2 nearest others."""

    kind: Literal["krum"] = "krum"

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.krum(updates, self.byzantine)


class MultiKrum(_Scoring):
    """The mean of the updates with the best Krum scores."""

    kind: Literal["multi_krum"] = "multi_krum"
    keep: Count | None = None
    """How many updates to average: at most n - `byzantine`, which is the default."""

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.multi_krum(updates, self.byzantine, self.keep)


class GeometricMedian(Aggregator):
    """The point with the least weighted sum of distances to the updates."""

    kind: Literal["geometric_median"] = "geometric_median"

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.geometric_median(updates, weights)

    def _flops_per_value(self, inputs: int) -> float:
        return inputs**2 + 2 * inputs


class CenteredClipping(Aggregator):
    """Moves a centre from zero by the mean of its clipped differences to the updates."""

    kind: Literal["centered_clipping"] = "centered_clipping"
    radius: Norm = 1.0
    """The norm that differences are clipped to. Choose it near the norm of an honest update."""
    iterations: Annotated[int, Field(ge=1, le=1000)] = 3
    """How often the centre moves."""

    def combine(self, updates: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return robust.centered_clipping(updates, self.radius, self.iterations)

    def _flops_per_value(self, inputs: int) -> float:
        return 5 * inputs * self.iterations
