"""What Keras 3 does in the same way on both backends."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tpukit.keras_fit.lines.base import Fit, Line, Scored
from tpukit.keras_fit.losses import Share, SharedLoss
from tpukit.keras_fit.patching import replaced
from tpukit.models.ops import Tensor


class Keras3(Line):
    container_name = "_compile_loss"

    def forward(self, batch: Any, share: Share, training: bool) -> Scored:
        model = self.model
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=training) if model._call_has_training_arg else model(x)
        loss = model._compute_loss(x, y, y_pred, weight, training)

        def update_metrics() -> None:
            model._loss_tracker.update_state(loss * self.replicas, share.examples)
            self.update_metrics(x, y, y_pred, weight)

        return loss, update_metrics

    def scale(self, loss: Tensor) -> Tensor:
        return self.model.optimizer.scale_loss(loss)

    def apply(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> None:
        self.apply_summed(self.across(gradients), variables)

    @abc.abstractmethod
    def apply_summed(self, gradients: Sequence[Tensor], variables: Sequence[Any]) -> None:
        """`apply`, for gradients that are already summed over the replicas."""

    def _stand_ins(self, share: Share) -> dict[str, Any]:
        shared = [
            term._replace(loss=SharedLoss(term.loss, share, self.replicas, divides=True))
            for term in self.container._flat_losses or ()
        ]
        return {"_flat_losses": shared}

    def averages_activity(self) -> bool:
        """Older releases of Keras 3 sum it."""
        probe = keras.layers.ActivityRegularization(l1=1.0, dtype="float32", name="probe")
        probe(keras.ops.ones([2, 1]))
        return float(probe.losses[0]) == 1

    def start_at_epoch(
        self, fit: Fit, epoch: int, replay: bool
    ) -> contextlib.AbstractContextManager[Any]:
        data = fit["epoch_iterator"]
        for _ in range(fit["initial_epoch"], epoch) if replay else ():
            with data.catch_stop_iteration():
                for *_, batches in data:
                    self._read(batches)
        return replaced(self.model, _initial_epoch=epoch)

    def idle_function(self, fit: Fit, replay: bool) -> Callable[..., Any]:
        def idle(batches: Iterator[Any]) -> dict[str, Any]:
            if replay:
                self._read(batches)
            else:  # or Keras would take data of a known length to be that much nearer its end
                fit["epoch_iterator"]._steps_seen = 0
            return {}

        return idle

    @abc.abstractmethod
    def _read(self, batches: Iterator[Any]) -> None:
        """Takes what one call of `train_function` would."""
