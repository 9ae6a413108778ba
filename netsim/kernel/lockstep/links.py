"""Sends one round's messages over every link of a batch."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from netsim.core.arrays import Floats, Ids, Mask
from netsim.kernel.channel import Channel, Late, Passage
from netsim.kernel.lockstep.downtime import Downtime
from netsim.kernel.lockstep.limits import Limits
from netsim.kernel.world import Pairs, World


class Sent(NamedTuple):
    passage: Passage
    answer: Floats  # by link, when its receiver stops waiting for it
    starts: Floats  # [world, node]
    free: Floats  # by place, when its messages have left
    bytes: Floats  # [world, node]


class Links:
    """One world's links follow another's, from `first[world]`. `src` and `dst` are places."""

    def __init__(self, worlds: Sequence[World], limits: Limits) -> None:
        self._limits, experiment, networks = limits, worlds[0].experiment, [world.network for world in worlds]
        counts, size = np.array([len(network.src) for network in networks]), networks[0].size
        self._counts, self.first = counts, counts.cumsum() - counts
        self._member = np.arange(len(worlds)).repeat(counts)
        src, dst = (np.concatenate([getattr(network, end) for network in networks]) for end in ("src", "dst"))
        self.src, self.dst = self._member * size + src, self._member * size + dst
        self._channel = Channel(Pairs(worlds, dst, src, self._member), np.arange(len(src)) - self.first[self._member])
        self._degrees = np.bincount(self.src, minlength=len(worlds) * size)
        self.regular = not np.ptp(np.bincount(self.dst, minlength=len(self._degrees)))  # all have equally many in-links
        self._leaving: tuple[float, Any] = (-1.0, None)  # a size, and how long each node takes to send it to all
        self._late = Late(worlds)
        self._senders_down = Downtime(worlds, self.src) if experiment.crashes else None
        self._links_fail = bool(experiment.dynamics or experiment.faults.partition)  # while both ends are up

    def send(self, round: int, starts: Floats, live: Mask, size: float) -> Sent:
        """The `live` nodes send, each at its own start."""
        allowed, everyone = None, live.all()
        if not everyone:  # faults are quickest to look up for times that lie close together
            starts = np.where(live, starts, starts.max(1, keepdims=True))
        times = starts.take(self.src)
        if not everyone or (round >= self._limits.round).any():
            allowed = partial(self._allowed, round, times, live)
        passage = self._channel.transmit(times, size, round, allowed)
        if passage.sent is None:
            if self._leaving[0] != size:
                self._leaving = size, self._most_by_sender(np.zeros(starts.size), self._channel.leaving(size))
            free, sizes = starts.ravel() + self._leaving[1], size * self._degrees
        else:
            free = self._most_by_sender(starts.flatten(), passage.left)
            sizes = np.bincount(self.src, passage.bytes, starts.size)
        answer = np.minimum(passage.answer, self._excuses(round, starts)) if self._channel.fails else passage.answer
        return Sent(passage, answer, starts, free, sizes.reshape(starts.shape))

    def degrees(self, passage: Passage) -> Ids:
        """By place, how many messages it sent."""
        if passage.sent is None:
            return self._degrees
        return np.bincount(self.src[passage.sent], minlength=len(self._degrees))

    def keep_late(self, passage: Passage, size: float, reached: Floats) -> None:
        """Notes the messages that are in flight beyond the time that their world has `reached`."""
        if len(late := np.flatnonzero(passage.ends > reached.repeat(self._counts))):
            lost, sizes = passage.arrival[late] == inf, np.full(len(late), float(size))
            self._late.add(reached, self._member[late], self._channel.links[late], passage.ends[late], lost, sizes)

    def settle(self, ends: Floats) -> None:
        self._channel.settle()
        self._late.settle(ends)

    def _most_by_sender(self, least: Floats, values: Any) -> Floats:
        np.maximum.at(least, self.src, values)
        return least

    def _allowed(self, round: int, times: Floats, live: Mask, wire: Floats) -> Mask:
        """Live nodes send. At the very limit they do so in the order of their ids, while its bytes last."""
        limits, allowed = self._limits, live.take(self.src)
        for world in np.flatnonzero((round >= limits.round) & live.any(1)):
            links = np.flatnonzero(allowed & (self._member == world) & (times == limits.time[world]))
            links = links[self.src[links].argsort(kind="stable")]
            allowed[links] = (wire[links].cumsum() <= limits.spare[world]) & (round == limits.round[world])
            limits.reached[world] |= not allowed[links].all()
        return allowed

    def _excuses(self, round: int, starts: Floats) -> Floats:
        """When each receiver sees that it need not wait: the link is down now, or the sender crashes."""
        times = starts.take(self.dst)
        down = self._channel.cut(times, times, round) if self._links_fail else inf
        return np.minimum(down, self._senders_down.down_after(times) if self._senders_down else inf)
