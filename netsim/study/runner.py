"""Runs a scenario or its sweep into a folder."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from netsim.core import files
from netsim.core.errors import InputError, RunError
from netsim.learning.device import choose_device
from netsim.study import folder as names
from netsim.study import writing
from netsim.study.collect import Collector, set_aside, versions
from netsim.study.grid import Point
from netsim.study.identity import release
from netsim.study.parts import Store
from netsim.study.plan import Case, Options, Plan
from netsim.study.progress import Progress
from netsim.study.results import Results, open_results, trace_path
from netsim.study.scenario import BASE, Changes, Given, Scenario, load
from netsim.study.workers import Compute, workers
lazy from netsim.kernel.engines import trace
lazy from netsim.study.chrome import chrome_trace
lazy from netsim.study.report.page import write_report


def run(
    scenario: Given,
    *,
    set: Changes = (),
    arms: Iterable[str] = (),
    out: str | Path | None = None,
    engine: str = "auto",
    device: str = "auto",
    timing_only: bool = False,
    trace: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    report: bool = True,
    progress: bool = False,
) -> Results:
    """Runs every arm into `out`, or a new folder under results/runs. The arguments are the command's options."""
    options = Options(engine, device, timing_only, trace)
    return _Job("run", load(scenario, set, arms), options, out, progress).do(jobs, scheduler, report)


def resume(
    folder: str | Path, *, jobs: int = 1, scheduler: str | None = None, report: bool = True, progress: bool = False
) -> Results:
    """Continues an interrupted run. A finished one is only opened."""
    folder = Path(folder).expanduser()
    if not (folder / names.OPTIONS).exists():
        raise InputError(f"{folder} holds no run to resume")
    stored = names.read_json(folder / names.OPTIONS)
    if stored.get("command") != "run":
        raise InputError(f"{folder} holds a sweep; run that sweep into it again")
    options = Options(**{key: stored[key] for key in asdict(Options()) if key in stored})
    if not (folder / names.SUMMARY).exists():
        return _Job("run", load(folder / names.SCENARIO), options, folder, progress, True).do(jobs, scheduler, report)
    results = open_results(folder)
    if report and not (folder / names.REPORT).exists():
        results.report()
    return results


def sweep(
    scenario: Given,
    grid: dict[str, Any] | None = None,
    *,
    set: Changes = (),
    arms: Iterable[str] = (),
    out: str | Path | None = None,
    engine: str = "auto",
    device: str = "auto",
    timing_only: bool = False,
    trace: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    report: bool = True,
    progress: bool = False,
) -> Results:
    """Runs the points of `grid`, or else of `[sweep]`, that `out` does not hold yet. See `failures` in the result."""
    loaded = load(scenario, set, arms, grid)
    if not loaded.study.sweep:
        raise InputError(f'{loaded.source.label} has no [sweep] table, such as "link.latency" = ["5 ms", "50 ms"]')
    out = out or names.RUNS / f"{names.slug(loaded.name)}-sweep"
    return _Job("sweep", loaded, Options(engine, device, timing_only, trace), out, progress).do(jobs, scheduler, report)


def report(*folders: str | PathLike[str], out: str | Path | None = None) -> Path:
    """Draws the report of one folder into it, or that of several into a new folder. Returns report.html."""
    if not folders:
        raise InputError("name the folder of a run or a sweep to report on")
    results = [open_results(folder) for folder in folders]
    target = Path(out).expanduser().resolve() if out else results[0].folder if len(results) == 1 else None
    if not target:
        names.check(names.RUNS / "new", "report")
        target = names.fresh("comparison").resolve()
    elif [target] != [each.folder for each in results]:
        names.check(target, "report")
    with names.held(target, lambda line: None):
        return write_report(results, target)


class _Job:
    def __init__(
        self,
        command: str,
        scenario: Scenario,
        options: Options,
        out: str | Path | None,
        shown: bool,
        resuming: bool = False,
    ) -> None:
        self._command, self._scenario, self._options, self._resuming = command, scenario, options, resuming
        self._swept, self._out = command == "sweep", Path(out).expanduser() if out else None
        self._progress = Progress(shown, by_round=not self._swept)
        self._failures: dict[str, Exception] = {}  # by identity
        self._computed: set[str] = set()

    def do(self, jobs: int, scheduler: str | None, report: bool) -> Results:
        names.check(self._out or names.RUNS / "new", self._command, self._resuming)
        scenario, progress = self._scenario, self._progress
        with workers(jobs, scheduler, scenario.plugins, progress) as (compute, width), progress:
            device = self._options.device if scheduler else choose_device(self._options.device).type
            options = replace(self._options, device=device)
            plan = Plan(scenario, scenario.grid if self._swept else [BASE], options, 0 if scheduler else jobs)
            folder = (self._out or names.fresh(scenario.name)).resolve()
            with names.held(folder, progress.tell):
                self._begin(folder)
                store = Store(folder / names.PARTS, {case.identity for case in plan.cases})
                self._compute(compute, width, plan, store, shares_disk=not scheduler)
                progress.stage("writing results")
                results = self._finish(folder, plan, store)
                if report:
                    progress.stage("drawing the report")
                    results.report()
        return results

    def _compute(self, compute: Compute, width: int, plan: Plan, store: Store, shares_disk: bool) -> None:
        for key in sorted(self._scenario.source.changed):
            if all(key in point.changes for point, _ in plan.points):
                self._progress.tell(f"warning: --set {key} has no effect, since [sweep] sets it at every point")
        missing = list(plan.missing(store, width))
        self._progress.start([len(span) * case.rounds for _, case, span in missing], store.folder.parent)
        needed = ((point, case, span) for point, case, span in missing if case.identity not in self._failures)
        for unit, outcome in compute(plan.unit(*each, store if shares_disk else None) for each in needed):
            if isinstance(outcome, bytes):
                store.put(unit.identity, unit.span, outcome)
                self._computed.add(unit.identity)
            elif isinstance(outcome, InputError) and not self._swept:
                raise outcome
            else:
                self._failures.setdefault(unit.identity, outcome)
            self._progress.finished(unit, failed=not isinstance(outcome, bytes))

    def _begin(self, folder: Path) -> None:
        """Writes what resuming needs."""
        names.check(folder, self._command, self._resuming)  # again, since another may have finished meanwhile
        started, new = any((folder / names.PARTS).glob("*")), not (self._swept or self._resuming)
        path = folder / names.SCENARIO
        if started and names.read_json(folder / names.OPTIONS).get("netsim") != release():
            self._progress.tell(f"another version of netsim wrote {folder}, so its results are computed again")
        elif started and new and path.read_bytes() != writing.resolved(self._scenario, folder).encode():
            raise InputError(f"{folder} holds another, unfinished run; --resume it, or choose another --out")
        options = {"command": self._command, "netsim": release()} | asdict(self._options)
        names.write_json(folder / names.OPTIONS, options)
        if new:
            files.write(path, writing.resolved(self._scenario, folder))

    def _finish(self, folder: Path, plan: Plan, store: Store) -> Results:
        collector = Collector(folder, self._swept)
        points = [self._entry(collector, plan, store, *each) for each in plan.points]
        if self._failures and not self._swept:
            raise RunError(points[0]["error"]) from next(iter(self._failures.values())).__cause__
        if self._swept:
            set_aside(folder, {point["point"] for point in points if "error" not in point})
            files.write(folder / names.SCENARIO, writing.as_given(self._scenario, folder))
        collector.write()
        summary: dict[str, Any] = {"name": self._scenario.name, "folder": str(folder), "versions": versions()}
        summary |= {"timing_only": plan.options.timing_only}
        summary |= {"points": points} if self._swept else {"arms": points[0]["arms"]}
        names.write_json(folder / names.SUMMARY, summary)
        if not self._swept:
            shutil.rmtree(store.folder)
        return Results(folder, {"format": names.FORMAT} | summary)

    def _entry(self, collector: Collector, plan: Plan, store: Store, point: Point, cases: list[Case]) -> dict[str, Any]:
        name, arms, errors = plan.name(point, cases) if self._swept else "", {}, []
        for case in cases:
            parts = store.parts(case.identity, case.repetitions)
            if sum(len(part.used) for part in parts) < case.repetitions:
                errors.append(
                    f"arm {case.arm!r}: " * bool(self._scenario.study.arms) + str(self._failures[case.identity])
                )
                continue
            arms[case.arm] = collector.arm(name, case, parts)
            if plan.options.trace:
                path = trace_path(store.folder.parent, name, case.arm)
                if case.identity in self._computed or not path.exists():
                    self._trace(path, point, case.arm, plan.options.device)
        cached = not errors and not any(case.identity in self._computed for case in cases)
        entry = {"point": name, "values": writing.stored(point.values), "cached": cached, "arms": arms}
        return entry | ({"error": "\n".join(errors)} if errors else {})

    def _trace(self, path: Path, point: Point, arm: str, device: str) -> None:
        events = trace(self._scenario.experiment(arm, point), choose_device(device))
        if not events.complete:
            self._progress.tell_once(f"the trace of arm {arm!r} holds only the start of its first repetition")
        files.write(path, json.dumps(chrome_trace(events)))
