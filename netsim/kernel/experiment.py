"""One arm of a scenario: every table that decides its result."""

from decimal import Decimal
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

import netsim.learning.data.kinds
import netsim.network.topology_files  # noqa: F401  (importing a kind registers it)
from netsim.byzantine.attack import Attack
from netsim.byzantine.trust import Trust
from netsim.core import draws
from netsim.core.arrays import Ids, Mask
from netsim.core.settings import Choice, Count, Probability, Settings, written
from netsim.core.units import TIME, Size, TimeLimit, Unit
from netsim.kernel.protocol import Protocol
from netsim.learning.compression import Compression
from netsim.learning.data.base import Data
from netsim.learning.data.stream import LogisticStream
from netsim.learning.models import Model
from netsim.network.platform import Platform

_JOULES = {f"{prefix}J": Decimal(10) ** (-3 * step) for step, prefix in enumerate(("", "m", "u", "n", "p"))}
Joules = Annotated[float, Unit("energy", "100 pJ", _JOULES, tuple(_JOULES))]


class Stop(Settings):
    """Ends a run before its last round."""

    time: TimeLimit = written("unlimited")
    """At this virtual time."""
    bytes: Size | None = None
    """Before the first message that would take the bytes sent past this."""
    accuracy: Probability | None = None
    """At the first evaluation that reaches this."""

    @property
    def applies(self) -> bool:
        return self.time < np.inf or self.bytes is not None or self.accuracy is not None


class Energy(Settings):
    """What work costs. The defaults only illustrate a small radio device; state your own."""

    flop: Joules = written("100 pJ")
    """For each FLOP."""
    byte_sent: Joules = written("200 nJ")
    """For each byte that a node sends."""
    byte_received: Joules = written("100 nJ")
    """For each byte that a node receives."""


class Experiment(Platform):
    """Who learns what, over which links, against which attackers."""

    repetitions: Annotated[int, Field(ge=1, le=10**6)] = 1
    """Independent runs, each with its own draws. Arms are paired: repetition i of each draws alike."""
    rounds: Annotated[int, Field(ge=1, le=10**7)] = 20
    """The length of a run, in the protocol's own rounds."""
    evaluate_every: Count | str = 1
    """A number of rounds, or a virtual time such as "10 s". The end is always evaluated, at no cost."""
    target_accuracy: Probability | None = None
    """Reports the time, bytes and rounds needed to reach this; by default, `stop.accuracy`."""
    data: Data = written({})
    model: Model = written({})
    protocol: Protocol = written({})
    attack: Attack | None = None
    trust: Trust | None = None
    compression: Compression | None = None
    stop: Stop = written({})
    energy: Energy = written({})

    @model_validator(mode="before")
    @classmethod
    def _protocol_defaults(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        defaults = getattr(_chosen(Protocol, table.get("protocol", {})), "defaults", {})
        filled = {key: _filled(key, default, table[key]) for key, default in defaults.items() if key in table}
        return defaults | table | filled

    @field_validator("evaluate_every", mode="wrap")
    @classmethod
    def _rounds_or_time(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, str) and TIME.parse(value) > 0:
            return TIME.format(TIME.parse(value))
        if type(value) is not int or value < 1:
            raise ValueError(f'expected a number of rounds from 1, or a time such as "10 s", got {value!r}')
        return min(value, 10**9)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        nodes, attack = self.topology.size, self.attack
        if attack and attack.count(nodes) >= nodes:
            raise ValueError(f"attack: {attack.count(nodes)} attackers among {nodes} nodes leave no honest node")
        if attack and max(attack.ids or [0]) >= nodes:
            raise ValueError(f"attack.ids: there is no node {max(attack.ids or [])}; the nodes are 0 to {nodes - 1}")
        if self.trust and self.trust.needs_radio and not self.radio:
            raise ValueError('trust.kind = "rssi" needs a [radio] table, or a topology that is a measured trace')
        if self.streams and self.protocol.learns and not self.protocol.reads_streams:
            raise ValueError(f"protocol {self.protocol.kind!r} needs a finite data set, not {self.data.kind!r}")
        if self.streams and self.target is not None:
            raise ValueError(f"{self.data.kind!r} has no test rows, so there is no accuracy to reach")
        if self.compression and self.compression.direction == "down" and not self.protocol.has_master:
            raise ValueError(f'compression.direction = "down" needs a master, and {self.protocol.kind!r} has none')
        self.protocol.check(self)
        return self

    @model_validator(mode="after")
    def _radios_retry(self) -> Self:
        """Any radio loses a packet now and then, which would stall a protocol that waits without limit."""
        waits = getattr(self.protocol, "deadline", None) == np.inf and not getattr(self.protocol, "quorum", None)
        lossy = self.radio and self.radio.lossy and "reliable" not in self.link.model_fields_set
        if lossy and waits and not self.protocol.free_running:
            return self.model_copy(update={"link": self.link.model_copy(update={"reliable": True})})
        return self

    @property
    def streams(self) -> bool:
        return isinstance(self.data, LogisticStream)

    @property
    def contended(self) -> bool:
        """Whether the messages that different nodes send to their neighbours can slow each other."""
        return self.nodes.downlink.written != np.inf

    @property
    def limits_uplinks(self) -> bool:
        return self.nodes.uplink.written != np.inf

    @property
    def target(self) -> float | None:
        return self.stop.accuracy if self.target_accuracy is None else self.target_accuracy

    @property
    def evaluation_period(self) -> float | None:
        """The step of the virtual-time grid, if evaluation follows one."""
        return TIME.parse(self.evaluate_every) if isinstance(self.evaluate_every, str) else None

    def evaluates(self, round: int) -> bool:
        return round == self.rounds or (isinstance(self.evaluate_every, int) and round % self.evaluate_every == 0)

    def place_attackers(self, degrees: Ids, repetition: int) -> Mask:
        if not self.attack:
            return np.zeros(len(degrees), bool)
        return self.attack.place(degrees, draws.root(self.seed, repetition, "placement"))


def _chosen(family: type[Choice], table: Any) -> type[Choice] | None:
    """The class that a table names; None if it names none, which its own validation reports."""
    if isinstance(table, Choice):
        return type(table)
    try:
        return family._choose(table)[0]
    except ValueError:
        return None


def _filled(key: str, default: Any, given: Any) -> Any:
    """The scenario's value for `key`, over the protocol's default for it."""
    family = Choice.families.get(key)
    given = {"kind": given} if family and isinstance(given, str) else given
    if not (isinstance(default, dict) and isinstance(given, dict)):
        return given
    if family is None:
        return default | given
    usual, chosen = (getattr(_chosen(family, table), "model_fields", {}) for table in (default, default | given))
    # Another kind takes only the keys that it has, and for which it has no default of its own.
    shared = {name for name in usual.keys() & chosen.keys() if usual[name].default == chosen[name].default}
    if given.keys() & {"group", "groups"}:  # which imply their own partition
        shared.discard("partition")
    return {name: value for name, value in default.items() if name in shared} | given
