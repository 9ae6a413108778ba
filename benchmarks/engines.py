"""The two engines against the same work written directly on SimPy."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from typing import ClassVar, Literal

import numpy as np
import torch

import netsim.protocols  # registers the protocols
from benchmarks.harness import Contender, Limit, Row, in_own_process, race, timed
from benchmarks.peers import simpy_messages as plain
from netsim.core import draws
from netsim.kernel.batch import Batch
from netsim.kernel.engines import simulate
from netsim.kernel.experiment import Experiment
from netsim.kernel.lockstep.engine import Lockstep
from netsim.kernel.node import Node
from netsim.kernel.outcome import Repetition
from netsim.kernel.protocol import Protocol
from netsim.kernel.wire import Blob

NODES, HONEST, DIM, ROUNDS, REPETITIONS = 45, 15, 50, 1000, 50
LATENCY, JITTER, BANDWIDTH = 5e-3, 2e-3, 1e6 / 8
SLICE = 200  # rounds of one repetition, which is what the baselines run
BLOB = 1000

NETWORK = {"topology": {"nodes": NODES}, "link": {"latency": "5 ms", "jitter": "2 ms", "bandwidth": "1 Mbit/s"}}
GUARDED = NETWORK | {"rounds": ROUNDS, "attack": {"nodes": NODES - HONEST}, "trust": {}, "protocol": "trust_mtl"}


class Broadcast(Protocol):
    """Every node sends a blob to all others, and waits for theirs."""

    kind: Literal["benchmark_broadcast"] = "benchmark_broadcast"
    learns: ClassVar[bool] = False

    async def run(self, node: Node) -> None:
        blob = Blob(BLOB)
        for round in range(1, node.rounds + 1):
            await node.exchange(blob)
            node.report(round)

    @property
    def only_exchanges(self) -> bool:
        return True


class Unicast(Protocol):
    """The same, sent one message at a time. As in the baseline, a node wakes once when it has heard from all."""

    kind: Literal["benchmark_unicast"] = "benchmark_unicast"
    learns: ClassVar[bool] = False

    async def run(self, node: Node) -> None:
        blob, neighbours, heard = Blob(BLOB), node.neighbours, [0] * (node.rounds + 1)
        for round in range(1, node.rounds + 1):
            for neighbour in neighbours:
                node.send(neighbour, blob)
            while heard[round] < len(neighbours):
                for message in await node.gather(len(neighbours) - heard[round]):
                    heard[message.round] += 1
            node.report(round)


def uniforms(purpose: str) -> np.ndarray:
    """`[round, receiver, sender]`: the draws of netsim's first repetition, for a baseline to use too."""
    ids = np.arange(NODES)
    keys = draws.fold(draws.root(0, 0, purpose), ids[:, None], ids, np.arange(1, SLICE + 1)[:, None, None])
    return draws.uniform(keys)


def links() -> plain.Links:
    return plain.Links(LATENCY, BANDWIDTH, (JITTER * uniforms("channel")).swapaxes(1, 2).tolist())


def apart(baseline: Callable[[], object], units: float) -> Contender:
    """Times a baseline as in a process of its own, where the collector does not walk through netsim's imports."""

    def contender() -> float:
        gc.freeze()
        try:
            return timed(baseline, units)()
        finally:
            gc.unfreeze()

    return contender


def check_traffic(result: Repetition, mesh: plain.Mesh) -> None:
    ours = [result.metrics[name] for name in ("virtual_time_s", "messages_delivered", "bytes_sent")]
    theirs = [mesh.env.now, mesh.delivered, mesh.size * np.sum(mesh.sent)]
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, err_msg="SimPy disagrees on time or traffic")


def headline() -> Iterator[Row | Limit]:
    eta, jittery, ids = ROUNDS**-0.5, links(), np.arange(HONEST)
    short = Experiment.model_validate(GUARDED | {"rounds": SLICE, "protocol": {"kind": "trust_mtl", "step": eta}})
    samples = torch.from_numpy(short.data.samples(0, 0 * ids, ids, 1, SLICE, 1)[:, :, 0]).double()
    means = np.where(np.arange(NODES) < HONEST, 0.55, 0.45)
    alphas = torch.from_numpy(means + 0.8 * (uniforms("evidence")[:, :HONEST] - 0.5))
    compute_time = (4 + 6 * (NODES - 1) + 5) * DIM / 1e9

    def baseline() -> tuple[plain.Mesh, torch.Tensor]:
        mesh = plain.Mesh(NODES, 4 * DIM + 4, jittery)
        return mesh, plain.trust_mtl(mesh, samples, alphas, eta, compute_time)

    (mesh, models), (result,) = baseline(), simulate(short, [0])
    check_traffic(result, mesh)
    np.testing.assert_allclose(result.weights["x"], models.numpy(), atol=1e-9, err_msg="SimPy disagrees on the models")

    arm, peaks = Experiment.model_validate(GUARDED), []

    def one_arm() -> None:
        """`simulate`, short of the optimum and the tables."""
        Lockstep(Batch(arm, range(REPETITIONS), torch.device("cpu"))).run()

    theirs = apart(baseline, SLICE / (ROUNDS * REPETITIONS))
    yield from race("Headline: one arm", timed(one_arm), {"SimPy callbacks, torch a node": (theirs, 100.0)})
    whole = timed(lambda: peaks.append(in_own_process(f"{__name__}:study")[1]))
    yield from race("Headline: five arms, optimum and figures", whole, {"The same, one arm": (theirs, 5.0)}, turns=3)
    yield Limit("Headline: peak memory", "the whole study", max(peaks), 2, "GB")


def study() -> float:
    """The shipped study. Its caller times the whole process, imports included."""
    with tempfile.TemporaryDirectory() as folder:
        return timed(lambda: netsim.run("byzantine_dominant", out=folder, device="cpu"))()


def all_to_all(workload: str, protocol: Protocol, peer: str, mesh: type[plain.Mesh], target: float) -> Iterator[Row]:
    """Seconds for a million messages. Each contender runs for a similar time, so netsim may run more rounds."""
    jittery, millions = links(), NODES * (NODES - 1) / 1e6

    def baseline() -> plain.Mesh:
        return plain.chatter(mesh(NODES, BLOB, jittery), SLICE)

    def ours(rounds: int) -> Repetition:
        return simulate(Experiment.model_validate(NETWORK | {"rounds": rounds, "protocol": protocol}), [0], "event")[0]

    check_traffic(ours(SLICE), baseline())
    rounds = ROUNDS if target > 1 else SLICE
    peers = {peer: (apart(baseline, SLICE * millions), target)}
    yield from race(workload, timed(lambda: ours(rounds), rounds * millions), peers)


def broadcast() -> Iterator[Row]:
    return all_to_all("Broadcast: a million messages", Broadcast(), "SimPy callbacks", plain.Mesh, 15.0)


def unicast() -> Iterator[Row]:
    return all_to_all("Unicast: a million messages", Unicast(), "A SimPy process a message", plain.ProcessMesh, 1.0)
