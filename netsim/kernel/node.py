"""One node's view of the world in the event engine: everything that a protocol can do."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np
from simpy import Event
lazy import torch

from netsim.core.errors import RunError
from netsim.kernel.clock import CLOSING, cancel
from netsim.kernel.deferred import Averaged, Merged, Trained, Update, Weights
from netsim.kernel.host import Host
from netsim.kernel.messages import Call, Message
from netsim.kernel.tasks import Shard, Shards, training_key
lazy from netsim.byzantine.aggregator import Aggregator
lazy from netsim.kernel.baton import Baton
lazy from netsim.kernel.event import Run

_GUESSES = 4


class Node(Host):
    """A node sees its own state, its data and its messages; never another's state, and never who attacks."""

    def __init__(self, run: Run, id: int) -> None:
        super().__init__(run, id)
        self._jobs = 0
        self._own_shard: Shard | None = None
        self._calls: dict[Call, None] = {}  # this node's open requests

    # Requests

    def request(self, to: int, payload: Any = None, note: Any = None, *, deadline: float = inf) -> None:
        """Sends a message that expects a `reply`. `recv` later gives the reply, or a notice that is not `ok`."""
        call = self._call(to, payload, note, self._put, False, deadline)
        if deadline < inf:
            call.deadline = self._clock.after(deadline, lambda _: self._fail(call), CLOSING)

    async def ask(
        self,
        nodes: Sequence[int],
        payload: Any = None,
        note: Any = None,
        *,
        quorum: int | None = None,
        deadline: float = inf,
        reliable: bool = False,
    ) -> list[Message]:
        """Sends a request to each node, and returns the `ok` replies in order of id.

        The wait ends when all have answered, when `quorum` replies are `ok`, or at the deadline. Later ones are lost.
        A model from a node with no rows answers, but is left out.
        """
        await self._run.checked()
        answers: list[Message] = []
        replies: list[Message] = []
        closed = Event(self._clock)

        def close(_: object = None) -> None:
            if not closed.triggered:
                self._clock.fire(closed, self.now, answers[-1] if answers else None, CLOSING)

        def collect(answer: Message) -> None:
            answers.append(answer)
            if answer.ok and not answer.hollow:
                replies.append(answer)
            if len(answers) == len(nodes) or len(replies) == quorum:
                close()

        def withdraw(_: Event) -> None:
            for call in calls:
                if call.open:
                    self._close(call)

        calls = [self._call(node, payload, note, collect, reliable, deadline) for node in nodes]
        timer = self._clock.after(deadline, close) if deadline < inf else None
        closed.callbacks.append(withdraw)  # at once, even if this node is down then
        if calls:
            await self._block(closed)
        cancel(timer)
        return self._taken(sorted(replies, key=attrgetter("sender")))

    def reply(self, request: Message, payload: Any = None, *, reliable: bool = False) -> bool:
        """Answers a request. Returns whether its sender was still waiting."""
        if not (message := self._answer(request, payload)):
            return False
        call = message.call
        return self._post(message, self._run.nodes[request.sender]._answered, reliable) and bool(call and call.open)

    def accept(self, request: Message) -> bool:
        """Answers a request by taking its sender's `baton`. Returns False if the sender has moved on."""
        message = self._answer(request, None)
        if not (message and (call := message.call) and call.open) or self._run.gate.withholds(message):
            return False
        self.baton.take(self.id)
        message.sent = self.now
        self._run.nodes[request.sender]._take_answer(call, message)
        return True

    def discard(self, reply: Message) -> None:
        """Counts the work behind a reply as wasted, like that behind a late or refused one."""
        self._run.world.ledger.counts["wasted_flops"] += reply.flops if reply.ok else 0

    @property
    def baton(self) -> Baton:
        return self._run.baton

    async def choose(
        self, count: int | None, *address: int, among: Sequence[int] | None = None, wait: bool = True
    ) -> list[int]:
        """`count` random clients (None: all) of those that can be reached. With `wait`, it waits for a first one."""
        await self._run.checked()
        among = range(self.nodes) if among is None else among
        for attempt in range(_GUESSES if count == 1 and len(among) else 0):  # which spares a look at every client
            if self._run.reaches(self.id, guess := among[int(self.draw(*address, attempt) * len(among))]):
                return [int(guess)]
        while not len(candidates := self._run.reachable(self.id, among)) and wait:
            if (change := self._run.patience(among)) == inf:
                break
            online = self._run.transport.router.online(self.id, change)
            await self.sleep(until=online if online < inf else change)
        if count is not None and count < len(candidates):
            places = self.random(*address).choice(len(candidates), count, False)
            return sorted([int(candidates[at]) for at in places.tolist()])
        return list(map(int, candidates))

    def _call(
        self, to: int, payload: Any, note: Any, sink: Callable[[Message], None], reliable: bool, deadline: float
    ) -> Call:
        message = self._message(to, payload, note)
        message.call = call = Call(to, message.round, sink, deadline == inf)
        self._calls[call] = None
        if self._crashes and (down := self._crashes.down_after(to, self.now)) < inf:
            call.timer = self._clock.call(down, lambda _: self._fail(call))
        self._post(message, self._requested, reliable)
        return call

    def _answer(self, request: Message, payload: Any) -> Message | None:
        """None if this node has been down since the request came, and so has forgotten it."""
        if not (call := request.call):
            raise RunError(f"node {self.id} replied to a message that was no request")
        spent, self._serving = self._flops - call.spent, None
        self._run.world.ledger.counts["wasted_flops"] += spent  # until the answer is taken
        if self._crashes and self._crashes.down_after(self.id, call.held_since) <= self.now:
            return None
        message = self._message(request.sender, payload, None)
        message.round, message.call, message.flops = request.round, call, spent
        message.base = request.payload if isinstance(request.payload, Weights) else None
        return message

    def _requested(self, message: Message, arrived: bool) -> None:
        assert message.call
        if not arrived:
            return self._fail(message.call)
        message.call.held_since = self._clock._now
        self._run.deliver(message, True)

    def _answered(self, message: Message, arrived: bool) -> None:
        call, message.call = message.call, None
        assert call
        if not arrived:
            return self._fail(call)
        if not self._run.gate.idle:
            self._run.gate.admit(message)  # a late reply still gives evidence
        if call.open:
            self._take_answer(call, message)

    def _take_answer(self, call: Call, message: Message) -> None:
        self._run.world.ledger.counts["wasted_flops"] -= message.flops if message.ok else 0
        self._close(call)(message)

    def _fail(self, call: Call) -> None:
        if call.open:
            self._close(call)(Message.notice(call.callee, self.id, call.round, self.now))

    def _close(self, call: Call) -> Any:
        sink, call.sink, call.open = call.sink, None, False
        if call.timer or call.deadline:
            cancel(call.timer)
            cancel(call.deadline)
        del self._calls[call]
        return sink

    # Learning

    @property
    def initial(self) -> Weights:
        """The model that every node starts from."""
        return self._run.initial

    @property
    def shard(self) -> Shard:
        """This node's raw rows."""
        return self._shard(self.round)

    def joined(self, shards: Sequence[Shard]) -> Shard:
        return self._shards.joined(shards)

    async def train(self, model: Weights, round: int | None = None, shard: Shard | None = None) -> Weights:
        """Trains by the protocol's learner, for the time that takes. Without a `round`, jobs are numbered in turn."""
        run, learner, of_round = self._run, self._shards.task.learner, round or self.round
        self._jobs += 1
        shard = shard or self._shard(of_round)
        least = learner.flops(len(shard.rows), len(shard.validation), of_round)
        if not run.batch.learns:
            await self._work(least)
            return Weights()
        key = training_key(run.world, self.id if self.id < self.nodes else 2**31, round or self._jobs)
        trained = run.deferred(Trained(model, learner, shard, key, of_round), least)
        if learner.stops_early:
            run.uncosted.append(run.keep(trained))
        await self._work(least)
        if learner.stops_early:  # by now the jobs that started meanwhile can be stacked with this one
            await run.force(trained)
            await self._work(max(0.0, trained.flops - least))
        if not self._attacks:
            run.last_honest = trained
        return trained

    async def train_own(self, x: torch.Tensor, round: int) -> torch.Tensor:
        """The result is not needed until the work is over, so it is stacked with the jobs that start meanwhile."""
        if not self._computes:
            return await super().train_own(x, round)
        run, task, key = self._run, self._shards.task, training_key(self._run.world, self.id, round)
        start = Weights(task.repaired(x[0]))
        trained = run.keep(Trained(start, task.learner, self._shard(round), key, round))
        await self._work(self.data.flops.item())
        await run.force(trained)
        return trained.value[None].clone()  # a view would keep the whole stack

    async def aggregate(
        self,
        model: Weights,
        messages: Sequence[Message],
        aggregator: Aggregator,
        *,
        weights: Sequence[float] | None = None,
        scales: Sequence[float] | None = None,
        with_own: bool = False,
        whole: bool = False,
    ) -> Weights:
        """`model` plus the aggregate of the messages' updates, each times its scale. Non-finite ones are dropped.

        An update is a payload less the weights that its sender started from. For messages that are no replies, and with
        `whole`, it is the payload less `model`. `with_own` counts `model` itself as one more input.
        """
        run, round, ones = self._run, self.round, [1.0] * len(messages)
        updates: list[Update] = []
        senders, staleness = [], 0
        weights, scales = ones if weights is None else weights, ones if scales is None else scales
        for message, weight, scale in zip(messages, weights, scales, strict=True):
            if message.ok and weight > 0:
                if not isinstance(message.payload, Weights):
                    raise RunError(f"node {self.id} aggregated a message from node {message.sender} with no weights")
                updates.append((message.payload, model if whole else message.base or model, weight, scale))
                senders.append(message.sender)
                staleness += round - message.round if round > message.round else 0
        if not updates:
            return model
        run.stale(staleness, len(updates))
        if with_own:
            updates.append((model, model, 1.0, 1.0))
        task, key = self._shards.task, 0 if (linear := aggregator.linear) else self._aggregation_key()
        await self._work(float(aggregator.flops(len(updates), task.size)))
        if not run.batch.learns:
            return Weights()
        kind = Averaged if linear else Merged
        return run.deferred(kind(model, updates, aggregator, key, task, partial(run.reject, senders)))

    async def value(self, weights: Weights) -> torch.Tensor:
        """A copy of the weights as a flat tensor. Asking often keeps training from being stacked."""
        if not self._run.batch.learns:
            raise RunError("this protocol reads weights, so it cannot run with --timing-only")
        await self._run.force(weights)
        self._batch.journal.abandon()
        return weights.value.clone()

    async def validate(self, model: Weights) -> float:
        """The loss on the validation rows of all honest nodes, which like evaluation is free."""
        await self._run.force(model)
        evaluator = self._run.progress.recorder.evaluators[0]
        return self._batch.journal.noted(lambda: evaluator.validation_loss(model.value))

    def publish(self, round: int, model: Weights) -> None:
        """Makes `model` the common one, which is evaluated, and ends `round` for everyone unless it has ended."""
        self._run.progress.publish(round, self._run.last_honest if self._attacks else model)

    def baseline(self, name: str, fit: Callable[[np.ndarray, np.ndarray], Callable[[np.ndarray], np.ndarray]]) -> None:
        """Evaluates another kind of model beside this node's, for free. `fit(x, y)` gives a map to probabilities."""
        if self._computes and not self._attacks:
            self._run.progress.recorder.evaluators[0].baseline(name, self.id, fit)

    def _shard(self, round: int) -> Shard:
        """Only an attacker's rows can differ from round to round."""
        if self._attacks or not self._own_shard:
            self._own_shard = self._shards.of(self.id, round)
        return self._own_shard

    @property
    def _shards(self) -> Shards:
        if not (shards := self._run.world.shards):
            raise RunError("training needs a finite data set, and a protocol that learns")
        return shards
