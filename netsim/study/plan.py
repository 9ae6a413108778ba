"""Everything that a run or a sweep will compute, checked before any of it starts."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from netsim.core.errors import InputError
from netsim.kernel.engines import choose_engine
from netsim.kernel.experiment import Experiment
from netsim.study.grid import Point
from netsim.study.identity import Identities, digest
from netsim.study.parts import Store
from netsim.study.scenario import Scenario
from netsim.study.sizing import Size, Sizer
from netsim.study.writing import settings


@dataclass(frozen=True)
class Options:
    engine: str = "auto"
    device: str = "auto"
    timing_only: bool = False
    trace: bool = False


@dataclass(frozen=True, slots=True)
class Case:
    """One arm at one point. Its `Experiment` is made again when needed, so that a long sweep stays small."""

    arm: str
    identity: str
    engine: str
    repetitions: int
    rounds: int
    size: Size
    tables: dict[str, str]  # the resolved settings as JSON by top-level key, so that points share equal ones

    @property
    def settings(self) -> str:
        """As one JSON object."""
        return "{" + ", ".join(f'"{key}": {text}' for key, text in self.tables.items()) + "}"


@dataclass(frozen=True)
class Unit:
    """Some repetitions of one arm."""

    identity: str
    label: str
    experiment: Experiment
    span: range
    engine: str
    device: str
    timing_only: bool
    checkpoint: Path | None


class Plan:
    def __init__(self, scenario: Scenario, points: Iterable[Point], options: Options, local_workers: int = 1) -> None:
        self.scenario, self.options = scenario, options
        self._sizer, self._identities = Sizer(options.timing_only, local_workers), Identities(scenario.plugins)
        self.points = [(point, [self._case(arm, point) for arm in scenario.arm_names]) for point in points]
        self.cases = [*cases for _, cases in self.points]

    @staticmethod
    def name(point: Point, cases: list[Case]) -> str:
        """A point's name in the result tables."""
        return digest(repr([str(point), [(case.arm, case.identity, case.repetitions) for case in cases]]).encode())[:16]

    def missing(self, store: Store, workers: int) -> Iterator[tuple[Point, Case, range]]:
        """Equal arms are computed once. Where there are fewer arms than workers, their repetitions are divided."""
        shares = ceil(workers / len(self.cases))
        longest: dict[str, int] = {}
        for case in self.cases:
            longest[case.identity] = max(case.repetitions, longest.get(case.identity, 0))
        for point, cases in self.points:
            for case in cases:
                if longest.get(case.identity) == case.repetitions:
                    del longest[case.identity]
                    batch = min(case.size.batch, ceil(case.repetitions / shares))
                    yield from ((point, case, span) for span in store.missing(case.identity, case.repetitions, batch))

    def unit(self, point: Point, case: Case, span: range, store: Store | None) -> Unit:
        experiment, options = self.scenario.experiment(case.arm, point), self.options
        label = ", ".join(filter(None, [str(point), case.arm if self.scenario.study.arms or not point.values else ""]))
        checkpoint = store.checkpoint(case.identity, span) if store else None
        return Unit(
            case.identity, label, experiment, span, case.engine, options.device, options.timing_only, checkpoint
        )

    def _case(self, arm: str, point: Point) -> Case:
        experiment, options = self.scenario.experiment(arm, point), self.options
        try:
            engine = choose_engine(experiment, options.engine, options.timing_only)
            tables = {key: sys.intern(json.dumps(value)) for key, value in settings(experiment).items()}
            size = self._sizer.size(experiment, tables, engine)
            name = self._identities.of(experiment, tables, engine, options.device, options.timing_only)
        except InputError as error:
            raise InputError(f"{self.scenario.place(arm, point, str(error).partition(':')[0])}: {error}") from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return Case(arm, name, engine, experiment.repetitions, experiment.rounds, size, tables)
