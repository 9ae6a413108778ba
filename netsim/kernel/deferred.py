"""Model weights that are computed only when needed, so that the work of many nodes runs as one stacked call."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

lazy import torch

from netsim.learning.jobs import Job, Learner
lazy from netsim.byzantine.aggregator import Aggregator
lazy from netsim.kernel.tasks import Shard, Supervised

_FUSED_VALUES = 2**20  # from here on, averaging inside the trainer beats stacking repetitions
_MERGED_VALUES = 2**20  # merged in one call


class Weights:
    """An immutable flat vector, which may not have been computed yet. `await node.value(weights)` gives a copy."""

    __slots__ = ("__weakref__", "inputs", "value")

    def __init__(self, value: Any = None, inputs: Sequence[Weights] = ()) -> None:
        self.value, self.inputs = value, inputs

    def settle(self, value: torch.Tensor) -> None:
        """Lets go of what it was made from, or every model would hold all those before it."""
        self.value, self.inputs = value, ()

    def batch(self) -> object:
        """Those that agree on this are computed in one call."""
        return type(self)

    @classmethod
    def compute(cls, batch: Sequence[Any]) -> Iterable[torch.Tensor]:
        raise NotImplementedError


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
    """`model + aggregator(scale * (arrival - base))`, over the arrivals that it admits."""

    __slots__ = ("aggregator", "arrivals", "bases", "key", "model", "reject", "scales", "shares", "task")

    def __init__(
        self,
        model: Weights,
        arrivals: Sequence[Weights],
        bases: Sequence[Weights],
        shares: Sequence[float],
        scales: Sequence[float],
        aggregator: Aggregator,
        key: int,
        task: Supervised,
        reject: Callable[[int], None],
    ) -> None:
        self.value, self.inputs = None, (model, *arrivals, *bases)
        self.model, self.arrivals, self.bases, self.shares, self.scales = model, arrivals, bases, shares, scales
        self.aggregator, self.key, self.task, self.reject = aggregator, key, task, reject

    def fusable(self) -> bool:
        """Whether it is a large plain mean of training that has yet to run."""
        return (
            self.aggregator.linear
            and self.arrivals[-1] is not self.model  # a peer's own model would be trained twice
            and all(type(arrival) is Trained and arrival.value is None for arrival in self.arrivals)
            and all(base is self.model for base in self.bases)
            and all(scale == 1 for scale in self.scales)
            and len(self.arrivals) * self.task.size >= _FUSED_VALUES
        )

    def batch(self) -> object:
        return Merged if self.aggregator.linear and all(each.value is not None for each in self.arrivals) else self

    @classmethod
    def compute(cls, batch: Sequence[Merged]) -> Iterable[torch.Tensor]:
        first = batch[0]
        if not first.aggregator.linear:
            return [first._combined()]
        if any(each.value is None for each in first.arrivals):
            return [first._fused()]
        step = max(1, _MERGED_VALUES * len(batch) // (sum(len(each.arrivals) for each in batch) * first.task.size))
        return [*cls._averaged(batch[done : done + step]) for done in range(0, len(batch), step)]

    def settle(self, value: torch.Tensor) -> None:
        super().settle(value)
        del self.model, self.arrivals, self.bases, self.reject

    def _fused(self) -> torch.Tensor:
        trained: Any = self.arrivals
        total = sum(self.shares)
        mean = trained[0].learner.fit_sum([each.job() for each in trained], [share / total for share in self.shares])
        if mean.sum().isfinite():
            return self.task.repaired(mean)
        self.arrivals = [Weights(value) for value in Trained.compute(trained)]  # to find out whose is not finite
        return self._averaged([self])[0]

    @staticmethod
    def _averaged(batch: Sequence[Merged]) -> Sequence[torch.Tensor]:
        """The plain means of several, whatever the numbers of their inputs."""
        first, models = batch[0], torch.stack([each.model.value for each in batch])
        places = [each._moved() for each in batch]
        pairs = [(each.arrivals[at], each.bases[at]) for each, own in zip(batch, places, strict=True) for at in own]
        if not pairs:
            return models.unbind()
        updates = _differences(pairs)
        finite = first.aggregator.admits(updates).tolist()
        factors, starts = list[float](), []
        for each, own in zip(batch, places, strict=True):
            starts.append(start := len(factors))
            shares = list(each.shares)
            for row, at in enumerate(own, start):
                if not finite[row]:
                    each.reject(at)
                    updates[row] = shares[at] = 0
            total = sum(shares) or 1.0
            factors += [shares[at] / total * each.scales[at] for at in own]
        rows, offsets = torch.arange(len(pairs), device=models.device), torch.tensor(starts, device=models.device)
        models += torch.nn.functional.embedding_bag(
            rows, updates, offsets, mode="sum", per_sample_weights=models.new_tensor(factors)
        )
        return first.task.repaired(models).unbind()

    def _moved(self) -> list[int]:
        """The places of the inputs that may differ from their base."""
        return [at for at, arrival in enumerate(self.arrivals) if arrival is not self.bases[at]]

    def _combined(self) -> torch.Tensor:
        """By any other rule."""
        model, updates = self.model.value, _differences(list(zip(self.arrivals, self.bases, strict=True)))
        shares, scales = model.new_tensor([self.shares, self.scales])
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


def _differences(pairs: Sequence[tuple[Weights, Weights]]) -> torch.Tensor:
    arrivals, bases = zip(*pairs, strict=True)
    shared = all(base is bases[0] for base in bases)
    updates = torch.stack([arrival.value for arrival in arrivals])
    return updates.sub_(bases[0].value if shared else torch.stack([base.value for base in bases]))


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
        inputs = each.inputs
        if type(each) is Merged and each.fusable():
            inputs = [each.model, *(arrival.inputs[0] for arrival in each.arrivals)]
        lacking = dict.fromkeys(source for source in inputs if source.value is None)
        for source in lacking:
            if source not in users:
                users[source] = []
                unvisited.append(source)
            users[source].append(each)
        if lacking:
            blockers[each] = len(lacking)
        else:
            ready.append(each)
    return users, blockers, ready
