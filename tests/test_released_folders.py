"""Folders that netsim 0.1.0 wrote. The unfinished ones hold a finished arm, and a checkpoint within the other."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import netsim
from netsim.study.folder import TABLES

STUDY = {
    "name": "old",
    "repetitions": 2,
    "rounds": 3,
    "topology": {"nodes": 2},
    "model": "logistic",
    "data": {"kind": "qoe_synthetic", "partition": "iid"},
    "arms": {"gossip": {"protocol": {"kind": "gossip", "mode": "average"}, "trust": {}}, "fedavg": {}},
}
GRID = {"link.latency": ["5 ms", "50 ms"]}
SHOWN = {"report": False, "progress": True}


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(Path(__file__).parent / "stored" / name, tmp_path / name)


def assert_same(first, second):
    for name in TABLES:
        pd.testing.assert_frame_equal(first.table(name), second.table(name), check_exact=True)


def test_a_run_opens(stored):
    results = netsim.resume(stored("format_1"))
    assert results.arms == ["fedavg", "gossip"]
    assert results.metrics["bytes_sent"].tolist() == [2 * 2 * 2 * 650 * 4] * 2 + [2 * 2 * 650 * 4] * 2
    assert all(len(results.table(name)) for name in TABLES)
    assert results.weights("fedavg")["1.weight"].shape == (10, 64)
    assert results.settings("gossip")["protocol"]["mode"] == "average"
    assert (results.folder / "report.html").exists()


def test_a_sweep_opens(stored):
    results = netsim.open_results(stored("format_1_sweep"))
    assert all(set(results.table(name)["link.latency"]) == {"5 ms", "50 ms"} for name in TABLES)
    assert results.settings("fedavg", point=1)["link"]["latency"] == "50 ms"
    model_bytes = sum(each.nbytes for each in results.weights("fedavg", repetition=1, point=1).values())
    assert results.metrics.query("arm == 'fedavg'")["bytes_sent"].tolist() == [3 * 2 * 2 * model_bytes] * 4
    assert results.report().exists() and (results.folder / "figures" / "timeline.png").exists()


def test_a_sweep_that_runs_again_keeps_its_earlier_results(stored):
    old = netsim.open_results(folder := stored("format_1_sweep"))
    metrics, weights = old.metrics, old.weights("gossip", point=1)
    new = netsim.sweep(folder / "scenario.toml", out=folder, report=False)
    assert [point["cached"] for point in new.points] == [False, False]
    earlier = netsim.open_results(folder / "earlier" / "1")
    pd.testing.assert_frame_equal(earlier.metrics, metrics)
    np.testing.assert_equal(earlier.weights("gossip", point=1), weights)


@pytest.mark.parametrize(
    "go_on", [lambda folder: netsim.resume(folder, **SHOWN), lambda folder: netsim.run(STUDY, out=folder, **SHOWN)]
)
def test_an_unfinished_run_ends_as_an_unbroken_one(stored, tmp_path, capsys, go_on):
    assert_same(go_on(stored("format_1_unfinished_run")), netsim.run(STUDY, out=tmp_path / "new", **SHOWN))
    assert capsys.readouterr().err.count("another version of netsim") == 1


def test_an_unfinished_sweep_ends_as_an_unbroken_one(stored, tmp_path, capsys):
    folder = stored("format_1_unfinished_sweep")
    assert_same(*(netsim.sweep(STUDY, GRID, out=out, **SHOWN) for out in (folder, tmp_path / "new")))
    assert [point["cached"] for point in netsim.sweep(STUDY, GRID, out=folder, **SHOWN).points] == [True, True]
    assert capsys.readouterr().err.count("another version of netsim") == 1
