"""Topologies from files: GML, GraphML, edge lists and latency matrices."""

import ast
import io
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import networkx as nx
import numpy as np
from pydantic import Field

from netsim.core.arrays import Floats
from netsim.core.content import content_of
from netsim.core.errors import InputError
from netsim.core.settings import InputPath, unknown
from netsim.core.tables import HEADER_LINES, DecimalMark, read_table
from netsim.core.units import RATE, TIME
from netsim.network.layout import EDGE_UNITS, MAX_LINKS, Edge, Layout
from netsim.network.reading import (
    Row,
    folded,
    node_name,
    number_in,
    read_once,
    refuse_lookalikes,
    refuse_title,
    rows_of,
    unit_of,
)
from netsim.network.topology import Topology

EARTH_RADIUS = 6_371_000.0  # metres
FIBRE_SPEED = 2e8  # metres a second

_ENDS = [
    ("source", "target"),
    ("source", "destination"),
    ("src", "dst"),
    ("src", "dest"),
    ("from", "to"),
    ("fromnodeid", "tonodeid"),
]
_QUANTITY_NAMES = {"latency": "latency|delay", "bandwidth": "bandwidth"}
_GEOGRAPHIC = [("longitude", "latitude"), ("lon", "lat"), ("lng", "lat"), ("long", "lat")]
_WIDEST_LIST = 6  # two nodes, then a latency and a bandwidth with their units apart
_UNMEASURED = {"", "-", "na", "n/a", "null"}


@dataclass
class _Parsed:
    """A graph as its file has it: any names, any attributes."""

    nodes: dict[Any, dict[str, Any]]
    edges: list[Edge]
    directed: bool


def _parse_markup(content: bytes, form: str) -> _Parsed:
    if form == "gml":
        # networkx refuses parallel edges unless told, and takes 1e-3 for 1 followed by a key.
        text = re.sub(r'(?m)^[^#"\n]*\bgraph\s*\[', r"\g<0> multigraph 1 ", content.decode("utf-8-sig"), count=1)
        text = re.sub(r"(?m)^[ \t]*key \d+\s*?$", "", text)
        text = re.sub(r"(\s[+-]?\d+)([eE][+-]?\d+[\s\]])", r"\1.0\2", text)
    try:
        if form == "gml":
            graph = nx.parse_gml(text.splitlines(), label=None)
        else:
            graph = nx.read_graphml(io.BytesIO(content.lstrip()), force_multigraph=True)
    except Exception as error:  # networkx lets many kinds through on malformed input
        raise ValueError(f"not valid {'GML' if form == 'gml' else 'GraphML'}, or truncated: {error}") from None
    node_default, edge_default = (graph.graph.get(f"{part}_default", {}) for part in ("node", "edge"))
    nodes = {name: node_default | data for name, data in graph.nodes(data=True)}
    return _Parsed(nodes, [(u, v, edge_default | data) for u, v, data in graph.edges(data=True)], graph.is_directed())


def _ends(cells: Iterable[str]) -> tuple[str, str] | None:
    """The columns of an edge's two nodes, if these cells are a header."""
    names = {re.sub(r"[\s_-]", "", cell).lower(): cell for cell in cells}
    return next(((names[u], names[v]) for u, v in _ENDS if u in names and v in names), None)


def _plain_edges(rows: list[Row], columns: list[str]) -> list[Edge]:
    """Edges from lines of two nodes and then `columns`, or a dictionary as networkx writes it."""
    edges: list[Edge] = []
    width = None
    for number, cells in rows:
        cells = [cell for cell in cells if cell]
        if len(cells) < 2 or cells[1].startswith("{"):
            raise ValueError(f"line {number} names one node where an edge needs two; is the file truncated?")
        u, v, *rest = cells
        if rest and rest[0].startswith("{"):
            try:
                edges.append((u, v, dict(ast.literal_eval(rest[0])) if rest[0] != "{}" else {}))
            except SyntaxError, TypeError, ValueError:
                raise ValueError(f"line {number}: {rest[0][:60]!r} is not a dictionary of plain values") from None
            continue
        if len(rest) > 1:  # joins a number and its unit
            rest = re.sub(r"(?<=\d)\0(?=[^\W\d]\D*(\0|$))", " ", "\0".join(rest)).split("\0")
        if width is None:
            width = len(rest)
        if len(rest) != width:
            raise ValueError(f"line {number} has {len(rest) + 2} columns and line {rows[0][0]} has {width + 2}")
        edges.append((u, v, dict(zip(columns, rest, strict=False))))
    return edges


def _position(attributes: dict[str, Any], axes: list[tuple[str, str]]) -> tuple[float, float] | None:
    if isinstance(drawing := attributes.get("graphics"), dict):
        attributes = drawing | attributes
    attributes = {name.lower(): value for name, value in attributes.items()}
    for across, up in axes:
        x, y = number_in(attributes.get(across)), number_in(attributes.get(up))
        if x is not None and y is not None and math.isfinite(x + y):
            return x, y
    return None


def _fibre_latency(here: tuple[float, float], there: tuple[float, float]) -> float:
    (x, y), (other_x, other_y) = map(math.radians, here), map(math.radians, there)
    haversine = math.sin((other_y - y) / 2) ** 2 + math.cos(y) * math.cos(other_y) * math.sin((other_x - x) / 2) ** 2
    return 2 * EARTH_RADIUS * math.asin(min(1, math.sqrt(haversine))) / FIBRE_SPEED


class File(Topology):
    """A graph from a GML, GraphML or edge-list file, which also sets the number of nodes."""

    kind: Literal["file"] = "file"
    path: InputPath
    """A .gml or .graphml file, or an edge list under any other name. It may be gzipped (.gz)."""
    directed: bool = False
    """Each line of an edge list is one direction. GML and GraphML say so themselves."""
    latency_from: str | None = None
    """The edge attribute or column with the one-way latency; by default `latency` or `delay`. "none" ignores it."""
    latency_unit: Annotated[str, unit_of(TIME)] | None = None
    """The unit of latencies that are bare numbers, such as "ms"."""
    bandwidth_from: str | None = None
    """The edge attribute or column with the bandwidth; by default `bandwidth`. "none" ignores it."""
    bandwidth_unit: Annotated[str, unit_of(RATE)] | None = None
    """The unit of bandwidths that are bare numbers, such as "Mbit/s"."""
    decimal: DecimalMark | None = None
    """The decimal mark of an edge list with a header, where numbers such as 1,234 leave it in doubt."""
    geographic: bool = True
    """An edge with no latency takes that of a fibre along the great circle between its nodes, if they are placed."""

    @property
    def size(self) -> int:
        return len(self._layout().nodes)

    def links(self) -> float:
        return self._layout().links()

    def graph(self, key: int) -> nx.Graph:
        return self._layout().graph()

    def _layout(self) -> Layout:
        return read_once(File._load, self, self.path)

    def _load(self) -> Layout:
        content, suffix = content_of(self.path), self.path.name.lower().removesuffix(".gz").rpartition(".")[2]
        if suffix in ("gml", "graphml", "xml"):
            parsed = _parse_markup(content, suffix)
        else:
            parsed = self._parse_list(content.decode("utf-8-sig"))
        nodes, places = {}, {}
        for name, data in parsed.nodes.items():
            nodes[name] = node = dict[str, Any](label=str(data.get("label") or name))
            if data and (place := _position(data, _GEOGRAPHIC)):
                node["pos"] = place
                if self.geographic:
                    places[name] = place
                    if abs(place[0]) > 360 or abs(place[1]) > 90:
                        raise ValueError(f"node {name!r} at {place} is not on the Earth; set geographic = false")
            elif data and (place := _position(data, [("x", "y")])):
                node["pos"] = place
        edges: list[Edge] = [(u, v, {}) for u, v, _ in parsed.edges]
        names = dict.fromkeys(str(name) for _, _, data in parsed.edges for name in data)
        for quantity, dimension in EDGE_UNITS.items():
            name, unit = self._source(quantity, names)
            for (u, v, data), (_, _, values) in zip(parsed.edges, edges, strict=True) if name else ():
                if (value := data.get(str(name))) not in (None, ""):
                    number = number_in(value)
                    try:
                        values[quantity] = dimension.parse(f"{value} {unit}" if unit and number is not None else value)
                    except ValueError as error:
                        hint = f'; set {quantity}_unit, or {quantity}_from = "none"' if number and not unit else ""
                        raise ValueError(f"edge {u} - {v}, {name!r}: {error}{hint}") from None
        for u, v, values in edges if places else ():
            if "latency" not in values and u in places and v in places:
                values["latency"] = _fibre_latency(places[u], places[v])
        return Layout.of(nodes, edges, parsed.directed)

    def _source(self, quantity: str, names: Iterable[str]) -> tuple[str | None, str | None]:
        """The attribute that holds `quantity`, and the unit of its bare numbers, which its name may give."""
        wanted, unit = getattr(self, f"{quantity}_from"), getattr(self, f"{quantity}_unit")
        if wanted == "none":
            return None, None
        pattern = re.escape(wanted) + "$" if wanted else _QUANTITY_NAMES[quantity]
        found = [name for name in names if re.match(pattern, name, re.IGNORECASE)]
        if len(found) > 1:
            raise ValueError(f"the {quantity} could be {' or '.join(map(repr, found))}; set {quantity}_from")
        if not found and (wanted or unit):
            cause = unknown("edge attribute", wanted or quantity, names) if names else "its edges have no attributes"
            raise ValueError(f"{cause} (see {quantity}_from)")
        if found and not unit and (suffix := re.search(r"[_ (\[]([^_ ()\[\]]+)[)\]]?$", found[0])):
            with suppress(ValueError):
                EDGE_UNITS[quantity].parse(f"1 {suffix[1]}")
                unit = suffix[1]
        return (found[0] if found else None), unit

    def _parse_list(self, text: str) -> _Parsed:
        rows = rows_of(text)
        line, header = next((row for row in rows[:HEADER_LINES] if _ends(row[1])), (0, []))
        if not (ends := _ends(header)):
            if len(rows[-1][1]) > max(_WIDEST_LIST, len(rows) - 2):
                raise ValueError('this looks like a matrix, not a list of edges; set topology.kind = "matrix"')
            edges = _plain_edges(rows, ["latency", "bandwidth"])
        elif not re.search(r"[,;\t|]", text.splitlines()[line - 1]) and tuple(header[:2]) == ends:
            edges = _plain_edges([row for row in rows if row[0] > line], header[2:])
        else:
            table = read_table(self.path, ends, self.decimal)
            columns = {}
            for quantity in EDGE_UNITS:
                name, unit = self._source(quantity, table.names)
                if name:
                    bare = unit and not table.text(name)[0][-1].isalpha()
                    columns[name] = (table.numbers(name) if bare else table.text(name)).tolist()
            records = zip(*map(table.text, ends), *columns.values(), strict=True)
            edges = [(u, v, dict(zip(columns, values, strict=True))) for u, v, *values in records]
        edges = [(node_name(u), node_name(v), values) for u, v, values in edges]
        nodes: dict[Any, dict[str, Any]] = {name: {} for edge in edges for name in edge[:2]}
        named = [u for u, v, _ in edges if not (u + v).replace("-", "").isdecimal()]
        if not ends and 0 < len(named) <= min(3, len(edges) / 2):  # a title, a header or totals would become nodes
            number = next(number for number, cells in rows if named[0] in map(node_name, cells))
            fix = "name a header's columns source and target, or start the line with #"
            raise ValueError(f"line {number} has names where the others have node numbers; {fix}")
        refuse_lookalikes(nodes)
        stated = re.search(r"# Nodes: (\d+) Edges: (\d+)", text[:10_000])  # SNAP's header
        if stated and (len(nodes) < int(stated[1]) or len(edges) < int(stated[2])):
            raise ValueError(f"truncated: {len(nodes)} nodes and {len(edges)} edges under the comment {stated[0]!r}")
        return _Parsed(nodes, edges, self.directed)


def _is_name(cell: str) -> bool:
    return cell.lower() not in _UNMEASURED and number_in(re.sub(r",|(?<=\d) ?m?s$", "", cell)) is None


def _read_matrix(path: Path) -> tuple[list[str], Floats]:
    """The names and the entries, with NaN where there is none."""
    rows = rows_of(content_of(path).decode("utf-8-sig"))
    refuse_title(rows)
    if len(rows) > 1 and all(len(cells) > 1 and not cells[-1] for _, cells in rows):
        rows = [(number, cells[:-1]) for number, cells in rows]
    first, names = rows[0][1], []
    # An empty corner starts a header of node numbers, unless it is part of an empty diagonal.
    numbered = len(rows) > 1 and not first[0] and "".join(first).isdecimal()
    numbered = numbered and (any(rows[1][1][1:2]) or first[1:3] == ["0", "1"] or first[1:4] == ["1", "2", "3"])
    if len(rows) > 1 and (numbered or all(map(_is_name, first[1:] or first))):
        names, rows = first, rows[1:]
    if all(_is_name(cells[0]) for _, cells in rows) or (names and rows[0][1][0] in names[:2] and rows[0][1][0]):
        down, rows = [cells[0] for _, cells in rows], [(number, cells[1:]) for number, cells in rows]
        names = names[-len(rows[0][1]) :] or down
        for above, before in zip(names, down, strict=False):
            if folded(above) != folded(before):
                raise ValueError(f"rows and columns need the same names in one order, not {before!r} and {above!r}")
    size = len(rows[0][1])
    if size * (size - 1) > MAX_LINKS:
        raise ValueError(f"{size:,} columns exceed the limit of {MAX_LINKS:,} links")
    entries = []
    for number, cells in rows:
        if len(cells) != size:
            raise ValueError(f"line {number} has {len(cells)} entries and line {rows[0][0]} has {size}; truncated?")
        row = [math.nan if cell.lower() in _UNMEASURED else number_in(cell) for cell in cells]
        for column, value in enumerate(row):
            if value is None or (value < 0 and value != -1):
                raise ValueError(f"line {number}, entry {column + 1}: {cells[column][:60]!r} is not a latency")
        entries.append(np.array(row))
    if len(rows) != size:
        raise ValueError(f"the matrix is not square, or is truncated: {len(rows)} rows of {size} entries")
    if names and len(names) != size:
        raise ValueError(f"{len(names)} names above {size} columns")
    matrix = np.stack(entries)
    matrix[np.isinf(matrix) | (matrix == -1) | np.eye(size, dtype=bool)] = math.nan
    return names or [str(node) for node in range(size)], matrix


class Matrix(Topology):
    """Every pair of nodes is linked, with its latency from a square matrix in a file."""

    kind: Literal["matrix"] = "matrix"
    path: InputPath
    """A row for each sender and a column for each receiver. An empty entry, NaN, inf or -1 means no link."""
    unit: Annotated[str, unit_of(TIME)]
    """The unit of the entries, such as "ms"."""
    round_trip: bool
    """Whether the entries are round trips, which are halved, or one way."""
    nodes: Annotated[int, Field(ge=1)] | None = None
    """Use only the first so many rows and columns."""
    zero: Literal["no_link", "instant"] | None = None
    """What 0 means off the diagonal. Files differ, so one that has such entries needs this key."""

    @property
    def size(self) -> int:
        return len(self._latencies()[0])

    def links(self) -> float:
        return int(np.isfinite(self._latencies()[1]).sum())

    def graph(self, key: int) -> nx.Graph:
        names, matrix = self._latencies()
        directed, linked = not np.array_equal(matrix, matrix.T, equal_nan=True), np.isfinite(matrix)
        u, v = np.nonzero(linked if directed else np.triu(linked))
        values = ({"latency": latency} for latency in matrix[u, v].tolist())
        edges = list(zip(u.tolist(), v.tolist(), values, strict=True))
        return Layout([{"label": name} for name in names], edges, directed).graph()

    def _latencies(self) -> tuple[list[str], Floats]:
        names, matrix = read_once(_read_matrix, self.path, self.path)
        if self.nodes and self.nodes > len(names):
            raise InputError(f"{self.path} has {len(names)} nodes, fewer than `nodes` = {self.nodes}")
        matrix = matrix[: self.nodes, : self.nodes] * (TIME.parse(f"1 {self.unit}") / (2 if self.round_trip else 1))
        if self.zero == "no_link":
            matrix[matrix == 0] = math.nan
        elif not self.zero and not matrix.all():
            row, column = np.argwhere(matrix == 0)[0] + 1
            raise InputError(f'{self.path}: row {row}, column {column} is 0; set zero = "no_link" or "instant"')
        return names[: self.nodes], matrix
