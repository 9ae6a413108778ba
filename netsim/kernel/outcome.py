"""A finished batch as tidy tables and final weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import torch

from netsim.core.arrays import Floats, Ids
from netsim.kernel.cautions import cautions
from netsim.kernel.recorder import Recorder
from netsim.kernel.regret import optimal_losses
from netsim.kernel.tasks import Shards
from netsim.kernel.world import World

Columns = dict[str, Any]

_ROUNDING = 1e-9  # of a clock, which sums of its many parts can be off by
_HOPELESS = 10  # times the loss of guessing, from which a model counts as diverged
_GROWN = 10  # times the largest initial weight, from which a common model that still guesses counts as diverged
_GUESSING = 0.1  # of the way from chance to full accuracy


@dataclass
class Repetition:
    """Plain arrays and numbers, which can cross between processes."""

    number: int
    metrics: dict[str, float]
    tables: dict[str, Columns]  # rounds, nodes, links, and where they exist trust and pairs
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def repetitions(recorder: Recorder) -> Iterator[Repetition]:
    violations = recorder.violation.curves() if recorder.violation else ()
    for at, (world, curves) in enumerate(zip(recorder.worlds, recorder.curves(), strict=True)):
        rounds = curves["round"]
        for name, curve in zip(("violation", "worst_violation"), violations, strict=False):
            curves[name] = _at(curve[:, at], rounds)
        result = Repetition(world.network.repetition, _costs(world, float(recorder.end[at])), {"rounds": curves})
        result.tables |= {"nodes": _nodes(world), "links": _links(world)}
        result.metrics |= {"rounds": int(recorder.rounds[at])} | recorder.extras
        if recorder.losses is not None and recorder.problem:
            done = recorder.rounds_done[at]
            gaps = recorder.losses[:, at].cpu().numpy() - optimal_losses(world, recorder.problem, done)
            curves["regret"] = _at(gaps.cumsum() / np.arange(1, len(gaps) + 1), rounds)
        if world.experiment.trust:
            _add_trust(result, recorder.batch.verdicts[1 : recorder.rounds[at] + 1, world.index], world)
        result.metrics |= {name: float(values[-1]) for name, values in curves.items() if name not in result.metrics}
        del result.metrics["round"]
        if (models := recorder.final_models(at)) is not None:
            _add_models(result, recorder, at, models)
        _add_target(result, world.experiment.target if "accuracy" in curves else None)
        result.warnings = cautions(result.metrics, world)
        yield result


def _at(by_round: Floats, rounds: np.ndarray) -> Floats:
    """A curve's values at the recorded rounds, of which round 0 has none."""
    return np.concatenate([np.full_like(by_round[:1], np.nan), by_round])[rounds]


def _energy(world: World) -> Floats:
    nodes, costs = world.ledger.nodes, world.experiment.energy
    radio = costs.byte_sent * nodes["bytes_sent"] + costs.byte_received * nodes["bytes_received"]
    return costs.flop * nodes["flops"] + radio


def _nodes(world: World) -> Columns:
    network, nodes = world.network, world.ledger.nodes
    roles = np.where(network.attackers, "attacker", "honest").astype(object)
    roles[network.size :] = "master"
    waited = nodes["clock_s"] - nodes["compute_s"] - nodes["transfer_s"] - nodes["offline_s"]
    waited[abs(waited) <= _ROUNDING * nodes["clock_s"]] = 0  # a larger deficit is a fault, and must show
    columns = {"node": np.arange(network.total), "role": roles, **nodes, "wait_s": waited, "energy_j": _energy(world)}
    if world.shards:
        columns["samples"] = np.array(world.shards.sizes() + [0] * (network.total - network.size))
        if names := world.shards.federation.names:
            columns["group"] = np.array([*names, ""][: network.total], object)
    return columns


def _links(world: World) -> Columns:
    network, links = world.network, world.ledger.links
    used = links["messages"] > 0
    with np.errstate(invalid="ignore"):
        columns = {"src": network.src, "dst": network.dst, **links, "busy_s": links["bytes"] / network.bandwidth}
    return {name: values[used] for name, values in columns.items()}


def _costs(world: World, end: float) -> dict[str, float]:
    nodes, counts, honest = _nodes(world), world.ledger.counts, world.honest
    metrics = {
        "virtual_time_s": end,
        "bytes_sent": nodes["bytes_sent"].sum(),
        "messages_sent": nodes["messages_sent"].sum(),
        "messages_delivered": nodes["messages_received"].sum(),
        **{name: counts[name] for name in ("messages_dropped", "messages_in_flight", "messages_rejected")},
        **{name: nodes[name][honest].mean() for name in ("compute_s", "transfer_s", "wait_s", "offline_s")},
        "flops": nodes["flops"].sum(),
        "wasted_flops": max(0, counts["wasted_flops"]),
        "energy_j": nodes["energy_j"].sum(),
    }
    if counts["updates"]:
        metrics["staleness"] = counts["stale_rounds"] / counts["updates"]
    if "empty_rounds" in counts:
        metrics["empty_rounds"] = counts["empty_rounds"]
    return {name: float(value) for name, value in metrics.items()}


def _add_trust(result: Repetition, verdicts: Ids, world: World) -> None:
    curves = result.tables["rounds"]
    if not verdicts.any():
        return
    wrong = np.stack([verdicts[:, 1, 1], verdicts[:, 0, 0]], 1)
    judged = verdicts.sum(2)[:, ::-1]
    # A round with no message of one sort, as most are in FedAsync, keeps the rate of the last round that had any.
    latest = np.maximum.accumulate((judged > 0) * np.arange(len(judged))[:, None])
    with np.errstate(invalid="ignore"):
        rates = np.take_along_axis(wrong / judged, latest, 0)
    curves["false_trust"], curves["false_distrust"] = _at(rates, curves["round"]).T
    last_wrong = np.flatnonzero(np.append(True, wrong.any(1)))[-1]
    result.metrics["t_f"] = float(last_wrong + 1) if last_wrong < len(wrong) else np.nan
    if world.ledger.beliefs and world.experiment.trust:
        receivers, senders, beta = (np.concatenate(parts) for parts in zip(*world.ledger.beliefs, strict=True))
        order, trusted = np.lexsort((senders, receivers)), world.experiment.trust.trusts(beta)
        columns = {"receiver": receivers, "sender": senders, "beta": beta, "trusted": trusted}
        result.tables["trust"] = {name: values[order] for name, values in columns.items()}


def _add_models(result: Repetition, recorder: Recorder, at: int, models: torch.Tensor) -> None:
    world = recorder.worlds[at]
    diverged = world.ledger.counts["diverged"] > 0 or not models.sum().isfinite()
    state = {"x": models}
    if world.shards:
        architecture = world.shards.task.architecture
        state = architecture.state_dict(models)
        metrics, by_node, pairs = recorder.evaluators[at].final(models)
        guessing = np.log(architecture.classes + 1)
        diverged |= bool(metrics.pop("collapsed")) or not result.metrics["loss"] < _HOPELESS * guessing
        diverged |= models.ndim == 1 and _grew_in_vain(world.shards, models, result.metrics["accuracy"])
        result.metrics |= metrics
        result.tables["nodes"] |= by_node
        if pairs:
            result.tables["pairs"] = pairs
    if models.ndim > 1:
        state["nodes"] = torch.from_numpy(world.honest)
    result.weights = {name: tensor.contiguous().cpu().numpy() for name, tensor in state.items()}
    result.metrics["diverged"] = float(diverged)


def _grew_in_vain(shards: Shards, model: torch.Tensor, accuracy: float) -> bool:
    """Weights can blow up while the loss stays that of guessing. A slow start guesses too, but with small weights."""
    chance, learnt = 1 / shards.task.architecture.classes, slice(shards.task.trainable)
    largest, initial = (weights[learnt].abs().max() for weights in (model, shards.initial.value))
    return accuracy < chance + _GUESSING * (1 - chance) and bool(largest > _GROWN * initial > 0)


def _add_target(result: Repetition, target: float | None) -> None:
    if target is not None:
        curves = result.tables["rounds"]
        reached = np.flatnonzero(curves["accuracy"] >= target)[:1]
        result.metrics["reached_target"] = float(len(reached))
        for name, column in (
            ("time_to_target_s", "virtual_time_s"),
            ("bytes_to_target", "bytes_sent"),
            ("rounds_to_target", "round"),
        ):
            result.metrics[name] = float(curves[column][reached[0]]) if len(reached) else np.nan
