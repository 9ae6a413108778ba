"""A radio that plays measured signals. Receivers enrol on the first part of a trace, and runs hear only the rest."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.errors import InputError
from netsim.network.dynamics import Dynamics
from netsim.network.graph import Network
from netsim.network.radio import Radio, Reading, Signals, power_gains
from netsim.network.steps import Duration, Period
from netsim.network.topology import Topology
from netsim.network.traces import RssiTrace, SignalRows

DRIFT = 1.0  # dB: what a profile allows for change since enrolment
_DEAD = 1e-6  # the delivery ratio by which routes weigh a link that delivers nothing


class Measured(Radio):
    """Received power and loss come from the topology's trace."""

    kind: Literal["trace"] = "trace"
    enrolment: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """The first share of the trace's time, from which receivers learn each neighbour's signal."""
    period: Period | None = None
    """Play the rest in order, in steps of some rounds or some time. By default each message draws any of its rows."""
    stride: Duration | None = None
    """How much of the trace one `period` moves on: by default `period` if that is a time, else 1 s."""

    def signals(self, network: Network, topology: Topology, dynamics: Dynamics | None) -> Signals:
        assert isinstance(topology, RssiTrace)
        trace = topology.read()
        if not trace.start[-1]:
            raise InputError(f"{topology.path}: every row has the same time, so none is left after enrolment")
        return _Playback(self, network, trace)


def _means(groups: Ids, values: Floats, count: int) -> tuple[Floats, Ids]:
    """Each group's mean, or NaN, and its size."""
    sizes = np.bincount(groups, minlength=count)
    return np.bincount(groups, values, count) / np.where(sizes, sizes, np.nan), sizes


def enrol(link: Ids, channel: Ids, rssi: Floats, links: int, channels: int) -> tuple[Floats, Floats]:
    """`[link, channel]`: the power to expect and its deviation. A channel not heard yet has the whole link's."""
    cell = link * channels + channel
    (by_link, heard), (by_cell, sizes) = _means(link, rssi, links), _means(cell, rssi, links * channels)
    within, squares = (np.bincount(link, (rssi - mean) ** 2, links) for mean in (by_cell[cell], by_link[link]))
    by_cell, sizes = by_cell.reshape(links, channels), sizes.reshape(links, channels)
    overall = squares / np.maximum(heard - 1, 1)
    freedom = heard - (sizes > 0).sum(1)
    within = np.where(freedom > 0, within / np.maximum(freedom, 1), overall)
    variance = np.where(sizes > 0, within[:, None] * (1 + 1 / np.maximum(sizes, 1)), overall[:, None])
    return np.where(sizes > 0, by_cell, by_link[:, None]), np.sqrt(variance + DRIFT**2)


def _donors(network: Network, heard: Mask, sybil: bool) -> Ids:
    """For each link, another link into its receiver, whose signal an impostor has; -1 if there is none.

    An attacker ranks the real nodes at random, and sounds like the best ranked one that each receiver hears.
    """
    key = draws.root(network.seed, network.repetition, "hidden places")
    donors = np.full(len(network.src), -1)
    for node in range(network.size):
        links = np.arange(network.first_in[node], network.first_in[node + 1])
        if (links := links[heard[links]]).size > 1:
            senders = network.src[links]
            ranks = draws.uniform(draws.fold(key, senders[:, None] * (not sybil), senders))
            np.fill_diagonal(ranks, -1)
            donors[links] = links[ranks.argmax(1)]
    return donors


class _Playback:
    def __init__(self, radio: Measured, network: Network, trace: SignalRows) -> None:
        self._pace, self._stride = radio.period, radio.stride or (radio.period and radio.period.seconds) or 1.0
        count, link = len(network.src), network.find(trace.src, trace.dst)
        opening = radio.enrolment * trace.start[-1]
        past = int(trace.start.searchsorted(opening))
        profiles = enrol(link[:past], trace.channel[:past], trace.rssi[:past], count, int(trace.channel.max()) + 1)
        self._expected, self._deviation = profiles

        # The later rows by link and then time, and one row of silence for the links that have none.
        self._times, self._length = trace.start[past:] - opening, trace.start[-1] - opening
        order = np.argsort(link[past:], kind="stable")
        rows = past + order
        self._codes = link[rows] * len(rows) + order
        self._rssi, self._channel = np.append(trace.rssi[rows], np.nan), np.append(trace.channel[rows], 0)
        self._loss = np.append(1 - trace.delivery[rows], 1)
        means, sizes = _means(link[rows], trace.rssi[rows], count + 1)
        self._first, self._sizes = np.where(sizes, sizes.cumsum() - sizes, len(rows)), np.maximum(sizes, 1)

        self.tries = 1 / np.fmax(_means(link[rows], trace.delivery[rows], count)[0], _DEAD)

        donors = _donors(network, sizes > 0, radio.attackers == "sybil")
        self._donors = np.where(donors < 0, count, donors)
        shortfall = _means(link[:past], trace.rssi[:past], count)[0] - means[self._donors]
        self._gains = power_gains(network, shortfall) * radio.adjust_power

    def reading(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Reading:
        rows = self._rows(links, keys, time, round, displaced)
        profile = links, self._channel[rows]
        measured = self._rssi[rows] + displaced * self._gains[links]
        return Reading(measured, self._expected[profile], self._deviation[profile])

    def loss(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Floats:
        return self._loss[self._rows(links, keys, time, round, displaced)]

    def _rows(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Ids:
        sources = np.where(displaced, self._donors[links], links)
        first, sizes = self._first[sources], self._sizes[sources]
        if not self._pace:
            return first + (draws.uniform(keys) * sizes).astype(np.int64)
        played = self._times.searchsorted(self._pace.step(time, round) * self._stride % self._length, "right")
        # The link's latest row, which before its first is its last, as the trace goes round.
        return first + (self._codes.searchsorted(sources * len(self._codes) + played) - 1 - first) % sizes
