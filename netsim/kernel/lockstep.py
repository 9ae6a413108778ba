"""The lockstep engine: an aligned protocol's own text, run over arrays of nodes that each keep their own clock."""

import types
from collections.abc import Callable, Coroutine, Generator
from functools import cached_property
from math import inf
from typing import Any, NamedTuple, cast

import numpy as np
lazy import torch

from netsim.core.errors import RunError
from netsim.core.gathered import Gathered
from netsim.core.spread import Floats, Ids
from netsim.kernel.batch import Batch
from netsim.kernel.channel import Channel, Late, Passage
from netsim.kernel.closing import closing_time, named, stall, transfer_time
from netsim.kernel.peer import Inbox, Peer
from netsim.kernel.recorder import Recorder
from netsim.kernel.wire import Blob
from netsim.learning.device import upload


class _Offer(NamedTuple):
    model: Any
    per_edge: Any
    size: float
    quorum: int | None
    deadline: float


@types.coroutine
def _meet(offer: _Offer) -> Generator[_Offer, Inbox, Inbox]:
    return (yield offer)


class Cohort(Peer):
    """Nodes of one role and of similar degree, from all repetitions. `places` number them across repetitions."""

    def __init__(self, engine: Lockstep, places: Ids) -> None:
        batch = engine.batch
        super().__init__(batch, batch.worlds, *np.divmod(places, engine.size))
        self._engine, self.places = engine, places
        self._speed = np.concatenate([world.network.speed for world in batch.worlds])[places]
        self.now = np.array([world.start for world in batch.worlds])[self._member]
        self.spent = {name: np.zeros(len(places)) for name in ("compute_s", "transfer_s", "flops")}
        self.slots, self.computes, self.attacks = self._slots, self._computes, self._attacks
        self.channel = Channel(self.slots.pairs, self.slots.links, None if self.slots.valid.all() else self.slots.valid)
        self.senders = self._member[:, None] * engine.size + self.slots.pairs.src
        self.first_slots = np.arange(len(places)) * self.senders.shape[1]
        self.reported: dict[int, Any] = {}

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
        return await _meet(_Offer(model, per_edge, self._size(model, per_edge), quorum, deadline))

    async def compute[State](self, update: Callable[..., State], state: State, *arguments: Any, flops: Any) -> State:
        duration = flops / self._speed
        self.spent["flops"] += flops
        self.spent["compute_s"] += duration
        self.now = self.now + duration
        return update(state, *arguments) if self.computes else state

    async def sleep(self, seconds: Any = 0.0, *, until: Any = 0.0) -> None:
        end = np.maximum(self.now + seconds, until)
        if (end > self.now).any():
            self.spent["transfer_s"] += transfer_time(self.now, end, self._engine.free[self.places], 0.0, 0.0)
            self.now = end

    def report(self, round: int, model: Any = None) -> None:
        self.reported[round] = (self.now, model)
        self._engine.reported(round)


class Lockstep:
    """Runs all repetitions of a batch at once."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.size = batch, batch.worlds[0].network.size
        self._count = len(batch.worlds)
        self.recorder = Recorder(batch, batch.worlds)
        self.free = np.zeros(self._count * self.size)  # when each node's messages have left it
        self.cohorts = [Cohort(self, places) for places in self._divided()]
        self._honest = [cohort for cohort in self.cohorts if not cohort.attacks]
        self._computing = [cohort for cohort in self.cohorts if cohort.computes]
        for cohort in self._honest if batch.task else ():
            cohort.data.losses = self.recorder.losses
        self._round = 0
        self._bytes = np.array([world.ledger.nodes["bytes_sent"].sum() for world in batch.worlds])
        self._late = Late(batch.worlds)
        networks = [world.network for world in batch.worlds]
        self._degrees = np.concatenate([np.bincount(each.src, minlength=self.size) for each in networks])
        self._slowest = np.full(len(self.free), inf)
        for cohort in self.cohorts:
            valid = cohort.slots.valid
            np.minimum.at(
                self._slowest, cohort.senders[valid], np.broadcast_to(cohort.channel.bandwidth, valid.shape)[valid]
            )

    def run(self) -> Recorder:
        protocol = self.batch.experiment.protocol
        lives = [protocol.run(cast(Any, cohort)) for cohort in self.cohorts]
        inboxes: list[Any] = [None] * len(lives)
        while any(offers := [_advance(life, inbox) for life, inbox in zip(lives, inboxes, strict=True)]):
            if not all(offers):
                raise RunError(f"protocol {protocol.kind!r} is not aligned: its nodes make unequally many exchanges")
            inboxes = self._exchange(cast(list[_Offer], offers))
        self._settle()
        return self.recorder

    def reported(self, round: int) -> None:
        if all(round in cohort.reported for cohort in self.cohorts):
            reports = {cohort: cohort.reported.pop(round) for cohort in self.cohorts}
            models = [reports[cohort][1] for cohort in self._honest]
            table = self._table(self._honest, models) if self.batch.learns and models[0] is not None else None
            clocks = self._joined([clock for clock, _ in reports.values()])
            self.recorder.completed(round, clocks.reshape(self._count, -1).max(1), self._bytes.copy(), table)
            self.recorder.score()

    def _divided(self) -> list[Ids]:
        """Attackers apart from honest nodes, and by degree where padding all to the highest would waste much."""
        attackers = np.concatenate([world.network.attackers for world in self.batch.worlds])
        degrees = np.concatenate([np.diff(world.network.first_in) for world in self.batch.worlds]).clip(1)
        classes = np.ceil(np.log2(degrees)) if degrees.max() > 2.5 * degrees.mean() else 0
        labels = 2 * classes + attackers
        return [np.flatnonzero(labels == label) for label in np.unique(labels)]

    def _joined(self, parts: list[Floats]) -> Floats:
        """One value a node, from each cohort's."""
        whole = np.empty(len(self.free))
        for cohort, part in zip(self.cohorts, parts, strict=True):
            whole[cohort.places] = part
        return whole

    def _exchange(self, offers: list[_Offer]) -> list[Inbox]:
        self._round += 1
        size = offers[0].size
        for cohort in self.cohorts:
            start = np.maximum(cohort.now, self.free[cohort.places])
            cohort.spent["transfer_s"] += start - cohort.now
            cohort.now = start
        starts = self._joined([cohort.now for cohort in self.cohorts])
        passages = [self._transmit(cohort, starts, size) for cohort in self.cohorts]
        self._account(starts, size, passages)
        values = self._values(offers) if self._computing and not isinstance(offers[0].model, Blob) else None
        inboxes = [self._receive(*each, starts, values) for each in zip(self.cohorts, offers, passages, strict=True)]
        if any(np.isinf(cohort.now).any() for cohort in self.cohorts):
            raise self._stall(starts, passages)
        for inbox, cohort in zip(inboxes, self.cohorts, strict=True):
            inbox.degrees = lambda cohort=cohort: self._degrees_seen(cohort, passages)  # type: ignore[misc]
        return inboxes

    def _transmit(self, cohort: Cohort, starts: Floats, size: float) -> Passage:
        return cohort.channel.transmit(starts.take(cohort.senders), size, self._round)

    def _account(self, starts: Floats, size: float, passages: list[Passage]) -> None:
        """Notes when each sender is free again, and the bytes of the round."""
        if all(cohort.channel.lossless for cohort in self.cohorts):
            self.free = starts + size / self._slowest
            self._bytes += size * self._degrees.reshape(self._count, -1).sum(1)
            return
        self.free = starts.copy()
        for cohort, passage in zip(self.cohorts, passages, strict=True):
            shape = cohort.senders.shape
            np.maximum.at(self.free, cohort.senders.ravel(), np.broadcast_to(passage.left, shape).ravel())
            self._bytes += np.bincount(cohort._member, np.broadcast_to(passage.bytes, shape).sum(1), self._count)

    def _receive(self, cohort: Cohort, offer: _Offer, passage: Passage, starts: Floats, values: Any) -> Inbox:
        slots, start, round, arrival, answer = cohort.slots, cohort.now, self._round, passage.arrival, passage.answer
        if cohort.channel.fails:
            answer = np.minimum(answer, cohort.channel.cut(start[:, None], start[:, None], round))
        usable = slots.usable(round)
        inbox, arrived, timely = Inbox(), None, arrival
        if passage.sent is None and offer.quorum is None and offer.deadline == inf:
            last = arrival.argmax(1) + cohort.first_slots
            inbox.count, close = arrival.shape[1], np.maximum(start, arrival.take(last))
        else:
            close = closing_time(start, arrival, answer, usable, offer.quorum, offer.deadline)
            arrived = arrival <= np.minimum(close, np.finfo(float).max)[:, None]
            inbox.count, timely = np.count_nonzero(arrived, 1), np.where(arrived, arrival, 0.0)
            last = timely.argmax(1) + cohort.first_slots
            self._keep_late(cohort, passage, close, offer.size)
            if not inbox.count.all():
                slots.count("unheard_rounds", inbox.count == 0)
        cohort.now = close
        if np.isinf(close).any():
            return inbox
        sent, free = starts[cohort.senders.take(last)], self.free[cohort.places]
        cohort.spent["transfer_s"] += transfer_time(start, close, free, sent, timely.take(last))
        slots.observe(round, arrived, lambda: starts[cohort.senders])
        if values and cohort.computes:
            table, per_edge = values
            blocks, index, reverse = self._sources[cohort]
            models = Gathered(table if blocks > 1 else table.flatten(0, 1)[None], index)
            per_edge = None if per_edge is None else per_edge.take(reverse)
            slots.open(inbox, round, offer.model, models, per_edge, arrived, usable)
        return inbox

    def _values(self, offers: list[_Offer]) -> tuple[torch.Tensor, torch.Tensor | None]:
        made = [offer for offer, cohort in zip(offers, self.cohorts, strict=True) if cohort.computes]
        table = self._table(self._computing, [offer.model for offer in made])
        if made[0].per_edge is None:
            return table, None
        return table, torch.cat([*(offer.per_edge.flatten() for offer in made), table.new_zeros(1)])

    def _table(self, cohorts: list[Cohort], models: list[torch.Tensor]) -> torch.Tensor:
        """A copy of the cohorts' models as `[repetition, node, value]`."""
        table = torch.cat(models)
        if len(cohorts) > 1:
            table = table[upload(np.argsort(np.concatenate([cohort.places for cohort in cohorts])), table.device)]
        return table.view(self._count, -1, table.shape[1])

    @cached_property
    def _sources(self) -> dict[Cohort, tuple[int, torch.Tensor, torch.Tensor]]:
        """For each cohort: its blocks, each slot's row in the table of models, and its place in the per-edge values."""
        places = np.sort(np.concatenate([cohort.places for cohort in self._computing]))
        rows = len(places) // self._count
        row_of = np.arange(len(self.free)) // self.size * rows  # a node that computes nothing borrows any row
        row_of[places] = np.arange(len(places))
        first_slot, taken = np.full(len(self.free), -1), 0
        for cohort in self._computing:
            first_slot[cohort.places] = taken + cohort.first_slots
            taken += cohort.senders.size
        sources = {}
        for cohort in self._computing:
            pairs, even = cohort.slots.pairs, np.ptp(np.bincount(cohort._member, minlength=self._count)) == 0
            back = pairs.by_world(lambda world, dst, src: world.network.slot_of(dst, src), pairs.dst, pairs.src)
            reverse = np.where(
                (back >= 0) & (first_slot[cohort.senders] >= 0), first_slot[cohort.senders] + back, taken
            )
            index = row_of[cohort.senders] % rows if even else row_of[cohort.senders]
            sources[cohort] = (
                self._count if even else 1,
                upload(index, self.batch.device),
                upload(reverse, self.batch.device),
            )
        return sources

    def _degrees_seen(self, cohort: Cohort, passages: list[Passage]) -> tuple[torch.Tensor, torch.Tensor]:
        degrees = self._degrees
        if any(passage.sent is not None for passage in passages):
            pairs = zip(self.cohorts, passages, strict=True)
            sent = [each.senders[each.slots.valid if passage.sent is None else passage.sent] for each, passage in pairs]
            degrees = np.bincount(np.concatenate(sent), minlength=len(degrees))
        return upload(degrees[cohort.places, None], self.batch.device), upload(
            degrees[cohort.senders], self.batch.device
        )

    def _keep_late(self, cohort: Cohort, passage: Passage, close: Floats, size: float) -> None:
        reached = np.zeros(self._count)
        np.maximum.at(reached, cohort._member, close)
        if len(places := np.flatnonzero(passage.ends > reached[cohort._member, None])):
            member, links = cohort._member[places // passage.ends.shape[1]], cohort.slots.links.take(places)
            ends, lost = passage.ends.take(places), passage.arrival.take(places) == inf
            self._late.add(reached, member, links, ends, lost, np.full(len(places), float(size)))

    def _stall(self, starts: Floats, passages: list[Passage]) -> RunError:
        stuck = np.flatnonzero(np.isinf(self._joined([cohort.now for cohort in self.cohorts])))
        world = int(stuck[0]) // self.size
        waits = {}
        for cohort, passage in zip(self.cohorts, passages, strict=True):
            for row in np.flatnonzero(np.isinf(cohort.now) & (cohort._member == world)):
                missing = cohort.slots.pairs.src[row][passage.answer[row] == inf].tolist()
                waits[int(cohort._ids[row])] = f"in round {self._round} for {named(missing)}"
        time = starts.reshape(self._count, -1)[world].max()
        return stall(self.batch.worlds[world].network.repetition, time, dict(sorted(waits.items())), None)

    def _settle(self) -> None:
        columns = {name: [cohort.spent[name] for cohort in self.cohorts] for name in self.cohorts[0].spent}
        for name, parts in (columns | {"clock_s": [cohort.now for cohort in self.cohorts]}).items():
            for world, values in zip(self.batch.worlds, self._joined(parts).reshape(self._count, -1), strict=True):
                world.ledger.nodes[name] += values
        for cohort in self.cohorts:
            cohort.channel.settle()
            cohort.slots.settle()
            del cohort._engine  # a cycle would keep every array until the collector's next full pass
        ends = np.array([world.ledger.nodes["clock_s"].max() for world in self.batch.worlds])
        self._late.settle(ends)
        self.recorder.ended(ends)


def _advance(life: Coroutine[Any, Any, None], inbox: Inbox | None) -> _Offer | None:
    try:
        return life.send(inbox)
    except StopIteration:
        return None
