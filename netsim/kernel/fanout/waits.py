"""Ends each receiver's wait as soon as what has been sent settles its close."""

from collections.abc import Iterable
from math import inf
from typing import Any

import numpy as np
from simpy import Event

from netsim.core.arrays import Floats, Ids
from netsim.kernel.clock import CLOSING, cancel
from netsim.kernel.closing import closing_time, named
from netsim.kernel.fanout.port import Port
from netsim.kernel.fanout.round import UNKNOWN, Round
lazy from netsim.kernel.event import Run

_TURNS = 2**32  # more than there are nodes


def _closing(round: int) -> int:
    """The priority of a close. Within one instant, exchanges close in the order of their rounds."""
    return CLOSING + round * _TURNS


def turn_to_send(round: int, node: int) -> int:
    """A priority between the closes of the round before and of this one, in the order of ids."""
    return _closing(round - 1) + node + 1


class Waits:
    def __init__(self, run: Run, rounds: dict[int, Round], plain: bool) -> None:
        self._clock, self._network, self._crashes = run.clock, run.world.network, run.crashes
        self._rounds, self._plain = rounds, plain

    def begin(self, table: Round, port: Port, quorum: int | None, deadline: float, usable: Any) -> Event:
        """The event of the close. For a `patient` port its value is the slot and time of the last arrival."""
        node = port.node.id
        port.event, port.start, port.waiting = self._clock.at(inf), self._clock._now, True
        port.patient = self._plain and quorum is None and deadline == inf
        table.waits[node] = port
        if not port.patient:
            port.quorum, port.deadline, port.usable = quorum, deadline, None if usable is None else usable[0]
            port.excused = self._excuses(port)
            self._look(table, port)
        elif not table.missing[node]:
            self.alert(table, [node])
        return port.event

    def alert(self, table: Round, receivers: Iterable[int]) -> None:
        """These miss no more messages, so those that wait look again."""
        waits, now, priority = table.waits, self._clock._now, _closing(table.number)
        for receiver in receivers:
            if not (port := waits.get(receiver)):
                continue
            if port.patient:
                if table.last:
                    last = table.last[receiver]
                else:
                    arrivals = table.arrival[port.inward]
                    last = (slot := int(arrivals.argmax()), arrivals.item(slot))
                del waits[receiver]
                self._clock.fire(port.event, last[1] if last[1] > now else now, last, priority)
            else:
                self._look(table, port)

    def answer_for_lost(self, round: int, links: Ids) -> None:
        """With staleness a newer message will do, so those of `round` that get through end the waits for lost ones."""
        if not (table := self._rounds.get(round)):
            return
        links = links[table.answer[links] < UNKNOWN]
        while older := self._rounds.get(table.number - 1):
            if not len(links := links[(older.arrival[links] == inf) & (older.answer[links] == UNKNOWN)]):
                break
            older.answer[links] = np.maximum(older.ends[links], table.answer[links])
            self.alert(table := older, self._network.dst[links].tolist())

    def described(self) -> dict[int, str]:
        """What each node waits for."""
        found = {}
        for table in self._rounds.values():
            for node, port in table.waits.items():
                missing = np.compress(_answers(table, port) >= UNKNOWN, port.senders).tolist()
                found[node] = f"in round {table.number} for {named(missing)}"
        return found

    def _excuses(self, port: Port) -> Floats | None:
        """By slot, when the receiver sees that it need not wait: the link is down now, or the sender crashes."""
        outages, start = self._network.outages, port.start
        if not (outages and port.slots.valid.any()):
            return None
        down = outages.cut(port.slots.links[0], start, start, port.rounds)
        if not self._crashes:
            return down
        return np.minimum(down, [outages.down_after(sender, start) for sender in port.senders])

    def _look(self, table: Round, port: Port) -> None:
        """Works out the close from what has been sent so far, and when to look again."""
        now, node = self._clock._now, port.node.id
        arrival, answer = table.arrival[port.inward], _answers(table, port)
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
                self._clock.fire(port.event, max(close, now), None, _closing(table.number))
            return
        table.missing[node] = needed
        if (again := min(close, float(answer[awaited].min(initial=inf)))) < UNKNOWN:
            port.timer = self._clock.call(again, lambda _: self._look(table, port), None, _closing(table.number))


def _answers(table: Round, port: Port) -> Floats:
    answer = table.answer[port.inward]
    return answer if port.excused is None else np.minimum(answer, port.excused)
