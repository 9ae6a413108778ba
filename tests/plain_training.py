"""One job trained the ordinary way, with a module and torch.optim: the reference for the stacked trainer."""

import copy
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from netsim.learning.device import full_precision, seeded
from netsim.learning.training.batches import batches, kept_units, step_keys
from netsim.learning.training.layers import Chain


def module_with(architecture, weights):
    """An ordinary module in eval mode that holds flat `weights`."""
    module = copy.deepcopy(architecture.module)
    module.load_state_dict(architecture.state_dict(weights))
    return module


def train(training, architecture, job):
    """The job's flat weights after training."""
    return train_counting(training, architecture, job)[0]


@full_precision()
def train_counting(training, architecture, job):
    """The job's flat weights, the rows that it trained on, and the rows that it validated on."""
    module, x, y = module_with(architecture, job.weights), job.samples.x, job.samples.y
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    anchors = [parameter.detach().clone() for parameter in parameters]
    if training.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, training.lr, weight_decay=training.weight_decay)
    else:
        optimizer = torch.optim.SGD(parameters, training.lr, training.momentum, weight_decay=training.weight_decay)

    result, losses, trained = job.weights, [], 0
    for epoch, epoch_batches in enumerate(batches(training, job, architecture.normalises)):
        module.train()
        for step, rows in enumerate(epoch_batches):
            keys = step_keys(np.array([job.key], np.uint64), epoch, step)
            loss = cross_entropy(_forward(architecture, module, x[rows], keys), y[rows])
            optimizer.zero_grad()
            loss.backward()
            for parameter, anchor in zip(parameters, anchors, strict=True):
                if training.proximal and parameter.grad is not None:
                    parameter.grad += training.proximal * (parameter.detach() - anchor)
            optimizer.step()
            trained += len(rows)
        if training.patience and len(job.validation):
            losses.append(cross_entropy(module.eval()(x[job.validation]), y[job.validation]).item())
        waited = len(losses) - 1 - np.argmin(losses) if losses else 0
        if waited == 0:
            result = architecture.flat(module.state_dict())
        elif waited == training.patience:
            break
    return result, trained, len(losses) * len(job.validation)


def _forward(architecture, module, x, keys):
    """The module's own forward pass, with the job's dropout masks."""
    if not isinstance(architecture.passes, Chain):
        with seeded(int(keys[0]), x.device):
            return module(x)
    names = (name for name, layer, _ in architecture.passes.sequence if isinstance(layer, torch.nn.Dropout))

    def dropout(x, p, training, inplace=False):
        return x * torch.from_numpy(kept_units(keys, next(names), x.shape, p)[0]).to(x.device) / (1 - p)

    with patch("torch.nn.functional.dropout", dropout):
        return module(x)
