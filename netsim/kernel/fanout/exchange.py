"""A node's exchange from its send to its inbox, and how long each round's messages are kept."""

import types
from collections.abc import Generator
from functools import partial
from math import inf
from typing import Any

import numpy as np
from simpy import Event
lazy import torch

from netsim.core.arrays import Floats, Ids
from netsim.core.gathered import Gathered
from netsim.kernel.channel import Late
from netsim.kernel.closing import transfer_time
from netsim.kernel.fanout.port import Port
from netsim.kernel.fanout.round import UNKNOWN, Round
from netsim.kernel.fanout.senders import Channels, Singles
from netsim.kernel.fanout.volleys import Volleys
from netsim.kernel.fanout.waits import Waits, turn_to_send
from netsim.kernel.peer import Inbox
from netsim.kernel.wire import Blob
from netsim.learning.device import upload
lazy from netsim.kernel.event import Run
lazy from netsim.kernel.host import Host


class Fanout:
    def __init__(self, run: Run) -> None:
        self._run, self._clock, self._network = run, run.clock, run.world.network
        network, experiment = run.world.network, run.experiment
        self._degrees = np.diff(network.first_in)
        self._readers = sum(not node._retired for node in run.nodes)
        self._budgeted = experiment.stop.bytes is not None
        self._in_turn = self._budgeted or experiment.stop.accuracy is not None
        self._judged = bool(experiment.trust or experiment.attack)
        self._singly = bool(experiment.contended or run.trace or not experiment.protocol.only_exchanges)
        silent = experiment.attack and experiment.attack.silent
        loses = silent or self._budgeted or network.outages or run.world.radio_loses or network.loss.any()
        self._plain = not (self._singly or loses or experiment.limits_uplinks) and bool(self._degrees.all())
        self._rounds: dict[int, Round] = {}
        self.waits = Waits(run, self._rounds, self._plain)
        self._sender = (Volleys if self._plain else Singles if self._singly else Channels)(run, self.waits)
        self._ports = [Port(node, network) for node in run.nodes]
        self._late = Late([run.world])

    @types.coroutine  # to yield its events itself, which spares each a generator
    def exchange(
        self, node: Host, model: Any, per_edge: Any, quorum: int | None, deadline: float, staleness: int
    ) -> Generator[Event, Any, Inbox]:
        port, clock = self._ports[node.id], self._clock
        if self._singly:
            yield from node.flush().__await__()
        elif port.free > clock._now:
            yield from node.sleep(until=port.free).__await__()
        if self._in_turn:  # who still gets to send must not depend on how SimPy orders a tie
            yield clock.fire(Event(clock), clock._now, None, turn_to_send(port.rounds + 1, node.id))
        port.rounds, port.staleness = port.rounds + 1, staleness
        opens = not isinstance(model, Blob) and node._computes
        self._send(port, model, per_edge, opens)

        inbox, table = Inbox(), self._rounds.get(port.rounds - staleness)
        usable = port.slots.usable(port.rounds) if self._judged else None
        arrived, inbox.count = None, len(port.senders)
        if table:
            yield self.waits.begin(table, port, quorum, deadline, usable)
            if port.patient:
                last, arrival = port.event._value
            else:
                arrived = ((table.arrival[port.inward] <= clock._now) & port.slots.valid[0])[None]
                inbox.count, timely = np.count_nonzero(arrived), np.where(arrived[0], table.arrival[port.inward], 0.0)
                arrival = timely.item(last := timely.argmax())
            self._waited(port, clock._now, table.starts[port.senders[last]], arrival)
            if self._judged:
                port.slots.observe(table.number, arrived, partial(_sent_at, table, port, arrived), staleness)
        latest = self._latest(port, inbox, staleness) if staleness else None
        if not inbox.count:
            port.slots.count("unheard_rounds", np.ones(1))
        if opens:
            self._open(port, inbox, model, per_edge, latest, arrived, usable)
        self._release(port, port.rounds - staleness)
        if self._run.crashes:
            yield from node._recover()
        return inbox

    def left(self, node: int) -> float:
        return self._ports[node].free

    def retire(self, node: Host) -> None:
        """Nobody keeps messages for a node that is gone."""
        self._readers -= 1
        self._release(self._ports[node.id], max(self._rounds, default=0))

    def settle(self) -> None:
        self._sender.settle()
        for port in self._ports:
            if port.waiting:
                self._waited(port, self._run.end, 0.0, 0.0)
            port.slots.settle()
        for table in self._rounds.values():
            self._keep_late(table)
        self._late.settle(np.array([self._run.end]))

    def _send(self, port: Port, model: Any, per_edge: Any, with_values: bool) -> None:
        node, number = port.node, port.rounds
        if not (table := self._rounds.get(number)):
            table = Round(number, self._degrees, len(self._network.src), self._readers, self._plain)
            self._rounds[number] = table
        table.starts[node.id] = self._clock._now
        table.sizes[node.id] = size = node._size(model, per_edge)
        degree = self._sender.send(port, table, size)
        if with_values:
            table.sent[node.id] = (model.clone(), None if per_edge is None else per_edge.clone(), degree)
        else:
            table.sent[node.id] = (None, None, degree)

    def _waited(self, port: Port, end: float, sent: float, arrival: float) -> None:
        left = self._run.transport.left(port.node.id) if self._singly else port.free
        port.node._transfer += transfer_time(port.start, end, left, sent, arrival)
        port.waiting = False

    def _latest(self, port: Port, inbox: Inbox, staleness: int) -> Ids:
        """By slot, the latest round whose message has arrived within the bound, or 0."""
        oldest, now = max(1, port.rounds - staleness), self._clock.now
        for heard in port.heard:
            settled = newest = min(self._ports[heard.sender].rounds, port.rounds + staleness + 1)
            for number in range(newest, max(heard.settled, oldest - 1), -1):
                arrival = self._rounds[number].arrival.item(heard.link) if number in self._rounds else inf
                if arrival <= now:
                    heard.latest = number
                    break
                if arrival < inf:
                    settled = number - 1
            heard.settled = settled
        latest = np.array([heard.latest if heard.latest >= oldest else 0 for heard in port.heard])
        inbox.count = np.count_nonzero(latest)
        if not port.node._attacks:
            self._run.stale(int((port.rounds - latest[latest > 0]).clip(0).sum()), inbox.count)
        return latest

    def _open(
        self, port: Port, inbox: Inbox, model: Any, per_edge: Any, latest: Ids | None, arrived: Any, usable: Any
    ) -> None:
        tables: list[Any] = [self._rounds[port.rounds]] * len(port.senders)
        if latest is not None:
            tables, arrived = [self._rounds.get(number) for number in latest.tolist()], latest[None] > 0
        nothing = (None, None, 0)
        sent = [(table and table.sent[sender]) or nothing for table, sender in zip(tables, port.senders, strict=True)]
        models = Gathered.of(torch.cat([model if each[0] is None else each[0] for each in sent])[None])
        if per_edge is not None:
            parts = [model.new_zeros(1, 1), *(each[1] for each in sent if each[1] is not None)]
            widths = np.array([0 if each[1] is None else each[1].shape[1] for each in sent])
            places = np.where((port.back >= 0) & (widths > 0), widths.cumsum() - widths + 1 + port.back, 0)
            per_edge = torch.cat(parts, 1).take(upload(places[None], model.device))
        port.slots.open(inbox, port.rounds, model, models, per_edge, arrived, usable)
        own = self._rounds[port.rounds].sent[port.node.id][2]
        inbox.degrees = lambda: (model.new_tensor([[own]]), model.new_tensor([[each[2] for each in sent]]))

    def _release(self, port: Port, through: int) -> None:
        while port.released < through:
            port.released += 1
            if table := self._rounds.get(port.released):
                table.readers -= 1
                if not table.readers:
                    self._sender.complete(table)
                    self._keep_late(self._rounds.pop(port.released))

    def _keep_late(self, table: Round) -> None:
        now = min(self._clock.now, self._run.end)
        if len(links := ((table.ends > now) & (table.ends < UNKNOWN)).nonzero()[0]):
            sizes = np.take(table.sizes, self._network.src[links])
            self._late.add(np.array([now]), 0 * links, links, table.ends[links], table.arrival[links] == inf, sizes)


def _sent_at(table: Round, port: Port, arrived: Any) -> Floats:
    starts = np.array([[table.starts[sender] for sender in port.senders]])
    return starts if arrived is None else np.where(arrived, starts, port.start)
