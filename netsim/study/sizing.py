"""How large an arm is: whether it fits in memory, and how many of its repetitions run together."""

import sys
from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path

import psutil
lazy import torch

from netsim.core.errors import InputError
from netsim.core.units import SIZE
from netsim.kernel.experiment import Experiment
from netsim.kernel.regret import held_rounds
from netsim.kernel.tasks import Supervised, task_of
from netsim.learning.data.stream import LogisticStream
from netsim.network.platform import Platform

_BATCH_BYTES = 2**28
_BATCH_LINKS = 2**17  # beyond which lockstep's arrays leave the cache
_BATCH_REPETITIONS = 128
_TRIED_LINKS = 10**5  # a larger network is built only to run
_OPTIMUM = "rounds or data.dim"


@dataclass(frozen=True)
class Size:
    nodes: int
    links: int
    weights: int  # of one model
    batch: int  # repetitions that run together
    memory: float  # bytes, for one batch


class Sizer:
    """Also tries what only building can check, such as data files and a model's layers, once for equal settings."""

    def __init__(self, timing_only: bool, workers: int = 1) -> None:
        self._timing_only, self._workers = timing_only, workers
        self._weights: dict[tuple[object, ...], int] = {}
        self._networks: set[tuple[object, ...]] = set()

    def size(self, experiment: Experiment, settings: dict[str, str], engine: str) -> Size:
        nodes, links = experiment.topology.size, ceil(experiment.topology.links())
        if experiment.protocol.has_master and experiment.topology.kind == "star":
            links = 2 * nodes
        self._refuse(self._needs(experiment, engine, nodes, links, 0))
        weights = self._model_size(experiment, settings)
        self._refuse(needs := self._needs(experiment, engine, nodes, links, weights))
        key = tuple(settings.get(name) for name in Platform.model_fields if name != "seed")
        if links <= _TRIED_LINKS and key not in self._networks:
            next(experiment.networks([0], experiment.protocol.has_master, experiment.place_attackers))
            self._networks.add(key)
        optimum = needs.pop(_OPTIMUM, 0)  # which is solved for one repetition at a time
        batch = min(_BATCH_REPETITIONS, _BATCH_BYTES // sum(needs.values()))
        if engine == "lockstep":
            batch = min(batch, _BATCH_LINKS // max(links, 1))
        elif experiment.protocol.only_exchanges or self._timing_only or nodes * weights > 2**20:
            batch = 1  # nothing more would stack
        batch = ceil(experiment.repetitions / ceil(experiment.repetitions / max(batch, 1)))
        return Size(nodes, links, weights, batch, batch * sum(needs.values()) + optimum)

    def _model_size(self, experiment: Experiment, settings: dict[str, str]) -> int:
        if not experiment.protocol.learns:
            return 0
        if isinstance(experiment.data, LogisticStream) and not experiment.compression:
            return experiment.data.dim
        tables = [settings.get(name) for name in ("data", "model", "compression")]
        key = (*tables, experiment.protocol.kind, experiment.topology.size, id(vars(experiment.model).get("source")))
        if key not in self._weights:
            task = task_of(experiment, torch.device("cpu"))
            if isinstance(task, Supervised):
                task.learner.flops(1, 0, 1)
                experiment.data.federate(experiment.seed, 0, experiment.topology.size, task.device)  # type: ignore[attr-defined]
            self._weights[key] = task.size
        return self._weights[key]

    def _needs(self, experiment: Experiment, engine: str, nodes: int, links: int, weights: int) -> dict[str, float]:
        """Bytes for one repetition, by the keys that lower them. The factors were measured."""
        exchanges = experiment.protocol.only_exchanges
        singly = exchanges and experiment.contended
        needs = {
            "topology.nodes": (4000.0 if singly else 500.0) * links + (4000 if engine == "event" else 500) * nodes,
            "rounds": 200.0 * experiment.rounds,
        }
        if self._timing_only:
            return needs
        if experiment.streams:
            needs[_OPTIMUM] = _optimum_bytes(experiment, nodes, weights)
        if experiment.protocol.has_master:
            return needs | {"the model's size or the clients in a round": 4.0 * weights * _at_master(experiment, nodes)}
        copies = _among_peers(experiment, nodes, links if exchanges else 0, engine)
        return needs | {"the model's size or topology.nodes": 4.0 * (1 + experiment.streams) * weights * copies}

    def _refuse(self, needs: dict[str, float]) -> None:
        if self._workers and (total := sum(needs.values()) * self._workers) > _memory():
            keys = max(needs, key=needs.__getitem__) + (", or --jobs" if self._workers > 1 else "")
            have = SIZE.format(_memory(), 2)
            raise InputError(f"this needs about {SIZE.format(total, 2)} of memory, and there is {have}; lower {keys}")


def _optimum_bytes(experiment: Experiment, nodes: int, dim: int) -> float:
    """The samples that are held, a tile of them in float64, and each node's Hessian."""
    if not (problem := experiment.protocol.proximity(experiment)):
        return 0
    honest = nodes - (experiment.attack.count(nodes) if experiment.attack else 0)
    held = problem.batch * min(experiment.rounds, held_rounds(honest, problem.batch, dim))
    rank = min(experiment.rounds * problem.batch, dim)
    return dim * (4.0 * honest * held + 24 * max(rank, problem.batch) + 8 * honest * rank)


def _at_master(experiment: Experiment, nodes: int) -> float:
    """How many models are held at once."""
    protocol = experiment.protocol
    clients = getattr(protocol, "clients_per_round", None) or getattr(protocol, "concurrency", None) or nodes
    streamed = getattr(getattr(protocol, "aggregator", None), "linear", True)
    copies = 3 * clients if experiment.attack or experiment.compression or not streamed else min(clients, 16)
    return 4 + copies + clients * hasattr(protocol, "concurrency") + (nodes if experiment.compression else 0)


def _among_peers(experiment: Experiment, nodes: int, links: int, engine: str) -> float:
    """The same, where `links` each carry a message in every round."""
    kept_rounds = min(getattr(experiment.protocol, "staleness", 0), experiment.rounds)
    by_link = 4 * bool(experiment.compression and experiment.compression.differential)
    by_link += 3 * bool(experiment.attack and experiment.attack.by_message and engine == "lockstep")
    return (9 + kept_rounds) * nodes + by_link * links


@cache
def _memory() -> float:
    """The least of the machine's memory, the container's, and what the process's own limits leave."""
    limits = [psutil.virtual_memory().total]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    if sys.platform == "linux":
        process = psutil.Process()
        used = {psutil.RLIMIT_AS: process.memory_info().vms, psutil.RLIMIT_DATA: process.memory_info().data}
        limits += [cap - taken for kind, taken in used.items() if (cap := process.rlimit(kind)[0]) > 0]
    return max(min(limits), 0)
