"""Reads a module as a chain of layers that can be stacked, however its `forward` is written."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from netsim.learning.device import seeded
from netsim.learning.training.layers import KINDS, Traced
from netsim.learning.training.passes import has_hooks
lazy from netsim.learning.architecture import Architecture

_LAYERS: dict[object, Callable[..., nn.Module]] = {  # from the arguments of a call, after its input
    **dict.fromkeys(("relu", "relu_", torch.relu, functional.relu), lambda inplace=False: nn.ReLU()),
    **dict.fromkeys(("flatten", torch.flatten), lambda start_dim=0, end_dim=-1: nn.Flatten(start_dim, end_dim)),
    **dict.fromkeys(("view", "reshape", torch.reshape), lambda *shape: nn.Flatten()),  # `_agrees` checks that
    functional.dropout: lambda p=0.5, training=True, inplace=False: nn.Dropout(p).train(training),
    functional.max_pool2d: nn.MaxPool2d,
    functional.adaptive_avg_pool2d: nn.AdaptiveAvgPool2d,
}
_SHAPES = ("size", getattr, operator.getitem)  # what a call of `view` may compute first


class _Rows(fx.Proxy):
    def __len__(self) -> int:
        return 2  # any number serves for a view


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Rows(node, self)


def chain_of(architecture: Architecture) -> list[Traced] | None:
    """None unless the module applies known layers one after another, and no weight is frozen, tied or hooked."""
    module = architecture.module
    if has_hooks(module) or not all(parameter.requires_grad for parameter in module.parameters()):
        return None
    flat = type(module) is nn.Sequential and not any(map(list, (part.children() for part in module.children())))
    layers: Any = list(module._modules.items()) if flat else _read(architecture)
    owned = [f"{name}.{key}" for name, layer in layers or () if layer for key in layer.state_dict()]
    if not layers or sorted(owned) != sorted(architecture.tensors):
        return None
    chain, x = [], torch.zeros(2, *architecture.input_shape, device=architecture.device)
    for name, layer in layers:
        if not _is_known(layer, x.dim()):
            return None
        with torch.no_grad():
            x = layer(x)
        chain.append(Traced(name, layer, x.shape[1:]))
    return chain


def _read(architecture: Architecture) -> list[tuple[str, Any]] | None:
    """The layers of a `forward` that does the same in both modes, apart from dropout."""
    module = architecture.build(0)  # tracing may leave attributes behind
    try:
        with seeded(0, torch.device("cpu")), torch.no_grad():
            for parameter in module.parameters():
                parameter.normal_(0, 10)  # so that no layer hides behind zeros, and any clipping of weights shows
            weights = architecture.flat(module.state_dict())
            modes = [list(_calls(module.train(mode), mode)) for mode in (True, False)]
            alike = repr(modes[0]) == repr(modes[1]) and _agrees(module, modes[1], architecture.input_shape)
            alike &= torch.equal(weights, architecture.flat(module.state_dict()))
    except Exception:  # code that cannot be traced raises what it likes
        return None
    return [(name, layer.to(architecture.device)) for name, layer in modes[1]] if alike else None


def _calls(module: nn.Module, training: bool) -> Iterator[tuple[str, nn.Module]]:
    last, *calls, output = _Tracer().trace(module).nodes
    called = set()
    for call in calls:
        if call.target in _SHAPES:
            continue
        if call.op == "call_module":
            layer = module.get_submodule(call.target)
        else:
            layer = _LAYERS[call.target](*call.args[1:], **call.kwargs)
        if call.args[0] is not last or (type(layer) in (nn.Dropout, nn.BatchNorm1d) and layer.training != training):
            raise ValueError("not a chain")
        again = call.op != "call_module" or call.target in called
        yield f"call {call.name}" if again else call.target, layer
        last = call
        called.add(call.target)
    if output.args[0] is not last:
        raise ValueError("not a chain")


def _agrees(module: nn.Module, layers: list[tuple[str, nn.Module]], input_shape: tuple[int, ...]) -> bool:
    """Whether the layers compute what the module does, whatever the number of rows."""
    chain = nn.Sequential(*(layer for _, layer in layers))
    return all(torch.equal(chain(x.clone()), module(x)) for x in torch.randn(4, *input_shape).split([1, 3]))


def _is_known(layer: object, dimensions: int) -> bool:
    """Whether the stacked layer does what `layer` does to an input of so many dimensions."""
    if type(layer) not in KINDS or getattr(layer, "bias", True) is None:
        return False
    match layer:
        case nn.Linear():
            return dimensions == 2
        case nn.BatchNorm1d():
            return dimensions == 2 and layer.track_running_stats and layer.momentum is not None
        case nn.Conv2d(groups=1, padding_mode="zeros", padding=tuple()) | nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)):
            return dimensions == 4
        case nn.MaxPool2d(return_indices=False):
            return dimensions == 4
        case nn.Dropout():
            return layer.p < 1
        case nn.ReLU() | nn.Flatten(start_dim=1, end_dim=-1):
            return True
    return False
