"""Gathers what the cohorts report into completed rounds."""

from collections.abc import Callable
from math import inf

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Mask
from netsim.kernel.batch import Batch
from netsim.kernel.lockstep.grid import Grid
from netsim.kernel.lockstep.limits import Limits
from netsim.kernel.recorder import Recorder
from netsim.learning.device import upload


class Tally:
    """Arrays are `[world]` or `[world, node]`, and models `[world, honest node, value]`. `start` gives the first."""

    def __init__(self, batch: Batch, limits: Limits, start: Callable[[], torch.Tensor]) -> None:
        self._batch, self._limits, self._start, worlds = batch, limits, start, batch.worlds
        self.recorder = Recorder(batch, worlds)
        period = batch.experiment.evaluation_period
        self.grid = Grid(self.recorder, period) if period else None
        self._honest = (np.arange(len(worlds))[:, None], np.array([world.honest for world in worlds]))
        self._bytes = np.array([world.ledger.nodes["bytes_sent"].sum() for world in worlds])
        self._reported = np.zeros((len(worlds), worlds[0].network.size), np.int64)
        self._latest: torch.Tensor | None = None

    def sent(self, times: Floats, sizes: Floats) -> None:
        self._bytes = self._bytes + sizes.sum(1)
        if self.grid:
            self.grid.sent(times, sizes)

    def report(self, round: int, now: Floats, live: Mask, dead: Mask, models: torch.Tensor | None) -> None:
        """The `live` nodes have ended a round. It is complete where all others are `dead`."""
        self._reported += live
        worlds, over = self.recorder.everywhere, now.max(1)  # which waits for a crash to be noticed
        times, sizes = over, self._bytes
        if models is None:
            models = self._latest
        elif self.grid or not live.all():
            models = self._merged(models, now[self._honest], live[self._honest])
        self._latest = models
        if not live.all():
            worlds = np.flatnonzero((live | dead).all(1) & live.any(1)).tolist()
            times, sizes = now.max(1, where=live, initial=0.0)[worlds], sizes[worlds]
        if self.grid:
            self.grid.completed(worlds, over)
            passed = np.where(live.any(1), now.min(1, where=live, initial=inf), 0.0)
            if round == self._batch.experiment.rounds:  # whose own point comes last
                passed[worlds] = over[worlds]
            self.grid.passed(passed, models)
        if worlds and self.recorder.completed(worlds, round, times, sizes, models):
            self._stop_at_target(round, over)
        self.recorder.score()

    def settle(self, ends: Floats) -> Recorder:
        recorder, latest = self.recorder, self._latest
        recorder.rounds_done = self._reported[self._honest]
        if self.grid:
            self.grid.settle(ends, latest)
        for at in recorder.everywhere:
            recorder.ended(at, ends[at], self._bytes[at], latest if self._reported[at].any() else None)
        recorder.score()
        return recorder

    def _merged(self, models: torch.Tensor, now: Floats, live: Mask) -> torch.Tensor:
        """Nodes that have dropped out keep their last model."""
        latest = self._start() if self._latest is None else self._latest
        if self.grid and self.recorder.evaluators:
            self.grid.replaced(latest, now, live)
        return models if live.all() else models.where(upload(live, models.device)[..., None], latest)

    def _stop_at_target(self, round: int, times: Floats) -> None:
        self.recorder.score()
        if (there := self.recorder.at_target & (self.recorder.rounds == round)).any():
            self._limits.reached |= there
            self._limits.lower(np.where(there, times, inf), sending=False)
