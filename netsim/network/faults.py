"""Crashes, partitions and periods of availability: the `[faults]` table."""

from math import inf
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.settings import Probability, Settings
from netsim.core.spread import Of, Spread
from netsim.core.units import Time
from netsim.network.graph import Network
from netsim.network.steps import Duration
from netsim.network.timelines import Alternating, Cyclic, Listed, Timeline, exponential


def _one_or_more(either: Any) -> BeforeValidator:
    return BeforeValidator(lambda given: [given] if isinstance(given, dict) else given, json_schema_input_type=either)


class _Group(Settings):
    nodes: list[Annotated[int, Field(ge=0)]] | None = None
    """The nodes that this applies to."""
    share: Probability | None = None
    """In place of `nodes`, the probability that each node is among them."""

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if self.nodes is not None and self.share is not None:
            raise ValueError("give nodes or share, not both")
        return self

    @property
    def empty(self) -> bool:
        return self.nodes == [] or self.share == 0

    def members(self, key: int, network: Network) -> Mask:
        """By node. The master is never one."""
        ids = np.arange(network.total)
        if self.nodes is not None:
            return np.isin(ids, self.nodes)
        return (draws.uniform(draws.fold(key, 0, ids)) < (1 if self.share is None else self.share)) & (
            ids < network.size
        )


class _Fault(_Group):
    at: Time | None = None
    """When it happens, if on a schedule."""
    mean_up: Duration | None = None
    """The mean time until it happens, if at random. Times are exponential."""
    mean_down: Duration | None = None
    """The mean time that it lasts, if at random. Without this it is permanent."""

    ending: ClassVar[str]  # the key that ends a scheduled fault

    @model_validator(mode="after")
    def _timed_once(self) -> Self:
        end = getattr(self, self.ending)
        if (self.at is None) == (self.mean_up is None) or (self.mean_down if self.mean_up is None else end) is not None:
            raise ValueError(f"give either `at` and perhaps `{self.ending}`, or `mean_up` and perhaps `mean_down`")
        if end is not None and end <= self.at:
            raise ValueError(f"`{self.ending}` must be later than `at`")
        if self.nodes is None and self.share is None and (self.at is not None or isinstance(self, Partition)):
            raise ValueError("say which nodes with `nodes` or `share`")
        return self

    def spans(self, keys: draws.Keys, chosen: Mask) -> tuple[Ids, Floats, Floats]:
        """Each chosen item's one outage, for a fault that does not recur."""
        items = np.flatnonzero(chosen)
        starts = exponential(keys[items], self.mean_up) if self.mean_up else np.full(len(items), self.at)
        return items, starts, np.full(len(items), getattr(self, self.ending) or inf)

    def timeline(self, keys: draws.Keys, chosen: Mask) -> Timeline:
        if self.mean_up and self.mean_down:
            return Alternating(keys, chosen, self.mean_up, self.mean_down)
        return Listed(*self.spans(keys, chosen))


class Crash(_Fault):
    """Nodes go down. At random, each has its own times, and by default every node takes part."""

    recover: Time | None = None
    """When the nodes come back from a crash at `at`. Without this it is permanent."""

    ending: ClassVar[str] = "recover"


class Partition(_Fault):
    """Every link between some nodes and the rest goes down at once."""

    repair: Time | None = None
    """When the links come back from a partition at `at`. Without this it is permanent."""

    ending: ClassVar[str] = "repair"


class Availability(_Group):
    """Nodes, by default all, are up for only a part of every period."""

    period: Duration
    """The length of the cycle, such as "24 h"."""
    length: Duration
    """How long a node is up in each cycle."""
    offset: Annotated[Spread, Of(Time)] | None = None
    """When in the cycle a node comes up. It may differ by node, and by default is uniform over the period."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.length > self.period:
            raise ValueError("`length` must not exceed `period`")
        return self

    @property
    def empty(self) -> bool:
        return super().empty or self.length == self.period

    def timeline(self, key: int, network: Network) -> Timeline:
        spread = self.offset or Spread({"kind": "uniform", "low": 0, "high": self.period})
        offsets = spread.by_node("faults.availability.offset", draws.fold(key, 1), network.size) % self.period
        return Cyclic(self.members(key, network), np.append(offsets, 0), self.period, self.length)


class Faults(Settings):
    """What fails and when, in virtual time. The master never crashes."""

    crash: Annotated[list[Crash], _one_or_more(Crash | list[Crash])] = Field(default=[])
    """One table, or a list of them."""
    partition: Annotated[list[Partition], _one_or_more(Partition | list[Partition])] = Field(default=[])
    """One table, or a list of them."""
    availability: Availability | None = None
    """Outside its periods a node is down, as if it had crashed."""

    @property
    def crashes(self) -> bool:
        return any(group and not group.empty for group in [*self.crash, self.availability])

    def check(self, size: int) -> None:
        tables: dict[str, Any] = {"crash": self.crash, "partition": self.partition, "availability": [self.availability]}
        for name, groups in tables.items():
            if (last := max((node for group in groups if group for node in group.nodes or ()), default=0)) >= size:
                raise ValueError(f"faults.{name} names node {last}, but the nodes are 0 to {size - 1}")

    def of_nodes(self, network: Network) -> list[Timeline]:
        timelines, single = [], []
        for number, crash in enumerate(self.crash):
            key = draws.root(network.seed, network.repetition, f"crash {number}")
            keys, members = draws.fold(key, 1, np.arange(network.total)), crash.members(key, network)
            if crash.mean_down:
                timelines += [crash.timeline(keys, members)] if members.any() else []
            elif members.any():
                single.append(crash.spans(keys, members))
        if single:  # as one table, since a written schedule may be long
            timelines.append(Listed(*map(np.concatenate, zip(*single, strict=True))))
        if self.availability and not self.availability.empty:
            key = draws.root(network.seed, network.repetition, "availability")
            timelines.append(self.availability.timeline(key, network))
        return timelines

    def of_links(self, network: Network) -> list[tuple[Mask, Timeline]]:
        """For each partition, the links that it cuts and when, as item 0."""
        cuts = []
        for number, partition in enumerate(self.partition):
            key = draws.root(network.seed, network.repetition, f"partition {number}")
            side = partition.members(key, network)
            if (crossing := (side[network.src] != side[network.dst]) & (network.edge >= 0)).any():
                cuts.append((crossing, partition.timeline(draws.fold(key, 1, np.arange(1)), np.ones(1, bool))))
        return cuts
