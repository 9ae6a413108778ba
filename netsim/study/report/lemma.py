"""What Lemma 1 of the trust paper bounds."""

from typing import Any

import numpy as np

from netsim.study.report.comparison import Comparison, Row, read
from netsim.study.report.styles import Style
lazy from netsim.byzantine.trust import Uniform

DASH = (0, (2.2, 1.6))


def legend(arms: dict[str, Style]) -> dict[str, Style]:
    """A bound has its arm's colour."""
    label = "Lemma 1's bound"
    return {label + f", {arm}" * (len(arms) > 1): Style(style.colour, DASH) for arm, style in arms.items()}


def evidence(comparison: Comparison, row: Row) -> Uniform | None:
    """An arm's evidence, if the lemma applies: the cumulative rule, and uniform evidence that comes in every round."""
    settings = comparison.settings.get(row, {})
    trust, attack = settings.get("trust", {}), settings.get("attack", {})
    constant = trust.get("follows") == "role" or all(attack.get(key, 1) == 1 for key in ("start", "duty", "victims"))
    if not (constant and trust.get("kind") == "uniform" and trust["rule"]["kind"] == "cumulative"):
        return None
    if not _heard_every_round(row, settings):
        return None
    return Uniform.model_validate({key: trust[key] for key in ("honest", "byzantine", "width", "probes")})


def _heard_every_round(row: Row, settings: dict[str, Any]) -> bool:
    """The lemma counts observations, so by round it would promise too much wherever a link can miss one."""
    protocol = settings["protocol"]
    return (
        protocol["kind"] in ("trust_mtl", "fedavg", "fedgie")
        and protocol.get("deadline", "unlimited") == "unlimited"
        and not any(protocol.get(key) for key in ("quorum", "clients_per_round", "staleness"))
        and settings["dynamics"].get("kind", "static") == "static"
        and not (row.mean("messages_dropped") > 0 or row.mean("offline_s") > 0)
    )


def by_round(trust: Uniform, rounds: Any) -> tuple[Any, Any]:
    """On false trust and false distrust. A message is judged by the evidence of those before it."""
    return trust.bounds(rounds - 1 + trust.probes)


def settling(trust: Uniform, hostile_links: float, honest_links: float) -> float:
    """On the mean of T_f, which is 1 + the sum over t of P(T_f > t).

    T_f > t takes a misjudgement in round t or later, which is at most as likely as the sum of the lemma's bound
    over those rounds and all links. That sum is geometric, and so is the one over t once it is below 1.
    """
    kinds = zip((hostile_links, honest_links), by_round(trust, 1), trust.bounds(1), strict=True)
    links, first, decay = np.array([kind for kind in kinds if kind[0]]).reshape(-1, 3).T
    if (decay >= 1).any():
        return np.inf
    tails = links * first / (1 - decay)
    low, high = 0, 2**62
    while low < high:  # how many rounds have a sum above 1
        middle = (low + high) // 2
        low, high = (middle + 1, high) if (tails * decay**middle).sum() > 1 else (low, middle)
    return float(1 + low + (tails * decay**low / (1 - decay)).sum())


def settling_bounds(comparison: Comparison) -> dict[Row, float]:
    """For each arm and point that the lemma covers, from the mean number of its links of each kind."""
    rows = comparison.rows if "t_f" in comparison.metrics else []
    covered = {row: trust for row in rows if (trust := evidence(comparison, row))}
    links = {row: np.zeros(2) for row in covered}
    judged = [row for row in covered if "t_f" in row.entry["metrics"]]
    for (row, nodes), (other, beliefs) in zip(
        read(judged, "nodes", ["role"]), read(judged, "trust", ["sender"]), strict=False
    ):
        if other is not row:
            break
        hostile = nodes["role"][beliefs["sender"]] == "attacker"
        links[row] += np.array([hostile.sum(), (~hostile).sum()]) / row.repetitions
    bounds = {row: settling(trust, *links[row]) for row, trust in covered.items() if links[row].any()}
    return {row: bound for row, bound in bounds.items() if np.isfinite(bound)}
