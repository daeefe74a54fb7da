"""The parts of a train step that tf_keras does in its own way."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tpukit.keras_fit.lines import Line, Scored
from tpukit.keras_fit.losses import Share, SharedLoss


class TfKeras(Line):
    container_name = "compiled_loss"

    def forward(self, batch: Any, share: Share, training: bool) -> Scored:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = self.model(x, training=training)
        loss = self.model.compute_loss(x, y, y_pred, weight)
        self.model._validate_target_and_loss(y, loss)
        return loss, functools.partial(self._update_metrics, x, y, y_pred, weight)

    def scale(self, loss: tf.Tensor) -> tf.Tensor:
        return self.model.optimizer.get_scaled_loss(loss) if self._scales else loss

    def apply(self, gradients: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
        if self._scales:
            gradients = self.model.optimizer.get_unscaled_gradients(gradients)
        self.model.optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))

    @property
    def _scales(self) -> bool:
        return hasattr(self.model.optimizer, "get_scaled_loss")

    def _stand_ins(self, share: Share) -> dict[str, Any]:
        losses = tf.nest.flatten(self.container._losses)
        return {"_losses": [loss and SharedLoss(loss, share, False) for loss in losses]}
