"""A finite data set: loaded once in a process, then split and divided anew in each repetition."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator
lazy import torch

from netsim.core.arrays import Array
from netsim.core.draws import generator, root
from netsim.core.errors import InputError
from netsim.core.settings import Count
from netsim.learning.data import partition
from netsim.learning.data.base import Data, Federation, Rows
from netsim.learning.data.pool import Loaded, Pool

Partition = Literal["iid", "dirichlet", "shards", "column"]


class Dataset(Data):
    """A finite set of labelled rows. A new kind declares its `kind` and its keys, and implements `load`."""

    partition: Partition = "iid"
    """How rows are divided among nodes. The default is `column` where `group` is set."""
    alpha: Annotated[float, Field(ge=1e-6, le=1e9)] = 0.6
    """The concentration of the `dirichlet` partition: the smaller, the fewer nodes share a class."""
    shards: Count = 2
    """The shards of label-sorted rows that each node gets in the `shards` partition."""
    group: str | None = None
    """The column whose values divide the rows. More values than nodes are pooled, in order, into even groups."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of rows held out for testing, where the data has no test rows of its own."""
    train_rows: Count | None = None
    """Keeps at most this many training rows, over all nodes, chosen at random."""
    test_rows: Count | None = None
    """Keeps at most this many test rows, over all nodes, chosen at random."""
    standardise: bool = False
    """Gives each feature mean 0 and deviation 1 over the training rows of all nodes."""

    @model_validator(mode="before")
    @classmethod
    def _group_implies_column(cls, table: Any) -> Any:
        grouped = isinstance(table, dict) and any(table.get(key) is not None for key in ("group", "groups"))
        return {"partition": "column"} | table if grouped else table

    def load(self) -> Loaded:
        """The rows. They may depend on `group` and on the kind's own keys, and on no other shared key."""
        raise NotImplementedError(f"data kind {self.kind!r} must implement load()")

    def files(self) -> list[Path]:
        """What `load` reads. A change to any of these files loads the rows again."""
        return [value for _, value in self if isinstance(value, Path)]

    def pool(self) -> Pool:
        """The checked rows, from the process's cache. Needs no torch."""
        keys = repr([value for key, value in self if key == "group" or key not in Dataset.model_fields])
        stats = [file.stat() for file in self.files() if file.exists()]
        slot = _slot(type(self), keys, *((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats))
        if not slot:
            loaded = self.load()
            try:
                slot.append(Pool.check(loaded))
            except ValueError as error:
                raise self._error(str(error)) from None
        return slot[0]

    def federate(self, seed: int, repetition: int, nodes: int, device: torch.device) -> Federation:
        """One repetition's training and test rows for each of `nodes` nodes."""
        pool, device = self.pool(), torch.device(device)
        order = generator(root(seed, repetition, "data split")).permutation(len(pool.y))
        if self.partition == "column":
            owners, names = self._by_column(pool, nodes)
            train, test = self._split(pool, order, owners[order])
            train_owners, test_owners = owners[train], owners[test]
        else:
            train, test = self._split(pool, order, np.zeros_like(order))
            random = generator(root(seed, repetition, "data partition"))
            (train_owners, test_owners), names = self._deal(pool.y[train], pool.y[test], nodes, random), None
        return Federation(
            pool.standardised(train, device) if self.standardise else pool.samples(device),
            partition.collect(train, train_owners, nodes),
            partition.collect(test, test_owners, nodes),
            names,
        )

    def _split(self, pool: Pool, order: Rows, groups: Rows) -> tuple[Rows, Rows]:
        """Training and test rows. Each group holds out its own share, and keeps at least one row to train on."""
        if pool.own_tests:
            held = order >= len(order) - pool.own_tests
        else:
            sizes = np.bincount(groups)
            held = partition.ranks(groups) < np.minimum(np.rint(sizes * self.test_share), sizes - 1)[groups]
        if not held.any():
            raise self._error(f"test_share = {self.test_share} holds out none of the {len(order)} rows")
        return order[~held][: self.train_rows], order[held][: self.test_rows]

    def _deal(self, train: Rows, test: Rows, nodes: int, random: np.random.Generator) -> tuple[Rows, Rows]:
        """The owners of the training and the test rows, from their labels."""
        if self.partition == "iid":
            return np.arange(len(train)) % nodes, np.arange(len(test)) % min(nodes, len(train))
        if self.partition == "dirichlet":
            owners = partition.dirichlet(train, nodes, self.alpha, random)
        else:
            owners = partition.shards(train, nodes, self.shards, random)
        return owners, partition.follow(test, train, owners)

    def _by_column(self, pool: Pool, nodes: int) -> tuple[Rows, list[str]]:
        """Each row's owner, and each node's name."""
        if pool.groups is None:
            cause = f"there is no column {self.group!r}" if self.group else "no `group` is set"
            raise self._error(f'partition = "column" divides the rows by a column, but {cause}')
        if (count := len(pool.group_values)) < nodes:
            raise self._error(
                f"{count} groups are too few for {nodes} nodes; use at most {count} nodes, or another partition"
            )
        owners = partition.pooled(np.bincount(pool.groups), nodes)
        runs = partition.collect(pool.group_values, owners, nodes)
        return owners[pool.groups], [_name(run) for run in runs]

    def _error(self, cause: str) -> InputError:
        return InputError(f"{getattr(self, 'path', None) or f'data kind {self.kind!r}'}: {cause}")


@lru_cache(maxsize=2)
def _slot(*key: object) -> list[Pool]:
    """The place for one loaded data set. Only the two most recent are kept."""
    return []


def _name(values: Array) -> str:
    ends = values[[0, -1]] if len(values) > 1 else values
    return " to ".join(str(int(end) if isinstance(end, float) and end.is_integer() else end) for end in ends.tolist())
