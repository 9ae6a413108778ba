"""The receiving end of an exchange, for both engines: whom a node trusts, and what it finds in its inbox."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from netsim.byzantine.attack import Scene
from netsim.core import draws
from netsim.core.arrays import Floats, Ids, Mask
from netsim.core.gathered import Gathered
from netsim.core.tensor import Tensor
from netsim.kernel.tasks import LocalData
from netsim.kernel.world import Pairs, World
from netsim.learning.device import upload
lazy from netsim.kernel.batch import Batch
lazy from netsim.kernel.peer import Inbox

_LARGEST = float(np.finfo(np.float32).max)
_NO_YES = np.array([[False], [True]])


class Slots:
    """The in-links of some nodes, padded to one width, with the trust that their receivers keep."""

    def __init__(self, batch: Batch, worlds: Sequence[World], member: Ids, ids: Ids, filters: bool) -> None:
        self._batch, self._attack, self._trust = batch, batch.experiment.attack, batch.experiment.trust
        self._filters = filters
        nodes = Pairs(worlds, ids, ids, member)
        first, last = nodes.by_world(lambda world, ids: world.network.first_in[ids[:, None] + [0, 1]], ids).T
        links = first[:, None] + np.arange(max(1, (last - first).max()))
        self.valid: Mask = links < last[:, None]
        self.links: Ids = np.where(self.valid, links, -1)
        senders = nodes.by_world(
            lambda world, links: world.network.src[links] if len(world.network.src) else 0 * links, self.links
        )
        self.pairs = Pairs(worlds, ids[:, None], np.where(self.valid, senders, ids[:, None]), member)
        self.beta = np.zeros(links.shape)
        if filters and any(world.probed for world in worlds):
            heard = zip(member.tolist(), ids.tolist(), self.pairs.src.tolist(), strict=True)
            self.beta[:] = [[worlds[at].probed.get((dst, src), 0.0) for src in row] for at, dst, row in heard]
        self._member = member
        self._decoded: Tensor | None = None

    def usable(self, round: int) -> Mask | None:
        """Whose message of this round would be taken, by the evidence before it. None stands for everyone's."""
        if not self._filters:
            return None
        usable = self._trust.trusts(self.beta) if self._trust else None
        if self._attack and self._attack.malformed:
            usable = ~self.pairs.attacking(round) & (True if usable is None else usable)
        return usable

    def observe(self, round: int, arrived: Mask | None, sent_at: Callable[[], Floats], age: int = 0) -> None:
        """Counts the verdicts on the messages that arrived (None: all), then learns from them.

        The receivers are `age` rounds further than the `round` of these messages.
        """
        if not self._filters:
            return
        if self._attack and self._attack.malformed:
            self.count("messages_rejected", self.pairs.attacking(round) & (True if arrived is None else arrived))
        if trust := self._trust:
            worlds, first_slots, senders = self._tallied
            trusted = trust.trusts(self.beta).ravel()
            kinds = (senders if arrived is None else senders & arrived.ravel()) & (trusted == _NO_YES)
            verdicts = self._batch.verdicts[min(round + age, len(self._batch.verdicts) - 1)]
            verdicts[worlds] += np.add.reduceat(kinds, first_slots, 2, np.int32).transpose(2, 0, 1)
            if trust.rule.weighs_evidence:
                beta = trust.observed(self.beta, self.pairs.signal(sent_at() if trust.needs_radio else 0, round, round))
                self.beta = beta if arrived is None else np.where(arrived, beta, self.beta)

    def open(
        self,
        inbox: Inbox,
        round: int,
        own: Tensor,
        models: Gathered,
        per_edge: Tensor | None,
        arrived: Mask | None,
        usable: Mask | None,
    ) -> None:
        """Fills the inbox with what the senders sent, as attack, compression and checks leave it."""
        device, attack = own.device, self._attack
        heard = self.valid if arrived is None else arrived
        taken = heard if usable is None else heard & usable
        models, per_edge, sound = _cleaned(models, per_edge)
        forges = attack and self._filters and not (attack.malformed or attack.silent or attack.flips_labels)
        if attack and forges and (hostile := self.pairs.attacking(round) & taken).any():
            defence = self._batch.defence(draws.fold(self.pairs.worlds[0].root("defence"), round))
            honest, lies = upload(heard & sound & ~self.pairs.from_attacker, device), upload(hostile, device)
            scene = Scene(models, honest, lies, own, lambda: draws.fold(self.pairs.key("attack"), round), defence)
            per_edge = None if per_edge is None else per_edge.masked_fill(lies, attack.dual)
            models, per_edge, still = _cleaned(models.replaced(lies, attack.forge(scene)), per_edge)
            sound = still & (sound if attack.uses_own else sound | hostile)
        if self._batch.up.codec:
            models, _, still = _cleaned(self._decode(models, round, upload(taken & sound, device)), None)
            sound = sound & still
        if not sound.all():
            self.count("messages_rejected", taken & ~sound)
            self.count("diverged", taken & ~sound & ~self.pairs.from_attacker)
            taken = taken & sound
        inbox.models, inbox.trusted = models, upload(taken, device)
        inbox.reject = partial(self.count, "messages_rejected")
        if per_edge is not None:
            inbox.per_edge = per_edge

    def count(self, name: str, values: Any) -> None:
        if self._filters:
            for world, rows in zip(self.pairs.worlds, self.pairs.rows, strict=True):
                world.ledger.counts[name] += int(values[rows].sum())

    def settle(self) -> None:
        if self._filters and self._trust:
            receivers = np.broadcast_to(self.pairs.dst, self.valid.shape)
            for world, rows in zip(self.pairs.worlds, self.pairs.rows, strict=True):
                valid = self.valid[rows]
                world.ledger.beliefs.append(
                    (receivers[rows][valid], self.pairs.src[rows][valid], self.beta[rows][valid])
                )

    @cached_property
    def _tallied(self) -> tuple[Ids, Ids, Mask]:
        """The worlds that have slots here, the first slot of each, and the masks of honest and attacking senders."""
        present, first = np.unique(self._member, return_index=True)
        senders = self.pairs.from_attacker.ravel() == _NO_YES
        return self.pairs.worlds[0].index + present, first * self.valid.shape[1], senders[:, None]

    def _decode(self, models: Gathered, round: int, taken: Tensor) -> Gathered:
        """Each link encodes against what its receiver last decoded. A plain cast is the same on all of them."""
        if (wire := self._batch.up).codec and not wire.codec.differential:
            rows = models.table.flatten(0, 1)
            keys = draws.fold(self.pairs.worlds[0].root("compression"), round, np.arange(len(rows)))
            return Gathered(wire.decoded(rows, rows, keys).view_as(models.table), models.index)
        vectors = models.vectors()
        if self._decoded is None:
            assert self._batch.task and self.pairs.member is not None
            start = LocalData(self._batch.task, self.pairs.worlds, self.pairs.member, self.pairs.dst[:, 0]).start()
            self._decoded = start[:, None].expand_as(vectors)
        keys = draws.fold(self.pairs.key("compression"), round).ravel()
        decoded = wire.decoded(vectors.flatten(0, 1), self._decoded.flatten(0, 1), keys).view_as(vectors)
        self._decoded = decoded.where((taken & decoded.sum(2).isfinite())[..., None], self._decoded)
        return Gathered.of(decoded)


def _cleaned(models: Gathered, per_edge: Tensor | None) -> tuple[Gathered, Tensor | None, Any]:
    """With zeros for what is not finite in float32, since no weight cancels a NaN; and by slot, whether all was."""
    total = models.table.sum() if per_edge is None else models.table.sum() + per_edge.sum()
    if abs(total.item()) <= _LARGEST:
        return models, per_edge, np.True_
    finite = models.table.float().isfinite().all(2)
    sound = models.pick(finite)
    if per_edge is not None:
        sound &= per_edge.float().isfinite()
        per_edge = per_edge.where(sound, 0)
    return Gathered(models.table.where(finite[..., None], 0), models.index), per_edge, sound.cpu().numpy()
