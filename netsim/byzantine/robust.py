"""Aggregation rules, `[input, value]` to `[value]`, and the stages before them, `[input, value]` to the same.

Each leaves its input unchanged and ignores rows that are not finite as float32. `byzantine` is how many inputs
may be hostile. If it is None or too large for the inputs, the largest bound that holds takes its place.
"""

import numpy as np
lazy import torch

from netsim.byzantine.geometry import finite, gram, middle_mean, norms, squared_distances
from netsim.core import draws

MAJORITY, KRUM = 1, 3  # a bound f holds for at least 2 f + this many inputs

_WEISZFELD_STEPS = 500


def bound(inputs: int, byzantine: int | None, spare: int = MAJORITY) -> int:
    largest = max(0, (inputs - spare) // 2)
    return largest if byzantine is None else max(0, min(byzantine, largest))


def mean(vectors: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    vectors, weights = finite(vectors, weights)
    return weights @ vectors


def median(vectors: torch.Tensor) -> torch.Tensor:
    """Each coordinate's middle value, or the mean of its middle two."""
    return trimmed_mean(vectors)


def trimmed_mean(vectors: torch.Tensor, byzantine: int | None = None) -> torch.Tensor:
    """Each coordinate's mean without its f lowest and f highest values."""
    vectors, _ = finite(vectors)
    return middle_mean(vectors, bound(len(vectors), byzantine))


def krum(vectors: torch.Tensor, byzantine: int | None = None) -> torch.Tensor:
    """The input with the least sum of squared distances to its n - f - 2 nearest others."""
    return multi_krum(vectors, byzantine, keep=1)


def multi_krum(vectors: torch.Tensor, byzantine: int | None = None, keep: int | None = None) -> torch.Tensor:
    """The mean of the `keep` inputs with the best Krum scores: at most n - f, which is the default."""
    vectors, _ = finite(vectors)
    honest = len(vectors) - bound(len(vectors), byzantine, KRUM)
    keep = min(keep or honest, honest)
    scores = np.sort(squared_distances(gram(vectors)))[:, 1 : honest - 1].sum(1)
    order = np.argsort(scores)
    if keep < len(order) and scores[order[keep - 1]] == scores[order[keep]]:  # the shorter wins, never the lower id
        order = np.lexsort((norms(vectors).numpy(force=True), scores))
    if keep == 1:
        return vectors[order[0]].clone()
    return vectors.new_tensor(np.bincount(order[:keep], minlength=len(order)) / keep) @ vectors


def geometric_median(vectors: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """The point with the least weighted sum of distances to the inputs, by smoothed Weiszfeld steps.

    Each step is a mixture of the inputs, so it needs only their inner products, whatever their length.
    """
    vectors, weights = finite(vectors, weights)
    products, given = gram(vectors), weights.numpy(force=True)
    squares, mixture = products.diagonal(), np.zeros(len(vectors))
    smoothing = 1e-14 * np.sort(squares)[(len(squares) - 1) // 2] + 1e-200
    for _ in range(_WEISZFELD_STEPS):
        along = products @ mixture
        pulls = given / np.sqrt(np.maximum(squares - 2 * along + mixture @ along, smoothing))
        before, mixture = mixture, pulls / pulls.sum()
        if (abs(mixture - before) <= 1e-7 * mixture).all():
            break
    return vectors.new_tensor(mixture) @ vectors


def centered_clipping(vectors: torch.Tensor, radius: float = 1.0, iterations: int = 3) -> torch.Tensor:
    """From zero, moves a centre by the mean of its differences to the inputs, each clipped to `radius`."""
    vectors, _ = finite(vectors)
    centre = vectors.new_zeros(vectors.shape[1])
    for _ in range(iterations):
        shares = _shrinkage(norms(vectors, centre), radius).to(vectors.dtype) / len(vectors)
        centre = (1 - shares.sum()) * centre + shares @ vectors
    return centre


def clipped(vectors: torch.Tensor, norm: float) -> torch.Tensor:
    """Each input scaled down to at most `norm`."""
    vectors, _ = finite(vectors)
    return vectors * _shrinkage(norms(vectors), norm).to(vectors.dtype)[:, None]


def bucketed(vectors: torch.Tensor, size: int, key: int) -> torch.Tensor:
    """The means of runs of `size` inputs, the last maybe shorter, after the shuffle that `key` addresses."""
    vectors, _ = finite(vectors)
    count, device = len(vectors), vectors.device
    order = torch.as_tensor(draws.generator(key).permutation(count), device=device)
    buckets = np.arange(count) // size
    shares = vectors.new_tensor(1 / np.bincount(buckets)[buckets])
    starts = torch.arange(0, count, size, device=device)
    return torch.nn.functional.embedding_bag(order, vectors, starts, mode="sum", per_sample_weights=shares)


def mixed(vectors: torch.Tensor, byzantine: int | None = None) -> torch.Tensor:
    """Nearest-neighbour mixing: each input becomes the mean of the n - f nearest, itself included."""
    vectors, _ = finite(vectors)
    honest = len(vectors) - bound(len(vectors), byzantine)
    ranks = squared_distances(gram(vectors)).argsort().argsort()
    return vectors.new_tensor((ranks < honest) / honest) @ vectors


def _shrinkage(lengths: torch.Tensor, limit: float) -> torch.Tensor:
    return limit / lengths.clamp(min=limit)
