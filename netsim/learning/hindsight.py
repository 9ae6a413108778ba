"""The best fixed models in hindsight, against which regret is measured (equation 7 of the trust paper).

The method is an augmented Lagrangian. Its steps work on a quadratic model of the loss, so a few passes over the samples
are enough. It stops on a duality gap, which bounds the error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Protocol

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

from netsim.core.arrays import Array, Floats, Ids, Mask, Vectors
from netsim.core.errors import RunError
from netsim.learning.cones import Cones, clusters_of, descend, merged, norms

TOLERANCE = 1e-5  # on the loss, summed over nodes and averaged over rounds
_EXCESS = 1e-6  # by which two models may be further apart than their kappa
_TOLERANCE_NODES = 50  # with more nodes both grow in proportion, as the regret does
_STEPS, _CUTS = 200, 30
_TILE = 2**17  # sample values that are read at once
_NEAR = 0.1  # how far a model may move before its Hessian is taken again
_PREDICTED_FALL = 1e-3  # in the error, after which the samples are read to check it
_STIFFNESS = 15.0  # of the penalty at first, in units of the loss's curvature
_threads = cache(ThreadpoolController)  # which scans the loaded libraries


class Samples(Protocol):
    """An array `[round, node, batch, dim]`, or something that gives the `tiles` of one that is too large to hold."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, tile: tuple[slice, slice], /) -> Array: ...


def tiles(samples: Samples) -> Iterator[tuple[slice, slice]]:
    """Small runs of rounds and nodes that cover the samples. Up to `dim` samples of a node stay together."""
    rounds, nodes, batch, dim = samples.shape
    length = min(rounds, max(_TILE // (batch * dim), -(-dim // batch)))
    width = max(1, _TILE // (length * batch * dim))
    for node, round in product(range(0, nodes, width), range(0, rounds, length)):
        yield slice(round, min(round + length, rounds)), slice(node, min(node + width, nodes))


def optimum(samples: Samples, edges: Ids, kappa: Floats, radius: float) -> Floats:
    """`[node, dim]`: the models with the least mean of softplus(-x . sample), summed over nodes.

    No model is longer than `radius`, and those at the ends of `edges[:, i]` are at most `kappa[i]` apart.
    Raises RunError unless the loss is within tolerance of the least.
    """
    _, nodes, _, dim = samples.shape
    # Nodes that must agree share one model, and a kappa that spans the ball never binds.
    members, owners = merged(nodes, edges[:, kappa == 0])
    binding = (owners[edges[0]] != owners[edges[1]]) & (kappa < 2 * radius)
    ends, bounds = edges[:, binding], np.concatenate([np.full(nodes, radius), kappa[binding]])
    rows = sparse.vstack([members, members[ends[0]] - members[ends[1]]], format="csr")  # each node's ball, then edges
    cones = Cones(rows, bounds, duals=np.zeros((len(bounds), dim)), stiffness=np.ones(len(bounds)))
    with _threads().limit(limits=1):  # the products are small, and the result must not depend on the cores
        x = _solve(_Loss(samples, members), cones, clusters_of(members.shape[1], owners[ends]), radius)
    return (x * (radius / norms(x).clip(radius))[:, None])[owners]


class _Hessian:
    """The loss's curvature at `x`, summed from tiles. It only steers, so float32 will do."""

    def __init__(self, x: Floats, members: sparse.csr_array, count: int) -> None:
        self.x, self._members, self._sums, self._count = x, members, members.T, count
        nodes, dim = members.shape[0], x.shape[1]
        self._tall = count > dim  # otherwise the weighted samples are smaller than their Gram matrix
        self._kept, self._traces = np.zeros((nodes, min(count, dim), dim), np.float32), np.zeros(nodes)

    def add(self, nodes: slice, block: Floats, margins: Floats) -> None:
        weighted = block.astype(np.float32)
        weighted *= (0.5 / self._count**0.5 / np.cosh(margins.clip(-40, 40) / 2)).astype(np.float32)
        self._kept[nodes] += weighted.mT @ weighted if self._tall else weighted
        self._traces[nodes] += norms(weighted.reshape(len(block), -1)) ** 2

    @cached_property
    def curvatures(self) -> Floats:
        """Each model's mean."""
        return self._sums @ self._traces / self.x.shape[1]

    def times(self, step: Vectors) -> Vectors:
        bent = self._kept @ (self._members @ step)[..., None]
        ridge = 1e-6 * self.curvatures[:, None].astype(np.float32)  # outweighs the rounding
        return self._sums @ (bent if self._tall else self._kept.mT @ bent)[..., 0] + ridge * step


@dataclass(frozen=True)
class _Point:
    """The loss at `x`, as read from the samples or, if not `exact`, as the quadratic model predicts it."""

    x: Floats
    value: float
    gradient: Floats
    hessian: _Hessian
    exact: bool = True

    def predicted(self, step: Vectors) -> _Point:
        bent = self.hessian.times(step)
        value = self.value + float(np.vdot(self.gradient + bent / 2, step))
        return _Point(self.x + step, value, self.gradient + bent, self.hessian, exact=False)


class _Loss:
    """The loss as a function of the distinct models, which `members` hands to the nodes."""

    def __init__(self, samples: Samples, members: sparse.csr_array) -> None:
        rounds, self.nodes, batch, self.dim = samples.shape
        self._samples, self._count, self._members = samples, rounds * batch, members.astype(np.float32)
        self.scale = max(1, self.nodes / _TOLERANCE_NODES)

    def negligible(self, point: _Point) -> bool:
        """On separable data the loss and its curvature fade without end."""
        return point.value < self.scale * TOLERANCE / 2

    def after(self, point: _Point, step: Vectors) -> _Point:
        """Reads the samples only if the step leaves the reach of the Hessian, or if they are few."""
        x, hessian = point.x + step, point.hessian
        if norms(x - hessian.x).max() > _NEAR and not self.negligible(point):
            return self.read(x)
        return point.predicted(step) if self._count > self.dim else self.read(x, hessian)

    def read(self, x: Floats, known: _Hessian | None = None) -> _Point:
        """One pass over the samples."""
        value, gradients, models = 0.0, np.zeros((self.nodes, self.dim)), self._members @ x
        hessian = known or _Hessian(x, self._members, self._count)
        for rounds, nodes in tiles(self._samples):
            tile = self._samples[rounds, nodes].swapaxes(0, 1)
            block = np.ascontiguousarray(tile, np.float64).reshape(len(tile), -1, self.dim)
            margins = block @ models[nodes, :, None]
            losses = np.log1p(np.exp(-np.abs(margins))) - margins.clip(max=0)
            value += losses.sum()
            gradients[nodes] += (np.expm1(-losses).mT @ block)[:, 0]
            if not known:
                hessian.add(nodes, block, margins)
        return _Point(x, value / self._count, self._members.T @ gradients / self._count, hessian)


def _solve(loss: _Loss, cones: Cones, clusters: sparse.csr_array, radius: float) -> Floats:
    point = loss.read(np.zeros((clusters.shape[0], loss.dim)))
    stiffness, reach, last_change, proven = _STIFFNESS, np.inf, np.inf, np.inf
    for _ in range(_STEPS):
        cones = replace(cones, stiffness=stiffness * point.hessian.curvatures.mean() * _emphasis(cones.duals))
        before = cones.beyond(point.x)
        step, solved, beyond = _step(point, cones, clusters, before + reach > 0)
        reach, ceiling = 2 * np.abs(beyond - before).max(), (point.value + cones.penalty(before)) * (1 + 1e-12)
        after = loss.after(point, step)
        if after.value + cones.penalty(beyond) > ceiling:  # the model was poor, and so are its duals
            point = _shortened(loss, cones, point, step, ceiling) if point.exact else loss.read(point.x, point.hessian)
            continue

        duals = cones.forces(after.x)
        change = np.linalg.norm(duals - cones.duals) / cones.stiffness.max()
        point, cones = after, replace(cones, duals=duals)
        error = _error(loss, point, cones, radius)
        if not point.exact and error <= max(1, proven * _PREDICTED_FALL):
            point = loss.read(point.x, point.hessian)
            error = _error(loss, point, cones, radius)
        if point.exact:
            if error <= 1:
                return point.x
            proven = error

        if not solved or 0 < change < 1e-15 * np.linalg.norm(point.x):  # the descent lags, or only rounding is left
            stiffness /= 3
        elif change > 0.3 * last_change and (change > 0.1 * np.linalg.norm(step) or loss.negligible(point)):
            stiffness *= 3  # the duals settle slowly, and not because they follow the models
        last_change = change
    raise RunError(
        f"the optimum in hindsight was not found to within {loss.scale * TOLERANCE:g} in {_STEPS} steps; "
        f"a radius below {radius:g} or more rounds make it easier to find"
    )


def _emphasis(duals: Floats) -> Floats:
    """Each penalty's share of the stiffness. A node that barely pulls would crawl along a stiff constraint."""
    prices = norms(duals)
    return np.sqrt(prices / prices[prices > 0].mean()).clip(0.01, 1) if prices.any() else np.ones_like(prices)


def _step(point: _Point, cones: Cones, clusters: sparse.csr_array, near: Mask) -> tuple[Vectors, bool, Floats]:
    """`descend`, and how far beyond each bound it ends. Most edges of a dense graph are slack, and are left out."""
    seen = near | cones.duals.any(1)
    while True:
        step, solved = descend(point.x, point.gradient, point.hessian, cones.only(seen), clusters)
        beyond = cones.beyond(point.x + step)
        if not (beyond[~seen] > 0).any():
            return step, solved, beyond
        seen |= beyond > -beyond[~seen].max()


def _shortened(loss: _Loss, cones: Cones, point: _Point, step: Vectors, ceiling: float) -> _Point:
    for _ in range(_CUTS):
        step = step / 2
        after = loss.after(point, step)
        if after.value + cones.penalty(cones.beyond(after.x)) <= ceiling:
            break
    return after


def _error(loss: _Loss, point: _Point, cones: Cones, radius: float) -> float:
    """How far the loss may be from the least, or a constraint is broken, in units of their tolerances."""
    prices, edges = norms(cones.duals), slice(loss.nodes, None)
    pull = point.gradient + cones.rows[edges].T @ cones.duals[edges]
    # The loss lies above its tangent, whose Lagrangian has a closed minimum over the balls. It also lies above 0.
    gap = np.vdot(point.gradient, point.x) + radius * norms(pull).sum() + prices[edges] @ cones.bounds[edges]
    excess = (norms(cones.rows @ point.x) - cones.bounds).clip(0)
    error = min(gap, point.value) + 2 * prices @ excess
    return float(np.maximum(error / TOLERANCE, excess.max() / _EXCESS)) / loss.scale
