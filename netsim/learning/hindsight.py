"""The best fixed models in hindsight, against which regret is measured (equation 7 of the trust paper).

The method is an augmented Lagrangian in cone form. Each of its steps reads the samples for a quadratic model of the
loss, and L-BFGS then works on that model alone. It stops on a duality gap, which bounds the error.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from netsim.core.errors import RunError

Array = NDArray[Any]
Floats = NDArray[np.float64]
Map = Callable[[Floats], Floats]

TOLERANCE = 1e-5  # on the loss, summed over nodes and averaged over rounds
_EXCESS = 1e-6  # by which two models may be further apart than their kappa
_TOLERANCE_NODES = 50  # with more nodes both grow in proportion, as the regret does
_STEPS, _INNER_STEPS, _TRIALS, _MEMORY = 200, 500, 30, 6
_CHUNK, _KEPT = 2**17, 2**23  # sample values that are widened to float64 at once, and that may stay so
_STIFFNESS = 15  # of the penalty at first, in units of the loss's curvature


class Samples(Protocol):
    """An array, or something that gives `[:, some nodes]` of one that is too large to hold."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, index: tuple[slice, slice], /) -> Array: ...


def optimum(samples: Samples, edges: NDArray[np.int64], kappa: Floats, radius: float) -> Floats:
    """`[node, dim]`: the models with the least mean of softplus(-x . sample), summed over nodes.

    `samples` is `[round, node, batch, dim]`. No model is longer than `radius`, and those at the ends of
    `edges[:, i]` are at most `kappa[i]` apart. Raises RunError unless the loss is within tolerance of the least.
    """
    nodes = samples.shape[1]
    identity = sparse.eye_array(nodes, format="csr")
    # Nodes that must agree share one model, and a kappa that spans the ball never binds.
    tied = identity[edges[0, kappa == 0]].T @ identity[edges[1, kappa == 0]]
    count, owners = connected_components(tied, directed=False)
    binding = (owners[edges[0]] != owners[edges[1]]) & (kappa < 2 * radius)
    members, ends = identity[owners][:, :count], edges[:, binding]
    cones = _Cones(
        rows=sparse.vstack([members, members[ends[0]] - members[ends[1]]], format="csr"),
        bounds=np.concatenate([np.full(nodes, radius), kappa[binding]]),
        shifts=np.zeros((nodes + binding.sum(), samples.shape[3])),
    )
    with threadpool_limits(1):  # the products are small, and the result must not depend on the cores
        x = _solve(_Loss(samples, members), cones, np.zeros((count, samples.shape[3])), radius)
    return (x * (radius / _norms(x).clip(radius))[:, None])[owners]


class _Loss:
    """The loss as a function of the distinct models, which `members` hands to the nodes."""

    def __init__(self, samples: Samples, members: sparse.csr_array) -> None:
        rounds, self.nodes, batch, self.dim = samples.shape
        self.count, self.members, self.sums = rounds * batch, members, members.T
        self.samples = samples
        if self.nodes * self.count * self.dim <= _KEPT:
            self.samples = self._widened(slice(0, self.nodes)).swapaxes(0, 1)

    def at(self, x: Floats) -> tuple[float, Floats]:
        """The value and the gradient."""
        value, gradients = 0.0, np.empty((self.nodes, self.dim))
        for part, block, margins in self._blocks(x):
            losses = np.log1p(np.exp(-np.abs(margins))) - margins.clip(max=0)
            value += losses.sum()
            gradients[part] = (np.expm1(-losses).mT @ block)[:, 0]
        return value / self.count, self.sums @ gradients / self.count

    def hessian(self, x: Floats) -> tuple[Map, Floats]:
        """The product with the Hessian, and each model's mean curvature. They only steer, so float32 will do."""
        tall = self.count > self.dim  # otherwise the weighted samples are smaller than their Gram matrix
        kept = np.empty((self.nodes, min(self.count, self.dim), self.dim), np.float32)
        curvatures = np.empty(self.nodes)
        for part, block, margins in self._blocks(x):
            weighted = block.astype(np.float32)
            weighted *= (0.5 / self.count**0.5 / np.cosh(margins.clip(-40, 40) / 2)).astype(np.float32)
            kept[part] = weighted.mT @ weighted if tall else weighted
            curvatures[part] = _norms(weighted.reshape(len(block), -1)) ** 2 / self.dim
        curvatures = self.sums @ curvatures
        ridge = 1e-6 * curvatures[:, None]  # outweighs the rounding

        def times(step: Floats) -> Floats:
            product = kept @ (self.members @ step).astype(np.float32)[..., None]
            return self.sums @ (product if tall else kept.mT @ product)[..., 0] + ridge * step

        return times, curvatures

    def _blocks(self, x: Floats) -> Iterator[tuple[slice, Floats, Floats]]:
        """A few nodes at a time, with their samples `[node, sample, dim]` and margins `[node, sample, 1]`."""
        models, step = self.members @ x, max(1, _CHUNK // (self.count * self.dim))
        for start in range(0, self.nodes, step):
            part = slice(start, start + step)
            block = self._widened(part).reshape(-1, self.count, self.dim)
            yield part, block, block @ models[part, :, None]

    def _widened(self, part: slice) -> Floats:
        return np.ascontiguousarray(self.samples[:, part].swapaxes(0, 1), np.float64)


@dataclass
class _Cones:
    """The constraints |rows[i] @ x| <= bounds[i]: each node's ball, then the edges."""

    rows: sparse.csr_array
    bounds: Floats
    shifts: Floats  # the duals over the stiffness
    stiffness: float = _STIFFNESS

    def overshoot(self, x: Floats) -> tuple[Floats, Floats]:
        """The part of each shifted constraint that lies beyond its bound, and how far (negative inside)."""
        spans = self.rows @ x
        spans += self.shifts
        lengths = _norms(spans)
        spans *= (1 - self.bounds / lengths.clip(self.bounds))[:, None]
        return spans, lengths - self.bounds

    def penalty(self, beyond: Floats) -> float:
        return self.stiffness * np.square(beyond.clip(0)).sum() / 2

    def stiffen(self, factor: float) -> None:
        self.stiffness *= factor
        self.shifts /= factor

    def only(self, chosen: NDArray[np.bool_]) -> _Cones:
        return _Cones(self.rows[chosen], self.bounds[chosen], self.shifts[chosen], self.stiffness)


def _solve(loss: _Loss, cones: _Cones, x: Floats, radius: float) -> Floats:
    value, gradient = loss.at(x)
    anchor, level, reach, last_change = x + np.inf, 1.0, np.inf, np.inf
    scale = max(1, loss.nodes / _TOLERANCE_NODES)
    for _ in range(_STEPS):
        negligible = value < scale * TOLERANCE / 2  # on separable data the loss and its curvature fade without end
        if _norms(x - anchor).max() > 0.05 and not negligible:
            anchor, (hessian, curvatures) = x, loss.hessian(x)
            cones.stiffen(curvatures.mean() / level)
            level = curvatures.mean()

        # On a dense graph most edges are slack, so the model sees only those that the step may reach.
        beyond = cones.overshoot(x)[1]
        seen = (beyond + reach > 0) | (_norms(cones.shifts) > 0)
        while True:
            step, solved = _model_step(x, gradient, hessian, curvatures, cones.only(seen))
            shifts, after = cones.overshoot(x + step)
            if (after[~seen] <= 0).all():
                break
            seen |= after + reach > 0

        ceiling = (value + cones.penalty(beyond)) * (1 + 1e-12)
        value, gradient = loss.at(x + step)
        cuts = 0
        while value + cones.penalty(after) > ceiling and cuts < _TRIALS:
            step, cuts = step / 2, cuts + 1
            (value, gradient), after = loss.at(x + step), cones.overshoot(x + step)[1]
        x, reach = x + step, 2 * np.abs(after - beyond).max()
        if cuts:  # the model was poor, and so are its duals
            continue

        change, cones.shifts = float(np.linalg.norm(shifts - cones.shifts)), shifts
        error, excess = _errors(x, value, gradient, cones, radius, loss.nodes)
        if error <= scale * TOLERANCE and excess <= scale * _EXCESS:
            return x
        # Soften when L-BFGS cannot keep up. Stiffen when the duals settle slowly, unless they only follow the models.
        if not solved:
            cones.stiffen(1 / 3)
        elif change > 0.3 * last_change and (change > 0.1 * np.linalg.norm(step) or negligible):
            cones.stiffen(3)
        last_change = change
    raise RunError(
        f"the optimum in hindsight was not found to within {scale * TOLERANCE:g} in {_STEPS} steps; "
        f"a radius below {radius:g} or more rounds make it easier to find"
    )


def _errors(x: Floats, value: float, gradient: Floats, cones: _Cones, radius: float, nodes: int) -> tuple[float, float]:
    """How far the loss may be from the least, and how far x breaks a constraint."""
    prices = cones.stiffness * _norms(cones.shifts)
    pull = gradient + cones.stiffness * (cones.rows[nodes:].T @ cones.shifts[nodes:])
    # The loss lies above its tangent, whose Lagrangian has a closed minimum over the balls. It also lies above 0.
    gap = np.vdot(gradient, x) + radius * _norms(pull).sum() + prices[nodes:] @ cones.bounds[nodes:]
    excess = (_norms(cones.rows @ x) - cones.bounds).clip(0)
    return min(gap, value) + 2 * prices @ excess, excess.max()


def _model_step(x: Floats, gradient: Floats, hessian: Map, curvatures: Floats, cones: _Cones) -> tuple[Floats, bool]:
    """The step that about minimises the quadratic model plus the penalty, and whether L-BFGS had steps enough."""
    forces = cones.stiffness * cones.rows.T
    beyond = cones.overshoot(x)[1].clip(0)
    bends = beyond / (beyond + cones.bounds) + (beyond > 0) / x.shape[1]
    scale = 1 / (curvatures + abs(forces) @ bends)[:, None]
    left = gradient + forces @ cones.shifts  # what the last step left undone, which this one must halve
    return _descend(
        lambda step: gradient + hessian(step) + forces @ cones.overshoot(x + step)[0],
        np.zeros_like(x),
        scale,
        goal=float(np.linalg.norm(left)) / 2,
    )


def _descend(slope: Map, x: Floats, scale: Floats, goal: float) -> tuple[Floats, bool]:
    """L-BFGS on a convex function, until the gradient has shrunk tenfold and, within reason, to the length `goal`.

    SciPy's takes no preconditioner (`scale`), and compares values, which stop differing before the gap closes.
    """
    gradient, size = slope(x), 1.0
    goal = np.clip(goal, *np.linalg.norm(gradient) * np.array([1e-5, 0.1]))
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=_MEMORY)
    for _ in range(_INNER_STEPS):
        if np.linalg.norm(gradient) <= goal:
            return x, True
        step, shares = -gradient, []
        for moved, change, product in reversed(history):
            shares.append(np.vdot(moved, step) / product)
            step -= shares[-1] * change
        step *= size * scale
        for moved, change, product in history:
            step += (shares.pop() - np.vdot(change, step) / product) * moved
        if not (found := _search(slope, x, gradient, step)):
            return x, True
        step, change = found
        product = float(np.vdot(change, step))
        history.append((step, change, product))
        x, gradient, size = x + step, gradient + change, product / np.vdot(change, scale * change)
    return x, False


def _search(slope: Map, x: Floats, gradient: Floats, direction: Floats) -> tuple[Floats, Floats] | None:
    """A step along `direction` that flattens the slope, and the gradient's change. None if only rounding is left."""
    fall, short, length, long = -np.vdot(gradient, direction), 0.0, 1.0, np.inf
    for _ in range(_TRIALS if fall > 0 else 0):
        step = length * direction
        change = slope(x + step) - gradient
        progress = float(np.vdot(change, direction) / fall)  # 1 at the minimum
        if progress < 0.1:
            short, length = length, min(4 * length, (length + long) / 2)
        elif progress > 1.7:
            long, length = length, short + (length - short) / min(progress, 4)
        else:
            return step, change
    return None


def _norms(vectors: Array) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))
