"""What `netsim list`, `new` and `check` print and write."""

import re
from inspect import getdoc
from pathlib import Path

import tomli_w

from netsim.core.errors import InputError
from netsim.core.settings import Choice, unknown
from netsim.core.text import printable
from netsim.core.units import SIZE
from netsim.study.plan import Options, Plan
from netsim.study.scenario import Scenario
from netsim.study.source import shipped
from netsim.study.writing import resolved


def summary(kind: type) -> str:
    """The first paragraph of a class's docstring."""
    return " ".join((getdoc(kind) or "").split("\n\n")[0].split())


def listing() -> str:
    groups = {
        "scenarios": {name: path.read_text("utf-8").split("\n")[0].lstrip("# ") for name, path in shipped().items()}
    }
    for name, family in sorted(Choice.families.items()):
        groups[name.replace("_", " ")] = {kind: summary(each) for kind, each in family.kinds.items()}
    blocks = ([title, *(f"  {name:<20} {text}" for name, text in rows.items())] for title, rows in groups.items())
    return "\n\n".join("\n".join(block) for block in blocks)


def copy_shipped(name: str, path: Path) -> Path:
    if not (source := shipped().get(name.removesuffix(".toml"))):
        raise InputError(f"--from: {unknown('scenario', name, shipped())}")
    path = path if path.suffix == ".toml" else Path(f"{path}.toml")
    line = tomli_w.dumps({"name": path.stem})
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(re.sub(r"(?m)^name = .*\n", lambda _: line, source.read_text("utf-8"), count=1))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def checked(scenario: Scenario, engine: str, timing_only: bool) -> str:
    """The resolved settings, with the size of the job in comments."""
    plan = Plan(scenario, scenario.grid, Options(engine, "cpu", timing_only))
    first, cases = plan.points[0]
    lines = []
    for case in cases:
        size = case.size
        lines.append(
            f"arm {case.arm!r}: {_counted(case.repetitions, 'repetition')} of {_counted(case.rounds, 'round')}, "
            f"{case.engine} engine; {size.nodes:,} nodes, {size.links:,} links, {size.weights:,} weights a model; "
            f"about {SIZE.format(size.memory, 2)} beside the data"
        )
    if scenario.study.sweep:
        repetitions = sum(case.repetitions for case in plan.cases)
        total = f"{_counted(len(plan.points), 'point')}, {_counted(repetitions, 'repetition')} in all"
        lines.append(f"the sweep: {total}; above is its first")
    return resolved(scenario, point=first) + "".join(f"\n# {printable(line)}" for line in lines)
