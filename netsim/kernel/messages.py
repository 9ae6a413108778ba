"""What nodes send each other, and the requests that await an answer."""

from collections.abc import Callable
from typing import Any

from netsim.kernel.deferred import Weights


class Message:
    """As its receiver sees it."""

    __slots__ = (
        "base",
        "call",
        "first_hop",
        "flops",
        "forged",
        "note",
        "number",
        "ok",
        "payload",
        "receiver",
        "round",
        "samples",
        "sender",
        "sent",
        "size",
    )

    def __init__(self, sender: int, receiver: int, payload: Any, note: Any, round: int, samples: int) -> None:
        self.sender, self.receiver = sender, receiver
        self.payload: Any = payload
        """Weights, a shard of rows, a blob or None. None also where the message is not `ok`."""
        self.ok = True
        """False for a payload that was distrusted or malformed, and for the notice that a request has failed."""
        self.note: Any = note
        """A free header, for small things such as counters."""
        self.round = round
        """The sender's round; for a reply, that of the request."""
        self.samples = samples
        """How many training rows the sender has."""
        self.base: Any = None
        """For a reply, the weights that came with the request."""
        self.call: Call | None = None
        self.forged = False
        self.first_hop = receiver  # whose radio measures it
        self.number = 0  # among those from its sender to its receiver
        self.flops = self.sent = self.size = 0.0

    @classmethod
    def notice(cls, about: int, receiver: int, round: int, now: float) -> Message:
        """What the kernel tells a node, at no cost."""
        notice = cls(about, receiver, None, None, round, 0)
        notice.ok, notice.sent = False, now
        return notice

    def vanish(self) -> None:
        if self.call:
            self.call.lost = True

    @property
    def hollow(self) -> bool:
        """Whether it is a model from a node with no rows, which has learnt nothing."""
        return not self.samples and isinstance(self.payload, Weights)


class Call:
    """A request. It is answered once: by the reply, or by the notice that none will come."""

    __slots__ = ("callee", "deadline", "endless", "held_since", "lost", "open", "round", "sink", "spent", "timer")

    def __init__(self, callee: int, round: int, sink: Callable[[Message], None] | None, endless: bool) -> None:
        self.callee, self.round, self.sink, self.open = callee, round, sink, True
        self.endless, self.lost = endless, False  # whether it has no deadline, and has vanished unnoticed
        self.held_since = 0.0  # when the request arrived
        self.spent = 0.0  # the callee's FLOPs before it took the request
        self.timer: Any = None  # for the callee's next crash
        self.deadline: Any = None
