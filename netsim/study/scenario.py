"""A scenario: one base experiment, its arms, and perhaps a sweep."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError

import netsim.protocols  # noqa: F401  (registers the shipped kinds)
from netsim.core.errors import InputError
from netsim.core.settings import Choice, InputPath, Settings, table_in, unknown, written
from netsim.kernel.experiment import Experiment
from netsim.study.grid import Grid, Point
from netsim.study.overrides import Table, check_depth, flat, merged, nested, parse_settings, pruned, unset
from netsim.study.plugins import Plugin
from netsim.study.report.settings import Report
from netsim.study.source import Source, explained

MAX_ARMS = 1000
BASE = Point({}, {})

Name = Annotated[str, Field(min_length=1, max_length=200)]


class Study(Settings):
    """The keys that belong to the scenario as a whole, and that no arm can change."""

    name: Name = "scenario"
    """Names the run folder and the report; by default the file's name."""
    description: str = ""
    """Shown in the report; by default the comment that opens the file."""
    plugins: list[InputPath] = Field(default=[])
    """Python files that define further kinds. They are run, so read them first."""
    report: Report = written({})
    arms: Annotated[dict[Name, dict[str, Any]], Field(max_length=MAX_ARMS)] = Field(default={})
    """Variants to compare: `[arms.NAME]` is the file with some keys changed."""
    sweep: dict[str, Any] = Field(default={})
    """Lists of values by dotted key, which `netsim sweep` combines."""


@dataclass(frozen=True, repr=False)
class Scenario:
    """What `netsim.load` gives."""

    source: Source
    study: Study
    base: Table
    plugins: list[Plugin]
    located: dict[str, str] = field(default_factory=dict)  # paths as written, and where they lead

    def __repr__(self) -> str:
        return f"<Scenario {self.name!r} with arms {', '.join(self.arm_names)}>"

    @property
    def name(self) -> str:
        return self.study.name

    @property
    def arm_names(self) -> list[str]:
        return list(self.study.arms) or ["default"]

    @cached_property
    def arms(self) -> dict[str, Experiment]:
        """Each arm's resolved settings."""
        return {arm: self.experiment(arm) for arm in self.arm_names}

    @cached_property
    def grid(self) -> Grid:
        try:
            return Grid(self.study.sweep)
        except ValueError as error:
            key, cause = error.args
            raise InputError(f"{self.source.at(f'sweep.{key}', 'sweep')}: sweep: {cause}") from None

    def experiment(self, arm: str, point: Point = BASE) -> Experiment:
        for plugin in self.plugins:
            plugin.activate()
        table = pruned(merged(merged(self.base, self.study.arms.get(arm, {}), replace=True), nested(point.changes)))
        try:
            if misplaced := table.keys() & Study.model_fields:
                raise InputError(f"{misplaced.pop()} belongs to the whole scenario, not to an arm or a point")
            return Experiment.model_validate(table, context={"folder": self.source.folder, "located": self.located})
        except ValidationError as error:
            key, cause = explained(error)
            cause = _redirected(key, cause)
        except InputError as error:
            key, cause = "", str(error)
        raise InputError(f"{self.place(arm, point, key)}: {cause}")

    def place(self, arm: str, point: Point = BASE, key: str = "") -> str:
        """Where the user wrote a key's value."""
        keys = [key.rsplit(".", cut)[0] for cut in range(key.count(".") + 1)]
        layers = [f"arms.{arm}."] * bool(self.study.arms) + ["sweep."] * bool(point.changes)
        in_arm = key in dict(flat(self.study.arms.get(arm, {})))
        if key in self.source.changed and not in_arm and key not in point.changes:
            return f"{self.source.label}, --set"
        place = self.source.at(*(layer + each for each in keys for layer in [*reversed(layers), ""]))
        return place + (f", arm {arm!r}" if self.study.arms else "") + (f", at {point}" if point.values else "")


Given = str | Path | Mapping[str, Any] | Scenario
Changes = Mapping[str, Any] | Iterable[str]


def load(scenario: Given, set: Changes = (), arms: Iterable[str] = (), sweep: Table | None = None) -> Scenario:
    """Reads and checks a scenario: a file, the name of a shipped one, or the same tables as a dict.

    `set` changes keys, as {"link.latency": "20 ms"} or ["link.latency=20 ms"]. `arms` keeps only those arms.
    `sweep` replaces the `[sweep]` table.
    """
    source, table, plugins = _opened(scenario)
    table |= {} if sweep is None else {"sweep": sweep}
    check_depth(table, source.label)
    settings = dict(set) if isinstance(set, Mapping) else parse_settings([set] if isinstance(set, str) else set)
    check_depth(settings, "--set")
    own, base = _divided(_plain(table), source)
    source = replace(source, changed=source.changed | dict(flat(settings)).keys())
    own_changes, changes = _divided(_plain(settings), source)
    axes = own.pop("sweep", {}) | own_changes.get("sweep", {})
    own_changes["sweep"] = {key: entries for key, entries in axes.items() if not unset(entries)}
    try:
        study = Study.model_validate(merged(own, own_changes), context={"folder": source.folder})
    except ValidationError as error:
        key, cause = explained(error)
        raise InputError(f"{source.at(key, key.rpartition('.')[0])}: {cause}") from None
    read = {plugin.path: plugin for plugin in plugins}
    plugins = [read.get(path) or Plugin.read(path) for path in study.plugins]
    for plugin in plugins:
        plugin.activate()
    chosen = _chosen(study.arms, [arms] if isinstance(arms, str) else list(arms), source)
    study = study.model_copy(update={"arms": {name: nested(keys) for name, keys in chosen.items()}})
    loaded = Scenario(source, study, merged(base, changes), plugins)
    first = next(iter(loaded.grid))
    for arm in loaded.arm_names:
        try:
            loaded.experiment(arm)
        except InputError as error:  # a sweep's base may be incomplete without its points
            try:
                loaded.experiment(arm, first)
            except InputError as at_point:
                raise (error if str(at_point).replace(f", at {first}", "") == str(error) else at_point) from None
    return loaded


def _opened(scenario: Given) -> tuple[Source, Table, list[Plugin]]:
    if isinstance(scenario, Scenario):
        return scenario.source, scenario.base | dict(scenario.study), scenario.plugins
    if isinstance(scenario, Mapping):
        return Source("the scenario", Path.cwd()), dict(scenario), []
    source = Source.read(scenario)
    if not (table := source.table()):
        raise InputError(f"{source.label} holds no settings")
    return source, {"name": Path(scenario).stem[:200], "description": opening(source.text)} | table, []


def opening(text: str) -> str:
    """The first paragraph of the comment that opens a file."""
    comment = re.match(r"(#[ \t]+\S.*\n)*", text)
    return " ".join(line[1:].strip() for line in comment[0].splitlines()) if comment else ""


def _divided(table: Table, source: Source) -> tuple[Table, Table]:
    """The study's keys and the experiment's. Names of arms and swept keys may hold dots."""
    own: Table = {}
    rest: Table = {}
    for key, value in table.items():
        first, _, below = str(key).partition(".")
        if first == "sweep" and (below or isinstance(value, dict)):
            own["sweep"] = own.get("sweep", {}) | dict(flat({below: value} if below else value))
        elif key in ("arms", "sweep"):
            if not isinstance(value, dict):
                raise InputError(f"{source.at(key)}: {key} must be a table")
            own[key] = value
        elif first in Study.model_fields:
            own = merged(own, nested({key: value}))
        elif first in Experiment.model_fields:
            rest[key] = value
        else:
            known = [*Study.model_fields, *Experiment.model_fields]
            raise InputError(f"{source.at(str(key), first)}: {_redirected(first, unknown('key', first, known))}")
    return own, nested(rest)


def _redirected(key: str, cause: str) -> str:
    """For an unknown key that is spelt rightly, says which table or which kind has it."""
    table, _, name = key.rpartition(".")
    start, guess, _ = cause.partition("; choose from ")
    if not (guess and start.endswith(f"unknown key {name!r}")):
        return cause
    homes: dict[str, list[str]] = {}  # the kinds that have the key, by table
    for home, about in (Study.model_fields | Experiment.model_fields).items():
        if held := table_in(about.annotation):
            kinds = held.kinds if issubclass(held, Choice) else {"": held}
            if having := [kind for kind, each in kinds.items() if name in each.model_fields]:
                homes[home] = having
        elif home == name:
            return f"{start}; it belongs at the top of the file, above the first table"
    if table in homes:
        return f"{start}; it needs {table}.kind = {' or '.join(map(repr, homes[table]))}"
    return f"{start}; did you mean {' or '.join(f'{home}.{name}' for home in homes)}?" if homes else cause


def _chosen(arms: dict[str, Table], names: list[str], source: Source) -> dict[str, Table]:
    for name in names:
        if name not in (arms or ["default"]):
            raise InputError(f"{source.label}: {unknown('arm', name, arms or ['default'])}")
    return {name: keys for name, keys in arms.items() if name in names or not names}


def _plain(value: Any, key: str = "") -> Any:
    """Python's own spellings as a file would have them: tuples and ranges as lists, NumPy's numbers as Python's."""
    if isinstance(value, dict | frozendict):
        return {name: _plain(part, "sweep" if key == "sweep" else name) for name, part in value.items()}
    if isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and key.startswith("sweep")):
        return [_plain(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value
