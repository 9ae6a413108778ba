"""Regret against the constrained optimum in hindsight, and constraint violation, among the honest nodes."""

from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Ids, Vectors
from netsim.kernel.protocol import Proximity
from netsim.kernel.world import World
from netsim.learning.data.stream import LogisticStream
from netsim.learning.device import upload
lazy from netsim.learning.hindsight import optimum, tiles

KAPPA = "protocol.kappa"

_HELD_BYTES = 2**25
_REMEMBERED_VALUES = 2**23
_optimal_losses: OrderedDict[bytes, Floats] = OrderedDict()  # arms that share their data share the solve


def _constraints(world: World, problem: Proximity) -> tuple[Ids, Floats]:
    """The edges between honest nodes, by their places among those, and the kappa of each."""
    ends = world.network.ends
    kappa = problem.kappa.by_edge(KAPPA, world.root(KAPPA), ends)
    honest = ~world.network.attackers[ends].any(0)
    return world.honest.searchsorted(ends[:, honest]), kappa[honest]


def held_rounds(nodes: int, batch: int, dim: int) -> int:
    """How many rounds of samples the optimum keeps: those that fit, and always as many values as its Hessians."""
    return max(_HELD_BYTES // max(1, 4 * nodes * batch * dim), -(-dim // batch))


class _History:
    """The honest nodes' samples `[round, node, batch, dim]`. Later rounds are drawn again when asked for."""

    def __init__(self, world: World, stream: LogisticStream, batch: int) -> None:
        self._world, self._stream = world, stream
        self.shape = rounds, nodes, _, dim = world.experiment.rounds, len(world.honest), batch, stream.dim
        self._held = self._drawn(0, min(rounds, held_rounds(nodes, batch, dim)), slice(None))

    def __getitem__(self, tile: tuple[slice, slice]) -> Vectors:
        rounds, nodes = tile
        if rounds.stop <= len(self._held):
            return self._held[tile]
        return np.concatenate([self._held[tile], self._drawn(max(rounds.start, len(self._held)), rounds.stop, nodes)])

    def _drawn(self, start: int, stop: int, part: slice) -> Vectors:
        network, nodes = self._world.network, self._world.honest[part]
        repetitions = np.full(len(nodes), network.repetition)
        return self._stream.samples(network.seed, repetitions, nodes, start + 1, stop - start, self.shape[2])


def optimal_losses(world: World, problem: Proximity, done: Ids) -> Floats:
    """By round, the honest nodes' summed loss at the optimum, over the `done` rounds that each took part in."""
    experiment, stream, honest = world.experiment, world.experiment.data, world.honest
    assert isinstance(stream, LogisticStream)
    edges, kappa = _constraints(world, problem)
    identity = (stream, experiment.seed, world.network.repetition, experiment.rounds, problem.radius, problem.batch)
    key = blake2b(
        b"/".join([repr(identity).encode(), *(part.tobytes() for part in (honest, edges, kappa, done))])
    ).digest()
    if key not in _optimal_losses:
        samples, total = _History(world, stream, problem.batch), np.zeros(experiment.rounds)
        best = optimum(samples, edges, kappa, problem.radius)
        for rounds, nodes in tiles(samples):
            losses = np.logaddexp(0, -np.matvec(samples[rounds, nodes], best[nodes])).mean(2)
            total[rounds] += (losses * (np.arange(rounds.start, rounds.stop)[:, None] < done[nodes])).sum(1)
        _optimal_losses[key] = total
        while len(_optimal_losses) > max(1, min(1024, _REMEMBERED_VALUES // experiment.rounds)):
            _optimal_losses.popitem(last=False)
    return _optimal_losses[key]


class Violation:
    """The time average of g = |x_v - x_u|^2 - kappa^2, as its mean and its worst over the honest edges."""

    def __init__(self, worlds: Sequence[World], problem: Proximity, device: torch.device) -> None:
        constraints = [_constraints(world, problem) for world in worlds]
        self._nodes, width = len(worlds[0].honest), max(1, *(len(kappa) for _, kappa in constraints))
        ends, limit = np.zeros((2, len(worlds), width), np.int64), np.full((len(worlds), width), np.nan)
        for at, (edges, kappa) in enumerate(constraints):
            ends[:, at, : len(kappa)], limit[at, : len(kappa)] = edges, kappa**2
        self._pairs = upload(ends[0] * self._nodes + ends[1], device)
        self._ends = upload(ends + self._nodes * np.arange(len(worlds))[:, None], device).flatten(1)
        self._limit, self._padding = upload(np.nan_to_num(limit), device), upload(np.isnan(limit), device)
        self._edges = np.array([len(kappa) or np.nan for _, kappa in constraints])
        self._total = -self._limit  # the models start alike
        self._curves = torch.full(
            (worlds[0].experiment.rounds, 2, len(worlds)), torch.nan, dtype=torch.float64, device=device
        )

    def add(self, round: int, models: torch.Tensor) -> None:
        """`models` `[world, node, value]` are those after `round`, which the next round plays."""
        self._curves[round - 1, 0] = self._total.sum(1)  # padding joins a node to itself, and adds nothing
        self._curves[round - 1, 1] = self._total.masked_fill(self._padding, -torch.inf).amax(1)
        self._total += self._squared_distances(models).sub_(self._limit)

    def curves(self) -> tuple[Floats, Floats]:
        """The mean and the worst, `[round, world]`; NaN where there is no honest edge."""
        curves = self._curves.cpu().numpy() / np.arange(1, len(self._curves) + 1)[:, None, None]
        means = curves[:, 0] / self._edges
        return means, np.where(np.isnan(means), np.nan, curves[:, 1])

    def _squared_distances(self, models: torch.Tensor) -> torch.Tensor:
        if self._nodes**2 <= 32 * self._pairs.shape[1]:
            models = models.double()
            gram = models @ models.mT
            norms = gram.diagonal(dim1=1, dim2=2)
            return (norms[:, None] + norms[..., None]).sub_(gram, alpha=2).flatten(1).gather(1, self._pairs)
        table = models.flatten(0, 1)
        parts = self._ends.split(max(1, 2**17 // table.shape[1]), 1)
        gaps = (table.index_select(0, first).sub_(table.index_select(0, second)) for first, second in parts)
        return torch.cat([gap.square_().sum(1) for gap in gaps]).view_as(self._pairs).double()
