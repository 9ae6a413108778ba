"""A data set's rows in one checked form, whichever kind they came from."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
lazy import torch

from netsim.core.arrays import Array
from netsim.core.tensor import Device, Tensor
from netsim.learning.data.base import Rows, Samples

MAX_VALUES = 10**9
MAX_CLASSES = 10_000


class Loaded(NamedTuple):
    """What `Dataset.load` returns. Without `x_test` and `y_test`, each repetition holds out its own test rows."""

    x: Array  # [row, feature], or images with their channels first, last or absent
    y: Array  # whole numbers or text; the classes are the distinct values, in order
    x_test: Array | None = None
    y_test: Array | None = None
    groups: Array | None = None  # each row's value for the column partition
    groups_test: Array | None = None
    classes: int | None = None  # if given, the labels are class numbers as they stand
    white: int = 255  # uint8 values are pixels, and this one becomes 1


@dataclass(frozen=True, eq=False)
class Pool:
    """All rows, with the data's own test rows last."""

    x: Array
    y: Rows
    classes: int
    own_tests: int
    groups: Rows | None  # indices into `group_values`
    group_values: Array
    white: int
    _placed: dict[Device, Samples] = field(default_factory=dict)

    @classmethod
    def check(cls, loaded: Loaded) -> Pool:
        """Raises ValueError for arrays that make no data set."""
        parts = {name: np.asarray(part) for name, part in loaded._asdict().items() if part is not None}
        if "x_test" not in parts and {"y_test", "groups_test"} & set(parts):
            raise ValueError("x_test is missing")
        splits = ("", "_test") if "x_test" in parts else ("",)
        if sum(parts["x" + split].size for split in splits) > MAX_VALUES:
            raise ValueError(f"over the limit of {MAX_VALUES:,} values")
        xs = [_features("x" + split, parts["x" + split]) for split in splits]
        if xs[0].shape[1:] != xs[-1].shape[1:] or (xs[0].dtype == np.uint8) != (xs[-1].dtype == np.uint8):
            raise ValueError(
                "training rows are {}, but test rows are {}".format(*(f"{x.dtype} {x.shape[1:]}" for x in xs))
            )

        def joined(name: str) -> Array:
            columns = [_column(name + split, parts, len(x)) for split, x in zip(splits, xs, strict=True)]
            if len({column.dtype.kind == "U" for column in columns}) > 1:
                raise ValueError(f"{name} and {name}_test must both be numbers or both be text")
            return np.concatenate(columns)

        y, classes = _classes(joined("y"), loaded.classes)
        values, groups = np.unique(joined("groups"), return_inverse=True) if "groups" in parts else (np.empty(0), None)
        x = np.ascontiguousarray(np.concatenate(xs))
        return cls(x, y, classes, len(y) - len(xs[0]), groups, values, loaded.white)

    def samples(self, device: Device) -> Samples:
        """The rows with pixels in [0, 1]. Every call for one device gives the same object."""
        if device not in self._placed:
            x = torch.from_numpy(self.x).to(device).float()
            self._placed[device] = self._place(x.div_(self.white) if self.x.dtype == np.uint8 else x, device)
        return self._placed[device]

    def standardised(self, train: Rows, device: Device) -> Samples:
        """The rows, scaled so that each feature has mean 0 and deviation 1 over the `train` rows."""
        seen = self.x[np.sort(train)].astype(np.float64)
        deviation = np.where(np.ptp(seen, axis=0) > 0, seen.std(axis=0), 1)
        x = ((self.x - seen.mean(axis=0)) / deviation).astype(np.float32)
        return self._place(torch.from_numpy(x).to(device), device)

    def _place(self, x: Tensor, device: Device) -> Samples:
        row_bytes = (
            self.x[0].size * (1 if self.x.dtype == np.uint8 else 4) + np.min_scalar_type(self.classes - 1).itemsize
        )
        return Samples(x, torch.from_numpy(self.y).to(device), self.classes, row_bytes)


def _features(name: str, x: Array) -> Array:
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {x.dtype}")
    if not x.size or not 1 <= x.ndim <= 4:
        raise ValueError(f"{name} has shape {x.shape}; expected rows of features or of images")
    largest = np.finfo(np.float32).max
    if x.dtype.kind == "f" and not (x.min() >= -largest and x.max() <= largest):
        place = np.unravel_index((np.abs(x) <= largest).argmin(), x.shape)
        raise ValueError(f"{name}[{', '.join(map(str, place))}] is {x[place]}, which is no finite float32")
    x = x.astype(np.float32) if x.dtype == np.longdouble else x  # which torch lacks
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3, 4):
        return x.transpose(0, 3, 1, 2)
    return x[:, None] if x.ndim in (1, 3) else x


def _column(name: str, parts: dict[str, Array], rows: int) -> Array:
    if name not in parts:
        raise ValueError(f"{name} is missing")
    column = parts[name]
    if column.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {column.shape}; expected one value for each of {rows} rows")
    column = column.reshape(rows)
    if column.dtype.kind == "f" and not (finite := np.isfinite(column)).all():
        raise ValueError(f"{name}[{finite.argmin()}] is {column[finite.argmin()]}")
    if column.dtype.kind == "S":
        return np.strings.decode(column, "utf-8")
    return column if column.dtype.kind in "biuf" else column.astype(str)


def _classes(labels: Array, classes: int | None) -> tuple[Rows, int]:
    values, ranks = np.unique(labels, return_inverse=True)
    if classes:
        if len(strays := np.setdiff1d(values, np.arange(classes))):
            raise ValueError(f"label {strays[0]} is not among the classes 0 to {classes - 1}")
        return labels.astype(np.int64), classes
    if values.dtype.kind == "f" and len(fractions := values[values % 1 != 0]):
        raise ValueError(f"label {fractions[0]} is no class; labels are whole numbers or text")
    if len(values) == 1:
        raise ValueError(f"every label is {values[0]}; learning needs two classes or more")
    if len(values) > MAX_CLASSES:
        raise ValueError(f"{len(values):,} distinct labels, over the limit of {MAX_CLASSES:,} classes")
    return ranks.astype(np.int64), len(values)
