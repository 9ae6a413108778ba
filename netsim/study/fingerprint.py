"""A digest of a class, a function or a model from Python, which is the same in each process that defines it alike."""

import sys
import warnings
from hashlib import blake2b
from pathlib import Path
from secrets import token_bytes
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from weakref import ReferenceType

lazy import torch

from netsim.study.imports import imported_by
from netsim.study.pickling import SUBMODULES, MissingImport, Pickler, is_imported

_LIBRARIES = ("netsim", "pydantic", "torch")


def fingerprint(thing: object) -> tuple[bytes, dict[str, Path], set[str]]:
    """The digest; by name, the files of the modules whose code it only refers to; and what its functions import.

    What a script or a notebook defines counts with the globals that it reads, and without the rest of that script.
    """
    hasher = blake2b()
    pickler = _Pickler(SimpleNamespace(write=hasher.update))
    try:
        pickler.dump(thing)
    except Exception as error:  # an object's own pickling can raise anything
        name = getattr(thing, "__name__", type(thing).__name__)
        warnings.warn(f"netsim cannot tell whether {name} has changed, so it reuses no result ({error})", stacklevel=1)
        return token_bytes(16), {}, set()
    return hasher.digest(), pickler.modules, pickler.imports


class _Pickler(Pickler):
    """Leaves out the random ids of classes, the places of code and the addresses of tensors. It is never loaded."""

    def __init__(self, file: object) -> None:
        super().__init__(file)
        self.modules: dict[str, Path] = {}
        self.imports: set[str] = set()

    def persistent_id(self, thing: Any) -> object:
        """Processes differ in a set's order, and in which equal texts are one object. No reducer is asked of those."""
        if type(thing) is str:
            return thing.encode(errors="surrogatepass")
        return [type(thing), *sorted(thing, key=repr)] if type(thing) in (set, frozenset) else None

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        """Submodules count as imports, which leaves out those that a library loads whenever it likes."""
        attributes, slots = super()._dynamic_function_reduce(function)[2]
        self.imports.update(each.__name__ for each in slots.pop(SUBMODULES))
        return _listed(function.__code__, attributes, slots)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            self.imports.update(imported_by(thing))
            signature = thing.co_varnames, thing.co_argcount, thing.co_kwonlyargcount, thing.co_freevars
            return _listed(thing.co_code, thing.co_exceptiontable, thing.co_names, signature, thing.co_consts)
        if isinstance(thing, type) and thing.__module__ != "builtins" and not is_imported(thing):
            members = [(name, member) for name, member in vars(thing).items() if _is_own(name, member)]
            return _listed(thing.__qualname__, thing.__bases__, members)
        if isinstance(thing, torch.nn.Module):  # some refuse to be pickled
            return _listed(type(thing), vars(thing))
        if isinstance(thing, ReferenceType):  # as in a recurrent layer
            return _listed(thing())
        if isinstance(thing, torch.Tensor) and not torch.nn.parameter.is_lazy(thing):
            return _listed(str(thing.dtype), thing.requires_grad, thing.detach().cpu().double().numpy())
        if isinstance(thing, MissingImport):
            self.imports.add(thing.target)
        elif isinstance(thing, ModuleType):
            self._note(thing.__name__)
        else:
            for each in thing.__mro__ if isinstance(thing, type) else [thing]:
                self._note(str(getattr(each, "__module__", "")))
        return super().reducer_override(thing)

    def _note(self, module: str) -> None:
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and module.partition(".")[0] not in ("__main__", *_LIBRARIES):
            self.modules[module] = Path(file)


def _listed(*parts: object) -> Any:
    """As the items of a list, which may refer back to their owner."""
    return list, (), None, iter(parts)


def _is_own(name: str, member: object) -> bool:
    """Whether the user wrote this into a class, and not Python or pydantic."""
    if name in ("_abc_impl", "__annotate_func__"):
        return False
    return isinstance(member, FunctionType) or not name.startswith("__") or name == "__private_attributes__"
