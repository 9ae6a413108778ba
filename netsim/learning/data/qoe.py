"""A synthetic stand-in for the web QoE data of the collaborative QoE study, which is not distributed with it."""

from typing import ClassVar, Literal

import numpy as np

from netsim.core.arrays import Array
from netsim.core.draws import generator, root
from netsim.learning.data.dataset import Dataset, Partition
from netsim.learning.data.pool import Loaded

# The paper's Table 2, by group: rows, the share of good ratings, and the mean, deviation, minimum and maximum of
# downlink bandwidth (kbit/s), surfing time (s) and prompt time (s).
_GROUPS = (
    (160, 0.5, ((376.0, 347.9, 32, 1024), (161.2, 19.4, 3, 247), (15.8, 7.2, 6, 49))),
    (136, 0.6, ((361.4, 351.7, 32, 1024), (165.0, 12.9, 138, 214), (15.8, 9.9, 6, 77))),
    (122, 0.7, ((365.1, 353.7, 32, 1024), (158.0, 11.5, 126, 214), (16.4, 9.5, 5, 73))),
)


class QoeSynthetic(Dataset):
    """Synthetic web QoE ratings: 418 rows in three groups, with the statistics of the QoE paper's Table 2."""

    label: ClassVar[str] = "synthetic QoE data"

    kind: Literal["qoe_synthetic"] = "qoe_synthetic"
    partition: Partition = "column"
    """How rows are divided among nodes. `column` divides them by the three groups."""
    standardise: bool = True
    """Gives each feature mean 0 and deviation 1 over the training rows of all nodes."""

    def load(self) -> Loaded:
        parts = []
        for group, (rows, good, features) in enumerate(_GROUPS):
            # The same rows under every seed, as a real data set would be.
            random = generator(root(0, group, "qoe_synthetic"))
            x = np.column_stack([_feature(random, rows, *statistics) for statistics in features])
            # The paper gives no joint distribution. Here opinion rises with the logarithm of bandwidth.
            opinion = np.log(x[:, 0]) + random.logistic(size=rows)
            parts.append((x, opinion > np.quantile(opinion, 1 - good), np.full(rows, group)))
        x, y, groups = map(np.concatenate, zip(*parts, strict=True))
        return Loaded(x, y, groups=groups)


def _feature(random: np.random.Generator, rows: int, mean: float, deviation: float, low: float, high: float) -> Array:
    """Beta draws, stretched until the sample itself has the given statistics."""
    centre, spread = (mean - low) / (high - low), deviation / (high - low)
    concentration = centre * (1 - centre) / spread**2 - 1
    values = low + (high - low) * random.beta(centre * concentration, (1 - centre) * concentration, rows)
    extremes = [values.argmin(), values.argmax()]
    for _ in range(100):
        values = (mean + deviation * (values - values.mean()) / values.std(ddof=1)).clip(low, high)
        values[extremes] = low, high
    return values
