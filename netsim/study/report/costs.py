"""Where time and bytes went, and how nodes differ."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.collections import PolyCollection

from netsim.study.report.comparison import Row, by_row, read
from netsim.study.report.metrics import BYTES, PERCENT, SECONDS, Metric, metric
from netsim.study.report.scales import spans
from netsim.study.report.sheet import BLOCK, SMALL, Sheet
from netsim.study.report.styles import Panels, Series, Style

Box = tuple[np.ndarray, np.ndarray]  # five quantiles, and the values if they are few

# From Paul Tol's palettes for colour-blind readers; no arm has these.
ACTIVITIES: dict[str, str] = {"compute": "#332288", "transfer": "#ddcc77", "wait": "#dddddd", "offline": "#777777"}

_SENDERS = {"honest": "#44aa99", "attacker": "#cc6677", "master": "#332288"}
_BOX = "range, quartiles and median"
_MOST_DOTS = 150
_MOST_SCORES = 10**6


def bars(boxes: Sequence[Sequence[float]], colour: str, thickness: float = 0.66) -> PolyCollection:
    """Horizontal ones, each from its row, start and end."""
    row, start, end = np.array(boxes, float).reshape(-1, 3).T
    low, high = row - thickness / 2, row + thickness / 2
    corners = np.array([[start, low], [end, low], [end, high], [start, high]]).transpose(2, 0, 1)
    return PolyCollection(corners, facecolors=colour, linewidths=0)  # type: ignore[arg-type]


def time_breakdown(panels: Panels) -> Iterator[Sheet]:
    series, where = panels.middle
    parts = {row: np.nan_to_num([row.mean(f"{name}_s") for name in ACTIVITIES]).clip(0) for row in series}
    caption = f"How the mean honest node spent its virtual time.{where}"
    yield from _stacked("time_breakdown", caption, series, parts, ACTIVITIES, Metric("Virtual time", SECONDS))


def traffic(panels: Panels) -> Iterator[Sheet]:
    series, where = panels.middle
    parts = {row: np.zeros(len(_SENDERS)) for row in series}
    for row, nodes in read(series, "nodes", ["role", "bytes_sent"]):
        parts[row] += [nodes["bytes_sent"][nodes["role"] == role].sum() / row.repetitions for role in _SENDERS]
    yield from _stacked(
        "traffic", f"Bytes sent, by the sender's role.{where}", series, parts, _SENDERS, metric("bytes_sent")
    )


def _stacked(
    name: str,
    caption: str,
    series: dict[Row, Series],
    parts: dict[Row, np.ndarray],
    colours: dict[str, str],
    of: Metric,
) -> Iterator[Sheet]:
    values = np.array(list(parts.values()))
    if not (totals := values.sum(1)).any():
        return
    relative = of.units is SECONDS and spans([totals[totals > 0]], 30)  # or else short bars would show no parts
    shares = values / np.where(totals > 0, totals, 1)[:, None]
    used = dict(zip(colours, shares.max(0) > 1e-9, strict=True))
    legend = {part: Style(colour, BLOCK) for part, colour in colours.items() if used[part]}
    sheet = Sheet(name, caption, legend=legend, rows=[each.label for each in series.values()], right=0.7)
    edges = np.pad((shares if relative else values).cumsum(1), ((0, 0), (1, 0)))
    sheet.scale("x", Metric(f"Share of {of.title.lower()}", PERCENT) if relative else of, [edges])
    axes = sheet.axes[0]
    for at, colour in enumerate(colours.values()):
        axes.add_collection(bars([(row, *each[at : at + 2]) for row, each in enumerate(edges)], colour))
    for row, total in enumerate(totals):
        axes.text(edges[row, -1], row, f" {of.text(total)}", va="center_baseline", size=SMALL)
    yield sheet


def link_use(panels: Panels) -> Iterator[Sheet]:
    series, where = panels.middle
    ends = {row: each["virtual_time_s"][0] for row, each in read(series, "metrics", ["virtual_time_s"], first=True)}
    busy, carried = {}, {}
    for row, links in read(series, "links", ["busy_s", "bytes"], first=True):
        busy[row], carried[row] = _box(np.nan_to_num(links["busy_s"]) / (ends[row] or np.inf)), _box(links["bytes"])
    limited = all(quantiles.any() for quantiles, _ in busy.values())
    shown = Metric("Share of a link's bandwidth used", PERCENT) if limited else Metric("Bytes a link carried", BYTES)
    caption = f"{shown.title}, over the links that carried a message in the first repetition: {_BOX}.{where}"
    yield from _boxes("link_use", caption, series, busy if limited else carried, shown, [0])


def accuracy_by_node(panels: Panels) -> Iterator[Sheet]:
    series, where = panels.middle
    found = {}
    for row, repetitions in by_row([row for row in series if row.estimate("accuracy")["n"]], "nodes", ["accuracy"]):
        scores = np.zeros(0)
        for nodes in repetitions:
            if len(scores) < _MOST_SCORES:
                scores = np.append(scores, nodes["accuracy"][np.isfinite(nodes["accuracy"])])
        if len(scores) > 1:
            found[row] = _box(scores)
    caption = f"Accuracy on each honest node's own test rows, over nodes and repetitions: {_BOX}.{where}"
    yield from _boxes("accuracy_by_node", caption, series, found, Metric("Accuracy of a node", PERCENT), [])


def _box(values: np.ndarray) -> Box:
    return np.quantile(values, [0, 0.25, 0.5, 0.75, 1]), values.copy() if len(values) <= _MOST_DOTS else np.zeros(0)


def _boxes(
    name: str, caption: str, series: dict[Row, Series], boxes: dict[Row, Box], shown: Metric, reaching: list[float]
) -> Iterator[Sheet]:
    if not boxes:
        return
    sheet = Sheet(name, caption, rows=[series[row].label for row in boxes])
    values = [quantiles for quantiles, _ in boxes.values()]
    sheet.scale("x", shown, [*values, reaching], spans(values, 300))
    axes = sheet.axes[0]
    for at, (row, ((least, lower, median, upper, most), dots)) in enumerate(boxes.items()):
        colour = series[row].style.colour
        axes.add_collection(bars([(at, lower, upper)], f"{colour}44"))
        axes.plot([least, most], [at, at], color=colour, linewidth=0.7)
        axes.plot([median] * 2, [at - 0.33, at + 0.33], color=colour, linewidth=2, solid_capstyle="butt", clip_on=False)
        scatter = (np.arange(len(dots)) * 0.618 % 1 - 0.5) * 0.5
        axes.plot(dots, at + scatter, "o", color=colour, markersize=2, markeredgewidth=0, clip_on=False)
    yield sheet
