"""A figure with its panels, legend and scales.

Margins and ticks are worked out here, once, because matplotlib's layout engines draw a figure several times.
Lengths are in inches.
"""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import NullLocator
from matplotlib.transforms import Affine2D

from netsim.study.report.metrics import Metric, metric
from netsim.study.report.scales import Scale, scaled
from netsim.study.report.styles import Style

DPI = 200
BLOCK = "block"  # a dash for the legend's key of an area

_POINTS, SMALL = 10.5, 9.5
_LINE, _LEFT = 0.175, 0.74
_LONGEST, _LONGEST_ROW = 44, 36  # characters of a name
_LOOK: dict[Any, Any] = {
    "font.family": "STIXGeneral",  # matches the Times of papers, and embeds several times faster than the default
    "mathtext.fontset": "stix",
    "font.size": _POINTS,
    "text.parse_math": False,  # names with dollars stay text
    "pdf.fonttype": 42,  # publishers refuse type 3
    "axes.titlesize": _POINTS,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
} | {f"{axis}tick.{key}": value for axis in "xy" for key, value in (("labelsize", SMALL), ("major.width", 0.6))}


@contextmanager
def look() -> Iterator[None]:
    """netsim's style in place of the user's, which returns afterwards."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_LOOK)
        yield


def drawable(text: str, longest: int = _LONGEST) -> str:
    """Shortened in the middle, and with codes for the characters that the font lacks."""
    font = get_font(findfont(FontProperties()))
    text = "".join(each if font.get_char_index(ord(each)) else ascii(each)[1:-1] for each in text)
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def _row(name: str) -> str:
    """A long name of a sweep's point takes a line for each key, since a cut would hide a value."""
    lines = name.split(", ", 3) if len(name) > _LONGEST_ROW else [name]
    return "\n".join(drawable(line, _LONGEST_ROW) for line in lines)


def width(text: str, points: float = _POINTS) -> float:
    sizes = (
        text_to_path.get_text_width_height_descent(line, FontProperties(size=points), False)[0]
        for line in text.split("\n")
    )
    return max(sizes) / 72


class Sheet:
    def __init__(
        self,
        name: str,
        caption: str,
        titles: Sequence[str] = ("",),
        legend: Mapping[str, Style] = {},
        *,
        rows: Sequence[str] = (),
        rows_title: str = "",
        size: tuple[float, float] | None = None,
        gap: float = 0.3,
        right: float = 0.25,
        framed: bool = True,
    ) -> None:
        """`rows` are names down the vertical axis, which all panels share. `size` is that of a panel."""
        self.name, self.caption = name, caption
        count, rows = len(titles), [drawable(row, _LONGEST_ROW) if size else _row(row) for row in rows]
        across, down = size or ((3.9, 2.45) if count == 1 else (2.85, 2.0) if count in (2, 4) else (2.0, 1.6))
        down = (
            max(0.6, len(rows) * (0.25 + _LINE * max(row.count("\n") for row in rows))) if rows and not size else down
        )
        self._columns = 2 if count == 4 or across > 2.5 else 3
        self._columns = 1 if across > 4 else min(count, self._columns)
        lines = math.ceil(count / self._columns)
        left = (
            max(width(row, SMALL) for row in rows) + 0.2 + 0.25 * bool(rows_title) if rows else _LEFT if framed else 0.1
        )
        across = max(2.4, across + _LEFT - left) if rows and count == 1 and not size else across
        wrapped = [_wrapped(title, across) for title in titles]
        head = max(title.count("\n") + 1 for title in wrapped) * _LINE + 0.1 if any(titles) else 0.06
        gap, bottom = (gap, 0.5) if framed else (0.1, 0.05)
        keys = {drawable(label, 60): style for label, style in legend.items()}
        self.width = left + self._columns * (across + gap) - gap + right
        self.width = max([self.width, *(width(label) + 0.6 for label in keys)])
        places, legend_height = _flowed(list(keys), left, self.width)
        self.height = bottom + lines * (down + head + gap) - gap + legend_height + 0.08
        self.figure = Figure((self.width, self.height), DPI)
        self._area = (left, bottom, self._columns * (across + gap) - gap, lines * (down + head + gap) - gap - head)
        self.axes: list[Axes] = []
        self._slanted: dict[str, Any] = {}
        self._shift = Affine2D()  # of what was placed before the figure grew
        for at, title in enumerate(wrapped):
            line, column = divmod(at, self._columns)
            x, y = left + column * (across + gap), bottom + (lines - 1 - line) * (down + head + gap)
            self.axes.append(axes := self.add_axes(x, y, across, down))
            axes.set_title(title, pad=4, linespacing=1.2)
            axes.set_autoscale_on(False)
            if rows:
                axes.set_ylim(len(rows) - 0.5, -0.5)
                named = {row: label for row, label in enumerate(rows) if label and column == 0}
                axes.set_yticks(list(named), list(named.values()), linespacing=1.0)
                axes.tick_params(axis="y", length=0)
            if not framed:
                axes.set_axis_off()
        for (label, style), (x, y) in zip(keys.items(), places, strict=True):
            self._key(label, style, x, self.height - y)
        if rows_title:
            self.title("y", rows_title)

    def add_axes(self, x: float, y: float, across: float, down: float) -> Axes:
        axes = self.figure.add_axes((x / self.width, y / self.height, across / self.width, down / self.height))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_label_coords(0, 0)  # or else every draw measures the ticks to place an empty label
        return axes

    def colour_bar(self) -> Axes:
        """Room for one, in the right margin."""
        x, y, across, down = self._area
        return self.add_axes(x + across + 0.12, y, 0.12, down)

    def scale(self, which: Literal["x", "y"], shown: Metric, values: Iterable[Any], log: bool = False) -> None:
        """Gives every panel an axis that holds `values`."""
        self.axis(which, scaled(shown, values, log, 7 if len(self.axes) == 1 else 6 - (which == "x" and log) * 2))

    def axis(self, which: Literal["x", "y"], scale: Scale, grid: bool = True, **options: Any) -> None:
        slant = self._slanted if which == "x" else {}
        for at, axes in enumerate(self.axes):
            axis = axes.xaxis if which == "x" else axes.yaxis
            if scale.kind != "linear":
                getattr(axes, f"set_{which}scale")(scale.kind, **options)
                axis.set_minor_locator(NullLocator())
            getattr(axes, f"set_{which}lim")(*scale.limits)
            axis.grid(grid)
            labels = scale.labels if which == "x" or at % self._columns == 0 else [""] * len(scale.ticks)
            axis.set_ticks(scale.ticks, labels, parse_math=scale.formulas, **slant)
        self.title(which, scale.title)

    def title(self, side: Literal["x", "y", "right"], title: str) -> None:
        """Of an axis that the panels share."""
        (x, y, across, down), title = self._area, drawable(title, 60)
        if side == "x":
            self._text(x + across / 2, 0.06, title, ha="center", va="bottom")
        else:
            edge = {"y": 0.13, "right": self.width - 0.13}[side]
            self._text(edge, y + down / 2, title, ha="center", va="center", rotation=90)

    def slant(self, longest: float) -> None:
        """The labels of the horizontal axis, which only the lowest panels then have."""
        self._grow(below=max(0, longest * 0.6 - 0.05))
        for at, axes in enumerate(self.axes):
            axes.tick_params(axis="x", labelbottom=at + self._columns >= len(self.axes))
        self._slanted = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}

    def stamp(self, remark: str) -> None:
        """On the figure itself, so that it goes wherever the figure goes."""
        self._grow(above=_LINE)
        self._text(self.width - 0.08, self.height - 0.05, remark, ha="right", va="top", size=SMALL, color="#555555")

    def png(self) -> bytes:
        return self._saved("png", metadata={"Software": None}, pil_kwargs={"compress_level": 3})

    def pdf(self) -> bytes:
        return self._saved("pdf", metadata={"CreationDate": None})

    def _saved(self, format: str, **options: Any) -> bytes:
        self.figure.savefig(buffer := io.BytesIO(), format=format, **options)
        return buffer.getvalue()

    def _text(self, x: float, y: float, text: str, **options: Any) -> None:
        if formula := text.removeprefix("Worst ") == metric("t_f").axis:
            text = text.replace("T_f", "$T_f$")
        self.figure.text(x, y, text, parse_math=formula, transform=self.figure.dpi_scale_trans, **options)

    def _grow(self, above: float = 0, below: float = 0) -> None:
        height = self.height + above + below
        for axes in self.figure.axes:
            x, y, across, down = axes.get_position().bounds
            axes.set_position((x, (y * self.height + below) / height, across, down * self.height / height))
        for text in self.figure.texts:
            text.set_y(text.get_position()[1] + below)
        self._shift.translate(0, below)
        left, bottom, across, down = self._area
        self._area, self.height = (left, bottom + below, across, down), height
        self.figure.set_figheight(height)

    def _key(self, label: str, style: Style, x: float, y: float) -> None:
        block = style.dash == BLOCK
        line = Line2D(
            [x + 0.08 * block, x + 0.15, x + 0.3],
            [y] * 3,
            color=style.colour,
            linestyle="-" if block else style.dash,
            linewidth=7 if block else None,
            solid_capstyle="butt",
            marker=style.marker,
            markerfacecolor="white" if style.hollow else style.colour,
            markevery=[1],
            transform=self._shift + self.figure.dpi_scale_trans,
        )
        self.figure.add_artist(line)
        self._text(x + 0.36, y, label, va="center_baseline")


def _wrapped(title: str, room: float) -> str:
    """A line for each swept key, if they do not fit on one."""
    letters = int(room * 16)
    parts = [drawable(title, 200)] if len(title) <= letters else [drawable(part, 80) for part in title.split(", ")]
    return "\n".join([*textwrap.wrap(part, letters) for part in parts][:5])


def _flowed(labels: list[str], left: float, room: float) -> tuple[list[tuple[float, float]], float]:
    """Where each key of a legend goes, from the top left: in one line, or else in columns. Also their height."""
    widths = [width(label) + 0.52 for label in labels]
    for lines in range(1, len(labels) + 1):
        columns = math.ceil(len(labels) / lines)
        spans = [max(widths[column::columns]) for column in range(columns)]
        if sum(spans) <= room or columns == 1:
            starts = np.cumsum([max(0.08, min(left, room - sum(spans))), *spans])
            return [(starts[at % columns], 0.14 + at // columns * _LINE) for at in range(len(labels))], lines * _LINE
    return [], 0
