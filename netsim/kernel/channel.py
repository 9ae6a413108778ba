"""What a link does to a message. Both engines, and single messages and fan-outs alike, go through `passage`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.kernel.world import Pairs, World
from netsim.network.platform import Link
from netsim.network.uplinks import Uplinks

TRIES = 100  # after which a reliable link gives up
_LATE = 256  # late messages that may gather before those that have landed are forgotten
_FEW_PACKETS = 512  # up to here a draw for each packet is quicker than a generator for each message
_BLOCK = 4096  # delays drawn at once for a small channel, since a NumPy call costs as much as a thousand draws


def flight(latency: Any, jitter: Any, key: Any) -> Any:
    """From a message's last byte leaving to its arrival."""
    delay = draws.uniform(key)
    delay *= jitter
    delay += latency
    return delay


def passage(link: Link, size: float, latency: Any, loss: Any, key: Any) -> tuple[Any, Any, Any]:
    """The bytes that a message puts on the wire, the time that repeats add to its flight, and whether it is lost."""
    packets = max(1, math.ceil(size / link.packet)) if link.packet else 1
    key = draws.fold(key, 0)
    if not link.reliable:
        return size, 0.0, draws.uniform(key) >= (1 - loss) ** packets
    if packets == 1:
        waves = _failures(loss, key)
        repeats = np.minimum(waves, TRIES - 1)
    elif packets <= _FEW_PACKETS:
        repeats = waves = 0.0
        for some in np.array_split(np.arange(packets), min(packets, 1 + packets * np.size(key) // _BLOCK)):
            failures = _failures(loss, draws.fold(key, some.reshape(-1, *[1] * np.ndim(key))))
            repeats, waves = repeats + np.minimum(failures, TRIES - 1).sum(0), np.maximum(waves, failures.max(0))
    else:
        repeats, waves = np.vectorize(_repeats, [float, float])(packets, loss, np.asarray(key, np.uint64))
    return size + repeats * (size / packets), 2 * latency * waves, waves >= TRIES


def _failures(loss: Any, key: Any) -> Any:
    """How often a packet is lost before it gets through."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.fmin(np.floor(np.abs(np.log1p(-draws.uniform(key)) / np.log(loss))), TRIES)


def _repeats(packets: int, loss: float, key: int) -> tuple[int, int]:
    """The packets sent again, and the number of waves with a loss. Each such wave costs a round trip."""
    random, repeats = draws.generator(int(key)), 0
    for wave in range(TRIES):
        if not (packets := random.binomial(packets, loss)):
            return repeats, wave
        repeats += packets
    return repeats - packets, TRIES


def either(loss: Any, other: Any) -> Any:
    return loss + other - loss * other


class Passage(NamedTuple):
    """The messages of one round, by link."""

    left: Any  # when each has left its sender
    arrival: Floats  # infinite if it never does
    answer: Floats  # when its receiver stops waiting: on arrival, or on seeing the link fail
    ends: Floats  # until when it is in flight, whether or not it then arrives
    sent: Mask | None  # None if all were
    bytes: Any


class Late:
    """Messages that were counted as delivered or dropped, but may still be in flight when the run ends."""

    def __init__(self, worlds: Sequence[World]) -> None:
        self._worlds = worlds
        self._parts: list[Sequence[Any]] = []
        self._kept = self._added = 0

    def add(self, reached: Floats, member: Ids, links: Ids, ends: Floats, lost: Mask, sizes: Floats) -> None:
        """`reached` is the time that each world has got to, and `member` each message's world."""
        self._parts.append((member, links, ends, lost, sizes))
        self._added += len(links)
        if self._added > self._kept + _LATE:  # so that a long flight is not looked at in every round
            self._parts = [self._after(reached)]
            self._kept, self._added = len(self._parts[0][0]), 0

    def settle(self, ends: Floats) -> None:
        if self._parts:
            member, links, _, lost, sizes = self._after(ends)
            for at in np.unique(member):
                ledger, own = self._worlds[at].ledger, member == at
                ledger.direct(links[own], 0, 0, -1 * lost[own], 0)
                ledger.unarrived(links[own], (sizes * ~lost)[own])

    def _after(self, times: Floats) -> list[Any]:
        member, _, ends, *_ = columns = [np.concatenate(column) for column in zip(*self._parts, strict=True)]
        return [column[ends > times[member]] for column in columns]


class Channel:
    """A fixed list of links that each carry one message a round. It holds all the links of each of its senders."""

    def __init__(self, pairs: Pairs, links: Ids, block: int = _BLOCK) -> None:
        self.pairs, self.links, self._block = pairs, links, block
        experiment = pairs.worlds[0].experiment
        self._link = experiment.link
        self._silent = bool(experiment.attack and experiment.attack.silent)
        self._latency, self._jitter, self.bandwidth, self._loss = map(
            self._gathered, ("latency", "jitter", "bandwidth", "loss")
        )
        self._uplinks = self._shared_uplinks() if experiment.limits_uplinks else None
        self._jitters = bool(np.any(self._jitter))
        self._radio_loses = any(each.radio_loses for each in pairs.worlds)
        self._lossy = bool(np.any(self._loss)) or self._radio_loses
        self.fails = any(each.network.outages for each in pairs.worlds)
        self.lossless = not (self._lossy or self.fails or self._silent)
        """Whether every message is sent and arrives."""
        self._flights: list[Floats] = [] if self._jitters else [np.broadcast_to(self._latency, links.shape).copy()]
        self._first = 0
        self._messages: Any = 0
        self._bytes: Any = 0.0
        self._dropped: Any = 0
        self._payload: Any = 0.0

    def transmit(self, start: Any, size: float, round: int, allowed: Callable[[Floats], Mask] | None = None) -> Passage:
        """Sends `size` bytes on each link, at `start` or its own entry of it.

        `allowed` hears how many bytes each message would put on the wire, and says which are sent.
        """
        if self.lossless and not allowed:
            self._messages += 1
            self._bytes += size
            self._payload += size
            left = start + self.leaving(size)
            arrival = left + self.flights(round)
            return Passage(left, arrival, arrival, arrival, None, size)

        wire: Any = size
        delay, lost, tried = self.flights(round), np.zeros(len(self.links), bool), np.ones(len(self.links), bool)
        if self._lossy:
            loss = self._loss
            if self._radio_loses:
                loss = either(loss, self.pairs.radio("loss", start, round, round, self.pairs.displaced(round)))
            wire, repeats, lost = passage(self._link, size, self._latency, loss, self._key(round))
            delay = delay + repeats
        cut: Any = np.inf
        if self.fails:
            longest = self._uplinks.at_most(wire) if self._uplinks else wire / self.bandwidth
            cut = self.cut(start, start + longest + delay, round)
        up = cut > start
        if self._silent:
            tried = ~self.pairs.attacking(round)
        if allowed:
            tried = tried & allowed(wire * (tried & up))
        sent = tried & up
        wire = wire * sent
        left = start + self.leaving(wire, cut - start)
        ends = due = left + delay
        answer = due if self._link.reliable else np.where(lost, np.inf, due)
        if self.fails:
            cut = np.where(cut <= due, cut, np.inf)
            lost = lost | (cut < np.inf)
            left, answer, ends = np.minimum(left, cut), np.minimum(answer, cut), np.minimum(due, cut)
        arrives = sent & ~lost
        self._messages += sent
        self._bytes += wire
        self._dropped += sent & lost
        self._payload += size * arrives
        left, ends = np.where(sent, left, -np.inf), np.where(sent, ends, -np.inf)
        return Passage(left, np.where(arrives, due, np.inf), np.where(tried, answer, np.inf), ends, sent, wire)

    def leaving(self, wire: Any, until: Any = np.inf) -> Any:
        """How long these bytes take to leave on each link. One that fails after `until` gives way to the others."""
        return self._uplinks.durations(wire, until) if self._uplinks else wire / self.bandwidth

    def flights(self, round: int) -> Floats:
        """Each message's latency and jitter. Rounds are best asked for in order."""
        if not self._jitters:
            return self._flights[0]
        if not 0 <= round - self._first < len(self._flights):
            rounds = np.arange(round, round + min(128, 1 + self._block // len(self.links)))
            self._first, self._flights = round, list(flight(self._latency, self._jitter, self._key(rounds[:, None])))
        return self._flights[round - self._first]

    def cut(self, start: Any, end: Any, round: int) -> Floats:
        def ask(world: World, links: Ids, start: Any, end: Any) -> Any:
            outages = world.network.outages
            return outages.cut(links, start, end, round) if outages and len(links) else links + np.inf

        return self.pairs.by_world(ask, self.links, start, end)

    def settle(self) -> None:
        """Enters the counts in each world's ledger."""
        columns = np.broadcast_arrays(self.links, self._messages, self._bytes, self._dropped, self._payload)
        for world, rows in zip(self.pairs.worlds, self.pairs.rows, strict=True):
            world.ledger.direct(*(column[rows] for column in columns))

    def _gathered(self, name: str) -> Any:
        """A value by link, or one float where all agree."""
        values = self.pairs.by_world(lambda world, links: getattr(world.network, name)[links], self.links)
        return float(values[0]) if len(values) and (values == values[0]).all() else values

    def _shared_uplinks(self) -> Uplinks:
        pairs = self.pairs
        senders = pairs.by_world(lambda world, src: world.index * world.network.total + src, pairs.src)
        return Uplinks(senders, self.bandwidth, pairs.by_world(lambda world, src: world.network.uplink[src], pairs.src))

    def _key(self, round: Any) -> Any:
        return draws.fold(self.pairs.key("channel"), round)
