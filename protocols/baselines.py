"""What collaboration is compared with: all rows in one place, and no collaboration at all."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field
lazy from sklearn.tree import DecisionTreeClassifier

from netsim.core.settings import written
from netsim.core.units import TimeLimit
from netsim.kernel.experiment import Experiment
from netsim.kernel.node import Node
from netsim.protocols.local import LocalTraining


class Centralized(LocalTraining):
    """Clients send their raw rows to the master, which trains on them all. A round is one training job."""

    kind: Literal["centralized"] = "centralized"
    deadline: TimeLimit = written("unlimited")
    """The longest that the master waits for rows."""

    has_master: ClassVar[bool] = True
    defaults: ClassVar[dict[str, Any]] = {"rounds": 1, "topology": {"kind": "star"}, "master": {"speed": "1 GFLOP/s"}}

    async def run(self, node: Node) -> None:
        node.reply(await node.recv(), node.shard, reliable=True)

    async def serve(self, master: Node) -> None:
        replies = await master.ask(await master.choose(None), deadline=self.deadline, reliable=True)
        model, rows = master.initial, master.joined([reply.payload for reply in replies])
        for round in range(1, master.rounds + 1):
            model = await master.train(model, round, rows) if len(rows.rows) else model
            master.publish(round, model)

    def check(self, experiment: Experiment) -> None:
        attack = experiment.attack
        if attack and attack.count(experiment.topology.size) and not (attack.flips_labels or attack.silent):
            raise ValueError(
                f"attack {attack.kind!r} forges models, but centralized sends rows; use label_flip or silent"
            )


class Isolated(LocalTraining):
    """Each node trains alone, and nothing is sent. A round is one training job."""

    kind: Literal["isolated"] = "isolated"
    trees: list[Annotated[int, Field(ge=1, le=1000)]] | None = None
    """The depths of decision trees to fit beside the network; by default 2, 3 and 5 for tables, and none for images."""

    addresses_anyone: ClassVar[bool] = True
    defaults: ClassVar[dict[str, Any]] = {"rounds": 1, "topology": {"kind": "star"}}

    async def run(self, node: Node) -> None:
        samples = node.shard.samples
        for depth in ([2, 3, 5] if samples.x.ndim == 2 else []) if self.trees is None else self.trees:
            node.baseline(f"tree{depth}", partial(_tree, depth, samples.classes, int(node.draw(node.id) * 2**31)))
        model = node.initial
        for round in range(1, node.rounds + 1):
            model = await node.train(model, round)
            node.report(round, model)


def _tree(depth: int, classes: int, seed: int, x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    tree = DecisionTreeClassifier(max_depth=depth, random_state=seed).fit(x, y)
    return lambda rows: tree.predict_proba(rows) @ np.eye(classes)[tree.classes_]
