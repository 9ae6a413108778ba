"""Any module through autograd, for a stack of one model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
lazy from torch.utils.flop_counter import FlopCounterMode

from netsim.learning.device import seeded
from netsim.learning.training.passes import Passes
from netsim.learning.training.stack import Stack, Tensors
lazy from netsim.learning.architecture import Architecture


class Whole(Passes):
    """Keeps one module, whose tensors become views of each stack's in turn. A step then costs no setting up."""

    stacks = False

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self._module = architecture.build(0).to(architecture.device)
        state = self._module.state_dict(keep_vars=True)
        self._tensors = {name: state[name] for name in architecture.tensors}
        self._trained = {name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad}
        self._counters = {name: tensor for name, tensor in self._tensors.items() if not tensor.is_floating_point()}
        stored = set(map(id, self._tensors.values()))
        owners: Iterator[Any] = (part._buffers for part in self._module.modules())
        self._buffers = [(own, key, own[key]) for own in owners for key in own if id(own[key]) in stored]
        self._weights: Tensors = {}
        self._training = False

    def flops(self) -> tuple[float, float]:
        module, x = self._architecture.build(0).train(), torch.zeros(2, *self._architecture.input_shape)
        with (
            seeded(0, x.device),
            torch.enable_grad(),
            self._architecture.model.blamed("failed in training mode"),
            FlopCounterMode(display=False) as counter,
        ):
            logits = module(x)
            forward = counter.get_total_flops()
            logits.sum().backward()
        return forward / len(x), counter.get_total_flops() / len(x)

    def logits(self, stack: Stack, x: Tensor) -> Tensor:
        return self._forward(stack, x)[None]

    def learn(self, stack: Stack, x: Tensor, y: Tensor, shares: Tensor) -> None:
        """A stack of one has no padded rows, so the loss is a plain mean."""
        assert stack.batch
        with torch.enable_grad(), seeded(int(stack.batch.keys[0]), x.device):
            logits = self._forward(stack, x)
            self._descend(stack, torch.nn.functional.cross_entropy(logits, y[0]), self._trained)
        self._store_buffers()

    def _descend(self, stack: Stack, loss: Tensor, trained: Tensors) -> None:
        with self._architecture.model.blamed("failed in the backward pass"):
            gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        with torch.no_grad():
            for name, gradient in zip(trained, gradients, strict=True):
                if gradient is not None:
                    stack.learn(name, gradient)

    def _forward(self, stack: Stack, x: Tensor) -> Tensor:
        if stack.weights is not self._weights:
            self._bind(stack.weights)
        if self._training != bool(stack.batch):
            self._training = bool(stack.batch)
            self._module.train(self._training)
        with self._architecture.model.blamed(f"failed on a batch of shape {tuple(x.shape[1:])}"):
            return self._module(x[0] if self._training else x[0].clone())  # it may work in place, on shared test rows

    def _bind(self, weights: Tensors) -> None:
        self._weights = weights
        state = self._architecture.typed({name: tensor[0] for name, tensor in weights.items()})
        for name, tensor in self._tensors.items():
            tensor.data = state[name]
        for owner, key, buffer in self._buffers:
            owner[key] = buffer

    def _store_buffers(self) -> None:
        """The stack lacks what went into a buffer that the module replaced, or into an integer one."""
        for owner, key, buffer in self._buffers:
            if owner[key] is not buffer:
                owner[key] = buffer.copy_(owner[key])
        for name, counter in self._counters.items():
            self._weights[name][0] = counter
