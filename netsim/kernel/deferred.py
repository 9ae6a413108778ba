"""Model weights that are computed only when needed, so that the work of many nodes runs as one stacked call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Any

lazy import torch

from netsim.learning.jobs import Job, Learner
lazy from netsim.byzantine.aggregator import Aggregator
lazy from netsim.kernel.tasks import Shard, Supervised

_MERGED_VALUES = 2**20  # averaged in one call. One mean of as many is quicker inside the trainer
_STACKED_VALUES = 2**17  # which stay in a core's cache


class Weights:
    """An immutable flat vector, which may not have been computed yet. `await node.value(weights)` gives a copy."""

    __slots__ = ("__weakref__", "inputs", "value")

    def __init__(self, value: Any = None, inputs: Sequence[Weights] = ()) -> None:
        self.value, self.inputs = value, inputs

    def settle(self, value: torch.Tensor) -> None:
        """Lets go of what it was made from, or every model would hold all those before it."""
        self.value, self.inputs = value, ()

    def needs(self) -> Sequence[Weights]:
        """What must be computed first."""
        return self.inputs

    def batch(self) -> object:
        """Those that agree on this are computed in one call."""
        return type(self)

    @classmethod
    def compute(cls, batch: Sequence[Any]) -> Iterable[torch.Tensor]:
        raise NotImplementedError


Update = tuple[Weights, Weights, float, float]
"""A model that has arrived, the base that it is compared with, its share and its scale."""


class Computed(Weights):
    """Any function of other weights."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., torch.Tensor], *inputs: Weights) -> None:
        self.value, self.inputs, self.function = None, inputs, function

    @classmethod
    def compute(cls, batch: Sequence[Computed]) -> Iterable[torch.Tensor]:
        return [each.function(*(source.value for source in each.inputs)) for each in batch]

    def settle(self, value: torch.Tensor) -> None:
        super().settle(value)
        del self.function


class Rowwise(Computed):
    """A function that takes `[row, value]` for each input, so that one call serves many small vectors."""

    __slots__ = ()

    def batch(self) -> object:
        return self.function

    @classmethod
    def compute(cls, batch: Sequence[Computed]) -> Iterable[torch.Tensor]:
        for some in batched(batch, max(1, _STACKED_VALUES // len(batch[0].inputs[0].value)), strict=False):
            columns = zip(*[each.inputs for each in some], strict=True)
            rows = some[0].function(*map(_stacked, columns), *cls.further(some))
            yield from map(torch.clone, rows.unbind()) if len(some) > 1 else rows  # a view would keep the whole stack

    @staticmethod
    def further(batch: Sequence[Any]) -> tuple[Any, ...]:
        """The function's arguments after its inputs."""
        return ()


class Trained(Weights):
    __slots__ = ("flops", "key", "learner", "round", "shard")

    def __init__(self, start: Weights, learner: Learner, shard: Shard, key: int, round: int) -> None:
        self.value, self.inputs, self.flops = None, (start,), 0.0
        self.learner, self.shard, self.key, self.round = learner, shard, key, round

    def job(self) -> Job:
        return Job(self.inputs[0].value, *self.shard, self.key, self.round)

    def batch(self) -> object:
        return self.learner

    @classmethod
    def compute(cls, batch: Sequence[Trained]) -> Iterable[torch.Tensor]:
        fitted = batch[0].learner.fit([each.job() for each in batch])
        for each, flops in zip(batch, fitted.flops, strict=True):
            each.flops = float(flops)
        return fitted.weights.unbind()


class Merged(Weights):
    """`model + aggregator(scale * (arrival - base))`, over the updates that it admits."""

    __slots__ = ("aggregator", "key", "model", "reject", "task", "updates")

    def __init__(
        self,
        model: Weights,
        updates: Sequence[Update],
        aggregator: Aggregator,
        key: int,
        task: Supervised,
        reject: Callable[[int], None],
    ) -> None:
        self.value, self.model, self.updates = None, model, updates
        self.aggregator, self.key, self.task, self.reject = aggregator, key, task, reject

    def needs(self) -> Sequence[Weights]:
        arrivals, bases, _, _ = zip(*self.updates, strict=True)
        return (self.model, *arrivals, *bases)

    def settle(self, value: torch.Tensor) -> None:
        self.value = value
        del self.model, self.updates, self.reject

    @classmethod
    def compute(cls, batch: Sequence[Any]) -> Iterable[torch.Tensor]:
        return [each._combined() for each in batch]

    def _combined(self) -> torch.Tensor:
        model, updates = self.model.value, _differences(self.updates)
        shares, scales = model.new_tensor([update[2:] for update in self.updates]).T
        admitted = self.aggregator.admits(updates)
        refused = (~admitted).nonzero().flatten().tolist()
        for place in refused:
            self.reject(place)
        if len(refused) == len(updates):
            return model
        updates *= scales[:, None]
        if refused:
            updates, shares = updates[admitted], shares[admitted]
        return self.task.repaired(model + self.aggregator(updates, shares / shares.sum(), self.key))


class Averaged(Merged):
    """By the plain mean, which can be formed for many at once, or while the updates are trained."""

    __slots__ = ()

    def needs(self) -> Sequence[Weights]:
        if self._large() and self._fusable():
            return (self.model, *(arrival.inputs[0] for arrival, _, _, _ in self.updates))
        return super().needs()

    def batch(self) -> object:
        return self if self._large() else Averaged

    @classmethod
    def compute(cls, batch: Sequence[Averaged]) -> Iterable[torch.Tensor]:
        if any(arrival.value is None for arrival, _, _, _ in batch[0].updates):
            return [batch[0]._fused()]
        step = max(1, _MERGED_VALUES * len(batch) // (sum(len(each.updates) for each in batch) * batch[0].task.size))
        return [*cls._means(batch[done : done + step]) for done in range(0, len(batch), step)]

    def _large(self) -> bool:
        return len(self.updates) * self.task.size >= _MERGED_VALUES

    def _fusable(self) -> bool:
        """Whether all updates are whole steps from `model` by training that has yet to run."""
        model = self.model
        return all(
            type(arrival) is Trained and arrival.value is None and arrival is not model and base is model and scale == 1
            for arrival, base, _, scale in self.updates
        )

    def _fused(self) -> torch.Tensor:
        """The jobs run apart after all where another use has had some computed, or to find whose is not finite."""
        arrivals, _, shares, _ = zip(*self.updates, strict=True)
        waiting, total = [each for each in arrivals if each.value is None], sum(shares)
        if len(waiting) == len(arrivals):
            mean = waiting[0].learner.fit_sum([each.job() for each in waiting], [share / total for share in shares])
            if mean.sum().isfinite():
                return self.task.repaired(mean)
        apart = dict(zip(waiting, map(Weights, Trained.compute(waiting)), strict=True))
        self.updates = [(apart.get(update[0], update[0]), *update[1:]) for update in self.updates]
        return self._means([self])[0]

    @staticmethod
    def _means(batch: Sequence[Averaged]) -> Sequence[torch.Tensor]:
        first, models = batch[0], torch.stack([each.model.value for each in batch])
        moved, factors, starts = list[Update](), [], []
        for each in batch:
            starts.append(len(moved))
            total = sum([update[2] for update in each.updates])
            for update in each.updates:
                arrival, base, share, scale = update
                if arrival is not base:
                    moved.append(update)
                    factors.append(share / total * scale)
        if not moved:
            return models.unbind()
        differences, device = _differences(moved), models.device
        rows, offsets = torch.arange(len(moved), device=device), torch.tensor(starts, device=device)
        models += torch.nn.functional.embedding_bag(
            rows, differences, offsets, mode="sum", per_sample_weights=models.new_tensor(factors)
        )
        means, admitted = list(first.task.repaired(models).unbind()), first.aggregator.admits(differences).tolist()
        if not all(admitted):
            for at, own in enumerate(map(slice, starts, [*starts[1:], None], strict=True)):
                if not all(admitted[own]):
                    means[at] = batch[at]._combined()
        return means


def _differences(updates: Sequence[Update]) -> torch.Tensor:
    arrivals, bases, _, _ = zip(*updates, strict=True)
    return torch.stack([arrival.value for arrival in arrivals]).sub_(_stacked(bases))


def _stacked(rows: Sequence[Weights]) -> torch.Tensor:
    """To be read only."""
    first = rows[0]
    if all(row is first for row in rows):
        return first.value.expand(len(rows), -1)
    return torch.stack([row.value for row in rows])


def resolve(wanted: Iterable[Weights]) -> None:
    """Computes `wanted` and what they need. Training waits until nothing else can run, and so runs in large stacks."""
    users, blockers, ready = _plan(wanted)
    training: list[Weights] = []
    while ready or training:
        training += [each for each in ready if type(each) is Trained]
        ready = [each for each in ready if type(each) is not Trained]
        if not ready:
            ready, training = training, []
        batches: dict[object, list[Weights]] = defaultdict(list)
        for each in ready:
            batches[each.batch()].append(each)
        ready = []
        for batch in batches.values():
            for each, value in zip(batch, batch[0].compute(batch), strict=True):
                each.settle(value)
                for user in users.pop(each):
                    blockers[user] -= 1
                    if not blockers[user]:
                        del blockers[user]
                        ready.append(user)


def pending(wanted: Iterable[Weights]) -> list[Weights]:
    """What `resolve` would compute, in a repeatable order."""
    return list(_plan(wanted)[0])


def _plan(wanted: Iterable[Weights]) -> tuple[dict[Weights, list[Weights]], dict[Weights, int], list[Weights]]:
    """Who needs each pending value, how many inputs each still lacks, and those that lack none."""
    users: dict[Weights, list[Weights]] = {each: [] for each in wanted if each.value is None}
    blockers, ready, unvisited = {}, [], list(users)
    for each in unvisited:
        lacking = 0
        for source in each.needs():
            if source.value is None:
                lacking += 1
                if source in users:
                    users[source].append(each)
                else:
                    users[source] = [each]
                    unvisited.append(source)
        if lacking:
            blockers[each] = lacking
        else:
            ready.append(each)
    return users, blockers, ready
