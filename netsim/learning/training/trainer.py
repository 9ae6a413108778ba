"""Gradient training of many jobs at once, with the result that training each by itself would give."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from netsim.core.errors import InputError
from netsim.learning.architecture import Architecture
from netsim.learning.device import side_by_side, upload
from netsim.learning.jobs import Fitted, Job
from netsim.learning.training.batches import Counts, Schedule, shuffles, step_keys
from netsim.learning.training.passes import cross_entropy
from netsim.learning.training.settings import Training
from netsim.learning.training.stack import Batch, Descent, FactoredDescent, Stack, Tensors

_VALIDATION_ROWS = 256  # of each job in one pass


class Trainer:
    """The `Learner` of gradient descent."""

    def __init__(self, training: Training, architecture: Architecture) -> None:
        if architecture.normalises and training.batch == 1:
            raise InputError("protocol.batch: a model with batch normalisation needs at least 2 rows in a batch")
        self.training, self.architecture = training, architecture
        self.stops_early = training.patience is not None
        self._schedule = Schedule(training, architecture.normalises)
        self._passes = architecture.passes
        self._cost = cache(self._count_cost)

    def flops(self, rows: int, validation: int, round: int) -> float:
        epochs, patience = self.training.epochs, self.training.patience
        return self._cost(rows, validation, min(epochs, patience + 1) if patience and validation else epochs)

    def fit(self, jobs: Sequence[Job]) -> Fitted:
        device = self.architecture.device
        weights = torch.empty(len(jobs), self.architecture.size, device=device)
        epochs = np.zeros(len(jobs), np.int64)

        def fit_chunk(places: list[int]) -> None:
            chunk = _Chunk([jobs[place] for place in places], self.stops_early)
            in_order = places == list(range(places[0], places[0] + len(places)))  # which spares a copy
            results, epochs[places] = self._results(chunk, weights[places[0] : places[-1] + 1] if in_order else None)
            if not in_order:
                weights.index_copy_(0, upload(np.array(places), device), results)

        chunks, idle, threads = self._divide(jobs, factor=False)
        for _ in side_by_side(fit_chunk, chunks, threads):
            pass
        for place in idle:
            weights[place] = jobs[place].weights
        spent = zip(jobs, epochs.tolist(), strict=True)
        return Fitted(weights, [self._cost(len(job.rows), len(job.validation), count) for job, count in spent])

    def fit_sum(self, jobs: Sequence[Job], shares: Sequence[float]) -> Tensor:
        device = self.architecture.device
        factor = self.training.is_plain_sgd and not self.stops_early and _start_alike(jobs)

        def sum_chunk(places: list[int]) -> Tensor:
            chunk = _Chunk([jobs[place] for place in places], self.stops_early)
            parts = upload(np.array([shares[place] for place in places], np.float32), device)
            if self.stops_early:
                return parts @ self._results(chunk)[0]
            stack = self._stack(chunk, factor)
            for epoch in range(self.training.epochs):
                if not self._epoch(stack, chunk, epoch):
                    break
            return self.architecture.flat(stack.mean(parts))

        total = torch.zeros(self.architecture.size, device=device)
        chunks, idle, threads = self._divide(jobs, factor)
        for part in side_by_side(sum_chunk, chunks, threads):
            total += part
        for place in idle:
            total.add_(jobs[place].weights, alpha=shares[place])
        return total

    def _count_cost(self, rows: int, validation: int, epochs: int) -> float:
        epochs, seen = self._schedule.extent(rows, epochs)
        forward, step = self.architecture.row_flops
        return step * seen + (forward * validation * epochs if self.stops_early else 0)

    def _divide(self, jobs: Sequence[Job], factor: bool) -> tuple[list[list[int]], list[int], int]:
        """The jobs' places in chunks that fit memory, most rows first; those with no batch; the threads to use."""
        sizes = np.array([len(job.rows) for job in jobs], np.int64)
        order, busy = np.argsort(-sizes, kind="stable").tolist(), np.count_nonzero(self._schedule.usable(sizes))
        checked = min(max((len(job.validation) for job in jobs), default=0), _VALIDATION_ROWS) * self.stops_early
        (threads, budget), done = self._passes.capacity(), 0
        alone = self.stops_early and not self._passes.stacks  # a chunk is validated as one stack
        chunks: list[list[int]] = []
        while done < busy:
            floats = self._floats(int(sizes[order[done]]), checked, factor)
            count = -(-(busy - done) // (1 if alone else max(budget // floats, 1)))
            if chunks or count > 1:
                count += -(len(chunks) + count) % threads  # as many for each thread
            chunks.append(order[done : done + -(-(busy - done) // count)])
            done += len(chunks[-1])
        return chunks, order[busy:], threads

    def _floats(self, rows: int, checked: int, factor: bool) -> int:
        """The working memory of one job."""
        copies = 1 if self.training.is_plain_sgd else 3
        floats = copies * self.architecture.size
        floats += (self._passes.inputs + self._passes.activations) * max(min(rows, self._schedule.batch), checked)
        for name in self._factored(rows) if factor else ():
            weight = self._passes.linears[name]
            floats += self._schedule.extent(rows, self.training.epochs)[1] * sum(weight.shape) - weight.numel()
        return floats

    def _factored(self, rows: int) -> list[str]:
        """The matrices that are cheaper to hold as factors, in a job of so many rows."""
        batch, seen = min(rows, self._schedule.batch), self._schedule.extent(rows, self.training.epochs)[1]
        past = (seen - batch) * max(1, 8 / batch)  # a product of fewer than 8 rows is hardly faster
        return [name for name, w in self._passes.linears.items() if past * sum(w.shape) < 2 * w.numel()]

    def _stack(self, chunk: _Chunk, factor: bool = False) -> Descent:
        jobs, views = chunk.jobs, self.architecture.views
        flat = jobs[0].weights.expand(len(jobs), -1) if _start_alike(jobs) else torch.stack([j.weights for j in jobs])
        if factor:
            return FactoredDescent(self.training, views(flat), self._factored(len(jobs[0].rows)))
        return Descent(self.training, views(flat))

    def _epoch(self, stack: Descent, chunk: _Chunk, epoch: int) -> bool:
        """Runs one epoch, and tells whether any job has another."""
        schedule, device = self._schedule, self.architecture.device
        seen, before = schedule.seen(chunk.sizes, epoch), epoch * schedule.per_epoch(chunk.sizes)
        rows = upload(chunk.rows[chunk.starts[:, None] + shuffles(chunk.keys, chunk.sizes, epoch)], device)
        # All steps are planned at once, as [step, job], since a small model's step costs less than planning it alone.
        steps = np.arange(-(-seen.max() // schedule.batch))[:, None]
        counts = (seen - steps * schedule.batch).clip(0, schedule.batch)
        keys, numbers = step_keys(chunk.keys, epoch, steps), before + steps + 1
        real = np.arange(counts.max(initial=0)) < counts[..., None]
        all_shares = upload(real / np.maximum(counts, 1).astype(np.float32)[..., None], device)
        for step, start, stop, width in _turns(counts, self._passes.stacks):
            models, first = slice(start, stop), step * schedule.batch
            shares = all_shares[step, models, :width]
            stack.begin(Batch(models, shares, keys[step, models], numbers[step, models]))
            self._passes.learn(stack, *chunk.take(rows[models, first : first + width]), shares)
        return epoch + 1 < schedule.epochs and bool(schedule.seen(chunk.sizes, epoch + 1).any())

    def _results(self, chunk: _Chunk, out: Tensor | None = None) -> tuple[Tensor, Counts]:
        """Each job's flat weights, and the most epochs that it was allowed."""
        stack, device, patience = self._stack(chunk), self.architecture.device, self.training.patience
        epochs = np.full(len(chunk.jobs), self.training.epochs)
        if patience is None:
            epoch = 0
            while self._epoch(stack, chunk, epoch):
                epoch += 1
            return self.architecture.flat(stack.models, out), epochs

        results = self.architecture.flat(stack.models, out)
        places, best, best_epoch = np.arange(len(epochs)), np.zeros(len(epochs)), np.zeros_like(epochs)
        for epoch in range(self.training.epochs):
            self._epoch(stack, chunk, epoch)
            losses = self._validate(stack.models, chunk)
            better = (losses < best[places]) | (chunk.checks == 0) | (epoch == 0)
            best[places[better]], best_epoch[places[better]] = losses[better], epoch
            improved = self.architecture.flat(stack.models).index_select(0, upload(np.flatnonzero(better), device))
            results.index_copy_(0, upload(places[better], device), improved)
            epochs[places] = epoch + 1
            going = (epoch - best_epoch[places] < patience) & (self._schedule.seen(chunk.sizes, epoch + 1) > 0)
            if not going.any():
                break
            if not going.all():
                places = places[going]
                stack.keep(upload(np.flatnonzero(going), device))
                chunk.keep(going)
        return results, epochs

    def _validate(self, models: Tensors, chunk: _Chunk) -> np.ndarray:
        """Each job's summed loss on its validation rows. This is the only wait for the device: one an epoch."""
        device = self.architecture.device
        total = torch.zeros(len(chunk.checks), device=device)
        most = int(chunk.checks.max())
        for first in range(0, most, _VALIDATION_ROWS):
            places = np.arange(first, min(first + _VALIDATION_ROWS, most))
            real = places < chunk.checks[:, None]
            rows = chunk.rows[chunk.starts[:, None] + (chunk.sizes[:, None] + places) * real]
            x, y = chunk.take(upload(rows, device))
            losses = cross_entropy(self._passes.logits(Stack(models), x), y)
            total += losses.where(upload(real, device), 0).sum(1)
        return total.cpu().numpy()


class _Chunk:
    """The data of jobs that train as one stack. `rows` holds each job's training rows, then its validation rows."""

    def __init__(self, jobs: list[Job], validates: bool) -> None:
        self.jobs = jobs
        self.keys = np.array([job.key for job in jobs], np.uint64)
        self.sizes = np.array([len(job.rows) for job in jobs])
        self.checks = np.array([len(job.validation) * validates for job in jobs])
        lengths = self.sizes + self.checks
        self.starts = lengths.cumsum() - lengths
        parts = [part for job in jobs for part in (job.rows, job.validation)[: 1 + validates] if len(part)]
        self.rows = np.concatenate(parts)
        self._x, self._y = jobs[0].samples.x, jobs[0].samples.y
        if any(job.samples is not jobs[0].samples for job in jobs):
            own = list(zip(jobs, upload(self.rows, self._x.device).split(lengths.tolist()), strict=True))
            self._x = torch.cat([job.samples.x.index_select(0, rows) for job, rows in own])
            self._y = torch.cat([job.samples.y.index_select(0, rows) for job, rows in own])
            self.rows = np.arange(len(self.rows))

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Features and labels `[job, row, ...]`."""
        index, x = rows.flatten(), self._x
        return x.index_select(0, index).view(rows.shape + x.shape[1:]), self._y.index_select(0, index).view_as(rows)

    def keep(self, jobs: np.ndarray) -> None:
        self.keys, self.sizes, self.checks, self.starts = (
            values[jobs] for values in (self.keys, self.sizes, self.checks, self.starts)
        )


def _turns(counts: Counts, together: bool) -> list[list[int]]:
    """From the rows `[step, job]` of each batch: the step, the first job, the job after the last, and the most rows."""
    if not together:
        jobs, steps = counts.T.nonzero()
        return np.stack([steps, jobs, jobs + 1, counts[steps, jobs]], 1).tolist()
    busy = counts > 0  # without gaps, since jobs are in order of size
    ends = busy.argmax(1), counts.shape[1] - busy[:, ::-1].argmax(1)
    return np.stack([np.arange(len(counts)), *ends, counts.max(1)], 1).tolist()


def _start_alike(jobs: Sequence[Job]) -> bool:
    return all(job.weights is jobs[0].weights for job in jobs)
