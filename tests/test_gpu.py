"""Whole runs on a GPU, over the scenarios that cross every feature."""

from math import nan

import pytest
from pydantic import ValidationError

from netsim.core.errors import InputError, RunError
from netsim.kernel.engines import simulate
from tests.random_scenarios import scenario
from tests.simulating import assert_identical, experiment

COUNTS = ("virtual_time_s", "bytes_sent", "messages_delivered", "flops")
SCORES = {"regret": 1e-3, "violation": 1e-3, "loss": 1e-2}


def compare(seed, gpu):
    """Whether the scenario runs at all."""
    try:
        settings = experiment(**scenario(seed))
        (expected,) = simulate(settings, [0])
    except ValidationError, InputError, RunError:
        return False
    (first,), (second,) = (simulate(settings, [0], device=gpu) for _ in range(2))
    assert_identical(first, second)
    for name, tolerance in (dict.fromkeys(COUNTS, 0) | SCORES).items():
        close = pytest.approx(expected.metrics.get(name, nan), rel=tolerance, abs=tolerance / 100, nan_ok=True)
        assert first.metrics.get(name, nan) == close, f"{name}, with seed {seed}"
    return True


def test_runs_repeat_bit_for_bit_and_agree_with_the_cpu(cuda):
    assert sum(compare(seed, cuda) for seed in range(40)) > 25
