"""An endless stream of labelled samples, from a logistic task for each node."""

from functools import lru_cache
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from netsim.core.arrays import Vectors
from netsim.core.draws import Keys, fold, normals, root, uniform
from netsim.learning.data.base import Data, Rows

_SHARPNESS = 4
_SHARED, _OWN, _FEATURES, _LABELS = range(4)
_CHUNK = 2**16  # values drawn at once, so that they stay in the cache


class LogisticStream(Data):
    """Fresh samples every round, labelled by a logistic task that differs a little from node to node.

    Features are standard normal, a task has norm 1, and P(label = +1) = sigmoid(4 * task . features).
    """

    kind: Literal["logistic_stream"] = "logistic_stream"
    dim: Annotated[int, Field(ge=1, le=10**6)] = 50
    """The number of features."""
    heterogeneity: Annotated[float, Field(ge=0, le=1e6)] = 0.1
    """A node's task is a shared unit vector plus normal noise of about this norm, normalised."""
    drift: Annotated[float, Field(ge=0, le=np.pi)] = 0.0
    """The angle in radians by which every task turns from one round to the next."""

    @model_validator(mode="after")
    def _can_turn(self) -> Self:
        if self.drift and self.dim == 1:
            raise ValueError("drift needs a dim of 2 or more, since a task cannot turn on a line")
        return self

    def samples(self, seed: int, repetitions: Rows, nodes: Rows, first_round: int, rounds: int, batch: int) -> Vectors:
        """`[round, row, batch, dim]`: features times the label's sign, so that the loss is softplus(-x . sample).

        Row i belongs to node `nodes[i]` of repetition `repetitions[i]`. Rounds count from 1.
        """
        start, ahead, keys = self._rows(seed, repetitions, nodes)
        samples = np.empty((rounds, len(nodes), batch, self.dim), np.float32)
        step = max(1, _CHUNK // max(1, samples[:1].size))
        for done in range(0, rounds, step):
            numbers = first_round + np.arange(done, min(done + step, rounds))
            feature_keys, label_keys = fold(keys[:, None, :, None], numbers[:, None, None], np.arange(batch))
            features = normals(feature_keys, self.dim)
            margins = np.vecdot(features, self._turned(start, ahead, numbers)[:, :, None])
            positive = 2 * uniform(label_keys) - 1 < np.tanh(_SHARPNESS / 2 * margins)
            np.multiply(features, (2 * positive.astype(np.float32) - 1)[..., None], out=samples[done : done + step])
        return samples

    def tasks(self, seed: int, repetitions: Rows, nodes: Rows, round: int) -> Vectors:
        """`[row, dim]`: the unit vectors that label the samples of one round."""
        start, ahead, _ = self._rows(seed, repetitions, nodes)
        return self._turned(start, ahead, np.array([round]))[0].copy()

    def _turned(self, start: Vectors, ahead: Vectors, rounds: Rows) -> Vectors:
        if not self.drift:
            return start[None]
        angles = self.drift * (rounds[:, None, None] - 1)
        return np.cos(angles).astype(np.float32) * start + np.sin(angles).astype(np.float32) * ahead

    def _rows(self, seed: int, repetitions: Rows, nodes: Rows) -> tuple[Vectors, Vectors, Keys]:
        return _rows(self.dim, self.heterogeneity, seed, np.array([repetitions, nodes], np.int64).tobytes())


@lru_cache(maxsize=4)
def _rows(dim: int, heterogeneity: float, seed: int, names: bytes) -> tuple[Vectors, Vectors, Keys]:
    """Each row's first task, that task a quarter turn later, and the keys of its features and labels."""
    repetitions, nodes = np.frombuffer(names, np.int64).reshape(2, -1)
    distinct, which = np.unique(repetitions, return_inverse=True)
    roots = np.array([root(seed, repetition, "logistic_stream") for repetition in distinct.tolist()], np.uint64)
    shared = _unit(normals(fold(roots, _SHARED), dim))[which]
    start = _unit(shared + heterogeneity / dim**0.5 * normals(fold(roots[which], _OWN, nodes), dim))
    # Turning every pair of axes moves all tasks by the same angle; turning one plane would barely move them.
    ahead = np.zeros_like(start)
    ahead[:, :-1:2], ahead[:, 1::2] = -start[:, 1::2], start[:, :-1:2]
    return start, _unit(ahead), fold(roots[which], np.array([[_FEATURES], [_LABELS]]), nodes)


def _unit(vectors: Vectors) -> Vectors:
    return vectors / np.sqrt(np.vecdot(vectors, vectors))[:, None].clip(1e-30)
