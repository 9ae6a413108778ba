"""Tables for a few nodes that each hold a named group of rows, as in the QoE paper."""

import numpy as np

from netsim.study.report.comparison import Comparison, Row, by_row, one_line, read
from netsim.study.report.metrics import MISSING, metric
from netsim.study.report.tables import Table, add_row, intervals, named, started
from netsim.study.statistics import estimates

Groups = dict[Row, list[str]]

_MOST_GROUPS = 12
_MOST_ROWS = 40  # arms and points
_SENDS_ROWS = {"centralized": True} | dict.fromkeys(
    ("isolated", "ring", "fedavg", "fedgie", "fedasync", "fedbuff", "gossip"), False
)


def group_tables(comparison: Comparison) -> list[Table]:
    groups = {}
    for row, nodes in read(comparison.rows * (len(comparison.rows) <= _MOST_ROWS), "nodes", ["group"], first=True):
        if 0 < len(names := [one_line(name) for name in nodes["group"] if name]) <= _MOST_GROUPS:
            groups[row] = [f"group {name}" if name.isdigit() else name for name in names]
    tables = [_pairs(comparison, groups)] if comparison.has("auc") else []
    return [table for table in [*tables, _training(comparison, groups)] if table.cells]


def _pairs(comparison: Comparison, groups: Groups) -> Table:
    """Each model's AUC on each group."""
    tested = list(dict.fromkeys(*names for names in groups.values()))
    table = started(comparison, "pairs", "AUC by training and test group", ["Model", "Trained on"])
    table.header += [f"Tested on {name}" for name in tested]
    table.note = intervals(list(groups))
    for row, repetitions in by_row(groups, "pairs", ["model", "trained_on", "tested_on", "auc"]):
        scores: dict[tuple[str, int], np.ndarray] = {}
        for number, pairs in enumerate(repetitions):
            for model, trained_on, tested_on, auc in zip(*pairs.values(), strict=True):
                empty = np.full((len(groups[row]), row.repetitions), np.nan)
                scores.setdefault((model, trained_on), empty)[tested_on, number] = auc
        for (model, trained_on), values in scores.items():
            source = "all" if trained_on < 0 else groups[row][trained_on]
            found = estimates(dict(zip(groups[row], values, strict=True)))
            texts = {name: metric("auc").text(each["mean"], each["ci95"]) for name, each in found.items()}
            for name, each in found.items():
                texts[name] += f" ({each['n']}/{row.repetitions})" * (0 < each["n"] < row.repetitions)
                pair = {"model": model, "trained_on": source, "tested_on": name}
                numbers = {"auc": each["mean"], "auc_ci95": each["ci95"], "auc_n": each["n"]}
                table.records.append(named(comparison, row) | pair | numbers)
            add_row(table, comparison, row, [one_line(model), source, *(texts.get(name, MISSING) for name in tested)])
    table.labels += 2
    return table


def _training(comparison: Comparison, groups: Groups) -> Table:
    """Who computes for how long, and what crosses the network."""
    holders = list(dict.fromkeys(*names for names in groups.values()))
    titles = {f"compute_{name}_s": f"Compute, {name}" for name in holders}
    titles |= {"master_compute_s": "Compute, master", "virtual_time_s": "Virtual time", "round_s": "Time a round"}
    titles |= {name: metric(name).title for name in ("raw_bytes", "weight_bytes")}
    table = started(comparison, "training", "Training time and transfers", list(titles.values()))
    table.note = f"{intervals(list(groups))} Virtual time includes transfers."
    values: dict[Row, list[dict[str, float]]] = {row: [] for row in groups}
    for row, nodes in read(groups, "nodes", ["role", "compute_s"]):
        found = {f"compute_{name}_s": time for name, time in zip(groups[row], nodes["compute_s"], strict=False)}
        values[row].append(
            found | {"master_compute_s": nodes["compute_s"][-1] if nodes["role"][-1] == "master" else np.nan}
        )
    for row, repetitions in by_row(groups, "metrics", ["virtual_time_s", "rounds", "bytes_sent"]):
        for found, totals in zip(values[row], repetitions, strict=True):
            time, rounds, sent = (column[0] for column in totals.values())
            found |= {"virtual_time_s": time, "round_s": time / rounds if rounds else np.nan}
            if (raw := _SENDS_ROWS.get(comparison.settings[row]["protocol"]["kind"])) is not None:
                found |= {"raw_bytes": sent * raw, "weight_bytes": sent * (not raw)}
        means = estimates({name: np.array([each.get(name, np.nan) for each in values[row]]) for name in titles})
        add_row(table, comparison, row, [metric(name).text(each["mean"], each["ci95"]) for name, each in means.items()])
        numbers = {
            name + end: each[part] for name, each in means.items() for end, part in (("", "mean"), ("_ci95", "ci95"))
        }
        table.records.append(named(comparison, row) | numbers)
    return table
