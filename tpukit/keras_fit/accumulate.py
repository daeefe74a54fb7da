"""A train_step that runs each replica's batch in micro-batches and makes one update."""

import inspect
import numbers
from typing import Any, TypeVar

import keras
from keras import ops

from tpukit.errors import UsageError
from tpukit.keras_fit import caveats
from tpukit.keras_fit.calls import is_a
from tpukit.keras_fit.lines import Line, line_of
from tpukit.keras_fit.lines.base import Scored
from tpukit.keras_fit.losses import Share
from tpukit.keras_fit.micro_batches import MicroBatches
from tpukit.models.ops import Tensor

Model = TypeVar("Model", bound=Any)


def accumulate(
    model: Model, micro_batch_size: int, *, micro_batch_statistics: bool = False
) -> Model:
    """Makes `fit` hold at most `micro_batch_size` examples per device in memory at a time.

    Each update stays that of the whole batch on one device. Where that cannot be promised, this
    raises `UsageError` or warns with `InexactWarning`. Call it before or after `compile`.

    Args:
        micro_batch_statistics: Accept that batch normalisation sees each micro-batch by itself.
    """
    if not isinstance(micro_batch_size, numbers.Integral) or micro_batch_size < 1:
        raise UsageError(f"micro_batch_size must be 1 or more, not {micro_batch_size!r}.")
    line, own = line_of(model), inspect.unwrap(getattr(model, "train_step", accumulate))
    if own.__module__ != line.step_module and not hasattr(own, "accumulates"):
        raise UsageError(
            f"{type(model).__name__} has a train_step that tpukit.accumulate does not know, and "
            "would lose. It takes a Keras model, or one of transformers' TF models. "
            "Move a custom loss to compile() or compute_loss()."
        )
    caveats.check_layers(model, micro_batch_statistics)
    caveats.check_compute_loss(model)
    step = line.as_train_step(_Step(line, int(micro_batch_size), micro_batch_statistics))
    vars(step).update(accumulates=True)
    vars(model).update(train_step=step, train_function=None)
    if is_a(model, "PretrainedModel"):  # which packs its batches where it can
        model.micro_batch_size = int(micro_batch_size)
    return model


class _Step:
    def __init__(self, line: Line, micro_batch_size: int, micro_batch_statistics: bool) -> None:
        self._line, self._micro_batch_size = line, micro_batch_size
        self._micro_batch_statistics = micro_batch_statistics
        self._averages_activity = line.averages_activity()
        self._surveyed: tuple[Any, ...] = ()
        self._counted_losses = 0

    def __call__(self, data: Any) -> dict[str, Tensor]:
        line = self._line
        parts = MicroBatches(data, self._micro_batch_size, line)
        self._survey(data, parts)
        # The model may have been built or unfrozen since `accumulate` saw it.
        caveats.check_layers(line.model, self._micro_batch_statistics)
        examples, *totals = ops.unstack(line.across(self._count(parts)))
        fraction = ops.cast(parts.size, "float32") / examples

        def one_pass(index: Tensor) -> Scored:
            share = Share(parts.size, fraction, totals)
            with line.sharing(share):
                loss, update_metrics = line.forward(parts[index], share, training=True)
            caveats.check_added_losses(line.model, self._averages_activity)
            weight = fraction * line.replicas
            return line.scale(ops.cast(loss, "float32") * weight), update_metrics

        line.apply(*line.gradient_sums(one_pass, parts.passes))
        return line.model.get_metrics_result()

    def _survey(self, data: Any, parts: MicroBatches) -> None:
        """Builds the model, its losses and its metrics, and sees which losses need a count.

        It runs once for each `compile` and form of data.
        """
        line = self._line
        form = (line.container, str(keras.tree.map_structure(lambda x: x is None, data)))

        def survey() -> None:
            line.forward(parts[0], Share(), training=False)[1]()
            self._counted_losses = len(self._counts(parts[0]))

        if form != self._surveyed:
            line.rehearse(survey)
            self._surveyed = form

    def _count(self, parts: MicroBatches) -> Tensor:
        """The examples in this replica's batch, and then what each masked loss divides by.

        Masks seldom need the model's arithmetic, and a compiled step runs only what they do need.
        """
        examples = ops.reshape(ops.cast(parts.examples, "float32"), [1])
        if not self._counted_losses:
            return examples
        zeros = ops.zeros([self._counted_losses], "float32")
        counts = self._line.total(lambda i: ops.stack(self._counts(parts[i])), parts.passes, zeros)
        return ops.concatenate([examples, counts])

    def _counts(self, micro_batch: Any) -> list[Tensor]:
        share = Share()
        with self._line.sharing(share):
            self._line.forward(micro_batch, share, training=False)
        return share.counts
