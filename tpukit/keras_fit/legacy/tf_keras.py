"""What tf_keras does in its own way."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tpukit.keras_fit.lines.base import Fit, Scored, read
from tpukit.keras_fit.lines.on_tensorflow import OnTensorFlow
from tpukit.keras_fit.losses import Share, SharedLoss
from tpukit.keras_fit.patching import replaced
from tpukit.keras_fit.replay import Replay, Seeding


class TfKeras(OnTensorFlow):
    step_module = "tf_keras.src.engine.training"
    container_name = "compiled_loss"

    def forward(self, batch: Any, share: Share, training: bool) -> Scored:
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = self.model(x, training=training)
        loss = self.model.compute_loss(x, y, y_pred, weight)
        self.model._validate_target_and_loss(y, loss)
        return loss, functools.partial(self.update_metrics, x, y, y_pred, weight)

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
        shared = functools.partial(SharedLoss, share=share, replicas=self.replicas, divides=False)
        return {"_losses": [x and shared(x) for x in tf.nest.flatten(self.container._losses)]}

    def recomputing(self, layer: Any) -> Callable[..., Any]:
        return _Replay(layer).call

    def optimizer_variables(self) -> list[Any]:
        model, optimizer = self.model, self.model.optimizer
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        with model.distribute_strategy.scope():
            if hasattr(inner, "_create_all_weights"):  # one of its legacy optimizers
                inner._create_all_weights(model.trainable_variables)
            else:
                optimizer.build(model.trainable_variables)
        listed = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        scale = getattr(getattr(optimizer, "_loss_scale", None), "current_loss_scale", None)
        unlisted = (getattr(optimizer, "dynamic_counter", None), inner.learning_rate, scale)
        return [*listed, *(each for each in unlisted if isinstance(each, tf.Variable))]

    def start_at_epoch(
        self, fit: Fit, epoch: int, replay: bool
    ) -> contextlib.AbstractContextManager[Any]:
        """Only the generator of epochs holds the iterator, so that is what passes over them."""
        data = fit["data_handler"]
        all_epochs, idle = data.enumerate_epochs, self.idle_function(fit, replay)

        def later_epochs() -> Iterator[tuple]:
            for number, batches in all_epochs():
                if number >= epoch:
                    yield number, batches
                elif replay:
                    with data.catch_stop_iteration():
                        for _ in data.steps():
                            idle(batches)

        return replaced(data, enumerate_epochs=later_epochs)

    def idle_function(self, fit: Fit, replay: bool) -> Callable[..., Any]:
        def idle(batches: Iterator[Any]) -> dict[str, Any]:
            if replay:
                read(batches, fit["data_handler"].step_increment + 1)
            return {}

        return idle


class _Replay(Replay):
    def _is_training(self) -> bool | None:
        return sys.modules["tf_keras.src.engine.base_layer_utils"].call_context().training

    def _generators(self, layer: Any) -> Sequence[Any]:
        return [layer._random_generator] if hasattr(layer, "_random_generator") else []

    def _stand_ins(self, generator: Any, seeding: Seeding) -> dict[str, Any]:
        """Its draws are stateful. Here only their seeds are."""
        seed = functools.partial(seeding, functools.partial(_stateful_seed, generator))
        return {"_built": True, "_rng_type": "stateless", "make_seed_for_stateless_op": seed}


def _stateful_seed(generator: Any) -> tf.Tensor:
    """XLA merges unseeded draws of one shape, so each is marked with its site and its replica."""
    context = tf.distribute.get_replica_context()
    replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int32)
    drawn = tf.random.uniform([2], 0, tf.int32.max, tf.int32, seed=generator.make_legacy_seed())
    return tf.bitwise.bitwise_xor(drawn, tf.stack([random.getrandbits(31), replica]))
