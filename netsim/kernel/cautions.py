"""Warnings about a run that ended well but may not mean what its scenario suggests."""

import numpy as np
lazy from scipy.sparse import csgraph, csr_array

from netsim.kernel.world import World


def cautions(metrics: dict[str, float], world: World) -> list[str]:
    return _divergence(metrics) + _disconnection(world) + _idleness(metrics, world)


def _divergence(metrics: dict[str, float]) -> list[str]:
    if metrics.get("diverged"):
        return ["learning diverged: honest weights became non-finite or huge, or ignore their input"]
    return []


def _idleness(metrics: dict[str, float], world: World) -> list[str]:
    """Runs that did much less than they were meant to."""
    experiment, rounds, found = world.experiment, int(metrics["rounds"]), []
    if (empty := int(metrics.get("empty_rounds", 0))) > rounds / 2:
        found.append(f"no usable update came in {empty} of the {rounds} rounds; check deadline, trust and faults")
    if rounds and metrics["messages_sent"] and _learnt_alone(metrics, world):
        found.append("nearly every message was lost or late, so the nodes learnt alone; check deadline and link.loss")
    if world.ledger.counts["unanswered"]:
        found.append("some requests were lost and still awaited at the end; set protocol.deadline or link.reliable")
    if world.ledger.counts["all_down"] and rounds < experiment.rounds:
        found.append(f"every node was down for good after {rounds} of the {experiment.rounds} rounds")
    if (outages := world.network.outages) and metrics["virtual_time_s"] < outages.next_change(0.0) < np.inf:
        found.append("the run ended before the first timed change in [dynamics] or [faults]; compare virtual_time_s")
    if experiment.attack and experiment.attack.start > rounds and world.network.attackers.any():
        found.append(f"the run ended before attack.start, round {experiment.attack.start}")
    if experiment.trust and experiment.trust.rule.weighs_evidence and metrics.get("false_distrust", 0) > 0.9:
        found.append("nearly every honest message was still distrusted at the end; set trust.probes, or run longer")
    return found


def _learnt_alone(metrics: dict[str, float], world: World) -> bool:
    """Of peers. A master's rounds would be empty."""
    counts = world.ledger.counts
    unheard = counts["unheard_rounds"] > 0.9 * metrics["rounds"] * len(world.honest)
    return world.network.master is None and bool(
        unheard or counts["baton_never_moved"] or metrics["messages_dropped"] > 0 == metrics["messages_delivered"]
    )


def _disconnection(world: World) -> list[str]:
    network = world.network
    relays = ~network.attackers | (network.master is not None or world.experiment.protocol.addresses_anyone)
    kept = relays[network.src] & relays[network.dst]
    if world.experiment.dynamics and world.experiment.protocol.only_exchanges:  # these use every link that is ever up
        kept &= world.ledger.links["messages"] > 0
    ends = (network.src[kept].astype(np.int32), network.dst[kept].astype(np.int32))
    graph = csr_array((np.ones(kept.sum()), ends), shape=(network.total, network.total))
    parts = csgraph.connected_components(graph, connection="strong")[1]
    if np.ptp(parts[world.honest]):
        return ["the honest nodes are not connected, so some cannot learn from the others"]
    return []
