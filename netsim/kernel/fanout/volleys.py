"""Sends many nodes' messages in one step, over links that lose nothing and share nothing."""

import numpy as np
from simpy import Event

from netsim.core.arrays import Floats, Ids
from netsim.kernel.channel import Channel
from netsim.kernel.fanout.port import Port
from netsim.kernel.fanout.round import Round
from netsim.kernel.fanout.senders import Sender
from netsim.kernel.fanout.waits import Waits
from netsim.kernel.world import Pairs
lazy from netsim.kernel.event import Run

_BLOCK = 2**14  # delays drawn at once; one channel serves all nodes, so it can afford more than the default


class Volleys(Sender):
    """No message can arrive within the least latency, so all that start in that time are worked out at its end."""

    def __init__(self, run: Run, waits: Waits) -> None:
        super().__init__(run, waits)
        network = self._network = run.world.network
        self._channel = Channel(Pairs([run.world], network.dst, network.src), np.arange(len(network.src)), _BLOCK)
        self._lookahead = float(network.latency.min())
        self._outward = [network.links_out(node) for node in range(network.size)]
        self._degrees = np.bincount(network.src, minlength=network.size)
        self._regular = not np.ptp(np.diff(network.first_in))  # all have equally many in-links
        self._messages, self._bytes = np.zeros(network.size, np.int64), np.zeros(network.size)
        self._pending: dict[Round, list[int]] = {}

    def send(self, port: Port, table: Round, size: float) -> int:
        node, now = port.node.id, self._clock._now
        self._run.spend(node, size * port.degree)
        port.free = now + size / port.slowest
        if nodes := self._pending.get(table):
            nodes.append(node)
            return port.degree
        if not len(table.flights):
            table.flights = self._channel.flights(table.number)
        if not self._pending:
            self._clock.call(now + self._lookahead, self._launch)
        self._pending[table] = [node]
        return port.degree

    def complete(self, table: Round) -> None:
        if table in self._pending:
            self._launch()

    def settle(self) -> None:
        self._launch()
        messages, size = self._messages[self._network.src], self._bytes[self._network.src]
        self._run.world.ledger.direct(self._channel.links, messages, size, 0 * messages, size)

    def _launch(self, _: Event | None = None) -> None:
        pending, self._pending = self._pending, {}
        for table, nodes in pending.items():
            if len(nodes) == self._network.size:
                self._launch_all(table)
                continue
            senders, links = np.array(nodes), np.concatenate([self._outward[node] for node in nodes])
            starts, sizes = np.array([[table.starts[node] for node in nodes], [table.sizes[node] for node in nodes]])
            self._messages[senders] += 1
            self._bytes[senders] += sizes
            left = self._left(starts, sizes, np.arange(len(nodes)).repeat(self._degrees[senders]), links)
            table.arrival[links] = left + table.flights[links]
            receivers = self._network.dst[links]
            np.subtract.at(table.missing, receivers, 1)
            if len(table.waits) < len(receivers):
                receivers = np.array(list(table.waits), np.int64)
            self._waits.alert(table, receivers[table.missing[receivers] <= 0].tolist())

    def _launch_all(self, table: Round) -> None:
        """The same where a whole round starts together, which needs no list of links."""
        network, sizes = self._network, np.array(table.sizes)
        self._messages += 1
        self._bytes += sizes
        left = self._left(np.array(table.starts), sizes, network.src, slice(None))
        arrival, first = np.add(left, table.flights, out=table.arrival[:-1]), network.first_in[:-1]
        if self._regular:
            slots = arrival.reshape(len(first), -1).argmax(1)
        else:
            links = (arrival == np.maximum.reduceat(arrival, first)[network.dst]).nonzero()[0]
            slots = links[links.searchsorted(first)] - first
        table.last = list(zip(slots.tolist(), arrival[first + slots].tolist(), strict=True))
        table.missing.fill(0)
        self._waits.alert(table, list(table.waits))

    def _left(self, starts: Floats, sizes: Floats, senders: Ids, links: Ids | slice) -> Floats:
        """When the message on each link has left. `senders` gives its place among the `starts` and `sizes`."""
        if isinstance(bandwidth := self._channel.bandwidth, float):
            return (starts + sizes / bandwidth).take(senders)
        return starts.take(senders) + sizes.take(senders) / bandwidth[links]
