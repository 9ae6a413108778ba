"""How well one repetition's models do on its test rows."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Ids
from netsim.kernel.world import World
from netsim.learning.device import upload
from netsim.learning.metrics import Scores, score, score_groups

NETWORK = "network"  # the name of the trained model, beside any baselines
MOST_GROUPS = 64  # up to which every model is scored on every node's test rows

_LOGITS = 2**22  # scored at once
_COMMON = -1  # what a common model was trained on, in place of a node


class Evaluator:
    """Models are `[value]` for a common one, and `[honest node, value]` where each node has its own."""

    def __init__(self, world: World) -> None:
        assert world.shards
        self._world, self._shards = world, world.shards
        self._architecture, self._federation = world.shards.task.architecture, world.shards.federation
        self._baselines: dict[str, dict[int, torch.Tensor]] = {}
        self._last: tuple[Any, Any] = (None, None)

    def overall(self, models: torch.Tensor) -> dict[str, float]:
        """On all test rows; the mean over the nodes' own models."""
        if self._last[0] is not models:  # a time grid can see one model many times
            parts = [score(logits, self._test[1]) for logits in self._logits(torch.atleast_2d(models))]
            self._last = (models, _means(parts))
        return self._last[1]

    def validation_loss(self, model: torch.Tensor) -> float:
        x, y = self._validation
        return float(score(self._architecture.logits(model[None], x), y).loss[0])

    def baseline(self, name: str, node: int, fit: Callable[[Any, Any], Callable[[Any], Any]]) -> None:
        x, y = (part.cpu().numpy() for part in self._take(self._federation.train[node]))
        if len(y):
            probabilities = fit(x.reshape(len(y), -1), y)(self._test[0].flatten(1).cpu().numpy())
            logits = np.log(probabilities.clip(1e-12)).astype(np.float32)
            self._baselines.setdefault(name, {})[node] = upload(logits, self._test[0].device)

    def final(self, models: torch.Tensor) -> tuple[dict[str, float], dict[str, Floats], dict[str, Any]]:
        """Further metrics; each node's scores on its own test rows; and each model's scores on each node's."""
        network, honest, common = self._world.network, self._world.honest, models.ndim == 1
        by_node = {name: np.full(network.total, np.nan) for name in Scores._fields}
        owners, pairs, collapsed = [_COMMON] if common else honest.tolist(), [], False
        for logits in self._logits(torch.atleast_2d(models)):
            collapsed |= bool(logits.shape[1] > 1 and (logits.amax(1) - logits.amin(1)).amax() <= 1e-6)
            mine, owners = owners[: len(logits)], owners[len(logits) :]
            if common or network.size <= MOST_GROUPS:
                pairs.append((NETWORK, mine, grouped := self._by_group(logits)))
                rows, nodes = (0, honest) if common else (np.arange(len(mine)), mine)
                for name, values in grouped._asdict().items():
                    by_node[name][nodes] = values[rows, nodes]
            else:
                for node, own in zip(mine, logits, strict=True):
                    for name, values in self._on_own_rows(node, own)._asdict().items():
                        by_node[name][node] = values[0]
        metrics = {"collapsed": float(collapsed)}
        if not common:
            metrics |= {f"local_{name}": _mean(by_node[name]) for name in ("accuracy", "auc")}
        for name, logits_by_node in self._baselines.items():
            logits = torch.stack(list(logits_by_node.values()))
            means = _means([score(logits, self._test[1])])
            metrics |= {f"{name}_accuracy": means["accuracy"], f"{name}_auc": means["auc"]}
            pairs.append((name, list(logits_by_node), self._by_group(logits)))
        return metrics, by_node, self._pairs(pairs) if network.size <= MOST_GROUPS else {}

    def _pairs(self, pairs: list[tuple[str, list[int], Scores]]) -> dict[str, Any]:
        size = self._world.network.size
        models = np.concatenate([np.full(len(mine) * size, name, object) for name, mine, _ in pairs])
        trained_on = np.concatenate([np.repeat(mine, size) for _, mine, _ in pairs])
        scores = {name: np.concatenate([getattr(each, name).ravel() for *_, each in pairs]) for name in Scores._fields}
        return {"model": models, "trained_on": trained_on, "tested_on": np.arange(len(models)) % size, **scores}

    def _on_own_rows(self, node: int, logits: torch.Tensor) -> Scores:
        places = upload(self._rows.searchsorted(self._federation.test[node]), logits.device)
        return score(logits[None, places], self._test[1][places])

    def _by_group(self, logits: torch.Tensor) -> Scores:
        test = self._federation.test
        places = upload(self._rows.searchsorted(np.concatenate(test)), logits.device)
        return score_groups(logits[:, places], self._test[1][places], [len(rows) for rows in test])

    def _logits(self, models: torch.Tensor) -> Any:
        step = max(1, _LOGITS // (len(self._rows) * self._architecture.classes))
        return (self._architecture.logits(some, self._test[0]) for some in models.split(step))

    @cached_property
    def _rows(self) -> Ids:
        return np.sort(np.concatenate(self._federation.test))

    @cached_property
    def _test(self) -> tuple[torch.Tensor, torch.Tensor]:
        first, last, samples = int(self._rows[0]), int(self._rows[-1]), self._federation.samples
        if last - first + 1 == len(self._rows):  # a data set's own test rows need no copy
            return samples.x[first : last + 1], samples.y[first : last + 1]
        return self._take(self._rows)

    @cached_property
    def _validation(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._take(np.concatenate([self._shards.of(node, 1).validation for node in self._world.honest]))

    def _take(self, rows: Ids) -> tuple[torch.Tensor, torch.Tensor]:
        samples = self._federation.samples
        places = upload(rows, samples.x.device)
        return samples.x[places], samples.y[places]


def _means(parts: list[Scores]) -> dict[str, float]:
    return {name: float(np.concatenate([getattr(part, name) for part in parts]).mean()) for name in Scores._fields}


def _mean(values: Floats) -> float:
    """Of those that exist."""
    with warnings.catch_warnings(action="ignore"):
        return float(np.nanmean(values))
