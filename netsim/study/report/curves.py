"""Learning curves: means over repetitions, with 95% bands."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from netsim.study.report import lemma
from netsim.study.report.comparison import Columns, Row, by_row
from netsim.study.report.metrics import metric
from netsim.study.report.scales import Scale, finite, spans
from netsim.study.report.sheet import SMALL, Sheet
from netsim.study.report.styles import Panels, Series, Style
from netsim.study.statistics import half_width

_MOST_POINTS = 1000
_MOST_UNPOOLED = 100
_AGAINST = {"round": "", "virtual_time_s": "_time", "bytes_sent": "_bytes"}  # and how each figure's name ends
_LEARNING = ("regret", "accuracy", "auc", "loss")
_ERRORS = ("false_trust", "false_distrust")
_TARGET = Style("#777777", (0, (1, 2)))


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    width: np.ndarray
    cut: bool = False  # whether some repetitions went on much longer


Curves = dict[tuple[str, str], dict[Row, Curve]]  # by the metric and what it is drawn against


def averaged(repetitions: list[tuple[np.ndarray, np.ndarray]], partial: bool = False) -> Curve | None:
    """Interpolates each (x, y) linearly, and only where all have data, so that every point has the same repetitions.

    Where they share no stretch, the curve is the mean of their last points. A NaN leaves a gap, unless `partial`.
    """
    lines = []
    for x, y in repetitions:
        last = np.append(x[1:] > x[:-1], True)  # of several evaluations at one x
        lines.append((x[last], y[last]))
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    if start <= end:
        grid = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in lines]))
        if len(grid) > _MOST_POINTS:  # dense at the start, where a logarithmic axis magnifies
            places = [space(1, len(grid), _MOST_POINTS // 4) for space in (np.linspace, np.geomspace)]
            grid = grid[np.unique(np.concatenate(places).round().astype(int)) - 1]
        values = np.array([np.interp(grid, x, y) for x, y in lines])
    else:
        grid, values = np.mean([x[-1:] for x, _ in lines], 0), np.array([y[-1:] for _, y in lines])
    values[~(np.abs(values) < 1e100)] = np.nan
    with warnings.catch_warnings(action="ignore"):
        count = np.isfinite(values).sum(0)
        mean, deviation = np.nanmean(values, 0), np.nanstd(values, 0, ddof=1)
    if not partial:
        mean[count < len(lines)] = np.nan
    if np.isnan(mean).all():
        return None
    counts, which = np.unique(count, return_inverse=True)
    width = deviation * half_width(1.0, counts)[which] if len(lines) > 1 else deviation
    return Curve(grid, mean, width, start <= end < 0.9 * max(x[-1] for x, _ in lines))


def _pooled(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means over stretches that grow with x, since the rate of a rare error flickers between zero and one message."""
    if len(x) <= _MOST_UNPOOLED:
        return x, y
    starts, known = np.unique((np.linspace(0, 1, 60, endpoint=False) ** 2 * len(x)).astype(int)), np.isfinite(y)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.where(known, y, 0), starts) / np.add.reduceat(known * 1, starts)
    return np.add.reduceat(x, starts) / np.diff([*starts, len(x)]), means


def read_curves(panels: Panels) -> Curves:
    comparison = panels.comparison
    leading = [name for name in comparison.metrics if name in _LEARNING]
    leading = leading or [name for name in _LEARNING if comparison.has(name)][:1]
    wanted = [(name, against) for name in leading for against in _AGAINST]
    wanted += [(name, "round") for name in ("loss", "violation", *_ERRORS) if name not in leading]
    curves: Curves = {}
    for row, group in by_row(panels.series, "rounds", list(dict.fromkeys(*pair for pair in wanted))):
        repetitions: list[Columns] = list(group)
        for name, against in wanted:
            if name in row.entry["metrics"] and name in repetitions[0]:
                lines = [(each[against].astype(float), each[name].astype(float)) for each in repetitions]
                lines = [_pooled(*line) for line in lines] if name in _ERRORS else lines
                if curve := averaged(lines, name in _ERRORS):
                    curves.setdefault((name, against), {})[row] = curve
    # A run that is evaluated only at its end has a cost to show, but no course.
    return {
        pair: curves[pair]
        for pair in wanted
        if pair in curves and (pair[1] != "round" or any(len(curve.x) > 1 for curve in curves[pair].values()))
    }


def learning(panels: Panels, curves: Curves) -> Iterator[Sheet]:
    for (name, against), found in curves.items():
        if name not in _ERRORS and any(curve.x[-1] > 0 for curve in found.values()):
            yield _learning(panels, name, against, found)


def _learning(panels: Panels, name: str, against: str, curves: dict[Row, Curve]) -> Sheet:
    shown, along = metric(name), metric(against)
    log_x = spans([curve.x[-1] for curve in curves.values() if curve.x[-1] > 0], 5 if against == "bytes_sent" else 10)
    caption = f"{shown.axis} by {along.title.lower()}.{_bands(curves)}{panels.note}"
    if any(curve.cut for curve in curves.values()):
        caption += " A curve ends where its shortest repetition does."
    if not shown.higher_is_better and 0 < sum(bool(row.diverged) for row in curves) < len(curves):
        caption += " Where an arm diverged, it may lie off the scale."
    if name == "violation":
        caption += " At or below zero, the constraints hold on average."
    legend = _legend(panels, curves)
    targets = {panels.comparison.settings[row]["target"] for row in curves} - {None} if name == "accuracy" else set()
    legend |= {"target": _TARGET} if len(targets) == 1 and "target" not in legend else {}
    sheet = Sheet(name + _AGAINST[against], caption, list(panels.by_title), legend)
    bounded = shown.higher_is_better
    sound = [curve for row, curve in curves.items() if bounded or not row.diverged] or list(curves.values())
    log_y = not bounded and spans([curve.mean for curve in sound], 20)
    values = [curve.mean for curve in sound]
    spread = np.ptp(finite(values))
    for curve in sound:  # an early band can dwarf the curves, but the last always fits
        reach = np.minimum(curve.width, np.fmax(spread / 10, curve.width[-1]))
        edges = [curve.mean + reach] + [curve.mean - reach] * (not log_y)
        values += [
            edge.clip(0 if finite([curve.mean]).min() >= 0 else None, 1 if bounded else np.inf) for edge in edges
        ]
    sheet.scale("x", along, [curve.x for curve in curves.values()] + [0] * (not log_x), log_x)
    sheet.scale("y", shown, [*values, *targets], log_y)
    for axes, panel in zip(sheet.axes, panels.by_title.values(), strict=True):
        if legend.get("target") is _TARGET:
            axes.axhline(*targets, color=_TARGET.colour, linestyle=_TARGET.dash, linewidth=1)
        _draw(axes, panel, curves, (0, 1) if bounded else (-np.inf, np.inf), log_x)
    return sheet


def misclassification(panels: Panels, curves: Curves) -> Iterator[Sheet]:
    """Both error rates of each panel that weighs evidence."""
    found = {name: curves[name, "round"] for name in _ERRORS if (name, "round") in curves}
    both = {row: curve for each in found.values() for row, curve in each.items()}
    chosen = [(title, panel) for title, panel in panels.by_title.items() if any(each.row in both for each in panel)]
    if not chosen:
        return
    chosen = chosen if len(chosen) <= 2 else [chosen[0], chosen[-1]]
    evidence = {row: trust for row in both if (trust := lemma.evidence(panels.comparison, row))}
    caption = "The share of attackers' messages that are trusted (false trust), and of honest ones that are not "
    caption += f"(false distrust).{_bands(both)} The scale is linear near zero."
    caption += f" Beyond {_MOST_UNPOOLED} evaluations, neighbouring ones are averaged."
    legend = _legend(panels, both)
    if evidence:
        caption += " Lemma 1's bound is for the cumulative rule."
        legend |= lemma.legend({panels.series[row].label: panels.series[row].style for row in evidence})
    caption += f" {len(chosen)} of the points are shown." * (len(chosen) < len(panels.by_title))
    cells = [(title, panel, name) for title, panel in chosen for name in found]
    titles = [", ".join(filter(None, [metric(name).title, title])) for title, _, name in cells]
    sheet = Sheet("misclassification", caption, titles, legend)
    least = finite([curve.mean for each in found.values() for curve in each.values()], positive=True).min(initial=0.01)
    powers = range(max(int(np.floor(np.log10(least))), -5), 1)
    ticks = [0, *(10.0**power for power in powers)]
    labels = [f"{tick * 100:g}" for tick in ticks]
    sheet.scale("x", metric("round"), [0, *(curve.x for curve in both.values())])
    limits = (-ticks[1] / 4, 1.4)
    sheet.axis("y", Scale("Misjudged messages (%)", limits, ticks, labels, "symlog"), linthresh=ticks[1], linscale=0.6)
    for axes, (_, panel, name) in zip(sheet.axes, cells, strict=True):
        _draw(axes, panel, found[name], (0, 1), thickness=1.0)
        for each in panel:
            if each.row in evidence and each.row in found[name]:
                rounds = np.linspace(1, max(found[name][each.row].x[-1], 1), 200)
                bound = lemma.by_round(evidence[each.row], rounds)[_ERRORS.index(name)]
                axes.plot(rounds, bound, color=each.style.colour, linestyle=lemma.DASH, linewidth=1.2, zorder=4)
    yield sheet


def _bands(curves: dict[Row, Curve]) -> str:
    return " Means with 95% intervals." * any(row.repetitions > 1 for row in curves)


def _legend(panels: Panels, curves: dict[Row, Curve]) -> dict[str, Style]:
    legend: dict[str, Style] = {}
    for row, each in panels.series.items():
        if not (curve := curves.get(row)):
            continue
        # With several panels an arm may diverge in only some, and still has one key.
        label = each.label if len(panels.by_title) == 1 else row.label
        legend.setdefault(label, each.style if _sparse(curve) else replace(each.style, marker=""))
    return {} if list(legend) == ["default"] else legend


def _sparse(curve: Curve) -> bool:
    return bool(np.isfinite(curve.mean).sum() <= 12)


def _draw(
    axes: Axes,
    panel: list[Series],
    curves: dict[Row, Curve],
    possible: tuple[float, float],
    log_x: bool = False,
    thickness: float | None = None,
) -> None:
    for each in reversed(panel):  # the first arm on top
        if not (curve := curves.get(each.row)):
            continue
        style, kept = each.style, (curve.x > 0) | (not log_x)
        x, mean, width = curve.x[kept], curve.mean[kept], curve.width[kept]
        if not kept.any():  # a logarithmic axis has no zero
            x, mean, width = np.array(axes.get_xlim()[:1]), curve.mean[-1:], curve.width[-1:]
            axes.text(x[0], mean[0], "  at 0", color=style.colour, size=SMALL, va="center_baseline")
        low, high = (mean - width).clip(*possible), (mean + width).clip(*possible)
        if len(x) == 1:
            axes.plot([x[0]] * 2, [low[0], high[0]], color=style.colour, linewidth=0.8, zorder=3)
        elif np.isfinite(width).any() and not (each.row.diverged and np.isinf(possible[1])):  # it would fill the panel
            axes.fill_between(x, low, high, color=style.colour, alpha=0.16, linewidth=0)
        marker = style.marker if _sparse(curve) else ""
        axes.plot(
            x,
            mean,
            color=style.colour,
            linestyle=style.dash,
            marker=marker,
            linewidth=thickness,
            clip_on=len(x) > 1 or bool(each.row.diverged),
        )
