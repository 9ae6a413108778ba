"""The forward and backward pass of a stack of models, on activations `[model, row, ...]`.

A layer is a function that returns its output and its backward pass. That one takes the gradient at the output, hands
the gradients of the layer's weights to the stack, and returns the gradient at the input where it is wanted.
An input `[1, row, ...]` is shared by all models.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from netsim.learning.device import upload, workers
from netsim.learning.training.batches import kept_units
from netsim.learning.training.passes import Passes
from netsim.learning.training.stack import Stack
lazy from netsim.learning.architecture import Architecture

Backward = Callable[[Tensor, bool], Tensor]
Output = tuple[Tensor, Backward]

aten = torch.ops.aten


class Traced(NamedTuple):
    name: str  # the prefix of its tensors, and the address of its dropout masks
    layer: Any
    shape: torch.Size  # of its output for one row


class Chain(Passes):
    """A flat sequence of known layers, with backward passes of their own."""

    def __init__(self, architecture: Architecture, sequence: list[Traced]) -> None:
        super().__init__(architecture)
        self.sequence = sequence
        self.activations = sum(math.prod(shape) for _, layer, shape in sequence if type(layer) is not nn.Flatten)
        self.linears = {f"{name}.weight": layer.weight for name, layer, _ in sequence if type(layer) is nn.Linear}
        layers: list[tuple[str, Any]] = []
        unfolded = set()
        for name, layer, shape in sequence:
            if type(layer) is nn.Conv2d and _prefers_patches(architecture.device, shape):
                unfolded.add(name)
                self.activations += layer.weight[0].numel() * math.prod(shape[1:])
            # Pooling and ReLU commute, and after pooling a fraction of the work is left.
            swap = bool(layers) and (type(layers[-1][1]), type(layer)) == (nn.ReLU, nn.MaxPool2d)
            layers.insert(len(layers) - swap, (name, layer))
        self._layers = [
            partial(_patch_convolution if name in unfolded else KINDS[type(layer)], layer, name)
            for name, layer in layers
        ]
        self._first = next(index for index, (_, layer) in enumerate(layers) if hasattr(layer, "weight"))

    def flops(self) -> tuple[float, float]:
        forward = both = 0.0
        for index, (_, layer, shape) in enumerate(self.sequence):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                flops = 2 * layer.weight[0].numel() * math.prod(shape)
                forward, both = forward + flops, both + (2 + (index > self._first)) * flops
        return forward, both

    def capacity(self) -> tuple[int, int]:
        """Convolutions are fastest with a core for each chunk. Dense layers are fastest with all cores on one chunk."""
        cores = workers(self._architecture.device) if self.convolves else 1
        return cores, super().capacity()[1] // cores

    def logits(self, stack: Stack, x: Tensor) -> Tensor:
        for layer in self._layers:
            x, _ = layer(stack, x)
        return x

    def learn(self, stack: Stack, x: Tensor, y: Tensor, shares: Tensor) -> None:
        backwards = []
        for layer in self._layers:
            x, backward = layer(stack, x)
            backwards.append(backward)
        labels = y.unsqueeze(1)
        error = x.mT.softmax(1)  # many times as fast as over a short last axis
        error = error.scatter_(1, labels, error.gather(1, labels) - 1).mul_(shares.unsqueeze(1)).mT
        while len(backwards) > self._first:
            error = backwards.pop()(error, len(backwards) > self._first)


def _flatten(layer: nn.Flatten, name: str, stack: Stack, x: Tensor) -> Output:
    # The gradient takes the input's memory layout, which the layers below work fastest in.
    return x.flatten(2), lambda error, _: torch.empty_like(x).copy_(error.reshape(x.shape))


def _relu(layer: nn.ReLU, name: str, stack: Stack, x: Tensor) -> Output:
    y = x.relu()
    return y, lambda error, _: aten.threshold_backward.default(error, y, 0)


def _linear(layer: nn.Linear, name: str, stack: Stack, x: Tensor) -> Output:
    weight, bias = f"{name}.weight", f"{name}.bias"

    def backward(error: Tensor, wanted: bool) -> Tensor:
        below = stack.multiply_back(weight, error) if wanted else error
        stack.learn_outer(weight, error, x)
        stack.learn(bias, error.sum(1))
        return below

    return stack.multiply(weight, x).add_(stack.weights[bias].unsqueeze(1)), backward


def _dropout(layer: nn.Dropout, name: str, stack: Stack, x: Tensor) -> Output:
    if stack.batch is None or not layer.p:
        return x, lambda error, _: error
    kept = kept_units(stack.batch.keys, name, x.shape[1:], layer.p)
    scale = upload(kept.view("uint8"), x.device).float().mul_(1 / (1 - layer.p))
    return x * scale, lambda error, _: error * scale


def _batch_norm(layer: Any, name: str, stack: Stack, x: Tensor) -> Output:
    weight, bias, running_mean, running_var = (
        stack.weights[f"{name}.{part}"].unsqueeze(1) for part in ("weight", "bias", "running_mean", "running_var")
    )
    if (batch := stack.batch) is None:
        centred, variance = x - running_mean, running_var
    else:
        shares = batch.shares.unsqueeze(1)  # zero for the rows that pad a short batch
        mean = torch.bmm(shares, x)
        centred = x - mean
        variance = torch.bmm(shares, centred * centred)
        running_mean.lerp_(mean, layer.momentum)
        running_var.lerp_(variance / (1 - shares[..., :1]), layer.momentum)  # unbiased, as torch keeps it
        stack.weights[f"{name}.num_batches_tracked"].add_(1)
    inverse = (variance + layer.eps).rsqrt_()
    scale = weight * inverse

    def backward(error: Tensor, wanted: bool) -> Tensor:
        total, along = error.sum(1, keepdim=True), (error * centred).sum(1, keepdim=True).mul_(inverse)
        error = error - torch.addcmul(total, centred, along * inverse).mul_(shares.mT)
        stack.learn(f"{name}.weight", along.squeeze(1))
        stack.learn(f"{name}.bias", total.squeeze(1))
        return error * scale

    return torch.addcmul(bias, centred, scale), backward


def _merged(x: Tensor) -> Tensor:
    """`[row, model * channel, height, width]`, channels last: each model is one group of a convolution."""
    return x.transpose(0, 1).flatten(1, 2).to(memory_format=torch.channels_last)


def _parted(images: Tensor, models: int) -> Tensor:
    return images.unflatten(1, (models, -1)).transpose(0, 1)


def _convolution(layer: nn.Conv2d, name: str, stack: Stack, x: Tensor) -> Output:
    weight, bias = stack.weights[f"{name}.weight"], stack.weights[f"{name}.bias"]
    images, filters = _merged(x), weight.flatten(0, 1).to(memory_format=torch.channels_last)
    geometry: Any = (layer.stride, layer.padding, layer.dilation, False, (0, 0), len(x))

    def backward(error: Tensor, wanted: bool) -> Tensor:
        below, of_filters, of_bias = aten.convolution_backward.default(
            _merged(error), images, filters, [len(filters)], *geometry, [wanted, True, True]
        )
        stack.learn(f"{name}.weight", of_filters.view(weight.shape))
        stack.learn(f"{name}.bias", of_bias.view(bias.shape))
        return _parted(below, len(x)) if wanted else error

    return _parted(torch.convolution(images, filters, bias.flatten(), *geometry), len(weight)), backward


def _prefers_patches(device: torch.device, output: torch.Size) -> bool:
    """cuDNN runs groups one after another, and a few filters leave most of a GPU idle."""
    filters, height, width = output
    return device.type != "cpu" and filters <= height * width


def _patch_convolution(layer: nn.Conv2d, name: str, stack: Stack, x: Tensor) -> Output:
    """A convolution as one product of filters and patches for each model and row."""
    if len(x) == 1:
        return _convolution(layer, name, stack, x)
    weight, bias = stack.weights[f"{name}.weight"], stack.weights[f"{name}.bias"]
    window: Any = (layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    size = [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, d, p, s in zip(x.shape[3:], *window, strict=True)]
    # As the channels of one image, since torch unfolds a batch image by image.
    patches = functional.unfold(x.flatten(0, 2), *window).view(*x.shape[:2], -1, math.prod(size))
    filters = weight.flatten(2).unsqueeze(1)

    def backward(error: Tensor, wanted: bool) -> Tensor:
        error = error.flatten(3).contiguous()
        below = functional.fold((filters.mT @ error).flatten(0, 2), x.shape[3:], *window) if wanted else None
        stack.learn(f"{name}.weight", (error @ patches.mT).sum(1).view(weight.shape))
        stack.learn(f"{name}.bias", error.sum((1, 3)))
        return error if below is None else below.view(x.shape)

    return (filters @ patches).add_(bias[:, None, :, None]).unflatten(3, size), backward


def _max_pool(layer: nn.MaxPool2d, name: str, stack: Stack, x: Tensor) -> Output:
    images = _merged(x)
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)
    pooled, places = aten.max_pool2d_with_indices.default(images, *geometry)

    def backward(error: Tensor, wanted: bool) -> Tensor:
        below = aten.max_pool2d_with_indices_backward.default(_merged(error), images, *geometry, places)
        return _parted(below, len(x))

    return _parted(pooled, len(x)), backward


def _global_mean(layer: nn.AdaptiveAvgPool2d, name: str, stack: Stack, x: Tensor) -> Output:
    return x.mean((3, 4), keepdim=True), lambda error, _: (error / (x.shape[3] * x.shape[4])).expand(x.shape)


KINDS: dict[type, Callable[..., Output]] = {
    nn.AdaptiveAvgPool2d: _global_mean,
    nn.BatchNorm1d: _batch_norm,
    nn.Conv2d: _convolution,
    nn.Dropout: _dropout,
    nn.Flatten: _flatten,
    nn.Linear: _linear,
    nn.MaxPool2d: _max_pool,
    nn.ReLU: _relu,
}
