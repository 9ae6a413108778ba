"""The keys of local training, which protocols inherit."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from netsim.core.settings import Count, Settings
lazy from netsim.learning.architecture import Architecture
lazy from netsim.learning.jobs import Learner
lazy from netsim.learning.training.trainer import Trainer


class Training(Settings):
    """How a node trains on its own rows. The optimiser's state starts fresh in each job."""

    epochs: Annotated[int, Field(ge=1, le=10**6)] = 1
    """Passes over the node's rows in one job."""
    steps: Count | None = None
    """The most batches in one job, over all its epochs; no limit by default."""
    batch: Count | Literal["full"] = 32
    """Rows in a batch, or "full" for all of the node's rows."""
    lr: Annotated[float, Field(gt=0, le=1e6)] = 0.1
    """The learning rate."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The update rule, as in torch.optim."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """SGD's momentum."""
    weight_decay: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """Adds this times the weights to the gradient."""
    proximal: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """FedProx's mu: adds this times the change since the job's start to the gradient."""
    patience: Count | None = None
    """Stops after this many epochs without a lower validation loss, and keeps the best weights; off by default."""

    @field_validator("batch", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f'expected a number of rows from 1 to 10^9, or "full", got {value!r}') from None

    @model_validator(mode="after")
    def _momentum_needs_sgd(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f'momentum belongs to optimizer = "sgd"; {self.optimizer} has its own')
        return self

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is `lr` times the gradient of the loss, and nothing else."""
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay or self.proximal)

    def learner(self, architecture: Architecture) -> Learner:
        return Trainer(self, architecture)
