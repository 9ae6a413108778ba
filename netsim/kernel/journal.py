"""Checkpoints within a run of the event engine.

A coroutine cannot be stored, but clocks are cheap and repeatable. So a resumed run starts from the beginning with its
numerical work skipped: the journal supplies the few results that were read, and the weights that are still in use.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

lazy import torch
lazy from safetensors import safe_open
lazy from safetensors.torch import save

from netsim.core import files
from netsim.kernel.deferred import Weights, pending, resolve

_PERIOD = 1.0  # wall seconds between checkpoints, or
_PATIENCE = 30  # this many times what writing one takes


def seconds_spent(path: Path | None) -> float:
    """The wall time that it took to reach the checkpoint at `path`, if there is one."""
    if not (path and path.exists()):
        return 0.0
    with safe_open(path, "np") as file:
        return float(file.metadata()["seconds"])


class Journal:
    """Without a path it keeps nothing."""

    def __init__(self, path: Path | None, device: torch.device) -> None:
        self._path, self._due = path, monotonic() + _PERIOD
        self._begun = monotonic() - seconds_spent(path)
        self._computed: WeakValueDictionary[int, Weights] = WeakValueDictionary()
        self._count = self._turn = self._stored_turn = self._read = 0
        self._notes: list[Any] = []
        self._stored: dict[str, torch.Tensor] = {}
        if path and path.exists():
            with safe_open(path, "pt", str(device)) as file:
                self._stored_turn, self._notes = json.loads(file.metadata()["journal"])
                self._stored = {name: file.get_tensor(name).clone() for name in list(file.keys())}

    @property
    def replaying(self) -> bool:
        return self._turn < self._stored_turn

    def resolve(self, wanted: list[Weights], stand_in: torch.Tensor) -> None:
        if self._path:
            self._number(pending(wanted), stand_in)
        resolve(wanted)

    def noted[Note](self, result: Callable[[], Note]) -> Note:
        """A result that depends on computed weights, as JSON can hold it."""
        if not self._path:
            return result()
        if self._read == len(self._notes):
            self._notes.append(result())
        self._read += 1
        return self._notes[self._read - 1]

    def abandon(self) -> None:
        """The protocol has read weights, which a replay could not give it."""
        self._path = None

    def turn(self) -> None:
        """Ends one pass over the repetitions."""
        self._turn += 1
        if self._path and self._turn > self._stored_turn and (start := monotonic()) >= self._due:
            values = {str(number): each.value.contiguous().cpu().clone() for number, each in self._computed.items()}
            about = {"journal": json.dumps([self._turn, self._notes]), "seconds": str(start - self._begun)}
            files.write(self._path, save(values, about))
            self._due = monotonic() + max(_PERIOD, _PATIENCE * (monotonic() - start))

    def _number(self, planned: Iterable[Weights], stand_in: torch.Tensor) -> None:
        for weights in planned:
            self._count += 1
            self._computed[self._count] = weights
            if self.replaying:
                weights.settle(self._stored.pop(str(self._count), stand_in))
