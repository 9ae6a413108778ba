"""Norms, inner products and order statistics of `[input, value]`, safe on huge and on nearly equal vectors.

The work goes over runs of columns, so temporaries stay in the cache and are a small part of the inputs.
"""

import numpy as np
lazy import torch

from netsim.core.arrays import Floats

_CHUNK = 2**17  # values that stay in a core's cache
_RESOLVED = 0.01  # squared distances above this share of the squared norms keep four digits in float32


def finite(vectors: torch.Tensor, weights: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that are finite as float32, and their weights scaled to add up to 1. With none, a row of zeros."""
    weights = vectors.new_ones(len(vectors)) if weights is None else weights.to(vectors)
    if vectors.dtype != torch.float32 or not vectors.sum().isfinite():
        kept = torch.maximum(vectors.amax(1), -vectors.amin(1)).float().isfinite()
        if not kept.all():
            vectors, weights = vectors[kept], weights[kept]
    if not len(vectors):
        return vectors.new_zeros(1, vectors.shape[1]), vectors.new_ones(1)
    weights = weights + (weights.sum() == 0)
    return vectors, weights / weights.sum()


def norms(vectors: torch.Tensor, centre: torch.Tensor | None = None) -> torch.Tensor:
    """`[input]` in float64: each row's distance from `centre`, or from zero."""

    def in_precision(dtype: torch.dtype) -> torch.Tensor:
        lengths = []
        for run in _runs(vectors):
            part = vectors[:, run].to(dtype)
            lengths.append((part if centre is None else part - centre[run]).norm(dim=1))
        return torch.stack(lengths).double().norm(dim=0)

    quick = in_precision(vectors.dtype)
    return quick if quick.isfinite().all() else in_precision(torch.float64)


def middle_mean(vectors: torch.Tensor, trim: int) -> torch.Tensor:
    """`[value]`: the mean of each column without its `trim` lowest and `trim` highest values."""
    kept = len(vectors) - 2 * trim
    shares, means = vectors.new_full((kept,), 1 / kept), []  # scaling before adding cannot overflow
    for run in _runs(vectors):
        columns = vectors[:, run].detach().T.clone(memory_format=torch.contiguous_format)
        if columns.is_cpu:
            columns.numpy().sort()  # in vector registers, many times faster than torch
        else:
            columns = columns.sort().values
        means.append(columns[:, trim : trim + kept] @ shares)
    return torch.cat(means)


def gram(vectors: torch.Tensor) -> Floats:
    """`[input, input]`: inner products about some centre, from which distances can be taken accurately."""
    if vectors.is_cpu:  # a GPU may multiply float32 with fewer bits
        products = _products(vectors)
        if np.isfinite(products).all():
            typical = np.sort(squared_distances(products))[:, (len(vectors) - 1) // 2]
            if (typical > _RESOLVED * products.diagonal() + 1e-25).all():
                return products
    centre = middle_mean(vectors, (len(vectors) - 1) // 2).double()
    total = centre.new_zeros(len(vectors), len(vectors))
    for run in _runs(vectors):
        part = vectors[:, run].to(torch.float64, copy=True).sub_(centre[run])
        total.addmm_(part, part.T)
    return total.numpy(force=True)


def squared_distances(products: Floats) -> Floats:
    squares = products.diagonal()
    return np.maximum((squares[:, None] + squares) - (products + products.T), 0)


def _products(vectors: torch.Tensor) -> Floats:
    """About zero in the inputs' precision. Short sums added up in float64 keep the error near one rounding."""
    count, size = vectors.shape
    width = max(1024, 16 * count)
    whole, rest = vectors.tensor_split([size - size % width], 1)
    blocks = whole.view(count, size // width, width).transpose(0, 1)
    return ((blocks @ blocks.mT).sum(0, dtype=torch.float64) + rest @ rest.T).numpy(force=True)


def _runs(vectors: torch.Tensor) -> list[slice]:
    count, size = vectors.shape
    width = max(64, _CHUNK // count, 0 if vectors.is_cpu else size // 16)
    return [slice(first, first + width) for first in range(0, size, width)]
