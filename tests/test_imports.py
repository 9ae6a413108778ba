import subprocess
import sys

import pytest


def printed(code):
    return subprocess.check_output([sys.executable, "-c", f"import sys, netsim\n{code}"], text=True).strip()


def test_the_public_names_and_the_settings_need_no_slow_library():
    code = """
from netsim import *
from netsim import cli
from netsim.study.catalogue import listing
listing(), load("fedavg"), load("byzantine_dominant")
print({"matplotlib", "pandas", "scipy", "sklearn", "torch"} & set(sys.modules))
"""
    assert printed(code) == "set()"


@pytest.mark.parametrize(
    ("base", "kind"),
    [("Protocol", "gossip"), ("Attack", "alie"), ("Aggregator", "krum"), ("Dataset", "csv")],
)
def test_a_base_class_comes_with_the_shipped_kinds(base, kind):
    assert printed(f"print({kind!r} in netsim.{base}.kinds)") == "True"
