"""What a protocol is to the kernel: the base of the `[protocol]` table."""

from typing import Any, ClassVar, NamedTuple

from netsim.core.settings import Choice
from netsim.core.spread import Spread
lazy from netsim.kernel.experiment import Experiment
lazy from netsim.kernel.node import Node


class Proximity(NamedTuple):
    """An online problem in which neighbours' models must stay within `kappa`, so that regret and violation apply."""

    kappa: Spread
    radius: float
    batch: int


class Protocol(Choice, family="protocol", default="fedavg"):
    """Code from one node's point of view, with its settings.

    A protocol that trains also inherits a method `learner(architecture)`, as from `Training`.
    """

    has_master: ClassVar[bool] = False
    addresses_anyone: ClassVar[bool] = False  # whether peers talk beyond their neighbours, and so probe everyone
    learns: ClassVar[bool] = True  # False skips the data and the model
    reads_streams: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}  # for the other keys and tables of the scenario

    async def run(self, node: Node) -> None:
        """The life of a client or peer."""
        raise NotImplementedError(f"protocol {self.kind!r} must implement run(node)")

    async def serve(self, master: Node) -> None:
        """The life of the master. The run ends with it."""
        raise NotImplementedError(f"protocol {self.kind!r} has a master, so it must implement serve(master)")

    def check(self, experiment: Experiment) -> None:
        """Raises ValueError where the settings cannot work with the rest of the scenario."""

    @property
    def only_exchanges(self) -> bool:
        """Whether `run` keeps to the `Peer` interface."""
        return False

    @property
    def aligned(self) -> bool:
        """Whether all nodes make the same exchanges, without staleness, so that lockstep can run them."""
        return self.only_exchanges

    @property
    def free_running(self) -> bool:
        """Whether peers drift apart without bound. A round then scores their latest models, and keeps no older ones."""
        return False

    @property
    def waits_for_results(self) -> str | None:
        """The key, if any, by which clocks depend on what is learnt."""
        return None

    @property
    def held_out(self) -> float:
        """The share of each node's training rows that it keeps for validation."""
        return 0.0

    def proximity(self, experiment: Experiment) -> Proximity | None:
        return None
