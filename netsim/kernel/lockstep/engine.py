"""Runs the cohorts by turns, and their exchanges together."""

from collections.abc import Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Ids
from netsim.core.errors import RunError
from netsim.kernel.batch import Batch
from netsim.kernel.closing import stall
from netsim.kernel.lockstep.clocks import Clocks
from netsim.kernel.lockstep.cohort import Cohort, Offer
from netsim.kernel.lockstep.limits import Budget, Limits, Stuck
from netsim.kernel.lockstep.links import Links, Sent
from netsim.kernel.lockstep.tally import Tally
from netsim.kernel.lockstep.values import Values, stacked
from netsim.kernel.peer import Inbox
from netsim.kernel.recorder import Recorder
from netsim.kernel.world import World
from netsim.learning.device import upload


class Lockstep:
    """Runs all repetitions of a batch at once."""

    def __init__(self, batch: Batch, limits: Limits | None = None) -> None:
        self._batch, self._worlds, self._size = batch, batch.worlds, batch.worlds[0].network.size
        self._limits = limits = limits or Limits(batch.worlds)
        self._links = Links(batch.worlds, limits)
        self._cohorts = [
            Cohort(batch, places, Clocks(batch.worlds, places, limits), self._links)
            for places in _divided(batch.worlds)
        ]
        self._honest = [cohort for cohort in self._cohorts if not cohort.attacks]
        self._values = Values(batch, self._cohorts)
        self._tally = Tally(batch, limits, partial(_initial, self._honest, len(batch.worlds)))
        for cohort in self._honest if batch.task else ():
            cohort.data.losses = self._tally.recorder.losses
        self._round, self._last_sent = 0, self._all("now")
        self._rehearses = False
        self._budget: Budget | None = None

    def run(self) -> Recorder:
        self._live()
        self._check_stalls()
        return self._settle()

    def rehearse(self) -> Limits:
        """Runs only to find where the bytes of `[stop]` run out, and where its accuracy is met on a time grid."""
        self._rehearses = True
        if self._batch.experiment.stop.bytes is not None:
            self._budget = Budget(self._worlds, self._limits)
        self._live()
        self._tally.settle(self._ends())
        self._lower_limits()
        if self._budget:
            self._budget.review(self._limits.time)
        self._limits.reached[:] = False
        return self._limits

    def _live(self) -> None:
        protocol = self._batch.experiment.protocol
        lives = [protocol.run(cast(Any, cohort)) for cohort in self._cohorts]
        for cohort in self._cohorts:
            cohort.on_report = self._reported
        try:
            offers = _offers(lives, [None] * len(lives))
            while any(offers) and any(cohort.clocks.live.any() for cohort in self._cohorts):
                if not all(offers):
                    kind = protocol.kind
                    raise RunError(f"protocol {kind!r} is not aligned: its nodes make unequally many exchanges")
                offers = _offers(lives, self._exchange(dict(zip(self._cohorts, offers, strict=True))))
        finally:
            for life, cohort in zip(lives, self._cohorts, strict=True):
                life.close()
                del cohort.on_report  # a cycle would keep every array until the collector's next full pass

    def _reported(self, round: int) -> None:
        if all(round in cohort.reported for cohort in self._cohorts):
            reports = {cohort: cohort.reported.pop(round) for cohort in self._cohorts}
            models, table = [reports[cohort] for cohort in self._honest], None
            if self._batch.learns and models[0] is not None:
                table = stacked(self._honest, models, len(self._worlds))
            self._tally.report(round, self._all("now"), self._all("live"), self._all("dead"), table)
            self._lower_limits()

    def _lower_limits(self) -> None:
        if self._rehearses and self._tally.grid:
            self._limits.lower(self._tally.grid.at_target, sending=True)

    def _exchange(self, offers: dict[Cohort, Offer]) -> list[Inbox]:
        self._round += 1
        size = offers[self._cohorts[0]].size
        sent, values = self._send(size), self._values.received(offers)
        inboxes = [self._receive(cohort, offer, sent, values.get(cohort)) for cohort, offer in offers.items()]
        if not self._batch.experiment.stop.applies:
            self._check_stalls()
        if not all(isinstance(inbox.count, int) for inbox in inboxes):  # one count for all means that all arrived
            self._links.keep_late(sent.passage, size, self._all("now").max(1))
        return inboxes

    def _send(self, size: float) -> Sent:
        for cohort in self._cohorts:
            cohort.clocks.sleep(cohort.clocks.free)
        sent = self._links.send(self._round, self._all("now"), self._all("live"), size)
        for cohort in self._cohorts:
            cohort.clocks.free = sent.free[cohort.places]
        self._last_sent = sent.starts
        self._tally.sent(sent.starts, sent.bytes)
        if self._budget:
            self._budget.charge(self._round, sent.starts, sent.bytes)
        return sent

    def _receive(self, cohort: Cohort, offer: Offer, sent: Sent, values: Any) -> Inbox:
        inbox, slots, round = Inbox(), cohort.slots, self._round
        usable = slots.usable(round)
        arrived = cohort.wait(round, offer, sent, usable)
        inbox.count = cohort.senders.shape[1] if arrived is None else np.count_nonzero(arrived, 1)
        if arrived is not None and not inbox.count.all():
            slots.count("unheard_rounds", cohort.clocks.live & (inbox.count == 0))
        slots.observe(round, arrived, lambda: sent.starts.take(cohort.senders))
        if values:
            slots.open(inbox, round, offer.model, values[0], values[1], arrived, usable)
            inbox.degrees, inbox.reject = partial(self._degrees, cohort, sent), cohort.reject
        cohort.clocks.recover()
        return inbox

    def _degrees(self, cohort: Cohort, sent: Sent) -> tuple[torch.Tensor, torch.Tensor]:
        degrees, device = self._links.degrees(sent.passage), self._batch.device
        return upload(degrees[cohort.places, None], device), upload(degrees[cohort.senders], device)

    def _check_stalls(self) -> None:
        waits = {**cohort.stuck for cohort in self._cohorts}
        if stuck := [place for place in sorted(waits) if not self._limits.reached[place // self._size]]:
            if self._batch.experiment.crashes or self._batch.experiment.stop.applies:
                raise Stuck
            world = stuck[0] // self._size
            own = {place % self._size: waits[place] for place in stuck if place // self._size == world}
            raise stall(self._worlds[world].network.repetition, self._last_sent[world].max(), own, None)

    def _ends(self) -> Floats:
        return np.where(self._limits.reached, self._limits.time, self._all("now").max(1))

    def _settle(self) -> Recorder:
        now, ends = self._all("now"), self._ends()
        columns = {name: self._all(name) for name in ("compute_s", "transfer_s", "flops")}
        columns["clock_s"] = np.where(self._all("live"), now, ends[:, None])
        for at, (world, dead) in enumerate(zip(self._worlds, self._all("dead"), strict=True)):
            world.ledger.counts["all_down"] = dead.all()
            world.ledger.timed(**{name: values[at] for name, values in columns.items()})
        for cohort in self._cohorts:
            cohort.slots.settle()
        self._links.settle(ends)
        return self._tally.settle(ends)

    def _all(self, name: str) -> Any:
        """`[world, node]`, from an attribute of each cohort's clocks."""
        parts = [getattr(cohort.clocks, name) for cohort in self._cohorts]
        whole = parts[0]
        if len(parts) > 1:
            whole = np.empty(len(self._worlds) * self._size, whole.dtype)
            for cohort, part in zip(self._cohorts, parts, strict=True):
                whole[cohort.places] = part
        return whole.reshape(-1, self._size)


def _divided(worlds: Sequence[World]) -> list[Ids]:
    """Attackers apart from honest nodes, and by degree where padding all to the highest would waste much."""
    attackers = np.concatenate([world.network.attackers for world in worlds])
    degrees = np.concatenate([np.diff(world.network.first_in) for world in worlds]).clip(1)
    classes = np.ceil(np.log2(degrees)) if degrees.max() > 2.5 * degrees.mean() else 0
    labels = 2 * classes + attackers
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _initial(cohorts: Sequence[Cohort], worlds: int) -> torch.Tensor:
    return stacked(cohorts, [cohort.data.start() for cohort in cohorts], worlds)


def _offers(lives: list[Coroutine[Any, Any, None]], inboxes: list[Any]) -> list[Any]:
    """Runs each cohort up to its next exchange, or to its end, where it offers None. One that pauses goes last."""
    offers: list[Offer | None] = [None] * len(lives)
    turns = list(enumerate(inboxes))
    for at, inbox in turns:
        with suppress(StopIteration):
            if (offer := lives[at].send(inbox)) is None:
                turns.append((at, None))
            offers[at] = offer
    return offers
