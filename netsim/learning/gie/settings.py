"""The keys of FedGIE's local update, which its protocol inherits."""

from typing import Annotated, Literal

from pydantic import Field

from netsim.core.settings import Count, Settings
lazy from netsim.learning.architecture import Architecture
lazy from netsim.learning.gie.learner import LayerSolver
lazy from netsim.learning.jobs import Learner

Ridge = Annotated[float, Field(ge=1e-8, le=1e6)]
Factor = Annotated[float, Field(gt=0, le=1e6)]


class LeastSquares(Settings):
    """How a client solves its layers. Each ridge is relative to the mean diagonal of the Gram matrix that it joins."""

    rule: Literal["residual", "literal"] = "residual"
    """"residual" fits the smallest change of weights. "literal" is the source's outline, which does not learn."""
    batch: Count = 32
    """The samples that a client solves on in a round. The literal rule ignores the keys after this one."""
    step: Factor = 0.25
    """The share of the solved change that a client applies."""
    gain: Factor = 3.0
    """Multiplies the error each time it passes down through a layer."""
    ridge: Ridge = 0.1
    """For a linear layer."""
    head_ridge: Ridge = 1e-4
    """For a layer above a global average, whose inputs differ little between samples."""
    channel_ridge: Ridge = 1e-5
    """For a convolution under a global average, which is solved channel by channel."""
    patch_ridge: Ridge = 0.01
    """For any other convolution."""
    feedback_ridge: Ridge | None = None
    """For the pseudoinverses that carry the error down: by default 0.1, or 1 with over four layers of weights."""

    def feedback_ridge_at(self, depth: int) -> float:
        """Each pseudoinverse amplifies part of the error, so a deep model diverges unless they are damped more."""
        return self.feedback_ridge or (0.1 if depth <= 4 else 1.0)

    def learner(self, architecture: Architecture) -> Learner:
        return LayerSolver(self, architecture)
