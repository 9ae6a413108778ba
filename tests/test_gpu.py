"""Whole runs on a GPU or on its stand-in, over the scenarios that cross every feature."""

from contextlib import nullcontext
from math import nan

import pytest
import torch
from pydantic import ValidationError

from netsim.core.errors import InputError, RunError
from netsim.kernel.engines import simulate
from tests.elsewhere import elsewhere
from tests.random_scenarios import scenario
from tests.simulating import assert_identical, experiment

COUNTS = ("virtual_time_s", "bytes_sent", "messages_delivered", "flops")
SCORES = {"regret": 1e-3, "violation": 1e-3, "loss": 1e-2}


def compare(seed, place):
    """Whether the scenario runs at all."""
    try:
        settings = experiment(**scenario(seed))
        (expected,) = simulate(settings, [0])
    except ValidationError, InputError, RunError:
        return False
    with place as device:
        (first,), (second,) = (simulate(settings, [0], device=device) for _ in range(2))
    assert_identical(first, second)
    for name, tolerance in (dict.fromkeys(COUNTS, 0) | SCORES).items():
        close = pytest.approx(expected.metrics.get(name, nan), rel=tolerance, abs=tolerance / 100, nan_ok=True)
        assert first.metrics.get(name, nan) == close, f"{name}, with seed {seed}"
    return True


def test_runs_repeat_bit_for_bit_and_agree_with_the_cpu(cuda):
    assert sum(compare(seed, nullcontext(cuda)) for seed in range(40)) > 25


def test_runs_keep_their_tensors_on_their_device():
    assert sum(compare(seed, elsewhere()) for seed in range(40)) > 25


def test_the_stand_in_refuses_what_a_gpu_would():
    with elsewhere() as device:
        there = torch.tensor([1.0, 2.0], device=device)
        assert (there * torch.tensor(3.0))[torch.tensor([1])].cpu().tolist() == [6.0]
        for mixed in (lambda: there + torch.ones(2), lambda: torch.ones(2)[there.long()], there.numpy):
            with pytest.raises(AssertionError):
                mixed()
