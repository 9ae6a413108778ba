"""A sequential model as stages that map samples up and carry a signal down, with no gradient.

Images are kept channels-last, so a convolution is a matrix over patches in the order (row, column, channel).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from netsim.core.errors import InputError
from netsim.learning.architecture import Architecture
from netsim.learning.device import linear
from netsim.learning.models import Shape

State = dict[str, Tensor]  # Architecture.views

_CPU_GROUPS = 4  # more samples in one grouped convolution fall out of the cache


@dataclass
class Stage:
    module: Any
    name: str  # the prefix of its tensors in the state
    source: Shape  # of one sample
    result: Shape

    def forward(self, x: Tensor, state: State) -> Tensor:
        return self.module(x)


class Fixed(Stage):
    """A stage without weights."""

    def feedback(self, signal: Tensor, x: Tensor) -> Tensor:
        """The signal at this stage's input `x`."""
        raise NotImplementedError


class Relu(Fixed):
    """Works in place: its input becomes its output on the way up, and its mask on the way down."""

    def forward(self, x: Tensor, state: State) -> Tensor:
        return x.relu_()

    def feedback(self, signal: Tensor, x: Tensor) -> Tensor:
        return x.sign_() * signal


class Flatten(Fixed):
    def feedback(self, signal: Tensor, x: Tensor) -> Tensor:
        return signal.reshape(x.shape)


class MaxPool(Fixed):
    def feedback(self, signal: Tensor, x: Tensor) -> Tensor:
        """Each window's signal goes to its maximum, which takes the mean where it won several windows."""
        pool = self.module
        if isinstance(pool, nn.AdaptiveMaxPool2d):
            _, winners = functional.adaptive_max_pool2d(x, self.result[1:], return_indices=True)
        else:
            window = pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode
            _, winners = functional.max_pool2d(x, *window, return_indices=True)
        # In float64, so that the order in which a GPU adds does not show.
        spread = torch.zeros_like(x, dtype=torch.float64).flatten(2)
        spread.scatter_reduce_(2, winners.flatten(2), signal.flatten(2).double(), "mean", include_self=False)
        return spread.view(x.shape).to(x.dtype)


class AveragePool(Fixed):
    def feedback(self, signal: Tensor, x: Tensor) -> Tensor:
        """Each position takes the mean signal of the windows over it, weighted as they weigh it."""
        _, height, width = self.source
        # Averaging is separable, so pooling one row or one column at a time reveals its weights.
        down = self.module(torch.eye(height, device=x.device)[:, None, :, None].expand(-1, -1, -1, width))[:, 0, :, 0]
        across = self.module(torch.eye(width, device=x.device)[:, None, None].expand(-1, -1, height, -1))[:, 0, 0]
        return functional.normalize(down, 1) @ signal @ functional.normalize(across, 1).T


class GlobalAverage(Fixed):
    def forward(self, x: Tensor, state: State) -> Tensor:
        return x.mean((2, 3), keepdim=True)

    def feedback(self, signal: Tensor, x: Tensor) -> Tensor:
        return signal.expand_as(x)


class Dense(Stage):
    """A linear layer. Its `matrix` has a row for each output, and a last column for the bias if there is one."""

    @property
    def positions(self) -> int:
        return math.prod(self.result[1:])

    @property
    def outputs(self) -> int:
        return self.result[0]

    @property
    def inputs(self) -> int:
        return math.prod(self.module.weight.shape[1:])

    @property
    def columns(self) -> int:
        return self.inputs + (self.module.bias is not None)

    def weight(self, state: State) -> Tensor:
        """A view `[..., output, *input]`, in the order of `unfold`."""
        return state[self.name + "weight"]

    def bias(self, state: State) -> Tensor | None:
        return state.get(self.name + "bias")

    def parts(self, state: State, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of this layer's views in `state`, with its part of `matrix`."""
        weight, bias = self.weight(state), self.bias(state)
        yield weight, matrix[..., : self.inputs].unflatten(-1, weight.shape[matrix.ndim - 1 :])
        if bias is not None:
            yield bias, matrix[..., -1]

    def forward(self, x: Tensor, state: State) -> Tensor:
        z, bias = linear(x.flatten(1), self.weight(state).flatten(1)), self.bias(state)
        return (z if bias is None else z.add_(bias)).view(-1, *self.result)

    def unfold(self, x: Tensor) -> Tensor:
        """`[sample, *position, *input]`."""
        return x

    def fold(self, rows: Tensor) -> Tensor:
        """Adds rows `[job, sample and position, input]` back where `unfold` took them."""
        return rows.reshape(-1, *self.source)

    def design(self, x: Tensor, jobs: int) -> Tensor:
        """The inputs of each job's regression: `[job, sample and position, column]`."""
        rows, patches = x.new_empty(len(x) * self.positions, self.columns), self.unfold(x)
        rows[:, : self.inputs].view(patches.shape).copy_(patches)
        rows[:, self.inputs :] = 1
        return rows.view(jobs, -1, self.columns)

    def targets(self, signal: Tensor, jobs: int) -> Tensor:
        """`[job, sample and position, output]`."""
        return signal.movedim(1, -1).reshape(jobs, -1, self.outputs)

    def project(self, signal: Tensor, inverse: Tensor) -> Tensor:
        """The signal at the input, through `inverse`, the transposed pseudoinverse `[output, input]` of the weight."""
        return linear(signal.flatten(1), inverse.T).view(-1, *self.source)


class Convolution(Dense):
    @property
    def margins(self) -> list[int]:
        """The zeros to the left, right, top and bottom."""
        conv = self.module
        if not isinstance(conv.padding, str):
            return [side for side in reversed(conv.padding) for _ in range(2)]
        spans = (d * (k - 1) * (conv.padding == "same") for d, k in zip(conv.dilation, conv.kernel_size, strict=True))
        return [*(span // 2, span - span // 2) for span in reversed(list(spans))]

    @property
    def pointwise(self) -> bool:
        return self.module.kernel_size == self.module.stride == (1, 1) and not any(self.margins)

    def weight(self, state: State) -> Tensor:
        return super().weight(state).movedim(-3, -1)

    def forward(self, x: Tensor, state: State) -> Tensor:
        conv, weight = self.module, super().weight(state).to(memory_format=torch.channels_last)
        return functional.conv2d(x, weight, self.bias(state), conv.stride, conv.padding, conv.dilation)

    def unfold(self, x: Tensor) -> Tensor:
        conv, windows = self.module, functional.pad(x.movedim(1, -1), [0, 0, *self.margins])
        for axis, size, stride, dilation in zip((1, 2), conv.kernel_size, conv.stride, conv.dilation, strict=True):
            windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return windows.movedim(3, -1)

    def active_means(self, x: Tensor, mask: Tensor) -> Tensor:
        """`[sample, output, column]`: the mean over positions of `mask` times the row of `design`.

        With the samples as groups, that is the correlation that torch offers as `conv2d_weight`, which needs no
        patches. No loss is involved.
        """
        conv, (left, right, top, bottom) = self.module, self.margins
        if (left, top) != (right, bottom):
            x = functional.pad(x, [0, right - left, 0, bottom - top])
        means = x.new_empty(len(x), self.outputs, self.columns)
        most = _CPU_GROUPS if x.is_cpu else len(x)
        for images, masks, out in zip(x.split(most), mask.split(most), means.split(most), strict=True):
            shape, window = (len(out) * self.outputs, *conv.weight.shape[1:]), (conv.stride, (top, left), conv.dilation)
            sums = conv2d_weight(_as_groups(images), shape, _as_groups(masks), *window, len(out))
            out[..., : self.inputs] = sums.movedim(1, -1).reshape(len(out), self.outputs, -1)
            out[..., self.inputs :] = masks.sum((2, 3))[..., None]
        return means.div_(self.positions)

    def fold(self, rows: Tensor) -> Tensor:
        conv, (left, right, top, bottom), (_, height, width) = self.module, self.margins, self.source
        columns = rows.reshape(-1, self.positions, math.prod(conv.kernel_size), self.source[0]).permute(0, 3, 2, 1)
        size = top + height + bottom, left + width + right
        padded = functional.fold(columns.flatten(1, 2), size, conv.kernel_size, conv.dilation, 0, conv.stride)
        return padded[..., top : top + height, left : left + width]

    def project(self, signal: Tensor, inverse: Tensor) -> Tensor:
        """As for a linear layer at each position; an input takes the mean over the patches that hold it."""
        kernel = inverse.view(len(inverse), *self.module.kernel_size, -1).movedim(-1, 1)
        overlap = self._spread(signal.new_ones(1, 1, *self.result[1:]), torch.ones_like(kernel[:1, :1]))
        return self._spread(signal, kernel).div_(overlap.clamp_(min=1))

    def _spread(self, signal: Tensor, kernel: Tensor) -> Tensor:
        """`fold(signal @ kernel)` without the patches."""
        conv, (left, _, top, _), (_, height, width) = self.module, self.margins, self.source
        unreached = [stride - 1 for stride in conv.stride]
        spread = functional.conv_transpose2d(
            signal, kernel, None, conv.stride, (top, left), unreached, 1, conv.dilation
        )
        return spread[..., :height, :width]


def _as_groups(maps: Tensor) -> Tensor:
    """One channels-last image with the channels of all samples."""
    return maps.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)


_STAGES: dict[type, type[Stage]] = {
    nn.Linear: Dense,
    nn.Conv2d: Convolution,
    nn.ReLU: Relu,
    nn.MaxPool2d: MaxPool,
    nn.AdaptiveMaxPool2d: MaxPool,
    nn.AvgPool2d: AveragePool,
    nn.AdaptiveAvgPool2d: AveragePool,
    nn.Flatten: Flatten,
}


def stages_of(architecture: Architecture) -> list[Stage]:
    """The model's layers in order. Refuses a model that they do not describe in full."""
    stages, x = [], torch.zeros(2, *architecture.input_shape, device=architecture.device)
    for name, module in architecture.module.named_modules(remove_duplicate=False):
        if type(module).forward is nn.Sequential.forward:
            continue
        prefix = f"{name}." if name else ""
        if cause := _obstacle(module, prefix, x, architecture):
            layer = f"layer {name} ({type(module).__name__})" if name else f"a {type(module).__name__}"
            raise InputError(f"model.kind: FedGIE cannot solve {layer} of {architecture.model.kind!r}: {cause}")
        with torch.no_grad():
            result = module(x)
        stage = _STAGES[type(module)]
        if stage is AveragePool and _covers(module, x, result):
            stage = GlobalAverage
        stages.append(stage(module, prefix, tuple(x.shape[1:]), tuple(result.shape[1:])))
        x = result
    return stages


def _covers(pool: Any, x: Tensor, result: Tensor) -> bool:
    """Whether an average pool takes the plain mean of the whole map."""
    if isinstance(pool, nn.AdaptiveAvgPool2d):
        return result.shape[2:] == (1, 1)
    whole = np.all(np.equal(pool.kernel_size, x.shape[2:]))
    return bool(whole and not np.any(pool.padding) and pool.divisor_override is None)


def _obstacle(module: Any, prefix: str, x: Tensor, architecture: Architecture) -> str | None:
    stage = _STAGES.get(type(module))
    if stage is None:
        return f"it takes a torch.nn.Sequential of {', '.join(kind.__name__ for kind in _STAGES)}"
    if stage is Dense and x.ndim != 2:
        return f"its input has shape {tuple(x.shape[1:])}; put a Flatten before it"
    if stage in (Convolution, MaxPool, AveragePool) and x.ndim != 4:
        return f"its input has shape {tuple(x.shape[1:])}, not (channels, height, width)"
    for option, plain in {"groups": 1, "padding_mode": "zeros", "return_indices": False}.items():
        if getattr(module, option, plain) != plain:
            return f"it needs {option}={plain!r}"
    if issubclass(stage, Dense):
        for part in ("weight", "bias"):
            tensor = getattr(module, part)
            if tensor is not None and not (prefix + part in architecture.tensors and tensor.requires_grad):
                return f"its {part} is frozen, computed or shared with another layer"
    return None
