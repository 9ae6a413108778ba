"""What stands between the arrival of a single message and its receiver: trust, attack and compression."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy import torch

from netsim.byzantine.attack import Scene
from netsim.core import draws
from netsim.core.gathered import Gathered
from netsim.kernel.deferred import Computed, Rowwise, Weights
from netsim.kernel.messages import Message
from netsim.kernel.wire import Decoded
from netsim.kernel.world import Pairs
lazy from netsim.kernel.event import Run

_RECENT = 16  # the honest messages that attackers see where there is no common exchange


@dataclass(slots=True)
class _Memory:
    """What the two ends of one direction remember."""

    pairs: Pairs
    beta: float
    heard: int = 0
    decoded: Weights | None = None
    residual: Weights | None = None


class Gate:
    def __init__(self, run: Run) -> None:
        self._run, self._batch, self._world = run, run.batch, run.world
        self._attack, self._trust = run.experiment.attack, run.experiment.trust
        self._attackers, self._master = run.world.network.attackers.tolist(), run.world.network.master
        self._compresses = bool(run.experiment.compression and run.batch.learns)
        self._memories: dict[tuple[int, int], _Memory] = {}
        self._recent: deque[Message] = deque(maxlen=_RECENT)
        self._last_cast: tuple[Any, Any] = (None, None)
        self.idle = not (self._attack or self._trust or self._compresses)

    def filters(self, node: int) -> bool:
        """Clients believe their master, and attackers each other."""
        return node == self._master or (self._master is None and not self._attackers[node])

    def withholds(self, message: Message) -> bool:
        return bool(self._attack and self._attack.silent) and self._attacking(message)

    def distrusts(self, receiver: int, sender: int) -> bool:
        probed = self._trust and self.filters(receiver) and (receiver, sender) in self._world.probed
        return bool(probed and self._trust and not self._trust.trusts(self._memory(receiver, sender).beta))

    def admit(self, message: Message) -> None:
        """Judges a message that has just arrived, and decodes it."""
        memory = self._memory(message.receiver, message.sender)
        memory.heard += 1
        weights = isinstance(message.payload, Weights)
        if self.filters(message.receiver):
            message.ok = self._trusted(message, memory) or message.payload is None
            if (attack := self._attack) and weights and not attack.flips_labels and self._attacking(message):
                self._world.ledger.counts["messages_rejected"] += attack.malformed
                message.ok &= not attack.malformed
                message.forged = message.ok and self._batch.learns
        if not message.ok:
            message.payload = None
        elif weights and not message.forged:
            if self._compresses:
                self._decode(message, memory)
            if self._attack and not self._attackers[message.sender] and message.sender != self._master:
                self._recent.append(message)

    def forge(self, messages: Sequence[Message]) -> None:
        """Replaces the payloads that attackers sent to one receiver."""
        if not (attack := self._attack) or not (lies := [message for message in messages if message.forged]):
            return
        honest = [each for each in messages if isinstance(each.payload, Weights) and not self._attackers[each.sender]]
        honest = honest or list(self._recent)
        sources = honest + (lies if attack.uses_own else [])
        memories = [self._memory(lie.receiver, lie.sender) for lie in lies]
        keys = [0] * len(honest) + [draws.fold(each.pairs.key("attack"), each.heard) for each in memories]
        defence = self._batch.defence(self._run.nodes[lies[0].receiver]._aggregation_key())
        bases = [each.base for each in sources if each.base]

        def forged(start: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
            table = torch.stack(values[: len(sources)]) if sources else torch.zeros_like(start)[None]
            if len(bases) == len(sources) > 0:
                table -= torch.stack(values[len(sources) :])
            slots = torch.arange(len(keys), device=start.device)[None]
            sound = table.sum(1).isfinite()
            received = Gathered(table.where(sound[:, None], 0)[None], slots.clamp(max=len(table) - 1))
            hostile = slots >= len(honest)
            seen = ~hostile & received.pick(sound[None])
            scene = Scene(received, seen, hostile, None, lambda: np.array([keys], np.uint64), defence)
            return attack.forge(scene)[0].expand(len(keys), -1)

        everything = Computed(forged, self._run.initial, *(each.payload for each in sources), *bases)
        for slot, (lie, memory) in enumerate(zip(lies, memories, strict=True), len(honest)):
            lie.payload = Computed(partial(_row, slot), everything, *([lie.base] if lie.base else []))
            lie.forged = False
            if self._compresses:
                self._decode(lie, memory)

    def settle(self) -> None:
        beta = self._world.probed | {pair: memory.beta for pair, memory in self._memories.items()}
        beliefs = [(*pair, value) for pair, value in beta.items() if self.filters(pair[0])]
        if self._trust and beliefs and not self._world.ledger.beliefs:
            receivers, senders, values = map(np.array, zip(*beliefs, strict=True))
            self._world.ledger.beliefs.append((receivers, senders, values))

    def _memory(self, receiver: int, sender: int) -> _Memory:
        if (memory := self._memories.get(pair := (receiver, sender))) is None:
            memory = self._memories[pair] = _Memory(Pairs([self._world], *pair), self._world.probed.get(pair, 0.0))
        return memory

    def _attacking(self, message: Message) -> bool:
        attacker = self._attackers[message.sender]
        return attacker and bool(self._memory(message.receiver, message.sender).pairs.attacking(message.round))

    def _trusted(self, message: Message, memory: _Memory) -> bool:
        if not (trust := self._trust):
            return True
        trusted = bool(trust.trusts(memory.beta))
        round = min(self._run.nodes[message.receiver].round, len(self._batch.verdicts) - 1)
        self._batch.verdicts[round, self._world.index, int(self._attackers[message.sender]), int(trusted)] += 1
        if trust.rule.weighs_evidence:
            signal = memory.pairs.signal(message.sent, message.round, message.number, message.first_hop)
            memory.beta = float(trust.observed(memory.beta, signal))
        return trusted

    def _decode(self, message: Message, memory: _Memory) -> None:
        """A reply is encoded against its request. Anything else is, against what its receiver last decoded."""
        wire = self._batch.down if message.sender == self._master else self._batch.up
        if not wire.codec:
            return
        sent = message.payload
        key = draws.fold(memory.pairs.key("compression"), memory.heard)
        if not wire.codec.differential:
            if self._last_cast[0] is not sent:  # clients that get the same model train faster
                self._last_cast = (sent, Decoded(wire, key, sent, sent))
            message.payload = self._last_cast[1]
        elif message.base:
            owed = Rowwise(torch.add, sent, memory.residual) if memory.residual else sent
            message.payload = Decoded(wire, key, owed, message.base)
            if wire.codec.feeds_back:
                memory.residual = self._run.keep(Rowwise(_left_out, owed, message.payload))
        else:
            reference = memory.decoded or self._run.initial
            message.payload = Decoded(wire, key, sent, reference)
            memory.decoded = self._run.keep(Rowwise(_if_finite, message.payload, reference))


def _row(slot: int, rows: torch.Tensor, base: torch.Tensor | float = 0.0) -> torch.Tensor:
    return rows[slot] + base


def _left_out(owed: torch.Tensor, decoded: torch.Tensor) -> torch.Tensor:
    return (owed - decoded).nan_to_num_(0, 0, 0)


def _if_finite(vectors: torch.Tensor, otherwise: torch.Tensor) -> torch.Tensor:
    return vectors.where(vectors.sum(1, keepdim=True).isfinite(), otherwise)
