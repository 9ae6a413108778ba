"""The first rounds of a trace, node by node."""

from collections.abc import Iterator

from netsim.study.chrome import read_opening
from netsim.study.report.costs import ACTIVITIES, bars
from netsim.study.report.metrics import metric
from netsim.study.report.scales import scaled
from netsim.study.report.sheet import BLOCK, Sheet
from netsim.study.report.styles import MOST_PANELS, Panels, Style
lazy from netsim.kernel.trace import Trace

_ROUNDS, _LEAST_MESSAGES, _MOST_NODES = 3, 48, 16
_COLOURS = {
    "compute": ACTIVITIES["compute"],
    "transfer out": ACTIVITIES["transfer"],
    "transfer in": "#88ccee",
    "wait": ACTIVITIES["wait"],
}
_OCCASIONAL = {"probes": "#44aa99", "offline": ACTIVITIES["offline"]}
_LOST = Style("#cc3311", "none", "x")


def timeline(panels: Panels) -> Iterator[Sheet]:
    series, where = panels.middle
    paths = [(each.label, path) for row, each in series.items() if (path := row.results.trace(row.arm, row.place))]
    traces = {label: read_opening(path) for label, path in paths[:MOST_PANELS]}
    if not (traces := {label: trace for label, trace in traces.items() if trace.spans or trace.messages}):
        return
    legend = {name: Style(colour, BLOCK) for name, colour in _COLOURS.items()}
    present = {span[1] for trace in traces.values() for span in trace.spans}
    legend |= {name: Style(colour, BLOCK) for name, colour in _OCCASIONAL.items() if name in present}
    if any(not arrived for trace in traces.values() for *_, arrived in trace.messages):
        legend["message lost"] = _LOST
    nodes = {label: _nodes(trace) for label, trace in traces.items()}
    caption = f"The start of the first repetition, for up to {_MOST_NODES} nodes. A transfer lasts from the sending"
    caption += f" of a message to its arrival. Perfetto opens the whole traces, which are in traces/.{where}"
    size = (4.2 if len(traces) == 1 else 2.85, max(0.9, 0.125 * max(map(len, nodes.values()))))
    titles = [label * (label != "default") for label in traces]
    sheet = Sheet("timeline", caption, titles, legend, size=size, gap=0.5)
    sheet.title("x", "Virtual time")
    sheet.title("y", "Node")
    for axes, (label, trace) in zip(sheet.axes, traces.items(), strict=True):
        end, rows = _window(trace), {node: at for at, node in enumerate(nodes[label])}
        messages = [each for each in trace.messages if each[2] <= end]
        axes.add_collection(bars([(row, 0, end) for row in rows.values()], ACTIVITIES["wait"], 0.75))
        for party, name in ((1, "transfer in"), (0, "transfer out")):
            transfers = [(rows[int(each[party])], each[2], each[3]) for each in messages if each[party] in rows]
            axes.add_collection(bars(transfers, _COLOURS[name], 0.75))
        for name, colour in (_OCCASIONAL | {"compute": _COLOURS["compute"]}).items():
            spans = [
                (rows[n], a, b) for n, activity, a, b in trace.spans if activity == name and n in rows and a <= end
            ]
            drawn = bars(spans, colour, 0.7)
            drawn.set(edgecolor=colour, linewidth=0.4, label=name)  # so that a brief one shows
            axes.add_collection(drawn)
        if lost := [(each[2], rows[each[0]]) for each in messages if not each[-1] and each[0] in rows]:
            axes.plot(*zip(*lost, strict=True), linestyle="none", marker=_LOST.marker, color=_LOST.colour)
        time = metric("virtual_time_s")
        ticks, labels = scaled(time, [0, end / 1.04], most_ticks=5)[2:4]
        axes.set_xticks(
            ticks,
            [f"{text} {time.unit(end / 1.04)[1]}" if tick else text for tick, text in zip(ticks, labels, strict=True)],
        )
        axes.set_yticks(list(rows.values()), ["master" if node == trace.master else str(node) for node in rows], size=8)
        axes.tick_params(axis="y", length=0)
        axes.set(xlim=(0, end), ylim=(len(rows) - 0.5, -0.5))
    yield sheet


def _nodes(trace: Trace) -> list[int]:
    """The master, and the first of those that were active."""
    end = _window(trace)
    active = {*each[:2] for each in trace.messages if each[2] <= end}
    active |= {node for node, activity, start, _ in trace.spans if start <= end and activity != "probes"}
    active = active or {span[0] for span in trace.spans}
    return sorted(active, key=lambda node: (node != trace.master, node))[:_MOST_NODES]


def _window(trace: Trace) -> float:
    """When the first few rounds are over, and no later than the part of the trace that was read."""
    times = [span[2:] for span in trace.spans] + [message[2:4] for message in trace.messages]
    last = max(end for _, end in times)
    if not trace.complete:
        last = max(start for start, _ in times) or last
    later = (each[2] for each in trace.messages[_LEAST_MESSAGES:] if each[5] > _ROUNDS and each[2] > 0)
    return min(later, default=last) or 1.0
