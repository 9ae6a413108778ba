"""Some repetitions of one arm, which run together so that their numerical work stacks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
lazy import torch

from netsim.kernel.experiment import Experiment
from netsim.kernel.journal import Journal
from netsim.kernel.probes import probe
from netsim.kernel.tasks import Supervised, task_of
from netsim.kernel.wire import Wire
from netsim.kernel.world import World

Watcher = Callable[[int, Mapping[str, float]], None]
"""Hears of each round that has been computed, with its metrics if it was evaluated."""


class Batch:
    def __init__(
        self,
        experiment: Experiment,
        repetitions: Sequence[int],
        device: torch.device,
        timing_only: bool = False,
        watch: Watcher = lambda round, metrics: None,
        checkpoint: Path | None = None,
    ) -> None:
        self.experiment, self.device, self.watch = experiment, device, watch
        self.journal = Journal(None if timing_only or experiment.protocol.only_exchanges else checkpoint, device)
        self.overhead = experiment.link.overhead
        self.task = task = task_of(experiment, device) if experiment.protocol.learns else None
        self.learns = bool(task) and not timing_only
        if task:
            self.up, self.down = (Wire(task, experiment.compression, direction) for direction in ("up", "down"))
        networks = experiment.networks(repetitions, experiment.protocol.has_master, experiment.place_attackers)
        self.worlds = [
            World(experiment, network, task.shards(network) if isinstance(task, Supervised) else None, index)
            for index, network in enumerate(networks)
        ]
        self.verdicts = np.zeros((experiment.rounds + 2 if experiment.trust else 0, len(self.worlds), 2, 2), np.int64)
        """Messages by [round, world, from an attacker, trusted]."""
        for world in self.worlds:
            probe(world)

    def defence(self, key: int) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """The protocol's aggregator, for attackers that search for its weak point."""
        aggregator = getattr(self.experiment.protocol, "aggregator", None)
        if aggregator is None:
            return None
        return lambda inputs: aggregator(inputs, inputs.new_full((len(inputs),), 1 / len(inputs)), key)
