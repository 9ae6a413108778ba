"""The report's tables, for people and as CSV and LaTeX."""

import csv
import io
import re
from dataclasses import dataclass, field
from typing import Any

from netsim.study.report.comparison import Comparison, Row, one_line
from netsim.study.report.latex import escaped
from netsim.study.report.metrics import MISSING, NEVER, metric

_COST_METRICS = (
    *("virtual_time_s", "compute_s", "transfer_s", "wait_s", "offline_s", "bytes_sent", "messages_sent"),
    *("messages_dropped", "messages_rejected", "staleness", "flops", "wasted_flops", "energy_j"),
)


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    labels: int  # how many columns, from the left, name a row
    note: str = ""
    cells: list[list[str]] = field(default_factory=list)
    arms: list[str] = field(default_factory=list)  # each row's label
    records: list[dict[str, Any]] = field(default_factory=list)  # unrounded and in base units, for the CSV file

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        names = list(dict.fromkeys(*record for record in self.records))
        writer.writerow(map(_inert, names))
        writer.writerows([_inert(record.get(name)) for name in names] for record in self.records)
        return text.getvalue()

    def tex(self) -> str:
        head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in [self.header, *self.cells])
        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = [f"% {self.title}. {self.note}", r"% Needs \usepackage{booktabs}."]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        if about := re.search(r"\((.*synthetic data)\)$", self.title):
            lines.append(rf"\multicolumn{{{len(self.header)}}}{{l}}{{\footnotesize On {about[1]}.}} \\")
        return "\n".join([*lines, r"\end{tabular}", ""])


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets an apostrophe."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if re.match(r"\s*[=+@-]", text) and not re.fullmatch(r"-[\d.]+ ?[A-Za-z]*", text) else text


def cell(row: Row, name: str) -> str:
    estimate = row.estimate(name)
    share = f" ({estimate['n']}/{row.repetitions})" * row.partial(name)
    return row.absence(name) or metric(name).text(estimate["mean"], estimate["ci95"]) + share


def comparison_table(comparison: Comparison, rows: list[Row], bounds: dict[Row, float] | None = None) -> Table:
    """`bounds` are those on T_f."""
    names = [*comparison.metrics, "wall_s"]
    table = started(comparison, "comparison", "Comparison", [metric(name).title for name in names])
    for row in rows:
        record = named(comparison, row) | {name: row.entry[name] for name in ("repetitions", "engine", "wall_s")}
        add_row(table, comparison, row, [cell(row, name) for name in names])
        table.records.append(record | _numbers(comparison, row, list(row.entry["metrics"])))
    if bounds and "t_f" in names:
        at = table.labels + names.index("t_f") + 1
        table.header.insert(at, metric("t_f_bound").title)
        for row, cells, record in zip(rows, table.cells, table.records, strict=True):
            cells.insert(at, metric("t_f_bound").text(bounds.get(row)))
            record["t_f_bound"] = bounds.get(row)
    engines = [row.entry["engine"] for row in rows]
    table.note = intervals(rows) + _explained(table)
    if len(set(engines)) == 1:
        table.note += f" Engine: {engines[0]}."
    else:
        for cells, engine in zip([table.header, *table.cells], ["Engine", *engines], strict=True):
            cells.insert(-1, engine)
    return table


def _explained(table: Table) -> str:
    """The signs that its cells use."""
    texts = {*cells[table.labels :] for cells in table.cells}
    note = " (k/n): only k of n have a value." * any(text.endswith(")") for text in texts)
    return (
        note + f" {NEVER}: not within the run." * (NEVER in texts) + f" {MISSING}: does not apply." * (MISSING in texts)
    )


def intervals(rows: list[Row]) -> str:
    least, most = (pick((row.repetitions for row in rows), default=1) for pick in (min, max))
    if most == 1:
        return "One repetition, so no intervals."
    return f"Mean ± 95% interval over {f'{least} to ' * (least < most)}{most} repetitions."


def cost_table(comparison: Comparison) -> Table:
    rows = comparison.rows
    names = [name for name in _COST_METRICS if any(abs(row.mean(name)) > 1e-9 for row in rows)]
    table = started(comparison, "costs", "Costs", [metric(name).title for name in names])
    table.note = f"{intervals(rows)} Compute, transfer, wait and offline are those of the mean honest node."
    for row in rows:
        add_row(table, comparison, row, [cell(row, name) for name in names])
        table.records.append(named(comparison, row) | _numbers(comparison, row, names))
    return table


def worst_table(comparison: Comparison, worst: list[Row]) -> Table:
    name, key = comparison.metrics[0], one_line(comparison.worst_over)
    table = started(comparison, "worst", f"The worst result over {key}", [metric(name).title])
    for row in worst:
        add_row(table, comparison, row, [cell(row, name)])
        table.records.append(named(comparison, row) | _numbers(comparison, row, [name]))
    table.note = intervals(worst) + _explained(table)
    return table


def started(comparison: Comparison, name: str, title: str, columns: list[str]) -> Table:
    labels = [*map(one_line, comparison.keys), "Arm"]
    title += f" ({comparison.data_note})" * bool(comparison.data_note)
    return Table(name, title, labels + columns, len(labels))


def add_row(table: Table, comparison: Comparison, row: Row, cells: list[str]) -> None:
    share = f" {row.diverged}/{row.repetitions}" * (row.diverged < row.repetitions)
    label = row.label + f" (diverged{share})" * bool(row.diverged)
    table.cells.append([*(one_line(row.values.get(key)) for key in comparison.keys), label, *cells])
    table.arms.append(row.label)


def named(comparison: Comparison, row: Row) -> dict[str, Any]:
    record = {key: row.values.get(key) for key in comparison.keys} | {"arm": row.label}
    return record | ({"data.kind": comparison.settings[row]["data"]} if comparison.data_note else {})


def _numbers(comparison: Comparison, row: Row, names: list[str]) -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for name in names:
        estimate, column = row.estimate(name), name + "_done" * (name in comparison.keys)
        numbers |= {column: estimate["mean"], f"{column}_ci95": estimate["ci95"], f"{column}_n": estimate["n"]}
    return numbers
