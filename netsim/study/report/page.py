"""Writes report.html, with its figures and tables."""

from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from netsim.core import files
from netsim.study.folder import REPORT, keep_drawn
from netsim.study.report import costs, curves, tables
from netsim.study.report.comparison import Comparison, Row, one_line, spelled
from netsim.study.report.graph import trust_graph
from netsim.study.report.groups import group_tables
from netsim.study.report.lemma import settling_bounds
from netsim.study.report.sheet import Sheet, look
from netsim.study.report.styles import Panels, arm_styles
from netsim.study.report.sweeps import sweep_figures
from netsim.study.report.swept import worst
from netsim.study.report.timeline import timeline
from netsim.study.results import Results

MOST_ROWS = 500  # of a table or list on the page


def write_report(results: list[Results], folder: Path) -> Path:
    """Writes figures/, tables/ and report.html, whose path it returns."""
    comparison, output = Comparison(results), _Output(folder)
    bounds = settling_bounds(comparison)
    found = {table.name: output.table(table) for table in _tables(comparison, bounds)}
    with look():
        sections = {
            title: [output.figure(sheet, comparison.data_note) for sheet in sheets]
            for title, sheets in sheets_by_section(comparison, bounds)
        }
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    page = environment.get_template("page.html").render(
        title=" \N{MIDDLE DOT} ".join(comparison.folders),
        comparison=comparison,
        folders=list(zip(comparison.folders, results, strict=True)),
        styles=arm_styles(comparison),
        tables=found,
        sections=sections,
        failures=_failures(comparison),
        warnings=_warnings(comparison),
        most=MOST_ROWS,
    )
    files.write(folder / REPORT, page.encode(errors="replace"))
    keep_drawn(folder, output.written)
    return folder / REPORT


def _tables(comparison: Comparison, bounds: dict[Row, float]) -> Iterator[tables.Table]:
    if comparison.rows:
        yield tables.comparison_table(comparison, comparison.rows, bounds)
        yield tables.cost_table(comparison)
        yield from group_tables(comparison)
        if comparison.worst_over:
            yield tables.worst_table(comparison, worst(comparison, comparison.metrics[0]))


def sheets_by_section(comparison: Comparison, bounds: dict[Row, float]) -> Iterator[tuple[str, Iterator[Sheet]]]:
    if comparison.rows:
        panels = Panels(comparison)
        lines = curves.read_curves(panels)
        yield "Sweep", sweep_figures(comparison, bounds)
        yield "Learning", chain(curves.learning(panels, lines), costs.accuracy_by_node(panels))
        yield "Trust", chain(curves.misclassification(panels, lines), trust_graph(panels))
        drawers = (costs.time_breakdown, costs.traffic, costs.link_use, timeline)
        yield "Time and traffic", (*draw(panels) for draw in drawers)


def _failures(comparison: Comparison) -> list[tuple[str, str]]:
    return [
        (f"{label}: " * (len(comparison.results) > 1) + spelled(point["values"]), point["error"])
        for label, results in zip(comparison.folders, comparison.results, strict=True)
        for point in results.failures
    ]


def _warnings(comparison: Comparison) -> list[str]:
    """Each once for an arm, with the number of points where there are several."""
    found = [(row, text) for row in comparison.rows for text in row.entry["warnings"]]
    counts = Counter((row.label, text) for row, text in found)
    lines = []
    for row, text in found:
        count = counts[row.label, text]
        where = f" at {count} points" if count > 1 else f" at {row.where}" * bool(row.values)
        lines.append(f"{row.label}{where}: {one_line(text)}")
    return comparison.notes + list(dict.fromkeys(lines))


class _Output:
    def __init__(self, folder: Path) -> None:
        self._folder, self.written = folder, set[str]()

    def table(self, table: tables.Table) -> tables.Table:
        self._write(f"tables/{table.name}.csv", table.csv().encode())
        self._write(f"tables/{table.name}.tex", table.tex().encode())
        table.records.clear()
        return table

    def figure(self, sheet: Sheet, data_note: str) -> dict[str, Any]:
        if data_note:
            sheet.stamp(data_note)
        self._write(f"figures/{sheet.name}.png", png := sheet.png())
        self._write(f"figures/{sheet.name}.pdf", sheet.pdf())
        size = {"width": round(sheet.width * 100), "height": round(sheet.height * 100)}
        return {"name": sheet.name, "caption": sheet.caption, "png": b64encode(png).decode()} | size

    def _write(self, name: str, content: bytes) -> None:
        files.write(self._folder / name, content)
        self.written.add(name)
