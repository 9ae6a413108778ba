"""Models, factories, the flat vector, evaluation, FLOP counts and devices."""

import sys

import pytest
import torch
from pydantic import ValidationError
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from netsim.core.errors import InputError
from netsim.learning import device
from netsim.learning.architecture import Architecture
from netsim.learning.device import choose_device, full_precision
from netsim.learning.models import Model
from netsim.learning.training.settings import Training
from tests.plain_training import module_with, train
from tests.test_training import CLASSES, CPU, MODELS, SHAPE, bound, make_jobs, samples

FACTORIES = """
from torch import nn

def resnet(input_shape, classes):
    from torchvision.models import resnet18
    return resnet18(num_classes=classes)

def no_module(input_shape, classes):
    return "text"

def no_arguments():
    return nn.Identity()

def wrong_input(input_shape, classes):
    return nn.Linear(1000, classes)

def wrong_output(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes + 1))

def frozen(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(60, classes)).requires_grad_(False)
"""


def bind(model, shape=SHAPE, classes=CLASSES):
    return Architecture(Model.model_validate(model), shape, classes, CPU)


@pytest.fixture
def own_networks(tmp_path, monkeypatch):
    (tmp_path / "own_networks.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_networks", None)


@pytest.mark.parametrize(
    ("model", "shape", "trainable"),
    [
        ("logistic", (1, 28, 28), 785 * 10),
        ("mlp", (1, 28, 28), 785 * 64 + 65 * 10),
        ({"kind": "mlp", "hidden": []}, (5,), 6 * 10),
        ("cnn", (1, 28, 28), 10 * 16 + 145 * 32 + 1569 * 10),
        ("fedgie_cnn", (1, 28, 28), 10 * 32 + 289 * 64 + 65 * 10),
        ("qoe_net", (3,), 4 * 16 + 2 * 16 + 17 * 10),
    ],
)
def test_sizes_of_the_built_in_models(model, shape, trainable):
    architecture, normalised = bind(model, shape, 10), model == "qoe_net"
    assert architecture.trainable == trainable
    assert architecture.wire_bytes == 4 * trainable + normalised * (4 * 2 * 16 + 8)


def test_resnet18_from_a_factory_equals_plain_training(own_networks):
    architecture, training = bind("own_networks:resnet", (3, 8, 8)), Training(batch=16, lr=0.001)
    (job,) = make_jobs(architecture, [17])
    (weights,) = training.learner(architecture).fit([job]).weights
    torch.testing.assert_close(weights, train(training, architecture, job))
    assert not torch.equal(weights[:100], job.weights[:100])
    assert architecture.state_dict(weights)["bn1.num_batches_tracked"] == 1


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("absent_networks:net", "cannot be imported: ModuleNotFoundError"),
        ("own_networks:absent", "cannot be imported: AttributeError"),
        ("own_networks:no_module", "returned a str"),
        ("own_networks:no_arguments", r"does not take \(input_shape, classes\)"),
        ("math:sqrt", r"does not take \(input_shape, classes\)"),
        ("math:pow", r"failed when called with \(\(2, 6, 5\), 3\)"),
        ("own_networks:wrong_input", r"failed on a batch of shape \(2, 2, 6, 5\)"),
        ("own_networks:wrong_output", r"logits of shape \(2, 3\).*gave \(2, 4\)"),
        ("own_networks:frozen", "no trainable parameters"),
    ],
)
def test_a_bad_factory_is_named(own_networks, kind, message):
    before = list(sys.path)
    with pytest.raises(InputError, match=f"model.kind: '{kind}'.*{message}"):
        bind(kind)
    assert sys.path == before


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("nets.py:build", "no folder and no .py"),
        ("models/nets:build", "no folder and no .py"),
        ({"kind": "nets:build", "width": 3}, "width"),
        ({"kind": "python", "source": "nets"}, "no module or factory"),
        ({"kind": "mlp", "hidden": [0]}, "hidden"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(ValidationError, match=message):
        Model.model_validate(table)


def test_a_model_must_suit_the_data():
    with pytest.raises(InputError, match="needs images"):
        bind("cnn", (3,))
    with pytest.raises(InputError, match="more than the limit"):
        bind({"hidden": [2**16, 2**16]})


def test_a_given_module_starts_every_repetition_and_is_never_changed():
    module = nn.Sequential(nn.Flatten(), nn.Linear(60, CLASSES))
    architecture, weights = bind(module), nn.utils.parameters_to_vector(module.parameters())
    Training().learner(architecture).fit(make_jobs(architecture))
    assert torch.equal(architecture.initial(1), weights) and torch.equal(architecture.initial(2), weights)


def test_initial_weights_depend_on_the_key_alone():
    before, first = torch.get_rng_state(), bind("mlp").initial(5)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(bind("mlp").initial(5), first) and not torch.equal(bind("mlp").initial(6), first)


def test_averaging_batch_normalisation_averages_statistics_and_keeps_integer_counters():
    architecture = bound("qoe_net")
    learner, jobs = Training(batch=8).learner(architecture), make_jobs(architecture, (8, 32), alike=True)
    one, other = (architecture.state_dict(train(learner.training, architecture, job)) for job in jobs)
    mean = architecture.state_dict(learner.fit_sum(jobs, [0.25, 0.75]))
    torch.testing.assert_close(mean["4.running_var"], 0.25 * one["4.running_var"] + 0.75 * other["4.running_var"])
    torch.testing.assert_close(mean["4.num_batches_tracked"], torch.tensor(round(0.25 * 1 + 0.75 * 4)))


@pytest.mark.parametrize("chunk_bytes", [2**15, 2**23])
@pytest.mark.parametrize("model", MODELS)
def test_logits_equal_each_modules_own(model, chunk_bytes, monkeypatch):
    architecture, x = bound(model), samples().x
    weights = Training(lr=0.02).learner(architecture).fit(make_jobs(architecture, (9, 20, 5))).weights
    monkeypatch.setattr(device, "_CACHE_BYTES", chunk_bytes)
    expected = torch.stack([module_with(architecture, each)(x.clone()) for each in weights])
    torch.testing.assert_close(architecture.logits(weights, x), expected)


@pytest.mark.parametrize("model", MODELS)
def test_flops_are_those_of_torchs_counter(model):
    module = bound(model).model.build(SHAPE, CLASSES)
    with FlopCounterMode(display=False) as counter:
        loss = module(samples().x[:4]).sum()
        forward = counter.get_total_flops()
        loss.backward()
    assert bound(model).row_flops == (forward / 4, counter.get_total_flops() / 4)


def test_a_hook_is_obeyed():
    def doubled(shape, classes):
        module = nn.Sequential(nn.Flatten(), nn.Linear(60, classes))
        module[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
        return module

    weights, x = bound("logistic").initial(0)[None], samples().x
    torch.testing.assert_close(bind(doubled).logits(weights, x), 2 * bound("logistic").logits(weights, x))


def test_devices_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto") == choose_device("cpu") == CPU
    with pytest.raises(InputError, match=r"--device cuda: .*use --device cpu"):
        choose_device("cuda")
    with pytest.raises(InputError, match="gpu"):
        choose_device("gpu")


def test_tf32_is_off_in_training_and_the_users_choice_comes_back():
    flags = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with full_precision():  # which undoes this test's own choice
        for owner in flags:
            owner.fp32_precision = "tf32"
        assert list(device.side_by_side(lambda owner: owner.fp32_precision, flags, 1)) == ["ieee", "ieee"]
        with pytest.raises(ZeroDivisionError), full_precision():
            raise ZeroDivisionError
        assert [owner.fp32_precision for owner in flags] == ["tf32", "tf32"]


def test_gpu_chunks_follow_free_memory(monkeypatch):
    held = {"reserved_bytes": {"all": {"current": 3 * 2**30}}, "allocated_bytes": {"all": {"current": 2 * 2**30}}}
    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", lambda gpu: held)
    for free, chunk in ((0, 2**28), (7 * 2**30, 2**31), (9 * 2**30, 2**31)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu, free=free: (free, 2**34))
        assert device.chunk_bytes(torch.device("cuda")) == chunk


@pytest.mark.parametrize("model", MODELS)
def test_gpu_starts_and_evaluates_as_the_cpu_does(model, cuda):
    weights = bound(model, cuda).initial(0)[None]
    assert weights.is_cuda and torch.equal(weights[0].cpu(), bound(model).initial(0))
    logits = bound(model, cuda).logits(weights, samples(0, cuda).x)
    torch.testing.assert_close(logits.cpu(), bound(model).logits(weights.cpu(), samples().x))
