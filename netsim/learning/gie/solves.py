"""Least squares through the Gram matrix on the smaller side, for stacks of problems, and what it costs a client."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from netsim.learning.device import linear

_FLOAT32_CONDITION = 1e5  # rounding then costs well under 1% of a solution, and Cholesky holds


class Factors(NamedTuple):
    """The matrices `left @ right`, kept apart because a weighted sum of them is a single product."""

    left: Tensor  # [job, output, rank]
    right: Tensor | None = None  # [job, rank, input]; without it, `left` is the matrices

    def each(self) -> Tensor:
        return self.left if self.right is None else _product(self.left, self.right)

    def summed(self, shares: Tensor) -> Tensor:
        if self.right is None:
            return torch.tensordot(shares, self.left, 1)
        left = self.left.transpose(0, 1).contiguous() * shares[:, None]
        return linear(left.flatten(1), self.right.flatten(0, 1).T)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two stacks, by the faster path where they hold one float32 matrix each."""
    if a.shape[:-2] == (1,) and a.dtype == torch.float32:
        return linear(a[0], b[0].T)[None]
    return a @ b


def ridge_fit(inputs: Tensor, targets: Tensor, ridge: float, count: int, shared: tuple[int, ...] = ()) -> Factors:
    """The W that minimises |inputs W^T - targets|^2 + penalty |W|^2, for each problem `[..., row, column]`.

    The penalty is `ridge` times the sum of the squared inputs over `count`, averaged over the axes `shared`.
    """
    rows, columns = inputs.shape[-2:]
    precise = torch.float32 if count / ridge <= _FLOAT32_CONDITION else torch.float64
    a, b = inputs.to(precise), targets.to(precise)
    gram = _product(a, a.mT) if rows <= columns else a.mT @ a
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    penalty = diagonal.mean((-1, *shared), keepdim=True) * (ridge * min(rows, columns) / count)
    diagonal += penalty.masked_fill_(penalty == 0, 1)  # inputs of zero give W = 0 under any penalty
    lower, failed = torch.linalg.cholesky_ex(gram)  # unlike cholesky, it does not wait for the GPU
    lower[..., 0, 0].masked_fill_(failed > 0, math.nan)  # so that a failure shows in the weights
    if rows > columns:
        return Factors(_divide((a.mT @ b).mT, lower).float())
    factors = Factors(_divide(b.mT, lower), a)
    # Under a small ridge, repeated samples get huge coefficients that must cancel before they are rounded.
    return factors if precise == torch.float32 else Factors(factors.each().float())


def _divide(rows: Tensor, lower: Tensor) -> Tensor:
    """`rows @ inverse(lower @ lower.mT)`. For many rows, a product is much faster than triangular solves."""
    size = lower.shape[-1]
    if rows.shape[-2] < size:
        # Twice as fast as cholesky_solve on a GPU.
        half = torch.linalg.solve_triangular(lower.mT, rows, upper=True, left=False)
        return torch.linalg.solve_triangular(lower, half, upper=False, left=False)
    identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
    root = torch.linalg.solve_triangular(lower, identity, upper=False, left=False)
    return _product(rows, _product(root.mT, root))


def exact_fit(inputs: Tensor, targets: Tensor) -> Tensor:
    """`(pinv(inputs) @ targets).mT`, which drops the singular values that torch drops in float32."""
    rows, columns = inputs.shape[-2:]
    a, b = inputs.double(), targets.double()
    gram = a @ a.mT if rows <= columns else a.mT @ a
    cutoff = max(rows, columns) * torch.finfo(torch.float32).eps
    finite = gram.isfinite().all((-2, -1), keepdim=True)  # pinv would raise, where a run should report divergence
    inverse = torch.linalg.pinv(gram.where(finite, 0), rtol=cutoff**2).where(finite, math.nan)
    return (b.mT @ inverse @ a if rows <= columns else b.mT @ a @ inverse).float()


def ridge_flops(rows: int, columns: int, outputs: int) -> float:
    """A symmetric Gram matrix, its Cholesky factor, two triangular solves and one product."""
    small, large = sorted((rows, columns))
    return small**2 * large + small**3 / 3 + 2 * small**2 * outputs + 2 * rows * columns * outputs


def exact_flops(rows: int, columns: int, outputs: int) -> float:
    """A thin singular value decomposition, the pseudoinverse from its factors, and one product."""
    small, large = sorted((rows, columns))
    return 6 * large * small**2 + 20 * small**3 + 2 * large * small**2 + 2 * rows * columns * outputs
