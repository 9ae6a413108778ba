"""A user's own kinds, and the examples that show them."""

import subprocess
import sys
from pathlib import Path

import pytest

import netsim

ROOT = Path(__file__).parents[1]

KINDS = """
from typing import Literal
import numpy as np
from pydantic import Field
import netsim

class Parity(netsim.Dataset):
    kind: Literal["sign"] = "sign"
    rows: int = Field(default=200, ge=10)

    def load(self):
        x = np.random.default_rng(0).normal(size=(self.rows, 2))
        return netsim.Loaded(x, x[:, 0] > 0)

class Huge(netsim.Attack):
    kind: Literal["huge"] = "huge"

    def forge(self, scene):
        return -1000 * scene.mean

class Shortest(netsim.Aggregator):
    kind: Literal["shortest"] = "shortest"

    def combine(self, vectors, weights):
        return vectors[vectors.norm(dim=1).argmin()]

class Suspicious(netsim.Rule):
    kind: Literal["suspicious"] = "suspicious"

    def trusts(self, beta, trust):
        return beta > 1
"""


def run(scenario, out):
    return netsim.run(scenario, out=out, report=False).summary["arms"]


def test_a_data_set_an_attack_an_aggregator_and_a_rule_from_one_file(tmp_path):
    (tmp_path / "kinds.py").write_text(KINDS)
    study = {
        "plugins": [tmp_path / "kinds.py"],
        "data": "sign",
        "model": "logistic",
        "attack": {"kind": "huge", "nodes": 3},
    }
    study["arms"] = {
        "open": {},
        "robust": {"protocol.aggregator": "shortest"},
        "filtered": {"trust": {"rule": "suspicious", "probes": 500}},
    }
    accuracy = {name: arm["metrics"]["accuracy"]["mean"] for name, arm in run(study, tmp_path / "run").items()}
    assert accuracy["open"] < 0.5 < 0.7 < min(accuracy["robust"], accuracy["filtered"])
    with pytest.raises(netsim.InputError, match=r"data.rows: must be greater than or equal to 10"):
        netsim.load(study, ["data.rows=3"])
    (tmp_path / "kinds.py").unlink()
    assert netsim.load(tmp_path / "run" / "scenario.toml").arms["open"].data.rows == 200


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = (", r"SyntaxError.*own\.py, line 1\)$"),
        ("lazy from os import nothing\nnothing()", r"cannot import name 'nothing'.*own\.py, line 2"),
        (KINDS.replace("rows: int", "rows: np.ndarray"), "Unable to generate pydantic-core schema.*ndarray"),
        ("\n1 / 0", r"ZeroDivisionError.*own\.py, line 2"),
        (KINDS.replace('"huge"', '"alie"'), "already has the attack 'alie'"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_broken_plugin_is_bad_input(tmp_path, code, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(netsim.InputError, match=message):
        netsim.load({"plugins": [tmp_path / "own.py"]})


def test_a_fault_in_a_protocol_names_its_line(tmp_path):
    code = (ROOT / "examples" / "fastest.py").read_text().replace("master.initial", "master.first")
    (tmp_path / "own.py").write_text(code)
    line = next(number for number, text in enumerate(code.split("\n"), 1) if "master.first" in text)
    with pytest.raises(netsim.RunError, match=rf"AttributeError.*own\.py, line {line}"):
        run({"plugins": [tmp_path / "own.py"], "protocol": "fastest"}, tmp_path / "run")


@pytest.mark.parametrize(("result", "gave"), [("vectors.mean()", r"shape \(\)"), ("None", "NoneType")])
def test_an_aggregator_must_give_one_vector(tmp_path, result, gave):
    (tmp_path / "own.py").write_text(KINDS.replace("vectors[vectors.norm(dim=1).argmin()]", result))
    study = {"plugins": [tmp_path / "own.py"], "model": "logistic", "protocol.aggregator": "shortest"}
    with pytest.raises(netsim.RunError, match=rf"'shortest': combine must give shape \(650,\), not {gave}"):
        run(study, tmp_path / "run")


def test_the_tutorial_is_fedavg_with_a_quorum(tmp_path):
    code = (ROOT / "examples" / "fastest.py").read_text()
    assert code in (ROOT / "docs" / "extending.md").read_text()
    assert code.count("\n") < 40
    same = {"arms.fedavg.protocol": {"quorum": 4, "weighting": "uniform"}}
    own, fedavg = run(netsim.load(ROOT / "examples" / "fastest.toml", same), tmp_path).values()
    assert own["metrics"] == fedavg["metrics"]


def test_the_scripted_sweep_needs_no_main_guard(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / "scripted_sweep.py"], cwd=tmp_path, check=True)
    table = netsim.open_results(tmp_path / "results" / "runs" / "wine-sweep").compare()
    assert table["virtual_time_s"].tolist() == pytest.approx([0.02, 0.02, 2, 2], abs=0.002)
    assert table["accuracy"].max() > 0.9


def test_kinds_and_models_of_a_notebook_reach_the_workers(tmp_path):
    cell = f"""{KINDS}
import torch

class Net(torch.nn.Linear):
    pass

study = {{"data": "sign", "model": lambda shape, classes: Net(2, classes), "protocol.aggregator": "shortest"}}
losses = [netsim.run(study, jobs=jobs, report=False).metrics["loss"][0] for jobs in (1, 2)]
assert abs(losses[0] - losses[1]) < 1e-4 and losses[0] < 0.6, losses
"""
    assert subprocess.run([sys.executable, "-c", cell], cwd=tmp_path).returncode == 0
