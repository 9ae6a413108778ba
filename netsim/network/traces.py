"""Measured traces of contacts and of received power. Each is a topology: the nodes and pairs that occur in it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import networkx as nx
import numpy as np
lazy import pandas as pd

from netsim.core.arrays import Floats, Ids
from netsim.core.content import content_of
from netsim.core.settings import InputPath, written
from netsim.core.tables import HEADER_LINES, DecimalMark, Table, read_table
from netsim.core.units import TIME
from netsim.network.layout import Layout
from netsim.network.reading import node_name, number_in, read_once, refuse_lookalikes, refuse_title, rows_of, unit_of
from netsim.network.steps import Duration
from netsim.network.topology import Topology

MAX_CHANNELS = 256
MAX_SPAN = 1e9  # seconds

_COLUMNS = {
    "time": ("time", "t", "datetime", "timestamp", "start"),
    "end": ("end", "stop"),
    "src": ("src", "source", "from", "sender", "i"),
    "dst": ("dst", "dest", "destination", "target", "to", "receiver", "j"),
    "rssi": ("rssi", "mean_rssi", "rssi_dbm"),
}
_HEADINGS = [*names for names in _COLUMNS.values()]

Refuse = Callable[[int, str, str], Exception]  # row, column, cause


@dataclass(frozen=True)
class Trace:
    """Rows in time order, in seconds from the first, between node numbers."""

    layout: Layout
    start: Floats
    src: Ids
    dst: Ids


@dataclass(frozen=True)
class ContactRows(Trace):
    end: Floats


@dataclass(frozen=True)
class SignalRows(Trace):
    rssi: Floats
    channel: Ids  # numbered from 0
    delivery: Floats


def _column(table: Table, role: str) -> str:
    return next((name for name in _COLUMNS[role] if name in table), role)


def _require(valid: Any, refuse: Refuse, column: str, cause: str) -> None:
    if not valid.all():
        raise refuse(int(valid.argmin()), column, cause)


def _dates(cells: Any) -> Floats:
    """Seconds from 1970, or NaN. A date with no offset is in UTC."""
    cells = pd.Series(cells, dtype=str)
    cells = cells.where(cells.str.match(r"\d{4}-\d\d-\d\d"))  # pandas would take "now", and a number as a year
    dates = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)


def _like_spreadsheet_dates(times: Floats) -> bool:
    """Days from 1900 with a time of day, between the years 2000 and 2050."""
    return bool(times.min() >= 36_526 and times.max() < 54_789 and (times % 1).any())


def _number_nodes(src: Any, dst: Any, refuse: Refuse, columns: tuple[str, str]) -> tuple[list[str], Ids]:
    """The node names in numerical or else alphabetical order, and `[2, row]` places among them."""
    codes, found = pd.factorize(np.concatenate([src, dst]))
    names = [re.sub(r"^0+(?=\d+$)", "", node_name(name)) for name in found]
    numeric = np.array([name.removeprefix("-").isdecimal() and len(name) < 100 for name in names])
    if 0.9 <= numeric[codes].mean() < 1:  # a stray word, which would become a node
        side, row = divmod(int(numeric[codes].argmin()), len(src))
        raise refuse(row, columns[side], f"{(src, dst)[side][row][:60]!r} where the other nodes are whole numbers")
    refuse_lookalikes(names)
    order = sorted(set(names), key=int if numeric.all() else str)
    numbers = {name: number for number, name in enumerate(order)}
    return order, np.array([numbers[name] for name in names])[codes].reshape(2, -1)


def _arranged(names: list[str], ends: Ids, times: Floats, directed: bool) -> tuple[Ids, Layout]:
    """The rows that join two nodes, in time order, and the graph that they make."""
    rows = np.lexsort((*ends, times))
    rows = rows[ends[0, rows] != ends[1, rows]]
    if not len(rows):
        raise ValueError("no row joins two different nodes")
    if not times.max() - times.min() <= MAX_SPAN:
        raise ValueError(f"the times span more than the limit of {MAX_SPAN:,.0f} s; check them, and `time_unit`")
    codes = np.unique(ends[0, rows] << 32 | ends[1, rows]).tolist()
    nodes = {number: {"label": name} for number, name in enumerate(names)}
    return rows, Layout.of(nodes, ((code >> 32, code & 2**32 - 1, {}) for code in codes), directed)


def _check_ending(text: str, last: str, others: Any) -> None:
    """Refuses a file that stops within a node's name, which would add a node."""
    if text.endswith(last) and last not in others and any(other.startswith(last) for other in set(others)):
        raise ValueError(f"it ends in {last!r}, a part of another node's name; if not truncated, end that line")


class _Traced(Topology):
    path: InputPath
    """The trace, which may be gzipped (.gz)."""
    time_unit: Annotated[str, unit_of(TIME)] = "s"
    """The unit of times that are bare numbers."""
    decimal: DecimalMark | None = None
    """The decimal mark of a file with a header, where numbers such as 1,234 leave it in doubt."""

    def read(self) -> Trace:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return len(self.read().layout.nodes)

    def links(self) -> float:
        return self.read().layout.links()

    def graph(self, key: int) -> nx.Graph:
        return self.read().layout.graph()

    def _times(self, table: Table, column: str) -> Floats:
        cells = table.text(column)
        if not re.search(r"\d[-/:]\d|\d\.\d+\.\d|[A-Za-z]{3}", cells[0]):
            return self._seconds(table.numbers(column), table.error, column)
        times = _dates(cells)
        _require(np.isfinite(times), table.error, column, "write a number, or a date as in 2018-01-31T16:32:22")
        return times

    def _seconds(self, numbers: Floats, refuse: Refuse, column: str) -> Floats:
        _require(np.abs(numbers) < 1e30, refuse, column, "the time is not a number, or is out of range")
        if "time_unit" not in self.model_fields_set and _like_spreadsheet_dates(numbers):
            raise refuse(0, column, 'these may be days, as spreadsheets keep dates; set time_unit to "d" or "s"')
        return numbers * TIME.parse(f"1 {self.time_unit}")


class ContactTrace(_Traced):
    """Who met whom and when, from a file. It implies the dynamics `contacts`."""

    kind: Literal["contacts"] = "contacts"
    resolution: Duration = written("20 s")
    """How long the contact of a row with one time lasts. It ends at that time, as in SocioPatterns."""

    def read(self) -> ContactRows:
        return read_once(ContactTrace._load, self, self.path)

    def _load(self) -> ContactRows:
        text = content_of(self.path).decode("utf-8-sig")
        head = (line.lower() for line in text[:100_000].splitlines()[:HEADER_LINES] if not line.startswith(("#", "%")))
        if any(re.search(r"[,;\t|]", line) and _is_header(re.findall(r"\w+", line)) for line in head):
            table = read_table(self.path, _HEADINGS, self.decimal)
            refuse: Refuse = table.error
            columns = _column(table, "src"), _column(table, "dst")
            src, dst = map(table.text, columns)
            start = self._times(table, _column(table, "time"))
            end = self._times(table, _column(table, "end")) if _column(table, "end") in table else None
            if end is not None:
                _require(end >= start, refuse, _column(table, "end"), "the contact ends before it starts")
        else:
            times, src, dst, refuse = _plain_contacts(text)
            start, end, columns = self._seconds(times, refuse, "1"), None, ("2", "3")
        if len(src) > HEADER_LINES:  # in a short file a new name on the last line is no surprise
            _check_ending(text, dst[-1], np.concatenate([src, dst[:-1]]))
        names, ends = _number_nodes(src, dst, refuse, columns)
        rows, layout = _arranged(names, ends, start, directed=False)
        origin = start[rows[0]]
        start = start[rows] - origin
        end = start + self.resolution if end is None else end[rows] - origin
        if end.max() > MAX_SPAN:
            raise ValueError(f"a contact ends after the limit of {MAX_SPAN:,.0f} s")
        return ContactRows(layout, start, ends[0, rows], ends[1, rows], end)


def _is_header(cells: list[str]) -> bool:
    return all(set(map(str.lower, cells)).intersection(_COLUMNS[role]) for role in ("src", "dst"))


def _plain_contacts(text: str) -> tuple[Floats, Any, Any, Refuse]:
    """Lines of `t i j`, and perhaps further columns."""
    rows = [(line, [cell for cell in cells if cell]) for line, cells in rows_of(text)]
    refuse_title(rows)
    if len(rows) > 1 and _is_header(rows[0][1][1:3]):
        rows = rows[1:]
    first, width = rows[0][0], len(rows[0][1])
    for line, cells in rows:
        if len(cells) < 3:
            raise ValueError(f"line {line} lacks a part of `time node node`; is the file truncated?")
        if len(cells) != width:
            raise ValueError(f"line {line} has {len(cells)} columns and line {first} has {width}; is it truncated?")
    if width == 4:
        raise ValueError("four columns could be in any order; add a header such as start,end,src,dst")
    dotted = [(line, cells[0]) for line, cells in rows if "." in cells[0]]
    if 0 < len(dotted) < len(rows) and all(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", time) for _, time in dotted):
        line, time = dotted[0]
        raise ValueError(f"line {line}: {time!r} may hold a thousands mark; remove it, or add a 0 to a fraction")
    times = np.array([number_in(cells[0]) for _, cells in rows], float)
    src, dst = (np.array([cells[column] for _, cells in rows], object) for column in (1, 2))
    return times, src, dst, lambda row, column, cause: ValueError(f"line {rows[row][0]}, column {column}: {cause}")


class RssiTrace(_Traced):
    """Received power measured on real links: a K7 file, or a CSV of time,src,dst,rssi. It implies the radio `trace`."""

    kind: Literal["rssi"] = "rssi"

    def read(self) -> SignalRows:
        return read_once(RssiTrace._load, self, self.path)

    def _load(self) -> SignalRows:
        table = read_table(self.path, _HEADINGS, self.decimal)
        columns, power = (_column(table, "src"), _column(table, "dst")), _column(table, "rssi")
        names, ends = _number_nodes(table.text(columns[0]), table.text(columns[1]), table.error, columns)
        times, rssi = self._times(table, _column(table, "time")), table.numbers(power)
        _require((rssi >= -200) & (rssi <= 30), table.error, power, "expected dBm from -200 to 30")
        if rssi[-1] > -13 and rssi[:-1].max(initial=-200) < -20 and len(rssi) > 1:
            raise table.error(len(rssi) - 1, power, "the last value is far above all others; is the file truncated?")
        delivery = table.numbers("pdr") if "pdr" in table else np.ones(len(table))
        _require((delivery >= 0) & (delivery <= 1), table.error, "pdr", "expected a delivery ratio from 0 to 1")
        channel = table.categories("channel")[1] if "channel" in table else np.zeros(len(table), np.int64)
        if channel.max() >= MAX_CHANNELS:
            raise ValueError(f"{channel.max() + 1:,} channels exceed the limit of {MAX_CHANNELS}")
        _check_k7_end(self.path, times)
        rows, layout = _arranged(names, ends, times, directed=True)
        src, dst = ends[:, rows]
        return SignalRows(layout, times[rows] - times[rows[0]], src, dst, rssi[rows], channel[rows], delivery[rows])


def _check_k7_end(path: Path, times: Floats) -> None:
    """A K7 file's first line says when it stops, which shows a cut at the end of a line."""
    if not (
        header := re.match(r"\s*(\{.*)", content_of(path)[:100_000].decode("utf-8-sig", "ignore").replace("\r", "\n"))
    ):
        return
    try:
        stop = json.loads(header[1]).get("stop_date")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the first line is not K7's JSON header: {error}") from None
    missing = _dates([str(stop)])[0] - times.max()
    if missing > max(0.01 * np.ptp(times), np.diff(np.sort(times)).max(initial=0)):
        raise ValueError(f"truncated: the rows end {missing:,.0f} s before the first line's stop_date, {stop}")
