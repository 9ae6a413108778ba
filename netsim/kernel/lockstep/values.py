"""Hands the values that cohorts offer to those that receive them, without a copy for each link."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
lazy import torch

from netsim.core.gathered import Gathered
from netsim.kernel.batch import Batch
from netsim.kernel.lockstep.cohort import Cohort, Offer
from netsim.kernel.wire import Blob
from netsim.learning.device import upload


def stacked(cohorts: Sequence[Cohort], models: list[torch.Tensor], worlds: int) -> torch.Tensor:
    """A copy of the cohorts' models as `[world, node, value]`."""
    table = torch.cat(models)
    if len(cohorts) > 1:
        table = table[upload(np.argsort(np.concatenate([cohort.places for cohort in cohorts])), table.device)]
    return table.view(worlds, -1, table.shape[1])


class Values:
    def __init__(self, batch: Batch, cohorts: Sequence[Cohort]) -> None:
        self._device, self._worlds, self._size = batch.device, len(batch.worlds), batch.worlds[0].network.size
        self._cohorts = [cohort for cohort in cohorts if cohort.computes]

    def received(self, offers: dict[Cohort, Offer]) -> dict[Cohort, tuple[Gathered, torch.Tensor | None]]:
        """For each cohort that computes, its senders' models and per-edge values."""
        made = [offers[cohort] for cohort in self._cohorts]
        if not made or isinstance(made[0].model, Blob):
            return {}
        table, per_edge = stacked(self._cohorts, [offer.model for offer in made], self._worlds), None
        if made[0].per_edge is not None:
            per_edge = torch.cat([*(offer.per_edge.flatten() for offer in made), table.new_zeros(1)])
        return {
            cohort: (
                Gathered(table if by_world else table.flatten(0, 1)[None], rows),
                None if per_edge is None else per_edge.index_select(0, reverse.flatten()).view_as(reverse),
            )
            for cohort, (by_world, rows, reverse) in self._sources.items()
        }

    @cached_property
    def _sources(self) -> dict[Cohort, tuple[bool, torch.Tensor, torch.Tensor]]:
        """Whether each world is a block of the table; each slot's row in it; and its place in the per-edge values."""
        places, total = np.sort(np.concatenate([cohort.places for cohort in self._cohorts])), self._worlds * self._size
        each = len(places) // self._worlds
        row_of = np.arange(total) // self._size * each  # a node that computes nothing borrows any row
        row_of[places] = np.arange(len(places))
        first_slot, taken = np.full(total, -1), 0
        for cohort in self._cohorts:
            first_slot[cohort.places] = taken + cohort.first_slots
            taken += cohort.senders.size
        sources = {}
        for cohort in self._cohorts:
            pairs, even = cohort.slots.pairs, not np.ptp(np.bincount(cohort.member, minlength=self._worlds))
            back = pairs.by_world(lambda world, dst, src: world.network.slot_of(dst, src), pairs.dst, pairs.src)
            firsts, rows = first_slot[cohort.senders], row_of[cohort.senders]
            reverse = np.where((back >= 0) & (firsts >= 0), firsts + back, taken)
            sources[cohort] = (even, upload(rows % each if even else rows, self._device), upload(reverse, self._device))
        return sources
