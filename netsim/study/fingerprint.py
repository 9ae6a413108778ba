"""A digest of a class, a function or a model from Python, which is the same in each process that defines it alike."""

import sys
import warnings
from hashlib import blake2b
from pathlib import Path
from secrets import token_bytes
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ReferenceType

import cloudpickle
lazy import torch

from netsim.study.imports import imported_by

_LIBRARIES = ("netsim", "pydantic", "torch")


def fingerprint(thing: object) -> tuple[bytes, dict[str, Path], set[str]]:
    """The digest; by name, the files of the modules whose code it only refers to; and what its functions import.

    What a script or a notebook defines counts with the globals that it reads, and without the rest of that script.
    """
    hasher = blake2b()
    pickler = _Pickler(SimpleNamespace(write=hasher.update))
    pickler.modules, pickler.imports = {}, set()
    try:
        pickler.dump(thing)
    except Exception as error:  # an object's own pickling can raise anything
        name = getattr(thing, "__name__", type(thing).__name__)
        warnings.warn(f"netsim cannot tell whether {name} has changed, so it reuses no result ({error})", stacklevel=1)
        return token_bytes(16), {}, set()
    return hasher.digest(), pickler.modules, pickler.imports


class _Pickler(cloudpickle.Pickler):
    """Leaves out the random ids of classes, the places of code and the addresses of tensors. It is never loaded."""

    modules: dict[str, Path]
    imports: set[str]

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            self.imports.update(imported_by(thing))
            constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in thing.co_consts]
            return _listed(thing.co_code, thing.co_exceptiontable, thing.co_names, thing.co_varnames, constants)
        if isinstance(thing, type) and not _is_imported(thing):
            members = [(name, member) for name, member in vars(thing).items() if _is_own(name, member)]
            return _listed(thing.__qualname__, thing.__bases__, members)
        if isinstance(thing, torch.nn.Module):  # some refuse to be pickled
            return _listed(type(thing), vars(thing))
        if isinstance(thing, ReferenceType):  # as in a recurrent layer
            return _listed(thing())
        if isinstance(thing, torch.Tensor) and not torch.nn.parameter.is_lazy(thing):
            return _listed(str(thing.dtype), thing.requires_grad, thing.detach().cpu().double().numpy())
        if isinstance(thing, ModuleType):
            self._note(thing.__name__)
        elif isinstance(thing, type | FunctionType):
            for each in getattr(thing, "__mro__", [thing]):
                self._note(str(each.__module__))
        return super().reducer_override(thing)

    def _note(self, module: str) -> None:
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and module.partition(".")[0] not in ("__main__", *_LIBRARIES):
            self.modules[module] = Path(file)


def _is_imported(kind: type) -> bool:
    found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None)
    return kind.__module__ == "builtins" or (kind.__module__ != "__main__" and found is kind)


def _listed(*parts: object) -> Any:
    """As the items of a list, which may refer back to their owner."""
    return list, (), None, iter(parts)


def _is_own(name: str, member: object) -> bool:
    """Whether the user wrote this into a class, and not Python or pydantic."""
    if name in ("_abc_impl", "__annotate_func__"):
        return False
    return isinstance(member, FunctionType) or not name.startswith("__") or name == "__private_attributes__"
