"""Single messages across the network, sharing bandwidth max-min fairly."""

from collections.abc import Callable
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
_ONE = np.zeros(1, np.int64)  # where a single path starts

Outcome = Callable[[Message, bool], None]
"""Hears that a message has arrived (True), or that its ends have seen it fail (False). Plain loss is silent."""


class _Route:
    """The way from one node to another, and what has gone over it."""

    __slots__ = (
        "arrived",
        "bytes",
        "count",
        "dropped",
        "first_hop",
        "jitter",
        "key",
        "latency",
        "links",
        "loss",
        "messages",
        "pairs",
        "payload",
        "rate",
        "resources",
    )

    def __init__(self, pairs: Pairs, links: tuple[int, ...], resources: tuple[int, ...], values: Any) -> None:
        latency, jitter, loss, capacity, radio = values
        self.pairs, self.links, self.first_hop = pairs, links, int(pairs.worlds[0].network.dst[links[0]])
        self.resources = tuple([index for index in resources if capacity[index] < inf])
        self.rate = min([capacity[index] for index in resources])
        self.latency, self.jitter = sum([latency[link] for link in links]), sum([jitter[link] for link in links])
        self.loss = loss[links[0]] if len(links) == 1 else 1 - prod(1 - loss[link] for link in links)
        self.key = pairs.key("channel") if self.jitter or self.loss or radio else None
        self.count = self.messages = self.dropped = self.arrived = 0
        self.bytes = self.payload = 0.0


class _Transfer:
    __slots__ = ("ending", "flight", "flow", "left", "lost", "message", "noticed", "outcome", "round", "route", "wire")

    message: Message
    outcome: Outcome
    route: _Route
    round: int
    wire: float
    flight: float
    left: float
    lost: bool
    noticed: bool
    ending: Event
    flow: Any


class Transport:
    """A transfer that meets no other is timed in closed form. It joins the flow model only if one overlaps it."""

    def __init__(self, run: Run) -> None:
        self._run, self._clock, self._world = run, run.clock, run.world
        self._network = network = run.world.network
        self._outages, self._link = network.outages, run.experiment.link
        self._reliable = self._link.model_copy(update={"reliable": True})
        self._lossy_radio = run.world.radio_loses
        self.router = Router(network)
        capacity = np.concatenate([network.bandwidth, network.uplink, network.downlink]).data
        self._values = (network.latency.data, network.jitter.data, network.loss.data, capacity, self._lossy_radio)
        self._routes: dict[tuple[int, int], _Route] = {}
        self._superseded: dict[_Route, None] = {}  # with counts that the ledger lacks
        self._alone: dict[int, _Transfer] = {}  # by resource, the last transfer that had it to itself
        self._sharers: dict[int, int] = {}  # by resource, its transfers in the flow model
        self._flows: Flows[_Transfer] = Flows(capacity)
        self._timer: Event | None = None
        self._planning = False
        self._in_flight = 0
        self._draining: dict[int, Event] = {}
        self._streams = [0] * network.total  # by sender, its transfers in the flow model
        self._left = [0.0] * network.total  # and when the last of its others leaves

    def send(self, message: Message, outcome: Outcome, reliable: bool = False, number: int | None = None) -> None:
        """A `number` marks a round of an exchange, which keeps to the direct link."""
        now, src = self._clock.now, message.sender
        round = number or self._run.completed + 1
        route = self._routes.get((src, message.receiver))
        if (route is None or self._outages) and not (route := self._route(message, route, round, bool(number))):
            self._clock.call(now, lambda _: outcome(message, False))
            return
        route.count += 1
        message.number = number = number or route.count
        message.first_hop = route.first_hop
        wire, delay, lost = message.size, route.latency, False
        if route.key is not None:
            key, loss = draws.fold(route.key, number), route.loss
            delay = flight(delay, route.jitter, key)
            if self._lossy_radio:
                displaced = route.pairs.displaced(message.round)
                on_air = self._network.radio_loss(np.array(route.links), _ONE, now, message.round, number, displaced)
                loss = either(loss, on_air.item())
            if loss:
                wire, repeats, lost = passage(
                    self._reliable if reliable else self._link, wire, route.latency, loss, key
                )
                wire, delay = float(wire), delay + float(repeats)
        if not self._run.spend(src, wire):
            return
        route.messages += 1
        route.bytes += wire
        self._in_flight += 1
        message.sent = now
        transfer = _Transfer()
        transfer.message, transfer.outcome, transfer.route, transfer.round = message, outcome, route, round
        transfer.flight, transfer.lost, transfer.noticed = delay, lost, reliable or self._link.reliable
        transfer.wire = wire
        if wire:
            for index in route.resources:
                if index in self._sharers or (index in self._alone and self._alone[index].left > now):
                    return self._share(transfer)
            for index in route.resources:
                self._alone[index] = transfer
        self._depart(transfer, now + wire / route.rate)

    def left(self, node: int) -> float:
        """When the messages that a node has sent have left it; infinite while that is still open."""
        return inf if self._streams[node] else self._left[node]

    def drained(self, node: int) -> Event:
        """Happens when `left(node)`, which is now infinite, is known."""
        return self._draining.setdefault(node, Event(self._clock))

    def settle(self) -> None:
        self._enter([*self._routes.values(), *self._superseded])
        self._world.ledger.counts["messages_in_flight"] += self._in_flight

    def _route(self, message: Message, old: _Route | None, round: int, direct: bool) -> _Route | None:
        src, dst = message.sender, message.receiver
        links = self.router.path(src, dst, self._clock.now, round)
        if not links or (direct and len(links) > 1):
            return None
        if old and old.links == links:
            return old
        first_node = len(self._network.src)
        resources = (*links, first_node + src, first_node + self._network.total + dst)
        route = self._routes[src, dst] = _Route(Pairs([self._world], dst, src), links, resources, self._values)
        if old:
            route.count = old.count
            self._supersede(old)
        return route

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
        rows = [(r.pairs.src, r.pairs.dst, r.messages, r.bytes, r.dropped, r.arrived, r.payload) for r in routes]
        src, dst, messages, size, dropped, arrived, payload = map(np.array, zip(*rows, strict=True))
        ledger.sent(src, messages, size, dropped)
        ledger.received(dst, arrived, payload)
        links = [*route.links for route in routes]
        ledger.carried(links, messages.repeat(hops), size.repeat(hops), dropped.repeat(hops))
        for route in routes:
            route.messages = route.dropped = route.arrived = 0
            route.bytes = route.payload = 0.0

    def _depart(self, transfer: _Transfer, left: float) -> None:
        end = left + transfer.flight
        if self._outages and (cut := self._cut_before(transfer, end)) < inf:
            left, transfer.ending = min(left, cut), self._clock.call(min(end, cut), self._cut, transfer)
        else:
            transfer.ending = self._clock.call(end, self._end, transfer)
        transfer.left = left
        if left > self._left[sender := transfer.message.sender]:
            self._left[sender] = left

    def _cut_before(self, transfer: _Transfer, end: float) -> float:
        """When the transfer's path first fails between now and `end`, or infinity."""
        assert self._outages
        return float(self._outages.cut(np.array(transfer.route.links), self._clock.now, end, transfer.round).min())

    def _cut(self, event: Event) -> None:
        event.value.lost = event.value.noticed = True  # type: ignore[union-attr]
        self._end(event)

    def _end(self, event: Event) -> None:
        transfer: _Transfer = event._value
        message, route = transfer.message, transfer.route
        self._in_flight -= 1
        if transfer.lost:
            route.dropped += 1
        else:
            route.arrived += 1
            route.payload += message.size
        if self._outages and route is not self._routes[message.sender, message.receiver]:
            self._supersede(route)
        if self._run.trace:
            self._run.trace.message(message, self._clock.now, not transfer.lost)
        outcome = transfer.outcome
        del transfer.message, transfer.outcome, transfer.ending  # `_alone` would keep the payload
        if not transfer.lost or transfer.noticed:
            outcome(message, not transfer.lost)
        else:
            message.vanish()

    def _share(self, transfer: _Transfer) -> None:
        now = self._clock.now
        for index in transfer.route.resources:
            if (other := self._alone.pop(index, None)) and now < other.left < inf:
                cancel(other.ending)
                self._start(other, other.wire - (now - other.message.sent) * other.route.rate)
        self._start(transfer, transfer.wire)
        self._plan_soon()

    def _start(self, transfer: _Transfer, size: float) -> None:
        for index in transfer.route.resources:
            self._sharers[index] = self._sharers.get(index, 0) + 1
            self._alone.pop(index, None)
        transfer.left = inf
        self._streams[transfer.message.sender] += 1
        transfer.flow = self._flows.start(self._clock.now, max(size, 0.0), transfer.route.resources, transfer)
        if self._outages:
            self._watch(transfer)

    def _watch(self, transfer: _Transfer) -> None:
        """Looks for a cut in a flow's path. Its end is still open, so each look goes twice as far ahead."""
        now = self._clock.now
        until = nextafter(2 * now - transfer.message.sent + transfer.wire / transfer.route.rate, inf)
        if (cut := self._cut_before(transfer, until)) < inf:
            transfer.ending = self._clock.call(cut, self._sever, transfer)
        else:
            transfer.ending = self._clock.call(until, lambda _: self._watch(transfer))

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
        if self._sharers:
            self._timer = self._clock.call(self._flows.next_finish(), self._advance)

    def _advance(self, _: Event) -> None:
        now = self._clock.now
        for transfer in self._flows.finish(now) if self._flows.next_finish() <= now else ():
            self._release(transfer)
        self._plan()

    def _release(self, transfer: _Transfer) -> None:
        """Takes a transfer that has left its sender, or has been cut, out of the flow model."""
        del transfer.flow
        if self._outages:
            cancel(transfer.ending)
        for index in transfer.route.resources:
            self._sharers[index] -= 1
            if not self._sharers[index]:
                del self._sharers[index]
        self._depart(transfer, self._clock.now)
        self._streams[sender := transfer.message.sender] -= 1
        if not self._streams[sender] and sender in self._draining:
            self._draining.pop(sender).succeed()
