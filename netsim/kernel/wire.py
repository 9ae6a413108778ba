"""How large a model is on the wire, and what its receiver gets of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy import torch

from netsim.core import draws
from netsim.kernel.deferred import Rowwise, Weights
from netsim.kernel.tasks import Task
from netsim.learning.compression import Compression


@dataclass(frozen=True)
class Blob:
    """A payload that has only a size."""

    nbytes: float


class Wire:
    """One direction of traffic. Buffers such as batch-norm statistics are never compressed."""

    def __init__(self, task: Task, compression: Compression | None, direction: str) -> None:
        self.codec = compression if compression and compression.direction in (direction, "both") else None
        self._coded = task.trainable
        self.nbytes = task.wire_bytes + (self.codec.wire_bytes(self._coded) - 4 * self._coded if self.codec else 0)

    def decoded(self, vectors: torch.Tensor, references: torch.Tensor, keys: draws.Keys) -> torch.Tensor:
        """For `[message, value]`, where both ends hold `references`."""
        assert self.codec
        coded, known = vectors[:, : self._coded], references[:, : self._coded]
        if self.codec.differential:
            coded = self.codec.decoded(coded - known, keys).add_(known)
        else:
            coded = self.codec.decoded(coded, keys)
        return coded if self._coded == vectors.shape[1] else torch.cat([coded, vectors[:, self._coded :]], 1)


class Decoded(Rowwise):
    """What the receiver of one message gets."""

    __slots__ = ("key",)

    def __init__(self, wire: Wire, key: int, sent: Weights, reference: Weights) -> None:
        super().__init__(wire.decoded, sent, reference)
        self.key = key

    @staticmethod
    def further(batch: Sequence[Decoded]) -> tuple[draws.Keys]:
        return (np.array([each.key for each in batch], np.uint64),)
