"""A stack of any module that `torch.vmap` can run, through autograd."""

import warnings
from functools import cached_property

import torch
from torch import Tensor

from netsim.learning.device import seeded
from netsim.learning.training.passes import cross_entropy, has_hooks
from netsim.learning.training.stack import Stack, Tensors
from netsim.learning.training.whole import Whole
lazy from netsim.learning.architecture import Architecture


class Mapped(Whole):
    """`stacks` tells whether a trial showed that the module draws nothing, keeps no state and mixes no rows."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        stateless = all(isinstance(tensor, torch.nn.Parameter) for tensor in architecture.tensors.values())
        gains = architecture.device.type != "cpu" or not (self.convolves or 2 * architecture.size > self.capacity()[1])
        self.stacks = gains and stateless and not has_hooks(architecture.module) and self._passes_trial()

    @cached_property
    def _twin(self) -> torch.nn.Module:
        """Apart from the module that runs single models, since a failed trial may leave it in any state."""
        return self._architecture.build(0).to(self._architecture.device)

    def logits(self, stack: Stack, x: Tensor) -> Tensor:
        if (models := len(next(iter(stack.weights.values())))) == 1:
            return super().logits(stack, x)
        return self._mapped(stack.weights, x.expand(models, *x.shape[1:]).clone(), training=False)

    def learn(self, stack: Stack, x: Tensor, y: Tensor, shares: Tensor) -> None:
        if len(x) == 1:
            return super().learn(stack, x, y, shares)
        trained = {name: stack.weights[name].detach().requires_grad_() for name in self._trained}
        with torch.enable_grad():
            logits = self._mapped(stack.weights | trained, x, training=True)
            self._descend(stack, (cross_entropy(logits, y) * shares).sum(), trained)

    def _mapped(self, weights: Tensors, x: Tensor, training: bool) -> Tensor:
        if self._twin.training != training:
            self._twin.train(training)
        with self._architecture.model.blamed(f"failed on a batch of shape {tuple(x.shape[1:])}"):
            return torch.vmap(lambda own, rows: torch.func.functional_call(self._twin, own, rows))(weights, x)

    def _passes_trial(self) -> bool:
        """A short batch is padded with further rows, which must change nothing. Also counts the activations."""
        architecture, saved = self._architecture, list[int]()

        def attempt(weights: Tensors, x: Tensor, training: bool) -> Tensor:
            saved.append(0)
            with torch.autograd.graph.saved_tensors_hooks(counted, lambda tensor: tensor):
                logits = self._mapped(weights, x.clone(), training)
            torch.autograd.grad(logits.sum(), list(weights.values()), allow_unused=True)
            return logits[:, :2].detach()

        def counted(tensor: Tensor) -> Tensor:
            saved[-1] += tensor.numel()
            return tensor.detach()

        with seeded(0, architecture.device), warnings.catch_warnings(), torch.enable_grad():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the models
            x = torch.randn(2, 3, *architecture.input_shape, device=architecture.device)
            start = architecture.initial(0)
            weights = architecture.views((start + 0.1 * torch.randn(2, len(start), device=x.device)).requires_grad_())
            try:
                for training in (False, True):
                    short, padded = (attempt(weights, x[:, :rows], training) for rows in (2, 3))
                    if not (short - padded).norm() <= 1e-4 * short.norm():
                        return False
            except Exception:  # where the fault is the module's own, `Whole` reports it
                return False
        self.activations = max((saved[-1] - saved[-2]) // 2, architecture.classes)
        return True
