"""A device for machines without a GPU: it computes on the CPU, and refuses what CUDA would refuse to mix."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")

aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)  # CUDA takes indices from the CPU


class Remote(torch.Tensor):
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        remote = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        remote.held = values
        return remote

    def new_tensor(self, values):
        return self.held.new_tensor(values).to(DEVICE)

    def numpy(self, force=False):
        assert force, "numpy() needs a tensor on the CPU"
        return self.held.numpy(force=True).copy()

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


def dispatch(function, args, kwargs):
    operands = (args[0], *args[2:]) if function in INDEXING else (args, kwargs)
    tensors = [each for each in tree_leaves(operands) if isinstance(each, torch.Tensor)]
    sources = [isinstance(each, Remote) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if any(sources) and function is not aten.copy_.default:
        assert all(isinstance(each, Remote) or not each.dim() for each in tensors), f"{function} mixes devices"
    target = kwargs.get("device")
    remote = target == DEVICE if target else sources[0] if function is aten.copy_.default else any(sources)
    plain, options = tree_map_only(Remote, lambda each: each.held, (args, kwargs | ({"device": CPU} if target else {})))
    result = function(*plain, **options)
    if not remote:
        return result
    return return_and_correct_aliasing(function, args, kwargs, tree_map_only(torch.Tensor, Remote, result))


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Literals(TorchFunctionMode):
    """`torch.tensor` drops its values for the meta device before any operation sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def elsewhere():
    with Literals(), Operations():
        yield DEVICE
