"""What the trainer needs of a model: the forward and the backward pass of a stack of its copies."""

import math

from torch import Tensor, nn

from netsim.learning.device import chunk_bytes, workers
lazy from netsim.learning.architecture import Architecture
lazy from netsim.learning.training.stack import Stack

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Passes:
    """Inputs are `[model, row, ...]`, or `[1, row, ...]` where all models see the same rows."""

    stacks = True
    """Whether a stack may hold more than one model."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.convolves = any(isinstance(part, nn.modules.conv._ConvNd) for part in architecture.module.modules())
        self.inputs, self.activations = math.prod(architecture.input_shape), 0
        """The floats in one row, and those that one model of a stack computes from it."""
        self.linears: dict[str, Tensor] = {}
        """The template's matrices that the passes use through `Stack.multiply` alone."""

    def flops(self) -> tuple[float, float]:
        """What torch's FLOP counter gives for one row: forward, and forward and backward."""
        raise NotImplementedError

    def capacity(self) -> tuple[int, int]:
        """How many chunks to work on side by side, and the floats of working memory for each."""
        device = self._architecture.device
        return 1, workers(device) * chunk_bytes(device) // 4

    def logits(self, stack: Stack, x: Tensor) -> Tensor:
        """`[model, row, class]`."""
        raise NotImplementedError

    def learn(self, stack: Stack, x: Tensor, y: Tensor, shares: Tensor) -> None:
        """Hands `stack` the gradients of the cross-entropy, with rows weighted by `shares`."""
        raise NotImplementedError


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """`[model, row]`."""
    return -logits.mT.log_softmax(1).gather(1, y.unsqueeze(1)).squeeze(1)


def has_hooks(module: nn.Module) -> bool:
    hooked = any(getattr(part, name) for part in module.modules() for name in _HOOKS)
    return hooked or any(parameter._backward_hooks for parameter in module.parameters())
