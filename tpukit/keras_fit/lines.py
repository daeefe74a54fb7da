"""The parts of a train step that Keras 3 and tf_keras each do in their own way."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tpukit.keras_fit.losses import Share, SharedLoss
from tpukit.keras_fit.patching import replaced

Scored = tuple[tf.Tensor, Callable[[], Any]]
"""A micro-batch's loss, as one replica's part of a sum, and a call that updates the metrics."""


class Line(abc.ABC):
    container_name: ClassVar[str]
    averages_activity = True  # whether an activity regulariser is divided by the batch's size

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def container(self) -> Any:
        """The compiled losses, with their running means. Each `compile` makes a new one."""
        return getattr(self.model, self.container_name)

    @abc.abstractmethod
    def forward(self, batch: Any, share: Share, training: bool) -> Scored: ...

    @abc.abstractmethod
    def scale(self, loss: tf.Tensor) -> tf.Tensor:
        """Applies the optimizer's loss scale, if it has one."""

    @abc.abstractmethod
    def apply(self, gradients: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
        """Sums the replicas' gradients, unscales and clips the sum, and makes one update."""

    @abc.abstractmethod
    def _stand_ins(self, share: Share) -> dict[str, Any]:
        """The container's attribute that lists its losses, with a `SharedLoss` for each."""

    @contextlib.contextmanager
    def sharing(self, share: Share) -> Iterator[None]:
        """Within this, the compiled losses are those of `share`, and counting logs nothing."""

        def log(update: Callable, value: tf.Tensor, sample_weight: Any = None) -> None:
            if share.totals is not None:  # given no weight, Keras counts each batch once
                update(value, share.fraction if sample_weight is None else share.examples)

        with contextlib.ExitStack() as stack:
            if self.container is not None:
                stack.enter_context(replaced(self.container, **self._stand_ins(share)))
                for mean in self.container.metrics:
                    logged = functools.partial(log, mean.update_state)
                    stack.enter_context(replaced(mean, update_state=logged))
            yield

    def _update_metrics(self, *arguments: Any) -> None:
        with replaced(self.model, get_metrics_result=dict):  # a result would wait for all replicas
            self.model.compute_metrics(*arguments)


class Keras3(Line):
    container_name = "_compile_loss"

    @functools.cached_property
    def averages_activity(self) -> bool:  # type: ignore[override]
        """Older releases of Keras 3 sum it."""
        with tf.init_scope():
            probe = keras.layers.ActivityRegularization(l1=1.0, dtype="float32")
            probe(tf.ones([2, 1]))
            return float(probe.losses[0]) == 1

    def forward(self, batch: Any, share: Share, training: bool) -> Scored:
        model = self.model
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=training) if model._call_has_training_arg else model(x)
        loss = model._compute_loss(x, y, y_pred, weight, training)

        def update_metrics() -> None:
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            model._loss_tracker.update_state(loss * replicas, share.examples)
            self._update_metrics(x, y, y_pred, weight)

        return loss, update_metrics

    def scale(self, loss: tf.Tensor) -> tf.Tensor:
        return self.model.optimizer.scale_loss(loss)

    def apply(self, gradients: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
        """Keras 3 would clip on each replica and then sum, so the sum is taken away from it."""
        optimizer, context = self.model.optimizer, tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1:
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
            return
        gradients = context.all_reduce("SUM", gradients)
        # Not `replaced`: the replicas' threads leave this block in the order that they entered it.
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        assert hasattr(inner, "_all_reduce_sum_gradients"), "this Keras sums gradients elsewhere"
        own = vars(inner)
        own["_all_reduce_sum_gradients"] = list
        try:
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
        finally:
            own.pop("_all_reduce_sum_gradients", None)

    def _stand_ins(self, share: Share) -> dict[str, Any]:
        terms = self.container._flat_losses
        shared = [term._replace(loss=SharedLoss(term.loss, share, True)) for term in terms or ()]
        return {"_flat_losses": shared}
