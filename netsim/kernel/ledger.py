"""What one repetition spent, by node and by link."""

from collections import defaultdict
from typing import Any

import numpy as np

from netsim.network.graph import Network


class Ledger:
    """A message counts as sent, whole, when it starts. It ends up delivered, dropped or still in flight.

    Both engines keep running counts in their own layout, and enter them here when the run is over.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        by_node = ("clock_s", "compute_s", "transfer_s", "offline_s", "flops", "bytes_sent", "bytes_received")
        self.nodes: dict[str, Any] = {name: np.zeros(network.total) for name in by_node}
        self.nodes |= {name: np.zeros(network.total, np.int64) for name in ("messages_sent", "messages_received")}
        self.links: dict[str, Any] = {"bytes": np.zeros(len(network.src))}
        self.links |= {name: np.zeros(len(network.src), np.int64) for name in ("messages", "dropped")}
        self.counts: defaultdict[str, float] = defaultdict(int)
        self.beliefs: list[tuple[Any, Any, Any]] = []  # (receivers, senders, final beta)

    def timed(self, clock_s: Any, compute_s: Any, transfer_s: Any, flops: Any) -> None:
        """By node, when it ended and what it had spent."""
        offline_s = self._network.downtimes(np.asarray(clock_s, float))
        spent = {"clock_s": clock_s, "compute_s": compute_s, "transfer_s": transfer_s, "offline_s": offline_s}
        for name, values in (spent | {"flops": flops}).items():
            self.nodes[name] += values

    def sent(self, src: Any, messages: Any, size: Any, dropped: Any) -> None:
        np.add.at(self.nodes["messages_sent"], src, messages)
        np.add.at(self.nodes["bytes_sent"], src, size)
        self.counts["messages_dropped"] += int(np.sum(dropped))

    def carried(self, links: Any, messages: Any, size: Any, dropped: Any) -> None:
        for name, values in (("messages", messages), ("bytes", size), ("dropped", dropped)):
            np.add.at(self.links[name], links, values)

    def received(self, dst: Any, messages: Any, size: Any) -> None:
        np.add.at(self.nodes["messages_received"], dst, messages)
        np.add.at(self.nodes["bytes_received"], dst, size)

    def direct(self, links: Any, messages: Any, size: Any, dropped: Any, payload: Any) -> None:
        """Messages that each crossed one link. `payload` is the bytes of those not dropped, without repeats."""
        self.sent(self._network.src[links], messages, size, dropped)
        self.carried(links, messages, size, dropped)
        self.received(self._network.dst[links], messages - dropped, payload)

    def unarrived(self, links: Any, size: float) -> None:
        """Takes back the receipt of `direct` messages that were still in flight at the end."""
        self.received(self._network.dst[links], -1, -size)
        self.counts["messages_in_flight"] += len(links)
