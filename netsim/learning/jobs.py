"""A unit of local training, and what any learning rule offers the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from netsim.core.tensor import Tensor
from netsim.learning.data.base import Rows, Samples


@dataclass(frozen=True, eq=False, slots=True)
class Job:
    """One node's local training. Its result depends on these fields alone, never on the jobs beside it."""

    weights: Tensor  # flat, in the architecture's layout; jobs that start alike share the tensor
    samples: Samples
    rows: Rows  # may be empty, which leaves the weights as they are
    validation: Rows  # for early stopping
    key: int  # the address of its shuffles and dropout masks
    round: int = 1


class Fitted(NamedTuple):
    weights: Tensor  # [job, weight]
    flops: Sequence[float]  # what each job cost its node


class Learner(Protocol):
    """A learning rule bound to an architecture. Every call stacks its jobs, in chunks that fit memory."""

    @property
    def stops_early(self) -> bool:
        """Whether a job's cost depends on its result."""

    def flops(self, rows: int, validation: int, round: int) -> float:
        """What a job costs one real node; where it stops early, the least it can cost."""

    def fit(self, jobs: Sequence[Job]) -> Fitted: ...

    def fit_sum(self, jobs: Sequence[Job], shares: Sequence[float]) -> Tensor:
        """`shares @ fit(jobs).weights` for shares that add up to 1, without holding every result."""
