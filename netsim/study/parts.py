"""The result of some repetitions of one arm, as one file: the unit that is stored, resumed and sent back by workers."""

import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any
from zlib import crc32

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from netsim.core import files
from netsim.kernel.outcome import Columns, Repetition

_WEIGHTS = "weights/"
_NAME = re.compile(r"(\w+)-(\d+)-(\d+)-(\w{8})")
_SYNC_PERIOD = 1.0  # seconds


def packed(repetitions: Sequence[Repetition], about: dict[str, Any]) -> bytes:
    """A safetensors file. A table is one tensor of bytes, column after column, since small tensors are slow."""
    tables: dict[str, list[Columns]] = {}
    arrays: dict[str, np.ndarray] = {}
    for each in repetitions:
        metrics = dict(zip(each.metrics, np.fromiter(each.metrics.values(), float)[:, None], strict=True))
        for name, columns in ({"metrics": metrics} | each.tables).items():
            rows = len(next(iter(columns.values())))
            tables.setdefault(name, []).append({"repetition": np.full(rows, each.number)} | columns)
        for name, value in each.weights.items():
            arrays[f"{_WEIGHTS}{each.number}/{name}"] = np.asarray(value, order="C")
    types = {}
    for table, pieces in tables.items():
        columns = {name: each.astype(str) if each.dtype == object else each for name, each in joined(pieces).items()}
        types[table] = {name: each.dtype.str for name, each in columns.items()}
        arrays[table] = np.frombuffer(b"".join([each.tobytes() for each in columns.values()]), np.uint8)
    warnings = [[each.number, warning] for each in repetitions for warning in each.warnings]
    return save(arrays, {"about": json.dumps(about | {"types": types, "warnings": warnings})})


def _unpacked(content: np.ndarray, types: dict[str, str]) -> Columns:
    dtypes = [np.dtype(each) for each in types.values()]
    rows, start, columns = len(content) // sum(each.itemsize for each in dtypes), 0, {}
    for name, dtype in zip(types, dtypes, strict=True):
        values = np.frombuffer(content, dtype, rows, start)
        columns[name], start = values.astype(object) if dtype.kind == "U" else values, start + values.nbytes
    return columns


def joined(pieces: Sequence[Columns]) -> Columns:
    """One below the other. A column that a piece lacks is NaN there."""
    if len(pieces) == 1:
        return pieces[0]
    names = dict.fromkeys(*piece for piece in pieces)
    return {
        name: np.concatenate([each[name] if name in each else each["repetition"] * np.nan for each in pieces])
        for name in names
    }


@dataclass(frozen=True, slots=True)
class Part:
    """A stored file, the repetitions that it holds, and those of them that count."""

    path: Path
    held: range
    used: range

    def read(self, *wanted: str) -> tuple[dict[str, Any], dict[str, Columns]]:
        """What is known about the part, and the wanted tables; all by default."""
        with safe_open(self.path, "np") as file:
            about = json.loads(file.metadata()["about"])
            tables = {name: _unpacked(file.get_tensor(name), about["types"][name]) for name in wanted or about["types"]}
        for table, columns in tables.items() if self.used != self.held else ():
            kept = np.isin(columns["repetition"], self.used)
            tables[table] = {name: values[kept] for name, values in columns.items()}
        return about, tables


def stored_weights(path: Path, repetition: int) -> dict[str, np.ndarray]:
    """Those that the part at `path` holds for this repetition, if any. Unlike tables, they are read from old parts."""
    prefix = f"{_WEIGHTS}{repetition}/"
    with safe_open(path, "np") as file:
        names = [name for name in list(file.keys()) if name.startswith(prefix)]
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


class Store:
    """A folder of parts, named by their identity, their repetitions and their checksum.

    Waiting for the disk takes a fifth as long as a small run, so quick parts are left to the system's cache. One that a
    power cut has damaged fails its checksum, and is computed again.
    """

    def __init__(self, folder: Path, identities: Container[str]) -> None:
        self.folder = folder
        self._held: dict[str, list[tuple[range, Path]]] = {}
        self._synced = monotonic()
        for path in folder.glob("*.safetensors"):
            if not (name := _NAME.fullmatch(path.stem)) or name[1] not in identities:
                continue
            identity, first, last, checksum = name.groups()
            if _checksum(path.read_bytes()) == checksum:
                self._held.setdefault(identity, []).append((range(int(first), int(last) + 1), path))
            else:
                path.unlink()

    def put(self, identity: str, span: range, content: bytes) -> None:
        checkpoint = self.checkpoint(identity, span)
        path = self.folder / f"{checkpoint.stem}-{_checksum(content)}.safetensors"
        durable = checkpoint.exists() or monotonic() > self._synced + _SYNC_PERIOD
        files.write(path, content, durable)
        if durable:
            self._synced = monotonic()
            checkpoint.unlink(missing_ok=True)
        self._held.setdefault(identity, []).append((span, path))

    def checkpoint(self, identity: str, span: range) -> Path:
        return self.folder / f"{identity}-{span[0]}-{span[-1]}.checkpoint"

    def parts(self, identity: str, repetitions: int) -> list[Part]:
        """Those that hold the first `repetitions`, each repetition once."""
        parts, end = [], 0
        for span, path in sorted(self._held.get(identity, ()), key=lambda held: (held[0].start, held[0].stop)):
            if used := range(max(span.start, end), min(span.stop, repetitions)):
                parts.append(Part(path, span, used))
                end = used.stop
        return parts

    def missing(self, identity: str, repetitions: int, batch: int) -> list[range]:
        """Spans to compute. They end at multiples of `batch`, so that a resumed run stacks as an unbroken one does."""
        held = {*part.used for part in self.parts(identity, repetitions)}
        spans: list[range] = []
        for number in range(repetitions):
            if number not in held:
                extends = spans and spans[-1].stop == number and number % batch
                spans.append(range(spans.pop().start if extends else number, number + 1))
        return spans


def _checksum(content: bytes) -> str:
    return f"{crc32(content):08x}"
