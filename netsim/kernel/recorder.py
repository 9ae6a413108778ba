"""The learning curves of some repetitions, for both engines."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
lazy import torch

from netsim.core.errors import RunError
from netsim.kernel.batch import Batch
from netsim.kernel.deferred import Weights
from netsim.kernel.evaluation import Evaluator
from netsim.kernel.regret import Violation
from netsim.kernel.world import World

_MOST_POINTS = 100_000  # of a time grid


@dataclass(slots=True)
class Point:
    """One row of the curves of some worlds. Each column has a value for each of them, or one for all."""

    worlds: Sequence[int]
    round: int
    time: Any
    bytes: Any
    scores: dict[str, list[float]] = field(default_factory=dict)

    def moment(self, world: int) -> tuple[int, float]:
        return self.round, self.time[self.worlds.index(world)] if np.ndim(self.time) else self.time


class Recorder:
    """`models[world]` is one common `Weights`, a list of the honest nodes' own, or a tensor `[honest node, value]`."""

    def __init__(self, batch: Batch, worlds: Sequence[World]) -> None:
        self.batch, self.worlds, experiment = batch, worlds, batch.experiment
        self.everywhere: Sequence[int] = range(len(worlds))
        self.points: list[Point] = []
        self.extras: dict[str, float] = {}
        self.end = np.zeros(len(worlds))
        self.at_target = np.zeros(len(worlds), bool)  # whether an evaluation has reached `stop.accuracy`
        self.rounds = np.zeros(len(worlds), np.int64)
        self.rounds_done: Any = None  # [world, honest node]
        self.evaluators = [Evaluator(world) for world in worlds if world.shards and batch.learns]
        self.problem = experiment.protocol.proximity(experiment) if batch.learns else None
        self.violation = self.problem and Violation(worlds, self.problem, batch.device)
        self.losses = None
        if self.problem and experiment.streams:
            self.losses = torch.zeros(experiment.rounds, len(worlds), dtype=torch.float64, device=batch.device)
        self._last: dict[int, tuple[Point, Any]] = {}  # by world, with its models
        self._unscored: list[tuple[Point, Any]] = []
        self._round = self._announced = 0

    def completed(self, worlds: Sequence[int], round: int, time: Any, size: Any, models: Any) -> bool:
        """All nodes of these worlds have ended a round. Returns whether it will be evaluated."""
        self.rounds[slice(None) if len(worlds) == len(self.worlds) else worlds] = self._round = round
        if self.violation and models is not None:
            self.violation.add(round, models)
        if evaluated := self.batch.experiment.evaluates(round):
            if models is not None and len(worlds) < len(self.worlds):  # or each world could keep another round's table
                models = {world: models[world].clone() for world in worlds}
            self.point(worlds, round, time, size, models)
        return evaluated

    def point(self, worlds: Sequence[int], round: int, time: Any, size: Any, models: Any) -> Point:
        """Without `models`, the nodes still have the one that they started from."""
        if models is None and self.evaluators:
            models = {at: shards.initial for at in worlds if (shards := self.worlds[at].shards)}
        self.points.append(point := Point(worlds, round, time, size))
        self._last |= dict.fromkeys(worlds, (point, models))
        if self.evaluators:
            self._unscored.append((point, models))
        return point

    def check_grid(self, points: float) -> None:
        if points > _MOST_POINTS:
            every = self.batch.experiment.evaluate_every
            raise RunError(f"evaluate_every = {every!r} gives over {_MOST_POINTS:,} points")

    def ended(self, world: int, time: float, size: float, models: Any) -> None:
        """Evaluates the end of a world, if nothing just did."""
        self.end[world], round = time, int(self.rounds[world])
        if world not in self._last or self._last[world][0].moment(world) != (round, time):
            self.point([world], round, time, size, models)

    def wanted(self) -> list[Weights]:
        models = (models[0] for _, models in self._unscored if isinstance(models[0], Weights | list))
        return [each for some in models for each in (some if isinstance(some, list) else [some])]

    def score(self) -> None:
        """Evaluates the new points, whose models have been computed, and tells the watcher."""
        unscored, self._unscored = self._unscored, []
        for point, models in unscored:
            scores = self.batch.journal.noted(partial(self._scores, point.worlds, models))
            point.scores = {name: [each[name] for each in scores] for name in scores[0]}
            if (target := self.batch.experiment.stop.accuracy) is not None:
                self.at_target[point.worlds] |= np.greater_equal(point.scores["accuracy"], target)
            self._announce(point.round, {name: float(np.mean(values)) for name, values in point.scores.items()})
        if self._round > self._announced:
            self._announce(self._round, {})

    def curves(self) -> list[dict[str, Any]]:
        """Each world's points, as columns."""
        columns: dict[str, list[Any]] = {"round": [], "virtual_time_s": [], "bytes_sent": []}
        columns |= {name: [] for name in self.points[-1].scores}
        for point in self.points:
            values = (point.round, point.time, point.bytes, *point.scores.values())
            for column, value in zip(columns.values(), values, strict=True):
                column.append(value if np.ndim(value) else [value] * len(point.worlds))
        worlds = np.concatenate([point.worlds for point in self.points])
        rows = np.split(worlds.argsort(kind="stable"), np.bincount(worlds).cumsum()[:-1])
        joined = {name: np.concatenate(parts) for name, parts in columns.items()}
        return [{name: values[own] for name, values in joined.items()} for own in rows]

    def final_models(self, world: int) -> torch.Tensor | None:
        """`[value]` for a common model, else `[honest node, value]`."""
        models = self._last[world][1]
        return None if models is None else _tensor(models[world])

    def _scores(self, worlds: Sequence[int], models: Any) -> list[dict[str, float]]:
        return [self.evaluators[world].overall(_tensor(models[world])) for world in worlds]

    def _announce(self, round: int, scores: dict[str, float]) -> None:
        self._announced = max(self._announced, round)
        if self.worlds[0].index == 0 and not self.batch.journal.replaying:
            self.batch.watch(self._announced, scores)


def _tensor(models: Any) -> torch.Tensor:
    if isinstance(models, Weights):
        return models.value
    return torch.stack([each.value for each in models]) if isinstance(models, list) else models
