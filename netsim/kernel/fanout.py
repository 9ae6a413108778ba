"""The exchange in the event engine: one vectorised send to all neighbours, and one wake-up for all that come back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf
from typing import Any

import numpy as np
from simpy import Event
lazy import torch

from netsim.core.gathered import Gathered
from netsim.core.spread import Floats, Ids
from netsim.kernel.channel import Channel, Late
from netsim.kernel.clock import CLOSING, cancel, wait
from netsim.kernel.closing import closing_time, named, transfer_time
from netsim.kernel.messages import Message
from netsim.kernel.peer import Inbox
from netsim.kernel.volley import UNKNOWN, Round, Volleys
from netsim.kernel.wire import Blob
from netsim.kernel.world import Pairs, World
from netsim.learning.device import upload
lazy from netsim.kernel.event import Run
lazy from netsim.kernel.host import Host

_TURNS = 2**32  # more than there are nodes


def _priority(round: int) -> int:
    """Within one instant, exchanges close in the order of their rounds. Before each, its senders can take turns."""
    return CLOSING + round * _TURNS


@dataclass(slots=True)
class _Heard:
    """What has come over one link, where rounds do not align."""

    sender: int
    link: int
    latest: int = 0  # the round of the newest message that has arrived
    settled: int = 0  # up to this round, nothing newer can still arrive


class _Single(Message):
    """A message of an exchange that travels as a transfer of its own."""

    __slots__ = ("vanished",)

    vanished: Callable[[], None]

    def vanish(self) -> None:
        self.vanished()


class _Port:
    """One node's links, and its latest wait."""

    event: Event
    start: float
    patient: bool  # every message will come, and it waits for them all; otherwise the rest apply
    quorum: int | None
    deadline: float
    usable: Any

    def __init__(self, node: Host, world: World, own_channel: bool) -> None:
        network = world.network
        first, last = network.first_in[node.id : node.id + 2].tolist()
        self.node, self.slots = node, node._slots
        self.inward = slice(first, last) if last > first else slice(-1, None)
        self.senders = self.slots.pairs.src[0].tolist()
        self.outward = network.links_out(node.id)
        self.receivers, self.degree = network.dst[self.outward], len(self.outward)
        self.slowest = float(network.bandwidth[self.outward].min(initial=inf))
        pairs = Pairs([world], self.receivers, np.full_like(self.receivers, node.id))
        self.channel = Channel(pairs, self.outward) if own_channel and self.degree else None
        self.rounds = self.released = self.staleness = 0
        self.free, self.waiting = 0.0, False
        self.excused: Any = None
        self.timer: Event | None = None

    @cached_property
    def heard(self) -> list[_Heard]:
        return list(map(_Heard, self.senders, self.slots.links[0].tolist(), strict=True))

    @cached_property
    def back(self) -> Ids:
        """By slot, this node's place among the slots of that sender, or -1."""
        return self.slots.pairs.worlds[0].network.slot_of(self.node.id, self.slots.pairs.src[0])


class Fanout:
    def __init__(self, run: Run) -> None:
        self._run, self._clock, self._network = run, run.clock, run.world.network
        network, experiment = run.world.network, run.experiment
        self._degrees = np.diff(network.first_in)
        self._readers = sum(not node._retired for node in run.nodes)
        self._budgeted = experiment.stop.bytes is not None
        self._shared = bool(experiment.contended or run.trace or not experiment.protocol.only_exchanges)
        silent = experiment.attack and experiment.attack.silent
        troubled = self._shared or silent or network.outages or run.world.radio_loses or network.loss.any()
        self._plain = not (troubled or experiment.limits_uplinks or self._budgeted) and bool(self._degrees.all())
        self._volleys = Volleys(run.world, run.clock, self._alert) if self._plain else None
        self._judged = bool(experiment.trust or experiment.attack)
        self._ports = [_Port(node, run.world, not (self._plain or self._shared)) for node in run.nodes]
        self._rounds: dict[int, Round] = {}
        self._late = Late([run.world])

    async def exchange(
        self, node: Host, model: Any, per_edge: Any, quorum: int | None, deadline: float, staleness: int
    ) -> Inbox:
        port, clock = self._ports[node.id], self._clock
        if self._shared:
            await node.flush()
        elif port.free > clock._now:
            await node.sleep(until=port.free)
        start = clock._now
        if self._budgeted:  # who still gets to send must not depend on how SimPy orders a tie
            await wait(clock.fire(Event(clock), start, None, _priority(port.rounds + 1) - _TURNS + node.id + 1))
        port.rounds, port.staleness = port.rounds + 1, staleness
        opens = node._computes and not isinstance(model, Blob)
        self._send(port, start, model, per_edge, opens)

        inbox, table = Inbox(), self._rounds.get(port.rounds - staleness)
        usable = port.slots.usable(port.rounds) if self._judged else None
        arrived, inbox.count = None, len(port.senders)
        if table:
            port.event, port.start, port.waiting = Event(clock), start, True
            port.patient = patient = self._plain and quorum is None and deadline == inf
            table.waits[node.id] = port
            if not patient:
                port.quorum, port.deadline, port.usable = quorum, deadline, None if usable is None else usable[0]
                port.excused = self._excuses(port, start) if self._network.outages else None
                self._look(table, port)
            elif not table.missing[node.id]:
                self._alert(table, [node.id])
            await wait(port.event)
            if patient:
                last, arrival = port.event._value
            else:
                arrived = ((table.arrival[port.inward] <= clock._now) & port.slots.valid[0])[None]
                inbox.count, timely = np.count_nonzero(arrived), np.where(arrived[0], table.arrival[port.inward], 0.0)
                arrival = timely.item(last := timely.argmax())
            self._waited(port, clock._now, table.starts[port.senders[last]], arrival)
            if self._judged:
                port.slots.observe(table.number, arrived, partial(self._sent_at, table, port, arrived), staleness)
        latest = self._latest(port, inbox, staleness) if staleness else None
        if not inbox.count:
            port.slots.count("unheard_rounds", np.ones(1))
        if opens:
            self._open(port, inbox, model, per_edge, latest, arrived, usable)
        self._release(port, port.rounds - staleness)
        if self._network.outages:
            await node._recover()
        return inbox

    def left(self, node: int) -> float:
        return self._ports[node].free

    def retire(self, node: Host) -> None:
        """Nobody keeps messages for a node that is gone."""
        self._readers -= 1
        self._release(self._ports[node.id], max(self._rounds, default=0))

    def waits(self) -> dict[int, str]:
        found = {}
        for table in self._rounds.values():
            for node, port in table.waits.items():
                missing = np.compress(self._answers(table, port) >= UNKNOWN, port.senders).tolist()
                found[node] = f"in round {table.number} for {named(missing)}"
        return found

    def settle(self) -> None:
        if self._volleys:
            self._volleys.settle()
        for port in self._ports:
            if port.waiting:
                self._waited(port, self._run.end, 0.0, 0.0)
            port.slots.settle()
            if port.channel:
                port.channel.settle()
        for table in self._rounds.values():
            self._keep_late(table)
        self._late.settle(np.array([self._run.end]))

    def _waited(self, port: _Port, end: float, sent: float, arrival: float) -> None:
        left = self._run.transport.left(port.node.id) if self._shared else port.free
        port.node._transfer += transfer_time(port.start, end, left, sent, arrival)
        port.waiting = False

    def _send(self, port: _Port, now: float, model: Any, per_edge: Any, with_values: bool) -> None:
        node, number, degree = port.node, port.rounds, port.degree
        table = self._rounds.get(number) or self._new_round(number)
        table.starts[node.id] = now
        table.sizes[node.id] = size = node._size(model, per_edge)
        if self._volleys:
            self._run.spend(node.id, size * degree)
            port.free = now + size / port.slowest
            self._volleys.send(table, node.id)
        elif self._shared:
            degree = len(node._neighbours(number))
            self._send_singly(port, table, size)
        elif port.channel:
            passage = port.channel.transmit(now, size, number, partial(self._paid, node) if self._budgeted else None)
            if passage.sent is not None:
                degree = int(np.count_nonzero(passage.sent))
            if not self._budgeted:
                self._run.spend(node.id, size * degree if passage.sent is None else passage.bytes.sum())
            port.free = max(float(np.max(passage.left)), now)
            links = port.outward
            table.arrival[links], table.answer[links], table.ends[links] = passage.arrival, passage.answer, passage.ends
            if port.staleness and not port.channel.lossless:
                table.answer[links] = np.minimum(passage.answer, UNKNOWN)
                self._answer_for_lost(table, links)
            table.missing[port.receivers] = missing = table.missing[port.receivers] - 1
            if np.count_nonzero(missing) < len(missing):
                self._alert(table, port.receivers[missing == 0].tolist())
        if with_values:
            table.sent[node.id] = (model.clone(), None if per_edge is None else per_edge.clone(), degree)
        else:
            table.sent[node.id] = (None, None, degree)

    def _paid(self, node: Host, wire: Floats) -> Any:
        """Which of a node's messages the budget pays for."""
        return np.array([not size or self._run.spend(node.id, size) for size in wire.tolist()])

    def _new_round(self, number: int) -> Round:
        table = self._rounds[number] = Round(number, self._degrees, len(self._network.src), self._readers, self._plain)
        if self._volleys:
            self._volleys.open(table)
        return table

    def _send_singly(self, port: _Port, table: Round, size: float) -> None:
        """Where a delay can depend on other traffic, each message is a transfer of its own."""
        for link, receiver in zip(port.outward.tolist(), port.receivers.tolist(), strict=True):
            message = _Single(port.node.id, receiver, None, None, table.number, 0)
            message.size, message.vanished = size, partial(self._lose, port, table, link)
            if self._run.gate.withholds(message):
                message.vanish()
            else:
                self._run.transport.send(message, partial(self._land, port, table, link), number=table.number)

    def _land(self, port: _Port, table: Round, link: int, message: Message, arrived: bool) -> None:
        table.answer[link] = now = self._clock.now
        table.arrival[link] = now if arrived else inf
        table.missing[message.receiver] -= 1
        if not table.missing[message.receiver]:
            self._alert(table, [message.receiver])
        if port.staleness:
            self._answer_for_lost(table, np.array([link]))

    def _lose(self, port: _Port, table: Round, link: int) -> None:
        if port.staleness:
            table.arrival[link], table.ends[link] = inf, self._clock.now
            if following := self._rounds.get(table.number + 1):
                self._answer_for_lost(following, np.array([link]))

    def _answer_for_lost(self, table: Round, links: Ids) -> None:
        """With staleness a newer message will do, so the next that gets through ends the wait for a lost one."""
        links = links[table.answer[links] < UNKNOWN]
        while older := self._rounds.get(table.number - 1):
            if not len(links := links[(older.arrival[links] == inf) & (older.answer[links] == UNKNOWN)]):
                break
            older.answer[links] = np.maximum(older.ends[links], table.answer[links])
            self._alert(table := older, self._network.dst[links].tolist())

    def _alert(self, table: Round, receivers: Iterable[int]) -> None:
        for receiver in receivers:
            if not (port := table.waits.get(receiver)):
                continue
            if port.patient:
                if table.last:
                    last = table.last[receiver]
                else:
                    arrivals = table.arrival[port.inward]
                    last = (slot := int(arrivals.argmax()), arrivals.item(slot))
                del table.waits[receiver]
                self._clock.fire(port.event, max(last[1], self._clock._now), last, _priority(table.number))
            else:
                self._look(table, port)

    def _sent_at(self, table: Round, port: _Port, arrived: Any) -> Floats:
        starts = np.array([[table.starts[sender] for sender in port.senders]])
        return starts if arrived is None else np.where(arrived, starts, port.start)

    def _excuses(self, port: _Port, start: float) -> Any:
        """By slot, when the receiver sees that it need not wait: the link is down now, or the sender crashes."""
        outages = self._network.outages
        assert outages
        if not port.slots.valid.any():
            return None
        down = outages.cut(port.slots.links[0], start, start, port.rounds)
        if not self._run.experiment.crashes:
            return down
        return np.minimum(down, [outages.down_after(sender, start) for sender in port.senders])

    def _answers(self, table: Round, port: _Port) -> Any:
        answer = table.answer[port.inward]
        return answer if port.excused is None else np.minimum(answer, port.excused)

    def _look(self, table: Round, port: _Port) -> None:
        """Works out the close from what has been sent so far, and when to look again."""
        now, node = self._clock._now, port.node.id
        arrival, answer = table.arrival[port.inward], self._answers(table, port)
        close = float(closing_time(port.start, arrival, answer, port.usable, port.quorum, port.deadline))
        cancel(port.timer)
        needed, unsent = 0, table.answer[port.inward] == UNKNOWN
        if close > now and unsent.any():
            awaited = unsent & (answer > now)
            needed = int(np.count_nonzero(awaited))
            if port.quorum is not None:  # to which even a message that is no longer awaited may add
                counted = (arrival < UNKNOWN) if port.usable is None else (arrival < UNKNOWN) & port.usable
                needed = min(needed or port.quorum, max(1, port.quorum - int(np.count_nonzero(counted))))
        if not needed:
            if close < UNKNOWN:
                del table.waits[node]
                self._clock.fire(port.event, max(close, now), None, _priority(table.number))
            return
        table.missing[node] = needed
        if (again := min(close, float(answer[awaited].min(initial=inf)))) < UNKNOWN:
            port.timer = self._clock.call(again, lambda _: self._look(table, port), None, _priority(table.number))

    def _latest(self, port: _Port, inbox: Inbox, staleness: int) -> Ids:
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
        self, port: _Port, inbox: Inbox, model: Any, per_edge: Any, latest: Ids | None, arrived: Any, usable: Any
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

    def _release(self, port: _Port, through: int) -> None:
        while port.released < through:
            port.released += 1
            if table := self._rounds.get(port.released):
                table.readers -= 1
                if not table.readers:
                    if self._volleys and table in self._volleys.pending:
                        self._volleys.launch()
                    self._keep_late(self._rounds.pop(port.released))

    def _keep_late(self, table: Round) -> None:
        now = min(self._clock.now, self._run.end)
        if len(links := np.flatnonzero((table.ends > now) & (table.ends < UNKNOWN))):
            sizes = np.take(table.sizes, self._network.src[links])
            self._late.add(np.array([now]), 0 * links, links, table.ends[links], table.arrival[links] == inf, sizes)
