"""Ways to send a node's messages of one round, where links may lose them or share bandwidth."""

from collections.abc import Callable
from functools import partial
from math import inf

import numpy as np

from netsim.core.arrays import Floats, Mask
from netsim.kernel.channel import Channel
from netsim.kernel.fanout.port import Port
from netsim.kernel.fanout.round import UNKNOWN, Round
from netsim.kernel.fanout.waits import Waits
from netsim.kernel.messages import Message
from netsim.kernel.world import Pairs
lazy from netsim.kernel.event import Run


class Sender:
    def __init__(self, run: Run, waits: Waits) -> None:
        self._run, self._clock, self._waits = run, run.clock, waits

    def send(self, port: Port, table: Round, size: float) -> int:
        """Starts the messages now, and enters their fates when it knows them. Returns the sender's degree."""
        raise NotImplementedError

    def complete(self, table: Round) -> None:
        """Enters what it has put off, since the table is about to go."""

    def settle(self) -> None:
        """Enters its counts in the ledger."""


class Channels(Sender):
    """One vectorised send for each node, whose messages meet no other node's."""

    def __init__(self, run: Run, waits: Waits) -> None:
        super().__init__(run, waits)
        self._channels: dict[Port, Channel] = {}
        self._budgeted = run.experiment.stop.bytes is not None

    def send(self, port: Port, table: Round, size: float) -> int:
        if not port.degree:
            return 0
        node, links, now = port.node.id, port.outward, self._clock._now
        if not (channel := self._channels.get(port)):
            pairs = Pairs([self._run.world], port.receivers, np.full_like(port.receivers, node))
            channel = self._channels[port] = Channel(pairs, links)
        passage = channel.transmit(now, size, table.number, partial(self._paid, node) if self._budgeted else None)
        if not self._budgeted:
            self._run.spend(node, size * port.degree if passage.sent is None else passage.bytes.sum())
        port.free = max(float(np.max(passage.left)), now)
        table.arrival[links], table.answer[links], table.ends[links] = passage.arrival, passage.answer, passage.ends
        if port.staleness and not channel.lossless:
            table.answer[links] = np.minimum(passage.answer, UNKNOWN)
            self._waits.answer_for_lost(table.number, links)
        table.missing[port.receivers] = missing = table.missing[port.receivers] - 1
        if np.count_nonzero(missing) < len(missing):
            self._waits.alert(table, port.receivers[missing == 0].tolist())
        return port.degree if passage.sent is None else int(np.count_nonzero(passage.sent))

    def settle(self) -> None:
        for channel in self._channels.values():
            channel.settle()

    def _paid(self, node: int, wire: Floats) -> Mask:
        """Which of a node's messages the budget pays for."""
        return np.array([not size or self._run.spend(node, size) for size in wire.tolist()])


class _Single(Message):
    __slots__ = ("vanished",)

    vanished: Callable[[], None]

    def vanish(self) -> None:
        self.vanished()


class Singles(Sender):
    """Each message is a transfer of its own, so that its delay can depend on any other traffic."""

    def send(self, port: Port, table: Round, size: float) -> int:
        degree = len(port.node._neighbours(table.number))
        for link, receiver in zip(port.outward.tolist(), port.receivers.tolist(), strict=True):
            message = _Single(port.node.id, receiver, None, None, table.number, 0)
            message.size, message.vanished = size, partial(self._lose, port, table, link)
            if self._run.gate.withholds(message):
                message.vanish()
            else:
                self._run.transport.send(message, partial(self._land, port, table, link), number=table.number)
        return degree

    def _land(self, port: Port, table: Round, link: int, message: Message, arrived: bool) -> None:
        table.answer[link] = now = self._clock.now
        table.arrival[link] = now if arrived else inf
        table.missing[message.receiver] -= 1
        if not table.missing[message.receiver]:
            self._waits.alert(table, [message.receiver])
        if port.staleness:
            self._waits.answer_for_lost(table.number, np.array([link]))

    def _lose(self, port: Port, table: Round, link: int) -> None:
        if port.staleness:
            table.arrival[link], table.ends[link] = inf, self._clock.now
            self._waits.answer_for_lost(table.number + 1, np.array([link]))
