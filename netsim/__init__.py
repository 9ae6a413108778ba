"""Emulates collaborative learning on an asynchronous network."""

lazy from netsim.byzantine.aggregator import Aggregator
lazy from netsim.byzantine.attack import Attack, Scene
lazy from netsim.byzantine.trust import Rule
lazy from netsim.core.errors import InputError, RunError
lazy from netsim.kernel.node import Node
lazy from netsim.kernel.peer import Peer
lazy from netsim.kernel.wire import Blob
lazy from netsim.learning.data import Dataset, Loaded
lazy from netsim.protocols import Protocol
lazy from netsim.protocols.local import LocalTraining
lazy from netsim.study.results import Results, open_results
lazy from netsim.study.runner import report, resume, run, sweep
lazy from netsim.study.scenario import Scenario, load

__version__ = "0.1.0"

__all__ = [
    "Aggregator",
    "Attack",
    "Blob",
    "Dataset",
    "InputError",
    "Loaded",
    "LocalTraining",
    "Node",
    "Peer",
    "Protocol",
    "Results",
    "Rule",
    "RunError",
    "Scenario",
    "Scene",
    "load",
    "open_results",
    "report",
    "resume",
    "run",
    "sweep",
]
