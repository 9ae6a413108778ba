"""Runs the studies that the docs show: `python results/regenerate.py [NAME ...]`.

Each folder here holds a `command`, its summary, and the figures and tables that the docs use. To add one, create an
empty file of its name. `accuracy_by_round.tsv` gets each arm's mean accuracy. A command that names data, such as
$MNIST, runs only where that variable is set.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Template

import netsim

HERE = Path(__file__).resolve().parent


def regenerate(folder: Path) -> None:
    try:
        command = [Template(word).substitute(os.environ) for word in shlex.split((folder / "command").read_text())]
    except KeyError as unset:
        print(f"{folder.name}: skipped, since {unset} is not set")
        return
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", *command, "--out", scratch], cwd=HERE.parent, check=True)
        summary = json.loads(Path(scratch, "summary.json").read_text())
        if "arms" in summary:
            del summary["folder"]
            (folder / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        else:
            shutil.copyfile(Path(scratch, "tables", "comparison.csv"), folder / "comparison.csv")
        for source, pattern in (("figures", "*.png"), ("tables", "*.csv")):
            for kept in folder.glob(pattern):
                shutil.copyfile(Path(scratch, source, kept.name), kept)
        if (curves := folder / "accuracy_by_round.tsv").exists():
            means = netsim.open_results(scratch).rounds.pivot_table("accuracy", "round", "arm")
            means.to_csv(curves, sep="\t", float_format="%.4f")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.parent.name for path in HERE.glob("*/command")):
        regenerate(HERE / name)
