"""A step on TensorFlow, where a strategy runs it once for each replica."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpukit.devices.table import Accelerator
from tpukit.engines.tensorflow import engine
from tpukit.engines.tensorflow.accumulation import accumulate_gradients
from tpukit.engines.tensorflow.connect import accelerator_of
from tpukit.keras_fit import autograph, seeds
from tpukit.keras_fit.lines import base
from tpukit.keras_fit.lines.base import Fit, Line, Scored
from tpukit.keras_fit.lines.keras3 import Keras3
from tpukit.keras_fit.replay import Replay


class OnTensorFlow(Line):
    @property
    def accelerator(self) -> Accelerator:
        return accelerator_of(self.model.distribute_strategy)

    @property
    def is_chief(self) -> bool:
        return self.model.distribute_strategy.extended.should_checkpoint

    def peak_bytes(self) -> int | None:
        return engine.peak_bytes()

    def as_train_step(self, step: Callable[[Any], Any]) -> Callable[..., Any]:
        return autograph.unconverted(lambda data: step(data))

    @property
    def replicas(self) -> int:
        return tf.distribute.get_strategy().num_replicas_in_sync

    def across(self, x: Any) -> Any:
        return x if self.replicas == 1 else tf.distribute.get_replica_context().all_reduce("SUM", x)

    def micro_batch(self, x: tf.Tensor, index: Any, size: Any) -> tf.Tensor:
        return tf.gather(x, index * size + tf.range(size))

    def rehearse(self, function: Callable[[], None]) -> None:
        if tf.executing_eagerly():
            function()
            self.model.reset_metrics()
            return
        status = autograph.status()

        def in_a_graph_that_never_runs() -> None:
            with status:
                function()

        tf.function(in_a_graph_that_never_runs, autograph=False).get_concrete_function()

    def total(self, function: Callable[[Any], tf.Tensor], passes: Any, zeros: Any) -> tf.Tensor:
        return accumulate_gradients(lambda index: ((), function(index)), passes, (), zeros)[1]

    def gradient_sums(
        self, one_pass: Callable[[Any], Scored], passes: Any
    ) -> tuple[list[tf.Tensor], list[Any]]:
        seeds.differ_by_replica(self.model)
        weights = self.model.trainable_weights
        reached: list[int] = []  # as in Keras, a weight that the loss misses is not even decayed

        def gradients(index: tf.Tensor) -> tuple[list[Any], tuple]:
            with tf.GradientTape() as tape:
                loss, update_metrics = one_pass(index)
            found = tape.gradient(loss, weights)
            reached[:] = [i for i, gradient in enumerate(found) if gradient is not None]
            update_metrics()
            return found, ()

        sums, _ = accumulate_gradients(gradients, passes, weights, ())
        return [sums[i] for i in reached], [weights[i] for i in reached]

    def recomputing(self, layer: Any) -> Callable[..., Any]:
        return Replay(layer).call

    def tally(self, count: Callable[[Any], Any]) -> Callable[[], int]:
        """In the step, as the batches need never come to the host."""
        model = self.model
        if not isinstance(step := model.train_step, _Tallying):
            with model.distribute_strategy.scope():
                step = _Tallying(step, count)
            vars(model).update(train_step=step, train_function=None)
            model.make_train_function()
        return lambda: int(step.sum.numpy())


class Keras3OnTensorFlow(Keras3, OnTensorFlow):
    step_module = "keras.src.backend.tensorflow.trainer"

    def apply_summed(self, gradients: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
        """Keras 3 would clip on each replica and then sum, so the sum is taken away from it."""
        optimizer = self.model.optimizer
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        assert hasattr(inner, "_all_reduce_sum_gradients"), "this Keras sums gradients elsewhere"
        # Not `replaced`: the replicas' threads leave this block in the order that they entered it.
        own = vars(inner)
        own["_all_reduce_sum_gradients"] = list
        try:
            optimizer.apply_gradients(zip(gradients, variables, strict=True))
        finally:
            own.pop("_all_reduce_sum_gradients", None)

    def optimizer_variables(self) -> list[Any]:
        optimizer = self.model.optimizer
        if not optimizer.built:
            with self.model.distribute_strategy.scope():
                optimizer.build(self.model.trainable_variables)
        return optimizer.variables

    def idle_function(self, fit: Fit, replay: bool) -> Callable[..., Any]:
        model = self.model

        def first_results(logs: Any) -> Any:
            """An epoch of unknown length may have no step left, and then no metric is built."""
            del vars(model)["_get_metrics_result_or_logs"]
            return logs and model._get_metrics_result_or_logs(logs)

        vars(model)["_get_metrics_result_or_logs"] = first_results
        return super().idle_function(fit, replay)

    def _read(self, batches: Iterator[Any]) -> None:
        base.read(batches, self.model.steps_per_execution)


class _Tallying:
    """A train_step that first adds to `sum`."""

    def __init__(self, step: Callable[[Any], Any], count: Callable[[Any], Any]) -> None:
        self.__wrapped__, self._count = step, count
        self.__name__ = "train_step"
        self.sum = tf.Variable(
            0,
            trainable=False,
            dtype=tf.int64,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
        autograph.unconverted(self)

    def __call__(self, data: Any) -> Any:
        self.sum.assign_add(tf.cast(self._count(data), tf.int64))
        return autograph.as_keras_would(self.__wrapped__)(data)
