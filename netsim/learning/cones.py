"""Constraints |rows[i] @ x| <= bounds[i] as an augmented Lagrangian, and its least point beside a quadratic loss."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from netsim.core.arrays import Array, Floats, Ids, Mask, Vectors

_STEPS, _TRIALS = 300, 30


class Hessian(Protocol):
    @property
    def curvatures(self) -> Floats: ...
    def times(self, step: Vectors) -> Vectors: ...


@dataclass(frozen=True)
class Cones:
    rows: sparse.csr_array
    bounds: Floats
    duals: Floats
    stiffness: Floats  # of each one's penalty

    def spans(self, x: Floats) -> Floats:
        """Each constraint's vector, shifted by its dual."""
        spans = self.rows @ x
        spans += self.duals / self.stiffness[:, None]
        return spans

    def beyond(self, x: Floats) -> Floats:
        """How far each span passes its bound; negative inside."""
        return norms(self.spans(x)) - self.bounds

    def shares(self, squares: Floats) -> Floats:
        """The share of each span that passes its bound, from its squared length."""
        return 1 - self.bounds / np.sqrt(squares.clip(0)).clip(self.bounds)

    def forces(self, x: Floats) -> Floats:
        """The penalty's gradient in each span, which is also the next dual."""
        spans = self.spans(x)
        return spans * (self.stiffness * self.shares(np.vecdot(spans, spans)))[:, None]

    def penalty(self, beyond: Floats) -> float:
        return self.stiffness @ np.square(beyond.clip(0)) / 2

    def only(self, chosen: Mask) -> Cones:
        if chosen.all():
            return self
        return Cones(self.rows[chosen], self.bounds[chosen], self.duals[chosen], self.stiffness[chosen])


def clusters_of(count: int, ends: Ids) -> sparse.csr_array:
    """`[model, cluster]`: each model alone, then ever larger groups of neighbours, up to the graph's components."""
    levels, pairs = [sparse.eye_array(count, format="csr")], np.random.default_rng(0).permutation(ends.T)
    while len(pairs):
        chosen = pairs[np.unique(pairs, return_index=True)[1] // 2]  # one edge of each cluster
        members, owners = merged(levels[-1].shape[1], chosen.T)
        levels.append(levels[-1] @ members)
        pairs = owners[pairs]
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return sparse.hstack(levels, format="csr", dtype=np.float32)


def merged(count: int, ends: Ids) -> tuple[sparse.csr_array, Ids]:
    """The components of a graph, as `[node, component]` and as each node's component."""
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (count, count))
    components, owners = connected_components(graph, directed=False)
    return sparse.eye_array(components, format="csr")[owners], owners


def descend(
    x: Floats, gradient: Floats, hessian: Hessian, cones: Cones, clusters: sparse.csr_array
) -> tuple[Vectors, bool]:
    """The step that about minimises the loss plus the penalty, and whether it was found in time.

    Nonlinear conjugate gradients. They carry only the changes of the slope, so float32 limits a step's accuracy and not
    that of x. SciPy's take no preconditioner, and compare values, which stop differing long before the end.
    """
    wide, columns = cones.spans(x), cones.rows.T
    spans, squares = wide.astype(np.float32), np.vecdot(wide, wide)
    slope = (gradient + columns @ cones.forces(x)).astype(np.float32)
    undone = np.linalg.norm(gradient + columns @ cones.duals)  # by the last step, which this one must halve
    goal = np.clip(undone / 2, *np.linalg.norm(slope) * np.array([1e-4, 0.1]))

    rows, pulls = cones.rows.astype(np.float32), _scaled(columns, cones.stiffness)
    shares = cones.shares(squares)
    # Taut edges make their models move as one, so each cluster has a step size, from what resists it as a whole.
    bends = shares + (1 + (shares > 0)) / x.shape[1]
    gather = clusters.T
    resistance = gather @ hessian.curvatures + abs(gather @ columns) @ (cones.stiffness * bends)
    sizes = np.where(np.arange(len(resistance)) < len(x), 1, 0.5) / resistance
    scatter = _scaled(clusters, sizes)

    step, direction, last_slope, last_product = np.zeros_like(slope), np.zeros_like(slope), slope, np.inf
    for _ in range(_STEPS):
        if np.linalg.norm(slope) <= goal:
            return step, True
        scaled = scatter @ (gather @ slope)
        product = np.vdot(scaled, slope)
        direction *= max(0, (product - np.vdot(scaled, last_slope)) / last_product)
        direction -= scaled
        if not (fall := -float(np.vdot(slope, direction))) > 0:  # only rounding is left
            return step, True
        moves, bent = rows @ direction, hessian.times(direction)
        length, squares = _search(cones, squares, spans, moves, fall, float(np.vdot(bent, direction)))
        last_shares, shares = shares, cones.shares(squares)
        moves *= length
        spans += moves
        moves *= last_shares.astype(np.float32)[:, None]
        moves += (shares - last_shares).astype(np.float32)[:, None] * spans
        last_slope, last_product, slope = slope, product, slope + length * bent + pulls @ moves
        step += length * direction
    return step, False


def _scaled(matrix: sparse.sparray, factors: Floats) -> sparse.csr_array:
    """Each column times its factor, in float32. On a small graph SciPy's own product costs more than the descent."""
    matrix = matrix.tocsr()
    values = (matrix.data * factors[matrix.indices]).astype(np.float32)
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _search(
    cones: Cones, squares: Floats, spans: Vectors, moves: Vectors, fall: float, curvature: float
) -> tuple[float, Floats]:
    """The length of `moves` that flattens the slope `-fall`, by Newton's method, and the spans' squares there."""
    along, far = np.vecdot(spans, moves).astype(float), np.vecdot(moves, moves).astype(float)
    first = shares = cones.shares(squares)
    length, short, long, slope, reached = 0.0, 0.0, np.inf, -fall, squares
    for _ in range(_TRIALS):
        radial = np.divide((1 - shares) * (along + length * far) ** 2, reached, np.zeros_like(far), where=shares > 0)
        length -= slope / (curvature + cones.stiffness @ (shares * far + radial))
        if not short < length < long:
            length = (short + long) / 2
        reached = squares + length * (2 * along + length * far)
        shares = cones.shares(reached)
        slope = length * curvature + cones.stiffness @ ((shares - first) * along + length * shares * far) - fall
        if abs(slope) < 0.03 * fall:
            break
        short, long = (length, long) if slope < 0 else (short, length)
    return float(length), reached


def norms(vectors: Array) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))
