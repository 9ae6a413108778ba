"""What a report compares: each arm at each point of each folder."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from pydantic import ValidationError
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from netsim.core.errors import InputError
from netsim.core.settings import unknown
from netsim.core.text import printable
from netsim.study.folder import SCENARIO
from netsim.study.grid import shown
from netsim.study.report.metrics import MISSING, NEVER, Estimate
from netsim.study.report.settings import Report
from netsim.study.results import Results
from netsim.study.source import explained

Columns = dict[str, np.ndarray]

_COSTS = ["virtual_time_s", "bytes_sent"]


def one_line(value: Any) -> str:
    """A user's name or swept value, without control characters."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and len(str(value)) > 12:
        return f"{value:.6g}"
    return MISSING if value is None else printable(str(value)).replace("\n", "\\n")


@dataclass(frozen=True, eq=False)
class Row:
    results: Results
    place: int  # in `results.points`
    arm: str
    label: str  # the arm, and its folder where there are several
    values: dict[str, Any]  # by swept key
    entry: dict[str, Any]  # in the summary

    def estimate(self, name: str) -> Estimate:
        if name == "wall_s":
            return {"mean": self.entry["wall_s"], "ci95": None, "n": self.repetitions}
        return dict(self.entry["metrics"].get(name) or {"mean": None, "ci95": None, "n": 0})

    def mean(self, name: str) -> float:
        mean = self.estimate(name)["mean"]
        return np.nan if mean is None else float(mean)

    def partial(self, name: str) -> bool:
        """Whether the metric exists in only some repetitions."""
        return 0 < self.estimate(name)["n"] < self.repetitions

    def absence(self, name: str) -> str:
        """Why the metric has no mean, in a word; empty if it has one."""
        if self.estimate(name)["mean"] is not None:
            return ""
        if name not in self.entry["metrics"]:
            return MISSING
        if name == "t_f" or "_to_target" in name:
            return NEVER
        return "diverged" if self.diverged and name in ("loss", "auc", "regret", "violation") else MISSING

    @property
    def repetitions(self) -> int:
        return int(self.entry["repetitions"])

    @property
    def diverged(self) -> int:
        """In how many repetitions."""
        return round(np.nan_to_num(self.mean("diverged")) * self.repetitions)

    @property
    def where(self) -> str:
        return spelled(self.values)


def spelled(values: dict[str, Any]) -> str:
    return ", ".join(f"{one_line(key)} = {one_line(shown(value))}" for key, value in values.items())


class Comparison:
    def __init__(self, results: list[Results]) -> None:
        self.results = results
        self.folders = _folder_labels(results)
        self.keys = list(dict.fromkeys(*each.keys for each in results))
        self.notes: list[str] = []  # about `[report]`
        self.rows = []
        for each, folder in zip(results, self.folders, strict=True):
            prefix, named = folder * (len(results) > 1), each.arms != ["default"]
            for place, point in enumerate(each.points):
                values = {key: shown(value) for key, value in point["values"].items()}
                for arm, entry in point["arms"].items():
                    label = f"{prefix}: {one_line(arm)}" if prefix and named else prefix or one_line(arm)
                    self.rows.append(Row(each, place, arm, label, values, entry))
        self.labels = list(dict.fromkeys(row.label for row in self.rows))
        self.asked: list[str] = self._option("metrics") or []
        self.metrics = self._chosen_metrics()
        self.worst_over = self._option("worst_over")
        if self.worst_over and self.worst_over not in self.keys:
            self.notes += [f"report.worst_over: {unknown('swept key', self.worst_over, self.keys)}"] * bool(self.keys)
            self.worst_over = None

    @cached_property
    def settings(self) -> dict[Row, dict[str, Any]]:
        """The few resolved tables that decide what is shown."""
        found = {}
        for row, columns in read(self.rows, "settings", ["settings"]):
            whole = json.loads(columns["settings"][0])
            found[row] = {key: whole.get(key) or {} for key in ("trust", "attack", "protocol", "dynamics")}
            found[row] |= {"data": whole["data"]["kind"], "target": whole.get("target_accuracy")}
        return found

    @cached_property
    def data_note(self) -> str:
        """What every table and figure must say about the data."""
        synthetic = [each["data"] == "qoe_synthetic" for each in self.settings.values()]
        return "" if not any(synthetic) else "synthetic data" if all(synthetic) else "partly synthetic data"

    def has(self, name: str) -> bool:
        return any(row.estimate(name)["n"] for row in self.rows)

    def _option(self, name: str) -> Any:
        return next(filter(None, (getattr(_report(each), name) for each in self.results)), None)

    def _chosen_metrics(self) -> list[str]:
        known = list(dict.fromkeys(*row.entry["metrics"] for row in self.rows))
        asked = self.asked
        if known and not any(each.summary.get("timing_only") for each in self.results):
            self.notes += [f"report.metrics: {unknown('metric', name, known)}" for name in asked if name not in known]
        if not (chosen := [name for name in asked if name in known]):
            tabular = self.has("auc") and all(
                each["data"] in ("csv", "qoe_synthetic") for each in self.settings.values()
            )
            chosen = ["regret", "violation"] * ("regret" in known) + ["auc"] * tabular + ["accuracy"]
            chosen += ["time_to_target_s", "bytes_to_target"] + ["t_f"] * self.has("t_f")
            chosen = [name for name in chosen if name in known]
        return list(dict.fromkeys(chosen + _COSTS))


def _report(results: Results) -> Report:
    """The stored `[report]` table, which a user may have edited."""
    try:
        return Report.model_validate(results.scenario.get("report", {}))
    except ValidationError as error:
        key, cause = explained(error)
        raise InputError(f"{results.folder / SCENARIO}: {f'report.{key}'.rstrip('.')}: {cause}") from None


def _folder_labels(results: list[Results]) -> list[str]:
    for labels in ([each.name for each in results], [each.folder.name for each in results]):
        if len(set(labels)) == len(labels):
            return list(map(one_line, labels))
    return [f"{one_line(each.folder.name)} ({number})" for number, each in enumerate(results, 1)]


def read(rows: Iterable[Row], table: str, names: list[str], first: bool = False) -> Iterator[tuple[Row, Columns]]:
    """Those of the named columns that exist, for each repetition of each row, or only its `first`.

    It holds one row group of the file at a time, so that memory does not grow with a sweep.
    """
    by_folder: dict[Results, dict[tuple[str, str], Row]] = {}
    for row in rows:
        by_folder.setdefault(row.results, {})[row.results.points[row.place]["point"], row.arm] = row
    for results, wanted in by_folder.items():
        for (row, _), group in groupby(_pieces(results, table, names, wanted, first), lambda piece: piece[:2]):
            pieces = [columns for *_, columns in group]
            yield row, {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def by_row(rows: Iterable[Row], table: str, names: list[str]) -> Iterator[tuple[Row, Iterator[Columns]]]:
    for row, group in groupby(read(rows, table, names), lambda pair: pair[0]):
        yield row, (columns for _, columns in group)


def _pieces(
    results: Results, table: str, names: list[str], wanted: dict[tuple[str, str], Row], first: bool
) -> Iterator[tuple[Row, int, Columns]]:
    if not (path := results.folder / f"{table}.parquet").exists():
        return
    try:
        schema = pq.read_schema(path)
        texts = [field.name for field in schema if field.type == pa.string()]
        index = [name for name in ("point", "arm", "repetition") if name in schema.names]
        names = [name for name in names if name in schema.names]
        with pq.ParquetFile(path, read_dictionary=texts) as file:
            for group in range(file.num_row_groups if names else 0):
                owners, columns = _columns(file, group, index), None
                changes = np.flatnonzero(np.any([each[1:] != each[:-1] for each in owners.values()], 0)) + 1
                for start, end in pairwise([0, *changes.tolist(), len(owners["arm"])]):
                    row = wanted.get((owners["point"][start] if "point" in owners else "", owners["arm"][start]))
                    repetition = int(owners["repetition"][start])
                    if row and not (first and repetition):
                        columns = columns or _columns(file, group, names)
                        yield row, repetition, {name: values[start:end] for name, values in columns.items()}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _columns(file: Any, group: int, names: list[str]) -> Columns:
    """What is missing becomes NaN or ""."""
    table = file.read_row_group(group, names, use_threads=False)
    columns = {name: table[name].combine_chunks() for name in names}
    return {
        name: (each.fill_null("") if hasattr(each, "dictionary") else each).to_numpy(zero_copy_only=False)
        for name, each in columns.items()
    }
