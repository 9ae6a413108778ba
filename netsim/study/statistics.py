"""Means over repetitions, with their 95% intervals."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy from scipy.special import stdtrit


def half_width(deviation: Any, count: Any) -> Any:
    """Of Student's 95% interval for a mean, from the sample deviation; NaN for fewer than two values."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return stdtrit(count - 1, 0.975) * deviation / np.sqrt(count)


def estimates(metrics: Mapping[str, np.ndarray]) -> dict[str, dict[str, Any]]:
    """By metric: `mean` and `ci95` over the `n` repetitions in which it exists, and None where they do not."""
    values = np.array(list(metrics.values()))
    exists = ~np.isnan(values)
    count = exists.sum(1)
    with np.errstate(all="ignore"):
        first = np.nan_to_num(np.fmax.reduce(values, 1))  # about which equal values average to themselves exactly
        mean = first + np.sum(values - first[:, None], 1, where=exists) / count
        deviation = np.sqrt(np.sum((values - mean[:, None]) ** 2, 1, where=exists) / (count - 1))
    width = half_width(deviation, count) if values.shape[1] > 1 else deviation * np.nan
    rows = zip(metrics, mean.tolist(), width.tolist(), count.tolist(), strict=True)
    return {name: {"mean": _finite(middle), "ci95": _finite(half), "n": n} for name, middle, half, n in rows}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
