"""Sweeps: reuse, failures, kills, and workers."""

import importlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

import netsim
from netsim.study import identity

SMALL = {"rounds": 3, "repetitions": 2, "topology": {"nodes": 4}, "link": {"jitter": "1 ms"}, "model": "logistic"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
GRID = {"link.latency": ["5 ms", "50 ms"], "protocol.lr": [0.03, 0.1]}
EXAMPLES = Path(__file__).parents[1] / "examples"


def sweep(scenario, grid, out, **options):
    return netsim.sweep(scenario, grid, out=out, report=False, device="cpu", **options)


def cached(results):
    return [point["cached"] for point in results.points]


def assert_agree(first, second):
    """Clocks and counts match, and learning agrees within rounding."""
    for name in ("metrics", "rounds", "nodes", "links"):
        tables = [each.table(name).drop(columns="point", errors="ignore") for each in (first, second)]
        learnt = tables[0].columns.intersection(["loss", "auc"])
        pd.testing.assert_frame_equal(*(table.drop(columns=learnt) for table in tables), check_exact=True)
        pd.testing.assert_frame_equal(*(table[learnt] for table in tables), atol=1e-4)


def test_a_point_equals_a_run_with_its_values(tmp_path):
    results = sweep(SMALL, GRID, tmp_path / "sweep")
    alone = netsim.run(SMALL, set=results.points[2]["values"], out=tmp_path / "run", report=False, device="cpu")
    assert results.points[2]["values"] == {"link.latency": "50 ms", "protocol.lr": 0.03}
    assert results.points[2]["arms"]["default"]["metrics"] == alone.summary["arms"]["default"]["metrics"]
    rows = results.metrics.query("`link.latency` == '50 ms' and `protocol.lr` == 0.03")
    assert rows["loss"].tolist() == alone.metrics["loss"].tolist()
    np.testing.assert_equal(results.weights(repetition=1, point=2), alone.weights(repetition=1))


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-100] + bytes(100)])
def test_a_damaged_result_is_computed_again(tmp_path, damage):
    first = sweep(SMALL, {"seed": [1]}, tmp_path).metrics
    (part,) = (tmp_path / "parts").iterdir()
    part.write_bytes(damage(part.read_bytes()))
    again = sweep(SMALL, {"seed": [1]}, tmp_path)
    assert cached(again) == [False]
    pd.testing.assert_frame_equal(again.metrics, first)


def test_only_what_is_missing_is_computed_and_earlier_points_are_kept(tmp_path):
    assert cached(sweep(SMALL, {"seed": [1, 2]}, tmp_path)) == [False, False]
    assert cached(sweep(SMALL, {"seed": [1, 2, 3]}, tmp_path)) == [True, True, False]
    assert cached(sweep(SMALL | {"repetitions": 1}, {"seed": [3, 4]}, tmp_path)) == [True, False]
    earlier = netsim.open_results(tmp_path / "earlier" / "1")
    assert earlier.metrics["seed"].tolist() == [1, 1, 2, 2, 3, 3]
    assert earlier.weights(point=1)
    assert cached(netsim.sweep(tmp_path / "scenario.toml", out=tmp_path, report=False, device="cpu")) == [True, True]


def test_a_stale_result_is_never_reused(tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, 0] > 0)
    plugin = tmp_path / "fastest.py"
    plugin.write_text((EXAMPLES / "fastest.py").read_text())
    study = SMALL | {"plugins": [plugin], "protocol": "fastest", "data": {"kind": "npz", "path": tmp_path / "rows.npz"}}

    def reused(changes=(), **options):
        return cached(sweep(study | dict(changes), {"seed": [0]}, tmp_path / "out", **options)) == [True]

    assert [reused(), reused()] == [False, True]
    assert not reused({"rounds": 2})
    assert not reused(timing_only=True)
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, 1] > 0)
    assert not reused()
    plugin.write_text(plugin.read_text().replace("quorum=self.keep", "quorum=1"))
    assert not reused()
    model = torch.nn.Linear(3, 2)
    assert [reused({"model": model}), reused({"model": model})] == [False, True]
    torch.nn.init.zeros_(model.bias)
    assert not reused({"model": model})
    monkeypatch.setattr(identity, "release", lambda: "99.0")
    assert not reused()


def test_a_factory_edited_after_its_import_leaves_no_stale_result(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "from torch import nn\ndef net(shape, classes): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10{}))"

    def model_bytes():
        results = sweep(SMALL | {"model": "edited_networks:net"}, {"seed": [0]}, tmp_path / "out")
        return results.metrics["bytes_sent"][0] / (3 * 4 * 2)

    (tmp_path / "edited_networks.py").write_text(code.format(""))
    assert model_bytes() == 4 * 650
    (tmp_path / "edited_networks.py").write_text(code.format(", bias=False"))
    with pytest.warns(UserWarning, match="edited_networks.py has changed"):
        assert model_bytes() == 4 * 650
    importlib.reload(sys.modules["edited_networks"])
    assert model_bytes() == 4 * 640


@pytest.mark.filterwarnings("ignore:.*has changed")
@pytest.mark.parametrize("user", ["plugin", "factory", "function"])
def test_an_edit_to_an_imported_module_is_noticed(tmp_path, monkeypatch, user):
    monkeypatch.syspath_prepend(tmp_path)
    layers = "nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    net = f"def net(shape, classes):\n from parts_{user}.layers import nn\n return {layers}"
    for name, code in {
        f"{user}_net.py": net,
        f"parts_{user}/__init__.py": "",
        f"parts_{user}/layers.py": "from torch import nn\nfrom .deep import sizes",
        f"parts_{user}/deep/sizes.py": "WIDTH = 1",
        f"parts_{user}/unused.py": "",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(code)
    exec(net, script := {"__name__": "__main__"})
    study = {
        "plugin": {"plugins": [tmp_path / "plugin_net.py"]},
        "factory": {"model": "factory_net:net"},
        "function": {"model": script["net"]},
    }[user]

    def reused_after(edited):
        (tmp_path / f"parts_{user}" / edited).write_text("WIDTH = 22")
        return cached(sweep(SMALL | study, {"seed": [0]}, tmp_path / "out", timing_only=True))[0]

    assert [reused_after(name) for name in ("new.py", "unused.py", "deep/sizes.py")] == [False, True, False]


SCRIPT = """
import functools, torch, netsim
from typing import Literal

SHIFT = torch.zeros(10)

class Scaled(netsim.Aggregator):
    kind: Literal["scaled"] = "scaled"
    def combine(self, updates, weights):
        return updates.mean(0) * self.factor
    @functools.cached_property
    def factor(self):
        return scale if self.kind in {"scaled", "other", "third"} else 1

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) + SHIFT

def cached(seeds):
    torch.manual_seed(0)
    model = torch.nn.utils.parametrizations.weight_norm(Net(64, 10))
    study = {"rounds": 1, "model": model, "protocol": {"aggregator": "scaled"}}
    results = netsim.sweep(study, {"seed": seeds}, out="out", report=False, timing_only=True)
    print(*(point["cached"] for point in results.points))

scale = 1
"""


def test_a_script_counts_by_what_its_classes_read(tmp_path):
    def printed(script):
        (tmp_path / "study.py").write_text(script)
        return subprocess.check_output([sys.executable, "study.py"], cwd=tmp_path, text=True).splitlines()

    assert printed(SCRIPT + "cached([0]); scale = 2; cached([0]); SHIFT += 1; cached([0])") == ["False"] * 3
    edited = (
        "# More seeds.\n"
        + SCRIPT
        + "cached([0, 1]); Net.forward = lambda self, x: x.flatten(1) @ self.weight.T; cached([0])"
    )
    assert printed(edited) == ["True False", "False"]


def test_a_factory_that_cannot_be_pickled_runs_but_is_neither_reused_nor_sent(tmp_path):
    lock = threading.Lock()

    def factory(shape, classes):
        with lock:
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes))

    study = SMALL | {"model": factory}
    with pytest.warns(UserWarning, match="cannot tell whether factory has changed"):
        assert [cached(sweep(study, {"seed": [0]}, tmp_path)) for _ in range(2)] == [[False], [False]]
        with pytest.raises(netsim.InputError, match="cannot be sent to workers"):
            sweep(study, {"seed": [0]}, tmp_path, jobs=2)


def test_swept_objects_are_told_apart(tmp_path):
    grid = {"topology": [nx.path_graph(4), nx.star_graph(3)], "protocol.steps": [None, 1]}
    results = sweep(SMALL | {"protocol": "gossip", "topology": None}, grid, tmp_path)
    assert results.metrics.groupby(list(grid), sort=False).size().to_dict() == {
        (graph, steps): 2 for graph in ("Graph #1", "Graph #2") for steps in ("none", 1)
    }
    assert set(results.links.query("topology == 'Graph #2'")[["src", "dst"]].min(axis=1)) == {0}
    with pytest.raises(netsim.InputError, match="unknown table 'round'; did you mean 'rounds'"):
        results.table("round")


def test_no_report_outlives_the_sweep_that_it_shows(tmp_path):
    report = netsim.report(sweep(SMALL, {"seed": [1]}, tmp_path, timing_only=True))
    (tmp_path / "figures" / "mine.png").touch()
    sweep(SMALL, {"seed": [1]}, tmp_path, timing_only=True)
    assert report.exists()
    sweep(SMALL, {"seed": [1, 2]}, tmp_path, timing_only=True)
    assert not report.exists()
    assert [path.name for path in tmp_path.glob("*/*") if path.suffix in (".png", ".csv")] == ["mine.png"]


def test_a_plugin_that_exits_fails_its_point_only(tmp_path):
    (tmp_path / "exiting.py").write_text("""
import sys, netsim
from typing import Literal
class Exiting(netsim.Aggregator):
    kind: Literal["exiting"] = "exiting"
    def combine(self, updates, weights):
        sys.exit(0)
""")
    study = SMALL | {"plugins": [tmp_path / "exiting.py"]}
    results = sweep(study, {"protocol.aggregator": ["exiting", "mean"]}, tmp_path / "out")
    assert ["SystemExit" in point.get("error", "") for point in results.points] == [True, False]


def test_every_point_is_checked_before_the_first_runs(tmp_path):
    with pytest.raises(netsim.InputError, match=r"at protocol.quorum = 9: protocol.quorum is 9"):
        sweep(SMALL, {"protocol.quorum": [1, 9]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_point_does_not_stop_the_rest(tmp_path):
    results = sweep({"rounds": 2, "protocol": "trust_mtl"}, {"link.loss": [1.0, 0.0]}, tmp_path)
    assert [point["values"] for point in results.failures] == [{"link.loss": 1.0}]
    assert "stalled" in results.failures[0]["error"]
    assert results.metrics["link.loss"].tolist() == [0.0]


def test_two_sweeps_into_one_folder_take_turns(tmp_path):
    with ThreadPoolExecutor() as threads:
        both = list(threads.map(lambda _: sweep(SMALL, GRID, tmp_path / "shared"), range(2)))
    assert sorted(map(cached, both)) == [[False] * 4, [True] * 4]
    assert_agree(netsim.open_results(tmp_path / "shared"), sweep(SMALL, GRID, tmp_path / "alone"))


# Forks, since importing torch for each of the twenty victims would take a minute.
KILLER = """
import os, random, signal, sys, time
import netsim, netsim.study.runner, netsim.learning.hindsight, torch
torch.set_num_threads(1)
study = {"rounds": 30, "repetitions": 2, "protocol": "trust_mtl", "data": {"dim": 5}, "link": {"jitter": "1 ms"}}
arms = {str(seed): {"seed": seed} for seed in range(12)}
work = {
    "sweep": lambda out: netsim.sweep(study, {"seed": range(12)}, out=out, report=False, device="cpu"),
    "run": lambda out: netsim.resume(out, report=False) if os.path.exists(out + "/scenario.toml")
    else netsim.run(study | {"arms": arms}, out=out, report=False, device="cpu"),
}[sys.argv[1]]
work("warm")
start = time.monotonic()
work("unbroken")
whole, kills, chance = time.monotonic() - start, 0, random.Random(0)
for folder in range(100):
    while True:
        if not (child := os.fork()):
            work(f"killed{folder}")
            os._exit(0)
        time.sleep(chance.uniform(0, 0.6) * whole)
        if kills < 20:
            os.kill(child, signal.SIGKILL)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            break
        kills += 1
    assert status == 0
    if kills == 20:
        break
print(kills)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks and kills processes")
@pytest.mark.parametrize("command", ["sweep", "run"])
def test_twenty_kills_change_no_number(tmp_path, command):
    alone = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", KILLER, command], cwd=tmp_path, env=alone, capture_output=True, text=True
    )
    assert done.stdout.strip() == "20", done.stderr
    unbroken = netsim.open_results(tmp_path / "unbroken")
    for folder in tmp_path.glob("killed*"):
        for name in ("metrics", "rounds", "nodes", "links"):
            pd.testing.assert_frame_equal(
                netsim.open_results(folder).table(name), unbroken.table(name), check_exact=True
            )


@pytest.fixture
def with_plugin():
    return SMALL | {"plugins": [EXAMPLES / "fastest.py"], "arms": {"own": {"protocol": "fastest"}, "fedavg": {}}}


def test_two_jobs_give_the_results_of_one_even_if_a_worker_is_killed(tmp_path, with_plugin):
    (tmp_path / "fatal.py").write_text(f"""
import os, pathlib, netsim
from typing import Literal

class Fatal(netsim.Rule):
    kind: Literal["fatal"] = "fatal"

    def trusts(self, beta, trust):
        mark = pathlib.Path({str(tmp_path)!r}, "died")
        if os.getpid() != {os.getpid()} and not mark.exists():
            mark.touch()
            os._exit(9)
        return beta > -100
""")
    study = with_plugin | {"plugins": [*with_plugin["plugins"], tmp_path / "fatal.py"], "trust": {"rule": "fatal"}}
    assert_agree(sweep(study, GRID, tmp_path / "one"), sweep(study, GRID, tmp_path / "two", jobs=2))
    assert (tmp_path / "died").exists()


def test_a_row_of_a_table_leads_to_its_point(tmp_path, capsys):
    results = sweep(SMALL, {"protocol.lr": [0.03, 0.1]}, tmp_path, set={"protocol.lr": 1}, progress=True)
    assert "--set protocol.lr has no effect" in capsys.readouterr().err
    row = results.table("metrics", ["protocol.lr", "loss"]).iloc[-1]
    assert results.settings(point=row["point"])["protocol"]["lr"] == row["protocol.lr"] == 0.1
    np.testing.assert_equal(results.weights(point=row["point"]), results.weights(point=1))
    for call, message in [
        (lambda: results.weights(point=2), "no point 2 among its 2"),
        (lambda: results.table("metrics", ["acuracy"]), "did you mean 'accuracy'"),
        (lambda: results.table("rounds", filters=[("round", "==", "last")]), "cannot read .*rounds.parquet"),
    ]:
        with pytest.raises(netsim.InputError, match=message):
            call()


def test_a_cluster_without_workers_and_one_that_ends_are_reported(tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as cluster, ThreadPoolExecutor(1) as thread:
        swept = thread.submit(sweep, SMALL, GRID, tmp_path, scheduler=cluster.scheduler_address, progress=True)
        while not (cluster.scheduler.tasks or swept.done()):
            time.sleep(0.05)
        cluster.close()
        with pytest.raises(netsim.RunError, match="lost the Dask scheduler"):
            swept.result()
    assert "waiting for a worker" in capsys.readouterr().err


def test_a_dask_cluster_gives_the_results_of_one_job(tmp_path, with_plugin):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **LOOPBACK) as cluster:
        swept = sweep(with_plugin, GRID, tmp_path / "cluster", scheduler=cluster.scheduler_address)
        split = netsim.run(SMALL, out=tmp_path / "split", report=False, scheduler=cluster.scheduler_address)
    assert_agree(swept, sweep(with_plugin, GRID, tmp_path / "one"))
    assert_agree(split, netsim.run(SMALL, out=tmp_path / "whole", report=False))
