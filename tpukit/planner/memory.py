"""One replica's peak memory during an update, as a sum of named terms."""

import dataclasses

from tpukit.models.spec import Architecture
from tpukit.planner.layout import Layout

HEADROOM = 0.1


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: float
    optimizer: float
    gradient_sums: float
    activations: float
    logits: float

    @property
    def estimate(self) -> float:
        return sum(vars(self).values())

    @property
    def headroom(self) -> float:
        return HEADROOM * self.estimate

    @property
    def needed(self) -> float:
        return self.estimate + self.headroom


def estimate(model: Architecture, layout: Layout, tiled: bool = False) -> Memory:
    p = model.trained_parameters
    t = layout.micro_batch_size * layout.row_length
    return Memory(
        4 * model.parameters, 8 * p, 4 * p, t * model.spec.layers * model.spec.hidden_size * 80, 0
    )
