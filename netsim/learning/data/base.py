"""What every data kind provides: the `[data]` table."""

from collections.abc import Sequence
from dataclasses import dataclass

from netsim.core.arrays import Ids
from netsim.core.settings import Choice
from netsim.core.tensor import Tensor

Rows = Ids


class Data(Choice, family="data", default="digits"):
    """Where the nodes' samples come from."""


@dataclass(frozen=True, eq=False)
class Samples:
    """All rows of a data set, training and test alike, on one device. Never changed in place."""

    x: Tensor  # float32 [row, feature] or [row, channel, height, width]
    y: Tensor  # int64 [row]
    classes: int
    row_bytes: int  # the size of one raw row with its label, were it sent over the network


@dataclass(frozen=True, eq=False)
class Federation:
    """One repetition's division of the samples among nodes."""

    samples: Samples
    train: Sequence[Rows]  # by node, disjoint, each in random order
    test: Sequence[Rows]  # by node, disjoint, divided as the training rows are; together, all test rows
    names: Sequence[str] | None = None  # by node, where a column divides the rows: the values that the node holds
