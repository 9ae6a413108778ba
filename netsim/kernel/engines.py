"""Chooses an engine, and runs repetitions on it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

lazy import torch

from netsim.core.errors import InputError
from netsim.core.settings import unknown
from netsim.kernel.batch import Batch, Watcher
from netsim.kernel.event import run_events
from netsim.kernel.experiment import Experiment
from netsim.kernel.lockstep.engine import Lockstep
from netsim.kernel.lockstep.limits import Limits, Stuck
from netsim.kernel.outcome import Repetition, repetitions
from netsim.kernel.trace import Trace, TraceFull
from netsim.learning.device import full_precision

ENGINES = ("auto", "event", "lockstep")

_YOUNG_OBJECTS = 50_000


def against_lockstep(experiment: Experiment) -> str | None:
    """Why lockstep would not be exact, if it would not."""
    reasons = {
        f"the rounds of {experiment.protocol.kind!r} do not align": not experiment.protocol.aligned,
        "nodes.downlink makes delays depend on other senders": experiment.contended,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose_engine(experiment: Experiment, engine: str = "auto", timing_only: bool = False) -> str:
    if engine not in ENGINES:
        raise InputError(unknown("engine", engine, ENGINES))
    if timing_only and (key := _result_dependence(experiment)):
        raise InputError(f"--timing-only cannot be used with {key}, which makes durations depend on what is learnt")
    reason = against_lockstep(experiment)
    if reason and engine == "lockstep":
        raise InputError(f"--engine lockstep would give wrong results here: {reason}")
    return "event" if reason or engine == "event" else "lockstep"


def _result_dependence(experiment: Experiment) -> str | None:
    return "stop.accuracy" if experiment.stop.accuracy is not None else experiment.protocol.waits_for_results


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Messages in flight outlive Python's young generation, and searching them for cycles took a third of a run."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def simulate(
    experiment: Experiment,
    numbers: Sequence[int],
    engine: str = "auto",
    device: torch.device | str = "cpu",
    timing_only: bool = False,
    watch: Watcher = lambda round, metrics: None,
    checkpoint: Path | None = None,
) -> list[Repetition]:
    """Runs the repetitions with these numbers together, from their `checkpoint` if it exists."""
    engine = choose_engine(experiment, engine, timing_only)
    with full_precision(), _seldom_collecting():
        batch = partial(Batch, experiment, numbers, torch.device(device))
        if engine == "lockstep":
            with suppress(Stuck):
                limits = _rehearsed(experiment, batch)
                return list(repetitions(Lockstep(batch(timing_only, watch), limits).run()))
        recorders = run_events(batch(timing_only, watch, checkpoint))
        return [*repetitions(recorder) for recorder in recorders]


def _rehearsed(experiment: Experiment, batch: Callable[..., Batch]) -> Limits | None:
    """Where the run ends, if lockstep would learn that only when some nodes are past it."""
    on_grid = experiment.stop.accuracy is not None and experiment.evaluation_period is not None
    if experiment.stop.bytes is None and not on_grid:
        return None
    return Lockstep(batch(timing_only=not (on_grid or experiment.protocol.waits_for_results))).rehearse()


def trace(experiment: Experiment, device: torch.device | str = "cpu") -> Trace:
    """Replays the first repetition on the event engine, so that tracing cannot change any result."""
    with full_precision():
        batch = Batch(experiment, [0], torch.device(device), timing_only=not _result_dependence(experiment))
        (world,) = batch.worlds
        events = Trace(world.network.master, complete=False)
        with suppress(TraceFull):
            run_events(batch, events)
            events.complete = True
    events.add_background(world.network, world.start)
    return events
