"""What happened when, in one repetition."""

from dataclasses import dataclass, field

from netsim.kernel.messages import Message
from netsim.network.graph import Network

MOST_EVENTS = 200_000


class TraceFull(Exception):
    """Ends a traced run, whose only purpose is its trace."""


@dataclass
class Trace:
    master: int | None = None
    complete: bool = True
    spans: list[tuple[int, str, float, float]] = field(default_factory=list)  # node, activity, start, end
    messages: list[tuple[int, int, float, float, float, int, bool]] = field(default_factory=list)
    """Sender, receiver, when it was sent, when it ended, bytes, round, and whether it arrived."""

    def span(self, node: int, activity: str, start: float, end: float) -> None:
        self.spans.append((node, activity, start, end))
        self._check()

    def message(self, message: Message, end: float, arrived: bool) -> None:
        self.messages.append(
            (message.sender, message.receiver, message.sent, end, message.size, message.round, arrived)
        )
        self._check()

    def add_background(self, network: Network, probed: float) -> None:
        """Adds what is no event of the run: the outages, and the probes, which last until `probed` where none is."""
        end = max([probed, *(each[3] for each in self.spans), *(each[3] for each in self.messages)])
        for node in range(network.total):
            up = 0.0
            for down, back in (*network.outage_spans(node, 0.0, end), (end, end)):
                spans = ((node, "probes", up, min(down, probed)), (node, "offline", down, back))
                self.spans += [span for span in spans if span[2] < span[3]]
                up = back

    def _check(self) -> None:
        if len(self.spans) + len(self.messages) >= MOST_EVENTS:
            raise TraceFull
