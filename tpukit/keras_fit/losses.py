"""Rescales a micro-batch's losses so that the passes add up to the loss of the whole batch.

A pass counts for its fraction of the batch's examples. That is already right for a mean over
examples, and for a regulariser. A loss that divides by anything else, such as the number of labels
that are not masked, is divided by the whole batch's count instead of the micro-batch's own.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpukit.keras_fit import caveats
from tpukit.keras_fit.patching import replaced


@dataclasses.dataclass
class Share:
    """One micro-batch's part in a batch. Without `totals` it only collects `counts`."""

    examples: tf.Tensor | int = 1
    fraction: tf.Tensor | float = 1.0  # of the examples on all replicas
    totals: Sequence[tf.Tensor] | None = None  # each count, summed over the whole batch
    counts: list[tf.Tensor] = dataclasses.field(default_factory=list)

    def mean(self, summed: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """What stands in for `summed / count`."""
        self.counts.append(count)
        total = count if self.totals is None else self.totals[len(self.counts) - 1]
        return tf.math.divide_no_nan(_wide(summed), total * self.fraction)


@dataclasses.dataclass(frozen=True)
class SharedLoss:
    """Stands in for one compiled loss. Keras 3 expects a mean to come divided by the replicas."""

    loss: Any
    share: Share
    divides_by_replicas: bool

    @property
    def reduction(self) -> str:
        return self.loss.reduction or "none"

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        loss = self.loss
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        divisor = replicas if self.divides_by_replicas else 1
        values = self._unreduced(y_true, y_pred)
        caveats.check_loss(loss, values)

        if self.reduction in ("sum", "none"):
            own = _wide(loss(y_true, y_pred, sample_weight))
            scaled = own / (self.share.fraction * replicas)
            if self.reduction == "sum":
                return scaled
            # Keras follows the gradient of the sum, and logs the mean.
            return tf.stop_gradient(own / divisor) + (scaled - tf.stop_gradient(scaled))

        if (count := self._count(values, y_pred, sample_weight)) is not None:
            with replaced(loss, reduction="sum"):
                return self.share.mean(loss(y_true, y_pred, sample_weight), count) / divisor
        own = loss(y_true, y_pred, sample_weight)
        left_unreduced = values.shape.rank == 0 and sample_weight is None
        return own / divisor if left_unreduced else own

    def _unreduced(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        """Only its shape and mask are read, so a graph never computes it."""
        if dtype := getattr(self.loss, "dtype", None):
            y_true, y_pred = tf.nest.map_structure(lambda x: tf.cast(x, dtype), (y_true, y_pred))
        return self.loss.call(y_true, y_pred)

    def _count(self, values: tf.Tensor, y_pred: Any, sample_weight: Any) -> tf.Tensor | None:
        """What the loss divides its sum by, or None if that is in proportion to the examples."""
        masks = [getattr(x, "_keras_mask", None) for x in (y_pred, values)]
        by_weight = self.reduction == "mean_with_sample_weight"
        factors = [
            _wide(x) for x in (*masks, sample_weight if by_weight else None) if x is not None
        ]
        if not factors:
            return None
        rank = max(x.shape.rank for x in factors)
        aligned = (x[(..., *[None] * (rank - x.shape.rank))] for x in factors)
        weights = functools.reduce(tf.multiply, aligned)
        repeats = 1.0 if by_weight else _wide(tf.size(values)) / _wide(tf.size(weights))
        return tf.reduce_sum(weights) * repeats


def _wide(x: Any) -> tf.Tensor:
    return tf.cast(x, tf.float32)
