"""Rescales a micro-batch's losses so that the passes add up to the loss of the whole batch.

A pass counts for its fraction of the batch's examples. That is already right for a mean over
examples, and for a regulariser. A loss that divides by anything else, such as the number of labels
that are not masked, is divided by the whole batch's count instead of the micro-batch's own.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops
from keras.src.backend.common.masking import get_keras_mask

from tpukit.keras_fit import caveats
from tpukit.keras_fit.patching import replaced
from tpukit.models.ops import Tensor


@dataclasses.dataclass
class Share:
    """One micro-batch's part in a batch. Without `totals` it only collects `counts`."""

    examples: Tensor | int = 1
    fraction: Tensor | float = 1.0  # of the examples on all replicas
    totals: Sequence[Tensor] | None = None  # each count, summed over the whole batch
    counts: list[Tensor] = dataclasses.field(default_factory=list)

    def mean(self, summed: Tensor, count: Tensor) -> Tensor:
        """What stands in for `summed / count`."""
        self.counts.append(count)
        total = count if self.totals is None else self.totals[len(self.counts) - 1]
        return ops.divide_no_nan(_wide(summed), total * self.fraction)


@dataclasses.dataclass(frozen=True)
class SharedLoss:
    """Stands in for one compiled loss. With `divides`, a mean comes divided by the replicas."""

    loss: Any
    share: Share
    replicas: int
    divides: bool

    @property
    def reduction(self) -> str:
        return self.loss.reduction or "none"

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        loss, replicas = self.loss, self.replicas
        divisor = replicas if self.divides else 1
        values = self._unreduced(y_true, y_pred)
        caveats.check_loss(loss, values)

        if self.reduction in ("sum", "none"):
            own = _wide(loss(y_true, y_pred, sample_weight))
            scaled = own / (self.share.fraction * replicas)
            if self.reduction == "sum":
                return scaled
            # Keras follows the gradient of the sum, and logs the mean.
            return ops.stop_gradient(own / divisor) + (scaled - ops.stop_gradient(scaled))

        if (count := self._count(values, y_pred, sample_weight)) is not None:
            with replaced(loss, reduction="sum"):
                return self.share.mean(loss(y_true, y_pred, sample_weight), count) / divisor
        own = loss(y_true, y_pred, sample_weight)
        left_unreduced = values.shape == () and sample_weight is None
        return own / divisor if left_unreduced else own

    def _unreduced(self, y_true: Any, y_pred: Any) -> Tensor:
        """Only its shape and mask are read, so a compiled step never computes it."""
        if dtype := getattr(self.loss, "dtype", None):
            y_true, y_pred = keras.tree.map_structure(
                lambda x: ops.cast(x, dtype), (y_true, y_pred)
            )
        return self.loss.call(y_true, y_pred)

    def _count(self, values: Tensor, y_pred: Any, sample_weight: Any) -> Tensor | None:
        """What the loss divides its sum by, or None if that is in proportion to the examples."""
        masks = map(get_keras_mask, (y_pred, values))
        by_weight = self.reduction == "mean_with_sample_weight"
        factors = [
            _wide(x) for x in (*masks, sample_weight if by_weight else None) if x is not None
        ]
        if not factors:
            return None
        rank = max(len(x.shape) for x in factors)
        aligned = (x[(..., *[None] * (rank - len(x.shape)))] for x in factors)
        weights = functools.reduce(ops.multiply, aligned)
        repeats = 1.0 if by_weight else _wide(ops.size(values)) / _wide(ops.size(weights))
        return ops.sum(weights) * repeats


def _wide(x: Any) -> Tensor:
    return ops.cast(x, "float32")
