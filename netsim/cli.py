"""The command line."""

import atexit
import gc
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import netsim
from netsim.core.errors import InputError, RunError
from netsim.core.text import printable
lazy from netsim.study.catalogue import checked, copy_shipped, listing
lazy from netsim.study.report.terminal import print_comparison
lazy from netsim.study.results import Results
lazy from netsim.study.schema import json_schema

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_SCENARIO = Argument(metavar="SCENARIO", help="A scenario file, or the name of a shipped one.", show_default=False)
Scenario = Annotated[str, _SCENARIO]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key. Repeatable.")]
Arms = Annotated[list[str] | None, Option("--arm", metavar="NAME", help="Only this arm. Repeatable.")]
Out = Annotated[Path | None, Option(metavar="FOLDER", help="Where to write; by default under results/runs.")]
Engine = Annotated[str, Option(metavar="auto|event|lockstep", help="auto takes lockstep where it is exact.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto takes a GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON, and nothing else.")]
Trace = Annotated[bool, Option("--trace", help="Write a Chrome trace of each arm's first repetition.")]
TimingOnly = Annotated[bool, Option("--timing-only", help="Clocks and bytes, without training.")]
Jobs = Annotated[int, Option(metavar="N", help="Local worker processes.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Compute on this Dask cluster.")]
NoReport = Annotated[bool, Option("--no-report", help="Leave the figures and the report to `netsim report`.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"netsim {netsim.__version__}")
        raise typer.Exit


@app.callback()
def about(version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False) -> None:
    """Emulates collaborative learning on an asynchronous network. Try: netsim run byzantine_dominant"""


@app.command()
def run(
    scenario: Annotated[str | None, _SCENARIO] = None,
    set: Set = None,
    arm: Arms = None,
    out: Out = None,
    engine: Engine = "auto",
    device: Device = "auto",
    as_json: Json = False,
    trace: Trace = False,
    timing_only: TimingOnly = False,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
    no_report: NoReport = False,
    resume: Annotated[
        Path | None, Option(metavar="FOLDER", help="Continue the interrupted run in this folder.")
    ] = None,
) -> None:
    """Run every arm of a scenario, and compare them."""
    if resume:
        if scenario or set or arm or out or trace or timing_only or (engine, device) != ("auto", "auto"):
            raise InputError("--resume continues a run as it was started; give no scenario or settings with it")
        return _show(
            lambda: netsim.resume(resume, jobs=jobs, scheduler=scheduler, report=not no_report, progress=True), as_json
        )
    if not scenario:
        raise InputError("name a scenario, as in `netsim run byzantine_dominant`, or give --resume FOLDER")

    def work() -> Results:
        loaded = netsim.load(scenario, set or (), arm or ())
        if loaded.study.sweep:
            print("This runs the arms once. `netsim sweep` runs the grid in [sweep].", file=sys.stderr)
        return netsim.run(
            loaded, out=out, engine=engine, device=device, timing_only=timing_only, trace=trace, jobs=jobs,
            scheduler=scheduler, report=not no_report, progress=True,
        )  # fmt: skip

    _show(work, as_json)


@app.command()
def sweep(
    scenario: Scenario,
    set: Set = None,
    arm: Arms = None,
    out: Out = None,
    engine: Engine = "auto",
    device: Device = "auto",
    as_json: Json = False,
    trace: Trace = False,
    timing_only: TimingOnly = False,
    jobs: Jobs = 1,
    scheduler: Scheduler = None,
    no_report: NoReport = False,
) -> None:
    """Run the grid in [sweep]. Points that the folder already holds are not computed again."""
    _show(
        lambda: netsim.sweep(
            scenario, set=set or (), arms=arm or (), out=out, engine=engine, device=device, timing_only=timing_only,
            trace=trace, jobs=jobs, scheduler=scheduler, report=not no_report, progress=True,
        ),
        as_json,
    )  # fmt: skip


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="FOLDER...", help="Folders of runs or sweeps.")],
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="By default the folder itself, or for several a new one.")
    ] = None,
) -> None:
    """Redraw the figures and the report, or compare several folders."""
    print(printable(str(netsim.report(*folders, out=out))))


@app.command(short_help="Validate a scenario, and print its settings and its size.")
def check(
    scenario: Scenario, set: Set = None, arm: Arms = None, engine: Engine = "auto", timing_only: TimingOnly = False
) -> None:
    """Validate a scenario, and print its resolved settings and the size of the job."""
    print(checked(netsim.load(scenario, set or (), arm or ()), engine, timing_only))


@app.command("list")
def list_kinds() -> None:
    """List the shipped scenarios and every kind."""
    print(listing())


@app.command()
def new(
    name: Annotated[Path, Argument(metavar="NAME", help="The file to write; .toml is added.")],
    shipped: Annotated[str, Option("--from", metavar="SHIPPED", help="The scenario to start from.")] = "fedavg",
) -> None:
    """Write a commented scenario to start from."""
    print(printable(str(copy_shipped(shipped, name))))


@app.command()
def schema() -> None:
    """Print the JSON Schema of the scenario file, for editors."""
    print(json.dumps(json_schema(), indent=1))


def _show(work: Callable[[], Results], as_json: bool) -> None:
    try:
        with redirect_stdout(sys.stderr):  # where a plug-in's prints cannot spoil the JSON
            results = work()
    except KeyboardInterrupt as interrupt:
        print("\n".join(["Interrupted.", *map(printable, getattr(interrupt, "__notes__", ()))]), file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps(results.summary, allow_nan=False))
    else:
        print_comparison(results)
    for line in _remarks(results):
        print(printable(line), file=sys.stderr)
    if not as_json:
        print(printable(str(results.folder)))
    if results.failures:
        raise RunError(f"{len(results.failures)} of {len(results.points)} points failed")


def _remarks(results: Results) -> list[str]:
    """Each warning once, since a sweep's would bury its table; then each failure."""
    warned: dict[str, list[str]] = {}
    failures = []
    for point in results.points:
        where = "".join(f"{key} = {value}, " for key, value in point["values"].items())
        for arm, entry in point["arms"].items():
            for text in entry["warnings"]:
                warned.setdefault(text, []).append(f"{where}arm {arm!r}")
        if "error" in point:
            failures.append(f"failed: {where}{point['error']}")
    return [
        f"warning: {first}: {text}" + f" (and {len(others):,} more; see summary.json)" * bool(others)
        for text, (first, *others) in warned.items()
    ] + failures


def _skip_last_collection() -> None:
    """Unless torch has loaded triton, as it does to count a user's model: that would report its objects as leaked."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Searching the libraries' objects for cycles, while they load and again at exit, takes a quarter of a small run.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    try:
        app(prog_name="netsim")
    except (InputError, RunError, MemoryError) as error:
        print(f"error: {printable(str(error) or 'out of memory')}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
