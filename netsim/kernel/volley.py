"""The event engine's record of one round's exchange, and the sending of many nodes' messages in one step."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any

import numpy as np
from simpy import Event

from netsim.core.spread import Floats, Ids
from netsim.kernel.channel import Channel
from netsim.kernel.clock import Clock
from netsim.kernel.world import Pairs, World

UNKNOWN = 1e300  # the time of a message that has yet to be sent


class Round:
    """One round's messages, by link. The extra last link pads the slots of a node that nobody sends to."""

    flights: Floats  # where `Volleys` sends
    last: Sequence[
        tuple[int, float]
    ] = ()  # by receiver, the slot and time of its last arrival, if found for all at once

    def __init__(self, number: int, degrees: Ids, links: int, readers: int, plain: bool) -> None:
        self.number, self.readers = number, readers
        self.arrival = np.full(links + 1, UNKNOWN)
        self.answer, self.ends = (self.arrival if plain else self.arrival.copy() for _ in range(2))
        self.answer[-1] = -inf
        self.missing = degrees.copy()  # by receiver, the messages to await before it looks again
        self.waits: dict[int, Any] = {}
        self.starts, self.sizes = [0.0] * len(degrees), [0.0] * len(degrees)  # by sender, as is
        self.sent: list[Any] = [None] * len(degrees)  # its model, its per-edge values and the links it used


class Volleys:
    """Sends over links that lose nothing and share nothing.

    No message can arrive within the least latency, so all that start in that time are worked out together at its end.
    `alert` then hears of the waiting receivers that miss no more messages.
    """

    def __init__(self, world: World, clock: Clock, alert: Callable[[Round, Iterable[int]], None]) -> None:
        network = self._network = world.network
        self._ledger, self._clock, self._alert = world.ledger, clock, alert
        self._channel = Channel(Pairs([world], network.dst, network.src), np.arange(len(network.src)))
        self._lookahead = float(network.latency.min())
        self._outward = [network.links_out(node) for node in range(network.size)]
        self._degrees = np.bincount(network.src, minlength=network.size)
        self._messages, self._bytes = np.zeros(network.size, np.int64), np.zeros(network.size)
        self.pending: dict[Round, list[int]] = {}

    def open(self, table: Round) -> None:
        table.flights = self._channel.flights(table.number)

    def send(self, table: Round, node: int) -> None:
        if table in self.pending:
            self.pending[table].append(node)
            return
        if not self.pending:
            self._clock.call(self._clock.now + self._lookahead, self.launch)
        self.pending[table] = [node]

    def settle(self) -> None:
        self.launch()
        messages, size = self._messages[self._network.src], self._bytes[self._network.src]
        self._ledger.direct(self._channel.links, messages, size, 0 * messages, size)

    def launch(self, _: Event | None = None) -> None:
        pending, self.pending = self.pending, {}
        for table, nodes in pending.items():
            if len(nodes) == self._network.size:
                self._launch_all(table)
                continue
            senders, links = np.array(nodes), np.concatenate([self._outward[node] for node in nodes])
            starts, sizes = np.array([[table.starts[node] for node in nodes], [table.sizes[node] for node in nodes]])
            self._messages[senders] += 1
            self._bytes[senders] += sizes
            degrees, bandwidth = self._degrees[senders], self._channel.bandwidth
            if isinstance(bandwidth, float):
                left = (starts + sizes / bandwidth).repeat(degrees)
            else:
                left = starts.repeat(degrees) + sizes.repeat(degrees) / bandwidth[links]
            table.arrival[links] = left + table.flights[links]
            receivers = self._network.dst[links]
            np.subtract.at(table.missing, receivers, 1)
            if len(table.waits) < len(receivers):
                receivers = np.array(list(table.waits), np.int64)
            self._alert(table, receivers[table.missing[receivers] <= 0].tolist())

    def _launch_all(self, table: Round) -> None:
        """The same where a whole round starts together, which needs no list of links."""
        network, sizes = self._network, np.array(table.sizes)
        self._messages += 1
        self._bytes += sizes
        left = np.array(table.starts)[network.src] + sizes[network.src] / self._channel.bandwidth
        arrival, first = np.add(left, table.flights, out=table.arrival[:-1]), network.first_in[:-1]
        times = np.maximum.reduceat(arrival, first)
        links = (arrival == times[network.dst]).nonzero()[0]
        table.last = list(zip((links[links.searchsorted(first)] - first).tolist(), times.tolist(), strict=True))
        table.missing.fill(0)
        self._alert(table, list(table.waits))
