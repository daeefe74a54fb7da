"""Packed steps within the trainer of Keras on TensorFlow."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import reduce_per_replica

from tpukit.engines.base import Sums
from tpukit.engines.tensorflow import compilers, tracing
from tpukit.engines.tensorflow.connect import accelerator_of
from tpukit.engines.tensorflow.engine import TensorFlow
from tpukit.keras_fit import caveats
from tpukit.keras_fit.packed import dispatch, step
from tpukit.keras_fit.packed.batch import Packed
from tpukit.keras_fit.patching import replaced

_xla = functools.partial(tracing.function, jit_compile=True)


class Trainer(keras.Model):
    compiler = compilers.OpByOp()

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:  # type: ignore[has-type]
            super().make_train_function(force)
            self.train_function = self._stepping("train", self.train_function)  # type: ignore[has-type]

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:  # type: ignore[has-type]
            super().make_test_function(force)
            self.test_function = self._stepping("test", self.test_function)  # type: ignore[has-type]

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:  # type: ignore[has-type]
            super().make_predict_function(force)
            self.predict_function = self._predicting(self.predict_function)  # type: ignore[has-type]

    @staticmethod
    def _replica() -> Any:
        context = tf.distribute.get_replica_context()
        return context.replica_id_in_sync_group if context else 0

    @staticmethod
    def _is_traced(x: tf.Tensor) -> bool:
        return tf.is_symbolic_tensor(x)

    @staticmethod
    def _assert(holds: tf.Tensor, message: str) -> None:
        if tf.inside_function() and not tf.__internal__.get_enclosing_xla_context():
            tf.raw_ops.Assert(condition=holds, data=[message])

    def _stepping(self, method: str, padded: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if not dispatch.is_unchanged(self, method):
            return padded
        run = self._one_batch(method, padded)

        def function(iterator: Iterator[Any]) -> Any:
            logs = None
            for batch in itertools.islice(iterator, self.steps_per_execution):
                logs = run(batch)
            if logs is None:
                raise StopIteration
            return logs

        return function

    def _predicting(self, padded: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if not dispatch.is_unchanged(self, "predict"):
            return padded
        run = self._one_batch("predict", padded)
        return lambda batches: tf.nest.map_structure(lambda *x: tf.concat(x, 0), *map(run, batches))

    def _one_batch(self, method: str, padded: Callable[[Any], Any]) -> Callable[[Any], Any]:
        strategy, device = self.distribute_strategy, accelerator_of(self.distribute_strategy)
        if method == "predict" and device.kind == "gpu" and device.replicas == 1:
            # Unless XLA was chosen, a few texts of a new size must not wait for it.
            device = device if self.jit_compile else dataclasses.replace(device, kind="cpu")
        engine = TensorFlow(device, strategy)
        dispatcher = dispatch.Dispatcher(self, method, engine, Step, self._fetch)
        # Keras builds these in the step, unless there is a strategy. The dispatcher reads them.
        unbuilt = method != "predict" and not (self.run_eagerly or self._distribute_strategy)

        def run(batch: Any) -> Any:
            nonlocal unbuilt
            batch = tf.nest.map_structure(_unless_optional, batch)
            if unbuilt:
                with replaced(self, optimizer=self.optimizer if method == "train" else None):
                    self._symbolic_build(data_batch=batch)
                unbuilt = False
            program, inputs = dispatcher.prepare(batch) or (padded, [batch])
            return program(inputs)

        return run

    def _fetch(self, x: Any) -> np.ndarray | None:
        if isinstance(x, tf.distribute.DistributedValues):
            with tf.device("CPU:0"):
                x = reduce_per_replica(x, self.distribute_strategy, "concat")
        return None if x is None else np.asarray(x)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras would average the replicas' parts of the first batch, which may differ in size."""
        if iterator is not None and self._distribute_strategy is not None:
            for *_, batches in itertools.islice(iterator, 1):
                data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)


class Step(step.Step):
    engine: TensorFlow

    def program(self, method: str) -> Any:
        strategy, device = self.engine.strategy, self.engine.accelerator
        own = getattr(self, method)
        own = tracing.function(own) if device.kind == "tpu" else own

        def packed_step(batch: Packed) -> Any:
            def part(context: Any) -> Packed:
                replica = context.replica_id_in_sync_group
                return batch._replace(rows=tf.nest.map_structure(lambda x: x[replica], batch.rows))

            parts = strategy.experimental_distribute_values_from_function(part)
            return strategy.experimental_local_results(strategy.run(own, (parts,)))[0]

        return tracing.function(packed_step, reduce_retracing=device.op_by_op)

    def compiled(self, passes: Callable[[], Sums]) -> Callable[[], Sums]:
        return _xla(passes) if self.engine.accelerator.kind == "gpu" else passes

    def apply(self, gradients: Sequence[Any], weights: Sequence[Any]) -> None:
        """Op by op, Keras's optimizers sweep over every weight a dozen times, and XLA does once."""
        optimizer, device = self.model.optimizer, self.engine.accelerator
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        uses_xla = device.kind == "gpu" or isinstance(self.builder.compiler, compilers.ByKernel)
        if not (uses_xla and device.replicas == 1 and caveats.is_known(type(optimizer))):
            return super().apply(gradients, weights)
        apply_plainly = super().apply

        def update(gradients: Sequence[Any], rate: tf.Tensor) -> None:
            with replaced(optimizer, _get_current_learning_rate=lambda: rate):
                apply_plainly(gradients, weights)

        rate = tf.convert_to_tensor(optimizer.learning_rate)  # outside, as a schedule is any code
        return self.shared.setdefault("update", _xla(update))(gradients, rate)

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Keras adds up the replicas' metrics, so all but the first keep theirs as they were."""
        context = tf.distribute.get_replica_context()
        states = self.model.metrics_variables if context.num_replicas_in_sync > 1 else []
        before = list(map(tf.convert_to_tensor, states))
        yield
        for state, old in zip(states, before, strict=True):
            state.assign(tf.where(tf.equal(context.replica_id_in_sync_group, 0), state, old))


def _unless_optional(x: Any) -> Any:
    """Keras has tf.data carry None as one of those."""
    return None if isinstance(x, tf.experimental.Optional) else x
