"""Gathers what the nodes of the event engine report into completed rounds."""

from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np
lazy import torch

from netsim.kernel.deferred import Weights
from netsim.kernel.recorder import Recorder
lazy from netsim.kernel.event import Run
lazy from netsim.kernel.host import Host

_LAST = 2**60  # the grid looks after everything else of its instant


@dataclass(slots=True)
class _Open:
    """A round that some nodes have ended."""

    missing: int
    bytes: float
    time: float = 0.0
    models: dict[int, Any] = field(default_factory=dict)


class Progress:
    def __init__(self, run: Run) -> None:
        self._run, self._clock = run, run.clock
        self.recorder = Recorder(run.batch, [run.world])
        self._honest = run.world.honest.tolist()
        self._open: dict[int, _Open] = {}
        self._reporters, self._retired_bytes = run.world.network.size, 0.0
        self._latest: dict[int, Any] = {}  # by node, where each has its own model
        self._common: Weights | None = None
        self._of_last_round = run.initial
        self._free = run.experiment.protocol.free_running
        self._has_target = run.experiment.stop.accuracy is not None
        if self.recorder.losses is not None:
            for node in self._honest:
                run.nodes[node].data.losses = self.recorder.losses
        if period := run.experiment.evaluation_period:
            first = int(self._clock.now // period) + 1
            self._clock.call(first * period, self._tick, (first, period), _LAST)

    def report(self, node: Host, round: int, model: Any) -> None:
        state = self._open.get(round) or self._open.setdefault(round, _Open(self._reporters, self._retired_bytes))
        if model is not None:
            self._latest[node.id] = model
            if not self._free and (self.recorder.violation or self._run.experiment.evaluates(round)):
                state.models[node.id] = model
        state.time = self._clock._now
        self._count(round, state, node)

    def publish(self, round: int, model: Weights) -> None:
        """A model that comes in mid-round, as after each visit of a ring, is seen by the time grid and by the end."""
        self._common = model
        if round > self._run.completed:
            self._run.world.ledger.counts["empty_rounds"] += model is self._of_last_round
            self._of_last_round = model
            self._complete(round, self._clock.now, self._run.bytes, [model] if self._run.batch.learns else None)

    def retire(self, node: Host) -> None:
        if node.id != self._run.world.network.master:
            self._reporters -= 1
            self._retired_bytes += self._run.bytes_by[node.id]
            for round in sorted(self._open):
                if round > node._reported:
                    self._count(round, self._open[round], node)

    def wanted(self) -> list[Weights]:
        latest = [self._common, *self._latest.values()]
        return [*self.recorder.wanted(), *(model for model in latest if isinstance(model, Weights))]

    def reached_target(self) -> bool:
        return self.recorder.at_target.item()

    def settle(self) -> None:
        run = self._run
        self.recorder.rounds_done = np.array([[run.nodes[node]._reported for node in self._honest]])
        self.recorder.ended(0, run.end, run.bytes, self._models(self._latest))

    def _count(self, round: int, state: _Open, node: Host) -> None:
        state.missing -= 1
        state.bytes += self._run.bytes_by[node.id]
        if not state.missing:
            del self._open[round]
            time, size = (self._clock.now, self._run.bytes) if self._free else (state.time, state.bytes)
            self._complete(round, time, size, self._models(self._latest | state.models))

    def _complete(self, round: int, time: float, size: float, models: Any) -> None:
        self._run.completed = round
        evaluated = self.recorder.completed([0], round, time, size, models)
        self._run.catch_up(now=evaluated and self._has_target)

    def _models(self, own: dict[int, Any]) -> Any:
        """As the recorder takes them. A node that has reported nothing still has the model that it started from."""
        if not self._run.batch.learns or not (own or self._run.world.shards):
            return None
        if not own:
            return [self._common or self._run.initial]
        if isinstance(next(iter(own.values())), Weights):
            return [[own.get(node, self._run.initial) for node in self._honest]]
        nodes = self._run.nodes
        return torch.cat([own[node] if node in own else nodes[node].data.start() for node in self._honest])[None]

    def _tick(self, event: Any) -> None:
        run, (step, period) = self._run, event.value
        self.recorder.check_grid(len(self.recorder.points) + 1)
        if self._clock.upcoming() < inf:  # or the grid alone would keep a stalled run going
            self.recorder.point([0], run.completed, step * period, run.bytes, self._models(self._latest))
            run.catch_up(now=self._has_target)
            self._clock.call((step + 1) * period, self._tick, (step + 1, period), _LAST)
