"""Ways to divide rows among nodes. Rows come in random order, and each way gives every row's owner."""

import numpy as np

from netsim.learning.data.base import Rows


def dirichlet(labels: Rows, nodes: int, alpha: float, random: np.random.Generator) -> Rows:
    """Cuts each class by its own Dirichlet shares. Nothing is redrawn, so a node may get no rows."""
    owners = np.empty_like(labels)
    for members in collect(np.arange(len(labels)), labels, int(labels.max()) + 1):
        ends = random.dirichlet(np.full(nodes, alpha)).cumsum()
        owners[members] = ends[:-1].searchsorted((np.arange(len(members)) + 0.5) / len(members), "right")
    return owners


def shards(labels: Rows, nodes: int, per_node: int, random: np.random.Generator) -> Rows:
    """Sorts the rows by label, cuts them into equal shards and deals those at random."""
    count = min(nodes * per_node, len(labels))
    owners = np.empty_like(labels)
    dealt = random.permutation(count) % nodes
    owners[labels.argsort(kind="stable")] = dealt[np.arange(len(labels)) * count // len(labels)]
    return owners


def follow(labels: Rows, train_labels: Rows, train_owners: Rows) -> Rows:
    """Gives each node the share of each class that it has among the training rows."""
    held = np.bincount(train_labels, minlength=labels.max() + 1)
    quantiles = (ranks(labels) + 0.5) / np.bincount(labels)[labels]
    places = (held.cumsum() - held)[labels] + (quantiles * held[labels]).astype(np.int64)
    # A class with no training rows goes to an owner of the class beside it.
    return train_owners[np.lexsort((train_owners, train_labels))].take(places, mode="clip")


def pooled(sizes: Rows, nodes: int) -> Rows:
    """The owner of each group: runs of one or more consecutive groups, with nearly equal numbers of rows."""
    before = np.arange(1, nodes)
    cuts = (sizes.cumsum() - sizes / 2).searchsorted(before * sizes.sum() / nodes)
    cuts = before + np.maximum.accumulate(cuts - before).clip(0, len(sizes) - nodes)
    return cuts.searchsorted(np.arange(len(sizes)), "right")


def ranks(keys: Rows) -> Rows:
    """How many earlier rows have the same key."""
    counts, order = np.bincount(keys), keys.argsort(kind="stable")
    result = np.empty_like(keys)
    result[order] = np.arange(len(keys)) - (counts.cumsum() - counts)[keys[order]]
    return result


def collect(rows: Rows, owners: Rows, nodes: int) -> list[Rows]:
    """Each node's rows, in the order that they have in `rows`."""
    ordered = rows[owners.argsort(kind="stable")]
    ends = np.bincount(owners, minlength=nodes).cumsum().tolist()
    return [ordered[start:end] for start, end in zip([0, *ends], ends, strict=False)]
