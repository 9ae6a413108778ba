"""The stacked trainer against torch.optim on one job at a time."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch import nn
from torch.nn.functional import cross_entropy

from netsim.core.errors import InputError
from netsim.learning import device
from netsim.learning.architecture import Architecture
from netsim.learning.data.base import Samples
from netsim.learning.jobs import Job
from netsim.learning.models import Model
from netsim.learning.training.batches import batches, kept_units
from netsim.learning.training.layers import Chain
from netsim.learning.training.settings import Training
from tests.plain_training import module_with, train_counting

CPU = torch.device("cpu")
SHAPE, CLASSES, ROWS = (2, 6, 5), 3, 200
SIZES = (0, 1, 7, 8, 9, 17, 30, 2)  # around a batch of 8


class Residual(nn.Module):
    """No sequence: a skip connection, tied, frozen and unused weights, dropout and batch normalisation."""

    def __init__(self, shape, classes):
        super().__init__()
        self.frozen = nn.Linear(np.prod(shape), 6).requires_grad_(False)
        self.first, self.tied, self.unused = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(2, 2)
        self.tied.weight = self.first.weight
        self.tail = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, classes))

    def forward(self, x):
        x = self.frozen(x.view(len(x), -1))
        return self.tail(x + self.tied(self.first(x).tanh()).tanh())


class Gated(nn.Module):
    """As `Residual`, with no draw and no buffer, and with work in place."""

    def __init__(self, shape, classes):
        super().__init__()
        self.frozen = nn.Linear(np.prod(shape), 6).requires_grad_(False)
        self.first, self.tied, self.unused = nn.Linear(6, 6, bias=False), nn.Linear(6, 6), nn.Linear(2, 2)
        self.tied.weight = self.first.weight
        self.tail = nn.Sequential(nn.LayerNorm(6), nn.GELU(), nn.Linear(6, classes))

    def forward(self, x):
        x = self.frozen(x.mul_(2).view(len(x), -1))
        return self.tail(x + self.tied(self.first(x).relu_()).sigmoid() * x)


class Written(nn.Module):
    """A chain as tutorials write it, with a block, functions, and one dropout layer used twice."""

    def __init__(self, shape, classes):
        super().__init__()
        self.head, self.drop = nn.Linear(7, classes), nn.Dropout(0.2)
        self.block = nn.Sequential(nn.Linear(4 * 3 * 2, 7), nn.ReLU(inplace=True))
        self.convolution = nn.Conv2d(shape[0], 4, 3, padding=1)

    def forward(self, x):
        x = nn.functional.max_pool2d(nn.functional.relu(self.convolution(x)), 2)
        x = self.drop(self.block(self.drop(x.view(x.size(0), -1))))
        return self.head(nn.functional.dropout(x, 0.1, self.training))


def strided(shape, classes):
    convolution = nn.Conv2d(shape[0], 4, (3, 2), stride=(2, 1), padding=(2, 1), dilation=(1, 2))
    tail = nn.Flatten(), nn.Linear(6 * 3 * 3, classes)
    pool = nn.MaxPool2d(3, stride=2, padding=1, ceil_mode=True)
    return nn.Sequential(nn.Dropout(0.1), convolution, nn.ReLU(), pool, nn.Conv2d(4, 6, 1), *tail)


MODELS = {
    "logistic": "logistic",
    "mlp": {"kind": "mlp", "hidden": [48, 40]},
    "qoe_net": "qoe_net",
    "cnn": "cnn",
    "fedgie_cnn": "fedgie_cnn",
    "strided": strided,
    "residual": Residual,
    "gated": Gated,
    "written": Written,
}
RULES = {
    "sgd": {},
    "momentum": {"momentum": 0.9, "weight_decay": 0.02, "proximal": 0.3, "epochs": 2},
    "adam": {"optimizer": "adam", "lr": 0.001, "weight_decay": 0.02, "epochs": 2},
    "full": {"batch": "full", "epochs": 2},
    "steps": {"epochs": 4, "steps": 3},
}


@cache
def bound(name, on=CPU):
    return Architecture(Model.model_validate(MODELS[name]), SHAPE, CLASSES, on)


@cache
def samples(seed=0, on=CPU, shape=SHAPE):
    x = torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(seed))
    return Samples(x.to(on), x.flatten(1)[:, :CLASSES].argmax(1).to(on), CLASSES, 0)


def make_jobs(architecture, sizes=SIZES, alike=False, checks=0):
    """Jobs with one start and one data set, or each with its own start and two data sets between them."""
    start, jobs = architecture.initial(0), []
    for index, size in enumerate(sizes):
        rows = np.random.default_rng(index).permutation(ROWS)
        data = samples(0 if alike else index % 2, architecture.device, architecture.input_shape)
        weights = start if alike else architecture.initial(index)
        jobs.append(Job(weights, data, rows[:size], rows[size : size + checks * (index % 4)], 2**64 - 1 - index))
    return jobs


def assert_equals_plain(training, architecture, jobs, tolerance=2e-5):
    learner, before = training.learner(architecture), [job.weights.clone() for job in jobs]
    weights, trained, checked = zip(*(train_counting(training, architecture, job) for job in jobs), strict=True)
    expected, shares = torch.stack(weights), np.random.default_rng(0).dirichlet(np.ones(len(jobs))).tolist()
    fitted = learner.fit(jobs)
    torch.testing.assert_close(fitted.weights, expected, atol=tolerance, rtol=1e-4)
    mean = expected.new_tensor(shares) @ expected
    torch.testing.assert_close(learner.fit_sum(jobs, shares), mean, atol=tolerance, rtol=1e-4)
    forward, step = architecture.row_flops
    assert list(fitted.flops) == [step * a + forward * b for a, b in zip(trained, checked, strict=True)]
    assert all(torch.equal(job.weights, weights) for job, weights in zip(jobs, before, strict=True))
    promised = [learner.flops(len(job.rows), len(job.validation), 1) for job in jobs]
    assert np.all(np.less_equal(promised, fitted.flops)) if learner.stops_early else promised == fitted.flops
    return fitted


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("model", MODELS)
def test_stacking_changes_no_result(model, rule):
    architecture = bound(model)
    assert architecture.passes.stacks == (model != "residual")
    training = Training(**{"batch": 8, "lr": 0.02} | RULES[rule])
    assert_equals_plain(training, architecture, make_jobs(architecture))


@given(
    model=st.sampled_from(["logistic", "mlp", "qoe_net"]),
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=5),
    batch=st.sampled_from([3, 4, 10, "full"]),
    epochs=st.integers(1, 3),
    steps=st.none() | st.integers(1, 7),
)
def test_jobs_from_one_start_equal_plain_training(model, sizes, batch, epochs, steps):
    training = Training(batch=batch, epochs=epochs, steps=steps, lr=0.01)
    assert_equals_plain(training, bound(model), make_jobs(bound(model), sizes, alike=True))


@pytest.mark.parametrize("rule", ["sgd", "momentum"])
@pytest.mark.parametrize("model", ["cnn", "strided"])
def test_the_convolutions_of_a_gpu_equal_plain_training(model, rule, monkeypatch):
    monkeypatch.setattr("netsim.learning.training.layers._prefers_patches", lambda device, output: True)
    architecture = bound.__wrapped__(model)
    training = Training(**{"batch": 8, "lr": 0.02, "patience": 2} | RULES[rule])
    assert_equals_plain(training, architecture, make_jobs(architecture, checks=3))


def test_wide_layers_equal_plain_training():
    architecture = Architecture(Model.model_validate({"hidden": [256, 256]}), (300,), CLASSES, CPU)
    assert_equals_plain(Training(batch=20), architecture, make_jobs(architecture, [60, 45, 41, 60, 3], alike=True))


@pytest.mark.parametrize("model", ["mlp", "qoe_net", "cnn"])
def test_small_chunks_on_two_threads_equal_plain_training(model, monkeypatch, two_threads):
    monkeypatch.setattr(device, "_CACHE_BYTES", 2**16)
    training, jobs = Training(batch=8, lr=0.02), make_jobs(bound(model), SIZES * 2, alike=True)
    fitted = assert_equals_plain(training, bound(model), jobs)
    assert torch.equal(training.learner(bound(model)).fit(jobs).weights, fitted.weights)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("steps", [None, 9])
@pytest.mark.parametrize("model", ["logistic", "qoe_net", "residual", "gated"])
def test_early_stopping_keeps_each_best_epoch(model, steps):
    training = Training(batch=8, epochs=12, steps=steps, patience=2, optimizer="adam", lr=0.01, proximal=0.01)
    jobs = make_jobs(bound(model), (20, 20, 20, 20, 0, 12, 30, 6), checks=5)
    fitted = assert_equals_plain(training, bound(model), jobs, tolerance=2e-4)
    assert steps or min(fitted.flops[1:4]) < fitted.flops[0]  # the first job has no validation rows, and never stops


def test_long_validation_equals_plain_training():
    jobs = make_jobs(bound("logistic"), (20, 20, 20), checks=50)
    jobs = [replace(job, validation=np.repeat(job.validation, 4)) for job in jobs]
    assert_equals_plain(Training(epochs=30, patience=1, lr=1.0), bound("logistic"), jobs)


def test_one_full_batch_step_averages_to_centralized_gradient_descent():
    architecture, data = bound("mlp"), samples()
    start, shards = architecture.initial(0), np.split(np.arange(ROWS), [3, 3, 50, 120])
    jobs = [Job(start, data, rows, rows[:0], key) for key, rows in enumerate(shards)]
    mean = Training(batch="full", lr=0.5).learner(architecture).fit_sum(jobs, [len(rows) / ROWS for rows in shards])
    module = module_with(architecture, start)
    gradients = torch.autograd.grad(cross_entropy(module(data.x), data.y), list(module.parameters()))
    torch.testing.assert_close(mean, start - 0.5 * nn.utils.parameters_to_vector(gradients))


@pytest.mark.parametrize("model", ["qoe_net", "cnn"])
def test_a_diverged_job_spoils_no_other(model):
    jobs, learner = make_jobs(bound(model), (20, 9, 12)), Training(batch=8).learner(bound(model))
    spoiled = learner.fit([replace(jobs[0], weights=jobs[0].weights * np.nan), *jobs[1:]]).weights
    torch.testing.assert_close(spoiled[1:], learner.fit(jobs).weights[1:])


def test_no_jobs_give_no_weights():
    assert Training().learner(bound("mlp")).fit([]).weights.shape == (0, bound("mlp").size)


def test_training_leaves_the_generator_of_torch_alone():
    jobs, before = make_jobs(bound("residual")), torch.get_rng_state()
    Training().learner(bound("residual")).fit(jobs)
    assert torch.equal(torch.get_rng_state(), before)


def test_each_epoch_is_a_new_order_of_all_rows():
    (job,) = make_jobs(bound("logistic"), [17])
    first, second = batches(Training(batch=8, epochs=2), job)
    assert [len(rows) for rows in first] == [8, 8, 1]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == sorted(job.rows)
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize(
    ("keys", "normalises", "lengths"),
    [
        ({"batch": 8, "epochs": 5, "steps": 4}, False, [[8, 8, 1], [8]]),
        ({"batch": 8, "epochs": 5, "steps": 4}, True, [[8, 8], [8, 8]]),
        ({"batch": "full", "epochs": 2}, True, [[17], [17]]),
    ],
)
def test_batch_lengths(keys, normalises, lengths):
    (job,) = make_jobs(bound("logistic"), [17])
    assert [[len(rows) for rows in epoch] for epoch in batches(Training(**keys), job, normalises)] == lengths


def test_shuffles_are_uniform():
    (job,) = make_jobs(bound("logistic"), [3])
    orders = [tuple(rows) for (rows,) in batches(Training(epochs=1200), job)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and np.abs(counts - 200).max() < 52  # four standard deviations


def test_dropout_masks_are_independent_at_their_rate():
    keys = np.arange(2, dtype=np.uint64)
    (first, second), (other_layer, _) = (kept_units(keys, layer, (300, 101), 0.3) for layer in "12")
    assert first.mean() == pytest.approx(0.7, abs=0.01)
    for neighbour in (second, other_layer, np.roll(first, 1)):
        assert (first & neighbour).mean() == pytest.approx(0.49, abs=0.01)


def test_flops_of_logistic_regression():
    assert Training(epochs=3).learner(bound("logistic")).flops(50, 0, 1) == 3 * 50 * 2 * (2 * 60 * CLASSES)


def test_batch_normalisation_refuses_batches_of_one():
    with pytest.raises(InputError, match="at least 2 rows"):
        Training(batch=1).learner(bound("qoe_net"))


@pytest.mark.parametrize(
    ("keys", "message"), [({"batch": 0}, "or .full."), ({"optimizer": "adam", "momentum": 0.9}, "momentum belongs")]
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(ValidationError, match=message):
        Training(**keys)


@pytest.mark.parametrize("rule", ["sgd", "adam"])
@pytest.mark.parametrize("model", ["mlp", "qoe_net", "cnn", "residual"])
def test_work_stays_on_the_device_and_reads_nothing_back(model, rule):
    architecture = bound(model, torch.device("meta"))  # a meta tensor has no values, and mixes with no other device
    learner, jobs = Training(**RULES[rule]).learner(architecture), make_jobs(architecture, (0, 9, 5), alike=True)
    weights = learner.fit(jobs).weights
    assert weights.is_meta and learner.fit_sum(jobs, [0.2, 0.3, 0.5]).is_meta
    assert architecture.logits(weights, jobs[0].samples.x).is_meta


@pytest.mark.parametrize("rule", ["sgd", "adam"])
@pytest.mark.parametrize("model", MODELS)
def test_gpu_equals_plain_training(model, rule, cuda):
    training = Training(**{"batch": 8, "lr": 0.02} | RULES[rule])
    assert_equals_plain(training, bound(model, cuda), make_jobs(bound(model, cuda), alike=True), tolerance=1e-4)


@pytest.mark.parametrize("model", ["mlp", "qoe_net", "cnn"])
def test_training_never_waits_for_the_gpu(model, cuda):
    architecture = bound(model, cuda)
    learner, jobs = Training(batch=8).learner(architecture), make_jobs(architecture, alike=True)
    shares = [1 / len(jobs)] * len(jobs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        weights, mean = learner.fit(jobs).weights, learner.fit_sum(jobs, shares)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(mean, weights.mean(0))


class Counting(nn.Module):
    """Changes its input in place, replaces one buffer in each training step, and counts the steps in another."""

    def __init__(self, shape, classes):
        super().__init__()
        self.linear = nn.Linear(np.prod(shape), classes)
        self.register_buffer("centre", torch.zeros(np.prod(shape)))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        x = x.mul_(2).flatten(1)
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * x.mean(0)
            self.steps += 1
        return self.linear(x - self.centre)


@pytest.mark.parametrize("patience", [None, 2])
def test_an_unstacked_module_carries_nothing_from_job_to_job(patience):
    architecture = Architecture(Model.model_validate(Counting), SHAPE, CLASSES, CPU)
    jobs, x = make_jobs(architecture, checks=4), samples().x.clone()
    fitted = assert_equals_plain(Training(batch=8, epochs=4, patience=patience), architecture, jobs)
    before = fitted.weights.clone()
    logits = architecture.logits(fitted.weights, samples().x)
    for weights, found in zip(before, logits, strict=True):
        torch.testing.assert_close(found, module_with(architecture, weights)(x.clone()).detach())
    assert torch.equal(fitted.weights, before) and torch.equal(samples().x, x)


class Filtering(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.first, self.last, self.change = nn.Linear(np.prod(SHAPE), 5), nn.Linear(5, CLASSES), change
        nn.init.zeros_(self.last.weight)  # which hides every change at the start

    def forward(self, x):
        return self.last(self.change(self.first(x.flatten(1)), self.training))


@pytest.mark.parametrize(
    ("change", "way"),
    [
        (lambda x, training: torch.relu(x).reshape(x.shape[0], 5), "chain"),
        (lambda x, training: x.view(len(x), -1), "chain"),
        (lambda x, training: nn.functional.dropout(x, 0.5, training), "chain"),
        (lambda x, training: x.relu() if training else x, "mapped"),
        (lambda x, training: x.relu() + x, "mapped"),
        (lambda x, training: (x.relu(), x)[1], "mapped"),
        (lambda x, training: x[:, [1, 0, 2, 3, 4]], "mapped"),
        (lambda x, training: x - x.mean(0) if training else x, "alone"),
        (lambda x, training: x if training else x / len(x), "alone"),
        (lambda x, training: nn.functional.dropout(x.tanh(), 0.5, training), "alone"),
        (lambda x, training: x if x.sum() > 0 else -x, "alone"),
    ],
)
def test_only_modules_that_padding_and_stacking_cannot_change_are_stacked(change, way):
    architecture = Architecture(Model.model_validate(Filtering(change)), SHAPE, CLASSES, CPU)
    assert (isinstance(architecture.passes, Chain), architecture.passes.stacks) == (way == "chain", way != "alone")
    fitted = assert_equals_plain(
        Training(batch=8, epochs=3, patience=1), architecture, make_jobs(architecture, checks=4)
    )
    for weights, found in zip(fitted.weights, architecture.logits(fitted.weights, samples().x), strict=True):
        torch.testing.assert_close(found, module_with(architecture, weights)(samples().x).detach())


class Clipping(Filtering):
    def forward(self, x):
        for parameter in self.parameters():
            parameter.data.clamp_(-0.05, 0.05)
        return super().forward(x)


def test_a_module_that_changes_its_own_weights_still_does():
    architecture = Architecture(Model.model_validate(Clipping(lambda x, training: x)), SHAPE, CLASSES, CPU)
    assert_equals_plain(Training(batch=8), architecture, make_jobs(architecture))
