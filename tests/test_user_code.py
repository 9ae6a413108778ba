"""Scripts, plug-ins and factories in today's Python: edits are noticed, nothing else is, and workers can run them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import netsim
from netsim.study.fingerprint import fingerprint
from netsim.study.pickling import dumps

pytestmark = pytest.mark.filterwarnings("error:netsim cannot tell")

HEAD = """
import dataclasses, enum, functools, typing
lazy import xml.dom.minidom
lazy import not_installed.part
lazy from fractions import Fraction
lazy from not_installed import tool
if typing.TYPE_CHECKING:
    from torch import Tensor
"""

# Each defines f, which gives 7, and 8 once the 7 is edited.
SCRIPTS = {
    "lazy name": "def f(): return int(Fraction(7))",
    "lazy submodule": "def f(): return int((lambda: xml.dom.minidom)().Document().createComment('7').data)",
    "missing import": """
def f():
    for use in (lambda: tool, lambda: not_installed.part):
        try: return use()
        except ModuleNotFoundError: pass
    return 7
""",
    "annotations": "def f(x: Tensor = None, *, y: Fraction = 7) -> tool: return y",
    "dataclass": """
@dataclasses.dataclass(frozen=True)
class Options:
    x: Tensor | None = None
    y: Fraction = 7
def f(): return Options().y
""",
    "named tuple": """
class Pair(typing.NamedTuple):
    x: list[Tensor]
    y: int = 7
def f(): return Pair([]).y
""",
    "enum": "class Mode(enum.Enum): A = 7\ndef f(): return Mode.A.value",
    "generics": """
class Box[T: Tensor, *Ts, **P]:
    def get[U](self, x: U) -> T: return typing.cast(U, x)
def f(): return Box[int, str, [int]]().get(7)
""",
    "alias": "type Size[T] = typing.Literal[7] | T\ndef f(): return Size[int].__value__.__args__[0].__args__[0]",
    "recursive alias": "type Tree = Tensor | Fraction | list[Tree]\ndef f(): return typing.cast(Tree, 7)",
    "sentinel": "UNSET = sentinel('UNSET')\ndef f(x=UNSET): return 7 if x is UNSET else x",
    "frozendict": "SIZES = frozendict(a=7)\ndef f(): return SIZES['a']",
    "cache": "@functools.cache\ndef g(n): return g(n - 1) if n else 7\ndef f(): return g(2)",
    "set": "NAMES = {'a', 'b', 'c', 'd', 'e', '7'}\ndef f(): return int(min(NAMES))",
}


def defined(script):
    exec(HEAD + script, scope := {"__name__": "__main__"})
    return scope["f"]


def digest(thing):
    return fingerprint(thing)[0].hex()


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_an_edit_changes_the_fingerprint_and_a_call_does_not(script):
    before = digest(f := defined(script))
    assert f() == 7
    assert digest(f) == digest(defined("\n\n" + script)) == before
    assert digest(defined(script.replace("7", "8"))) != before


def test_another_process_can_run_each_and_gives_it_the_same_fingerprint():
    code = "import pickle, sys; print([pickle.loads(each)() for each in pickle.load(sys.stdin.buffer)])"
    sent = pickle.dumps([dumps(defined(script)) for script in SCRIPTS.values()])
    assert subprocess.check_output([sys.executable, "-c", code], input=sent).decode().strip() == str([7] * len(SCRIPTS))
    code = "from test_user_code import *\nfor each in SCRIPTS.values(): print(digest(defined(each)))"
    seeded = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=seeded, text=True)
    assert printed.split() == [digest(defined(each)) for each in SCRIPTS.values()]


KINDS = """
import typing
lazy import torch
lazy import {package}.scales
lazy from pathlib import PurePath
lazy from typing import Literal
lazy from {package}.shifts import shift
import netsim
if typing.TYPE_CHECKING:
    from torch import Tensor

type Share = float
UNSET = sentinel("UNSET")
SIGNS = frozendict(up=1)

class Scaled(netsim.Aggregator):
    kind: Literal["scaled"] = "scaled"
    share: Share = 1.0
    note: PurePath | None = None
    last: typing.ClassVar[Tensor | None] = None

    def combine[T: Tensor](self, updates: T, weights: Tensor, extra=UNSET) -> T:
        assert extra is UNSET
        return (lambda: {package}.scales.SCALE)() * self.share * SIGNS["up"] * torch.mean(updates, 0) + shift()
"""
STUDY = {"rounds": 1, "model": "logistic", "topology.nodes": 3, "protocol.aggregator": "scaled"}


def write_package(folder: Path, name: str):
    (folder / name).mkdir()
    (folder / name / "__init__.py").touch()
    (folder / name / "scales.py").write_text("SCALE = 0")
    (folder / name / "shifts.py").write_text("import functools\n@functools.cache\ndef shift(): return 1")


@pytest.mark.parametrize("where", ["script", "plugin"])
def test_lazily_imported_modules_count_and_reach_the_workers(tmp_path, where):
    write_package(tmp_path, "own")
    (tmp_path / "kinds.py").write_text(kinds := KINDS.format(package="own"))
    study = STUDY | ({"plugins": ["kinds.py"]} if where == "plugin" else {})
    (tmp_path / "study.py").write_text(f"""{kinds if where == "script" else "import netsim"}
import sys
for jobs in sys.argv[1:]:
    results = netsim.sweep({study}, {{"seed": [0]}}, out="out", report=False, jobs=int(jobs))
    print(results.points[0]["cached"], *{{round(each.mean()) for each in results.weights().values()}})
""")

    def printed(*jobs):
        done = subprocess.run([sys.executable, "-B", "study.py", *jobs], cwd=tmp_path, capture_output=True, text=True)
        assert not done.stderr
        return done.stdout.splitlines()

    assert printed("1", "1") == ["False 1", "True 1"]
    (tmp_path / "own" / "scales.py").write_text("SCALE = 0.0")
    assert printed("2", "1") == ["False 1", "True 1"]
    (tmp_path / "own" / "shifts.py").write_text("import functools\n@functools.cache\ndef shift(): return 2")
    assert printed("1") == ["False 2"]


def test_a_plugin_finds_modules_in_the_current_folder(tmp_path):
    write_package(tmp_path, "own")
    (tmp_path / "kinds.py").write_text(KINDS.format(package="own"))
    (tmp_path / "study.toml").write_text("plugins = ['kinds.py']\nrounds = 1\nprotocol.aggregator = 'scaled'")
    command = [sys.executable, "-P", "-c", "from netsim.cli import main; main()", "run", "study.toml", "--no-report"]
    subprocess.run([*command, "--jobs", "2", "--out", "out"], cwd=tmp_path, check=True)
    assert {round(each.mean()) for each in netsim.open_results(tmp_path / "out").weights().values()} == {1}


def test_a_module_that_a_run_imported_lazily_is_not_taken_for_its_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write_package(tmp_path, "late")
    (tmp_path / "kinds.py").write_text(KINDS.format(package="late"))
    study = STUDY | {"plugins": [tmp_path / "kinds.py"]}
    netsim.sweep(study, {"seed": [0]}, out=tmp_path / "out", report=False)
    (tmp_path / "late" / "scales.py").write_text("SCALE = 10")
    with pytest.warns(UserWarning, match="scales.py has changed, but Python still runs it as it was"):
        netsim.sweep(study, {"seed": [0]}, out=tmp_path / "out", report=False)


def test_a_key_whose_type_is_undefined_is_bad_input(tmp_path):
    (tmp_path / "kinds.py").write_text(KINDS.format(package="unused").replace("note: PurePath", "note: Tensor"))
    with pytest.raises(netsim.InputError, match=r"kinds\.py.*Tensor"):
        netsim.load(STUDY | {"plugins": [tmp_path / "kinds.py"]})


def test_a_missing_dask_is_named(tmp_path):
    code = "import sys; sys.modules['distributed'] = None; from netsim.cli import main; main()"
    command = [sys.executable, "-c", code, "run", "fedavg", "--scheduler", "tcp://127.0.0.1:1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        'error: --scheduler needs Dask: install netsim with its "cluster" extra\n',
    )
