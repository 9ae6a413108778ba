"""Pickles what a script or a notebook defines, including what cloudpickle alone refuses or only names."""

import sys
from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper, lru_cache
from importlib import import_module
from io import BytesIO
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import cloudpickle

SUBMODULES = "_cloudpickle_submodules"  # in the state of a function: those to import along with it


def dumps(thing: object) -> bytes:
    Pickler(file := BytesIO()).dump(thing)
    return file.getvalue()


def is_imported(thing: Any) -> bool:
    """Whether another process finds it by its name."""
    name = getattr(thing, "__qualname__", thing.__name__)
    return thing.__module__ != "__main__" and getattr(sys.modules.get(thing.__module__), name, None) is thing


class Pickler(cloudpickle.Pickler):
    def __init__(self, file: object) -> None:
        super().__init__(file)
        self._aliases: set[TypeAliasType] = set()

    def reducer_override(self, thing: Any) -> Any:
        match thing:
            case ForwardRef():  # which holds all the globals of its module
                return ForwardRef, (thing.__forward_arg__,)
            case TypeVar() | ParamSpec() | TypeVarTuple() if not is_imported(thing):  # a bound may be undefined
                return type(thing), (thing.__name__,)
            case TypeAliasType() if thing in self._aliases:  # within its own value
                return ForwardRef, (thing.__name__,)
            case TypeAliasType() if not is_imported(thing):
                self._aliases.add(thing)
                value = call_evaluate_function(thing.evaluate_value, Format.FORWARDREF, owner=thing)
                return _alias, (thing.__name__, value, thing.__type_params__)
            case sentinel() if thing.__module__ == "__main__":
                return sentinel, (thing.__name__,)
            case _lru_cache_wrapper() if not is_imported(thing):
                return _cached, (thing.__wrapped__, thing.cache_parameters())
        return super().reducer_override(thing)

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        """cloudpickle evaluates annotations, refuses lazy imports, and misses the submodules of nested code."""
        twin = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        for key in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"):
            setattr(twin, key, getattr(function, key))
        twin.__annotations__ = get_annotations(function, format=Format.STRING)
        reduced = super()._dynamic_function_reduce(twin)
        _, slots = reduced[2]
        read = slots["__globals__"] = {name: _resolved(name, value) for name, value in slots["__globals__"].items()}
        names = set(_names(function.__code__))
        slots[SUBMODULES] += [*_submodules(each, names) for each in read.values() if isinstance(each, ModuleType)]
        return reduced


class MissingImport:
    """A lazy import that fails here. It stays lazy, since the code may never use it, or a worker may have it."""

    def __init__(self, name: str, lazy: LazyImportType) -> None:
        self.name, self.target = name, repr(lazy).split("'")[1]

    def __reduce__(self) -> Any:
        module, _, member = self.target.rpartition(".")
        if member != self.name and module.partition(".")[0] == self.name:
            return _bound, (f"lazy import {self.target}", self.name)
        return _bound, (f"lazy {f'from {module} ' if module else ''}import {member} as {self.name}", self.name)


def _resolved(name: str, value: object) -> object:
    if not isinstance(value, LazyImportType):
        return value
    try:
        return value.resolve()
    except Exception:  # a module's own code can raise anything
        return MissingImport(name, value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (*_names(each) for each in code.co_consts if isinstance(each, CodeType))


def _submodules(package: ModuleType, names: set[str]) -> Iterator[ModuleType]:
    """Those that these names can spell, and that some `import package.module` has asked for, lazily or not."""
    prefix = f"{package.__name__}."
    for name in sorted(each for each in {*sys.modules, *sys.lazy_modules} if each.startswith(prefix)):
        if names.issuperset(name.removeprefix(prefix).split(".")):
            with suppress(Exception):  # an attribute, or a module whose use will complain
                yield import_module(name)


def _bound(statement: str, name: str) -> object:
    exec(statement, scope := dict[str, object]())
    return scope[name]


def _alias(name: str, value: object, parameters: Any) -> object:
    return TypeAliasType(name, value, type_params=parameters)


def _cached(function: Callable[..., object], options: dict[str, Any]) -> object:
    return lru_cache(**options)(function)
