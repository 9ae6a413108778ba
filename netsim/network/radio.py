"""Received power, and the loss and the trust evidence that follow from it: the `[radio]` table.

A `Signals` is the physics: it knows which radio sent a message, and yields what the receiver's own radio reads.
`posterior` is the receiver: it gets that reading and the profile of the claimed sender, and nothing else.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.settings import Choice, written
from netsim.core.spread import address
from netsim.core.units import Coordinate, Decibels, Distance, Power
from netsim.network.dynamics import Dynamics, Waypoint
from netsim.network.graph import Network
from netsim.network.mobility import Points, scatter
from netsim.network.steps import Pace, look_up, remembered
from netsim.network.topology import Topology

READING_ERROR = 0.5  # dB: receivers report whole decibels, and no profile is sharper than that

Spreading = Annotated[Decibels, Field(le=100)]
Level = Annotated[Power, Field(ge=-200, le=200)]


def posterior(measured: Any, expected: Any, deviation: Any, alternative: float) -> Floats:
    """The probability, at even odds, that a power came from the claimed source and not from some other.

    The claimed source is normal around `expected`. Any other is off by a further normal of deviation `alternative`.
    """
    narrow = np.square(deviation)
    broad = narrow + alternative**2
    log_odds = np.log(broad / narrow) / 2 - np.square(measured - expected) * ((1 / narrow - 1 / broad) / 2)
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


class Reading(NamedTuple):
    """All that a receiver knows of some messages."""

    measured: Floats  # dBm
    expected: Floats  # dBm, of the claimed sender
    deviation: Any  # dB around that; NaN if the sender has no profile


class Signals(Protocol):
    """The messages on `links`, whose own draws lie at `keys`."""

    tries: Any  # as in `Reception`

    def reading(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Reading: ...

    def loss(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Floats: ...


class Radio(Choice, family="radio", default="path_loss"):
    """Every link is a radio link, whose received power gives loss and the evidence of `trust.kind = "rssi"`."""

    attackers: Literal["spoof", "sybil", "insider"] = "spoof"
    """Where attackers transmit from: each from a radio elsewhere, all from one radio, or from where they claim."""
    adjust_power: bool = False
    """Each spoofed identity sets its power so that on average, over its links, it arrives as expected."""
    lossy: bool = True
    """Whether the radio loses packets, on top of `link.loss`."""
    alternative: Annotated[Spreading, Field(gt=0)] = written("12 dB")
    """How far a receiver assumes another source's power to lie from the claimed one's, as a standard deviation."""

    def signals(self, network: Network, topology: Topology, dynamics: Dynamics | None) -> Signals:
        raise NotImplementedError


class Receivers:
    """A network's `Reception`. A pair of nodes with no radio link between them has no loss, and alpha 0.5."""

    def __init__(self, radio: Radio, network: Network, signals: Signals) -> None:
        self._radio, self._network, self._signals = radio, network, signals
        key = draws.root(network.seed, network.repetition, "fading")
        self._keys = draws.fold(key, address(network.dst, network.master), address(network.src, network.master))
        self.tries = signals.tries
        self._on_air = np.append(network.edge >= 0, False)

    def loss(self, dst: Ids, src: Ids, time: float | Floats, round: int, count: int, displaced: Mask) -> Floats:
        if not self._radio.lossy:
            return np.zeros(np.broadcast(dst, src, time, displaced).shape)
        links, keys, displaced = self._messages(dst, src, count, displaced)
        return np.where(self._on_air[links], self._signals.loss(links, keys, time, round, displaced), 0.0)

    def alpha(self, dst: Ids, src: Ids, time: float | Floats, round: int, count: int, displaced: Mask) -> Floats:
        links, keys, displaced = self._messages(dst, src, count, displaced)
        alpha = posterior(*self._signals.reading(links, keys, time, round, displaced), self._radio.alternative)
        return np.where(self._on_air[links] & ~np.isnan(alpha), alpha, 0.5)

    def _messages(self, dst: Ids, src: Ids, count: int, displaced: Mask) -> tuple[Ids, draws.Keys, Mask]:
        links = self._network.find(src, dst)
        keys = draws.fold(self._keys[links[..., None]], count)[..., 0]  # NumPy's scalars would warn of overflow
        return links, keys, displaced & np.bool_(self._radio.attackers != "insider")


def power_gains(network: Network, shortfall: Floats) -> Floats:
    """By link: the mean of its sender's `shortfall` over the radio links where that is not NaN."""
    known = (network.edge >= 0) & ~np.isnan(shortfall)
    totals = np.bincount(network.src, np.where(known, shortfall, 0))
    return (totals / np.maximum(np.bincount(network.src, known), 1))[network.src]


class PathLoss(Radio):
    """Log-distance path loss, with fixed shadowing for each link and fading for each message."""

    kind: Literal["path_loss"] = "path_loss"
    power: Level = written("20 dBm")
    """What a node transmits."""
    reference_loss: Annotated[Decibels, Field(le=200)] = written("40 dB")
    """The loss at 1 m and closer. The default is that of free space at 2.4 GHz."""
    exponent: Annotated[float, Field(ge=0, le=10)] = 3.0
    """Ten times the distance costs ten times this many dB."""
    shadowing: Spreading = written("4 dB")
    """The standard deviation of each link's fixed offset, which is the same in both directions."""
    fading: Spreading = written("2 dB")
    """The standard deviation of each message's offset."""
    enrolled: bool = True
    """Whether receivers know the shadowing of each neighbour's link. Otherwise they allow for it as noise."""
    sensitivity: Level = written("-90 dBm")
    """The received power at which half of the packets are lost."""
    transition: Annotated[Spreading, Field(gt=0)] = written("1 dB")
    """Each step of this much more power divides the odds of loss by e."""
    positions: list[Annotated[list[Coordinate], Field(min_length=2, max_length=2)]] = Field(default=[])
    """Each node's place, as in [["0 m", "5 m"], ...]. By default the topology's, or else random ones."""
    area: Annotated[Distance, Field(ge=1)] | None = None
    """The side of the square that holds the topology's or the random positions; by default 100 m."""

    def signals(self, network: Network, topology: Topology, dynamics: Dynamics | None) -> Signals:
        if isinstance(dynamics, Waypoint):
            claimed, hidden = (dynamics.places(network, purpose) for purpose in ("places", "hidden places"))
            return _Propagation(self, network, dynamics.period, claimed, hidden)
        places, elsewhere = self._fixed_places(network)
        return _Propagation(self, network, None, lambda step: places, lambda step: elsewhere)

    def _fixed_places(self, network: Network) -> tuple[Points, Points]:
        """Where nodes stand and where hidden radios do, each followed by the middle, for a master."""
        side, corner, ids = self.area or 100.0, 0j, np.arange(network.size)
        keys, hidden = (draws.root(network.seed, network.repetition, name) for name in ("places", "hidden places"))
        given: list[Any] = self.positions or [network.graph.nodes[node].get("pos") for node in range(network.size)]
        places = scatter(draws.fold(keys, ids), side)
        if placed := [node for node in range(network.size) if given[node]]:
            points = np.array([given[node] for node in placed], float)
            low, extent = points.min(0), np.ptp(points, axis=0).max() or 1.0
            if self.positions:
                side, corner = extent, complex(*low)
            else:  # the unit square keeps its scale, so that more nodes move nobody
                points = side * (points if 0 <= points.min() <= points.max() <= 1 else (points - low) / extent)
            places[placed] = points[:, 0] + 1j * points[:, 1]
        middle = corner + side * (0.5 + 0.5j)
        return np.append(places, middle), np.append(corner + scatter(draws.fold(hidden, ids), side), middle)


class _Propagation:
    """Every node claims its `places`. A displaced message leaves from a radio at its `hidden` place."""

    tries = 1

    def __init__(
        self,
        model: PathLoss,
        network: Network,
        pace: Pace | None,
        places: Callable[[int], Points],
        hidden: Callable[[int], Points],
    ) -> None:
        self._model, self._pace = model, pace
        self._deviation = np.linalg.norm([model.fading, READING_ERROR, 0 if model.enrolled else model.shadowing])
        src, dst, key = network.src, network.dst, draws.root(network.seed, network.repetition, "shadowing")
        radios = np.zeros_like(src) if model.attackers == "sybil" else src
        pair = address(np.sort([src, dst], 0), network.master)
        shadow, hidden_shadow = (
            model.shadowing * draws.normals(keys, 1)[:, 0].astype(float)
            for keys in (draws.fold(key, 0, *pair), draws.fold(key, 1, radios, address(dst, network.master)))
        )

        def mean_power(senders: Points, receivers: Points) -> Floats:
            distance = np.maximum(np.abs(senders - receivers), 1)
            return model.power - model.reference_loss - 10 * model.exponent * np.log10(distance)

        def levels(step: int) -> Floats:
            """`[3, link]`: the mean power as expected, from the claimed place, and from the hidden one."""
            receivers = places(step)[dst]
            median = mean_power(places(step)[src], receivers)
            genuine, forged = median + shadow, mean_power(hidden(step)[radios], receivers) + hidden_shadow
            expected = genuine if model.enrolled else median
            if model.adjust_power:
                forged += power_gains(network, expected - forged)
            return np.array([expected, genuine, forged])

        self._levels = remembered(levels, 24 * len(src))

    def reading(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Reading:
        expected, genuine, forged = look_up(self._levels, self._pace.step(time, round) if self._pace else 0, links)
        fading = self._model.fading * draws.normals(keys, 1)[..., 0]
        return Reading(np.where(displaced, forged, genuine) + fading, expected, self._deviation)

    def loss(self, links: Ids, keys: draws.Keys, time: Any, round: int, displaced: Mask) -> Floats:
        margin = self.reading(links, keys, time, round, displaced).measured - self._model.sensitivity
        return 0.5 - 0.5 * np.tanh(margin / (2 * self._model.transition))
