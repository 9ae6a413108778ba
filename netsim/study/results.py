"""A stored run or sweep, as pandas tables."""

import json
import tomllib
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pyarrow.parquet as pq
lazy from safetensors.numpy import load_file

from netsim.core.errors import InputError
from netsim.core.settings import unknown
from netsim.study import folder as names
from netsim.study.grid import shown
from netsim.study.parts import stored_weights
lazy from netsim.study.report.page import write_report


class Results:
    """Every table has the columns `arm` and `repetition`. In a sweep it also has `point` and one for each swept key."""

    def __init__(self, folder: Path, summary: dict[str, Any]) -> None:
        self.folder, self.summary = folder, summary

    def __repr__(self) -> str:
        return f"<Results of {self.name!r} in {self.folder}>"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def name(self) -> str:
        return str(self.summary["name"])

    @cached_property
    def points(self) -> list[dict[str, Any]]:
        """Each with `point`, `values` and `arms`, and `error` if it failed. A run is one point without values."""
        return list(self.summary.get("points", [{"point": "", "values": {}, "arms": self.summary.get("arms")}]))

    @cached_property
    def keys(self) -> list[str]:
        """The swept keys."""
        return list(dict.fromkeys(*point["values"] for point in self.points))

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(*point["arms"] for point in self.points))

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The points that failed."""
        return [point for point in self.points if "error" in point]

    @property
    def metrics(self) -> pd.DataFrame:
        """Final values, by repetition."""
        return self.table("metrics")

    @property
    def rounds(self) -> pd.DataFrame:
        """Learning curves: a row for each evaluation."""
        return self.table("rounds")

    @property
    def nodes(self) -> pd.DataFrame:
        return self.table("nodes")

    @property
    def links(self) -> pd.DataFrame:
        return self.table("links")

    @property
    def trust(self) -> pd.DataFrame:
        """What each receiver believes of each sender at the end."""
        return self.table("trust")

    @property
    def pairs(self) -> pd.DataFrame:
        """Each node's model on each node's test rows."""
        return self.table("pairs")

    def table(self, name: str, columns: list[str] | None = None, filters: Any = None) -> pd.DataFrame:
        """One of the tables above; empty if the run has none. `columns` and `filters` are those of `read_parquet`."""
        if name not in (known := (*names.TABLES, "settings")):
            raise InputError(unknown("table", name, known))
        path, swept = self.folder / f"{name}.parquet", "points" in self.summary
        index = ["point"] * swept + ["arm", "repetition"]
        if not path.exists():
            return pd.DataFrame(columns=[*self.keys, *index])
        try:
            stored = pq.read_schema(path).names
            if absent := [column for column in columns or () if column not in stored + self.keys]:
                raise InputError(f"{name}: {unknown('column', absent[0], stored + self.keys)}")
            wanted = columns and [column for column in dict.fromkeys(index + columns) if column in stored]
            frame = pd.read_parquet(path, columns=wanted, filters=filters)
        except (OSError, ValueError, NotImplementedError) as error:  # the last for a filter of the wrong type
            raise InputError(f"cannot read {path}: {str(error).partition('\n')[0]}") from None
        if not swept:
            return frame
        # A swept key such as `rounds` is also a metric, which then gives way.
        return self._values.merge(frame, on="point", suffixes=("", "_done"))

    def compare(self) -> pd.DataFrame:
        """A row for each arm and point, with each metric's mean and, as `<metric>_ci95`, its 95% half-width."""
        rows = []
        for point in self.points:
            for arm, entry in point["arms"].items():
                row = {key: shown(point["values"].get(key)) for key in self.keys} | {"arm": arm}
                for metric, estimate in entry["metrics"].items():
                    mean, width = (np.nan if estimate[part] is None else estimate[part] for part in ("mean", "ci95"))
                    metric += "_done" * (metric in self.keys)
                    row |= {metric: mean, f"{metric}_ci95": width}
                rows.append(row)
        return pd.DataFrame(rows)

    def settings(self, arm: str | None = None, point: int | str = 0) -> dict[str, Any]:
        """An arm's resolved settings. `point` is a place in `points`, or a value of the column `point`."""
        return dict(json.loads(self._settings[self._case(arm, point)][1]))

    def weights(self, arm: str | None = None, repetition: int = 0, point: int | str = 0) -> dict[str, np.ndarray]:
        """The final weights, by their names in the model's `state_dict`."""
        point, arm = self._case(arm, point)
        if (path := self.folder / "weights" / names.slug(arm) / f"{repetition:d}.safetensors").exists():
            return load_file(path)
        parts = (self.folder.parents[1] if self.folder.parent.name == "earlier" else self.folder) / names.PARTS
        for path in sorted(parts.glob(f"{names.slug(self._settings[point, arm][0])}-*.safetensors")):
            if weights := stored_weights(path, repetition):
                return weights
        raise InputError(f"{self.folder} has no weights for repetition {repetition} of arm {arm!r}")

    def trace(self, arm: str | None = None, point: int | str = 0) -> Path | None:
        """The Chrome trace of an arm's first repetition, if `--trace` wrote one."""
        path = trace_path(self.folder, *self._case(arm, point))
        return path if path.exists() else None

    def report(self) -> Path:
        """Draws the figures, the tables and report.html, whose path it returns."""
        return write_report([self], self.folder)

    @cached_property
    def scenario_text(self) -> str:
        path = self.folder / names.SCENARIO
        return path.read_text("utf-8") if path.exists() else ""

    @cached_property
    def scenario(self) -> dict[str, Any]:
        """The stored scenario.toml."""
        try:
            return tomllib.loads(self.scenario_text)
        except ValueError as error:
            raise InputError(f"{self.folder / names.SCENARIO} is damaged: {error}") from None

    def _case(self, arm: str | None, point: int | str) -> tuple[str, str]:
        """The names of the point and the arm."""
        try:
            found = self._named[point] if isinstance(point, str) else self.points[point]
        except LookupError:
            raise InputError(f"{self.folder} has no point {point!r} among its {len(self.points):,}") from None
        if (arm := next(iter(found["arms"]), "default") if arm is None else arm) not in found["arms"]:
            raise InputError(found.get("error") or unknown("arm", arm, found["arms"]))
        return found["point"], arm

    @cached_property
    def _named(self) -> dict[str, dict[str, Any]]:
        return {point["point"]: point for point in self.points}

    @cached_property
    def _settings(self) -> dict[tuple[str, str], tuple[str, str]]:
        """The identity and the settings, by point and arm."""
        rows = self.table("settings").to_dict("records")
        return {(row.get("point", ""), row["arm"]): (row["identity"], row["settings"]) for row in rows}

    @cached_property
    def _values(self) -> pd.DataFrame:
        rows = [[*(shown(point["values"].get(key)) for key in self.keys), point["point"]] for point in self.points]
        return pd.DataFrame(rows, columns=[*self.keys, "point"])


def trace_path(folder: Path, point: str, arm: str) -> Path:
    return folder / "traces" / f"{names.slug(f'{point}-{arm}' if point else arm)}.json"


def open_results(folder: str | PathLike[str]) -> Results:
    """The results in the folder of a run or a sweep."""
    folder = Path(folder).expanduser().resolve()
    if not (folder / names.SUMMARY).exists():
        if (folder / names.OPTIONS).exists():
            raise InputError(f"{folder} is unfinished; use `netsim run --resume` on it, or run its sweep again")
        raise InputError(f"{folder} holds no results" if folder.exists() else f"{folder} does not exist")
    summary = names.read_json(folder / names.SUMMARY)
    if "name" not in summary or not summary.keys() & {"arms", "points"}:
        raise InputError(f"{folder / names.SUMMARY} is damaged, or was not written by netsim")
    return Results(folder, summary | {"folder": str(folder)})
