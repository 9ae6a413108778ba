"""FedAvg in pfl, which runs as a subprocess in an environment of its own and reports to no platform."""

import asyncio
import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.harness import ROOT, peer_python
from benchmarks.peers.torch_loops import Client, State, clock, cut


def fedavg(
    start: nn.Module, x: Tensor, y: Tensor, rounds: Sequence[Sequence[Client]], lr: float
) -> tuple[State, float]:
    """As `torch_loops.fedavg`, for rounds of equally many clients. Start-up and a warm-up are not timed."""
    # pfl declares Python 3.12 at most, and runs on netsim's. The weights that it gives are checked.
    packages = ["pfl==0.6.0", "absl-py", "dill", "dp-accounting<0.6", "multiprocess", "prv-accountant<0.3"]
    python = peer_python("pfl", ["--ignore-requires-python", "--no-deps", *packages])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "work.pt"
        torch.save((start, [[cut(x, y, client) for client in clients] for clients in rounds], lr), path)
        environment = os.environ | {
            "PFL_PYTORCH_DEVICE": str(x.device),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
        }
        subprocess.run([python, "-m", __spec__.name, path], cwd=ROOT, env=environment, check=True)
        return torch.load(path)


class Classifier(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).to(memory_format=torch.channels_last).train()

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(self.module(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict:
        return {}  # pfl always evaluates in its first round, and should not pay for that


def _run(start: nn.Module, rounds: list[list[list[tuple[Tensor, Tensor]]]], lr: float) -> tuple[State, float]:
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel

    class Batches(Dataset):
        def __len__(self) -> int:
            return sum(len(labels) for _, labels in self.raw_data)

        def iter(self, batch_size: int | None):
            return iter(self.raw_data)

        def get_worker_partition(self):
            return self

    users = [Batches(batches) for clients in rounds for batches in clients]
    turns = iter(range(len(users)))
    data = FederatedDataset(users.__getitem__, lambda: next(turns, 0))
    backend = SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()])
    classifier, device = Classifier(start), next(start.parameters()).device
    model = PyTorchModel(classifier, torch.optim.SGD, torch.optim.SGD(classifier.parameters(), lr=1.0))
    plan = NNAlgorithmParams(
        central_num_iterations=len(rounds),
        evaluation_frequency=len(rounds) + 1,
        train_cohort_size=len(rounds[0]),
        val_cohort_size=None,
    )
    steps = max(len(user.raw_data) for user in users)
    local = NNTrainHyperParams(
        local_num_epochs=None, local_num_steps=steps, local_learning_rate=lr, local_batch_size=None
    )
    begun = clock(device)
    FederatedAveraging().run(plan, backend, model, local, NNEvalHyperParams(None), send_metrics_to_platform=False)
    return classifier.module.state_dict(), clock(device) - begun


if __name__ == "__main__":
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects one
    module, work, rate = torch.load(sys.argv[1], weights_only=False)  # written by `fedavg` above
    _run(module, [work[0][:2]], rate)
    torch.save(_run(module, work, rate), sys.argv[1])
