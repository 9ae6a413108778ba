"""Single messages across the network, sharing bandwidth max-min fairly."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from math import inf, nextafter, prod
from typing import Any

import numpy as np
from simpy import Event

from netsim.core import draws
from netsim.kernel.channel import either, flight, passage
from netsim.kernel.clock import cancel
from netsim.kernel.messages import Message
from netsim.kernel.routes import Router
from netsim.kernel.world import Pairs
from netsim.network.flows import Flows
lazy from netsim.kernel.event import Run

_ENTERED_TOGETHER = 256  # routes, since the ledger takes as long over one
_SINGLY, _TOGETHER = 16, 64  # a route draws the jitter of so many messages singly, and then of so many at once
_ONE = np.zeros(1, np.int64)  # where a single path starts

Outcome = Callable[[Message, bool], None]
"""Hears that a message has arrived (True), or that its ends have seen it fail (False). Plain loss is silent."""


class _Resource:
    """A link, an uplink or a downlink of finite capacity."""

    __slots__ = ("alone", "index", "sharers", "until")

    def __init__(self, index: int) -> None:
        self.index = index
        self.until = -inf  # when it is next free; infinite while it is in the flow model
        self.alone: _Route | None = None  # whose transfer last had it to itself
        self.sharers = 0


@dataclass(slots=True, eq=False)
class _Route:
    """The way from one node to another, and what has gone over it."""

    src: int
    dst: int
    links: tuple[int, ...]
    first_hop: int
    resources: tuple[_Resource, ...]
    rate: float
    latency: float
    jitter: float
    loss: float
    key: int
    count: int = 0  # between these nodes, on any route
    alone: _Transfer | None = None  # the last of those under way that had the resources to itself
    flights: Sequence[float] = ()
    first_flight: int = 0  # the number of the message that `flights` begins with
    messages: int = 0
    bytes: float = 0.0
    dropped: int = 0
    arrived: int = 0
    payload: float = 0.0

    def flight(self, number: int) -> float:
        if 0 <= (place := number - self.first_flight) < len(self.flights):
            return self.flights[place]
        if self.messages < _SINGLY:
            return flight(self.latency, self.jitter, draws.fold(self.key, number))
        keys = draws.fold(self.key, np.arange(number, number + _TOGETHER))
        self.flights, self.first_flight = array("d", flight(self.latency, self.jitter, keys).tobytes()), number
        return self.flights[0]


class _Transfer:
    """A message under way. It is also the event of its own end, which spares each message three objects."""

    __slots__ = (
        "_ok",
        "_value",
        "callbacks",
        "flight",
        "flow",
        "lost",
        "message",
        "noticed",
        "outcome",
        "round",
        "route",
        "watch",
        "wire",
    )

    message: Message
    outcome: Outcome
    route: _Route
    round: int
    wire: float
    flight: float
    lost: bool
    noticed: bool
    callbacks: Sequence[Callable[[_Transfer], None]]
    flow: Any
    watch: Event

    def withdrawn(self) -> _Transfer:
        """Cancels its end, and returns a copy that can be given another."""
        self.callbacks = ()
        twin = copy(self)
        del self.message, self.outcome
        return twin


class Transport:
    """A transfer that meets no other is timed in closed form. It joins the flow model only if one overlaps it."""

    def __init__(self, run: Run) -> None:
        self._run, self._clock, self._world = run, run.clock, run.world
        self._network = network = run.world.network
        self._outages, self._link = network.outages, run.experiment.link
        self._reliable = self._link.model_copy(update={"reliable": True})
        self._lossy_radio = run.world.radio_loses
        self.router = Router(network)
        self._capacity = capacity = np.concatenate([network.bandwidth, network.uplink, network.downlink]).data
        self._latency, self._jitter, self._loss = network.latency.data, network.jitter.data, network.loss.data
        self._routes: defaultdict[int, dict[int, _Route]] = defaultdict(dict)  # by sender and receiver
        self._superseded: dict[_Route, None] = {}  # with counts that the ledger lacks
        self._resources: dict[int, _Resource] = {}
        self._flows: Flows[_Transfer] = Flows(capacity)
        self._on_end, self._on_cut = (self._end,), (self._cut,)
        self._timer: Event | None = None
        self._planning = False
        self._in_flight = 0
        self._draining: dict[int, Event] = {}
        self._streams = [0] * network.total  # by sender, its transfers in the flow model
        self._left = [0.0] * network.total  # and when the last of its others leaves

    def send(self, message: Message, outcome: Outcome, reliable: bool = False, number: int | None = None) -> None:
        """A `number` marks a round of an exchange, which keeps to the direct link."""
        now, src = self._clock._now, message.sender
        round = number or self._run.completed + 1
        route = self._routes[src].get(message.receiver)
        if (route is None or self._outages) and not (route := self._route(message, route, round, bool(number))):
            self._clock.call(now, lambda _: outcome(message, False))
            return
        route.count += 1
        message.number = number = number or route.count
        message.first_hop, message.sent = route.first_hop, now
        transfer = _Transfer()
        transfer.message, transfer.outcome, transfer.route = message, outcome, route
        transfer.round, transfer.lost, transfer.noticed = round, False, reliable
        transfer.wire, transfer.flight = message.size, route.flight(number) if route.jitter else route.latency
        if route.loss or self._lossy_radio:
            self._expose(transfer)
        if not self._run.spend(src, wire := transfer.wire):
            return
        route.messages += 1
        route.bytes += wire
        self._in_flight += 1
        if not wire:
            self._depart(transfer, now)
            return
        for resource in route.resources:
            if resource.until > now:
                return self._share(transfer)
        route.alone, left = transfer, self._depart(transfer, now + wire / route.rate)
        for resource in route.resources:
            resource.alone, resource.until = route, left

    def left(self, node: int) -> float:
        """When the messages that a node has sent have left it; infinite while that is still open."""
        return inf if self._streams[node] else self._left[node]

    def drained(self, node: int) -> Event:
        """Happens when `left(node)`, which is now infinite, is known."""
        return self._draining.setdefault(node, Event(self._clock))

    def settle(self) -> None:
        self._enter([*(route for own in self._routes.values() for route in own.values()), *self._superseded])
        self._world.ledger.counts["messages_in_flight"] += self._in_flight

    def _route(self, message: Message, old: _Route | None, round: int, direct: bool) -> _Route | None:
        src, dst = message.sender, message.receiver
        links = self.router.path(src, dst, self._clock.now, round)
        if not links or (direct and len(links) > 1):
            return None
        if old and old.links == links:
            return old
        route = self._routes[src][dst] = self._new_route(src, dst, links)
        if old:
            route.count = old.count
            self._supersede(old)
        return route

    def _new_route(self, src: int, dst: int, links: tuple[int, ...]) -> _Route:
        network, first = self._network, links[0]
        resources, rate = [], inf
        for index in (*links, len(network.src) + src, len(network.src) + network.total + dst):
            if (capacity := self._capacity[index]) < inf:
                resources.append(self._resource(index))
                rate = min(rate, capacity)
        if len(links) == 1:
            latency, jitter, loss = self._latency[first], self._jitter[first], self._loss[first]
        else:
            latency, jitter = sum([self._latency[link] for link in links]), sum([self._jitter[link] for link in links])
            loss = 1 - prod(1 - self._loss[link] for link in links)
        drawn = jitter or loss or self._lossy_radio
        key = Pairs([self._world], dst, src).key("channel") if drawn else 0
        return _Route(src, dst, links, network.dst.item(first), tuple(resources), rate, latency, jitter, loss, key)

    def _expose(self, transfer: _Transfer) -> None:
        """Draws what loss does to a transfer."""
        message, route, loss = transfer.message, transfer.route, transfer.route.loss
        if self._lossy_radio:
            displaced = Pairs([self._world], route.dst, route.src).displaced(message.round)
            links = np.array(route.links)
            on_air = self._network.radio_loss(links, _ONE, message.sent, message.round, message.number, displaced)
            loss = either(loss, on_air.item())
        if loss:
            link, key = self._reliable if transfer.noticed else self._link, draws.fold(route.key, message.number)
            wire, repeats, transfer.lost = passage(link, message.size, route.latency, loss, key)
            transfer.wire, transfer.noticed = float(wire), link.reliable
            transfer.flight += float(repeats)

    def _resource(self, index: int) -> _Resource:
        return self._resources.get(index) or self._resources.setdefault(index, _Resource(index))

    def _supersede(self, route: _Route) -> None:
        self._superseded[route] = None
        if len(self._superseded) >= _ENTERED_TOGETHER:
            self._enter(list(self._superseded))
            self._superseded.clear()

    def _enter(self, routes: list[_Route]) -> None:
        """Moves the routes' counts to the ledger."""
        if not routes:
            return
        ledger, hops = self._world.ledger, [len(route.links) for route in routes]
        rows = [(r.src, r.dst, r.messages, r.bytes, r.dropped, r.arrived, r.payload) for r in routes]
        src, dst, messages, size, dropped, arrived, payload = map(np.array, zip(*rows, strict=True))
        ledger.sent(src, messages, size, dropped)
        ledger.received(dst, arrived, payload)
        links = [*route.links for route in routes]
        ledger.carried(links, messages.repeat(hops), size.repeat(hops), dropped.repeat(hops))
        for route in routes:
            route.messages = route.dropped = route.arrived = 0
            route.bytes = route.payload = 0.0

    def _depart(self, transfer: _Transfer, left: float) -> float:
        """Schedules the end of a transfer. Returns when it has `left`, which a cut brings forward."""
        end, transfer.callbacks = left + transfer.flight, self._on_end
        if self._outages and (cut := self._cut_before(transfer, end)) < inf:
            left, end, transfer.callbacks = min(left, cut), min(end, cut), self._on_cut
        self._clock.fire(transfer, end)  # type: ignore[arg-type]
        if left > self._left[sender := transfer.message.sender]:
            self._left[sender] = left
        return left

    def _cut_before(self, transfer: _Transfer, end: float) -> float:
        """When the transfer's path first fails between now and `end`, or infinity."""
        assert self._outages
        return self._outages.path_cut(transfer.route.links, self._clock.now, end, transfer.round)

    def _cut(self, transfer: _Transfer) -> None:
        transfer.lost = transfer.noticed = True
        self._end(transfer)

    def _end(self, transfer: _Transfer) -> None:
        message, route = transfer.message, transfer.route
        self._in_flight -= 1
        if route.alone is transfer:
            route.alone = None
        if transfer.lost:
            route.dropped += 1
        else:
            route.arrived += 1
            route.payload += message.size
        if self._outages and route is not self._routes[message.sender][message.receiver]:
            self._supersede(route)
        if self._run.trace:
            self._run.trace.message(message, self._clock.now, not transfer.lost)
        if not transfer.lost or transfer.noticed:
            transfer.outcome(message, not transfer.lost)
        else:
            message.vanish()

    def _share(self, transfer: _Transfer) -> None:
        now = self._clock.now
        for resource in transfer.route.resources:
            if now < resource.until and (route := resource.alone) and route.alone:
                other, route.alone = route.alone.withdrawn(), None
                self._start(other, other.wire - (now - other.message.sent) * other.route.rate)
        self._start(transfer, transfer.wire)
        self._plan_soon()

    def _start(self, transfer: _Transfer, size: float) -> None:
        for resource in transfer.route.resources:
            resource.alone, resource.until = None, inf
            resource.sharers += 1
        self._streams[transfer.message.sender] += 1
        indices = tuple([resource.index for resource in transfer.route.resources])
        transfer.flow = self._flows.start(self._clock.now, max(size, 0.0), indices, transfer)
        if self._outages:
            self._watch(transfer)

    def _watch(self, transfer: _Transfer) -> None:
        """Looks for a cut in a flow's path. Its end is still open, so each look goes twice as far ahead."""
        now = self._clock.now
        until = nextafter(2 * now - transfer.message.sent + transfer.wire / transfer.route.rate, inf)
        if (cut := self._cut_before(transfer, until)) < inf:
            transfer.watch = self._clock.call(cut, self._sever, transfer)
        else:
            transfer.watch = self._clock.call(until, lambda _: self._watch(transfer))

    def _sever(self, event: Event) -> None:
        self._flows.cancel(self._clock.now, event._value.flow)
        self._release(event._value)
        self._plan_soon()

    def _plan_soon(self) -> None:
        """All that start or fail in one instant are planned together."""
        if not self._planning:
            self._planning = True
            self._clock.call(self._clock.now, self._plan)

    def _plan(self, _: Event | None = None) -> None:
        self._planning = False
        cancel(self._timer)
        if (finish := self._flows.next_finish()) < inf:
            self._timer = self._clock.call(finish, self._advance)

    def _advance(self, _: Event) -> None:
        now = self._clock.now
        for transfer in self._flows.finish(now) if self._flows.next_finish() <= now else ():
            self._release(transfer)
        self._plan()

    def _release(self, transfer: _Transfer) -> None:
        """Takes a transfer that has left its sender, or has been cut, out of the flow model."""
        del transfer.flow
        if self._outages:
            cancel(transfer.watch)
        for resource in transfer.route.resources:
            resource.sharers -= 1
            if not resource.sharers:
                resource.until = -inf
        self._depart(transfer, self._clock.now)
        self._streams[sender := transfer.message.sender] -= 1
        if not self._streams[sender] and sender in self._draining:
            self._draining.pop(sender).succeed()
