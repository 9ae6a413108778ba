"""Accuracy, cross-entropy and AUC of many models on many groups of rows at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import torch

from netsim.core.arrays import Floats

_CHUNK = 2**18  # logits scored at once, so that the sort stays in the cache


class Scores(NamedTuple):
    """NaN marks a score that does not exist: any of an empty group, and the AUC of a group with one class."""

    accuracy: Floats
    loss: Floats
    auc: Floats  # the mean of one class against the rest, over the classes present; a tie counts half


def score(logits: torch.Tensor, labels: torch.Tensor) -> Scores:
    """Scores [model] from logits [model, row, class] and labels [row]."""
    return Scores(*(values[:, 0] for values in score_groups(logits, labels, [len(labels)])))


def score_groups(logits: torch.Tensor, labels: torch.Tensor, sizes: Sequence[int] | NDArray[np.int64]) -> Scores:
    """Scores [model, group], where the groups are consecutive runs of `sizes` rows.

    A row whose logits give no probabilities (NaN, or infinity) is wrong, and makes its group's loss and AUC NaN.
    """
    _, rows, classes = logits.shape
    counts = np.asarray(sizes, np.int64)
    if not counts.sum() == len(labels) == rows:
        raise ValueError(f"{rows} rows of logits, {len(labels)} labels and {counts.sum()} rows in groups")
    truth = labels.cpu().numpy()
    step = max(1, _CHUNK // (max(rows, len(counts), 1) * classes))
    with np.errstate(invalid="ignore", divide="ignore"):
        chunks = [_score_chunk(chunk, truth, counts) for chunk in logits.detach().split(step)]
    return Scores(*(np.concatenate(values) for values in zip(*chunks, strict=True)))


def _score_chunk(logits: torch.Tensor, labels: NDArray[np.int64], sizes: NDArray[np.int64]) -> Scores:
    models, rows, _ = logits.shape
    groups = np.repeat(np.arange(len(sizes)), sizes)
    slots = (np.arange(models)[:, None] * len(sizes) + groups).ravel()

    def mean(values: NDArray[np.generic]) -> Floats:
        totals = np.bincount(slots, values.ravel().astype(np.float64), models * len(sizes))
        return totals.reshape(models, len(sizes)) / sizes

    # In float32 every confident prediction would tie at a probability of 1.
    by_class = logits.mT.to(torch.float64, memory_format=torch.contiguous_format)
    surprise = by_class.log_softmax(1).abs_().float().cpu().numpy()
    losses = surprise[:, labels, np.arange(rows)]
    correct = (logits.argmax(2).cpu().numpy() == labels) & ~np.isnan(losses)
    loss = mean(losses)
    return Scores(mean(correct), loss, np.where(np.isnan(loss), np.nan, _auc(surprise, labels, groups, sizes)))


def _auc(
    surprise: NDArray[np.float32], labels: NDArray[np.int64], groups: NDArray[np.int64], sizes: NDArray[np.int64]
) -> Floats:
    """The Mann-Whitney statistic, from minus the log probabilities [model, class, row]."""
    models, classes, rows = surprise.shape
    shape = (models, classes, len(sizes))
    # Floats without a sign order as their bits do, so one integer sort ranks every model, class and group.
    columns = np.arange(models * classes).reshape(models, classes, 1)
    keys = (columns * len(sizes) << 32) + (groups << 32)
    keys += surprise.view(np.uint32)
    members = np.sort(keys[:, labels, np.arange(rows)], axis=None)
    keys.sort()
    ranks = (keys.ravel().searchsorted(members, "left") + keys.ravel().searchsorted(members, "right") - 1) / 2
    rank_sums = np.bincount(members >> 32, ranks, np.prod(shape)).reshape(shape)

    inside = np.bincount(labels * len(sizes) + groups, minlength=classes * len(sizes)).reshape(shape[1:])
    first_ranks = columns * rows + (sizes.cumsum() - sizes)
    misordered = rank_sums - inside * (first_ranks + (inside - 1) / 2)
    pairs = inside * (sizes - inside)
    return 1 - (misordered / np.maximum(pairs, 1)).sum(axis=1) / (pairs > 0).sum(axis=0)
