"""Limits and ticks of an axis, in human units."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from netsim.study.report.metrics import PERCENT, PLAIN, Metric


class Scale(NamedTuple):
    title: str
    limits: tuple[float, float]
    ticks: list[float]
    labels: list[str]
    kind: str = "linear"
    formulas: bool = False  # whether the labels may hold TeX, and so hold no text of the user's


def finite(values: Iterable[Any], positive: bool = False) -> np.ndarray:
    flat = np.concatenate([np.zeros(0), *(np.ravel(each) for each in values)])
    return flat[(np.abs(flat) < 1e100) & ((flat > 0) | (not positive))]


def spans(values: Iterable[Any], factor: float) -> bool:
    """Whether the values call for a logarithmic axis."""
    flat = finite(values)
    return bool(len(flat) and flat.min() > 0 and flat.max() >= factor * flat.min())


def scaled(shown: Metric, values: Iterable[Any], log: bool = False, most_ticks: int = 6) -> Scale:
    """A scale that holds `values`."""
    flat, title = finite(values, log), shown.axis or shown.title
    low, high = (flat.min(), flat.max()) if len(flat) else (1.0, 1.0)
    if log:
        margin = max((high / low) ** 0.04, 1.15)
        low, high = low / margin, high * margin
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for steps in ((1,), (1, 3), (1, 2, 5)):
            ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
            if len(ticks) >= 3:
                break
        ticks = ticks[:: math.ceil(len(ticks) / most_ticks) or 1]
        return Scale(title, (low, high), ticks, [_with_unit(shown, tick) for tick in ticks], "log", True)
    size, symbol = shown.unit(max(abs(low), abs(high)))
    if high - low <= 1e-6 * abs(high):  # rather than magnify rounding errors
        low, high = min(low, 0), max(high, 0) or (size if low == 0 else 0)
    low = 0 if 0 < low < high / 5 else low
    margin = (high - low) * 0.04
    limits = (low - margin * (low != 0), high + margin)
    locator = MaxNLocator(most_ticks, steps=[1, 2, 5, 10], integer=shown.title == "Round")
    ticks = [tick * size for tick in locator.tick_values(limits[0] / size, limits[1] / size)]
    ticks = [tick for tick in ticks if limits[0] <= tick <= limits[1]]
    labels = [_number(tick / size) for tick in ticks]
    if not any("$" in label for label in labels):
        decimals = max((len(label.partition(".")[2]) for label in labels), default=0)
        labels = [f"{tick / size:z.{decimals}f}".replace("-", "\N{MINUS SIGN}") for tick in ticks]
    return Scale(title + f" ({symbol})" * bool(symbol), limits, ticks, labels, formulas=True)


def _with_unit(shown: Metric, value: float) -> str:
    size, symbol = shown.unit(value)
    size, symbol = (1, "s") if symbol == "h" else (size, symbol)
    return _number(value / size) + " " * (shown.units not in (PLAIN, PERCENT)) + symbol


def _number(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e5:
        mantissa, power = f"{value:.3e}".split("e")
        return "$" + rf"{float(mantissa):g}\times" * (float(mantissa) != 1) + f"10^{{{int(power)}}}$"
    return f"{value + 0.0:.7g}".replace("-", "\N{MINUS SIGN}")
