"""A trace in Chrome's Trace Event Format, which Perfetto opens."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from netsim.core.errors import InputError
lazy from netsim.kernel.trace import Trace

Event = dict[str, Any]

_OPENING = 2**20  # characters


def chrome_trace(trace: Trace) -> dict[str, Any]:
    """A track for each node, and an arrow for each message that arrived. Events are in the order of time.

    Slices of one track must nest, which transfers do not. So an arrow joins two slices without duration, and the
    messages that leave or reach a node at one moment share such a slice.
    """
    slices, flows = [], []
    moments: defaultdict[tuple[int, float], Counter[str]] = defaultdict(Counter)
    for node, activity, start, end in trace.spans:
        duration = round(_micro(end) - _micro(start), 3)
        slices.append(_event("X", activity, "activity", node, _micro(start), dur=duration))
    for number, (sender, receiver, sent, end, size, round_, arrived) in enumerate(trace.messages, 1):
        sent, end = _micro(sent), _micro(end)
        about = {"to": int(receiver), "bytes": float(size), "round": int(round_), "until": end}
        moments[sender, sent].update({"sent": 1, "bytes sent": about["bytes"]})
        if arrived:
            moments[receiver, end].update({"received": 1, "bytes received": about["bytes"]})
            flows.append(_event("s", "message", "message", sender, sent, id=number, args=about))
            flows.append(_event("f", "message", "message", receiver, end, id=number, bp="e"))
        else:
            flows.append(_event("i", "lost", "message", sender, sent, s="t", args=about))
    for (node, time), counts in moments.items():
        name = ", ".join(verb for verb in ("received", "sent") if verb in counts)
        slices.append(_event("X", name, "message", node, time, dur=0, args=dict(counts)))
    nodes = {event["args"]["to"] for event in flows if event["ph"] == "i"} | {event["tid"] - 1 for event in slices}
    names = [_event("M", "process_name", "", 0, 0, args={"name": "netsim, in virtual time"})]
    for node in sorted(nodes):
        name = "master" if node == trace.master else f"node {node}"
        names.append(_event("M", "thread_name", "", node, 0, args={"name": name}))
    events = sorted(slices + flows, key=lambda event: event["ts"])  # stable, so a slice precedes its arrows
    whole = {"complete": trace.complete, "master": None if trace.master is None else int(trace.master)}
    return {"displayTimeUnit": "ms", "otherData": whole, "traceEvents": names + events}


def read_opening(path: Path) -> Trace:
    """The start of a written trace, without parsing the rest. It is `complete` if nothing was left unread."""
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(_OPENING)
            cut = bool(file.read(1))
        content = json.loads(text[: text.rindex(', {"ph"')] + "]}" if cut else text)
        trace = Trace(content["otherData"]["master"], content["otherData"]["complete"] and not cut)
        for event in content["traceEvents"]:
            node, start, about = event["tid"] - 1, event["ts"] / 1e6, event.get("args", {})
            if event["cat"] == "activity":
                trace.spans.append((node, event["name"], start, start + event["dur"] / 1e6))
            elif "to" in about:
                end, arrived = about["until"] / 1e6, event["ph"] == "s"
                trace.messages.append((node, about["to"], start, end, about["bytes"], about["round"], arrived))
    except OSError, ValueError, LookupError, TypeError:
        raise InputError(f"{path} is damaged, or was not written by netsim") from None
    return trace


def _micro(seconds: float) -> float:
    return round(float(seconds) * 1e6, 3)


def _event(phase: str, name: str, category: str, node: int, time: float, **rest: Any) -> Event:
    # Viewers take thread 0 for the kernel's idle task.
    return {"ph": phase, "name": name, "cat": category, "pid": 1, "tid": int(node) + 1, "ts": time, **rest}
