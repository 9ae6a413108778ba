"""The event engine, which defines what a scenario means: one SimPy process a node, and no global barrier."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from math import inf
from typing import Any, cast

import numpy as np
from simpy import Event
from simpy.core import EmptySchedule

from netsim.kernel.batch import Batch
from netsim.kernel.baton import Baton
from netsim.kernel.clock import Clock, wait
from netsim.kernel.closing import named, stall
from netsim.kernel.deferred import Trained, Weights
from netsim.kernel.fanout.exchange import Fanout
from netsim.kernel.gate import Gate
from netsim.kernel.host import Host
from netsim.kernel.messages import Message
from netsim.kernel.node import Node
from netsim.kernel.progress import Progress
from netsim.kernel.recorder import Recorder
from netsim.kernel.trace import Trace
from netsim.kernel.transport import Transport
from netsim.kernel.world import World

_BACKLOG_VALUES = 2**24  # deferred work is computed once its results would be this large, or
_BACKLOG_JOBS = 8192  # once there is this much of it, or
_BACKLOG_FLOPS = 2e10  # once it would take long enough to hold up progress and checkpoints
_PATIENCE = 10_000  # changes of the network that a master sits out in a row, waiting for any client


def run_events(batch: Batch, trace: Trace | None = None) -> list[Recorder]:
    """Each repetition runs until it needs values. Those of all repetitions are then computed together."""
    runs = [Run(batch, world, trace) for world in batch.worlds]
    with ExitStack() as lives:
        for run in runs:
            lives.enter_context(run.alive())
        _take_turns(batch, runs)
    return [run.progress.recorder for run in runs]


def _take_turns(batch: Batch, runs: list[Run]) -> None:
    running = runs
    while running:
        for run in running:
            run.advance()
        batch.journal.resolve([*run.wanted() for run in running], runs[0].initial.value)
        for run in running:
            run.computed()
        if running := [run for run in running if run.end == inf]:
            batch.journal.turn()


class Run:
    """One repetition."""

    def __init__(self, batch: Batch, world: World, trace: Trace | None) -> None:
        self.batch, self.experiment, self.world, self.trace = batch, batch.experiment, world, trace
        network = world.network
        self.worlds, self.ids, self.speeds = [world], np.arange(network.total), network.speed.tolist()
        self.crashes = batch.experiment.crashes
        self.initial = self.last_honest = world.shards.initial if world.shards else Weights()
        self.samples = [*world.shards.sizes(), 0] if world.shards else [0] * network.total
        self.clock = Clock(world.start)
        self.completed, self.end = 0, inf
        self.bytes_by = world.ledger.nodes["bytes_sent"].tolist()
        self.bytes = sum(self.bytes_by)
        self._budget = inf if batch.experiment.stop.bytes is None else batch.experiment.stop.bytes
        self._paused, self._backlog, self._waited = False, 0.0, 0
        self.shuffle: tuple[int, list[int]] = (-1, [])
        self._kept: list[Weights] = []
        self.uncosted: list[Trained] = []  # jobs that stop early, whose cost the next values will show
        self._rejected: list[int] = []
        size = batch.task.size if batch.task else 1
        self._most_backlog = min(_BACKLOG_JOBS, _BACKLOG_VALUES // size) // len(batch.worlds)
        self.transport, self.gate, self.baton = Transport(self), Gate(self), Baton(self)
        self.nodes = [Node(self, id) for id in range(network.total)]
        self.progress = Progress(self)
        self._alive = network.total

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Starts the nodes, and in the end closes those that are still waiting or never began."""
        lives = [self._live(node) for node in self.nodes]
        try:
            for life in lives:
                self.clock.process(cast(Any, life))
            yield
        finally:
            for life in lives:
                life.close()

    @cached_property
    def fanout(self) -> Fanout:
        return Fanout(self)

    def advance(self) -> None:
        """Runs until values are needed, or to the end."""
        self._paused, clock, limit = False, self.clock, self.experiment.stop.time
        if self.progress.reached_target():
            self.finish()
        clock.sweep()
        try:
            while not self._paused:
                if limit < inf and limit < clock.upcoming() < inf:
                    self.finish(max(limit, clock.now))
                else:
                    clock.step()
        except EmptySchedule:
            self._stalled()
        if self.end < inf:
            self._settle()

    def finish(self, time: float | None = None) -> None:
        self.end, self._paused = min(self.end, self.clock.now if time is None else time), True

    def retire(self, node: Host) -> None:
        """A node has returned, or is down for good."""
        if not node._retired:
            if "fanout" in vars(self):
                self.fanout.retire(node)
            node._retired = True
            self._alive -= 1
            self.progress.retire(node)
            if not self._alive or node.id == self.world.network.master:
                self.finish()

    def deliver(self, message: Message, arrived: bool) -> None:
        if arrived:
            if not self.gate.idle:
                self.gate.admit(message)
            if not (receiver := self.nodes[message.receiver])._retired:
                receiver._put(message)

    def spend(self, node: int, size: float) -> bool:
        """Charges bytes, or ends the run if they would exceed its budget."""
        if self.bytes + size > self._budget or self.end < inf:
            self.finish()
            return False
        self.bytes += size
        self.bytes_by[node] += size
        return True

    def left(self, node: int) -> float:
        """When a node's messages have left it."""
        left = self.transport.left(node)
        return max(left, self.fanout.left(node)) if "fanout" in vars(self) else left

    def reaches(self, source: int, node: int) -> bool:
        if reached := source != node and self.transport.router.path(source, node, self.clock.now, self.completed + 1):
            self._waited = 0
        return bool(reached)

    def reachable(self, source: int, candidates: Any) -> Any:
        """The candidates that are up and have a path from `source`."""
        reached = self.transport.router.reachable(source, self.clock.now, self.completed + 1)
        candidates = candidates if reached is None else np.compress(reached[candidates], candidates)
        self._waited = 0 if len(candidates) else self._waited + 1
        return candidates

    def patience(self, clients: Sequence[int]) -> float:
        """When to look again for one of these clients."""
        outages, now = self.world.network.outages, self.clock.now
        if not outages or self._waited >= _PATIENCE:
            return inf
        if any(outages.down_after(client, now) > now for client in clients):
            return outages.next_change(now)
        return min((outages.up_after(client, now) for client in clients), default=inf)

    def stale(self, rounds: int, updates: int) -> None:
        self.world.ledger.counts["stale_rounds"] += rounds
        self.world.ledger.counts["updates"] += updates

    def reject(self, senders: Sequence[int], place: int) -> None:
        """An input of an aggregate is unusable. That after the senders' is the receiver's own."""
        self._rejected += senders[place : place + 1]

    def computed(self) -> None:
        """Takes note of what the values that were wanted have shown."""
        for sender in self.batch.journal.noted(self._rejected.copy):
            self.world.ledger.counts["messages_rejected"] += 1
            self.world.ledger.counts["diverged"] += not self.world.network.attackers[sender]
        for trained in self.uncosted:
            trained.flops = self.batch.journal.noted(partial(float, trained.flops))
        self._rejected.clear()
        self.uncosted.clear()
        self.progress.recorder.score()

    def deferred[Pending: Weights](self, weights: Pending, flops: float = 0.0) -> Pending:
        self._backlog += 1 + flops * self._most_backlog * len(self.batch.worlds) / _BACKLOG_FLOPS
        return weights

    def keep[Pending: Weights](self, weights: Pending) -> Pending:
        """Has state computed with the next values, so that it does not hold on to its past."""
        self._kept.append(weights)
        return weights

    async def force(self, weights: Weights) -> None:
        if weights.value is None:
            self.keep(weights)
            await self._pause()

    async def checked(self) -> None:
        """Lets a run that may just have reached its target end, before anything more is sent."""
        if self._paused and self.experiment.stop.accuracy is not None:
            await self._pause()

    def catch_up(self, now: bool = False) -> None:
        """A good moment to compute what has been deferred, if there is enough of it."""
        self._backlog += 1
        self._paused |= now or self._backlog >= self._most_backlog

    def wanted(self) -> list[Weights]:
        kept, self._kept, self._backlog = self._kept, [], 0
        return [*kept, *self.progress.wanted()] if self.batch.learns else []

    async def _pause(self) -> None:
        self._paused = True
        await wait(self.clock.fire(Event(self.clock), self.clock.now, None, priority=0))

    async def _live(self, node: Node) -> None:
        if self.crashes:
            await node._recover()
        protocol = self.experiment.protocol
        await (protocol.serve(node) if node.id == self.world.network.master else protocol.run(node))
        node._ended = self.clock.now
        self.retire(node)

    def _stalled(self) -> None:
        network = self.world.network
        for node in self.nodes if self.crashes and network.outages else ():  # an idle node does not see its own crash
            if network.outages.up_after(node.id, self.clock.now) == inf:  # type: ignore[union-attr]
                self.retire(node)
        if self.end < inf:
            return
        waits = self.fanout.waits.described() if "fanout" in vars(self) else {}
        for node in self.nodes:
            if node._calls:
                waits[node.id] = (
                    f"in round {node.round} for {named(sorted(call.callee for call in node._calls), network.master)}"
                )
        idle = {node.id: "for any message" for node in self.nodes if not node._retired and node.id not in waits}
        raise stall(network.repetition, self.clock.now, dict(sorted(waits.items())) | idle, network.master)

    def _settle(self) -> None:
        counts = self.world.ledger.counts
        if "fanout" in vars(self):
            self.fanout.settle()
        counts["all_down"] = not self._alive and all(node._ended == inf for node in self.nodes)
        counts["baton_never_moved"] = self.baton.never_moved
        for node in self.nodes:
            counts["unanswered"] += sum(call.lost and call.endless for call in node._calls or ())
            node._unblock(None, self.end)
            unfinished = min(max(node._working[0] - self.end, 0.0), node._working[1])
            node._compute -= unfinished
            node._flops -= unfinished * self.speeds[node.id] if unfinished else 0.0
            counts["wasted_flops"] += node._flops - node._serving.spent if node._serving else 0.0
        spent = [(min(node._ended, self.end), node._compute, node._transfer, node._flops) for node in self.nodes]
        self.world.ledger.timed(*np.array(spent).T)
        self.transport.settle()
        self.gate.settle()
        self.progress.settle()
