"""Final values over swept keys: lines and heat maps."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.transforms import offset_copy

from netsim.study.folder import slug
from netsim.study.report import lemma
from netsim.study.report.comparison import Comparison, Row, one_line, spelled
from netsim.study.report.metrics import MISSING, PERCENT, Metric, metric
from netsim.study.report.scales import Scale, finite, scaled, spans
from netsim.study.report.sheet import SMALL, Sheet, drawable, width
from netsim.study.report.styles import MOST_PANELS, MOST_SERIES, Style, arm_styles, evenly
from netsim.study.report.swept import Dimension, Level, dimensions, level_text, worst

_MOST_MARKERS = 25
_MARKS = {"*": "diverged", "\N{DAGGER}": "in only some repetitions"}
_DOUBTFUL = Style("#777777", "none", "o", hollow=True)
_NEVER = Style("#777777", "none", "x")


def sweep_figures(comparison: Comparison, bounds: dict[Row, float]) -> Iterator[Sheet]:
    """`bounds` are those on T_f."""
    swept = dimensions(comparison)
    names = [name for name in comparison.metrics if comparison.has(name)]
    for name in names if swept else []:
        rows = worst(comparison, name) if comparison.worst_over else [row for row in comparison.rows if row.values]
        leading = name in (names[0], "t_f", "regret")
        if comparison.worst_over and name == names[0]:
            yield _worst_map(comparison, rows, name, swept)
        alongs = [each for each in swept if leading or _varies(rows, name, each, swept)]
        alongs = alongs or swept[:1] * (name in comparison.asked)
        for along in alongs[: 1 + leading]:
            if along is alongs[0] or along.numbers:
                yield _lines(comparison, rows, name, along, swept, bounds if name == "t_f" else {})
        if len(swept) > 1 and leading and not comparison.worst_over:
            yield _map(comparison, rows, name, swept)


def _shown(comparison: Comparison, name: str) -> Metric:
    shown = metric(name)
    axis = shown.axis or shown.title
    return (
        replace(shown, axis=f"Worst {axis if name == 't_f' else axis[:1].lower() + axis[1:]}")
        if comparison.worst_over
        else shown
    )


def _marks(row: Row, name: str) -> str:
    return "*" * bool(row.diverged) + "\N{DAGGER}" * row.partial(name)


def _varies(rows: list[Row], name: str, along: Dimension, swept: list[Dimension]) -> bool:
    """By more than a few per cent, for some arm and some value of the other keys."""
    lines: dict[tuple[Any, ...], list[float]] = {}
    for row in rows:
        lines.setdefault((row.label, *(each.of(row) for each in swept if each is not along)), []).append(row.mean(name))
    values = (finite([line]) for line in lines.values())
    return any(len(line) and np.ptp(line) > 0.02 * np.abs(line).max() for line in values)


def _grouped(rows: list[Row], by: list[Dimension]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        values = {key: value for each in by for key, value in zip(each.names, each.of(row), strict=True)}
        groups.setdefault(spelled(values), []).append(row)
    return groups


def _few(groups: dict[str, list[Row]], most: int) -> tuple[dict[str, list[Row]], str]:
    note = f" {most} of {len(groups):,} combinations of the other keys are shown." * (len(groups) > most)
    return {title: groups[title] for title in evenly(list(groups), most)}, note


def _lines(
    comparison: Comparison,
    rows: list[Row],
    name: str,
    along: Dimension,
    swept: list[Dimension],
    bounds: dict[Row, float],
) -> Sheet:
    shown, others = _shown(comparison, name), [each for each in swept if each is not along]
    groups, note = _few(_grouped(rows, others), MOST_PANELS)
    if len(comparison.labels) == 1:
        styles, panels = {title: Style.numbered(at) for at, title in enumerate(groups)}, {"": groups}
    else:
        styles = dict(list(arm_styles(comparison).items())[:MOST_SERIES])
        note += f" The first {MOST_SERIES} arms are shown." * (len(comparison.labels) > MOST_SERIES)
        panels = {
            title: {label: [row for row in group if row.label == label] for label in styles}
            for title, group in groups.items()
        }
    drawn = [row for panel in panels.values() for line in panel.values() for row in line]
    caption = f"{shown.title} by {along.title}"
    caption += f", the worst over {one_line(comparison.worst_over)}" * bool(comparison.worst_over)
    caption += "." + " Means with 95% intervals." * any(row.repetitions > 1 for row in drawn) + note
    lines = [(label, line) for panel in panels.values() for label, line in panel.items()]
    present = {label for label, line in lines if any(name in row.entry["metrics"] for row in line)}
    legend = {label: style for label, style in styles.items() if label and label in present}
    valued = [row for row in drawn if not row.absence(name)]
    if doubts := [_MARKS[mark] for mark in _MARKS if any(mark in _marks(row, name) for row in valued)]:
        legend[" or ".join(doubts)] = _DOUBTFUL
    if absences := sorted({row.absence(name) for row in drawn} - {"", MISSING}):
        caption += f" A cross on the upper edge: {' or '.join(absences)}, in every repetition."
        legend[" or ".join(absences)] = _NEVER
    if bounds:
        caption += " Dashed: the bound on the mean that follows from Lemma 1, summed over links and rounds."
        legend |= lemma.legend({label: styles[label] for label, line in lines if bounds.keys() & line})
    key = re.sub(r"\W+", "_", along.names[0])
    sheet = Sheet(slug(f"{name}_by_{key}"), caption, list(panels), legend)
    places = _along(sheet, along)
    values = [row.mean(name) for row in drawn] + [bounds.get(row, np.nan) for row in drawn]
    log = not shown.higher_is_better and spans([values], 4 if bounds else 20)
    reach = [row.mean(name) + side * (row.estimate(name)["ci95"] or 0) for row in drawn for side in (1, -1)]
    if log:  # an interval that nears zero would stretch the axis without end
        reach = np.maximum(reach, np.repeat(values[: len(drawn)], 2) / 3).tolist()
    possible = (-np.inf if min(finite([values]), default=0) < 0 else 0, 1 if shown.higher_is_better else np.inf)
    held = finite([values, np.clip(reach, *possible)], log)
    if absences and len(held):  # room for the crosses
        held = np.append(
            held, held.max() * (held.max() / held.min()) ** 0.15 if log else held.max() + 0.15 * np.ptp(held)
        )
    sheet.scale("y", shown, [held], log)
    for axes, panel in zip(sheet.axes, panels.values(), strict=True):
        for at, (label, line) in reversed(list(enumerate(panel.items()))):
            by_level, style = {along.of(row): row for row in line}, styles[label]
            cells = [by_level.get(level) for level in along.levels]
            x = np.array([places[level] for level in along.levels], float)
            if not along.numbers:  # nothing lies between names, so marks stand side by side and unjoined
                x += (at - (len(panel) - 1) / 2) * min(0.12, 0.7 / len(panel))
            mean, half = (_each(cells, lambda row, part=part: row.estimate(name)[part]) for part in ("mean", "ci95"))  # type: ignore[misc]
            doubtful = _each(cells, lambda row: len(_marks(row, name))) > 0
            marker = style.marker if len(x) <= _MOST_MARKERS or not along.numbers else ""
            dash = style.dash if along.numbers else "none"
            if np.isfinite(half).any():
                axes.vlines(x, *np.clip([mean - half, mean + half], *possible), color=style.colour, linewidth=0.7)
            axes.plot(x, mean, color=style.colour, linestyle=dash, marker=marker)
            if doubtful.any():
                axes.plot(x[doubtful], mean[doubtful], style.marker, color=style.colour, markerfacecolor="white")
            if (absent := _each(cells, lambda row: row.absence(name) not in ("", MISSING)) > 0).any():
                edge = offset_copy(axes.get_xaxis_transform(), sheet.figure, y=-3.5 * at, units="points")
                axes.plot(x[absent], [1] * absent.sum(), "x", color=style.colour, transform=edge, clip_on=False)
            if np.isfinite(bound := _each(cells, bounds.get)).any():
                axes.plot(
                    x,
                    bound,
                    color=style.colour,
                    linestyle=lemma.DASH if along.numbers else "none",
                    marker="_",
                    linewidth=1,
                )
    return sheet


def _each(cells: list[Row | None], value: Callable[[Row], Any]) -> np.ndarray:
    return np.array([row and value(row) for row in cells], float)


def _along(sheet: Sheet, along: Dimension) -> dict[Level, float]:
    """Sets the horizontal axis, whose ticks are swept values as the user wrote them. Returns each level's place."""
    places = along.numbers or {level: float(at) for at, level in enumerate(along.levels)}
    x = np.array([places[level] for level in along.levels])
    log = bool(along.numbers) and spans([x], 8) and np.ptp(np.diff(x)) > 1e-6 * np.ptp(x) * (len(x) > 2)
    even = np.log(x) if log else x
    margin = np.ptp(even) * 0.07 if along.numbers else 0.5
    low, high = even[0] - margin, even[-1] + margin
    limits = (np.exp(low), np.exp(high)) if log else (low, high)
    ticks, labels = _legible(sheet, (even - low) / (high - low), along)
    scale = Scale(along.axis, limits, x[ticks].tolist(), labels, "log" if log else "linear")
    sheet.axis("x", scale, grid=bool(along.numbers))
    return places


def _legible(sheet: Sheet, places: np.ndarray, along: Dimension) -> tuple[list[int], list[str]]:
    """The levels whose labels do not collide at these shares of a panel's width. Names all stay, if need be slanted."""
    texts = [drawable(level_text(level), 30) for level in along.levels]
    room = sheet.axes[0].get_position().width * sheet.width
    if len(texts) <= 24:
        halves = np.array([width(text, SMALL) / 2 + 0.04 for text in texts])
        if (np.diff(places) * room >= halves[1:] + halves[:-1]).all():
            return list(range(len(texts))), texts
        if not along.numbers or (len(texts) <= 8 and np.diff(places).min() * room > 0.2):
            sheet.slant(2 * halves.max())
            return list(range(len(texts))), texts
    kept, edge = [], -np.inf
    for at in _spaced(texts, int(room / 0.55)) if len(texts) > 24 else range(len(texts)):
        half = width(texts[at], SMALL) / 2 + 0.08
        if places[at] * room - half >= edge:
            kept.append(at)
            edge = places[at] * room + half
    return kept, [texts[at] for at in kept]


def _spaced(texts: list[str], most: int) -> range:
    """At a regular step, of which the one with the shortest labels."""
    step = math.ceil(len(texts) / most)
    choices = [range(0, len(texts), each) for each in range(step, 2 * step)]
    return min(choices, key=lambda places: max(len(texts[at]) for at in places))


def _worst_map(comparison: Comparison, rows: list[Row], name: str, swept: list[Dimension]) -> Sheet:
    groups, note = _few(_grouped(rows, swept[1:]), MOST_PANELS)
    caption = f"{metric(name).title} of each arm by {swept[0].title}: the worst over {one_line(comparison.worst_over)}."
    if any(each.failures for each in comparison.results):
        note += " Failed points are left out, so the true worst may be worse."
    return _heat(
        slug(f"worst_{name}"),
        caption + note,
        name,
        _shown(comparison, name),
        groups,
        swept[0],
        comparison.labels,
        lambda row: row.label,
    )


def _map(comparison: Comparison, rows: list[Row], name: str, swept: list[Dimension]) -> Sheet:
    across, down, *rest = swept
    groups: dict[str, list[Row]] = {}
    for title, group in _grouped(rows, rest).items():
        for row in group:
            groups.setdefault(", ".join(filter(None, [row.label * (row.label != "default"), title])), []).append(row)
    groups, note = _few(groups, MOST_PANELS)
    caption = f"{metric(name).title} by {across.title} and {down.title}.{note}"
    levels = [level_text(level) for level in reversed(down.levels)]
    return _heat(
        slug(f"heatmap_{name}"),
        caption,
        name,
        metric(name),
        groups,
        across,
        levels,
        lambda row: level_text(down.of(row)),
        down.axis,
    )


def _brief(shown: Metric, value: float) -> str:
    """For a cell of a heat map, whose colour bar has the per cent sign. There, 0.610 would pass for 61%."""
    if shown.units is PERCENT:
        return f"{value * 100:.1g}" if 0 < abs(value) < 0.001 else f"{value * 100:.1f}"
    number, _, symbol = shown.written(value)
    return number + symbol


def _heat(
    figure: str,
    caption: str,
    name: str,
    shown: Metric,
    groups: dict[str, list[Row]],
    across: Dimension,
    labels: list[str],
    label_of: Callable[[Row], str],
    down_title: str = "",
) -> Sheet:
    lines = {label: at for at, label in enumerate(labels)}
    columns = {level: at for at, level in enumerate(across.levels)}
    cells = [{(lines[label_of(row)], columns[across.of(row)]): row for row in group} for group in groups.values()]
    values = [row.mean(name) for panel in cells for row in panel.values()]
    widest = 4.8 if len(groups) == 1 else 2.6 if len(groups) in (2, 4) else 2.0
    size = (float(np.clip(0.55 * len(columns), 2.0, widest)), float(np.clip(0.3 * len(labels), 1.5, 3.6)))
    named = _spaced(labels, int(size[1] / 0.2))
    rows = [label * (at in named) for at, label in enumerate(labels)]
    sheet = Sheet(figure, caption, list(groups), rows=rows, rows_title=down_title, size=size, right=0.95)
    log = not shown.higher_is_better and spans([values], 20)
    scale = scaled(shown, [values], log)
    norm = (LogNorm if log else Normalize)(*scale.limits)
    remarks: dict[str, str] = {}
    written = size[0] / len(columns) >= 0.3 and size[1] / len(labels) >= 0.16
    for axes, panel in zip(sheet.axes, cells, strict=True):
        grid = np.full((len(labels), len(columns)), np.nan)
        for place, row in panel.items():
            grid[place] = row.mean(name)
        colours = "viridis" if shown.higher_is_better else "viridis_r"  # bright is good
        edges = (np.arange(count + 1) - 0.5 for count in reversed(grid.shape))
        mesh = axes.pcolormesh(*edges, grid, cmap=colours, norm=norm, edgecolors="face", linewidth=0.2)
        axes.set_facecolor("#eeeeee")
        axes.spines[:].set_visible(False)
        for (y, x), row in panel.items() if written else ():
            marks = _marks(row, name)
            text = row.absence(name) or _brief(shown, grid[y, x]) + marks
            remarks |= {mark: _MARKS[mark] for mark in marks if not row.absence(name)}
            dark = np.isfinite(grid[y, x]) and np.dot(mesh.to_rgba(grid[y, x])[:3], [0.3, 0.59, 0.11]) < 0.5
            points = min(SMALL, 125 * size[0] / len(columns) / len(text))
            axes.text(x, y, text, ha="center", va="center_baseline", size=points, color="white" if dark else "black")
    kept, texts_across = _legible(sheet, (np.arange(len(columns)) + 0.5) / len(columns), across)
    sheet.axis("x", Scale(across.axis, (-0.5, len(columns) - 0.5), list(kept), texts_across), grid=False)
    bar = sheet.figure.colorbar(mesh, sheet.colour_bar())
    bar.set_ticks(scale.ticks, labels=scale.labels, parse_math=True)
    bar.minorticks_off()
    bar.ax.spines[:].set_visible(False)
    sheet.title("right", scale.title)
    if remarks:
        sheet.stamp("   ".join(f"{mark} {text}" for mark, text in sorted(remarks.items())))
    return sheet
