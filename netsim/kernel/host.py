"""A node's clock, processor and mailbox in the event engine."""

import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np
from simpy import Event
lazy import torch

from netsim.core import draws
from netsim.core.errors import RunError
from netsim.kernel.clock import CLOSING, cancel
from netsim.kernel.closing import transfer_time
from netsim.kernel.deferred import Weights
from netsim.kernel.messages import Call, Message
from netsim.kernel.peer import Inbox, Peer
from netsim.kernel.wire import Blob
lazy from netsim.kernel.event import Run

Waiting = Generator[Event, Any]

_ALONE = np.zeros(1, np.int64)
_by_round = attrgetter("round")


class Host(Peer):
    """The part of `Node` that neither makes requests nor learns."""

    def __init__(self, run: Run, id: int) -> None:
        super().__init__(run.batch, run.worlds, _ALONE, run.ids[id : id + 1])
        self.id, self._run, self._clock = id, run, run.clock
        self._crashes = run.world.network.outages if run.crashes else None
        self._is_master, self._attacks = id == run.world.network.master, run.world.network.attackers.item(id)
        self._linked: list[int] | None = None  # the neighbours, if they never change
        self._mailbox: deque[Message] | None = None
        self._receiving: Any = None  # the event that ends a wait for messages
        self._expected = 1
        self._timeout: Event | None = None
        self._serving: Call | None = None  # the last request that it took, until it answers
        self._flops = self._compute = self._transfer = 0.0
        self._working = (0.0, 0.0)  # until when, and for how long
        self._blocked_since: float | None = None
        self._retired = False
        self._ended = inf

    @property
    def now(self) -> float:
        """Virtual time in seconds."""
        return self._clock.now

    @property
    def round(self) -> int:
        """The round under way: the one after this node's last `report`, or after anyone's last `publish`."""
        return (self._reported or self._run.completed) + 1

    @property
    def nodes(self) -> int:
        """The number of clients or peers, whose ids count from 0."""
        return self._run.world.network.size

    @property
    def master(self) -> int:
        """The master's id, in a protocol that has one."""
        return self.nodes

    @property
    def neighbours(self) -> list[int]:
        """The nodes to which a link is up now."""
        return self._neighbours(self._run.completed + 1)

    def distrusts(self, node: int) -> bool:
        """Whether this node has heard the other's probes, and would refuse its payloads."""
        return self._run.gate.distrusts(self.id, node)

    def draw(self, *address: int) -> float:
        """A number in [0, 1) that depends on the repetition and the address alone."""
        return draws.uniform(draws.fold(self._run.world.root("protocol"), *address))

    def random(self, *address: int) -> np.random.Generator:
        """Likewise a generator. Nodes that use the same address draw alike."""
        return draws.generator(draws.fold(self._run.world.root("protocol"), *address))

    def shuffled(self, round: int) -> list[int]:
        """All ids in a random order on which every node agrees."""
        if self._run.shuffle[0] != round:
            self._run.shuffle = (round, self.random(round).permutation(self.nodes).tolist())
        return self._run.shuffle[1]

    async def sleep(self, seconds: Any = 0.0, *, until: Any = 0.0) -> None:
        """For some seconds, or until a time if that is later."""
        now = self._clock._now
        if (end := until if until > now + seconds else now + seconds) > now:
            await self._block(self._clock.at(end))

    async def compute[State](self, update: Callable[..., State], state: State, *arguments: Any, flops: Any) -> State:
        await self.work(flops.item() if hasattr(flops, "item") else flops)
        return update(state, *arguments) if self._computes else state

    async def work(self, flops: float) -> None:
        """Takes the time that `flops` need. A crash pauses the work."""
        if not 0 <= flops < inf:
            raise RunError(f"node {self.id} cannot work for {flops} FLOPs")
        await self._work(flops)

    def send(self, to: int, payload: Any = None, note: Any = None, *, reliable: bool = False) -> None:
        """Starts a message to any node, and returns at once. It carries weights, a flat tensor, a shard or a Blob."""
        self._post(self._message(to, payload, note), self._run.deliver, reliable)

    def broadcast(self, payload: Any = None, note: Any = None) -> None:
        """Sends to every neighbour."""
        payload = _frozen(payload)
        for neighbour in self.neighbours:
            self.send(neighbour, payload, note)

    async def flush(self) -> None:
        """Waits until this node's messages have left it."""
        transport = self._run.transport
        while (left := transport.left(self.id)) > self._clock._now:  # a later transfer may slow those under way
            await (self._block(transport.drained(self.id)) if left == inf else self.sleep(until=left))

    async def recv(self, timeout: float = inf, *, newest: bool = False) -> Any:
        """The next `Message`, or None after `timeout`. With `newest`, that of the latest round, dropping the rest."""
        if not self._mailbox:
            await self._block(self._expect(1, timeout))
            if not self._mailbox:
                return None
        if newest and len(self._mailbox) > 1:
            self._mailbox = deque([max(reversed(self._mailbox), key=_by_round)])
        return self._taken([self._mailbox.popleft()])[0]

    async def gather(self, count: int, timeout: float = inf) -> list[Message]:
        """Takes all the messages that have arrived, once there are `count` or after `timeout`. It wakes only once."""
        if len(self._mailbox or ()) < count:
            await self._block(self._expect(count, timeout))
        return self.received()

    def received(self) -> list[Message]:
        """Takes all the messages that have arrived, without waiting."""
        if not self._mailbox:
            return []
        messages = list(self._mailbox)
        self._mailbox.clear()
        return self._taken(messages)

    def exchange(
        self,
        model: torch.Tensor | Blob,
        per_edge: torch.Tensor | None = None,
        *,
        quorum: int | None = None,
        deadline: float = inf,
        staleness: int = 0,
    ) -> Coroutine[Any, Any, Inbox]:
        return self._run.fanout.exchange(self, model, per_edge, quorum, deadline, staleness)  # type: ignore[return-value]

    def report(self, round: int, model: Any = None) -> None:
        self._end_round(round)
        tensor = self._batch.learns and hasattr(model, "clone")
        self._run.progress.report(self, round, model.clone() if tensor else model)

    def record(self, name: str, value: float) -> None:
        """Adds a final metric to this repetition."""
        self._run.progress.recorder.extras[name] = value

    def finish(self) -> None:
        """Ends the run for everyone."""
        self._run.finish()

    def _message(self, to: int, payload: Any, note: Any) -> Message:
        run = self._run
        if not 0 <= to < len(run.nodes) or to == self.id:
            raise RunError(f"node {self.id} cannot send to {to!r}")
        if type(payload) is Blob:
            size = payload.nbytes
        elif isinstance(payload, Weights) or isinstance(payload := _frozen(payload), Weights):
            value = payload.value
            if value is not None and value.shape != run.initial.value.shape:
                raise RunError(f"node {self.id} sent a tensor that is not a flat model; use `note`, or a Blob")
            size = (run.batch.down if self._is_master else run.batch.up).nbytes
        elif payload is None or hasattr(payload, "nbytes"):
            size = 0 if payload is None else payload.nbytes
        else:
            raise RunError(f"node {self.id} sent a {type(payload).__name__}, which has no size; use `note`, or a Blob")
        message = Message(self.id, to, payload, note, self.round, run.samples[self.id])
        message.size = size + run.batch.overhead
        return message

    def _post(self, message: Message, outcome: Any, reliable: bool) -> bool:
        if not self._run.gate.idle and self._run.gate.withholds(message):
            message.vanish()
            return False
        self._run.transport.send(message, outcome, reliable)
        return True

    def _expect(self, count: int, timeout: float) -> Event:
        """Happens once the mailbox holds `count`, or after `timeout`."""
        self._receiving = woken = self._clock.at(inf)
        self._expected = count
        if timeout < inf:
            self._timeout = self._clock.after(timeout, lambda _: self._wake(None), CLOSING)
        return woken

    def _put(self, message: Message) -> None:
        if self._mailbox is None:
            self._mailbox = deque()
        self._mailbox.append(message)
        if self._receiving and len(self._mailbox) >= self._expected:
            self._wake(message)

    def _wake(self, message: Message | None) -> None:
        self._clock.fire(self._receiving, self._clock._now, message)
        self._receiving = None
        if self._timeout:
            cancel(self._timeout)
            self._timeout = None

    def _taken(self, messages: Sequence[Message]) -> Any:
        for message in messages:
            if call := message.call:
                call.spent, self._serving = self._flops, call
        if not self._run.gate.idle:
            self._run.gate.forge(messages)
        return messages

    @types.coroutine
    def _work(self, flops: float) -> Waiting:
        run, clock = self._run, self._clock
        speed = run.speeds[self.id]
        left = flops / speed
        while True:
            start = clock._now
            span, end = left, start + left
            if self._crashes and (down := self._crashes.down_after(self.id, start)) < end:
                span, end = down - start, down
            self._flops += flops if span == left else span * speed
            self._compute += span
            self._working = (end, span)
            if span:
                if run.trace:
                    run.trace.span(self.id, "compute", start, start + span)
                yield clock.at(end)
            if self._crashes:
                yield from self._recover()
            if span == left:
                return
            left -= span
            flops = left * speed

    @types.coroutine
    def _block(self, event: Event) -> Waiting:
        """Waits for an event, whose value may be the message that ends the wait."""
        self._blocked_since = self._clock._now
        self._unblock((yield event), self._clock._now)
        if self._crashes:
            yield from self._recover()

    def _unblock(self, message: Any, now: float) -> None:
        if (start := self._blocked_since) is not None:
            left = self._run.left(self.id)
            if message or left > start:
                sent, arrival = (message.sent, now) if message else (0.0, 0.0)
                self._transfer += transfer_time(start, now, left, sent, arrival)
            self._blocked_since = None

    @types.coroutine
    def _recover(self) -> Waiting:
        """Waits until this node is up."""
        if self._crashes and (up := self._crashes.up_after(self.id, now := self._clock.now)) > now:
            self._run.baton.drop(self.id)
            if up == inf:
                self._run.retire(self)
            yield self._clock.at(up)

    def _neighbours(self, round: int) -> list[int]:
        if self._linked is None:
            network = self._run.world.network
            links = network.links_out(self.id)
            if network.outages and len(links):
                return network.dst[links[network.outages.cut(links, self.now, self.now, round) == inf]].tolist()
            self._linked = network.dst[links].tolist()
        return self._linked.copy()

    def _aggregation_key(self) -> int:
        return draws.fold(self._run.world.root("aggregation"), 0 if self._is_master else self.id + 1, self.round)


def _frozen(payload: Any) -> Any:
    """A tensor is copied, so that its sender can go on changing it."""
    return Weights(payload.detach().clone()) if hasattr(payload, "detach") else payload
