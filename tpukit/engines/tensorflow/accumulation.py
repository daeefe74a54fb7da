"""Sums gradients over a number of passes that is only known when the step runs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
Pass = Callable[[tf.Tensor], tuple[Sequence[Gradient], Any]]
"""Given its index, returns a gradient for each variable, and a nest of tensors to be summed."""


def accumulate_gradients(
    one_pass: Pass, passes: tf.Tensor | int, variables: Sequence[Any], zero_totals: Any
) -> tuple[list[tf.Tensor], Any]:
    """Dense sums of what `one_pass` returns. Only one pass is in memory at a time."""
    # XLA would share a plain zero with the optimizer's, and then store, copy and read it.
    sums = [tf.fill(variable.shape, tf.constant(-0.0, variable.dtype)) for variable in variables]
    if isinstance(passes, int) and passes == 1:  # nothing to add to
        gradients, totals = one_pass(tf.constant(0))
        return [
            zeros if gradient is None else tf.cast(tf.convert_to_tensor(gradient), zeros.dtype)
            for zeros, gradient in zip(sums, gradients, strict=True)
        ], totals
    return add_gradients(one_pass, passes, sums, zero_totals)


def add_gradients(
    one_pass: Pass, passes: tf.Tensor | int, sums: list[tf.Tensor], totals: Any
) -> tuple[list[tf.Tensor], Any]:
    """`sums` and `totals`, with those of some more passes."""

    def body(index: tf.Tensor, sums: list[tf.Tensor], totals: Any) -> tuple:
        gradients, more = one_pass(index)
        sums = [_add(total, gradient) for total, gradient in zip(sums, gradients, strict=True)]
        return index + 1, sums, tf.nest.map_structure(tf.add, totals, more)

    _, sums, totals = tf.while_loop(
        lambda index, *_: index < passes, body, (0, sums, totals), parallel_iterations=1
    )
    return sums, totals


def _add(total: tf.Tensor, gradient: Gradient) -> tf.Tensor:
    if gradient is None:
        return total
    if isinstance(gradient, tf.IndexedSlices):  # an embedding's: touch only the rows that were read
        return tf.tensor_scatter_nd_add(total, gradient.indices[:, None], gradient.values)
    return tf.ensure_shape(total + tf.cast(gradient, total.dtype), total.shape)
