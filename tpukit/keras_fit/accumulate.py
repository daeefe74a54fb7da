"""A train_step that runs each replica's batch in micro-batches and makes one update."""

import numbers
from typing import Any, TypeVar

import tensorflow as tf

from tpukit.devices import backends
from tpukit.engines.tensorflow.accumulation import accumulate_gradients
from tpukit.errors import UsageError
from tpukit.keras_fit import autograph, caveats, seeds
from tpukit.keras_fit.legacy.hugging_face import HuggingFace
from tpukit.keras_fit.legacy.tf_keras import TfKeras
from tpukit.keras_fit.lines import Keras3, Line
from tpukit.keras_fit.losses import Share
from tpukit.keras_fit.micro_batches import MicroBatches

Model = TypeVar("Model")

_LINES: dict[str, type[Line]] = {  # by the module that defines the model's train_step
    "keras.src.backend.tensorflow.trainer": Keras3,
    "tf_keras.src.engine.training": TfKeras,
    "transformers.modeling_tf_utils": HuggingFace,
}


def accumulate(
    model: Model, micro_batch_size: int, *, micro_batch_statistics: bool = False
) -> Model:
    """Makes `fit` hold at most `micro_batch_size` examples per replica in memory at a time.

    Each update stays that of the whole batch on one device. Where that cannot be promised, this
    raises `UsageError` or warns with `InexactWarning`. Call it before or after `compile`.

    Args:
        micro_batch_statistics: Accept that batch normalisation sees each micro-batch by itself.
    """
    backends.require_tensorflow("tpukit.accumulate")
    if not isinstance(micro_batch_size, numbers.Integral) or micro_batch_size < 1:
        raise UsageError(f"micro_batch_size must be 1 or more, not {micro_batch_size!r}.")
    own = getattr(model, "train_step", None)
    earlier = getattr(own, "__self__", None)
    if isinstance(earlier, _Accumulator):
        line = earlier.line
    elif (kind := _LINES.get(getattr(own, "__module__", ""))) is not None:
        line = kind(model)
    else:
        raise UsageError(
            f"{type(model).__name__} has a train_step that tpukit.accumulate does not know, and "
            "would lose. It takes a Keras model on TensorFlow, or one of transformers' TF models. "
            "Move a custom loss to compile() or compute_loss()."
        )
    caveats.check_layers(model, micro_batch_statistics)
    caveats.check_compute_loss(model)
    step = _Accumulator(line, int(micro_batch_size), micro_batch_statistics).train_step
    vars(model).update(train_step=step, train_function=None)
    return model


class _Accumulator:
    def __init__(self, line: Line, micro_batch_size: int, micro_batch_statistics: bool) -> None:
        self.line, self._micro_batch_size = line, micro_batch_size
        self._micro_batch_statistics = micro_batch_statistics
        self._surveyed: tuple[Any, ...] = ()
        self._counted_losses = 0
        self._reached: list[int] = []

    @autograph.unconverted
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        line, context = self.line, tf.distribute.get_replica_context()
        parts = MicroBatches(data, self._micro_batch_size)
        self._survey(data, parts)
        # The model may have been built or unfrozen since `accumulate` saw it.
        caveats.check_layers(line.model, self._micro_batch_statistics)
        seeds.differ_by_replica(line.model)
        counts = tf.stack([tf.cast(parts.examples, tf.float32), *self._count(parts)])
        examples, *totals = tf.unstack(context.all_reduce("SUM", counts))
        fraction = tf.cast(parts.size, tf.float32) / examples

        variables = line.model.trainable_weights

        def one_pass(index: tf.Tensor) -> tuple[list[Any], tuple]:
            share = Share(parts.size, fraction, totals)
            with line.sharing(share), tf.GradientTape() as tape:
                loss, update_metrics = line.forward(parts[index], share, training=True)
                weight = fraction * context.num_replicas_in_sync
                loss = line.scale(tf.cast(loss, tf.float32) * weight)
            caveats.check_added_losses(line.model, line.averages_activity)
            gradients = tape.gradient(loss, variables)
            # As in Keras, a weight that the loss does not reach is not even decayed.
            self._reached = [i for i, gradient in enumerate(gradients) if gradient is not None]
            update_metrics()
            return gradients, ()

        sums, _ = accumulate_gradients(one_pass, parts.passes, variables, ())
        line.apply([sums[i] for i in self._reached], [variables[i] for i in self._reached])
        return line.model.get_metrics_result()

    def _survey(self, data: Any, parts: MicroBatches) -> None:
        """Builds the model, its losses and its metrics, and sees which losses need a count.

        It runs once for each `compile` and form of data, in a graph that is then thrown away.
        """
        line, status = self.line, autograph.status()
        form = (line.container, str(tf.nest.map_structure(lambda x: x is None, data)))
        if form == self._surveyed:
            return

        def survey() -> None:
            with status:
                line.forward(parts[0], Share(), training=False)[1]()
                self._counted_losses = len(self._counts(parts[0]))

        if tf.executing_eagerly():
            survey()
            line.model.reset_metrics()
        else:
            tf.function(survey, autograph=False).get_concrete_function()
        self._surveyed = form

    def _count(self, parts: MicroBatches) -> list[tf.Tensor]:
        """What each masked loss divides by, over this replica's batch.

        Masks seldom need the model's arithmetic, and a graph runs only what they do need.
        """
        if not self._counted_losses:
            return []
        zeros = [0.0] * self._counted_losses
        return accumulate_gradients(
            lambda index: ((), self._counts(parts[index])), parts.passes, (), zeros
        )[1]

    def _counts(self, micro_batch: Any) -> list[tf.Tensor]:
        share = Share()
        with self.line.sharing(share):
            self.line.forward(micro_batch, share, training=False)
        return share.counts
