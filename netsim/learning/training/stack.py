"""The weights of a stack of models, and what becomes of the gradients that the layers find for them."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netsim.core.draws import Keys
from netsim.learning.device import linear, upload
from netsim.learning.training.batches import Counts
lazy from netsim.learning.training.settings import Training

Tensors = dict[str, Tensor]
Factors = tuple[slice, Tensor, Tensor]  # the models of one step, and the two factors of their gradient

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # Adam's defaults in torch.optim
_NARROW = 16


class Batch(NamedTuple):
    """One training step of some neighbouring models of a stack."""

    models: slice
    shares: Tensor  # [model, row]: 1 / the batch's rows, then 0 for the rows that pad it
    keys: Keys
    number: Counts  # how many steps each model has taken, this one included


class Stack:
    """Models in eval mode, as tensors `[model, ...]` by name."""

    batch: Batch | None = None

    def __init__(self, weights: Tensors) -> None:
        self.weights = weights

    def multiply(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights[name]
        if len(x) > 1:  # a product is twice as fast where its result is not narrow
            narrow = weight.shape[1] < _NARROW <= x.shape[1]
            return torch.bmm(weight, x.mT).mT if narrow else torch.bmm(x, weight.mT)
        return linear(x[0], weight.flatten(0, 1)).unflatten(1, weight.shape[:2]).transpose(0, 1)

    def multiply_back(self, name: str, error: Tensor) -> Tensor:
        return torch.bmm(error, self.weights[name])

    def learn(self, name: str, gradient: Tensor) -> None:
        raise NotImplementedError("models in eval mode do not learn")

    def learn_outer(self, name: str, error: Tensor, x: Tensor) -> None:
        self.learn(name, torch.bmm(error.mT, x))


class Descent(Stack):
    """Models in training, which apply each gradient as it arrives, by the rules of torch.optim."""

    def __init__(self, training: Training, start: Tensors) -> None:
        self.models = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in start.items()}
        """All models, where `weights` has only those of the current batch."""
        super().__init__(self.models)
        self._training = training
        self._anchors = start if training.proximal else {}
        self._moments: Tensors = {}

    def begin(self, batch: Batch) -> None:
        if self.batch is None or batch.models != self.batch.models:
            self.weights = {name: tensor[batch.models] for name, tensor in self.models.items()}
        self.batch = batch
        if self._training.optimizer == "adam":
            first, second = (1 - beta ** batch.number[:, None] for beta in _BETAS)
            corrections = np.stack([second**-0.5 * first, _EPSILON * first]).astype(np.float32)
            self._corrections = upload(corrections, batch.shares.device).unbind()

    def keep(self, models: Tensor) -> None:
        """Drops all but these models."""
        for tensors in (self.models, self._anchors, self._moments):
            tensors.update({name: tensor.index_select(0, models) for name, tensor in tensors.items()})
        self.batch = None

    def learn(self, name: str, gradient: Tensor) -> None:
        assert self.batch
        training, weight = self._training, self.weights[name]
        if training.weight_decay:
            gradient = gradient.add(weight, alpha=training.weight_decay)
        if training.proximal:
            gradient = gradient.add(weight - self._anchors[name][self.batch.models], alpha=training.proximal)
        if training.optimizer == "adam":
            weight, gradient = weight.view(len(weight), -1), gradient.reshape(len(weight), -1)
            mean = self._moment("mean", name).lerp_(gradient, 1 - _BETAS[0])
            square = self._moment("square", name).mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            scale, offset = self._corrections
            weight.addcdiv_(mean, square.sqrt().mul_(scale).add_(offset), value=-training.lr)
            return
        if training.momentum:
            velocity = self._moment("velocity", name).view(weight.shape)
            gradient = torch.add(gradient, velocity, alpha=training.momentum, out=velocity)
        weight.sub_(gradient, alpha=training.lr)

    def learn_outer(self, name: str, error: Tensor, x: Tensor) -> None:
        if self._training.is_plain_sgd:
            self.weights[name].baddbmm_(error.mT, x, alpha=-self._training.lr)
        else:
            super().learn_outer(name, error, x)

    def mean(self, shares: Tensor) -> Tensors:
        return {name: torch.tensordot(shares, tensor, 1) for name, tensor in self.models.items()}

    def _moment(self, kind: str, name: str) -> Tensor:
        assert self.batch
        if (key := f"{kind} {name}") not in self._moments:
            self._moments[key] = torch.zeros_like(self.models[name]).view(len(self.models[name]), -1)
        return self._moments[key][self.batch.models]


class FactoredDescent(Descent):
    """Plain SGD from one start, for when only the mean of the models is wanted.

    After a few batches X with errors E, a model's matrix is W - lr sum(E'X). Holding each X and E in its place makes
    the work with W one large product for the whole stack, and no model's own matrix is ever formed.
    """

    def __init__(self, training: Training, start: Tensors, factored: Collection[str]) -> None:
        super().__init__(training, {name: tensor for name, tensor in start.items() if name not in factored})
        self._shared = {name: start[name][0] for name in factored}
        self._past: dict[str, list[Factors]] = {name: [] for name in factored}

    def multiply(self, name: str, x: Tensor) -> Tensor:
        if name not in self._shared:
            return super().multiply(name, x)
        return self._through(x, self._shared[name], self._past[name])

    def multiply_back(self, name: str, error: Tensor) -> Tensor:
        if name not in self._shared:
            return super().multiply_back(name, error)
        return self._through(error, self._shared[name].T, [(models, e, x) for models, x, e in self._past[name]])

    def learn_outer(self, name: str, error: Tensor, x: Tensor) -> None:
        if name not in self._shared:
            return super().learn_outer(name, error, x)
        assert self.batch
        self._past[name].append((self.batch.models, x, error))

    def mean(self, shares: Tensor) -> Tensors:
        means, steps = super().mean(shares), shares[:, None, None] * -self._training.lr
        for name, shared in self._shared.items():
            means[name] = shared * shares.sum()
            for models, x, error in self._past[name]:
                means[name] += linear((error * steps[models]).flatten(0, 1).T, x.flatten(0, 1).T)
        return means

    def _through(self, x: Tensor, shared: Tensor, past: list[Factors]) -> Tensor:
        """`x @ (shared - lr * sum(far' near))'`."""
        assert self.batch
        now, y = self.batch.models, linear(x.flatten(0, 1), shared).unflatten(0, x.shape[:2])
        for then, near, far in past:
            first, last = max(now.start, then.start), min(now.stop, then.stop)
            if first < last:
                here, there = (slice(first - models.start, last - models.start) for models in (now, then))
                y[here].baddbmm_(torch.bmm(x[here], near[there].mT), far[there], alpha=-self._training.lr)
        return y
