"""Gathers the stored parts into a folder's tables, weights and summary."""

import json
import platform
import shutil
from collections import Counter
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save

import netsim
from netsim.core import files
from netsim.kernel.outcome import Columns
from netsim.study import folder as names
from netsim.study.parts import Part, joined, stored_weights
from netsim.study.plan import Case
from netsim.study.statistics import estimates

_LIBRARIES = ("torch", "numpy", "scipy", "simpy", "networkx", "scikit-learn")
_BUFFERED_ROWS, _BUFFERED_PIECES = 2**18, 256


@cache
def versions() -> dict[str, str]:
    return {"netsim": netsim.__version__, "python": platform.python_version()} | {
        each: version(each) for each in _LIBRARIES
    }


class Collector:
    """Hears of each arm once for the summary, and reads it again to write the tables, so that it holds few rows."""

    def __init__(self, folder: Path, swept: bool) -> None:
        self._folder, self._swept = folder, swept
        self._arms: list[tuple[str, Case, list[Part]]] = []
        self._types: dict[str, dict[str, str]] = {}  # by table and column, as NumPy spells them

    def arm(self, point: str, case: Case, parts: list[Part]) -> dict[str, Any]:
        """The arm's entry in the summary."""
        self._arms.append((point, case, parts))
        metrics, warnings, seconds = [], Counter[str](), 0.0
        for part in parts:
            about, tables = part.read("metrics")
            metrics.append(tables["metrics"])
            warnings.update(text for number, text in about["warnings"] if number in part.used)
            seconds += about["wall_s"] * len(part.used) / len(part.held)
            for table, types in about["types"].items():
                known = self._types.setdefault(table, {})
                if not types.items() <= known.items():
                    known |= {name: np.promote_types(known.get(name, kind), kind).str for name, kind in types.items()}
        values = joined(metrics)
        count = len(values.pop("repetition"))
        return {
            "engine": about["engine"],
            "device": about["device"],
            "wall_s": round(seconds, 4),
            "repetitions": count,
            "metrics": estimates(values),
            "warnings": [
                text + (f" (in {n} of {count} repetitions)" if count > 1 else "") for text, n in warnings.items()
            ],
        }

    def write(self) -> None:
        self._types["settings"] = {"repetition": "i8", "identity": "U", "settings": "U"}
        with ExitStack() as stack:
            writers = {
                name: _Writer(stack, self._folder / f"{name}.parquet", self._swept, types)
                for name, types in self._types.items()
            }
            for point, case, parts in self._arms:
                for part in parts:
                    for name, columns in part.read()[1].items():
                        writers[name].add(point, case.arm, columns)
                    if not self._swept:  # a sweep keeps its parts, and its weights in them
                        self._write_weights(case.arm, part)
                row = {"identity": np.array([case.identity], object), "settings": np.array([case.settings], object)}
                writers["settings"].add(point, case.arm, {"repetition": np.zeros(1, np.int64)} | row)
            for writer in writers.values():
                writer.flush()
        for name in set(names.TABLES) - self._types.keys():
            (self._folder / f"{name}.parquet").unlink(missing_ok=True)

    def _write_weights(self, arm: str, part: Part) -> None:
        for number in part.used:
            if weights := stored_weights(part.path, number):
                files.write(self._folder / "weights" / names.slug(arm) / f"{number}.safetensors", save(weights))


class _Writer:
    def __init__(self, stack: ExitStack, path: Path, swept: bool, types: dict[str, str]) -> None:
        self._keys = ["point", "arm"] if swept else ["arm"]
        kinds = {name: pa.from_numpy_dtype(kind) for name, kind in types.items()}
        self._schema = pa.schema(dict.fromkeys(self._keys, pa.string()) | kinds)
        scratch = stack.enter_context(files.atomic(path))
        self._file = stack.enter_context(pq.ParquetWriter(scratch, self._schema, compression="zstd"))
        self._pieces: list[tuple[dict[str, str], Columns]] = []
        self._rows = 0

    def add(self, point: str, arm: str, columns: Columns) -> None:
        self._pieces.append(({"point": point, "arm": arm}, columns))
        self._rows += len(columns["repetition"])
        if self._rows >= _BUFFERED_ROWS or len(self._pieces) >= _BUFFERED_PIECES:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            columns = joined([piece for _, piece in self._pieces])
            owners = np.repeat(np.arange(len(self._pieces)), [len(piece["repetition"]) for _, piece in self._pieces])
            arrays = [pa.array([keys[key] for keys, _ in self._pieces]).take(owners) for key in self._keys]
            for field in list(self._schema)[len(self._keys) :]:
                values = columns.get(field.name, np.full(self._rows, np.nan))
                arrays.append(pa.array(values, from_pandas=True).cast(field.type))
            self._file.write_table(pa.Table.from_arrays(arrays, schema=self._schema))
        self._pieces, self._rows = [], 0


def set_aside(folder: Path, points: set[str]) -> None:
    """Makes way for a sweep of these points, so that no summary or report describes the tables of another."""
    if not (folder / names.SUMMARY).exists():
        return
    summary = names.read_json(folder / names.SUMMARY)
    before = {point["point"] for point in summary["points"] if "error" not in point}
    if before - points:
        _keep_earlier(folder, summary)
    if before != points and (folder / names.REPORT).exists():
        names.keep_drawn(folder, set())
        (folder / names.REPORT).unlink()
    (folder / names.SUMMARY).unlink()


def _keep_earlier(folder: Path, summary: dict[str, Any]) -> None:
    earlier = folder / "earlier"
    if any(json.loads(path.read_bytes()) == summary for path in earlier.glob(f"[0-9]*/{names.SUMMARY}")):
        return
    scratch = earlier / "copying"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    for path in (folder / names.SUMMARY, folder / names.SCENARIO, *folder.glob("*.parquet")):
        path.copy_into(scratch)
    scratch.rename(earlier / str(1 + max((int(path.name) for path in earlier.glob("[0-9]*")), default=0)))
