"""The record of one round's exchange, which senders fill in and receivers read."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from netsim.core.arrays import Floats, Ids
lazy from netsim.kernel.fanout.port import Port

UNKNOWN = 1e300  # the time of a message that has yet to be sent


class Round:
    """`arrival`, `answer` and `ends` are by link, as in a `Passage`, and one array where links are `plain`.

    The extra last link pads the slots of a node that nobody sends to.
    """

    flights: Floats = np.empty(0)  # by link, where `Volleys` sends
    last: Sequence[tuple[int, float]] = ()  # by receiver, its last arrival's slot and time, if found for all at once

    def __init__(self, number: int, degrees: Ids, links: int, readers: int, plain: bool) -> None:
        self.number, self.readers = number, readers
        self.arrival = np.full(links + 1, UNKNOWN)
        self.answer, self.ends = (self.arrival if plain else self.arrival.copy() for _ in range(2))
        self.answer[-1] = -inf
        self.missing = degrees.copy()  # by receiver, the messages to await before it looks again
        self.waits: dict[int, Port] = {}
        self.starts, self.sizes = [0.0] * len(degrees), [0.0] * len(degrees)  # by sender, as is
        self.sent: list[Any] = [None] * len(degrees)  # its model, its per-edge values and the links it used
