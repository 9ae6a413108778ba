"""Rows from NumPy arrays, in a file or in memory."""

import zipfile
import zlib
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator
lazy import pandas as pd

from netsim.core.arrays import Array
from netsim.core.errors import InputError
from netsim.core.settings import InputPath
from netsim.learning.data.dataset import Dataset
from netsim.learning.data.pool import MAX_VALUES, Loaded

MAX_BYTES = 4 * MAX_VALUES


class Npz(Dataset):
    """A NumPy archive with x_train, y_train, x_test and y_test, or with x and y to be split."""

    kind: Literal["npz"] = "npz"
    path: InputPath
    """The file. With `group = "site"` it also holds site, or site_train and site_test."""

    def load(self) -> Loaded:
        try:
            with zipfile.ZipFile(self.path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                    raise ValueError(f"over the limit of {MAX_BYTES // 10**9} GB unpacked")
            with np.load(self.path, allow_pickle=False) as arrays:
                stored = {name.lower(): name for name in sorted(arrays)}  # x wins over X
                train = "_train" if "x_train" in stored else ""
                stems = {"x": "x", "y": "y"} | ({"groups": self.group.lower()} if self.group else {})
                names = {part: stem + train for part, stem in stems.items()}
                if {"x_test", "y_test"} & set(stored):
                    names |= {f"{part}_test": f"{stem}_test" for part, stem in stems.items()}
                if missing := [name for name in names.values() if name not in stored]:
                    raise self._error(f"no array {' or '.join(missing)}; it holds {', '.join(arrays) or 'nothing'}")
                return Loaded(**{part: arrays[stored[name]] for part, name in names.items()})
        except zipfile.BadZipFile as error:
            raise InputError(f"{self.path} is damaged, or no .npz archive: {error}") from None
        except (OSError, EOFError, ValueError, MemoryError, zlib.error) as error:
            cause = "it holds Python objects; save numbers or text" if "allow_pickle" in str(error) else error
            raise InputError(f"cannot read {self.path}: {cause}") from None


class Snapshot(str):
    """A copy of an array that compares, prints and serialises as its digest."""

    values: Array


def _snapshot(given: Any) -> Snapshot:
    if isinstance(given, Snapshot):
        return given
    if isinstance(given, str):
        raise ValueError('expected an array; a scenario file names its arrays with kind = "npz"')
    if hasattr(given, "detach"):  # NumPy has no bfloat16
        given = (given.float() if str(given.dtype) == "torch.bfloat16" else given).numpy(force=True)
    values = np.array(given, order="C")
    if values.dtype.kind in "OUM":  # as pandas gives for text, dates and columns of mixed types
        if len(missing := np.argwhere(pd.isna(np.array(given, object)))):  # or "nan" would be a class of its own
            raise ValueError(f"the value at {missing[0].tolist()} is missing")
        values = values.astype(str) if values.dtype.kind == "M" else np.array(values.tolist())
    if values.dtype == object:
        raise ValueError("expected an array of numbers or text")
    snapshot = Snapshot(f"{values.dtype}{list(values.shape)} {blake2b(values.data, digest_size=16).hexdigest()}")
    snapshot.values = values
    return snapshot


Given = Annotated[Any, PlainValidator(_snapshot, json_schema_input_type=str)]


class Arrays(Dataset):
    """NumPy arrays or tensors, given through the Python API."""

    kind: Literal["arrays"] = "arrays"
    x: Given
    """Features [row, feature], or images."""
    y: Given
    """Labels [row]: whole numbers or text."""
    x_test: Given | None = None
    """Test features. Without them, each repetition holds out `test_share`."""
    y_test: Given | None = None
    """Test labels."""
    groups: Given | None = None
    """Each row's value for the column partition."""
    groups_test: Given | None = None
    """The same for the test rows."""

    def load(self) -> Loaded:
        return Loaded(**self._arrays())

    def save(self, path: Path) -> Npz:
        """Writes the arrays to `path`, and gives the settings that read the same data from there."""
        with path.open("wb") as file:
            np.savez(file, **self._arrays())
        shared = {key: value for key, value in self if key in Dataset.model_fields and key != "kind"}
        return Npz.model_validate(shared | {"path": path, "group": "groups" if self.groups else None})

    def _arrays(self) -> dict[str, Any]:
        return {name: value.values for name, value in self if isinstance(value, Snapshot)}
