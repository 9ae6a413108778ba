"""Evaluation on a grid of virtual time, whose points the nodes pass in different rounds."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.errors import RunError
from netsim.kernel.lockstep.limits import Stuck
from netsim.kernel.recorder import Point, Recorder
from netsim.network.steps import whole


class Grid:
    """Step k is at k periods, after all else of that instant. Arrays are `[world]` or `[world, node]`."""

    def __init__(self, recorder: Recorder, period: float) -> None:
        self._recorder, self._period, worlds = recorder, period, recorder.worlds
        self._next = np.array([world.start // period + 1 for world in worlds], np.int64)
        self._steps = np.zeros((len(worlds), len(worlds[0].honest)), np.int64)  # the first to see each latest model
        self._first, self._points = self._next.copy(), [list[Point]() for _ in worlds]
        self._added = np.array([[world.ledger.nodes["bytes_sent"].sum()] for world in worlds])  # by step from the first
        self.at_target = np.full(len(worlds), np.inf)  # the time of the first step to reach `stop.accuracy`
        self._completed: list[list[float]] = [[] for _ in worlds]  # when each round was
        self._older: defaultdict[tuple[int, int], dict[int, torch.Tensor]] = defaultdict(dict)  # by world and step

    def sent(self, times: Floats, sizes: Floats) -> None:
        steps = (self._step(times) - self._first[:, None]).clip(0)
        if (width := int(steps.max()) + 1) > self._added.shape[1]:
            self._added = np.pad(self._added, ((0, 0), (0, width)))
        np.add.at(self._added, (np.arange(len(steps))[:, None], steps), sizes)

    def completed(self, worlds: Sequence[int], times: Floats) -> None:
        for world in worlds:
            self._completed[world].append(times[world])

    def replaced(self, models: torch.Tensor, times: Floats, nodes: Mask) -> None:
        """These honest nodes have new models from `times` on. Steps before then will need the old ones."""
        steps = np.where(nodes, self._step(times), self._steps)
        firsts = np.maximum(self._steps, self._next[:, None])
        for world, node in np.argwhere(steps > firsts).tolist():
            model = models[world, node].clone()
            for step in range(firsts[world, node], steps[world, node]):
                self._older[world, step][node] = model
        self._steps = steps

    def passed(self, times: Floats, latest: torch.Tensor | None) -> None:
        """Evaluates the steps before these times, by which every node has reported all that it will."""
        steps = self._step(times)
        for world in np.flatnonzero(steps > self._next).tolist():
            for step in range(self._next[world], steps[world]):
                if self.at_target[world] == np.inf:  # which only a rehearsal goes past
                    self._evaluate(world, step, latest)
        self._next = np.maximum(self._next, steps)

    def settle(self, ends: Floats, latest: torch.Tensor | None) -> None:
        """Evaluates the last steps, and gives all their bytes, since nodes can send after their last report."""
        self.passed(ends, latest)
        for points, sizes in zip(self._points, self._added.cumsum(1), strict=True):
            for step, point in enumerate(points):
                point.bytes = sizes[min(step, len(sizes) - 1)]

    def _evaluate(self, world: int, step: int, latest: torch.Tensor | None) -> None:
        time, models = step * self._period, None
        if latest is not None and self._recorder.evaluators:
            older = self._older.pop((world, step), {})
            models = {world: torch.stack([older.get(node, model) for node, model in enumerate(latest[world])])}
        round = bisect_right(self._completed[world], time)
        self._points[world].append(self._recorder.point([world], round, time, np.nan, models))
        self._recorder.score()
        if self._recorder.at_target[world]:
            self.at_target[world] = time

    def _step(self, times: Floats) -> Ids:
        """The first at or after each time."""
        try:
            self._recorder.check_grid((times.T / self._period - self._first).max())
        except RunError:
            stop = self._recorder.batch.experiment.stop
            if stop.accuracy is None and stop.bytes is None:
                raise
            raise Stuck from None
        steps = whole(times, self._period)
        return steps + (steps * self._period < times)
