"""SimPy's environment, with events at absolute times, and the bridge from `await` to SimPy."""

import types
from collections.abc import Callable, Generator
from heapq import heappop, heappush
from math import inf
from operator import attrgetter
from typing import Any

import simpy
from simpy import Event

NORMAL = 1
CLOSING = 2  # a wait closes after everything else of that instant, so that an arrival just then still counts


class _Bare(Event):
    """There are several events for each message, so these skip `Event`'s setup."""

    __init__ = object.__init__
    _ok = True


class Clock(simpy.Environment):
    """`now + (time - now)` is not always `time`, so timeouts would break ties that the model defines exactly."""

    _swept = 0
    now = property(attrgetter("_now"))  # read several times for each message, so without a Python call

    def fire(self, event: Event, time: float, value: Any = None, priority: int = NORMAL) -> Event:
        event._ok, event._value = True, value
        heappush(self._queue, (time, priority, next(self._eid), event))  # type: ignore[misc]
        return event

    def call(self, time: float, callback: Callable[[Event], None], value: Any = None, priority: int = NORMAL) -> Event:
        event = _Bare()
        event.callbacks, event._value = [callback], value
        heappush(self._queue, (time, priority, next(self._eid), event))  # type: ignore[misc]
        return event

    def at(self, time: float) -> Event:
        """An event for a process to wait for, which at infinity happens only if it is fired."""
        event = _Bare()
        event.callbacks, event._value = [], None
        if time < inf:
            heappush(self._queue, (time, NORMAL, next(self._eid), event))  # type: ignore[misc]
        return event

    def after(self, seconds: float, callback: Callable[[Event], None], priority: int = NORMAL) -> Event:
        """A limit that has already passed is reached now."""
        return self.call(self._now + max(0.0, seconds), callback, None, priority)

    def upcoming(self) -> float:
        """The time of the next event that has not been cancelled, or infinity."""
        while self._queue and not self._queue[0][3].callbacks:
            heappop(self._queue)
        return self.peek()

    def sweep(self) -> None:
        """Forgets cancelled events, of which far deadlines would otherwise leave one for every request."""
        if len(self._queue) > 2 * self._swept:
            self._queue[:] = sorted(entry for entry in self._queue if entry[3].callbacks)
            self._swept = len(self._queue)


def cancel(event: Event | None) -> None:
    """Makes a `call` do nothing, if it has not yet happened."""
    if event and event.callbacks:
        event.callbacks.clear()


@types.coroutine
def wait(event: Event) -> Generator[Event, Any, Any]:
    return (yield event)
