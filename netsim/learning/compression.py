"""Lossy encodings of a vector on the wire: the `[compression]` table."""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator
lazy import torch

from netsim.core import draws
from netsim.core.settings import Choice, Count

_CHUNK = 2**17  # values that stay in a core's cache


class Compression(Choice, family="compression", default="half"):
    """The receiver gets what was encoded, and the network is charged for the encoding."""

    direction: Literal["up", "down", "both"] = "up"
    """What is compressed: messages to a master, from it, or both. Messages between peers count as up."""

    differential: ClassVar[bool] = False  # whether to encode the difference from a reference that both ends hold

    @property
    def feeds_back(self) -> bool:
        """Whether a sender adds what one message left out to its next."""
        return False

    def check(self, size: int) -> None:
        """Raises ValueError if the settings cannot work for vectors of `size` values."""

    def wire_bytes(self, size: int) -> int:
        raise NotImplementedError

    def decoded(self, vectors: torch.Tensor, keys: draws.Keys) -> torch.Tensor:
        """What the receiver gets of `[vector, value]`, which is left unchanged. Each vector draws from its own key."""
        step = max(1, (_CHUNK if vectors.is_cpu else 256 * _CHUNK) // max(1, vectors.shape[1]))
        result = vectors.new_empty(vectors.shape)
        for first in range(0, len(vectors) if vectors.numel() else 0, step):
            rows = slice(first, first + step)
            result[rows] = self._round_trip(vectors[rows].float(), keys[rows])
        return result

    def _round_trip(self, vectors: torch.Tensor, keys: draws.Keys) -> torch.Tensor:
        """The same for a few float32 vectors."""
        raise NotImplementedError


class Half(Compression):
    """Half precision: 2 bytes a value. Finite values beyond 65,504 saturate."""

    kind: Literal["half"] = "half"

    def wire_bytes(self, size: int) -> int:
        return 2 * size

    def _round_trip(self, vectors: torch.Tensor, keys: draws.Keys) -> torch.Tensor:
        largest = torch.finfo(torch.float16).max
        return vectors.clamp(-largest, largest).add_(vectors * 0).half()  # infinity must not pass for a number


class Quantize(Compression):
    """Unbiased stochastic rounding: ceil(size * bits / 8) bytes, and a scale of 4 bytes for each bucket."""

    kind: Literal["quantize"] = "quantize"
    bits: Annotated[int, Field(ge=2, le=16)] = 8
    """Bits for each value: its sign, and a level from zero to the largest magnitude in its bucket."""
    bucket: Count = 512
    """How many consecutive values share a scale."""

    differential: ClassVar[bool] = True

    def wire_bytes(self, size: int) -> int:
        return -(-size * self.bits // 8) + 4 * -(-size // self.bucket)

    def _round_trip(self, vectors: torch.Tensor, keys: draws.Keys) -> torch.Tensor:
        count, size = vectors.shape
        bucket, top = min(self.bucket, size), 2 ** (self.bits - 1) - 1
        buckets = torch.nn.functional.pad(vectors, (0, -size % bucket)).reshape(count, -1, bucket)
        scale = buckets.abs().amax(2, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        exact = (buckets / scale).mul_(top)
        level = exact.floor()
        level += (exact.sub_(level) - _lots(keys, buckets[0].numel()).to(vectors.device).view_as(level)).ceil_()
        return level.div_(top).mul_(scale).flatten(1)[:, :size]


def _lots(keys: draws.Keys, count: int) -> torch.Tensor:
    """`[key, count]` float32 in [0, 1), two from each 64-bit draw."""
    halves = draws.fold(keys[:, None], np.arange((count + 1) // 2)).view(np.uint32)
    halves >>= 8
    return torch.from_numpy(halves.view(np.int32))[:, :count].float().mul_(2.0**-24)


class TopK(Compression):
    """Only the k values of largest magnitude: 8 bytes each, for the value and its index."""

    kind: Literal["top_k"] = "top_k"
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the values to send, rounded to the nearest value. Without it or `k`, 0.1."""
    k: Count | None = None
    """How many values to send, in place of `share`."""
    error_feedback: bool = True
    """Whether a sender adds what it left out to its next message."""

    differential: ClassVar[bool] = True

    @model_validator(mode="after")
    def _counted_once(self) -> Self:
        if self.share is not None and self.k is not None:
            raise ValueError("give share or k, not both")
        return self

    @property
    def feeds_back(self) -> bool:
        return self.error_feedback

    def kept(self, size: int) -> int:
        return self.k or int((self.share or 0.1) * size + 0.5)

    def check(self, size: int) -> None:
        if self.kept(size) == 0:
            raise ValueError(f"top_k would send none of the {size} values; raise share, or give k")
        if self.kept(size) > size:
            raise ValueError(f"top_k cannot send k = {self.k} of only {size} values")

    def wire_bytes(self, size: int) -> int:
        return 8 * self.kept(size)

    def _round_trip(self, vectors: torch.Tensor, keys: draws.Keys) -> torch.Tensor:
        places = vectors.abs().topk(self.kept(vectors.shape[1]), sorted=False).indices
        return torch.zeros_like(vectors).scatter_(1, places, vectors.gather(1, places))
