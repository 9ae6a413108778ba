"""The command line, and the wheel."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from netsim import cli
from netsim.core.settings import Choice
from netsim.study.source import shipped

ROOT = Path(__file__).parents[1]
SHORT = ["byzantine_dominant", "--set", "rounds=5", "--set", "repetitions=2"]


@pytest.fixture
def netsim(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and gives its exit status, output and messages."""

    def netsim(*arguments):
        monkeypatch.setattr(sys, "argv", ["netsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return netsim


def test_run_shows_a_table_and_then_the_folder(netsim):
    status, output, _ = netsim("run", *SHORT, "--arm", "guarded", "--arm", "paper", "--trace")
    folder = Path(output.splitlines()[-1])
    assert status == 0
    assert "guarded" in output and "paper" in output and "isolated" not in output
    for name in (
        "scenario.toml",
        "summary.json",
        "rounds.parquet",
        "report.html",
        "figures/regret.pdf",
        "traces/paper.json",
    ):
        assert (folder / name).stat().st_size
    (folder / "report.html").unlink()
    assert netsim("report", folder)[:2] == (0, f"{folder / 'report.html'}\n")
    assert netsim("run", "--resume", folder, "--json")[0] == 0


def test_a_comparison_can_be_drawn_again_but_not_over_a_run(netsim):
    for name in "ab":
        netsim("run", "fedavg", "--set", "rounds=1", "--set", f"name={name}", "--timing-only", "--out", name)
    assert netsim("report", "a", "b", "--out", "both")[0] == netsim("report", "b", "--out", "both")[0] == 0
    assert "a" not in [line.partition(",")[0] for line in Path("both/tables/costs.csv").read_text().splitlines()]
    assert netsim("report", "a", "b", "--out", "a")[0] == 2


def test_json_is_all_that_is_printed(netsim):
    status, output, messages = netsim("run", "fedavg", "--set", "rounds=2", "--json", "--no-report", "--out", "here")
    arm = next(iter(json.loads(output, parse_constant=pytest.fail)["arms"].values()))
    assert status == 0
    assert {"virtual_time_s", "bytes_sent", "messages_in_flight", "accuracy", "auc", "loss"} <= arm["metrics"].keys()
    assert re.search(r"^round=2 accuracy=0\.\d{4}", messages, re.MULTILINE)


def test_a_warning_of_many_points_is_printed_once(netsim):
    ruined = ["--set", "attack.kind=non_finite", "--set", "attack.value=huge", "--set", "attack.nodes=1"]
    status, _, messages = netsim(
        "sweep", "fedavg", *ruined, "--set=rounds=2", "--set=sweep.seed=[1,2,3]", "--no-report"
    )
    (warning,) = [line for line in messages.splitlines() if "learning diverged" in line]
    assert status == 0
    assert warning.startswith("warning: seed = 1, ") and "and 2 more" in warning


def test_a_sweep_with_a_failed_point_exits_with_1(netsim):
    status, output, messages = netsim(
        "sweep", *SHORT, "--arm=paper", "--set", "sweep.link.loss=[0, 1]", "--json", "--no-report"
    )
    assert status == 1
    assert [(point["values"], list(point["arms"])) for point in json.loads(output)["points"]] == [
        ({"link.loss": 0}, ["paper"]),
        ({"link.loss": 1}, []),
    ]
    assert "failed: link.loss = 1, arm 'paper': repetition 0 stalled" in messages


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", *SHORT, "--set", "link.latancy=1 ms"], "did you mean 'latency'"),
        (["run", *SHORT, "--set", "link.latency=1 MB"], "not a unit of time"),
        (["run", *SHORT, "--set", "link.latency=-1 ms"], "cannot be negative"),
        (["run", *SHORT, "--set", "attack.nodes=46"], "46 attackers among 45 nodes"),
        (["run", *SHORT, "--set", "rounds"], "expected key=value"),
        (["run", *SHORT, "--out", Path(__file__) / "below"], "cannot write to the output folder"),
        (["run", *SHORT, "--jobs", "0"], "--jobs must be"),
        (["run", *SHORT, "--device", "tpu"], "unknown device"),
        (["run", "fedavg", "--engine", "lockstep"], "would give wrong results"),
        (["run", "fedavg", "--timing-only", "--set", "protocol.patience=2"], "durations depend"),
        (["run", "missing.toml"], "No such file"),
        (["run", Path(__file__)], "not valid TOML"),
        (["run", "--resume", "."], "no run to resume"),
        (["sweep", *SHORT], "has no [sweep]"),
        (["report", "."], "holds no results"),
        (["new", "mine", "--from", "fedav"], "did you mean 'fedavg'"),
    ],
)
def test_bad_input_exits_with_2_before_any_work(netsim, arguments, message):
    status, output, messages = netsim(*arguments)
    assert (status, output) == (2, "")
    assert message in messages and len(messages) < 400
    assert not list(Path().iterdir())


def test_new_writes_a_scenario_that_check_accepts(netsim):
    assert netsim("new", "mine", "--from", "byzantine_dominant")[:2] == (0, "mine.toml\n")
    assert netsim("new", "mine")[0] == 2
    status, output, _ = netsim("check", "mine.toml")
    assert (status, tomllib.loads(output)["name"]) == (0, "mine")
    assert "45 nodes, 1,980 links" in output


def test_list_has_a_line_for_every_scenario_and_kind(netsim):
    listed = {line.split()[0] for line in netsim("list")[1].splitlines() if len(line.split()) > 2}
    own = {
        kind
        for family in Choice.families.values()
        for kind, each in family.kinds.items()
        if "netsim." in each.__module__
    }
    assert listed >= own | shipped().keys()


def test_the_schema_accepts_the_shipped_scenarios_and_no_typo(netsim):
    import jsonschema

    validator = jsonschema.Draft202012Validator(json.loads(netsim("schema")[1]))
    for path in shipped().values():
        validator.validate(tomllib.loads(path.read_text()))
    assert not validator.is_valid({"protocol": {"kind": "ring", "quorum": 2}})
    assert not validator.is_valid({"link": {"latancy": "1 ms"}})


@pytest.mark.parametrize("command", ["--help", "list"])
def test_help_and_list_import_no_torch(command):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "netsim", command], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "pandas", "matplotlib"}


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_nothing_follows_the_last_line_once_triton_is_loaded():
    pytest.importorskip("triton")
    code = "import triton; from netsim.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_ctrl_c_leaves_no_half_written_file(tmp_path):
    command = [sys.executable, "-m", "netsim", "run", "byzantine_dominant", "--out", tmp_path]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as run:
        assert run.stderr.readline().startswith("round=")
        run.send_signal(signal.SIGINT)
        messages = run.stderr.read()
    assert run.returncode == 130
    assert "--resume" in messages and "Traceback" not in messages
    assert {path.name for path in tmp_path.iterdir()} - {".lock", "parts"} == {"options.json", "scenario.toml"}


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("netsim", "protocols", "scenarios"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", source], cwd=tmp_path, check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"netsim", "bin"}
    # Without `site`, the checkout's editable install cannot stand in for a file that the wheel lacks.
    libraries = [entry for entry in sys.path if entry.endswith("-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *libraries])}
    command = [sys.executable, "-S", tmp_path / "site" / "bin" / "netsim", "run", *SHORT, "--out", "run"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "run" / "report.html").exists()
