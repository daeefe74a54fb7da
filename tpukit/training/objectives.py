"""How one replica's passes make its part of an update's gradient."""

from collections.abc import Callable

from tpukit.engines.base import Sums
from tpukit.models.mode import Mode
from tpukit.models.ops import Tensor, Tensors
from tpukit.training.passes import Passes, forward

Objective = Callable[[Passes], Sums]
"""Over all replicas, its gradients must add up to that of the total `loss`."""


def summed_loss(passes: Passes) -> Sums:
    """For a loss to which each example adds its own part, whatever else is in the batch."""
    network = passes.network

    def loss(rows: Tensors, mode: Mode) -> tuple[Tensor, Tensors]:
        _, totals = forward(network, rows, mode, network.architecture.head.emphasis(rows))
        return totals["loss"], totals

    return passes.gradient_sums(loss)
