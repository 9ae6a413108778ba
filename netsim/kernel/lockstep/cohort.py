"""The `Peer` that stands for many nodes."""

import types
from collections.abc import Callable, Generator
from math import inf
from typing import Any, NamedTuple

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.errors import RunError
from netsim.kernel.batch import Batch
from netsim.kernel.closing import closing_time, named
from netsim.kernel.lockstep.clocks import Clocks
from netsim.kernel.lockstep.links import Links, Sent
from netsim.kernel.peer import Inbox, Peer
from netsim.kernel.wire import Blob


class Offer(NamedTuple):
    """What a cohort brings to an exchange."""

    model: Any
    per_edge: Any
    size: float
    quorum: int | None
    deadline: float


@types.coroutine
def _meet(offer: Offer | None) -> Generator[Offer | None, Inbox, Inbox]:
    return (yield offer)


class Cohort(Peer):
    """Nodes of one role and of similar degree, from all repetitions."""

    on_report: Callable[[int], None]

    def __init__(self, batch: Batch, places: Ids, clocks: Clocks, links: Links) -> None:
        size = batch.worlds[0].network.size
        super().__init__(batch, batch.worlds, *np.divmod(places, size))
        self.places, self.member, self.clocks = places, self._member, clocks
        self.slots, self.computes, self.attacks = self._slots, self._computes, self._attacks
        self.senders = self.member[:, None] * size + self.slots.pairs.src
        self.first_slots = np.arange(len(places)) * self.senders.shape[1]
        self.reported: dict[int, Any] = {}  # the models of the rounds that other cohorts have yet to end
        self.stuck: dict[int, str] = {}  # by place, what a node waits for in vain
        self._padded, self._regular = not self.slots.valid.all(), links.regular
        self._links = np.where(self.slots.valid, links.first[self.member, None] + self.slots.links, -1)

    async def exchange(
        self,
        model: torch.Tensor | Blob,
        per_edge: torch.Tensor | None = None,
        *,
        quorum: int | None = None,
        deadline: float = inf,
        staleness: int = 0,
    ) -> Inbox:
        if staleness:
            raise RunError("a protocol that exchanges with staleness must not call itself aligned")
        return await _meet(Offer(model, per_edge, self._size(model, per_edge), quorum, deadline))

    async def compute[State](self, update: Callable[..., State], state: State, *arguments: Any, flops: Any) -> State:
        await self._after_reports()
        flops = np.asarray(flops, float)
        if not (possible := (flops >= 0) & (flops < inf)).all():
            raise RunError(f"a node cannot work for {flops[~possible][0]} FLOPs")
        self.clocks.work(flops)
        if not self.computes:
            return state
        self.data.live = self.clocks.live
        return update(state, *arguments)

    async def sleep(self, seconds: Any = 0.0, *, until: Any = 0.0) -> None:
        await self._after_reports()
        self.clocks.sleep(np.maximum(self.clocks.now + seconds, until))

    def report(self, round: int, model: Any = None) -> None:
        self._end_round(round)
        self.reported[round] = model
        self.on_report(round)
        if round in self.reported and not self.attacks and hasattr(model, "clone"):  # the protocol may change it
            self.reported[round] = model.clone()

    def wait(self, round: int, offer: Offer, sent: Sent, usable: Mask | None) -> Mask | None:
        """Takes the clocks to the close of an exchange. Returns the slots that arrived by then, or None for all."""
        clocks, arrived = self.clocks, None
        arrival = self._by_slot(sent.passage.arrival, inf)
        if sent.passage.sent is None and offer.quorum is None and offer.deadline == inf and not self._padded:
            last = arrival.argmax(1) + self.first_slots
            close = np.maximum(clocks.now, arrival.take(last))
        else:
            answer = self._by_slot(sent.answer, -inf)
            close = closing_time(clocks.now, arrival, answer, usable, offer.quorum, offer.deadline)
            for row in np.flatnonzero((close == inf) & clocks.may_stall()):
                missing = self.slots.pairs.src[row][answer[row] == inf].tolist()
                self.stuck[int(self.places[row])] = f"in round {round} for {named(missing)}"
            arrived = arrival <= np.minimum(close, np.finfo(float).max)[:, None]
            arrival = np.where(arrived, arrival, 0.0)
            last = arrival.argmax(1) + self.first_slots
        clocks.close(round, close, sent.starts.take(self.senders.take(last)), arrival.take(last))
        if clocks.live.all():
            return arrived
        return clocks.live[:, None] & (self.slots.valid if arrived is None else arrived)

    def reject(self, slots: Mask) -> None:
        self.slots.count("messages_rejected", slots & self.clocks.live[:, None])

    def _by_slot(self, by_link: Floats, padding: float) -> Floats:
        if self._regular and not self._padded:  # whole rows are several times as quick to copy
            return by_link.reshape(-1, self._links.shape[1]).take(self.places, 0)
        return (np.append(by_link, padding) if self._padded else by_link).take(self._links)

    async def _after_reports(self) -> None:
        """The other cohorts end the round first, since its evaluation may end the run."""
        if self.reported:
            await _meet(None)
