"""Run folders, their summaries, and resuming."""

import errno
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import netsim
from netsim.core import files
from netsim.kernel import journal
from netsim.study import progress, sizing, workers
from netsim.study.folder import slug

STUDY = {
    "repetitions": 3,
    "rounds": 4,
    "topology": {"nodes": 4},
    "link": {"jitter": "1 ms"},
    "model": "logistic",
    "arms": {"fedavg": {}, "gossip": {"protocol": {"kind": "gossip", "mode": "average"}, "trust": {}}},
}
TABLES = ("metrics", "rounds", "nodes", "links", "trust", "pairs")


def run(scenario, out, **options):
    return netsim.run(scenario, out=out, report=False, device="cpu", **options)


def assert_same(first, second):
    for name in TABLES:
        pd.testing.assert_frame_equal(first.table(name), second.table(name), check_exact=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(STUDY, tmp_path_factory.mktemp("run"))


def test_the_summary_holds_means_and_student_intervals(finished):
    summary = json.loads((finished.folder / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary == finished.summary
    assert [(arm["engine"], arm["device"]) for arm in summary["arms"].values()] == [
        ("event", "cpu"),
        ("lockstep", "cpu"),
    ]
    values = finished.metrics.query("arm == 'fedavg'")["accuracy"]
    _, high = stats.t.interval(0.95, 2, values.mean(), stats.sem(values))
    expected = {"mean": values.mean(), "ci95": high - values.mean(), "n": 3}
    assert summary["arms"]["fedavg"]["metrics"]["accuracy"] == pytest.approx(expected)
    assert finished.compare().set_index("arm").loc["fedavg", "accuracy_ci95"] == pytest.approx(expected["ci95"])


def test_the_tables_are_tidy_and_agree(finished):
    assert len(finished.rounds) == 2 * 3 * 4
    by_run = ["arm", "repetition"]
    total = finished.metrics.set_index(by_run)["bytes_sent"].tolist()
    assert total[:3] == [4 * 4 * 2 * 650 * 4] * 3
    assert finished.nodes.groupby(by_run)["bytes_sent"].sum().tolist() == total
    assert finished.links.groupby(by_run)["bytes"].sum().tolist() == total
    assert set(finished.trust["arm"]) == {"gossip"}
    assert finished.settings("gossip")["trust"]["rule"] == {"kind": "guarded"}


def test_the_weights_load_into_the_model_and_give_the_reported_accuracy(finished):
    arm = netsim.load(STUDY).arms["fedavg"]
    model, rows = arm.model.build((64,), 10), arm.data.federate(0, 2, 4, "cpu")
    model.load_state_dict({name: torch.tensor(value) for name, value in finished.weights("fedavg", 2).items()})
    test = np.concatenate(rows.test)
    accuracy = (model(rows.samples.x[test]).argmax(1) == rows.samples.y[test]).double().mean().item()
    assert accuracy == pytest.approx(finished.metrics["accuracy"][2])


def test_the_stored_scenario_repeats_the_run(finished, tmp_path):
    assert_same(finished, run(finished.folder / "scenario.toml", tmp_path))


def test_arrays_are_stored_with_the_scenario(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3))
    first = run({"rounds": 2, "data": {"kind": "arrays", "x": x, "y": x[:, 0] > 0}}, tmp_path / "first")
    moved = first.folder.rename(tmp_path / "moved")
    assert_same(netsim.open_results(moved), run(moved / "scenario.toml", tmp_path / "second"))


def test_nothing_is_overwritten(finished, tmp_path):
    with pytest.raises(netsim.InputError, match="never overwritten"):
        run(STUDY, finished.folder)
    (tmp_path / "scenario.toml").write_text("# mine")
    with pytest.raises(netsim.InputError, match=r"scenario\.toml exists"):
        run(STUDY, tmp_path)
    assert (tmp_path / "scenario.toml").read_text() == "# mine"


def test_runs_without_a_folder_each_get_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {run({"name": "../x", "rounds": 1}, None).folder for _ in range(2)}
    assert [folder.parent for folder in folders] == [tmp_path / "results" / "runs"] * 2


def test_any_name_gives_its_own_plain_file_name():
    names = ["a", "A", "../x", "x", "<script>", "=1+1", "a_b%", "$x$", "con", "", "é" * 200]
    assert len({slug(name).lower() for name in names}) == len(names)
    assert all(slug(name).replace("_", "").isalnum() and slug(name).isascii() for name in names)


def test_an_interrupted_run_resumes_within_its_rounds(finished, tmp_path, monkeypatch):
    heard = []

    def watcher(self, unit):
        def watch(round, metrics):
            heard.append((unit.label, round))
            if len(heard) == 3:
                raise KeyboardInterrupt

        return watch

    monkeypatch.setattr(progress.Progress, "watcher", watcher)
    monkeypatch.setattr(journal, "_PERIOD", 0)
    monkeypatch.setattr(journal, "_PATIENCE", 0)
    monkeypatch.setattr("netsim.kernel.event._BACKLOG_JOBS", 3)
    unbroken = tmp_path / "unbroken"
    with pytest.raises(KeyboardInterrupt):
        run(STUDY, tmp_path / "run")
    assert not list(tmp_path.rglob(f"*{files.UNFINISHED}"))
    with pytest.raises(netsim.InputError, match="unfinished"):
        netsim.open_results(tmp_path / "run")
    with pytest.raises(netsim.InputError, match="another, unfinished run"):
        run(STUDY | {"rounds": 5}, tmp_path / "run")
    resumed = netsim.resume(tmp_path / "run", report=False)
    assert [round for arm, round in heard if arm == "fedavg"] == [1, 2, 3, 3, 4]
    assert_same(resumed, run(STUDY, unbroken))


def test_the_wall_time_of_a_resumed_run_counts_what_came_before(tmp_path, monkeypatch):
    clock = [0.0]

    def watch(round, metrics):
        clock[0] += 100
        if clock[0] == 300:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "watcher", lambda self, unit: watch)
    monkeypatch.setattr(journal, "monotonic", lambda: clock[0])
    monkeypatch.setattr(workers, "perf_counter", lambda: clock[0])
    monkeypatch.setattr("netsim.kernel.event._BACKLOG_JOBS", 3)
    with pytest.raises(KeyboardInterrupt):
        run(STUDY, tmp_path, arms=["fedavg"])
    assert netsim.resume(tmp_path, report=False).summary["arms"]["fedavg"]["wall_s"] == 100 * STUDY["rounds"]


def test_a_full_disk_loses_nothing_that_had_finished(finished, tmp_path, monkeypatch):
    write_bytes, written = Path.write_bytes, []

    def filling(path, content):
        written.extend([path] * (path.parent.name == "parts"))
        if len(written) == 2:
            write_bytes(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(netsim.RunError, match="No space left"):
        patch.setattr(Path, "write_bytes", filling)
        patch.setattr(journal, "_PERIOD", 1e9)
        run(STUDY, tmp_path)
    assert len(list((tmp_path / "parts").iterdir())) == 1
    simulate, engines = workers.simulate, []
    monkeypatch.setattr(workers, "simulate", lambda *given: engines.append(given[2]) or simulate(*given))
    assert_same(netsim.resume(tmp_path, report=False), finished)
    assert engines == ["lockstep"]


def test_a_failed_arm_is_named_and_the_others_are_kept(tmp_path):
    study = {"rounds": 2, "protocol": "trust_mtl", "arms": {"cut": {"link.loss": 1.0}, "fine": {}}}
    with pytest.raises(netsim.RunError, match="arm 'cut': repetition 0 stalled"):
        run(study, tmp_path)
    assert len(list((tmp_path / "parts").iterdir())) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"link.latency": ["1 ms"]}, "1 values for"),
        ({"model": "cnn", "data": "qoe_synthetic", "topology.nodes": 3}, "needs images"),
        ({"protocol": "fedgie", "data": "digits", "model": "qoe_net"}, "Dropout|BatchNorm"),
        ({"protocol": "trust_mtl", "data.dim": 10**6, "rounds": 10**6}, "of memory.*lower rounds or data.dim"),
    ],
)
def test_what_cannot_run_is_refused_before_any_work(tmp_path, changes, message):
    with pytest.raises(netsim.InputError, match=message):
        run({"arms": {"fine": {}, "wrong": changes}}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_less_memory_refuses_a_job_that_more_would_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_memory", lambda: 10**8)
    with pytest.raises(netsim.InputError, match=r"there is 100 MB; lower topology.nodes"):
        run({"protocol": "trust_mtl", "topology.nodes": 2000, "rounds": 1}, tmp_path)


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "format 2.*upgrade netsim"), ('{"form', "damaged")])
def test_a_newer_or_damaged_folder_is_refused(tmp_path, text, message):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(netsim.InputError, match=message):
        netsim.open_results(tmp_path)
