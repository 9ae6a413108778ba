"""Transfers as a fluid: each flows at its max-min fair rate until its bytes are sent.

The flows of one bottleneck share a meter, which counts the bytes that each of them has sent. A flow ends at a fixed
reading, so a change of rate touches the meter and none of its flows.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import count
from math import inf
from typing import Any

from netsim.network.maxmin import Claim, MaxMin


def _discard(ranking: list[Any], *key: float) -> None:
    """Removes the tuple that begins with the pair `key` from a sorted list, where it is usually first."""
    del ranking[0 if ranking[0][:2] == key else bisect_left(ranking, key)]


class Flow[T](Claim):
    """One transfer. It ends when its meter reads `end`; without a meter, `end` is the bytes left."""

    __slots__ = ("end", "meter", "token")

    def __init__(self, number: int, resources: tuple[int, ...], size: float, token: T) -> None:
        super().__init__(number, resources)
        self.end, self.token = size, token
        self.meter: _Meter[T] | None = None


class _Meter[T]:
    __slots__ = ("due", "flows", "index", "rate", "reading", "since")

    def __init__(self, index: int, now: float, rate: float) -> None:
        self.index, self.since, self.rate = index, now, rate
        self.reading = 0.0  # at the time `since`
        self.flows: list[tuple[float, int, Flow[T]]] = []  # sorted (end, number, flow)
        self.due = inf  # when the first of them ends, as entered in the agenda

    def read(self, now: float) -> float:
        return self.reading + self.rate * (now - self.since)

    def time_of(self, reading: float) -> float:
        return self.since + (reading - self.reading) / self.rate


class Flows[T]:
    """The transfers in progress over resources whose `capacity`, in bytes a second, is looked up by index.

    Calls come in time order. Rates are recomputed only when needed, so the changes of one instant cost one pass.
    """

    def __init__(self, capacity: Sequence[float]) -> None:
        self._shares: MaxMin[Flow[T]] = MaxMin(capacity)
        self._numbers = count()
        self._now = -inf
        self._stale = False
        self._meters: dict[int, _Meter[T]] = {}  # by bottleneck
        self._touched: dict[_Meter[T], None] = {}  # those whose place in the agenda is out of date
        self._agenda: list[tuple[float, int, _Meter[T]]] = []  # sorted (due, index, meter)
        self._ended: dict[int, T] = {}  # tokens that `finish` has yet to return, by flow number

    def start(self, now: float, size: float, resources: tuple[int, ...], token: T) -> Flow[T]:
        """Starts to send `size` bytes over one or more distinct resources, each of finite capacity."""
        if now != self._now:
            self._advance(now)
        flow = Flow(next(self._numbers), resources, size, token)
        self._shares.add(flow)
        self._stale = True
        return flow

    def cancel(self, now: float, flow: Flow[T]) -> float:
        """Stops a flow that `finish` has not returned. Returns the bytes not yet sent."""
        if now != self._now:
            self._advance(now)
        if flow.number in self._ended:
            del self._ended[flow.number]
            return 0.0
        self._remove(flow)
        return flow.end

    def next_finish(self) -> float:
        """When the next flow ends if nothing else happens, or infinity."""
        if self._stale:
            self._settle()
        return self._now if self._ended else self._agenda[0][0] if self._agenda else inf

    def finish(self, now: float) -> list[T]:
        """Removes the flows that end at `now`, which is `next_finish()`. Returns their tokens in starting order."""
        self._advance(now)
        ended, self._ended = self._ended, {}
        return [ended[number] for number in sorted(ended)]

    def rate(self, flow: Flow[T]) -> float:
        """The bytes a second of a flow at present."""
        self._settle()
        return flow.meter.rate if flow.meter else 0.0

    def _advance(self, now: float) -> None:
        """Moves on to `now` and retires what ends then, before a newcomer can slow its last rounding error."""
        if now < self._now:
            raise ValueError(f"time went back from {self._now} to {now}")
        if self._stale:
            self._settle()
        self._now = now
        for due, _, meter in self._agenda:
            if due > now:
                break
            while meter.flows and meter.time_of(meter.flows[0][0]) <= now:
                flow = meter.flows[0][2]
                self._remove(flow)
                self._ended[flow.number] = flow.token

    def _remove(self, flow: Flow[T]) -> None:
        self._unmeter(flow)
        self._shares.remove(flow)
        self._stale = True

    def _unmeter(self, flow: Flow[T]) -> None:
        if meter := flow.meter:
            _discard(meter.flows, flow.end, flow.number)
            flow.meter, flow.end = None, max(0.0, flow.end - meter.read(self._now))
            self._touched[meter] = None
            if not meter.flows:  # the next flow gets a meter at zero, and so an exact time
                del self._meters[meter.index]

    def _settle(self) -> None:
        now, meters, touched = self._now, self._meters, self._touched
        moved, changed = self._shares.solve()
        for resource in changed:
            meter = meters.get(resource.index)
            if meter and resource.members and meter.rate != resource.rate:
                meter.reading, meter.since, meter.rate = meter.read(now), now, resource.rate
                touched[meter] = None
        for flow, resource in moved.items():
            self._unmeter(flow)
            meter = meters.get(resource.index)
            if not meter:
                meter = meters[resource.index] = _Meter(resource.index, now, resource.rate)
            flow.meter = meter
            flow.end += meter.read(now)
            insort(meter.flows, (flow.end, flow.number, flow))
            touched[meter] = None
        for meter in touched:
            if meter.due < inf:
                _discard(self._agenda, meter.due, meter.index)
        for meter in touched:
            if meter.flows:
                meter.due = max(now, meter.time_of(meter.flows[0][0]))
                insort(self._agenda, (meter.due, meter.index, meter))
        touched.clear()
        self._stale = False
