"""What nodes learn: a model on a finite data set, or a linear classifier on a stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
lazy import torch

from netsim.core import draws
from netsim.core.arrays import Floats, Ids
from netsim.core.errors import InputError
from netsim.kernel.deferred import Weights
from netsim.learning.architecture import Architecture
from netsim.learning.data import Dataset
from netsim.learning.data.base import Federation, Rows, Samples
from netsim.learning.data.stream import LogisticStream
from netsim.learning.device import upload
from netsim.learning.jobs import Job, Learner
lazy from netsim.kernel.experiment import Experiment
lazy from netsim.kernel.world import World
lazy from netsim.network.graph import Network

_STREAM_BLOCK = 2**17  # sample values drawn at once


class Shard(NamedTuple):
    """One node's raw rows, which can be sent."""

    samples: Samples
    rows: Rows
    validation: Rows

    @property
    def nbytes(self) -> int:
        return (len(self.rows) + len(self.validation)) * self.samples.row_bytes


class Supervised:
    """The model and the learning rule that an arm's repetitions share."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        assert isinstance(experiment.data, Dataset)
        self._experiment, self._data, self.device = experiment, experiment.data, device
        pool = experiment.data.pool()
        self.architecture = Architecture(experiment.model, pool.x.shape[1:], pool.classes, device)
        self.size, self.trainable = self.architecture.size, self.architecture.trainable
        self.wire_bytes = self.architecture.wire_bytes

    @cached_property
    def learner(self) -> Learner:
        return self._experiment.protocol.learner(self.architecture)  # type: ignore[attr-defined]

    def shards(self, network: Network) -> Shards:
        seed, repetition = network.seed, network.repetition
        federation = self._data.federate(seed, repetition, network.size, self.device)
        initial = Weights(self.architecture.initial(draws.root(seed, repetition, "initial weights")))
        return Shards(self, self._experiment, network, federation, initial, self._experiment.protocol.held_out)

    def repaired(self, weights: torch.Tensor) -> torch.Tensor:
        """Keeps batch-norm variances from going negative, as a sum of stale or lossy updates can make them."""
        return weights if self._floor is None else weights.clamp(min=self._floor)

    @cached_property
    def _floor(self) -> torch.Tensor | None:
        floor = torch.full((self.size,), -torch.inf, device=self.device)
        variances = [view for name, view in self.architecture.views(floor).items() if name.endswith("running_var")]
        for view in variances:
            view.zero_()
        return floor if variances else None


@dataclass(eq=False)
class Shards:
    """One repetition's rows, by node."""

    task: Supervised
    experiment: Experiment
    network: Network
    federation: Federation
    initial: Weights
    held_out: float

    def of(self, node: int, round: int) -> Shard:
        rows, samples, attack = self.federation.train[node], self.federation.samples, self.experiment.attack
        if attack and attack.flips_labels and self.network.attackers[node]:
            acts = attack.acts(draws.root(self.network.seed, self.network.repetition, "attacking"), round, node)
            samples = self._flipped if acts else samples
        kept = max(1, int(len(rows) * self.held_out + 0.5)) if self.held_out and len(rows) > 1 else 0
        kept = min(kept, max(len(rows) - 1, 0))
        return Shard(samples, rows[kept:], rows[:kept])

    def sizes(self) -> list[int]:
        """Each node's training rows, with those it keeps for validation."""
        return [len(rows) for rows in self.federation.train]

    def joined(self, shards: Sequence[Shard]) -> Shard:
        poisoned = (shard.samples for shard in shards if shard.samples is not self.federation.samples)
        none = np.empty(0, np.int64)
        rows = np.concatenate([none, *(shard.rows for shard in shards)])
        validation = np.concatenate([none, *(shard.validation for shard in shards)])
        return Shard(next(poisoned, self.federation.samples), rows, validation)

    @cached_property
    def _flipped(self) -> Samples:
        samples = self.federation.samples
        rows = np.concatenate([self.federation.train[node] for node in np.flatnonzero(self.network.attackers).tolist()])
        places, labels = upload(rows, samples.y.device), samples.y.clone()
        labels[places] = samples.classes - 1 - labels[places]
        return replace(samples, y=labels)


class Online:
    """A linear classifier on the logistic stream, in float64. It travels as float32."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        assert isinstance(experiment.data, LogisticStream)
        self.stream, self.device = experiment.data, device
        self.size = self.trainable = experiment.data.dim
        self.wire_bytes = 4 * self.size


Task = Supervised | Online


def task_of(experiment: Experiment, device: torch.device) -> Task:
    if not (experiment.streams or isinstance(experiment.data, Dataset)):
        raise InputError(f"data kind {experiment.data.kind!r} must be a subclass of netsim.Dataset")
    task = Online(experiment, device) if experiment.streams else Supervised(experiment, device)
    try:
        if experiment.compression:
            experiment.compression.check(task.trainable)
    except ValueError as error:
        raise InputError(f"compression: {error}") from None
    return task


class LocalData:
    """The data of the nodes that one `Peer` stands for. Models are `[node, value]`."""

    def __init__(self, task: Task, worlds: Sequence[World], member: Ids, ids: Ids) -> None:
        self._task, self._worlds, self._member, self._ids = task, worlds, member, ids
        self.size, self.streams = task.size, isinstance(task, Online)
        self._block_start, self._block = 1, torch.empty(0)
        self.losses: torch.Tensor | None = None
        """`[round, world]`: the stream's loss, summed over these nodes."""
        self.live = np.ones(len(ids), bool)
        """The nodes whose results count."""

    def start(self) -> torch.Tensor:
        """The model that every node starts from."""
        if isinstance(self._task, Online):
            return torch.zeros(len(self._ids), self.size, dtype=torch.float64, device=self._task.device)
        return torch.stack([self._shards(member).initial.value for member in self._member])

    def gradient(self, x: torch.Tensor, round: int) -> torch.Tensor:
        """Of the loss on this round's batch."""
        if not isinstance(self._task, Online):
            return x - self.train(x, round)  # the protocol's learner makes one step of length 1
        samples = self._samples(self._task, round, x)
        margins = torch.linalg.vecdot(samples, x[:, None]).neg_()
        if self.losses is not None:
            self.losses[round - 1] += self._summed_by_world(torch.nn.functional.softplus(margins).mean(1))
        gradients = samples * margins.sigmoid_().neg_()[..., None]
        return gradients.mean(1) if self._batch > 1 else gradients[:, 0]

    def train(self, x: torch.Tensor, round: int) -> torch.Tensor:
        assert isinstance(self._task, Supervised)
        rows = zip(self._task.repaired(x), self._member, self._ids.tolist(), strict=True)
        jobs = [
            Job(weights, *self._shards(member).of(node, round), training_key(self._worlds[member], node, round), round)
            for weights, member, node in compress(rows, self.live)
        ]
        if not jobs:
            return x
        trained = self._task.learner.fit(jobs).weights
        return trained if self.live.all() else x.index_put((upload(self.live, x.device),), trained)

    @cached_property
    def flops(self) -> Floats:
        """What `gradient` or `train` costs each node."""
        if isinstance(self._task, Online):
            return np.full(len(self._ids), 4.0 * self._batch * self.size)
        shards = (self._shards(member).of(node, 1) for member, node in zip(self._member, self._ids, strict=True))
        return np.array([self._task.learner.flops(len(shard.rows), len(shard.validation), 1) for shard in shards])

    def _shards(self, member: int) -> Shards:
        shards = self._worlds[member].shards
        assert shards
        return shards

    @cached_property
    def _batch(self) -> int:
        experiment = self._worlds[0].experiment
        problem = experiment.protocol.proximity(experiment)
        return problem.batch if problem else 1

    def _summed_by_world(self, values: torch.Tensor) -> torch.Tensor:
        """In a fixed order, which `index_add_` does not keep on a GPU."""
        if not self.live.all():
            values = values.where(upload(self.live, values.device), 0)
        return torch.nn.functional.pad(values, (0, 1)).take(self._rows_by_world).sum(1)

    @cached_property
    def _rows_by_world(self) -> torch.Tensor:
        """`[world, place]`: each world's rows, padded with the one after the last."""
        first = np.searchsorted(self._member, np.arange(len(self._worlds) + 1))
        rows = first[:-1, None] + np.arange(np.diff(first).max())
        return upload(np.where(rows < first[1:, None], rows, len(self._member)), self._task.device)

    def _samples(self, task: Online, round: int, x: torch.Tensor) -> torch.Tensor:
        experiment = self._worlds[0].experiment
        if not 0 <= round - self._block_start < len(self._block):
            count = max(1, min(64, _STREAM_BLOCK // (x.numel() * self._batch)))
            repetitions = np.array([world.network.repetition for world in self._worlds])[self._member]
            block = task.stream.samples(experiment.seed, repetitions, self._ids, round, count, self._batch)
            self._block_start, self._block = round, upload(block, task.device).to(x.dtype)
        samples, attack = self._block[round - self._block_start], experiment.attack
        if attack and attack.flips_labels and self._worlds[self._member[0]].network.attackers[self._ids[0]]:
            roots = np.array([world.root("attacking") for world in self._worlds], np.uint64)[self._member]
            signs = np.where(attack.acts(roots, round, self._ids), -1.0, 1.0).reshape(-1, 1, 1)
            return samples * upload(signs, task.device)
        return samples


def training_key(world: World, node: int, number: int) -> int:
    """The address of a node's batches in its job of this number, which in FedAvg is the round."""
    return draws.fold(world.root("training"), number, node)
