"""A node's clock, processor and mailbox in the event engine."""

from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np
from simpy import Event
lazy import torch

from netsim.core import draws
from netsim.core.errors import RunError
from netsim.kernel.clock import CLOSING, cancel, wait
from netsim.kernel.closing import transfer_time
from netsim.kernel.deferred import Weights
from netsim.kernel.messages import Message
from netsim.kernel.peer import Inbox, Peer
from netsim.kernel.wire import Blob
lazy from netsim.kernel.event import Run

_ALONE = np.zeros(1, np.int64)
_by_round = attrgetter("round")


class Host(Peer):
    """The part of `Node` that knows nothing of requests or of learning."""

    def __init__(self, run: Run, id: int) -> None:
        super().__init__(run.batch, run.worlds, _ALONE, run.ids[id : id + 1])
        self.id, self._run, self._clock = id, run, run.clock
        self._mailbox: deque[Message] | None = None
        self._receiving: Any = None  # the event that ends a wait for messages
        self._expected = 1
        self._reported = 0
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
        if (end := max(self._clock.now + seconds, until)) > self._clock.now:
            await self._block(self._clock.fire(Event(self._clock), end))

    async def compute[State](self, update: Callable[..., State], state: State, *arguments: Any, flops: Any) -> State:
        await self.work(flops.item() if hasattr(flops, "item") else flops)
        return update(state, *arguments) if self._computes else state

    async def work(self, flops: float) -> None:
        """Takes the time that `flops` need. A crash pauses the work."""
        run, clock = self._run, self._clock
        speed = run.speeds[self.id]
        left = flops / speed
        while True:
            down = run.world.network.outages.down_after(self.id, clock.now) if run.crashes else inf  # type: ignore[union-attr]
            end, start = clock.now + left, clock.now
            span = left if end <= down else down - start
            self._flops += flops if span == left else span * speed
            self._compute += span
            self._working = (min(end, down), span)
            if span:
                if run.trace:
                    run.trace.span(self.id, "compute", start, start + span)
                await wait(clock.fire(Event(clock), min(end, down)))
            if run.crashes:
                await self._recover()
            if span == left:
                return
            left -= span
            flops = left * speed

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
        while (left := transport.left(self.id)) > self._clock.now:  # a later transfer may slow those under way
            await (self._block(transport.drained(self.id)) if left == inf else self.sleep(until=left))

    async def recv(self, timeout: float = inf, *, newest: bool = False) -> Any:
        """The next `Message`, or None after `timeout`. With `newest`, that of the latest round, dropping the rest."""
        if not self._mailbox:
            timer = self._expect(1, timeout)
            await self._block(self._receiving)
            cancel(timer)
            if not self._mailbox:
                return None
        if newest and len(self._mailbox) > 1:
            self._mailbox = deque([max(reversed(self._mailbox), key=_by_round)])
        return self._taken([self._mailbox.popleft()])[0]

    async def gather(self, count: int, timeout: float = inf) -> list[Message]:
        """Takes all the messages that have arrived, once there are `count` or after `timeout`. It wakes only once."""
        if len(self._mailbox or ()) < count:
            timer = self._expect(count, timeout)
            await self._block(self._receiving)
            cancel(timer)
        return self.received()

    def received(self) -> list[Message]:
        """Takes all the messages that have arrived, without waiting."""
        messages, self._mailbox = list(self._mailbox or ()), None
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
        return self._run.fanout.exchange(self, model, per_edge, quorum, deadline, staleness)

    def report(self, round: int, model: Any = None) -> None:
        self._run.progress.report(
            self, round, model.clone() if self._batch.learns and torch.is_tensor(model) else model
        )
        self._reported = round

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
        elif isinstance(payload := _frozen(payload), Weights):
            if payload.value is not None and payload.value.shape != run.initial.value.shape:
                raise RunError(f"node {self.id} sent a tensor that is not a flat model; use `note`, or a Blob")
            size = (run.batch.down if self.id == run.world.network.master else run.batch.up).nbytes
        else:
            size = 0 if payload is None else payload.nbytes
        message = Message(self.id, to, payload, note, self.round, run.samples[self.id])
        message.size = size + run.batch.overhead
        return message

    def _post(self, message: Message, outcome: Any, reliable: bool) -> bool:
        if not self._run.gate.idle and self._run.gate.withholds(message):
            message.vanish()
            return False
        self._run.transport.send(message, outcome, reliable)
        return True

    def _expect(self, count: int, timeout: float) -> Event | None:
        """Has `_receiving` happen once the mailbox holds `count`. Returns the timer."""
        self._receiving, self._expected = Event(self._clock), count
        return self._clock.call(self._clock.now + timeout, self._give_up, None, CLOSING) if timeout < inf else None

    def _put(self, message: Message) -> None:
        if self._mailbox is None:
            self._mailbox = deque()
        self._mailbox.append(message)
        if self._receiving and len(self._mailbox) >= self._expected:
            woken, self._receiving = self._receiving, None
            self._clock.fire(woken, self._clock.now, message)

    def _give_up(self, _: Event) -> None:
        if self._receiving:
            woken, self._receiving = self._receiving, None
            woken.succeed()

    def _taken(self, messages: Sequence[Message]) -> Any:
        if not self._run.gate.idle:
            self._run.gate.forge(messages)
        return messages

    async def _block(self, event: Event) -> None:
        """Waits for an event, whose value may be the message that ends the wait."""
        self._blocked_since = self._clock.now
        self._unblock(await wait(event), self._clock.now)
        if self._run.crashes:
            await self._recover()

    def _unblock(self, message: Any, now: float) -> None:
        if (start := self._blocked_since) is not None:
            sent, arrival = (message.sent, now) if message else (0.0, 0.0)
            self._transfer += transfer_time(start, now, min(self._run.left(self.id), now), sent, arrival)
            self._blocked_since = None

    async def _recover(self) -> None:
        outages = self._run.world.network.outages
        if outages and (up := outages.up_after(self.id, self.now)) > self.now:
            self._run.baton.drop(self.id)
            if up == inf:
                self._run.retire(self)
            await wait(self._clock.fire(Event(self._clock), up) if up < inf else Event(self._clock))

    def _neighbours(self, round: int) -> list[int]:
        network = self._run.world.network
        links = network.links_out(self.id)
        if network.outages and len(links):
            links = links[network.outages.cut(links, self.now, self.now, round) == inf]
        return network.dst[links].tolist()

    def _aggregation_key(self) -> int:
        master = self.id == self._run.world.network.master
        return draws.fold(self._run.world.root("aggregation"), 0 if master else self.id + 1, self.round)


def _frozen(payload: Any) -> Any:
    """A tensor is copied, so that its sender can go on changing it."""
    return Weights(payload.detach().clone()) if hasattr(payload, "detach") else payload
