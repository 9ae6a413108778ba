"""Tables and figures of folders that are written by hand, so that every number is known."""

import csv
import io
import json
import math
import shutil
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.colors import to_hex

import netsim
from netsim.study.report import lemma
from netsim.study.report.comparison import Comparison
from netsim.study.report.curves import averaged
from netsim.study.report.groups import group_tables
from netsim.study.report.metrics import metric
from netsim.study.report.page import sheets_by_section
from netsim.study.report.sheet import look
from netsim.study.report.styles import arm_styles
from netsim.study.report.swept import worst
from netsim.study.report.tables import comparison_table
from netsim.study.report.terminal import print_comparison

T_1, T_2 = 12.7062, 4.30265  # Student's 97.5% points, from a printed table
SETTINGS = {"data": {"kind": "digits"}, "protocol": {"kind": "trust_mtl"}}
PAPER = {"kind": "uniform", "rule": {"kind": "cumulative"}, "honest": 0.6, "byzantine": 0.3, "width": 0.4, "probes": 0}


def arm(settings=None, tables=None, repetitions=3, **metrics):
    """A metric is a mean, None where no repetition has one, or (mean, half-width, repetitions that have one)."""
    metrics = {"virtual_time_s": 2.0, "bytes_sent": 1500.0} | metrics
    whole = {
        name: m if isinstance(m, tuple) else (m, None, repetitions * (m is not None)) for name, m in metrics.items()
    }
    estimates = {name: dict(zip(("mean", "ci95", "n"), each, strict=True)) for name, each in whole.items()}
    entry = {"engine": "event", "wall_s": 0.25, "repetitions": repetitions, "metrics": estimates, "warnings": []}
    stored = {"repetition": [0], "settings": [json.dumps(SETTINGS | (settings or {}))]}
    return entry, (tables or {}) | {"settings": stored}


def folder(path, *points, report=""):
    """Each point is its swept values and its arms."""
    path.mkdir(exist_ok=True)
    frames, listed = {}, []
    for number, (values, arms) in enumerate(points):
        listed.append({"point": str(number), "values": values, "arms": {name: arms[name][0] for name in arms}})
        for name, (_, tables) in arms.items():
            for table, columns in tables.items():
                frames.setdefault(table, []).append(pd.DataFrame(columns).assign(point=str(number), arm=name))
    for table, pieces in frames.items():
        pq.write_table(pa.table(pd.concat(pieces).to_dict("list")), path / f"{table}.parquet")
    (path / "summary.json").write_text(json.dumps({"format": 1, "name": path.name, "points": listed}))
    (path / "scenario.toml").write_text(f"[report]\n{report}")
    return netsim.open_results(path)


def figures(*results):
    comparison = Comparison(list(results))
    with look():
        sections = sheets_by_section(comparison, lemma.settling_bounds(comparison))
        return {sheet.name: sheet for _, sheets in sections for sheet in sheets}


def texts(sheet):
    return [text.get_text() for owner in (sheet.figure, *sheet.axes) for text in owner.texts]


def course(**columns):
    """The table of rounds of one repetition."""
    steps = np.arange(1, 1 + len(next(iter(columns.values()))))
    return {
        "rounds": {"repetition": 0, "round": steps, "virtual_time_s": steps * 0.5, "bytes_sent": steps * 1e3} | columns
    }


@pytest.mark.parametrize(
    ("name", "mean", "width", "text"),
    [
        ("accuracy", 0.9712, 0.0034, "97.1 ± 0.3%"),
        ("accuracy", 0, None, "0.0%"),
        ("regret", 0.51234, 0.00412, "0.512 ± 0.004"),
        ("regret", 2.5e12, None, "2.50e+12"),
        ("violation", -0.0088, None, "-0.00880"),
        ("t_f", 240, None, "240"),
        ("bytes_sent", 1_234_567, 50_000, "1.23 ± 0.05 MB"),
        ("bytes_sent", 999_900, None, "1.00 MB"),
        ("bytes_sent", 0, 0, "0 B"),
        ("virtual_time_s", 0.0123, 0.0004, "12.3 ± 0.4 ms"),
        ("time_to_target_s", 5400, None, "1.50 h"),
        ("loss", math.nan, None, "\N{EN DASH}"),
    ],
)
def test_a_value_is_written_in_its_unit(name, mean, width, text):
    assert metric(name).text(mean, width) == text


@pytest.fixture
def mixed(tmp_path):
    arms = {
        "sound": arm(accuracy=(0.9, 0.012, 3), loss=0.25, time_to_target_s=(1.5, 0.25, 3)),
        "lucky": arm(accuracy=0.8, loss=0.5, time_to_target_s=(0.02, None, 1)),
        "zero": arm(accuracy=0.0, loss=0.0, time_to_target_s=None, bytes_sent=0.0),
        "blown": arm(accuracy=0.1, loss=None, diverged=1.0),
        "shaky": arm(accuracy=0.5, loss=3.0, diverged=1 / 3),
    }
    return folder(tmp_path, ({}, arms), report='metrics = ["accuracy", "loss", "time_to_target_s", "acuracy"]')


def test_zero_never_missing_and_diverged_differ(mixed):
    comparison = Comparison([mixed])
    table = comparison_table(comparison, comparison.rows)
    assert table.header == ["Arm", "Accuracy", "Loss", "Time to target", "Virtual time", "Bytes sent", "Wall time"]
    assert table.cells == [
        ["sound", "90.0 ± 1.2%", "0.250", "1.50 ± 0.25 s", "2.00 s", "1.50 kB", "250 ms"],
        ["lucky", "80.0%", "0.500", "20.0 ms (1/3)", "2.00 s", "1.50 kB", "250 ms"],
        ["zero", "0.0%", "0", "never", "2.00 s", "0 B", "250 ms"],
        ["blown (diverged)", "10.0%", "diverged", "\N{EN DASH}", "2.00 s", "1.50 kB", "250 ms"],
        ["shaky (diverged 1/3)", "50.0%", "3", "\N{EN DASH}", "2.00 s", "1.50 kB", "250 ms"],
    ]
    assert r"sound & 90.0 $\pm$ 1.2\% & 0.250 & 1.50 $\pm$ 0.25 s & 2.00 s & 1.50 kB & 250 ms \\" in table.tex()
    sound, lucky, zero, *_ = csv.DictReader(io.StringIO(table.csv()))
    assert (sound["accuracy"], sound["accuracy_ci95"], lucky["time_to_target_s_n"]) == ("0.9", "0.012", "1")
    assert (zero["accuracy"], zero["time_to_target_s"], zero["time_to_target_s_n"]) == ("0.0", "", "0")


@pytest.mark.parametrize("columns", [50, 80, 120])
def test_the_terminal_table_fits_and_cuts_no_number(mixed, columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    print_comparison(mixed)
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= columns
    for text in ("90.0", "± 1.2%", "20.0 ms", "(1/3)", "never", "(diverged 1/3)", "1.50 kB", "250 ms", "'acuracy'"):
        assert text in output


def test_a_curve_is_the_mean_with_students_band():
    x = np.array([1.0, 2])
    curve = averaged([(x, np.array([1.0, 5])), (x, np.array([2.0, 5])), (x, np.array([3.0, 5]))])
    assert curve.mean.tolist() == [2, 5]
    assert curve.width == pytest.approx([T_2 / 3**0.5, 0], rel=1e-5)


def test_repetitions_on_different_clocks_are_averaged_only_where_all_have_data():
    curve = averaged([(np.array([0.0, 2, 4]), np.array([0.0, 2, 4])), (np.array([1.0, 3]), np.array([3.0, 9]))])
    assert (curve.x.tolist(), curve.mean.tolist(), curve.cut) == ([1, 2, 3], [2, 4, 6], True)


def test_curves_are_drawn_against_rounds_time_and_bytes_with_the_target(tmp_path):
    only = arm({"target_accuracy": 0.75}, course(accuracy=[0.2, 0.6, 0.7]), 1, accuracy=0.7)
    drawn = figures(folder(tmp_path, ({}, {"a": only})))
    for name, x in {"accuracy": [1, 2, 3], "accuracy_time": [0.5, 1, 1.5], "accuracy_bytes": [1e3, 2e3, 3e3]}.items():
        target, line = drawn[name].axes[0].lines
        assert (list(line.get_xdata()), list(line.get_ydata())) == (x, [0.2, 0.6, 0.7])
        assert target.get_ydata()[0] == 0.75 < drawn[name].axes[0].get_ylim()[1]
    assert "Bytes sent (kB)" in texts(drawn["accuracy_bytes"])


def test_an_arm_keeps_its_colour_where_others_are_absent(tmp_path):
    def arms(level):
        both = course(accuracy=[0.5, 0.6], loss=[9.0, 8.0])
        return {
            "a": arm(None, course(accuracy=[0.1, 0.2]), 1, accuracy=0.2 * level),
            "b": arm(None, both, 1, accuracy=0.6 * level, loss=8.0),
        }

    second = arms(1)
    del second["a"]
    sweep = folder(tmp_path / "sweep", ({"k": 0}, arms(0.5)), ({"k": 1}, second))
    drawn = figures(sweep)
    colour = arm_styles(Comparison([sweep]))["b"].colour
    for name, last in (("accuracy", 0.6), ("accuracy_time", 0.6), ("loss", 8), ("accuracy_by_k", 0.6)):
        for axes in drawn[name].axes:
            assert {line.get_ydata()[-1] for line in axes.lines if to_hex(line.get_color()) == colour} == {last}
    reversed_arms = dict(reversed(arms(1).items()))
    styles = arm_styles(Comparison([sweep, folder(tmp_path / "run", ({}, reversed_arms))]))
    assert styles["sweep: b"].colour == styles["run: b"].colour == colour != styles["run: a"].colour
    assert styles["sweep: b"].dash != styles["run: b"].dash


def test_the_heat_map_holds_the_worst_over_the_attacks(tmp_path):
    accuracy = {(0.1, "x"): (0.9, 0.5), (0.1, "y"): (0.8, 0.7), (0.5, "x"): (0.6, 0.4), (0.5, "y"): (0.7, 0.1)}
    points = [
        ({"share": share, "attack": attack}, {"a": arm(accuracy=a), "b": arm(accuracy=b, diverged=float(b < 0.2))})
        for (share, attack), (a, b) in accuracy.items()
    ]
    results = folder(tmp_path, *points, report='worst_over = "attack"')
    assert [row.values["attack"] for row in worst(Comparison([results]), "accuracy")] == ["y", "x", "x", "y"]
    sheet = figures(results)["worst_accuracy"]
    assert sheet.axes[0].collections[0].get_array().tolist() == [[0.8, 0.6], [0.5, 0.1]]
    assert {"80.0", "60.0", "50.0", "10.0*", "* diverged", "Worst test accuracy (%)"} <= set(texts(sheet))


def test_a_target_that_is_never_reached_is_no_zero_in_a_figure(tmp_path):
    times = {(1, 1): 4.0, (1, 2): 3.0, (2, 1): None, (2, 2): 5.0}
    points = [({"j": j, "k": k}, {"default": arm(time_to_target_s=time)}) for (j, k), time in times.items()]
    results = folder(tmp_path, *points, report='metrics = ["time_to_target_s"]')
    drawn = figures(results)
    assert [text.get_text() for text in drawn["heatmap_time_to_target_s"].axes[0].texts] == [
        "4.00s", "3.00s", "never", "5.00s",
    ]  # fmt: skip
    lines = drawn["time_to_target_s_by_j"].axes[0].lines
    assert [list(line.get_xdata()) for line in lines if line.get_marker() == "x"] == [[2]]
    assert not any(0 in line.get_ydata() for line in lines)


def trusting(settings=None, **metrics):
    """One honest node, which hears two attackers and another honest node."""
    tables = course(false_trust=[1.0, 0.5, 0.0], false_distrust=[0.0, 0.0, 0.0])
    tables["nodes"] = {"repetition": 0, "role": ["honest", "honest", "attacker", "attacker"], "bytes_sent": 1.0}
    tables["trust"] = {"repetition": 0, "receiver": 0, "sender": [1, 2, 3], "trusted": [True, False, False]}
    return arm({"trust": PAPER} | (settings or {}), tables, 1, t_f=3.0, false_trust=0.0, false_distrust=0.0, **metrics)


def test_lemma_1s_bounds_are_those_of_its_formula(tmp_path):
    results = folder(tmp_path, ({}, {"paper": trusting()}))
    for axes, gap in zip(figures(results)["misclassification"].axes, (0.2, 0.1), strict=True):
        rounds, bound = axes.lines[-1].get_data()
        assert bound == pytest.approx(np.exp(-2 * (rounds - 1) * gap**2))
    seen = np.arange(5000)
    errors = 2 * np.exp(-2 * seen * 0.2**2) + np.exp(-2 * seen * 0.1**2)
    expected = 1 + sum(min(1, errors[t:].sum()) for t in seen)
    assert list(lemma.settling_bounds(Comparison([results])).values()) == pytest.approx([expected])


@pytest.mark.parametrize(
    "uncovered",
    [
        trusting({"trust": PAPER | {"rule": {"kind": "guarded"}}}),
        trusting({"attack": {"start": 500}}),
        trusting({"dynamics": {"kind": "markov"}}),
        trusting({"protocol": {"kind": "fedavg", "clients_per_round": 2}}),
        trusting({"protocol": {"kind": "gossip"}}),
        trusting(messages_dropped=1.0),
    ],
)
def test_no_bound_is_shown_where_the_lemma_does_not_hold(tmp_path, uncovered):
    comparison = Comparison([folder(tmp_path, ({}, {"paper": trusting(), "other": uncovered}))])
    assert [row.arm for row in lemma.settling_bounds(comparison)] == ["paper"]


def test_tables_by_group_give_auc_time_and_both_kinds_of_bytes(tmp_path):
    def grouped(kind, trained_on, compute):
        nodes = {"role": ["honest", "honest", "master"] * 2, "group": ["0", "east", ""] * 2, "compute_s": compute}
        pairs = {"model": "network", "trained_on": trained_on, "tested_on": [0, 1] * 2, "auc": [0.7, 0.8, 0.72, 0.8]}
        tables = {
            "nodes": {"repetition": [0, 0, 0, 1, 1, 1]} | nodes,
            "pairs": {"repetition": [0, 0, 1, 1]} | pairs,
            "metrics": {"repetition": [0, 1], "virtual_time_s": 6.0, "rounds": 3.0, "bytes_sent": 2000.0},
        }
        return arm({"protocol": {"kind": kind}, "data": {"kind": "qoe_synthetic"}}, tables, 2, auc=0.75)

    arms = {"pool": grouped("centralized", -1, [0, 0, 4.0] * 2), "ring": grouped("ring", 1, [1.0, 2, 0, 1.2, 2, 0])}
    pairs, training = group_tables(Comparison([folder(tmp_path, ({}, arms))]))
    assert pairs.header == ["Arm", "Model", "Trained on", "Tested on group 0", "Tested on east"]
    scores = [f"0.710 ± {T_1 * 0.01:.3f}", "0.800"]
    assert pairs.cells == [["pool", "network", "all", *scores], ["ring", "network", "east", *scores]]
    assert training.cells == [
        ["pool", "0 s", "0 s", "4.00 s", "6.00 s", "2.00 s", "2.00 kB", "0 B"],
        ["ring", f"1.10 ± {T_1 * 0.1:.2f} s", "2.00 s", "0 s", "6.00 s", "2.00 s", "0 B", "2.00 kB"],
    ]
    for table in (pairs, training):
        assert "On synthetic data." in table.tex() and "qoe_synthetic" in table.csv()


def test_a_large_sweep_shows_few_panels_and_says_so(tmp_path):
    one = arm(None, course(accuracy=[0.1, 0.2]), 1, accuracy=0.2)
    points = [({"j": j, "k": k}, {"a": one, "b": one}) for j in range(10) for k in range(5)]
    drawn = figures(folder(tmp_path, *points))
    assert max(len(sheet.axes) for sheet in drawn.values()) == 6
    assert "6 of 50 points" in drawn["accuracy"].caption


def test_the_trust_graph_of_a_large_sparse_network_has_edges(tmp_path):
    nodes = np.arange(2000)
    tables = {
        "nodes": {"repetition": 0, "role": ["honest"] * len(nodes), "bytes_sent": 1.0},
        "trust": {"repetition": 0, "receiver": nodes, "sender": np.roll(nodes, 1), "trusted": True},
    }
    lines = figures(folder(tmp_path, ({}, {"ring": arm(None, tables, 1, t_f=1.0)})))["trust_graph"].axes[0].lines
    assert sum(np.isnan(line.get_xdata()).sum() for line in lines) == 79  # a path of 80 nodes; NaN ends each edge


def test_a_new_report_removes_its_outdated_files_and_no_others(tmp_path):
    folder(tmp_path, ({}, {"a": arm(None, course(accuracy=[0.1, 0.2]), 1, accuracy=0.2)})).report()
    assert (tmp_path / "figures/accuracy.pdf").exists()
    (tmp_path / "figures/mine.png").touch()
    folder(tmp_path, ({}, {"a": arm()})).report()
    assert [path.name for path in tmp_path.glob("figures/*.p??")] == ["mine.png"]


def test_rare_errors_are_averaged_over_rounds_and_keep_their_rate(tmp_path):
    flickering = course(false_trust=[1.0, *[0.0, 0.02] * 500])
    results = folder(tmp_path, ({}, {"a": arm(None, flickering, 1, false_trust=0.0)}))
    rounds, rates = figures(results)["misclassification"].axes[0].lines[0].get_data()
    assert (rounds[0], rates[0]) == (1, 1)
    assert rates[rounds > 200] == pytest.approx(0.01, abs=0.001)


def test_a_mistake_in_an_edited_report_table_is_named(tmp_path):
    with pytest.raises(netsim.InputError, match=r"scenario\.toml: report\.metrics"):
        folder(tmp_path, ({}, {"a": arm()}), report='metrics = "accuracy"').report()


def test_the_name_of_a_point_keeps_every_value(tmp_path):
    points = [({"link.latency": time, "protocol.lr": 0.03}, {"a": arm(wait_s=2.0)}) for time in ("5 ms", "50 ms")]
    shown = [each.get_text() for each in figures(folder(tmp_path, *points))["time_breakdown"].axes[0].get_yticklabels()]
    assert "link.latency = 50 ms\nprotocol.lr = 0.03" in shown


def test_every_folder_is_in_the_figures_of_time(tmp_path):
    one = {"default": arm(None, course(accuracy=[0.1, 0.2]), 1, accuracy=0.2, wait_s=2.0)}
    sweep = folder(tmp_path / "sweep", *(({"k": k}, one) for k in range(9)))
    other = folder(tmp_path / "other", ({"j": 0}, one))
    drawn = figures(sweep, folder(tmp_path / "run", ({}, one)), other)
    assert {each.get_text() for each in drawn["time_breakdown"].axes[0].get_yticklabels()} == {"run", "sweep", "other"}
    assert drawn["time_breakdown"].caption.endswith("At k = 5. other is at j = 0.")
    assert [len(axes.lines) for axes in drawn["accuracy"].axes] == [2] * 6


def test_a_heat_map_shows_small_percentages_as_small(tmp_path):
    shares = {(1, 1): 0.0061, (1, 2): 0.61, (2, 1): 0.0003, (2, 2): 0.0}
    points = [({"j": j, "k": k}, {"default": arm(accuracy=share)}) for (j, k), share in shares.items()]
    cells = figures(folder(tmp_path, *points))["heatmap_accuracy"].axes[0].texts
    assert [text.get_text() for text in cells] == ["0.6", "61.0", "0.03", "0.0"]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_a_table_compiles_and_prints_its_names(tmp_path):
    literal = ["50%", "$x$", "#1&{x}\\", "[a]", "*b", "<|>", "a--b", '"q"', "\N{GREEK SMALL LETTER ALPHA}=0.1"]
    names = [*literal, "a_b^~`", "é ≥ \N{GREEK CAPITAL LETTER LAMDA}", "e\N{COMBINING ACUTE ACCENT}"]
    arms = {name: arm({"data": {"kind": "qoe_synthetic"}}, t_f=(3.0, 1.0, 3), virtual_time_s=2e-6) for name in names}
    comparison = Comparison([folder(tmp_path, ({}, arms))])
    head = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    table = comparison_table(comparison, comparison.rows).tex()
    (tmp_path / "paper.tex").write_text(f"{head}\n{table}\\end{{document}}", "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    printed = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, encoding="utf-8")
    assert set(literal) <= set(printed.replace(" ", "").split())
