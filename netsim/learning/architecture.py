"""A model's layout as one flat vector, which is what nodes send, average and train."""

from collections.abc import Mapping
from functools import cached_property
from itertools import product

lazy import torch

from netsim.core.errors import InputError
from netsim.learning.device import seeded, side_by_side
from netsim.learning.models import Model, Shape
lazy from netsim.learning.training.layers import Chain
lazy from netsim.learning.training.mapped import Mapped
lazy from netsim.learning.training.passes import Passes
lazy from netsim.learning.training.stack import Stack
lazy from netsim.learning.training.tracing import chain_of

_PASS_ROWS = 512  # in one pass of evaluation


class Architecture:
    """A model bound to a data set's shape and to a device.

    The flat float32 vector holds the trainable parameters, then frozen ones and buffers, so a weighted mean of flat
    vectors averages batch-norm statistics too.
    """

    def __init__(self, model: Model, input_shape: Shape, classes: int, device: torch.device) -> None:
        self.model, self.input_shape, self.classes, self.device = model, tuple(input_shape), classes, device
        self.module = self.build(0)
        """A template in eval mode; its own weights mean nothing."""
        self._check_output()
        self.module.to(device)
        state = self.module.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        self._stored_as = {name: first_names[id(tensor)] for name, tensor in state.items()}  # tied weights, once
        names = sorted(dict.fromkeys(self._stored_as.values()), key=lambda name: not state[name].requires_grad)
        self.tensors = {name: state[name] for name in names}
        """The template's tensors, in the order of the flat vector."""
        self._sizes = [tensor.numel() for tensor in self.tensors.values()]
        self.size = sum(self._sizes)
        self.trainable = sum(tensor.numel() for tensor in self.tensors.values() if tensor.requires_grad)
        self.wire_bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.normalises = any(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in self.module.modules())
        if not self.trainable:
            raise InputError(f"model.kind: {model.kind!r} has no trainable parameters")

    @cached_property
    def passes(self) -> Passes:
        return Chain(self, chain) if (chain := chain_of(self)) else Mapped(self)

    @cached_property
    def row_flops(self) -> tuple[float, float]:
        """What one row costs in a forward pass, and in a forward and a backward pass. The same on every device."""
        return self.passes.flops()

    def initial(self, key: int) -> torch.Tensor:
        """The flat weights of a newly built module."""
        return self.flat(self.build(key).state_dict()).to(self.device)

    def flat(self, state: Mapping[str, torch.Tensor], out: torch.Tensor | None = None) -> torch.Tensor:
        """The inverse of `views` and of `state_dict`, as a copy."""
        parts = ((state[name], state[name].dim() - tensor.dim()) for name, tensor in self.tensors.items())
        return torch.cat([part.reshape(*part.shape[:leading], -1).float() for part, leading in parts], -1, out=out)

    def views(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each tensor of the state as a view `[..., *shape]` of `flat`, which is `[..., size]`."""
        parts = zip(self.tensors.items(), flat.split_with_sizes(self._sizes, -1), strict=True)
        return {name: part.view(flat.shape[:-1] + tensor.shape) for (name, tensor), part in parts}

    def typed(self, views: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """One model's `views` as the module holds them: tied weights under each name, counters rounded to integers."""
        state = {
            name: views[name] if tensor.is_floating_point() else views[name].round().to(tensor.dtype)
            for name, tensor in self.tensors.items()
        }
        return {name: state[stored] for name, stored in self._stored_as.items()}

    def state_dict(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Copies that `module.load_state_dict` and safetensors accept."""
        return {name: tensor.clone() for name, tensor in self.typed(self.views(flat)).items()}

    def logits(self, weights: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """`[model, row, class]` in eval mode, for `weights` `[model, size]` on the same rows `x`."""
        logits = x.new_empty(len(weights), len(x), self.classes)

        def fill(part: tuple[slice, slice]) -> None:
            models, rows = part
            logits[part] = self.passes.logits(Stack(self.views(weights[models])), x[None, rows])

        threads, floats = self.passes.capacity()
        model_step, row_step = 1, _PASS_ROWS
        if self.passes.stacks:  # few enough rows that many models share each pass over them
            fitting = floats // self.passes.activations
            row_step = min(len(x), fitting, max(_PASS_ROWS, fitting // max(len(weights), 1)))
            model_step = floats // (self.size + self.passes.activations * row_step)
        parts = list(product(_slices(len(weights), model_step), _slices(len(x), row_step)))
        for _ in side_by_side(fill, parts, threads):
            pass
        return logits

    def build(self, key: int) -> torch.nn.Module:
        """A new module on the CPU, in eval mode."""
        with seeded(key, torch.device("cpu")):  # always on the CPU, so that every device starts alike
            module = self.model.build(self.input_shape, self.classes).to("cpu", torch.float32).eval()
            if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
                self._try(module)
        return module

    def _try(self, module: torch.nn.Module) -> object:
        with torch.no_grad(), self.model.blamed(f"failed on a batch of shape {(2, *self.input_shape)}"):
            return module(torch.zeros(2, *self.input_shape))

    def _check_output(self) -> None:
        output = self._try(self.module)
        found = tuple(output.shape) if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
        if found != (2, self.classes):
            raise InputError(
                f"model.kind: {self.model.kind!r} must give logits of shape {(2, self.classes)} "
                f"for 2 samples and {self.classes} classes, but gave {found}"
            )


def _slices(count: int, step: int) -> list[slice]:
    return [slice(first, first + max(step, 1)) for first in range(0, count, max(step, 1))]
