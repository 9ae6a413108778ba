"""Rows from a CSV file."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from netsim.core.arrays import Array
from netsim.core.errors import InputError
from netsim.core.settings import InputPath
from netsim.core.tables import DecimalMark, Table, read_table
from netsim.learning.data.dataset import Dataset
from netsim.learning.data.pool import Loaded

_LIST_FEATURES = " (to leave a column out, list the others in `features`)"


class Csv(Dataset):
    """A table of numeric features and a label, as spreadsheets save it."""

    kind: Literal["csv"] = "csv"
    path: InputPath
    """The file: UTF-8, with a header, gzipped if its name ends in .gz."""
    label: str = "label"
    """The column to predict: whole numbers or text, or any numbers with `threshold`."""
    features: Annotated[list[str], Field(min_length=1)] | None = None
    """The columns to learn from. By default, all named columns but `label` and `group`."""
    threshold: float | None = None
    """Makes two classes: a label at or above this is class 1."""
    decimal: DecimalMark | None = None
    """The decimal mark, for files in which a number such as 1,234 could be read two ways."""
    standardise: bool = True
    """Gives each feature mean 0 and deviation 1 over the training rows of all nodes."""

    def load(self) -> Loaded:
        roles = [self.label, self.group] if self.group else [self.label]
        table = read_table(self.path, roles + (self.features or []), self.decimal)
        label, *others = map(table.spelled, roles)
        features = [table.spelled(name) for name in self.features or table.names]
        if not self.features:
            features = [name for name in features if name not in (label, *others)]
        if label in features:
            raise self._error(f"the label {label!r} is among the features")
        if not features:
            raise self._error("no column is left for the features")
        try:
            x = np.column_stack([table.numbers(name) for name in features])
        except InputError as error:
            raise InputError(f"{error}{'' if self.features else _LIST_FEATURES}") from None
        if len(huge := np.argwhere(np.abs(x) > np.finfo(np.float32).max)):
            raise table.error(int(huge[0, 0]), features[huge[0, 1]], "the number is too large for float32")
        return Loaded(x, self._labels(table), groups=_categories(table, self.group) if self.group else None)

    def _labels(self, table: Table) -> Array:
        if self.threshold is None:
            labels = _categories(table, self.label)
            if labels.dtype.kind == "f" and len(rows := np.flatnonzero(labels % 1)):
                raise table.error(int(rows[0]), self.label, f"{labels[rows[0]]} is no class; set threshold to make two")
            return labels
        scores = table.numbers(self.label)
        if not scores.min() < self.threshold <= scores.max():
            span = f"{self.label!r} runs from {scores.min():g} to {scores.max():g}"
            raise self._error(f"threshold = {self.threshold:g} leaves one class only, since {span}")
        return scores >= self.threshold


def _categories(table: Table, name: str) -> Array:
    """A column as numbers or as text. Refuses two spellings of one value, which would pass as two values."""
    values, codes = table.categories(name)
    if values.dtype == object:
        spellings: dict[str, str] = {}
        for code in np.bincount(codes).argsort(kind="stable")[::-1]:
            value = values[code]
            if (usual := spellings.setdefault(" ".join(value.casefold().split()), value)) != value:
                raise table.error(int((codes == code).argmax()), name, f"{value!r} is written {usual!r} elsewhere")
    return values[codes]
