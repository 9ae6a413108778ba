"""The learning curves of some repetitions, for both engines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
lazy import torch

from netsim.core.spread import Floats
from netsim.kernel.batch import Batch
from netsim.kernel.deferred import Weights
from netsim.kernel.evaluation import Evaluator
from netsim.kernel.regret import Violation
from netsim.kernel.world import World


@dataclass(slots=True)
class Point:
    """One row of each repetition's curve."""

    round: int
    time: Floats
    bytes: Floats
    scores: dict[str, Floats] = field(default_factory=dict)


class Recorder:
    """Models are one common `Weights`, a list of the honest nodes' own, or a tensor `[world, honest node, value]`."""

    def __init__(self, batch: Batch, worlds: Sequence[World]) -> None:
        self.batch, self.worlds, experiment = batch, worlds, batch.experiment
        self.points: list[Point] = []
        self.extras: dict[str, float] = {}
        self.end = np.zeros(len(worlds))
        self.rounds = 0
        self.rounds_done: Any = None  # [world, honest node], where they can differ
        self.models: Any = None  # those of the last point
        self.best_accuracy = 0.0
        self.evaluators = [Evaluator(world) for world in worlds if world.shards and batch.learns]
        self.problem = experiment.protocol.proximity(experiment) if batch.learns else None
        self.violation = self.problem and Violation(worlds, self.problem, batch.device)
        self.losses = None
        if self.problem and experiment.streams:
            self.losses = torch.zeros(experiment.rounds, len(worlds), dtype=torch.float64, device=batch.device)
        self._unscored: list[tuple[Point, Any]] = []
        self._announced = 0

    def completed(self, round: int, time: Floats, size: Floats, models: Any) -> bool:
        """All nodes have ended a round. Returns whether it will be evaluated."""
        self.rounds = round
        if self.violation and models is not None:
            self.violation.add(round, models)
        if evaluated := self.batch.experiment.evaluates(round):
            self.point(round, time, size, models)
        return evaluated

    def point(self, round: int, time: Floats, size: Floats, models: Any) -> None:
        self.points.append(Point(round, time, size))
        self.models = models
        if self.evaluators and models is not None:
            self._unscored.append((self.points[-1], models))

    def has_point(self, round: int, time: float) -> bool:
        return bool(self.points) and (self.points[-1].round, self.points[-1].time[0]) == (round, time)

    def wanted(self) -> list[Weights]:
        models = (models for _, models in self._unscored if isinstance(models, Weights | list))
        return [each for some in models for each in (some if isinstance(some, list) else [some])]

    def score(self) -> None:
        """Evaluates the new points, whose models have been computed, and tells the watcher."""
        unscored, self._unscored = self._unscored, []
        for point, models in unscored:
            scores = self.batch.journal.noted(partial(self._scores, models))
            point.scores = {name: np.array([each[name] for each in scores]) for name in scores[0]}
            self.best_accuracy = max(self.best_accuracy, point.scores["accuracy"][0])
            self._announce(point.round, {name: float(values.mean()) for name, values in point.scores.items()})
        if self.rounds > self._announced:
            self._announce(self.rounds, {})

    def ended(self, time: Floats) -> None:
        self.end = time
        if not self.points:
            self.point(
                self.rounds, time, np.array([world.ledger.nodes["bytes_sent"].sum() for world in self.worlds]), None
            )

    @staticmethod
    def tensor(models: Any, world: int) -> torch.Tensor:
        """One world's models: `[value]` for a common one, else `[honest node, value]`."""
        if isinstance(models, Weights):
            return models.value
        return torch.stack([each.value for each in models]) if isinstance(models, list) else models[world]

    def _scores(self, models: Any) -> list[dict[str, float]]:
        return [evaluator.overall(self.tensor(models, at)) for at, evaluator in enumerate(self.evaluators)]

    def _announce(self, round: int, scores: dict[str, float]) -> None:
        self._announced = round
        if self.worlds[0].index == 0 and not self.batch.journal.replaying:
            self.batch.watch(round, scores)
