"""A value that may differ by node or by edge: one value, a list, a table by id, or a distribution."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ConfigDict, GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import core_schema

from netsim.core import draws
from netsim.core.arrays import Floats, Ids
from netsim.core.errors import InputError
from netsim.core.settings import unknown

_DISTRIBUTIONS = {"uniform": ("low", "high"), "lognormal": ("median", "sigma"), "choice": ("values",)}


@dataclass(frozen=True)
class Spread:
    """`written` is the scenario's value, with its quantities as floats."""

    written: Any
    most: float = np.inf

    def by_node(self, name: str, key: int, count: int) -> Floats:
        ids = np.arange(count)[None]
        return self._over(name, "node", key, ids, ids)

    def by_edge(self, name: str, key: int, ends: Ids, master: int = -1) -> Floats:
        """A value for each column of `ends`, which holds the distinct edges (lower id, higher id) in order."""
        return self._over(name, "edge", key, ends, address(ends, master))

    def _over(self, name: str, item: str, key: int, ids: Ids, addresses: Ids) -> Floats:
        count = ids.shape[1]
        match self.written:
            case list(values):
                if len(values) != count:
                    raise InputError(f"{name}: {len(values)} values for {count} {item}s; give one for each")
                return np.array(values, float)
            case {"kind": "uniform", "low": low, "high": high}:
                return low + (high - low) * draws.uniform(draws.fold(key, *addresses))
            case {"kind": "lognormal", "median": median, "sigma": sigma}:
                normal = draws.normals(draws.fold(key, *addresses), 1)[:, 0].astype(float)
                return np.minimum(median * np.exp(sigma * normal), self.most)
            case {"kind": "choice", "values": values}:
                return np.array(values, float)[(draws.uniform(draws.fold(key, *addresses)) * len(values)).astype(int)]
            case {"default": default, **named}:
                places = {"-".join(map(str, column)): place for place, column in enumerate(ids.T.tolist())}
                result = np.full(count, default, float)
                for label, value in named.items():
                    place = places.get("-".join(sorted(str(label).split("-"), key=int)))
                    if place is None:
                        raise InputError(f"{name}: the network has no {item} {label}")
                    result[place] = value
                return result
            case value:
                return np.full(count, value, float)


@dataclass(frozen=True, eq=False)
class Of:
    """In `Annotated[Spread, Of(item)]`, reads and writes a spread of `item`s."""

    item: Any
    most: float = np.inf

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        item = TypeAdapter(self.item, config=ConfigDict(strict=True, allow_inf_nan=False))

        def read(value: Any) -> Spread:
            try:
                return Spread(_checked(_each(item.validate_python, _shaped(value))), self.most)
            except ValidationError as error:
                cause = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "must")
                raise ValueError(cause) from None

        writer = core_schema.plain_serializer_function_ser_schema(
            lambda spread: _each(item.dump_python, spread.written)
        )
        return core_schema.no_info_plain_validator_function(read, serialization=writer)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        item = TypeAdapter(self.item).json_schema()
        return {"anyOf": [item, {"type": "array", "items": item}, {"type": "object"}]}


def _each(convert: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: part if key in ("kind", "sigma") else _each(convert, part) for key, part in value.items()}
    return [convert(part) for part in value] if isinstance(value, list) else convert(value)


def _shaped(value: Any) -> Any:
    """Refuses a table that is neither a distribution nor values by id."""
    if not isinstance(value, dict):
        return value
    if "kind" in value:
        if (kind := str(value["kind"])) not in _DISTRIBUTIONS:
            raise ValueError(unknown("distribution", kind, _DISTRIBUTIONS))
        if set(value) != {"kind", *_DISTRIBUTIONS[kind]}:
            raise ValueError(f"a {kind} distribution takes {' and '.join(_DISTRIBUTIONS[kind])}")
    elif "default" not in value or not all(re.fullmatch(r"default|\d{1,9}(-\d{1,9})?", key) for key in value):
        raise ValueError('a table needs a `kind` of distribution, or a `default` and ids such as "3" or "0-1"')
    for key, part in value.items():
        if isinstance(part, dict) or isinstance(part, list) != (key == "values") or part == []:
            raise ValueError(f"{key} must be {'a list of values' if key == 'values' else 'one value'}")
    return value


def _checked(value: Any) -> Any:
    match value:
        case {"low": low, "high": high} if not low <= high < np.inf:
            raise ValueError("low must not exceed high, and both must be finite")
        case {"sigma": sigma} if not (type(sigma) in (int, float) and 0 <= sigma <= 10):
            raise ValueError(f"sigma must be a number from 0 to 10, got {sigma!r}")
    return value


def address(node: Any, master: int | None) -> Any:
    """A node's name in random draws. The master's does not move when nodes are added."""
    return node if master is None else node + (node == master) * (2**31 - master)


def edges_of(first: Ids, second: Ids) -> tuple[Ids, Ids]:
    """The distinct undirected edges among directed links, as `by_edge` takes them, and each link's edge."""
    codes, edge = np.unique(np.minimum(first, second) << 32 | np.maximum(first, second), return_inverse=True)
    return np.stack([codes >> 32, codes & 2**32 - 1]), edge
