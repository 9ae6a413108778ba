"""When a node stops waiting, and what its wait was spent on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netsim.core.arrays import Floats, Mask
from netsim.core.errors import RunError
from netsim.core.units import TIME

_NAMED = 8


def closing_time(
    start: Any, arrival: Floats, answer: Floats, usable: Mask | None, quorum: int | None, deadline: float
) -> Any:
    """The earliest of: everyone has answered, `quorum` usable messages are in, the deadline. Slots are the last axis.

    A message counts as arrived if `arrival <= close`.
    """
    close = answer.max(-1)
    if quorum is not None and quorum <= arrival.shape[-1]:
        counted = arrival if usable is None else np.where(usable, arrival, np.inf)
        close = np.minimum(close, np.partition(counted, quorum - 1)[..., quorum - 1])
    return np.maximum(start, np.minimum(close, start + deadline))


def transfer_time(start: Any, end: Any, left: Any, sent: Any, arrival: Any) -> Any:
    """The part of a wait in which the node's own messages were leaving, or the last message to arrive was under way.

    It takes floats and arrays alike. `arrival` is at most `end`.
    """
    if type(end) is float:  # the same steps, at a third of the cost
        busy = end if left > end else left if left > start else start
        flying = arrival - (sent if sent > busy else busy)
        return busy - start + (flying if flying > 0 else 0.0)
    busy = np.minimum(np.maximum(left, start), end)
    return busy - start + np.maximum(arrival - np.maximum(sent, busy), 0.0)


def named(nodes: Sequence[int], master: int | None = None) -> str:
    names = ["the master" if node == master else f"node {node}" for node in nodes[:_NAMED]]
    return ", ".join(names) + (f" and {len(nodes) - _NAMED} more" if len(nodes) > _NAMED else "")


def stall(repetition: int, time: float, waits: Mapping[int, str], master: int | None) -> RunError:
    """The report of a run that cannot go on. `waits` says what each node waits for."""
    lines = [f"  {named([node], master)} waits {wait}" for node, wait in list(waits.items())[:_NAMED]]
    if len(waits) > _NAMED:
        lines.append(f"  and {len(waits) - _NAMED} more nodes wait")
    advice = "A lost or withheld message never comes: set protocol.deadline, or link.reliable = true against loss."
    return RunError("\n".join([f"repetition {repetition} stalled at {TIME.format(time, 6)}:", *lines, advice]))
