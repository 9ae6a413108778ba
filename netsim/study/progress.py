"""Progress on standard error: a bar on a terminal, otherwise plain lines."""

import sys
from collections.abc import Mapping
from math import isnan
from pathlib import Path
from time import monotonic
from typing import Any, Self

lazy from rich import progress
lazy from rich.console import Console

from netsim.core.text import printable
from netsim.kernel.batch import Watcher
from netsim.study.plan import Unit

_LINES = 200  # a longer run gets a line a second


class Progress:
    def __init__(self, shown: bool, by_round: bool) -> None:
        self._shown, self._by_round = shown, by_round
        self._bar: Any = None
        self._units = self._units_done = self._work_done = 0
        self._printed, self._told = 0.0, set[str]()
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self._bar:
            self._bar.stop()
        if isinstance(error, KeyboardInterrupt) and self._folder:
            again = f"netsim run --resume {self._folder}" if self._by_round else "the same command"
            error.add_note(f"What had finished is kept. Continue with {again}")

    def start(self, work: list[int], folder: Path) -> None:
        self._units, self._folder = len(work), folder
        if self._shown and sys.stderr.isatty():
            label = progress.TextColumn("{task.description}", markup=False)
            columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn(), label)
            self._bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
            self._task = self._bar.add_task("", total=sum(work))
            self._bar.start()

    def watcher(self, unit: Unit) -> Watcher:
        def watch(round: int, metrics: Mapping[str, float]) -> None:
            if self._bar:
                self._update(f"{unit.label}: round {round}{_scores(metrics)}", round * len(unit.span))
            elif self._by_round and ((metrics and unit.experiment.rounds <= _LINES) or self._due()):
                self.tell(f"round={round}{_scores(metrics)} arm={unit.label}")

        return watch

    def finished(self, unit: Unit, failed: bool) -> None:
        self._units_done += 1
        self._work_done += len(unit.span) * unit.experiment.rounds
        if self._bar:
            self._update(unit.label, 0)
        elif failed or self._units <= _LINES or self._due():
            self.tell(f"{'failed' if failed else 'done'}={self._units_done}/{self._units} {unit.label}")

    def stage(self, name: str) -> None:
        if self._bar:
            self._update(name, 0)

    def tell(self, line: str) -> None:
        if self._shown:
            print(printable(line), file=sys.stderr, flush=True)

    def tell_once(self, line: str) -> None:
        if line not in self._told:
            self._told.add(line)
            self.tell(line)

    def _update(self, text: str, work: int) -> None:
        self._bar.update(self._task, description=printable(text), completed=self._work_done + work)

    def _due(self) -> bool:
        if due := monotonic() >= self._printed + 1:
            self._printed = monotonic()
        return due


def _scores(metrics: Mapping[str, float]) -> str:
    return "".join(f" {name}={value:.4f}" for name, value in metrics.items() if not isnan(value))
