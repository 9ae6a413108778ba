"""Which rows a job sees in which order, and which units it drops. All of it is a function of the job's key."""

import math
from collections.abc import Iterator
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from netsim.core.draws import Keys, fold
lazy from netsim.learning.data.base import Rows
lazy from netsim.learning.jobs import Job
lazy from netsim.learning.training.settings import Training

Counts = NDArray[np.int64]

_SHUFFLE, _STEP = range(2)
_NO_LIMIT = 2**31


class Schedule:
    """How rows are cut into batches. Methods that take `rows` accept one count or an array of counts.

    An epoch's last batch may be short. Batch normalisation is undefined on one row, so where a model `normalises`,
    a last batch of one row is left out.
    """

    def __init__(self, training: Training, normalises: bool) -> None:
        self.epochs, self.steps = training.epochs, training.steps
        self.batch = _NO_LIMIT if training.batch == "full" else training.batch
        self._normalises = normalises

    def usable(self, rows: Any) -> Any:
        """The rows of a whole epoch."""
        return rows - (rows % self.batch == 1) if self._normalises else rows

    def per_epoch(self, rows: Any) -> Any:
        """The batches of a whole epoch."""
        return -(-self.usable(rows) // self.batch)

    def seen(self, rows: Counts, epoch: int) -> Counts:
        """The rows of epoch `epoch`, which the limit on steps may cut short."""
        if self.steps is None:
            return self.usable(rows)
        return np.minimum(self.usable(rows), np.maximum(self.steps - epoch * self.per_epoch(rows), 0) * self.batch)

    def extent(self, rows: int, epochs: int) -> tuple[int, int]:
        """The epochs begun and the rows seen by a job that may take `epochs` epochs."""
        if not (batches := self.per_epoch(rows)):
            return 0, 0
        whole, rest = divmod(min(epochs * batches, self.steps or epochs * batches), batches)
        return whole + bool(rest), whole * self.usable(rows) + rest * self.batch


def batches(training: Training, job: Job, normalises: bool = False) -> Iterator[list[Rows]]:
    """The batches of each of a job's epochs, as rows of `job.samples`. `normalises` is `Architecture.normalises`."""
    schedule, keys, sizes = Schedule(training, normalises), np.array([job.key], np.uint64), np.array([len(job.rows)])
    for epoch in range(schedule.extent(len(job.rows), training.epochs)[0]):
        rows = job.rows[shuffles(keys, sizes, epoch)[0, : schedule.seen(sizes, epoch)[0]]]
        yield np.split(rows, range(schedule.batch, len(rows), schedule.batch))


def shuffles(keys: Keys, sizes: Counts, epoch: int) -> Counts:
    """`[job, place]`: a permutation of `range(size)` for each job, padded with its last number."""
    places = np.arange(sizes.max(), dtype=np.uint64)
    ranks = fold(keys[:, None], _SHUFFLE, epoch, places) >> 32 << 32
    ranks[places >= sizes[:, None]] = 2**64 - 2**32
    ranks |= places
    ranks.sort()
    return np.minimum((ranks & 2**32 - 1).view(np.int64), sizes[:, None] - 1)


def step_keys(keys: Keys, epoch: int, step: int | Counts) -> Keys:
    """The address of what each job draws in one step of an epoch."""
    return fold(keys, _STEP, epoch, step)


def kept_units(keys: Keys, layer: str, shape: tuple[int, ...], dropout: float) -> NDArray[np.bool_]:
    """`[job, *shape]`: the dropout mask of the layer so named, for `step_keys`. More rows extend the mask."""
    units = math.prod(shape)
    draws = fold(keys[:, None], crc32(layer.encode()), np.arange((units + 3) // 4)).view(
        np.uint16
    )  # four from each 64 bits
    return (draws[:, :units] >= round(dropout * 2**16)).reshape(len(keys), *shape)
